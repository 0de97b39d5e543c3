// Doubles 3 rows, each in 4 tiles. Without what stands between double angle brackets, it has no events.
module attributes {sateen.stage = "tile"} {
  func.func @doubling(%x: memref<3x512xf32>) -> memref<3x512xf32> {
    %rows = arith.constant 3 : index
    %y = plan.alloc : memref<3x512xf32>
    plan.launch @double grid %rows work %rows(%x, %y) : memref<3x512xf32>, memref<3x512xf32>
    return %y : memref<3x512xf32>
  }
  module @double {
    func.func @double(%x: memref<?xf32>, %y: memref<?xf32>) attributes {tile.schedule = {subgroups = 2}} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c128 = arith.constant 128 : index
      %c512 = arith.constant 512 : index
      %row = tile.point
      <<%early = arith.muli %row, %c512 : index>>
      <<%whole = trace.start "row", %early : index>>
      <<%none = trace.inactive>>
      <<%last =>> scf.for %column = %c0 to %c512 step %c128 <<iter_args(%before = %none) -> (i32)>> {
        <<trace.stop %before>>
        <<%tile = trace.start "tile", %column : index>>
        %start = arith.muli %row, %c512 : index
        %at = arith.addi %start, %column : index
        %part = tile.load %x[%at] strides[%c0, %c1] extent[%c1, %c128] : memref<?xf32> -> tensor<1x128xf32>
        %twice = arith.addf %part, %part : tensor<1x128xf32>
        <<%sign = arith.constant -5000000000 : i64>>
        <<trace.mark "store", %sign : i64>>
        tile.store %twice, %y[%at] strides[%c0, %c1] extent[%c1, %c128] : tensor<1x128xf32> -> memref<?xf32>
        <<scf.yield %tile : i32>>
      }
      <<trace.stop %last>>
      <<trace.stop %whole>>
      return
    }
  }
}
