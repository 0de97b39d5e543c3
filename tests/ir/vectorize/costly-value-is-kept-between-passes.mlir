module attributes {sateen.stage = "tile"} {
  func.func @f(%x: memref<?xf32>, %y: memref<?xf32>) attributes {tile.schedule = {}} {
    %0 = arith.constant 0 : index
    %1 = arith.constant 1 : index
    %n = arith.constant 64 : index
    %tile = tile.load %x[%0] strides [%0, %1] extent [%1, %n] : memref<?xf32> -> tensor<1x64xf32>
    %e = math.exp %tile : tensor<1x64xf32>
    %total = tile.reduce sum %e axis 1 extent [%1, %n] : tensor<1x64xf32> -> tensor<1x1xf32>
    %wide = tile.broadcast %total : tensor<1x1xf32> -> tensor<1x64xf32>
    %share = arith.divf %e, %wide : tensor<1x64xf32>
    tile.store %share, %y[%0] strides [%0, %1] extent [%1, %n] : tensor<1x64xf32> -> memref<?xf32>
    return
  }
}
