module attributes {sateen.stage = "tile"} {
  func.func @f(%x: memref<?xf32>, %y: memref<?xf32>, %n: index) attributes {tile.schedule = {}} {
    %0 = arith.constant 0 : index
    %1 = arith.constant 1 : index
    %tile = tile.load %x[%0] strides [%0, %1] extent [%1, %n] : memref<?xf32> -> tensor<1x4096xf32>
    %e = math.exp %tile : tensor<1x4096xf32>
    tile.store %e, %y[%0] strides [%0, %1] extent [%1, %n] : tensor<1x4096xf32> -> memref<?xf32>
    return
  }
}
