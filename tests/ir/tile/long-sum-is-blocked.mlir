func.func @f(%x: tensor<100x20000xf32>) -> tensor<100xf32> {
  %y = graph.reduce sum %x axes [1] : (tensor<100x20000xf32>) -> tensor<100xf32>
  return %y : tensor<100xf32>
}
