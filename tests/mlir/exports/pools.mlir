#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0) -> (d0)>
#map2 = affine_map<(d0) -> ()>
#map3 = affine_map<(d0, d1) -> (d0, 0)>
#map4 = affine_map<(d0, d1) -> (d1)>
#map5 = affine_map<(d0, d1) -> (d0, d1)>
#map6 = affine_map<(d0, d1) -> ()>
#map7 = affine_map<(d0, d1, d2, d3, d4, d5) -> (0, 0, 0, 0, 0, 0)>
#map8 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d1, 0, 0, 0, 0)>
#map9 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d2, d3, 0, 0)>
#map10 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d4, d5)>
#map11 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3, d4, d5)>
#map12 = affine_map<(d0, d1, d2, d3, d4, d5) -> ()>
#map13 = affine_map<(d0, d1, d2, d3) -> (d2, 0)>
#map14 = affine_map<(d0, d1, d2, d3, d4, d5) -> (d0, d1, d2, d3)>
module {
  func.func @main(%arg0: tensor<1x4x8x7xf32>) -> (tensor<1x4x4x4xf32>, tensor<1x4x3x2xf32>, tensor<1x4x4x3xf32>, tensor<1x4x4x3xi64>, tensor<1x4x4x3xf32>) {
    %c7_i64 = arith.constant 7 : i64
    %c8_i64 = arith.constant 8 : i64
    %c4_i64 = arith.constant 4 : i64
    %c0_i64 = arith.constant 0 : i64
    %c1_i64 = arith.constant 1 : i64
    %c2_i64 = arith.constant 2 : i64
    %c3_i64 = arith.constant 3 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %c9_i64 = arith.constant 9 : i64
    %c2 = arith.constant 2 : index
    %cst_0 = arith.constant 0xFF800000 : f32
    %c-1_i64 = arith.constant -1 : i64
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<f32>
    %c0 = arith.constant 0 : index
    %c7 = arith.constant 7 : index
    %cst_2 = arith.constant dense<7> : tensor<i64>
    %cst_3 = arith.constant dense<2> : tensor<i64>
    %cst_4 = arith.constant dense<3> : tensor<i64>
    %padded = tensor.pad %arg0 low[0, 0, 1, 1] high[0, 0, 1, 1] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst : f32
    } : tensor<1x4x8x7xf32> to tensor<1x4x10x9xf32>
    %0 = tensor.empty() : tensor<1x4x4x4xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<1x4x4x4xf32>) -> tensor<1x4x4x4xf32>
    %2 = tensor.empty() : tensor<3x3xf32>
    %3 = linalg.pooling_nchw_sum {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded, %2 : tensor<1x4x10x9xf32>, tensor<3x3xf32>) outs(%1 : tensor<1x4x4x4xf32>) -> tensor<1x4x4x4xf32>
    %4 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%3 : tensor<1x4x4x4xf32>) outs(%0 : tensor<1x4x4x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %61 = linalg.index 2 : index
      %62 = arith.index_cast %61 : index to i64
      %63 = arith.muli %62, %c2_i64 : i64
      %64 = arith.subi %63, %c1_i64 : i64
      %65 = arith.addi %63, %c2_i64 : i64
      %66 = arith.minsi %65, %c9_i64 : i64
      %67 = arith.minsi %66, %c8_i64 : i64
      %68 = arith.subi %c1_i64, %63 : i64
      %69 = arith.maxsi %68, %c0_i64 : i64
      %70 = arith.subi %67, %64 : i64
      %71 = arith.subi %70, %69 : i64
      %72 = arith.maxsi %71, %c0_i64 : i64
      %73 = linalg.index 3 : index
      %74 = arith.index_cast %73 : index to i64
      %75 = arith.muli %74, %c2_i64 : i64
      %76 = arith.subi %75, %c1_i64 : i64
      %77 = arith.addi %75, %c2_i64 : i64
      %78 = arith.minsi %77, %c8_i64 : i64
      %79 = arith.minsi %78, %c7_i64 : i64
      %80 = arith.subi %c1_i64, %75 : i64
      %81 = arith.maxsi %80, %c0_i64 : i64
      %82 = arith.subi %79, %76 : i64
      %83 = arith.subi %82, %81 : i64
      %84 = arith.maxsi %83, %c0_i64 : i64
      %85 = arith.muli %72, %84 : i64
      %86 = arith.sitofp %85 : i64 to f32
      %87 = arith.divf %in, %86 : f32
      linalg.yield %87 : f32
    } -> tensor<1x4x4x4xf32>
    %5 = tensor.empty() : tensor<3xi64>
    %6 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%5 : tensor<3xi64>) {
    ^bb0(%out: i64):
      %61 = linalg.index 0 : index
      %62 = arith.index_cast %61 : index to i64
      linalg.yield %62 : i64
    } -> tensor<3xi64>
    %7 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%6 : tensor<3xi64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.muli %in, %c8_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %8 = linalg.generic {indexing_maps = [#map1, #map2, #map1], iterator_types = ["parallel"]} ins(%7, %cst_4 : tensor<3xi64>, tensor<i64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.divsi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %9 = tensor.empty() : tensor<4xi64>
    %10 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%9 : tensor<4xi64>) {
    ^bb0(%out: i64):
      %61 = linalg.index 0 : index
      %62 = arith.index_cast %61 : index to i64
      linalg.yield %62 : i64
    } -> tensor<4xi64>
    %expanded = tensor.expand_shape %8 [[0, 1]] output_shape [3, 1] : tensor<3xi64> into tensor<3x1xi64>
    %11 = tensor.empty() : tensor<3x4xi64>
    %12 = linalg.generic {indexing_maps = [#map3, #map4, #map5], iterator_types = ["parallel", "parallel"]} ins(%expanded, %10 : tensor<3x1xi64>, tensor<4xi64>) outs(%11 : tensor<3x4xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.addi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<3x4xi64>
    %13 = linalg.generic {indexing_maps = [#map5, #map6, #map5], iterator_types = ["parallel", "parallel"]} ins(%12, %cst_2 : tensor<3x4xi64>, tensor<i64>) outs(%11 : tensor<3x4xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.minsi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<3x4xi64>
    %14 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%6 : tensor<3xi64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.addi %in, %c1_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %15 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%14 : tensor<3xi64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.muli %in, %c8_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %16 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%15 : tensor<3xi64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.addi %in, %c3_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %17 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%16 : tensor<3xi64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.subi %in, %c1_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %18 = linalg.generic {indexing_maps = [#map1, #map2, #map1], iterator_types = ["parallel"]} ins(%17, %cst_4 : tensor<3xi64>, tensor<i64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.divsi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %19 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel"]} ins(%18, %8 : tensor<3xi64>, tensor<3xi64>) outs(%5 : tensor<3xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.subi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<3xi64>
    %20 = tensor.empty() : tensor<2xi64>
    %21 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%20 : tensor<2xi64>) {
    ^bb0(%out: i64):
      %61 = linalg.index 0 : index
      %62 = arith.index_cast %61 : index to i64
      linalg.yield %62 : i64
    } -> tensor<2xi64>
    %22 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%21 : tensor<2xi64>) outs(%20 : tensor<2xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.muli %in, %c7_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<2xi64>
    %23 = linalg.generic {indexing_maps = [#map1, #map2, #map1], iterator_types = ["parallel"]} ins(%22, %cst_3 : tensor<2xi64>, tensor<i64>) outs(%20 : tensor<2xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.divsi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<2xi64>
    %expanded_5 = tensor.expand_shape %23 [[0, 1]] output_shape [2, 1] : tensor<2xi64> into tensor<2x1xi64>
    %24 = tensor.empty() : tensor<2x4xi64>
    %25 = linalg.generic {indexing_maps = [#map3, #map4, #map5], iterator_types = ["parallel", "parallel"]} ins(%expanded_5, %10 : tensor<2x1xi64>, tensor<4xi64>) outs(%24 : tensor<2x4xi64>) {
    ^bb0(%in: i64, %in_50: i64, %out: i64):
      %61 = arith.addi %in, %in_50 : i64
      linalg.yield %61 : i64
    } -> tensor<2x4xi64>
    %expanded_6 = tensor.expand_shape %13 [[0], [1, 2, 3]] output_shape [3, 4, 1, 1] : tensor<3x4xi64> into tensor<3x4x1x1xi64>
    %expanded_7 = tensor.expand_shape %10 [[0, 1, 2, 3, 4]] output_shape [4, 1, 1, 1, 1] : tensor<4xi64> into tensor<4x1x1x1x1xi64>
    %26 = tensor.empty() : tensor<1xi64>
    %27 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%26 : tensor<1xi64>) {
    ^bb0(%out: i64):
      linalg.yield %c0_i64 : i64
    } -> tensor<1xi64>
    %expanded_8 = tensor.expand_shape %27 [[0, 1, 2, 3, 4, 5]] output_shape [1, 1, 1, 1, 1, 1] : tensor<1xi64> into tensor<1x1x1x1x1x1xi64>
    %28 = tensor.empty() : tensor<1x4x3x4x2x4xf32>
    %29 = linalg.generic {indexing_maps = [#map7, #map8, #map9, #map10, #map11], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded_8, %expanded_7, %expanded_6, %25 : tensor<1x1x1x1x1x1xi64>, tensor<4x1x1x1x1xi64>, tensor<3x4x1x1xi64>, tensor<2x4xi64>) outs(%28 : tensor<1x4x3x4x2x4xf32>) {
    ^bb0(%in: i64, %in_50: i64, %in_51: i64, %in_52: i64, %out: f32):
      %61 = arith.cmpi slt, %in, %c0_i64 : i64
      %62 = arith.addi %in, %c1_i64 : i64
      %63 = arith.select %61, %62, %in : i64
      %64 = arith.index_cast %63 : i64 to index
      %65 = arith.cmpi slt, %in_50, %c0_i64 : i64
      %66 = arith.addi %in_50, %c4_i64 : i64
      %67 = arith.select %65, %66, %in_50 : i64
      %68 = arith.index_cast %67 : i64 to index
      %69 = arith.cmpi slt, %in_51, %c0_i64 : i64
      %70 = arith.addi %in_51, %c8_i64 : i64
      %71 = arith.select %69, %70, %in_51 : i64
      %72 = arith.index_cast %71 : i64 to index
      %73 = arith.cmpi slt, %in_52, %c0_i64 : i64
      %74 = arith.addi %in_52, %c7_i64 : i64
      %75 = arith.select %73, %74, %in_52 : i64
      %76 = arith.index_cast %75 : i64 to index
      %extracted = tensor.extract %arg0[%64, %68, %72, %76] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x3x4x2x4xf32>
    %expanded_9 = tensor.expand_shape %19 [[0, 1]] output_shape [3, 1] : tensor<3xi64> into tensor<3x1xi64>
    %30 = tensor.empty() : tensor<3x4xi1>
    %31 = linalg.generic {indexing_maps = [#map4, #map3, #map5], iterator_types = ["parallel", "parallel"]} ins(%10, %expanded_9 : tensor<4xi64>, tensor<3x1xi64>) outs(%30 : tensor<3x4xi1>) {
    ^bb0(%in: i64, %in_50: i64, %out: i1):
      %61 = arith.cmpi sge, %in, %in_50 : i64
      linalg.yield %61 : i1
    } -> tensor<3x4xi1>
    %expanded_10 = tensor.expand_shape %31 [[0], [1, 2, 3]] output_shape [3, 4, 1, 1] : tensor<3x4xi1> into tensor<3x4x1x1xi1>
    %32 = linalg.generic {indexing_maps = [#map9, #map12, #map11, #map11], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded_10, %cst_1, %29 : tensor<3x4x1x1xi1>, tensor<f32>, tensor<1x4x3x4x2x4xf32>) outs(%28 : tensor<1x4x3x4x2x4xf32>) {
    ^bb0(%in: i1, %in_50: f32, %in_51: f32, %out: f32):
      %61 = arith.select %in, %in_50, %in_51 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x4x2x4xf32>
    %extracted_slice = tensor.extract_slice %32[0, 0, 0, 0, 0, 0] [1, 4, 3, 1, 2, 4] [1, 1, 1, 1, 1, 1] : tensor<1x4x3x4x2x4xf32> to tensor<1x4x3x1x2x4xf32>
    %collapsed = tensor.collapse_shape %extracted_slice [[0], [1], [2, 3], [4], [5]] : tensor<1x4x3x1x2x4xf32> into tensor<1x4x3x2x4xf32>
    %extracted_slice_11 = tensor.extract_slice %collapsed[0, 0, 0, 0, 0] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_12 = tensor.collapse_shape %extracted_slice_11 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %extracted_slice_13 = tensor.extract_slice %collapsed[0, 0, 0, 0, 1] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_14 = tensor.collapse_shape %extracted_slice_13 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %33 = tensor.empty() : tensor<1x4x3x2xf32>
    %34 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed_12, %collapsed_14 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_15 = tensor.extract_slice %collapsed[0, 0, 0, 0, 2] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_16 = tensor.collapse_shape %extracted_slice_15 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %35 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%34, %collapsed_16 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_17 = tensor.extract_slice %collapsed[0, 0, 0, 0, 3] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_18 = tensor.collapse_shape %extracted_slice_17 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %36 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%35, %collapsed_18 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_19 = tensor.extract_slice %32[0, 0, 0, 1, 0, 0] [1, 4, 3, 1, 2, 4] [1, 1, 1, 1, 1, 1] : tensor<1x4x3x4x2x4xf32> to tensor<1x4x3x1x2x4xf32>
    %collapsed_20 = tensor.collapse_shape %extracted_slice_19 [[0], [1], [2, 3], [4], [5]] : tensor<1x4x3x1x2x4xf32> into tensor<1x4x3x2x4xf32>
    %extracted_slice_21 = tensor.extract_slice %collapsed_20[0, 0, 0, 0, 0] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_22 = tensor.collapse_shape %extracted_slice_21 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %37 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%36, %collapsed_22 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_23 = tensor.extract_slice %collapsed_20[0, 0, 0, 0, 1] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_24 = tensor.collapse_shape %extracted_slice_23 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %38 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37, %collapsed_24 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_25 = tensor.extract_slice %collapsed_20[0, 0, 0, 0, 2] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_26 = tensor.collapse_shape %extracted_slice_25 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %39 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%38, %collapsed_26 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_27 = tensor.extract_slice %collapsed_20[0, 0, 0, 0, 3] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_28 = tensor.collapse_shape %extracted_slice_27 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %40 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%39, %collapsed_28 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_29 = tensor.extract_slice %32[0, 0, 0, 2, 0, 0] [1, 4, 3, 1, 2, 4] [1, 1, 1, 1, 1, 1] : tensor<1x4x3x4x2x4xf32> to tensor<1x4x3x1x2x4xf32>
    %collapsed_30 = tensor.collapse_shape %extracted_slice_29 [[0], [1], [2, 3], [4], [5]] : tensor<1x4x3x1x2x4xf32> into tensor<1x4x3x2x4xf32>
    %extracted_slice_31 = tensor.extract_slice %collapsed_30[0, 0, 0, 0, 0] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_32 = tensor.collapse_shape %extracted_slice_31 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %41 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%40, %collapsed_32 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_33 = tensor.extract_slice %collapsed_30[0, 0, 0, 0, 1] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_34 = tensor.collapse_shape %extracted_slice_33 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %42 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%41, %collapsed_34 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_35 = tensor.extract_slice %collapsed_30[0, 0, 0, 0, 2] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_36 = tensor.collapse_shape %extracted_slice_35 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %43 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%42, %collapsed_36 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_37 = tensor.extract_slice %collapsed_30[0, 0, 0, 0, 3] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_38 = tensor.collapse_shape %extracted_slice_37 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %44 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%43, %collapsed_38 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_39 = tensor.extract_slice %32[0, 0, 0, 3, 0, 0] [1, 4, 3, 1, 2, 4] [1, 1, 1, 1, 1, 1] : tensor<1x4x3x4x2x4xf32> to tensor<1x4x3x1x2x4xf32>
    %collapsed_40 = tensor.collapse_shape %extracted_slice_39 [[0], [1], [2, 3], [4], [5]] : tensor<1x4x3x1x2x4xf32> into tensor<1x4x3x2x4xf32>
    %extracted_slice_41 = tensor.extract_slice %collapsed_40[0, 0, 0, 0, 0] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_42 = tensor.collapse_shape %extracted_slice_41 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %45 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%44, %collapsed_42 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_43 = tensor.extract_slice %collapsed_40[0, 0, 0, 0, 1] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_44 = tensor.collapse_shape %extracted_slice_43 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %46 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%45, %collapsed_44 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_45 = tensor.extract_slice %collapsed_40[0, 0, 0, 0, 2] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_46 = tensor.collapse_shape %extracted_slice_45 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %47 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%46, %collapsed_46 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %extracted_slice_47 = tensor.extract_slice %collapsed_40[0, 0, 0, 0, 3] [1, 4, 3, 2, 1] [1, 1, 1, 1, 1] : tensor<1x4x3x2x4xf32> to tensor<1x4x3x2x1xf32>
    %collapsed_48 = tensor.collapse_shape %extracted_slice_47 [[0], [1], [2], [3, 4]] : tensor<1x4x3x2x1xf32> into tensor<1x4x3x2xf32>
    %48 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%47, %collapsed_48 : tensor<1x4x3x2xf32>, tensor<1x4x3x2xf32>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: f32, %out: f32):
      %61 = arith.addf %in, %in_50 : f32
      linalg.yield %61 : f32
    } -> tensor<1x4x3x2xf32>
    %49 = tensor.empty() : tensor<3x1xi64>
    %50 = linalg.generic {indexing_maps = [#map5, #map5], iterator_types = ["parallel", "parallel"]} ins(%expanded_9 : tensor<3x1xi64>) outs(%49 : tensor<3x1xi64>) {
    ^bb0(%in: i64, %out: i64):
      %61 = arith.muli %in, %c4_i64 : i64
      linalg.yield %61 : i64
    } -> tensor<3x1xi64>
    %51 = linalg.generic {indexing_maps = [#map, #map13, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%48, %50 : tensor<1x4x3x2xf32>, tensor<3x1xi64>) outs(%33 : tensor<1x4x3x2xf32>) {
    ^bb0(%in: f32, %in_50: i64, %out: f32):
      %61 = arith.sitofp %in_50 : i64 to f32
      %62 = arith.divf %in, %61 : f32
      linalg.yield %62 : f32
    } -> tensor<1x4x3x2xf32>
    %52 = tensor.empty() : tensor<1x4x4x3xf32>
    %53 = linalg.fill ins(%cst_0 : f32) outs(%52 : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
    %54 = tensor.empty() : tensor<2x2xf32>
    %55 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%arg0, %54 : tensor<1x4x8x7xf32>, tensor<2x2xf32>) outs(%53 : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
    %56 = tensor.empty() : tensor<1x4x4x3xi64>
    %57 = linalg.fill ins(%c-1_i64 : i64) outs(%56 : tensor<1x4x4x3xi64>) -> tensor<1x4x4x3xi64>
    %58 = tensor.empty() : tensor<2x2xi64>
    %59 = linalg.generic {indexing_maps = [#map14, #map10, #map14], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]} ins(%55, %58 : tensor<1x4x4x3xf32>, tensor<2x2xi64>) outs(%57 : tensor<1x4x4x3xi64>) {
    ^bb0(%in: f32, %in_50: i64, %out: i64):
      %61 = linalg.index 1 : index
      %62 = linalg.index 2 : index
      %63 = linalg.index 4 : index
      %64 = arith.muli %62, %c2 : index
      %65 = arith.addi %64, %63 : index
      %66 = linalg.index 3 : index
      %67 = linalg.index 5 : index
      %68 = arith.muli %66, %c2 : index
      %69 = arith.addi %68, %67 : index
      %extracted = tensor.extract %arg0[%c0, %61, %65, %69] : tensor<1x4x8x7xf32>
      %70 = arith.cmpf oeq, %extracted, %in : f32
      %71 = arith.muli %65, %c7 : index
      %72 = arith.addi %69, %71 : index
      %73 = arith.index_cast %72 : index to i64
      %74 = arith.select %70, %73, %out : i64
      %75 = arith.cmpi eq, %out, %c-1_i64 : i64
      %76 = arith.select %75, %74, %out : i64
      linalg.yield %76 : i64
    } -> tensor<1x4x4x3xi64>
    %padded_49 = tensor.pad %arg0 low[0, 0, 0, 0] high[0, 0, 2, 2] {
    ^bb0(%arg1: index, %arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst_0 : f32
    } : tensor<1x4x8x7xf32> to tensor<1x4x10x9xf32>
    %60 = linalg.pooling_nchw_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>} ins(%padded_49, %2 : tensor<1x4x10x9xf32>, tensor<3x3xf32>) outs(%53 : tensor<1x4x4x3xf32>) -> tensor<1x4x4x3xf32>
    return %4, %51, %55, %59, %60 : tensor<1x4x4x4xf32>, tensor<1x4x3x2xf32>, tensor<1x4x4x3xf32>, tensor<1x4x4x3xi64>, tensor<1x4x4x3xf32>
  }
}
