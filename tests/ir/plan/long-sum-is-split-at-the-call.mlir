func.func @f(%x: tensor<?xf32>) -> tensor<f32> {
  %y = graph.reduce sum %x axes [0] : (tensor<?xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
