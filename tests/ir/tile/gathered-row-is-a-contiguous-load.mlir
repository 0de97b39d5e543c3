func.func @f(%table: tensor<100x64xf32>, %ids: tensor<5xi64>) -> tensor<5x64xf32> {
  %y = graph.gather %table, %ids axis 0 : (tensor<100x64xf32>, tensor<5xi64>) -> tensor<5x64xf32>
  return %y : tensor<5x64xf32>
}
