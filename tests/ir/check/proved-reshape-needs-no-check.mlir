func.func @f(%x: tensor<?x?x8xf32>) -> tensor<?x8xf32> {
  %b = graph.dim %x axis 0 : tensor<?x?x8xf32>
  %s = graph.dim %x axis 1 : tensor<?x?x8xf32>
  %rows = arith.muli %b, %s : index
  %y = graph.reshape %x sizes [%rows] : (tensor<?x?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
