func.func @f(%q: tensor<4x256x16xf32>, %k: tensor<4x256x16xf32>) -> (tensor<4x256x16xf32>, tensor<4x256x16xf32>) {
  %zero = arith.constant 0 : index
  %t = graph.transpose %k axes [0, 2, 1] : (tensor<4x256x16xf32>) -> tensor<4x16x256xf32>
  %s = graph.matmul %q, %t : (tensor<4x256x16xf32>, tensor<4x16x256xf32>) -> tensor<4x256x256xf32>
  %w = graph.exp %s : tensor<4x256x256xf32>
  %x = graph.chained_matmul %w, %k causal offset %zero : (tensor<4x256x256xf32>, tensor<4x256x16xf32>) -> tensor<4x256x16xf32>
  %y = graph.chained_matmul %w, %q transposed causal offset %zero : (tensor<4x256x256xf32>, tensor<4x256x16xf32>) -> tensor<4x256x16xf32>
  return %x, %y : tensor<4x256x16xf32>, tensor<4x256x16xf32>
}
