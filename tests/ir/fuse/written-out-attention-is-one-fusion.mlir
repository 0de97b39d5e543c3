func.func @f(%q: tensor<?x8xf32>, %k: tensor<8x?xf32>, %v: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %s = graph.matmul %q, %k : (tensor<?x8xf32>, tensor<8x?xf32>) -> tensor<?x?xf32>
  %c = graph.tanh %s : tensor<?x?xf32>
  %p = graph.softmax %c axis 1 : tensor<?x?xf32>
  %y = graph.matmul %p, %v : (tensor<?x?xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
