func.func @f(%cache: tensor<64x8xf32> {graph.donate = 0}, %new: tensor<?x8xf32>) -> tensor<64x8xf32> {
  %n = graph.dim %new axis 0 : tensor<?x8xf32>
  %y = graph.update %cache, %new axis 0 from %n : (tensor<64x8xf32>, tensor<?x8xf32>, index) -> tensor<64x8xf32>
  return %y : tensor<64x8xf32>
}
