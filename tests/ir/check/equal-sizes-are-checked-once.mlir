func.func @f(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %sum = graph.add %x, %y : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  %product = graph.mul %sum, %y : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %product : tensor<?xf32>
}
