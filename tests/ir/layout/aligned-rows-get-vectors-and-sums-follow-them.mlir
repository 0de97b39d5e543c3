module attributes {sateen.stage = "tile", sateen.target = "sm_80"} {
  func.func @f(%x: memref<?xf32> {tile.multiple_of = 16}, %y: memref<?xf32>, %n: index {tile.multiple_of = 4}) attributes {tile.schedule = {subgroups = 2}} {
    %one = arith.constant 1 : index
    %rows = arith.constant 2 : index
    %t = tile.load %x[%n] strides [%n, %one] extent [%rows, %n] : memref<?xf32> -> tensor<2x256xf32>
    %sum = tile.reduce sum %t axis 1 extent [%rows, %n] : tensor<2x256xf32> -> tensor<2x1xf32>
    tile.store %sum, %y[%n] strides [%one, %one] extent [%rows, %one] : tensor<2x1xf32> -> memref<?xf32>
    return
  }
}
