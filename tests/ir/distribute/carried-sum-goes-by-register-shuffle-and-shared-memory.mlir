module attributes {sateen.stage = "tile", sateen.target = "sm_80"} {
  func.func @f(%x: memref<?xf32> {tile.multiple_of = 16}, %y: memref<?xf32>, %n: index) attributes {tile.schedule = {subgroups = 2}} {
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %width = arith.constant 256 : index
    %zeros = arith.constant dense<0.0> : tensor<1x256xf32>
    %sums = scf.for %i = %zero to %n step %width iter_args(%sum = %zeros) -> tensor<1x256xf32> {
      %t = tile.load %x[%i] strides [%zero, %one] extent [%one, %width] : memref<?xf32> -> tensor<1x256xf32>
      %square = arith.mulf %t, %t : tensor<1x256xf32>
      %next = arith.addf %sum, %square : tensor<1x256xf32>
      scf.yield %next : tensor<1x256xf32>
    }
    %total = tile.reduce sum %sums axis 1 extent [%one, %width] : tensor<1x256xf32> -> tensor<1x1xf32>
    tile.store %total, %y[%zero] strides [%zero, %zero] extent [%one, %one] : tensor<1x1xf32> -> memref<?xf32>
    return
  }
}
