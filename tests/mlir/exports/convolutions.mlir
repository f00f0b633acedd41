#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d0, d1, 0, 0)>
#map2 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
#map3 = affine_map<(d0, d1) -> (0, d1)>
#map4 = affine_map<(d0, d1) -> (d0, d1)>
module {
  func.func @main(%arg0: tensor<1x4x8x7xf32>) -> tensor<1x2x7x5xf32> {
    %c2_i64 = arith.constant 2 : i64
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0.000000e+00 : f64
    %cst_1 = arith.constant dense_resource<torch_tensor_2_torch.float32_2> : tensor<2xf32>
    %cst_2 = arith.constant dense_resource<torch_tensor_2_torch.float32_1> : tensor<2xf32>
    %cst_3 = arith.constant 1.000000e-05 : f64
    %cst_4 = arith.constant dense_resource<torch_tensor_2_torch.float32> : tensor<2xf32>
    %cst_5 = arith.constant dense_resource<torch_tensor_6_2_3_3_torch.float32_1> : tensor<6x2x3x3xf32>
    %cst_6 = arith.constant dense_resource<torch_tensor_6_torch.float32> : tensor<6xf32>
    %cst_7 = arith.constant dense_resource<torch_tensor_6_2_3_3_torch.float32> : tensor<6x2x3x3xf32>
    %cst_8 = arith.constant dense_resource<torch_tensor_4_1_3_3_torch.float32> : tensor<4x1x3x3xf32>
    %cst_9 = arith.constant dense_resource<torch_tensor_4_torch.float32> : tensor<4xf32>
    %c2 = arith.constant 2 : index
    %cst_10 = arith.constant 3.500000e+01 : f64
    %cst_11 = arith.constant 3.500000e+01 : f32
    %cst_12 = arith.constant dense_resource<torch_tensor_1_2_torch.int64> : tensor<1x2xi64>
    %cst_13 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_1> : tensor<1x2xi64>
    %cst_14 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_2> : tensor<1x2xi64>
    %cst_15 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_3> : tensor<1x2xi64>
    %cst_16 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_4> : tensor<1x2xi64>
    %cst_17 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_5> : tensor<1x2xi64>
    %cst_18 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_6> : tensor<1x2xi64>
    %cst_19 = arith.constant dense_resource<torch_tensor_1_2_torch.int64_7> : tensor<1x2xi64>
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst : f32
    } : tensor<1x4x8x7xf32> to tensor<1x4x10x9xf32>
    %0 = tensor.empty() : tensor<1x4x8x7xf32>
    %broadcasted = linalg.broadcast ins(%cst_9 : tensor<4xf32>) outs(%0 : tensor<1x4x8x7xf32>) dimensions = [0, 2, 3] 
    %collapsed = tensor.collapse_shape %cst_8 [[0, 1], [2], [3]] : tensor<4x1x3x3xf32> into tensor<4x3x3xf32>
    %1 = linalg.depthwise_conv_2d_nchw_chw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%padded, %collapsed : tensor<1x4x10x9xf32>, tensor<4x3x3xf32>) outs(%broadcasted : tensor<1x4x8x7xf32>) -> tensor<1x4x8x7xf32>
    %2 = tensor.empty() : tensor<1x6x4x3xf32>
    %broadcasted_20 = linalg.broadcast ins(%cst_6 : tensor<6xf32>) outs(%2 : tensor<1x6x4x3xf32>) dimensions = [0, 2, 3] 
    %expanded = tensor.expand_shape %1 [[0], [1, 2], [3], [4]] output_shape [1, 2, 2, 8, 7] : tensor<1x4x8x7xf32> into tensor<1x2x2x8x7xf32>
    %expanded_21 = tensor.expand_shape %cst_7 [[0, 1], [2], [3], [4]] output_shape [2, 3, 2, 3, 3] : tensor<6x2x3x3xf32> into tensor<2x3x2x3x3xf32>
    %expanded_22 = tensor.expand_shape %broadcasted_20 [[0], [1, 2], [3], [4]] output_shape [1, 2, 3, 4, 3] : tensor<1x6x4x3xf32> into tensor<1x2x3x4x3xf32>
    %3 = linalg.conv_2d_ngchw_gfchw {dilations = dense<2> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%expanded, %expanded_21 : tensor<1x2x2x8x7xf32>, tensor<2x3x2x3x3xf32>) outs(%expanded_22 : tensor<1x2x3x4x3xf32>) -> tensor<1x2x3x4x3xf32>
    %collapsed_23 = tensor.collapse_shape %3 [[0], [1, 2], [3], [4]] : tensor<1x2x3x4x3xf32> into tensor<1x6x4x3xf32>
    %4 = tensor.empty() : tensor<2x6x3x3xf32>
    %5 = linalg.fill ins(%cst : f32) outs(%4 : tensor<2x6x3x3xf32>) -> tensor<2x6x3x3xf32>
    %6 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%5 : tensor<2x6x3x3xf32>) {
    ^bb0(%out: f32):
      %37 = linalg.index 0 : index
      %38 = linalg.index 1 : index
      %39 = linalg.index 2 : index
      %40 = linalg.index 3 : index
      %41 = arith.subi %c2, %39 : index
      %42 = arith.subi %c2, %40 : index
      %extracted = tensor.extract %cst_5[%38, %37, %41, %42] : tensor<6x2x3x3xf32>
      linalg.yield %extracted : f32
    } -> tensor<2x6x3x3xf32>
    %7 = tensor.empty() : tensor<1x6x9x7xf32>
    %8 = linalg.fill ins(%cst : f32) outs(%7 : tensor<1x6x9x7xf32>) -> tensor<1x6x9x7xf32>
    %inserted_slice = tensor.insert_slice %collapsed_23 into %8[0, 0, 1, 1] [1, 6, 4, 3] [1, 1, 2, 2] : tensor<1x6x4x3xf32> into tensor<1x6x9x7xf32>
    %9 = tensor.empty() : tensor<1x2x7x5xf32>
    %broadcasted_24 = linalg.broadcast ins(%cst_4 : tensor<2xf32>) outs(%9 : tensor<1x2x7x5xf32>) dimensions = [0, 2, 3] 
    %10 = linalg.conv_2d_nchw_fchw {dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>} ins(%inserted_slice, %6 : tensor<1x6x9x7xf32>, tensor<2x6x3x3xf32>) outs(%broadcasted_24 : tensor<1x2x7x5xf32>) -> tensor<1x2x7x5xf32>
    %collapsed_25 = tensor.collapse_shape %10 [[0], [1], [2, 3]] : tensor<1x2x7x5xf32> into tensor<1x2x35xf32>
    %expanded_26 = tensor.expand_shape %collapsed_25 [[0], [1], [2, 3]] output_shape [1, 2, 1, 35] : tensor<1x2x35xf32> into tensor<1x2x1x35xf32>
    %11 = tensor.empty() : tensor<1x2x1x35xf64>
    %12 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_26 : tensor<1x2x1x35xf32>) outs(%11 : tensor<1x2x1x35xf64>) {
    ^bb0(%in: f32, %out: f64):
      %37 = arith.extf %in : f32 to f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x35xf64>
    %13 = tensor.empty() : tensor<1x2x1x1xf64>
    %14 = linalg.fill ins(%cst_0 : f64) outs(%13 : tensor<1x2x1x1xf64>) -> tensor<1x2x1x1xf64>
    %15 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "reduction", "reduction"]} ins(%12 : tensor<1x2x1x35xf64>) outs(%14 : tensor<1x2x1x1xf64>) {
    ^bb0(%in: f64, %out: f64):
      %37 = arith.addf %in, %out : f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x1xf64>
    %16 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15 : tensor<1x2x1x1xf64>) outs(%13 : tensor<1x2x1x1xf64>) {
    ^bb0(%in: f64, %out: f64):
      %37 = arith.divf %in, %cst_10 : f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x1xf64>
    %17 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12, %16 : tensor<1x2x1x35xf64>, tensor<1x2x1x1xf64>) outs(%11 : tensor<1x2x1x35xf64>) {
    ^bb0(%in: f64, %in_31: f64, %out: f64):
      %37 = arith.subf %in, %in_31 : f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x35xf64>
    %18 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %17 : tensor<1x2x1x35xf64>, tensor<1x2x1x35xf64>) outs(%11 : tensor<1x2x1x35xf64>) {
    ^bb0(%in: f64, %in_31: f64, %out: f64):
      %37 = arith.mulf %in, %in_31 : f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x35xf64>
    %19 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "reduction", "reduction"]} ins(%18 : tensor<1x2x1x35xf64>) outs(%14 : tensor<1x2x1x1xf64>) {
    ^bb0(%in: f64, %out: f64):
      %37 = arith.addf %in, %out : f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x1xf64>
    %20 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%19 : tensor<1x2x1x1xf64>) outs(%13 : tensor<1x2x1x1xf64>) {
    ^bb0(%in: f64, %out: f64):
      %37 = arith.divf %in, %cst_10 : f64
      linalg.yield %37 : f64
    } -> tensor<1x2x1x1xf64>
    %21 = tensor.empty() : tensor<1x2x1x1xf32>
    %22 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<1x2x1x1xf64>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f64, %out: f32):
      %37 = arith.truncf %in : f64 to f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %23 = linalg.fill ins(%cst : f32) outs(%21 : tensor<1x2x1x1xf32>) -> tensor<1x2x1x1xf32>
    %24 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "reduction", "reduction"]} ins(%expanded_26 : tensor<1x2x1x35xf32>) outs(%23 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %37 = arith.addf %in, %out : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %25 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24 : tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %37 = arith.divf %in, %cst_11 : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %26 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%22 : tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %37 = arith.truncf %cst_3 : f64 to f32
      %38 = arith.addf %in, %37 : f32
      linalg.yield %38 : f32
    } -> tensor<1x2x1x1xf32>
    %27 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26 : tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %37 = math.rsqrt %in : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %expanded_27 = tensor.expand_shape %cst_2 [[0, 1, 2, 3]] output_shape [1, 2, 1, 1] : tensor<2xf32> into tensor<1x2x1x1xf32>
    %28 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%27, %expanded_27 : tensor<1x2x1x1xf32>, tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %in_31: f32, %out: f32):
      %37 = arith.mulf %in, %in_31 : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %29 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25 : tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %37 = arith.negf %in : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %30 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%29, %28 : tensor<1x2x1x1xf32>, tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %in_31: f32, %out: f32):
      %37 = arith.mulf %in, %in_31 : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %expanded_28 = tensor.expand_shape %cst_1 [[0, 1, 2, 3]] output_shape [1, 2, 1, 1] : tensor<2xf32> into tensor<1x2x1x1xf32>
    %31 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30, %expanded_28 : tensor<1x2x1x1xf32>, tensor<1x2x1x1xf32>) outs(%21 : tensor<1x2x1x1xf32>) {
    ^bb0(%in: f32, %in_31: f32, %out: f32):
      %37 = arith.addf %in, %in_31 : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x1x1xf32>
    %32 = tensor.empty() : tensor<1x2xf32>
    %33 = linalg.generic {indexing_maps = [#map3, #map3, #map3, #map3, #map4], iterator_types = ["parallel", "parallel"]} ins(%cst_12, %cst_13, %cst_14, %cst_15 : tensor<1x2xi64>, tensor<1x2xi64>, tensor<1x2xi64>, tensor<1x2xi64>) outs(%32 : tensor<1x2xf32>) {
    ^bb0(%in: i64, %in_31: i64, %in_32: i64, %in_33: i64, %out: f32):
      %37 = arith.cmpi slt, %in, %c0_i64 : i64
      %38 = arith.addi %in, %c1_i64 : i64
      %39 = arith.select %37, %38, %in : i64
      %40 = arith.index_cast %39 : i64 to index
      %41 = arith.cmpi slt, %in_31, %c0_i64 : i64
      %42 = arith.addi %in_31, %c2_i64 : i64
      %43 = arith.select %41, %42, %in_31 : i64
      %44 = arith.index_cast %43 : i64 to index
      %45 = arith.cmpi slt, %in_32, %c0_i64 : i64
      %46 = arith.addi %in_32, %c1_i64 : i64
      %47 = arith.select %45, %46, %in_32 : i64
      %48 = arith.index_cast %47 : i64 to index
      %49 = arith.cmpi slt, %in_33, %c0_i64 : i64
      %50 = arith.addi %in_33, %c1_i64 : i64
      %51 = arith.select %49, %50, %in_33 : i64
      %52 = arith.index_cast %51 : i64 to index
      %extracted = tensor.extract %28[%40, %44, %48, %52] : tensor<1x2x1x1xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x2xf32>
    %34 = linalg.generic {indexing_maps = [#map3, #map3, #map3, #map3, #map4], iterator_types = ["parallel", "parallel"]} ins(%cst_16, %cst_17, %cst_18, %cst_19 : tensor<1x2xi64>, tensor<1x2xi64>, tensor<1x2xi64>, tensor<1x2xi64>) outs(%32 : tensor<1x2xf32>) {
    ^bb0(%in: i64, %in_31: i64, %in_32: i64, %in_33: i64, %out: f32):
      %37 = arith.cmpi slt, %in, %c0_i64 : i64
      %38 = arith.addi %in, %c1_i64 : i64
      %39 = arith.select %37, %38, %in : i64
      %40 = arith.index_cast %39 : i64 to index
      %41 = arith.cmpi slt, %in_31, %c0_i64 : i64
      %42 = arith.addi %in_31, %c2_i64 : i64
      %43 = arith.select %41, %42, %in_31 : i64
      %44 = arith.index_cast %43 : i64 to index
      %45 = arith.cmpi slt, %in_32, %c0_i64 : i64
      %46 = arith.addi %in_32, %c1_i64 : i64
      %47 = arith.select %45, %46, %in_32 : i64
      %48 = arith.index_cast %47 : i64 to index
      %49 = arith.cmpi slt, %in_33, %c0_i64 : i64
      %50 = arith.addi %in_33, %c1_i64 : i64
      %51 = arith.select %49, %50, %in_33 : i64
      %52 = arith.index_cast %51 : i64 to index
      %extracted = tensor.extract %31[%40, %44, %48, %52] : tensor<1x2x1x1xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x2xf32>
    %expanded_29 = tensor.expand_shape %33 [[0], [1, 2, 3]] output_shape [1, 2, 1, 1] : tensor<1x2xf32> into tensor<1x2x1x1xf32>
    %expanded_30 = tensor.expand_shape %34 [[0], [1, 2, 3]] output_shape [1, 2, 1, 1] : tensor<1x2xf32> into tensor<1x2x1x1xf32>
    %35 = linalg.generic {indexing_maps = [#map, #map1, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10, %expanded_29 : tensor<1x2x7x5xf32>, tensor<1x2x1x1xf32>) outs(%9 : tensor<1x2x7x5xf32>) {
    ^bb0(%in: f32, %in_31: f32, %out: f32):
      %37 = arith.mulf %in, %in_31 : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x7x5xf32>
    %36 = linalg.generic {indexing_maps = [#map, #map1, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%35, %expanded_30 : tensor<1x2x7x5xf32>, tensor<1x2x1x1xf32>) outs(%9 : tensor<1x2x7x5xf32>) {
    ^bb0(%in: f32, %in_31: f32, %out: f32):
      %37 = arith.addf %in, %in_31 : f32
      linalg.yield %37 : f32
    } -> tensor<1x2x7x5xf32>
    return %36 : tensor<1x2x7x5xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_2_torch.float32_2: "0x040000000000000000000000",
      torch_tensor_2_torch.float32_1: "0x040000000000803F0000803F",
      torch_tensor_2_torch.float32: "0x0400000087A2FF3D973F393E",
      torch_tensor_6_2_3_3_torch.float32_1: "0x04000000187D023E41C668BE348E163EA4DD3CBE6B1A4CBDA2BAC3BD33F539BD718E3DBD669558BE0B6650BE2D1217BD60C3473B6A49DBBDEED6B53DBF3C59BE2D4F82BC8341543E9BE5C4BDB2F2593E77D1AE3D32D159BE10B5183EE3CFDEBC1D7DD7BDED00413E890A43BE3331CF3CD7214ABD8B5B2C3E87BF863DDDF2E73DEC79AA3DBD2968BD5B094BBD4AE646BE6EC7023E44A23F3ED724253EDE3F2ABEC33B2C3C6C242ABE48DD04BE2BA40CBE70F7A43D3ED40FBE4981A8BBD774223CED951B3EBD7236BE2CB225BEE0250CBE70EF283E3385ADBD6C954B3EF78DAE3DAE7FF43CB6F9E5BA56D93EBD7342F23CC9735CBD0D13D9BAAF5DF63CD6CA3CBEFF01FDBD4FE5423ECBDF43BE0DA68ABC04C36E3E2E60AE3DF0ACDA3B092A51BEC120EF3D5BEA2BBEC60689BDB9F5A1BD0EF80EBDAAF6283B2713473E440CF13C022F583E73A4133E329718BE4880D83DA69D2ABE8F96CCBD78FA8D3DC6639F3D0A13353E08659BBDEED3C539C483F83DA06A69BE7A7F2E3ED49547BEE8E5543BF02324BD113CFEBD9A34FF3C9995473EA41B8DBD224B0FBE2887B2BD02396FBE66E5D93D01D5E7BD941121BE1E0C0BBE59C50A3E",
      torch_tensor_6_torch.float32: "0x04000000EFEEEFBDD2F438BE5DE061BE86B54BBE74D343BDE05C043E",
      torch_tensor_6_2_3_3_torch.float32: "0x0400000062184B3C4F7BF7BD4A56233D115B61BEE0652EBE11DBF8BD5A48183E94830D3E4915D6BD4C570BBC225D1A3E6EF16F3E0F95BF3D6F6C023DF7D3213EE11C0EBE40E7333D86203BBE5C4827BE435DF9BDC06ADA3D5221C23D3DF80EBE25D5913DD97F043EAEB5F3BC8A72133C39B25F3DCABB153E69C0673E3DFF39BED1E6B0BD8AB6BD3D5BFA473E5008523E00F7543ECA22403DB7E151BE36A0B13CDDFE16BE85EF60BE1D72563E0F85373E31C370BEE6B3343D2FA322BD93DF1EBDB4F7DCBDDDA1B93D36F50EBED8F5B03D511DF43D3AC82C3E657EB43DB2E16EBEA4911CBE4907F13D31114A3DC7473CBEB2FA0ABEF40E633ED0A1223E2F7AD2BD55FC72BD11EB65BEB7D28ABBF4C135BE892C3ABEDAC754BC9CF4103D0FB0C5BD93370F3E60E012BE86005B3E4367253EB6884BBE314870BD8A402E3CB5DB0C3D08FA643DAA6EBD3DB851673C3888EBBDBE6AE43D028667BE1F0E0FBE75AD71BD7523EBBDF6DEA8BDBBD245BEEB5C4DBD475E4E3DB93C1DBEAD2E46BCF2C62C3E857EC6BC27A7D63B0493A6BCE862433D3577193E63A0643ECB46193E4D26653ED8A48BBC6ED158BE81D8E4BDBA57243E0345C8BA",
      torch_tensor_4_1_3_3_torch.float32: "0x04000000568D23BB281B373E64778CBE56337BBE4E7703BEE60FB73DAB69D8BBDF51873E9654F2BC66A4B43D904FCEBD4B3086BDD00BA3BE180F62BE9BB40CBEAB4E4A3CEBF0063ECBCE4C3E666767BE53A314BECBF4F73D34B88D3E307E8CBD7B6C7F3EAB115CBDB678103DDC889A3E8A529EBEDEE156BED6D3ACBD3E0D05BEC674933ECE3E5DBE80201DBE23786EBEFAD69FBE",
      torch_tensor_4_torch.float32: "0x04000000064047BE6AB4923E284F183E566F253E",
      torch_tensor_1_2_torch.int64: "0x0800000000000000000000000000000000000000",
      torch_tensor_1_2_torch.int64_1: "0x0800000000000000000000000100000000000000",
      torch_tensor_1_2_torch.int64_2: "0x0800000000000000000000000000000000000000",
      torch_tensor_1_2_torch.int64_3: "0x0800000000000000000000000000000000000000",
      torch_tensor_1_2_torch.int64_4: "0x0800000000000000000000000000000000000000",
      torch_tensor_1_2_torch.int64_5: "0x0800000000000000000000000100000000000000",
      torch_tensor_1_2_torch.int64_6: "0x0800000000000000000000000000000000000000",
      torch_tensor_1_2_torch.int64_7: "0x0800000000000000000000000000000000000000"
    }
  }
#-}
