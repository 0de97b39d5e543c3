module attributes {sateen.stage = "tile", sateen.target = "sm_80"} {
  func.func @f(%x: memref<?xf32>, %y: memref<?xf32>, %n: index) attributes {tile.schedule = {}} {
    %one = arith.constant 1 : index
    %t = tile.load %x[%n] strides [%one, %n] extent [%n, %n] : memref<?xf32> -> tensor<8x8xf32>
    tile.store %t, %y[%n] strides [%n, %one] extent [%n, %n] : tensor<8x8xf32> -> memref<?xf32>
    return
  }
}
