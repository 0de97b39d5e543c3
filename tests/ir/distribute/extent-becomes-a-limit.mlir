module attributes {sateen.stage = "tile", sateen.target = "gfx942"} {
  func.func @f(%x: memref<?xf32> {tile.multiple_of = 16}, %y: memref<?xf32> {tile.multiple_of = 16}, %n: index {tile.multiple_of = 4}) attributes {tile.schedule = {}} {
    %one = arith.constant 1 : index
    %t = tile.load %x[%n] strides [%n, %one] extent [%one, %n] : memref<?xf32> -> tensor<1x512xf32>
    %negated = arith.negf %t : tensor<1x512xf32>
    tile.store %negated, %y[%n] strides [%n, %one] extent [%one, %n] : tensor<1x512xf32> -> memref<?xf32>
    return
  }
}
