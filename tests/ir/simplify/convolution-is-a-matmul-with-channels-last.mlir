func.func @f(%x: tensor<1x4x10xf32>, %w: tensor<8x4x3xf32>) -> tensor<1x8x10xf32> {
  %c = graph.convolve %x, %w stride [1] padding [1] dilation [1] groups 1 : (tensor<1x4x10xf32>, tensor<8x4x3xf32>) -> tensor<1x8x10xf32>
  %y = graph.abs %c : tensor<1x8x10xf32>
  return %y : tensor<1x8x10xf32>
}
