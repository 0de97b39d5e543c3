module attributes {sateen.stage = "tile", sateen.target = "sm_80"} {
  func.func @f(%x: memref<?xf32>, %y: memref<?xf32>) attributes {tile.schedule = {}} {
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %n = arith.constant 8 : index
    %t = tile.load %x[%zero] strides [%one, %n] extent [%n, %n] : memref<?xf32> -> tensor<8x8xf32>
    tile.store %t, %y[%zero] strides [%n, %one] extent [%n, %n] : tensor<8x8xf32> -> memref<?xf32>
    return
  }
}
