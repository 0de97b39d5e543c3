func.func @f(%x: tensor<8xf32> {graph.donate = 0}, %velocity: tensor<8xf32> {graph.donate = 1}, %force: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %faster = graph.add %velocity, %force : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %further = graph.add %x, %faster : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %further, %faster : tensor<8xf32>, tensor<8xf32>
}
