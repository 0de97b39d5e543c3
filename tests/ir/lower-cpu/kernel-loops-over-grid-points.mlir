module attributes {sateen.stage = "expand-math"} {
  func.func @f(%y: memref<?xi64>) attributes {tile.schedule = {}} {
    %point = tile.point
    %value = arith.index_cast %point : index to i64
    memref.store %value, %y[%point] : memref<?xi64>
    return
  }
}
