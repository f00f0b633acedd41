#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>
module {
  func.func @main(%arg0: tensor<?x2x?x?xf32>) -> tensor<?x3xf32> {
    %c1_i64 = arith.constant 1 : i64
    %c0 = arith.constant 0 : index
    %c2 = arith.constant 2 : index
    %c3 = arith.constant 3 : index
    %c2_i64 = arith.constant 2 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense_resource<torch_tensor_3_torch.float32> : tensor<3xf32>
    %cst_2 = arith.constant dense_resource<torch_tensor_3_2_3_3_torch.float32> : tensor<3x2x3x3xf32>
    %c-1_i64 = arith.constant -1 : i64
    %dim = tensor.dim %arg0, %c0 : tensor<?x2x?x?xf32>
    %dim_3 = tensor.dim %arg0, %c2 : tensor<?x2x?x?xf32>
    %dim_4 = tensor.dim %arg0, %c3 : tensor<?x2x?x?xf32>
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst : f32
    } : tensor<?x2x?x?xf32> to tensor<?x2x?x?xf32>
    %0 = arith.index_cast %dim_3 : index to i64
    %1 = arith.addi %0, %c-1_i64 : i64
    %2 = arith.floordivsi %1, %c2_i64 : i64
    %3 = arith.addi %2, %c1_i64 : i64
    %4 = arith.index_cast %3 : i64 to index
    %5 = arith.index_cast %dim_4 : index to i64
    %6 = arith.addi %5, %c-1_i64 : i64
    %7 = arith.floordivsi %6, %c2_i64 : i64
    %8 = arith.addi %7, %c1_i64 : i64
    %9 = arith.index_cast %8 : i64 to index
    %10 = tensor.empty(%dim, %4, %9) : tensor<?x3x?x?xf32>
    %broadcasted = linalg.broadcast ins(%cst_1 : tensor<3xf32>) outs(%10 : tensor<?x3x?x?xf32>) dimensions = [0, 2, 3] 
    %11 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded, %cst_2 : tensor<?x2x?x?xf32>, tensor<3x2x3x3xf32>) outs(%broadcasted : tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xf32>
    %12 = arith.addi %7, %c-1_i64 : i64
    %13 = arith.floordivsi %12, %c2_i64 : i64
    %14 = arith.addi %13, %c1_i64 : i64
    %15 = arith.index_cast %14 : i64 to index
    %16 = arith.addi %2, %c-1_i64 : i64
    %17 = arith.floordivsi %16, %c2_i64 : i64
    %18 = arith.addi %17, %c1_i64 : i64
    %19 = arith.index_cast %18 : i64 to index
    %20 = tensor.empty(%dim, %19, %15) : tensor<?x3x?x?xf32>
    %21 = linalg.fill ins(%cst_0 : f32) outs(%20 : tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xf32>
    %22 = tensor.empty() : tensor<2x2xf32>
    %23 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%11, %22 : tensor<?x3x?x?xf32>, tensor<2x2xf32>) outs(%21 : tensor<?x3x?x?xf32>) -> tensor<?x3x?x?xf32>
    %24 = tensor.empty(%dim) : tensor<?x3x1x1xf32>
    %25 = linalg.fill ins(%cst : f32) outs(%24 : tensor<?x3x1x1xf32>) -> tensor<?x3x1x1xf32>
    %26 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "reduction", "reduction"]} ins(%23 : tensor<?x3x?x?xf32>) outs(%25 : tensor<?x3x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %29 = arith.addf %in, %out : f32
      linalg.yield %29 : f32
    } -> tensor<?x3x1x1xf32>
    %27 = arith.muli %14, %18 : i64
    %28 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26 : tensor<?x3x1x1xf32>) outs(%24 : tensor<?x3x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %29 = arith.sitofp %27 : i64 to f32
      %30 = arith.divf %in, %29 : f32
      linalg.yield %30 : f32
    } -> tensor<?x3x1x1xf32>
    %collapsed = tensor.collapse_shape %28 [[0], [1, 2, 3]] : tensor<?x3x1x1xf32> into tensor<?x3xf32>
    return %collapsed : tensor<?x3xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_3_torch.float32: "0x040000007F9AC73D7156973CE949A13C",
      torch_tensor_3_2_3_3_torch.float32: "0x04000000D317AF3D5C35A1BD0CE586BD039C8E3DD467463E503F833D5965E4BD39EAE2BD943264BEA394503D4F7207BEA13057BE63A4533EC7BD1CBEBAA8DBBCB04B8A3DB90EF63BF96722BE871843BE1362403EDE351D3DC93C483EA6D3A1BDF12F8E3DB8C55CBD7BBC2BBC95FF12BE7941A33D7A9E983D19539FBBF52059BDEDC714BE1FE9263E6DAC33BEC4C0C53DD250A2BD67E5E8BD976F2D3D59C0FABDF6705E3DDE973D3DE43433BE67BE203D929ACD3D2813BF3D460EF3BCFCDC45BE72D314BDD9A6A73D0122B0BD103BB73D74BC203E560DFCBDE255183B"
    }
  }
#-}
