module attributes {sateen.stage = "tile"} {
  func.func @f(%x: memref<?xf32>, %y: memref<?xf32>, %z: memref<?xf32>) attributes {tile.schedule = {}} {
    %0 = arith.constant 0 : index
    %1 = arith.constant 1 : index
    %2 = arith.constant 2 : index
    %8 = arith.constant 8 : index
    %zeros = arith.constant dense<0.0> : tensor<2x8xf32>
    %lhs = tile.load %x[%0] strides [%8, %1] extent [%2, %8] : memref<?xf32> -> tensor<2x8xf32>
    %rhs = tile.load %y[%0] strides [%8, %1] extent [%8, %8] : memref<?xf32> -> tensor<8x8xf32>
    %product = tile.dot %lhs, %rhs, %zeros extent [%2, %8, %8] : tensor<2x8xf32>, tensor<8x8xf32> -> tensor<2x8xf32>
    tile.store %product, %z[%0] strides [%8, %1] extent [%2, %8] : tensor<2x8xf32> -> memref<?xf32>
    return
  }
}
