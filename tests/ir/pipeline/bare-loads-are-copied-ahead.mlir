module attributes {sateen.stage = "tile", sateen.target = "sm_80"} {
  func.func @f(%x: memref<?xf16> {tile.multiple_of = 16}, %y: memref<?xf32>, %n: index {tile.multiple_of = 16}) attributes {tile.schedule = {stages = 3}} {
    %start = arith.constant 0 : index
    %one = arith.constant 1 : index
    %side = arith.constant 16 : index
    %zero = arith.constant dense<0.0> : tensor<16x16xf32>
    %c = scf.for %k = %start to %n step %side iter_args(%sum = %zero) -> tensor<16x16xf32> {
      %a = tile.load %x[%k] strides [%n, %one] extent [%side, %side] : memref<?xf16> -> tensor<16x16xf16>
      %b = tile.load %x[%k] strides [%one, %side] extent [%side, %side] : memref<?xf16> -> tensor<16x16xf16>
      %next = tile.dot %a, %b, %sum extent [%side, %side, %side] : tensor<16x16xf16>, tensor<16x16xf16> -> tensor<16x16xf32>
      scf.yield %next : tensor<16x16xf32>
    }
    tile.store %c, %y[%start] strides [%side, %one] extent [%side, %side] : tensor<16x16xf32> -> memref<?xf32>
    return
  }
}
