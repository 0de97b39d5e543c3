func.func @f(%x: tensor<8xf32> {graph.donate = 0}, %w: tensor<8xf32> {graph.bound}) -> tensor<8xf32> {
  %scale = graph.exp %w : tensor<8xf32>
  %y = graph.mul %x, %scale : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
