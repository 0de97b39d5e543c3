// Every form of the ops that sort or search, or work on groups of rows.

func.func @sorting(%x: tensor<?x?xf32>, %edges: tensor<?xf32>) -> (tensor<?x?xf32>, tensor<?x3xi64>, tensor<?x?xi64>) {
  %three = arith.constant 3 : index
  %sorted = graph.sort %x axis 1 : (tensor<?x?xf32>) -> tensor<?x?xf32>
  %best = graph.argsort %x axis -1 descending top %three : (tensor<?x?xf32>) -> tensor<?x3xi64>
  %bins = graph.search_sorted %edges, %x right : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xi64>
  return %sorted, %best, %bins : tensor<?x?xf32>, tensor<?x3xi64>, tensor<?x?xi64>
}

func.func @bags(%table: tensor<?x64xf32>, %ids: tensor<?xi64>, %ends: tensor<?xi32>, %w: tensor<?xf32>) -> (tensor<?x64xf32>, tensor<?x64xf32>) {
  %mean = graph.embedding_bag mean %table, %ids ends %ends : (tensor<?x64xf32>, tensor<?xi64>, tensor<?xi32>) -> tensor<?x64xf32>
  %sum = graph.embedding_bag sum %table, %ids ends %ends weights %w : (tensor<?x64xf32>, tensor<?xi64>, tensor<?xi32>, tensor<?xf32>) -> tensor<?x64xf32>
  return %mean, %sum : tensor<?x64xf32>, tensor<?x64xf32>
}

func.func @experts(%x: tensor<?x256xbf16>, %w: tensor<8x256x128xbf16>, %ends: tensor<8xi32>) -> (tensor<?x128xbf16>, tensor<8x256x128xbf16>) {
  %y = graph.grouped_matmul %x, %w ends %ends : (tensor<?x256xbf16>, tensor<8x256x128xbf16>, tensor<8xi32>) -> tensor<?x128xbf16>
  %t = graph.transpose %x axes [1, 0] : (tensor<?x256xbf16>) -> tensor<256x?xbf16>
  %dw = graph.grouped_matmul %t, %y ends %ends : (tensor<256x?xbf16>, tensor<?x128xbf16>, tensor<8xi32>) -> tensor<8x256x128xbf16>
  return %y, %dw : tensor<?x128xbf16>, tensor<8x256x128xbf16>
}
