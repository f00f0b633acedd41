#map = affine_map<(d0, d1, d2, d3, d4) -> (d0, d2, d3, d4)>
#map1 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>
#map2 = affine_map<(d0) -> (d0)>
#map3 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map4 = affine_map<(d0, d1, d2, d3) -> ()>
#map5 = affine_map<(d0, d1, d2, d3) -> (0, 0, 0, 0)>
#map6 = affine_map<(d0, d1, d2, d3) -> (0, d1, 0, 0)>
#map7 = affine_map<(d0, d1, d2, d3) -> (0, d1, d2, d3)>
module {
  func.func @main(%arg0: tensor<1x4x8x7xf32>, %arg1: tensor<1x3x3x2xf32>) -> tensor<1x4x3x3xf32> {
    %c8_i64 = arith.constant 8 : i64
    %c7_i64 = arith.constant 7 : i64
    %c0_i64 = arith.constant 0 : i64
    %c4_i64 = arith.constant 4 : i64
    %c1_i64 = arith.constant 1 : i64
    %cst = arith.constant dense<0.000000e+00> : tensor<f32>
    %cst_0 = arith.constant 3.500000e+00 : f32
    %cst_1 = arith.constant 3.000000e+00 : f32
    %cst_2 = arith.constant 4.000000e+00 : f32
    %cst_3 = arith.constant 1.000000e+00 : f32
    %cst_4 = arith.constant 0.000000e+00 : f32
    %cst_5 = arith.constant 7.000000e+00 : f32
    %cst_6 = arith.constant 8.000000e+00 : f32
    %cst_7 = arith.constant dense<0> : tensor<i64>
    %0 = tensor.empty() : tensor<1x4x3x3x2xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<1x3x3x2xf32>) outs(%0 : tensor<1x4x3x3x2xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x4x3x3x2xf32>
    %2 = tensor.empty() : tensor<1xi64>
    %3 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%2 : tensor<1xi64>) {
    ^bb0(%out: i64):
      linalg.yield %c0_i64 : i64
    } -> tensor<1xi64>
    %expanded = tensor.expand_shape %3 [[0, 1, 2, 3]] output_shape [1, 1, 1, 1] : tensor<1xi64> into tensor<1x1x1x1xi64>
    %4 = tensor.empty() : tensor<4xi64>
    %5 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%4 : tensor<4xi64>) {
    ^bb0(%out: i64):
      %70 = linalg.index 0 : index
      %71 = arith.index_cast %70 : index to i64
      linalg.yield %71 : i64
    } -> tensor<4xi64>
    %expanded_8 = tensor.expand_shape %5 [[0, 1, 2, 3]] output_shape [1, 4, 1, 1] : tensor<4xi64> into tensor<1x4x1x1xi64>
    %extracted_slice = tensor.extract_slice %1[0, 0, 0, 0, 0] [1, 4, 3, 3, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x3x2xf32> to tensor<1x4x3x3x1xf32>
    %collapsed = tensor.collapse_shape %extracted_slice [[0], [1], [2], [3, 4]] : tensor<1x4x3x3x1xf32> into tensor<1x4x3x3xf32>
    %extracted_slice_9 = tensor.extract_slice %1[0, 0, 0, 0, 1] [1, 4, 3, 3, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x3x2xf32> to tensor<1x4x3x3x1xf32>
    %collapsed_10 = tensor.collapse_shape %extracted_slice_9 [[0], [1], [2], [3, 4]] : tensor<1x4x3x3x1xf32> into tensor<1x4x3x3xf32>
    %6 = tensor.empty() : tensor<1x4x3x3xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = arith.mulf %in, %cst_0 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %8 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%7 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = arith.addf %in, %cst_1 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %9 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed_10 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = arith.mulf %in, %cst_2 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %10 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = arith.addf %in, %cst_0 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %11 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = math.floor %in : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %12 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = math.floor %in : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %13 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = arith.addf %in, %cst_3 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %14 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %70 = arith.addf %in, %cst_3 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %15 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13, %8 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.subf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %16 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14, %10 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.subf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %17 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %16 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %18 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8, %11 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.subf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %19 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18, %16 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %20 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10, %12 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.subf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %21 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%15, %20 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %22 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%18, %20 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %23 = tensor.empty() : tensor<1x4x3x3xi1>
    %24 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf oge, %in, %cst_4 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %25 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf olt, %in, %cst_5 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %26 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf oge, %in, %cst_4 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %27 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf olt, %in, %cst_6 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %28 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%26, %27 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %29 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25, %28 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %30 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24, %29 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %31 = tensor.empty() : tensor<1x4x3x3xi64>
    %32 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%11 : tensor<1x4x3x3xf32>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: f32, %out: i64):
      %70 = arith.fptosi %in : f32 to i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %33 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<1x4x3x3xf32>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: f32, %out: i64):
      %70 = arith.fptosi %in : f32 to i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %34 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30, %32, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %35 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30, %33, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %36 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30, %17, %cst : tensor<1x4x3x3xi1>, tensor<1x4x3x3xf32>, tensor<f32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i1, %in_11: f32, %in_12: f32, %out: f32):
      %70 = arith.select %in, %in_11, %in_12 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %37 = linalg.generic {indexing_maps = [#map5, #map6, #map7, #map7, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %expanded_8, %35, %34 : tensor<1x1x1x1xi64>, tensor<1x4x1x1xi64>, tensor<1x4x3x3xi64>, tensor<1x4x3x3xi64>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i64, %in_11: i64, %in_12: i64, %in_13: i64, %out: f32):
      %70 = arith.cmpi slt, %in, %c0_i64 : i64
      %71 = arith.addi %in, %c1_i64 : i64
      %72 = arith.select %70, %71, %in : i64
      %73 = arith.index_cast %72 : i64 to index
      %74 = arith.cmpi slt, %in_11, %c0_i64 : i64
      %75 = arith.addi %in_11, %c4_i64 : i64
      %76 = arith.select %74, %75, %in_11 : i64
      %77 = arith.index_cast %76 : i64 to index
      %78 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %79 = arith.addi %in_12, %c8_i64 : i64
      %80 = arith.select %78, %79, %in_12 : i64
      %81 = arith.index_cast %80 : i64 to index
      %82 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %83 = arith.addi %in_13, %c7_i64 : i64
      %84 = arith.select %82, %83, %in_13 : i64
      %85 = arith.index_cast %84 : i64 to index
      %extracted = tensor.extract %arg0[%73, %77, %81, %85] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x3x3xf32>
    %38 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37, %36 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %39 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf oge, %in, %cst_4 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %40 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf olt, %in, %cst_5 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %41 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%40, %28 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %42 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%39, %41 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %43 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<1x4x3x3xf32>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: f32, %out: i64):
      %70 = arith.fptosi %in : f32 to i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %44 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%42, %43, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %45 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%42, %33, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %46 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%42, %19, %cst : tensor<1x4x3x3xi1>, tensor<1x4x3x3xf32>, tensor<f32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i1, %in_11: f32, %in_12: f32, %out: f32):
      %70 = arith.select %in, %in_11, %in_12 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %47 = linalg.generic {indexing_maps = [#map5, #map6, #map7, #map7, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %expanded_8, %45, %44 : tensor<1x1x1x1xi64>, tensor<1x4x1x1xi64>, tensor<1x4x3x3xi64>, tensor<1x4x3x3xi64>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i64, %in_11: i64, %in_12: i64, %in_13: i64, %out: f32):
      %70 = arith.cmpi slt, %in, %c0_i64 : i64
      %71 = arith.addi %in, %c1_i64 : i64
      %72 = arith.select %70, %71, %in : i64
      %73 = arith.index_cast %72 : i64 to index
      %74 = arith.cmpi slt, %in_11, %c0_i64 : i64
      %75 = arith.addi %in_11, %c4_i64 : i64
      %76 = arith.select %74, %75, %in_11 : i64
      %77 = arith.index_cast %76 : i64 to index
      %78 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %79 = arith.addi %in_12, %c8_i64 : i64
      %80 = arith.select %78, %79, %in_12 : i64
      %81 = arith.index_cast %80 : i64 to index
      %82 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %83 = arith.addi %in_13, %c7_i64 : i64
      %84 = arith.select %82, %83, %in_13 : i64
      %85 = arith.index_cast %84 : i64 to index
      %extracted = tensor.extract %arg0[%73, %77, %81, %85] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x3x3xf32>
    %48 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%47, %46 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %49 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%38, %48 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.addf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %50 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf oge, %in, %cst_4 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %51 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<1x4x3x3xf32>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: f32, %out: i1):
      %70 = arith.cmpf olt, %in, %cst_6 : f32
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %52 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%50, %51 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %53 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25, %52 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %54 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24, %53 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %55 = linalg.generic {indexing_maps = [#map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%14 : tensor<1x4x3x3xf32>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: f32, %out: i64):
      %70 = arith.fptosi %in : f32 to i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %56 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%54, %32, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %57 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%54, %55, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %58 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%54, %21, %cst : tensor<1x4x3x3xi1>, tensor<1x4x3x3xf32>, tensor<f32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i1, %in_11: f32, %in_12: f32, %out: f32):
      %70 = arith.select %in, %in_11, %in_12 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %59 = linalg.generic {indexing_maps = [#map5, #map6, #map7, #map7, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %expanded_8, %57, %56 : tensor<1x1x1x1xi64>, tensor<1x4x1x1xi64>, tensor<1x4x3x3xi64>, tensor<1x4x3x3xi64>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i64, %in_11: i64, %in_12: i64, %in_13: i64, %out: f32):
      %70 = arith.cmpi slt, %in, %c0_i64 : i64
      %71 = arith.addi %in, %c1_i64 : i64
      %72 = arith.select %70, %71, %in : i64
      %73 = arith.index_cast %72 : i64 to index
      %74 = arith.cmpi slt, %in_11, %c0_i64 : i64
      %75 = arith.addi %in_11, %c4_i64 : i64
      %76 = arith.select %74, %75, %in_11 : i64
      %77 = arith.index_cast %76 : i64 to index
      %78 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %79 = arith.addi %in_12, %c8_i64 : i64
      %80 = arith.select %78, %79, %in_12 : i64
      %81 = arith.index_cast %80 : i64 to index
      %82 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %83 = arith.addi %in_13, %c7_i64 : i64
      %84 = arith.select %82, %83, %in_13 : i64
      %85 = arith.index_cast %84 : i64 to index
      %extracted = tensor.extract %arg0[%73, %77, %81, %85] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x3x3xf32>
    %60 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%59, %58 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %61 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%49, %60 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.addf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %62 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%40, %52 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %63 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%39, %62 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi1>) outs(%23 : tensor<1x4x3x3xi1>) {
    ^bb0(%in: i1, %in_11: i1, %out: i1):
      %70 = arith.andi %in, %in_11 : i1
      linalg.yield %70 : i1
    } -> tensor<1x4x3x3xi1>
    %64 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%63, %43, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %65 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%63, %55, %cst_7 : tensor<1x4x3x3xi1>, tensor<1x4x3x3xi64>, tensor<i64>) outs(%31 : tensor<1x4x3x3xi64>) {
    ^bb0(%in: i1, %in_11: i64, %in_12: i64, %out: i64):
      %70 = arith.select %in, %in_11, %in_12 : i64
      linalg.yield %70 : i64
    } -> tensor<1x4x3x3xi64>
    %66 = linalg.generic {indexing_maps = [#map3, #map3, #map4, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%63, %22, %cst : tensor<1x4x3x3xi1>, tensor<1x4x3x3xf32>, tensor<f32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i1, %in_11: f32, %in_12: f32, %out: f32):
      %70 = arith.select %in, %in_11, %in_12 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %67 = linalg.generic {indexing_maps = [#map5, #map6, #map7, #map7, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %expanded_8, %65, %64 : tensor<1x1x1x1xi64>, tensor<1x4x1x1xi64>, tensor<1x4x3x3xi64>, tensor<1x4x3x3xi64>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: i64, %in_11: i64, %in_12: i64, %in_13: i64, %out: f32):
      %70 = arith.cmpi slt, %in, %c0_i64 : i64
      %71 = arith.addi %in, %c1_i64 : i64
      %72 = arith.select %70, %71, %in : i64
      %73 = arith.index_cast %72 : i64 to index
      %74 = arith.cmpi slt, %in_11, %c0_i64 : i64
      %75 = arith.addi %in_11, %c4_i64 : i64
      %76 = arith.select %74, %75, %in_11 : i64
      %77 = arith.index_cast %76 : i64 to index
      %78 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %79 = arith.addi %in_12, %c8_i64 : i64
      %80 = arith.select %78, %79, %in_12 : i64
      %81 = arith.index_cast %80 : i64 to index
      %82 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %83 = arith.addi %in_13, %c7_i64 : i64
      %84 = arith.select %82, %83, %in_13 : i64
      %85 = arith.index_cast %84 : i64 to index
      %extracted = tensor.extract %arg0[%73, %77, %81, %85] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x3x3xf32>
    %68 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%67, %66 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.mulf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    %69 = linalg.generic {indexing_maps = [#map3, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%61, %68 : tensor<1x4x3x3xf32>, tensor<1x4x3x3xf32>) outs(%6 : tensor<1x4x3x3xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %70 = arith.addf %in, %in_11 : f32
      linalg.yield %70 : f32
    } -> tensor<1x4x3x3xf32>
    return %69 : tensor<1x4x3x3xf32>
  }
}
