// Kernels that want many registers: wide elements, long math functions, and many values live at once.

func.func @wide_math(%x: tensor<4096xf64>, %y: tensor<4096xf64>) -> (tensor<4096xf64>, tensor<4096xf64>) {
  %power = graph.pow %x, %y : (tensor<4096xf64>, tensor<4096xf64>) -> tensor<4096xf64>
  %sine = graph.sin %x : tensor<4096xf64>
  %rest = graph.rem %sine, %power : (tensor<4096xf64>, tensor<4096xf64>) -> tensor<4096xf64>
  return %power, %rest : tensor<4096xf64>, tensor<4096xf64>
}

func.func @wide_rows(%x: tensor<?x4096xf64>) -> (tensor<?x4096xf64>, tensor<?xi64>) {
  %y = graph.softmax %x axis -1 : tensor<?x4096xf64>
  %best = graph.reduce argmax %x axes [1] : (tensor<?x4096xf64>) -> tensor<?xi64>
  return %y, %best : tensor<?x4096xf64>, tensor<?xi64>
}

func.func @wide_matmul(%a: tensor<256x256xi64>, %b: tensor<256x256xi64>) -> tensor<256x256xi64> {
  %product = graph.matmul %a, %b : (tensor<256x256xi64>, tensor<256x256xi64>) -> tensor<256x256xi64>
  %quotient = graph.div %product, %b : (tensor<256x256xi64>, tensor<256x256xi64>) -> tensor<256x256xi64>
  return %quotient : tensor<256x256xi64>
}
