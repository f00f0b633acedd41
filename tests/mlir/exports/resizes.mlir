#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0) -> (d0)>
#map2 = affine_map<(d0, d1) -> (d0, d1)>
#map3 = affine_map<(d0, d1, d2, d3) -> (0, 0, 0, 0)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d1, 0, 0)>
#map5 = affine_map<(d0, d1, d2, d3) -> (d2, 0)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d3)>
#map7 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d2, d3, d4)>
#map8 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>
module {
  func.func @main(%arg0: tensor<1x4x8x7xf32>) -> (tensor<1x4x16x14xf32>, tensor<1x4x5x7xf32>, tensor<1x1x16x14xf32>, tensor<1x4x8x7xf32>, tensor<1x4x8x7xf32>, tensor<1x8x8x7xf32>) {
    %c7_i64 = arith.constant 7 : i64
    %c4_i64 = arith.constant 4 : i64
    %c6_i64 = arith.constant 6 : i64
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 1.000000e+00 : f32
    %cst_0 = arith.constant 0.000000e+00 : f32
    %c8_i64 = arith.constant 8 : i64
    %cst_1 = arith.constant 1.600000e+00 : f64
    %cst_2 = arith.constant 2.000000e+00 : f32
    %cst_3 = arith.constant 5.000000e-01 : f32
    %c7 = arith.constant 7 : index
    %c0 = arith.constant 0 : index
    %cst_4 = arith.constant 7.000000e+00 : f32
    %cst_5 = arith.constant 6.000000e+00 : f32
    %0 = tensor.empty() : tensor<1x4x16x14xf32>
    %1 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%0 : tensor<1x4x16x14xf32>) {
    ^bb0(%out: f32):
      %53 = linalg.index 1 : index
      %54 = linalg.index 2 : index
      %55 = linalg.index 3 : index
      %56 = arith.index_cast %54 : index to i64
      %57 = arith.sitofp %56 : i64 to f32
      %58 = arith.divf %57, %cst_2 : f32
      %59 = math.floor %58 : f32
      %60 = arith.maximumf %59, %cst_0 : f32
      %61 = arith.minimumf %60, %cst_4 : f32
      %62 = arith.fptosi %61 : f32 to i64
      %63 = arith.index_cast %62 : i64 to index
      %64 = arith.index_cast %55 : index to i64
      %65 = arith.sitofp %64 : i64 to f32
      %66 = arith.divf %65, %cst_2 : f32
      %67 = math.floor %66 : f32
      %68 = arith.maximumf %67, %cst_0 : f32
      %69 = arith.minimumf %68, %cst_5 : f32
      %70 = arith.fptosi %69 : f32 to i64
      %71 = arith.index_cast %70 : i64 to index
      %extracted = tensor.extract %arg0[%c0, %53, %63, %71] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x16x14xf32>
    %2 = tensor.empty() : tensor<5xi64>
    %3 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%2 : tensor<5xi64>) {
    ^bb0(%out: i64):
      %53 = linalg.index 0 : index
      %54 = arith.index_cast %53 : index to i64
      linalg.yield %54 : i64
    } -> tensor<5xi64>
    %4 = tensor.empty() : tensor<5xf32>
    %5 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%3 : tensor<5xi64>) outs(%4 : tensor<5xf32>) {
    ^bb0(%in: i64, %out: f32):
      %53 = arith.sitofp %in : i64 to f32
      linalg.yield %53 : f32
    } -> tensor<5xf32>
    %6 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%5 : tensor<5xf32>) outs(%4 : tensor<5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.addf %in, %cst_3 : f32
      linalg.yield %53 : f32
    } -> tensor<5xf32>
    %7 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%6 : tensor<5xf32>) outs(%4 : tensor<5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.truncf %cst_1 : f64 to f32
      %54 = arith.mulf %in, %53 : f32
      linalg.yield %54 : f32
    } -> tensor<5xf32>
    %8 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%7 : tensor<5xf32>) outs(%4 : tensor<5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.subf %in, %cst_3 : f32
      linalg.yield %53 : f32
    } -> tensor<5xf32>
    %9 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%8 : tensor<5xf32>) outs(%4 : tensor<5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.cmpf ult, %in, %cst_0 : f32
      %54 = arith.select %53, %cst_0, %in : f32
      linalg.yield %54 : f32
    } -> tensor<5xf32>
    %expanded = tensor.expand_shape %9 [[0, 1]] output_shape [5, 1] : tensor<5xf32> into tensor<5x1xf32>
    %10 = tensor.empty() : tensor<5x1xi64>
    %11 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel", "parallel"]} ins(%expanded : tensor<5x1xf32>) outs(%10 : tensor<5x1xi64>) {
    ^bb0(%in: f32, %out: i64):
      %53 = arith.fptosi %in : f32 to i64
      linalg.yield %53 : i64
    } -> tensor<5x1xi64>
    %12 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel", "parallel"]} ins(%11 : tensor<5x1xi64>) outs(%10 : tensor<5x1xi64>) {
    ^bb0(%in: i64, %out: i64):
      %53 = arith.addi %in, %c1_i64 : i64
      linalg.yield %53 : i64
    } -> tensor<5x1xi64>
    %13 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel", "parallel"]} ins(%12 : tensor<5x1xi64>) outs(%10 : tensor<5x1xi64>) {
    ^bb0(%in: i64, %out: i64):
      %53 = arith.minsi %in, %c7_i64 : i64
      linalg.yield %53 : i64
    } -> tensor<5x1xi64>
    %14 = tensor.empty() : tensor<7xi64>
    %15 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%14 : tensor<7xi64>) {
    ^bb0(%out: i64):
      %53 = linalg.index 0 : index
      %54 = arith.index_cast %53 : index to i64
      linalg.yield %54 : i64
    } -> tensor<7xi64>
    %16 = tensor.empty() : tensor<7xf32>
    %17 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%15 : tensor<7xi64>) outs(%16 : tensor<7xf32>) {
    ^bb0(%in: i64, %out: f32):
      %53 = arith.sitofp %in : i64 to f32
      linalg.yield %53 : f32
    } -> tensor<7xf32>
    %18 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%17 : tensor<7xf32>) outs(%16 : tensor<7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.addf %in, %cst_3 : f32
      linalg.yield %53 : f32
    } -> tensor<7xf32>
    %19 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%18 : tensor<7xf32>) outs(%16 : tensor<7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.subf %in, %cst_3 : f32
      linalg.yield %53 : f32
    } -> tensor<7xf32>
    %20 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%19 : tensor<7xf32>) outs(%16 : tensor<7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.cmpf ult, %in, %cst_0 : f32
      %54 = arith.select %53, %cst_0, %in : f32
      linalg.yield %54 : f32
    } -> tensor<7xf32>
    %21 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%20 : tensor<7xf32>) outs(%14 : tensor<7xi64>) {
    ^bb0(%in: f32, %out: i64):
      %53 = arith.fptosi %in : f32 to i64
      linalg.yield %53 : i64
    } -> tensor<7xi64>
    %22 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%21 : tensor<7xi64>) outs(%14 : tensor<7xi64>) {
    ^bb0(%in: i64, %out: i64):
      %53 = arith.addi %in, %c1_i64 : i64
      linalg.yield %53 : i64
    } -> tensor<7xi64>
    %23 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%22 : tensor<7xi64>) outs(%14 : tensor<7xi64>) {
    ^bb0(%in: i64, %out: i64):
      %53 = arith.minsi %in, %c6_i64 : i64
      linalg.yield %53 : i64
    } -> tensor<7xi64>
    %24 = tensor.empty() : tensor<4xi64>
    %25 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%24 : tensor<4xi64>) {
    ^bb0(%out: i64):
      %53 = linalg.index 0 : index
      %54 = arith.index_cast %53 : index to i64
      linalg.yield %54 : i64
    } -> tensor<4xi64>
    %expanded_6 = tensor.expand_shape %25 [[0, 1, 2]] output_shape [4, 1, 1] : tensor<4xi64> into tensor<4x1x1xi64>
    %26 = tensor.empty() : tensor<1xi64>
    %27 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%26 : tensor<1xi64>) {
    ^bb0(%out: i64):
      linalg.yield %c0_i64 : i64
    } -> tensor<1xi64>
    %expanded_7 = tensor.expand_shape %27 [[0, 1, 2, 3]] output_shape [1, 1, 1, 1] : tensor<1xi64> into tensor<1x1x1x1xi64>
    %28 = tensor.empty() : tensor<1x4x5x7xf32>
    %29 = linalg.generic {indexing_maps = [#map3, #map4, #map5, #map6, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_7, %expanded_6, %11, %21 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<5x1xi64>, tensor<7xi64>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: i64, %in_12: i64, %in_13: i64, %in_14: i64, %out: f32):
      %53 = arith.cmpi slt, %in, %c0_i64 : i64
      %54 = arith.addi %in, %c1_i64 : i64
      %55 = arith.select %53, %54, %in : i64
      %56 = arith.index_cast %55 : i64 to index
      %57 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %58 = arith.addi %in_12, %c4_i64 : i64
      %59 = arith.select %57, %58, %in_12 : i64
      %60 = arith.index_cast %59 : i64 to index
      %61 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %62 = arith.addi %in_13, %c8_i64 : i64
      %63 = arith.select %61, %62, %in_13 : i64
      %64 = arith.index_cast %63 : i64 to index
      %65 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %66 = arith.addi %in_14, %c7_i64 : i64
      %67 = arith.select %65, %66, %in_14 : i64
      %68 = arith.index_cast %67 : i64 to index
      %extracted = tensor.extract %arg0[%56, %60, %64, %68] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x5x7xf32>
    %30 = linalg.generic {indexing_maps = [#map3, #map4, #map5, #map6, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_7, %expanded_6, %11, %23 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<5x1xi64>, tensor<7xi64>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: i64, %in_12: i64, %in_13: i64, %in_14: i64, %out: f32):
      %53 = arith.cmpi slt, %in, %c0_i64 : i64
      %54 = arith.addi %in, %c1_i64 : i64
      %55 = arith.select %53, %54, %in : i64
      %56 = arith.index_cast %55 : i64 to index
      %57 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %58 = arith.addi %in_12, %c4_i64 : i64
      %59 = arith.select %57, %58, %in_12 : i64
      %60 = arith.index_cast %59 : i64 to index
      %61 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %62 = arith.addi %in_13, %c8_i64 : i64
      %63 = arith.select %61, %62, %in_13 : i64
      %64 = arith.index_cast %63 : i64 to index
      %65 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %66 = arith.addi %in_14, %c7_i64 : i64
      %67 = arith.select %65, %66, %in_14 : i64
      %68 = arith.index_cast %67 : i64 to index
      %extracted = tensor.extract %arg0[%56, %60, %64, %68] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x5x7xf32>
    %31 = linalg.generic {indexing_maps = [#map3, #map4, #map5, #map6, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_7, %expanded_6, %13, %21 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<5x1xi64>, tensor<7xi64>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: i64, %in_12: i64, %in_13: i64, %in_14: i64, %out: f32):
      %53 = arith.cmpi slt, %in, %c0_i64 : i64
      %54 = arith.addi %in, %c1_i64 : i64
      %55 = arith.select %53, %54, %in : i64
      %56 = arith.index_cast %55 : i64 to index
      %57 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %58 = arith.addi %in_12, %c4_i64 : i64
      %59 = arith.select %57, %58, %in_12 : i64
      %60 = arith.index_cast %59 : i64 to index
      %61 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %62 = arith.addi %in_13, %c8_i64 : i64
      %63 = arith.select %61, %62, %in_13 : i64
      %64 = arith.index_cast %63 : i64 to index
      %65 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %66 = arith.addi %in_14, %c7_i64 : i64
      %67 = arith.select %65, %66, %in_14 : i64
      %68 = arith.index_cast %67 : i64 to index
      %extracted = tensor.extract %arg0[%56, %60, %64, %68] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x5x7xf32>
    %32 = linalg.generic {indexing_maps = [#map3, #map4, #map5, #map6, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_7, %expanded_6, %13, %23 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<5x1xi64>, tensor<7xi64>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: i64, %in_12: i64, %in_13: i64, %in_14: i64, %out: f32):
      %53 = arith.cmpi slt, %in, %c0_i64 : i64
      %54 = arith.addi %in, %c1_i64 : i64
      %55 = arith.select %53, %54, %in : i64
      %56 = arith.index_cast %55 : i64 to index
      %57 = arith.cmpi slt, %in_12, %c0_i64 : i64
      %58 = arith.addi %in_12, %c4_i64 : i64
      %59 = arith.select %57, %58, %in_12 : i64
      %60 = arith.index_cast %59 : i64 to index
      %61 = arith.cmpi slt, %in_13, %c0_i64 : i64
      %62 = arith.addi %in_13, %c8_i64 : i64
      %63 = arith.select %61, %62, %in_13 : i64
      %64 = arith.index_cast %63 : i64 to index
      %65 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %66 = arith.addi %in_14, %c7_i64 : i64
      %67 = arith.select %65, %66, %in_14 : i64
      %68 = arith.index_cast %67 : i64 to index
      %extracted = tensor.extract %arg0[%56, %60, %64, %68] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x5x7xf32>
    %33 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel"]} ins(%20, %21 : tensor<7xf32>, tensor<7xi64>) outs(%16 : tensor<7xf32>) {
    ^bb0(%in: f32, %in_12: i64, %out: f32):
      %53 = arith.sitofp %in_12 : i64 to f32
      %54 = arith.subf %in, %53 : f32
      linalg.yield %54 : f32
    } -> tensor<7xf32>
    %34 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%33 : tensor<7xf32>) outs(%16 : tensor<7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.cmpf ult, %in, %cst_0 : f32
      %54 = arith.select %53, %cst_0, %in : f32
      %55 = arith.cmpf ugt, %54, %cst : f32
      %56 = arith.select %55, %cst, %54 : f32
      linalg.yield %56 : f32
    } -> tensor<7xf32>
    %35 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%30, %29 : tensor<1x4x5x7xf32>, tensor<1x4x5x7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.subf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %36 = linalg.generic {indexing_maps = [#map, #map6, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%35, %34 : tensor<1x4x5x7xf32>, tensor<7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.mulf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %37 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%29, %36 : tensor<1x4x5x7xf32>, tensor<1x4x5x7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.addf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %38 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%32, %31 : tensor<1x4x5x7xf32>, tensor<1x4x5x7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.subf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %39 = linalg.generic {indexing_maps = [#map, #map6, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%38, %34 : tensor<1x4x5x7xf32>, tensor<7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.mulf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %40 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%31, %39 : tensor<1x4x5x7xf32>, tensor<1x4x5x7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.addf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %41 = tensor.empty() : tensor<5x1xf32>
    %42 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = ["parallel", "parallel"]} ins(%expanded, %11 : tensor<5x1xf32>, tensor<5x1xi64>) outs(%41 : tensor<5x1xf32>) {
    ^bb0(%in: f32, %in_12: i64, %out: f32):
      %53 = arith.sitofp %in_12 : i64 to f32
      %54 = arith.subf %in, %53 : f32
      linalg.yield %54 : f32
    } -> tensor<5x1xf32>
    %43 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel", "parallel"]} ins(%42 : tensor<5x1xf32>) outs(%41 : tensor<5x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = arith.cmpf ult, %in, %cst_0 : f32
      %54 = arith.select %53, %cst_0, %in : f32
      %55 = arith.cmpf ugt, %54, %cst : f32
      %56 = arith.select %55, %cst, %54 : f32
      linalg.yield %56 : f32
    } -> tensor<5x1xf32>
    %44 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%40, %37 : tensor<1x4x5x7xf32>, tensor<1x4x5x7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.subf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %45 = linalg.generic {indexing_maps = [#map, #map5, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%44, %43 : tensor<1x4x5x7xf32>, tensor<5x1xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.mulf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %46 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%37, %45 : tensor<1x4x5x7xf32>, tensor<1x4x5x7xf32>) outs(%28 : tensor<1x4x5x7xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %53 = arith.addf %in, %in_12 : f32
      linalg.yield %53 : f32
    } -> tensor<1x4x5x7xf32>
    %expanded_8 = tensor.expand_shape %arg0 [[0], [1, 2, 3], [4], [5]] output_shape [1, 1, 2, 2, 8, 7] : tensor<1x4x8x7xf32> into tensor<1x1x2x2x8x7xf32>
    %47 = tensor.empty() : tensor<1x1x8x2x7x2xf32>
    %transposed = linalg.transpose ins(%expanded_8 : tensor<1x1x2x2x8x7xf32>) outs(%47 : tensor<1x1x8x2x7x2xf32>) permutation = [0, 1, 4, 2, 5, 3] 
    %collapsed = tensor.collapse_shape %transposed [[0], [1], [2, 3], [4, 5]] : tensor<1x1x8x2x7x2xf32> into tensor<1x1x16x14xf32>
    %48 = tensor.empty() : tensor<1x4x8x7xf32>
    %49 = linalg.fill ins(%cst_0 : f32) outs(%48 : tensor<1x4x8x7xf32>) -> tensor<1x4x8x7xf32>
    %50 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg0 : tensor<1x4x8x7xf32>) outs(%49 : tensor<1x4x8x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %53 = linalg.index 1 : index
      %54 = linalg.index 2 : index
      %55 = linalg.index 3 : index
      %56 = arith.subi %c7, %54 : index
      %extracted = tensor.extract %arg0[%c0, %53, %56, %55] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x8x7xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 0, 0, 6] [1, 4, 8, 1] [1, 1, 1, 1] : tensor<1x4x8x7xf32> to tensor<1x4x8x1xf32>
    %cast = tensor.cast %extracted_slice : tensor<1x4x8x1xf32> to tensor<1x4x8x?xf32>
    %extracted_slice_9 = tensor.extract_slice %arg0[0, 0, 0, 0] [1, 4, 8, 6] [1, 1, 1, 1] : tensor<1x4x8x7xf32> to tensor<1x4x8x6xf32>
    %cast_10 = tensor.cast %extracted_slice_9 : tensor<1x4x8x6xf32> to tensor<1x4x8x?xf32>
    %concat = tensor.concat dim(3) %cast, %cast_10 : (tensor<1x4x8x?xf32>, tensor<1x4x8x?xf32>) -> tensor<1x4x8x7xf32>
    %51 = tensor.empty() : tensor<1x2x4x8x7xf32>
    %52 = linalg.generic {indexing_maps = [#map7, #map8], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%arg0 : tensor<1x4x8x7xf32>) outs(%51 : tensor<1x2x4x8x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<1x2x4x8x7xf32>
    %collapsed_11 = tensor.collapse_shape %52 [[0], [1, 2], [3], [4]] : tensor<1x2x4x8x7xf32> into tensor<1x8x8x7xf32>
    return %1, %46, %collapsed, %50, %concat, %collapsed_11 : tensor<1x4x16x14xf32>, tensor<1x4x5x7xf32>, tensor<1x1x16x14xf32>, tensor<1x4x8x7xf32>, tensor<1x4x8x7xf32>, tensor<1x8x8x7xf32>
  }
}
