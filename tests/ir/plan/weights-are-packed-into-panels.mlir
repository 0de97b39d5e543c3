func.func @f(%x: tensor<4x8xf32>, %w: tensor<8x40xf32> {graph.bound}) -> tensor<4x40xf32> {
  %y = graph.matmul %x, %w : (tensor<4x8xf32>, tensor<8x40xf32>) -> tensor<4x40xf32>
  return %y : tensor<4x40xf32>
}
