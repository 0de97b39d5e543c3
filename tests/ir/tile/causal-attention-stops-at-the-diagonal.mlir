func.func @f(%q: tensor<256x16xf32>, %k: tensor<256x16xf32>, %v: tensor<256x16xf32>) -> tensor<256x16xf32> {
  %y = graph.attention %q, %k, %v scale 0.25 causal : (tensor<256x16xf32>, tensor<256x16xf32>, tensor<256x16xf32>) -> tensor<256x16xf32>
  return %y : tensor<256x16xf32>
}
