func.func @f(%x: tensor<?x8xf16>) -> tensor<?x8xf16> {
  %y = graph.softmax %x axis 1 : tensor<?x8xf16>
  return %y : tensor<?x8xf16>
}
