func.func @f(%x: tensor<4x100xf32>) -> tensor<4x100xf32> {
  %y = graph.softmax %x axis 1 : tensor<4x100xf32>
  return %y : tensor<4x100xf32>
}
