module attributes {sateen.stage = "vectorize"} {
  func.func @f(%x: vector<8xbf16>) -> vector<8xf32> {
    %y = arith.extf %x : vector<8xbf16> to vector<8xf32>
    return %y : vector<8xf32>
  }
}
