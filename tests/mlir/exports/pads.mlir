#map = affine_map<(d0) -> (d0)>
#map1 = affine_map<(d0) -> ()>
#map2 = affine_map<(d0, d1, d2, d3) -> (0, 0, 0, 0)>
#map3 = affine_map<(d0, d1, d2, d3) -> (d1, 0, 0)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d2, 0)>
#map5 = affine_map<(d0, d1, d2, d3) -> (d3)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
module {
  func.func @main(%arg0: tensor<1x4x8x7xf32>) -> (tensor<1x4x11x10xf32>, tensor<1x4x11x10xf32>, tensor<1x4x11x10xf32>) {
    %c8_i64 = arith.constant 8 : i64
    %c11_i64 = arith.constant 11 : i64
    %c4_i64 = arith.constant 4 : i64
    %c6_i64 = arith.constant 6 : i64
    %c-1_i64 = arith.constant -1 : i64
    %c7_i64 = arith.constant 7 : i64
    %c-2_i64 = arith.constant -2 : i64
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant dense<6> : tensor<i64>
    %cst_0 = arith.constant dense<7> : tensor<i64>
    %0 = tensor.empty() : tensor<11xi64>
    %1 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel"]} outs(%0 : tensor<11xi64>) {
    ^bb0(%out: i64):
      %27 = linalg.index 0 : index
      %28 = arith.index_cast %27 : index to i64
      %29 = arith.addi %28, %c-2_i64 : i64
      linalg.yield %29 : i64
    } -> tensor<11xi64>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%1 : tensor<11xi64>) outs(%0 : tensor<11xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = math.absi %in : i64
      linalg.yield %27 : i64
    } -> tensor<11xi64>
    %3 = linalg.generic {indexing_maps = [#map1, #map, #map], iterator_types = ["parallel"]} ins(%cst_0, %2 : tensor<i64>, tensor<11xi64>) outs(%0 : tensor<11xi64>) {
    ^bb0(%in: i64, %in_14: i64, %out: i64):
      %27 = arith.subi %in, %in_14 : i64
      linalg.yield %27 : i64
    } -> tensor<11xi64>
    %4 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%3 : tensor<11xi64>) outs(%0 : tensor<11xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = math.absi %in : i64
      linalg.yield %27 : i64
    } -> tensor<11xi64>
    %5 = linalg.generic {indexing_maps = [#map1, #map, #map], iterator_types = ["parallel"]} ins(%cst_0, %4 : tensor<i64>, tensor<11xi64>) outs(%0 : tensor<11xi64>) {
    ^bb0(%in: i64, %in_14: i64, %out: i64):
      %27 = arith.subi %in, %in_14 : i64
      linalg.yield %27 : i64
    } -> tensor<11xi64>
    %6 = tensor.empty() : tensor<7xi64>
    %7 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel"]} outs(%6 : tensor<7xi64>) {
    ^bb0(%out: i64):
      %27 = linalg.index 0 : index
      %28 = arith.index_cast %27 : index to i64
      linalg.yield %28 : i64
    } -> tensor<7xi64>
    %expanded = tensor.expand_shape %5 [[0, 1]] output_shape [11, 1] : tensor<11xi64> into tensor<11x1xi64>
    %8 = tensor.empty() : tensor<4xi64>
    %9 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel"]} outs(%8 : tensor<4xi64>) {
    ^bb0(%out: i64):
      %27 = linalg.index 0 : index
      %28 = arith.index_cast %27 : index to i64
      linalg.yield %28 : i64
    } -> tensor<4xi64>
    %expanded_1 = tensor.expand_shape %9 [[0, 1, 2]] output_shape [4, 1, 1] : tensor<4xi64> into tensor<4x1x1xi64>
    %10 = tensor.empty() : tensor<1xi64>
    %11 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel"]} outs(%10 : tensor<1xi64>) {
    ^bb0(%out: i64):
      linalg.yield %c0_i64 : i64
    } -> tensor<1xi64>
    %expanded_2 = tensor.expand_shape %11 [[0, 1, 2, 3]] output_shape [1, 1, 1, 1] : tensor<1xi64> into tensor<1x1x1x1xi64>
    %12 = tensor.empty() : tensor<1x4x11x7xf32>
    %13 = linalg.generic {indexing_maps = [#map2, #map3, #map4, #map5, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_2, %expanded_1, %expanded, %7 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<11x1xi64>, tensor<7xi64>) outs(%12 : tensor<1x4x11x7xf32>) {
    ^bb0(%in: i64, %in_14: i64, %in_15: i64, %in_16: i64, %out: f32):
      %27 = arith.cmpi slt, %in, %c0_i64 : i64
      %28 = arith.addi %in, %c1_i64 : i64
      %29 = arith.select %27, %28, %in : i64
      %30 = arith.index_cast %29 : i64 to index
      %31 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %32 = arith.addi %in_14, %c4_i64 : i64
      %33 = arith.select %31, %32, %in_14 : i64
      %34 = arith.index_cast %33 : i64 to index
      %35 = arith.cmpi slt, %in_15, %c0_i64 : i64
      %36 = arith.addi %in_15, %c8_i64 : i64
      %37 = arith.select %35, %36, %in_15 : i64
      %38 = arith.index_cast %37 : i64 to index
      %39 = arith.cmpi slt, %in_16, %c0_i64 : i64
      %40 = arith.addi %in_16, %c7_i64 : i64
      %41 = arith.select %39, %40, %in_16 : i64
      %42 = arith.index_cast %41 : i64 to index
      %extracted = tensor.extract %arg0[%30, %34, %38, %42] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x11x7xf32>
    %14 = tensor.empty() : tensor<10xi64>
    %15 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel"]} outs(%14 : tensor<10xi64>) {
    ^bb0(%out: i64):
      %27 = linalg.index 0 : index
      %28 = arith.index_cast %27 : index to i64
      %29 = arith.addi %28, %c-1_i64 : i64
      linalg.yield %29 : i64
    } -> tensor<10xi64>
    %16 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%15 : tensor<10xi64>) outs(%14 : tensor<10xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = math.absi %in : i64
      linalg.yield %27 : i64
    } -> tensor<10xi64>
    %17 = linalg.generic {indexing_maps = [#map1, #map, #map], iterator_types = ["parallel"]} ins(%cst, %16 : tensor<i64>, tensor<10xi64>) outs(%14 : tensor<10xi64>) {
    ^bb0(%in: i64, %in_14: i64, %out: i64):
      %27 = arith.subi %in, %in_14 : i64
      linalg.yield %27 : i64
    } -> tensor<10xi64>
    %18 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%17 : tensor<10xi64>) outs(%14 : tensor<10xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = math.absi %in : i64
      linalg.yield %27 : i64
    } -> tensor<10xi64>
    %19 = linalg.generic {indexing_maps = [#map1, #map, #map], iterator_types = ["parallel"]} ins(%cst, %18 : tensor<i64>, tensor<10xi64>) outs(%14 : tensor<10xi64>) {
    ^bb0(%in: i64, %in_14: i64, %out: i64):
      %27 = arith.subi %in, %in_14 : i64
      linalg.yield %27 : i64
    } -> tensor<10xi64>
    %20 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel"]} outs(%0 : tensor<11xi64>) {
    ^bb0(%out: i64):
      %27 = linalg.index 0 : index
      %28 = arith.index_cast %27 : index to i64
      linalg.yield %28 : i64
    } -> tensor<11xi64>
    %expanded_3 = tensor.expand_shape %20 [[0, 1]] output_shape [11, 1] : tensor<11xi64> into tensor<11x1xi64>
    %21 = tensor.empty() : tensor<1x4x11x10xf32>
    %22 = linalg.generic {indexing_maps = [#map2, #map3, #map4, #map5, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_2, %expanded_1, %expanded_3, %19 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<11x1xi64>, tensor<10xi64>) outs(%21 : tensor<1x4x11x10xf32>) {
    ^bb0(%in: i64, %in_14: i64, %in_15: i64, %in_16: i64, %out: f32):
      %27 = arith.cmpi slt, %in, %c0_i64 : i64
      %28 = arith.addi %in, %c1_i64 : i64
      %29 = arith.select %27, %28, %in : i64
      %30 = arith.index_cast %29 : i64 to index
      %31 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %32 = arith.addi %in_14, %c4_i64 : i64
      %33 = arith.select %31, %32, %in_14 : i64
      %34 = arith.index_cast %33 : i64 to index
      %35 = arith.cmpi slt, %in_15, %c0_i64 : i64
      %36 = arith.addi %in_15, %c11_i64 : i64
      %37 = arith.select %35, %36, %in_15 : i64
      %38 = arith.index_cast %37 : i64 to index
      %39 = arith.cmpi slt, %in_16, %c0_i64 : i64
      %40 = arith.addi %in_16, %c7_i64 : i64
      %41 = arith.select %39, %40, %in_16 : i64
      %42 = arith.index_cast %41 : i64 to index
      %extracted = tensor.extract %13[%30, %34, %38, %42] : tensor<1x4x11x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x11x10xf32>
    %23 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%1 : tensor<11xi64>) outs(%0 : tensor<11xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = arith.maxsi %in, %c0_i64 : i64
      %28 = arith.minsi %27, %c7_i64 : i64
      linalg.yield %28 : i64
    } -> tensor<11xi64>
    %expanded_4 = tensor.expand_shape %23 [[0, 1]] output_shape [11, 1] : tensor<11xi64> into tensor<11x1xi64>
    %24 = linalg.generic {indexing_maps = [#map2, #map3, #map4, #map5, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_2, %expanded_1, %expanded_4, %7 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<11x1xi64>, tensor<7xi64>) outs(%12 : tensor<1x4x11x7xf32>) {
    ^bb0(%in: i64, %in_14: i64, %in_15: i64, %in_16: i64, %out: f32):
      %27 = arith.cmpi slt, %in, %c0_i64 : i64
      %28 = arith.addi %in, %c1_i64 : i64
      %29 = arith.select %27, %28, %in : i64
      %30 = arith.index_cast %29 : i64 to index
      %31 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %32 = arith.addi %in_14, %c4_i64 : i64
      %33 = arith.select %31, %32, %in_14 : i64
      %34 = arith.index_cast %33 : i64 to index
      %35 = arith.cmpi slt, %in_15, %c0_i64 : i64
      %36 = arith.addi %in_15, %c8_i64 : i64
      %37 = arith.select %35, %36, %in_15 : i64
      %38 = arith.index_cast %37 : i64 to index
      %39 = arith.cmpi slt, %in_16, %c0_i64 : i64
      %40 = arith.addi %in_16, %c7_i64 : i64
      %41 = arith.select %39, %40, %in_16 : i64
      %42 = arith.index_cast %41 : i64 to index
      %extracted = tensor.extract %arg0[%30, %34, %38, %42] : tensor<1x4x8x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x11x7xf32>
    %25 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%15 : tensor<10xi64>) outs(%14 : tensor<10xi64>) {
    ^bb0(%in: i64, %out: i64):
      %27 = arith.maxsi %in, %c0_i64 : i64
      %28 = arith.minsi %27, %c6_i64 : i64
      linalg.yield %28 : i64
    } -> tensor<10xi64>
    %26 = linalg.generic {indexing_maps = [#map2, #map3, #map4, #map5, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded_2, %expanded_1, %expanded_3, %25 : tensor<1x1x1x1xi64>, tensor<4x1x1xi64>, tensor<11x1xi64>, tensor<10xi64>) outs(%21 : tensor<1x4x11x10xf32>) {
    ^bb0(%in: i64, %in_14: i64, %in_15: i64, %in_16: i64, %out: f32):
      %27 = arith.cmpi slt, %in, %c0_i64 : i64
      %28 = arith.addi %in, %c1_i64 : i64
      %29 = arith.select %27, %28, %in : i64
      %30 = arith.index_cast %29 : i64 to index
      %31 = arith.cmpi slt, %in_14, %c0_i64 : i64
      %32 = arith.addi %in_14, %c4_i64 : i64
      %33 = arith.select %31, %32, %in_14 : i64
      %34 = arith.index_cast %33 : i64 to index
      %35 = arith.cmpi slt, %in_15, %c0_i64 : i64
      %36 = arith.addi %in_15, %c11_i64 : i64
      %37 = arith.select %35, %36, %in_15 : i64
      %38 = arith.index_cast %37 : i64 to index
      %39 = arith.cmpi slt, %in_16, %c0_i64 : i64
      %40 = arith.addi %in_16, %c7_i64 : i64
      %41 = arith.select %39, %40, %in_16 : i64
      %42 = arith.index_cast %41 : i64 to index
      %extracted = tensor.extract %24[%30, %34, %38, %42] : tensor<1x4x11x7xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x4x11x10xf32>
    %extracted_slice = tensor.extract_slice %21[0, 0, 0, 1] [1, 4, 11, 7] [1, 1, 1, 1] : tensor<1x4x11x10xf32> to tensor<1x4x11x7xf32>
    %inserted_slice = tensor.insert_slice %arg0 into %extracted_slice[0, 0, 2, 0] [1, 4, 8, 7] [1, 1, 1, 1] : tensor<1x4x8x7xf32> into tensor<1x4x11x7xf32>
    %inserted_slice_5 = tensor.insert_slice %inserted_slice into %21[0, 0, 0, 1] [1, 4, 11, 7] [1, 1, 1, 1] : tensor<1x4x11x7xf32> into tensor<1x4x11x10xf32>
    %extracted_slice_6 = tensor.extract_slice %inserted_slice_5[0, 0, 0, 7] [1, 4, 11, 1] [1, 1, 1, 1] : tensor<1x4x11x10xf32> to tensor<1x4x11x1xf32>
    %inserted_slice_7 = tensor.insert_slice %extracted_slice_6 into %inserted_slice_5[0, 0, 0, 0] [1, 4, 11, 1] [1, 1, 1, 1] : tensor<1x4x11x1xf32> into tensor<1x4x11x10xf32>
    %extracted_slice_8 = tensor.extract_slice %inserted_slice_7[0, 0, 0, 1] [1, 4, 11, 2] [1, 1, 1, 1] : tensor<1x4x11x10xf32> to tensor<1x4x11x2xf32>
    %inserted_slice_9 = tensor.insert_slice %extracted_slice_8 into %inserted_slice_7[0, 0, 0, 8] [1, 4, 11, 2] [1, 1, 1, 1] : tensor<1x4x11x2xf32> into tensor<1x4x11x10xf32>
    %extracted_slice_10 = tensor.extract_slice %inserted_slice_9[0, 0, 8, 0] [1, 4, 2, 10] [1, 1, 1, 1] : tensor<1x4x11x10xf32> to tensor<1x4x2x10xf32>
    %inserted_slice_11 = tensor.insert_slice %extracted_slice_10 into %inserted_slice_9[0, 0, 0, 0] [1, 4, 2, 10] [1, 1, 1, 1] : tensor<1x4x2x10xf32> into tensor<1x4x11x10xf32>
    %extracted_slice_12 = tensor.extract_slice %inserted_slice_11[0, 0, 2, 0] [1, 4, 1, 10] [1, 1, 1, 1] : tensor<1x4x11x10xf32> to tensor<1x4x1x10xf32>
    %inserted_slice_13 = tensor.insert_slice %extracted_slice_12 into %inserted_slice_11[0, 0, 10, 0] [1, 4, 1, 10] [1, 1, 1, 1] : tensor<1x4x1x10xf32> into tensor<1x4x11x10xf32>
    return %22, %26, %inserted_slice_13 : tensor<1x4x11x10xf32>, tensor<1x4x11x10xf32>, tensor<1x4x11x10xf32>
  }
}
