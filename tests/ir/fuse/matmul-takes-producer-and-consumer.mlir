func.func @f(%x: tensor<2x?x16xf32>, %w: tensor<16x32xf32>, %bias: tensor<32xf32>) -> tensor<2x?x32xf32> {
  %e = graph.exp %x : tensor<2x?x16xf32>
  %product = graph.matmul %e, %w : (tensor<2x?x16xf32>, tensor<16x32xf32>) -> tensor<2x?x32xf32>
  %y = graph.add %product, %bias : (tensor<2x?x32xf32>, tensor<32xf32>) -> tensor<2x?x32xf32>
  return %y : tensor<2x?x32xf32>
}
