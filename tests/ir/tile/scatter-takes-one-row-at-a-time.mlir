func.func @f(%x: tensor<9x64xf32> {graph.donate = 0}, %ids: tensor<5x1xi64>, %rows: tensor<5x64xf32>) -> tensor<9x64xf32> {
  %y = graph.scatter add %x, %ids, %rows axis 0 : (tensor<9x64xf32>, tensor<5x1xi64>, tensor<5x64xf32>) -> tensor<9x64xf32>
  return %y : tensor<9x64xf32>
}
