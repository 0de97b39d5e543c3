func.func @f(%x: tensor<?x64xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  %total = graph.reduce sum %x axes [1] : (tensor<?x64xf32>) -> tensor<?xf32>
  %product = graph.reduce prod %x axes [1] : (tensor<?x64xf32>) -> tensor<?xf32>
  %root = graph.sqrt %total : tensor<?xf32>
  return %root, %product : tensor<?xf32>, tensor<?xf32>
}
