func.func @f(%x: tensor<4x8xf32> {graph.donate = 0}, %table: tensor<9x8xf32>, %ids: tensor<4xi64>) -> tensor<4x8xf32> {
  %rows = graph.gather %table, %ids axis 0 : (tensor<9x8xf32>, tensor<4xi64>) -> tensor<4x8xf32>
  %y = graph.add %x, %rows : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
