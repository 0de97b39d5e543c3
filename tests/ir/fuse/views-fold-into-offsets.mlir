func.func @f(%x: tensor<?x6x8xf32>) -> tensor<?x24xf32> {
  %n = graph.dim %x axis 0 : tensor<?x6x8xf32>
  %odd = graph.slice %x axis 2 from 1 to 8 step 2 : (tensor<?x6x8xf32>) -> tensor<?x6x4xf32>
  %turned = graph.transpose %odd axes [0, 2, 1] : (tensor<?x6x4xf32>) -> tensor<?x4x6xf32>
  %flat = graph.reshape %turned sizes [%n] : (tensor<?x4x6xf32>) -> tensor<?x24xf32>
  %y = graph.neg %flat : tensor<?x24xf32>
  return %y : tensor<?x24xf32>
}
