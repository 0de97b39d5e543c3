func.func @f(%x: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %rows = graph.reduce sum %x axes [1] : (tensor<8x8xf32>) -> tensor<8xf32>
  %y = graph.add %x, %rows : (tensor<8x8xf32>, tensor<8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}
