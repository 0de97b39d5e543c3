func.func @f(%x: tensor<?x8xf32>, %gain: tensor<8xf32>, %bias: tensor<8xf32>) -> tensor<?x8xf32> {
  %y = graph.layer_norm %x, %gain, %bias epsilon 1.0e-5 : (tensor<?x8xf32>, tensor<8xf32>, tensor<8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
