#map = affine_map<(d0, d1, d2) -> (d0, d1)>
#map1 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map2 = affine_map<(d0) -> (d0)>
#map3 = affine_map<(d0, d1) -> (d0)>
#map4 = affine_map<(d0, d1) -> (d0, d1)>
#map5 = affine_map<(d0, d1, d2) -> (d1, d2)>
#map6 = affine_map<(d0, d1) -> (d1)>
#map7 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map8 = affine_map<(d0, d1) -> ()>
#map9 = affine_map<(d0, d1) -> (0, d1)>
#map10 = affine_map<(d0, d1) -> (d0, 0)>
#map11 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map12 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map13 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
#map14 = affine_map<(d0, d1, d2, d3) -> ()>
#map15 = affine_map<(d0, d1, d2) -> (d0, d2)>
module {
  func.func @main(%arg0: tensor<?x?xi64>) -> tensor<?x8xf32> {
    %c2_i64 = arith.constant 2 : i64
    %c3_i64 = arith.constant 3 : i64
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c20 = arith.constant 20 : index
    %c64 = arith.constant 64 : index
    %c8_i64 = arith.constant 8 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %c24_i64 = arith.constant 24 : i64
    %c4_i64 = arith.constant 4 : i64
    %cst_0 = arith.constant 0xFF800000 : f32
    %true = arith.constant true
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<f32>
    %cst_2 = arith.constant dense<0xFF800000> : tensor<f32>
    %cst_3 = arith.constant dense<true> : tensor<i1>
    %cst_4 = arith.constant 0xFFF0000000000000 : f64
    %cst_5 = arith.constant 0.70710678118654757 : f64
    %cst_6 = arith.constant dense_resource<torch_tensor_24_torch.float32> : tensor<24xf32>
    %cst_7 = arith.constant dense_resource<torch_tensor_24_8_torch.float32> : tensor<24x8xf32>
    %cst_8 = arith.constant dense_resource<torch_tensor_64_8_torch.float32> : tensor<64x8xf32>
    %cst_9 = arith.constant dense_resource<torch_tensor_20_8_torch.float32> : tensor<20x8xf32>
    %dim = tensor.dim %arg0, %c0 : tensor<?x?xi64>
    %0 = arith.index_cast %dim : index to i64
    %dim_10 = tensor.dim %arg0, %c1 : tensor<?x?xi64>
    %1 = arith.index_cast %dim_10 : index to i64
    %2 = tensor.empty(%dim) : tensor<?x1x8xf32>
    %cast = tensor.cast %arg0 : tensor<?x?xi64> to tensor<?x1xi64>
    %3 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%cast : tensor<?x1xi64>) outs(%2 : tensor<?x1x8xf32>) {
    ^bb0(%in: i64, %out: f32):
      %176 = arith.index_cast %in : i64 to index
      %177 = linalg.index 2 : index
      %178 = arith.cmpi slt, %176, %c20 : index
      cf.assert %178, "index must be smaller than dim size"
      %179 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %179, "index must be larger or equal to 0"
      %extracted = tensor.extract %cst_9[%176, %177] : tensor<20x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x1x8xf32>
    %4 = tensor.empty() : tensor<1xi64>
    %5 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%4 : tensor<1xi64>) {
    ^bb0(%out: i64):
      linalg.yield %c0_i64 : i64
    } -> tensor<1xi64>
    %6 = tensor.empty() : tensor<1x8xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map4], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<1xi64>) outs(%6 : tensor<1x8xf32>) {
    ^bb0(%in: i64, %out: f32):
      %176 = arith.index_cast %in : i64 to index
      %177 = linalg.index 1 : index
      %178 = arith.cmpi slt, %176, %c64 : index
      cf.assert %178, "index must be smaller than dim size"
      %179 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %179, "index must be larger or equal to 0"
      %extracted = tensor.extract %cst_8[%176, %177] : tensor<64x8xf32>
      linalg.yield %extracted : f32
    } -> tensor<1x8xf32>
    %8 = linalg.generic {indexing_maps = [#map1, #map5, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%3, %7 : tensor<?x1x8xf32>, tensor<1x8xf32>) outs(%2 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_36: f32, %out: f32):
      %176 = arith.addf %in, %in_36 : f32
      linalg.yield %176 : f32
    } -> tensor<?x1x8xf32>
    %collapsed = tensor.collapse_shape %8 [[0], [1, 2]] : tensor<?x1x8xf32> into tensor<?x8xf32>
    %9 = tensor.empty() : tensor<8x24xf32>
    %transposed = linalg.transpose ins(%cst_7 : tensor<24x8xf32>) outs(%9 : tensor<8x24xf32>) permutation = [1, 0] 
    %dim_11 = tensor.dim %arg0, %c0 : tensor<?x?xi64>
    %10 = tensor.empty(%dim_11) : tensor<?x24xf32>
    %11 = linalg.fill ins(%cst : f32) outs(%10 : tensor<?x24xf32>) -> tensor<?x24xf32>
    %12 = linalg.matmul ins(%collapsed, %transposed : tensor<?x8xf32>, tensor<8x24xf32>) outs(%11 : tensor<?x24xf32>) -> tensor<?x24xf32>
    %13 = linalg.generic {indexing_maps = [#map4, #map6, #map4], iterator_types = ["parallel", "parallel"]} ins(%12, %cst_6 : tensor<?x24xf32>, tensor<24xf32>) outs(%10 : tensor<?x24xf32>) {
    ^bb0(%in: f32, %in_36: f32, %out: f32):
      %176 = arith.addf %in, %in_36 : f32
      linalg.yield %176 : f32
    } -> tensor<?x24xf32>
    %14 = arith.cmpi slt, %0, %c0_i64 : i64
    %15 = arith.select %14, %c1_i64, %0 : i64
    %16 = arith.extui %14 : i1 to i64
    %17 = arith.muli %15, %1 : i64
    %18 = arith.addi %16, %c1_i64 : i64
    %19 = arith.cmpi slt, %1, %c0_i64 : i64
    %20 = arith.select %19, %15, %17 : i64
    %21 = arith.select %19, %18, %16 : i64
    %22 = arith.muli %20, %c24_i64 : i64
    %23 = arith.cmpi sle, %21, %c1_i64 : i64
    cf.assert %23, "must have at most one inferred (negative) dimension"
    %24 = arith.index_cast %dim_11 : index to i64
    %25 = arith.muli %24, %c24_i64 : i64
    %26 = arith.divsi %25, %22 : i64
    %27 = arith.select %14, %26, %0 : i64
    %28 = arith.select %19, %26, %1 : i64
    cf.assert %23, "must have at most one inferred (negative) dimension"
    %29 = arith.muli %27, %28 : i64
    %30 = arith.muli %29, %c24_i64 : i64
    %31 = arith.divsi %30, %22 : i64
    %32 = arith.select %14, %31, %0 : i64
    %33 = arith.select %19, %31, %1 : i64
    %from_elements = tensor.from_elements %32, %33, %c3_i64, %c2_i64, %c4_i64 : tensor<5xi64>
    %reshape = tensor.reshape %13(%from_elements) : (tensor<?x24xf32>, tensor<5xi64>) -> tensor<?x?x3x2x4xf32>
    %34 = arith.index_cast %32 : i64 to index
    %35 = arith.index_cast %33 : i64 to index
    %36 = tensor.empty(%34, %35) : tensor<3x?x2x?x4xf32>
    %transposed_12 = linalg.transpose ins(%reshape : tensor<?x?x3x2x4xf32>) outs(%36 : tensor<3x?x2x?x4xf32>) permutation = [2, 0, 3, 1, 4] 
    %extracted_slice = tensor.extract_slice %transposed_12[0, 0, 0, 0, 0] [1, %34, 2, %35, 4] [1, 1, 1, 1, 1] : tensor<3x?x2x?x4xf32> to tensor<1x?x2x?x4xf32>
    %extracted_slice_13 = tensor.extract_slice %transposed_12[1, 0, 0, 0, 0] [1, %34, 2, %35, 4] [1, 1, 1, 1, 1] : tensor<3x?x2x?x4xf32> to tensor<1x?x2x?x4xf32>
    %extracted_slice_14 = tensor.extract_slice %transposed_12[2, 0, 0, 0, 0] [1, %34, 2, %35, 4] [1, 1, 1, 1, 1] : tensor<3x?x2x?x4xf32> to tensor<1x?x2x?x4xf32>
    %collapsed_15 = tensor.collapse_shape %extracted_slice [[0, 1], [2], [3], [4]] : tensor<1x?x2x?x4xf32> into tensor<?x2x?x4xf32>
    %collapsed_16 = tensor.collapse_shape %extracted_slice_13 [[0, 1], [2], [3], [4]] : tensor<1x?x2x?x4xf32> into tensor<?x2x?x4xf32>
    %collapsed_17 = tensor.collapse_shape %extracted_slice_14 [[0, 1], [2], [3], [4]] : tensor<1x?x2x?x4xf32> into tensor<?x2x?x4xf32>
    %37 = tensor.empty(%34, %35) : tensor<?x2x?x4xf32>
    %38 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed_15 : tensor<?x2x?x4xf32>) outs(%37 : tensor<?x2x?x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %176 = arith.truncf %cst_5 : f64 to f32
      %177 = arith.mulf %in, %176 : f32
      linalg.yield %177 : f32
    } -> tensor<?x2x?x4xf32>
    %39 = arith.cmpi sge, %1, %c0_i64 : i64
    cf.assert %39, "negative values not allowed in new dimensions"
    cf.assert %39, "negative values not allowed in new dimensions"
    %40 = tensor.empty(%dim_10, %dim_10) : tensor<?x?xi1>
    %41 = linalg.generic {indexing_maps = [#map8, #map4], iterator_types = ["parallel", "parallel"]} ins(%cst_3 : tensor<i1>) outs(%40 : tensor<?x?xi1>) {
    ^bb0(%in: i1, %out: i1):
      linalg.yield %in : i1
    } -> tensor<?x?xi1>
    %42 = tensor.empty(%dim_10) : tensor<?xi64>
    %43 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%42 : tensor<?xi64>) {
    ^bb0(%out: i64):
      %176 = linalg.index 0 : index
      %177 = arith.index_cast %176 : index to i64
      linalg.yield %177 : i64
    } -> tensor<?xi64>
    %expanded = tensor.expand_shape %43 [[0, 1]] output_shape [1, %dim_10] : tensor<?xi64> into tensor<1x?xi64>
    %expanded_18 = tensor.expand_shape %43 [[0, 1]] output_shape [%dim_10, 1] : tensor<?xi64> into tensor<?x1xi64>
    %44 = tensor.empty(%dim_10, %dim_10) : tensor<?x?xi64>
    %45 = linalg.generic {indexing_maps = [#map9, #map10, #map4], iterator_types = ["parallel", "parallel"]} ins(%expanded, %expanded_18 : tensor<1x?xi64>, tensor<?x1xi64>) outs(%44 : tensor<?x?xi64>) {
    ^bb0(%in: i64, %in_36: i64, %out: i64):
      %176 = arith.subi %in, %in_36 : i64
      linalg.yield %176 : i64
    } -> tensor<?x?xi64>
    %46 = tensor.empty(%dim_10, %dim_10) : tensor<?x?xi1>
    %47 = linalg.generic {indexing_maps = [#map4, #map4], iterator_types = ["parallel", "parallel"]} ins(%45 : tensor<?x?xi64>) outs(%46 : tensor<?x?xi1>) {
    ^bb0(%in: i64, %out: i1):
      %176 = arith.cmpi sle, %in, %c0_i64 : i64
      linalg.yield %176 : i1
    } -> tensor<?x?xi1>
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %true, "mismatched size for broadcast"
    %48 = linalg.generic {indexing_maps = [#map4, #map4, #map4], iterator_types = ["parallel", "parallel"]} ins(%47, %41 : tensor<?x?xi1>, tensor<?x?xi1>) outs(%46 : tensor<?x?xi1>) {
    ^bb0(%in: i1, %in_36: i1, %out: i1):
      %176 = arith.andi %in, %in_36 : i1
      linalg.yield %176 : i1
    } -> tensor<?x?xi1>
    %49 = tensor.empty(%dim_10, %dim_10) : tensor<?x?xf32>
    %50 = linalg.generic {indexing_maps = [#map4, #map8, #map8, #map4], iterator_types = ["parallel", "parallel"]} ins(%48, %cst_1, %cst_2 : tensor<?x?xi1>, tensor<f32>, tensor<f32>) outs(%49 : tensor<?x?xf32>) {
    ^bb0(%in: i1, %in_36: f32, %in_37: f32, %out: f32):
      %176 = arith.select %in, %in_36, %in_37 : f32
      linalg.yield %176 : f32
    } -> tensor<?x?xf32>
    %51 = tensor.empty(%34, %35) : tensor<?x2x4x?xf32>
    %transposed_19 = linalg.transpose ins(%collapsed_16 : tensor<?x2x?x4xf32>) outs(%51 : tensor<?x2x4x?xf32>) permutation = [0, 1, 3, 2] 
    %52 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%transposed_19 : tensor<?x2x4x?xf32>) outs(%51 : tensor<?x2x4x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %176 = arith.truncf %cst_5 : f64 to f32
      %177 = arith.mulf %in, %176 : f32
      linalg.yield %177 : f32
    } -> tensor<?x2x4x?xf32>
    %53 = arith.muli %0, %c2_i64 : i64
    %54 = arith.cmpi sge, %0, %c0_i64 : i64
    cf.assert %54, "unimplemented: dynamic negative broadcast sizes"
    %55 = arith.cmpi sge, %1, %c0_i64 : i64
    cf.assert %55, "unimplemented: dynamic negative broadcast sizes"
    %56 = tensor.empty(%dim, %dim_10) : tensor<?x2x?x4xf32>
    %57 = linalg.generic {indexing_maps = [#map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%56 : tensor<?x2x?x4xf32>) {
    ^bb0(%out: f32):
      %176 = linalg.index 0 : index
      %177 = linalg.index 1 : index
      %178 = linalg.index 2 : index
      %179 = linalg.index 3 : index
      %180 = arith.cmpi eq, %34, %c1 : index
      %181 = arith.select %180, %c0, %176 : index
      %182 = arith.cmpi eq, %35, %c1 : index
      %183 = arith.select %182, %c0, %178 : index
      %extracted = tensor.extract %38[%181, %177, %183, %179] : tensor<?x2x?x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x?x4xf32>
    %58 = arith.cmpi slt, %53, %c0_i64 : i64
    %59 = arith.select %58, %c1_i64, %53 : i64
    %60 = arith.extui %58 : i1 to i64
    %61 = arith.muli %59, %1 : i64
    %62 = arith.addi %60, %c1_i64 : i64
    %63 = arith.select %19, %59, %61 : i64
    %64 = arith.select %19, %62, %60 : i64
    %65 = arith.muli %63, %c4_i64 : i64
    %66 = arith.cmpi sle, %64, %c1_i64 : i64
    cf.assert %66, "must have at most one inferred (negative) dimension"
    %67 = arith.muli %53, %1 : i64
    %68 = arith.muli %67, %c4_i64 : i64
    %69 = arith.divsi %68, %65 : i64
    %70 = arith.select %58, %69, %53 : i64
    %71 = arith.select %19, %69, %1 : i64
    %from_elements_20 = tensor.from_elements %70, %71, %c4_i64 : tensor<3xi64>
    %reshape_21 = tensor.reshape %57(%from_elements_20) : (tensor<?x2x?x4xf32>, tensor<3xi64>) -> tensor<?x?x4xf32>
    cf.assert %54, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %55, "unimplemented: dynamic negative broadcast sizes"
    %72 = tensor.empty(%dim, %dim_10) : tensor<?x2x4x?xf32>
    %73 = linalg.generic {indexing_maps = [#map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%72 : tensor<?x2x4x?xf32>) {
    ^bb0(%out: f32):
      %176 = linalg.index 0 : index
      %177 = linalg.index 1 : index
      %178 = linalg.index 2 : index
      %179 = linalg.index 3 : index
      %180 = arith.cmpi eq, %34, %c1 : index
      %181 = arith.select %180, %c0, %176 : index
      %182 = arith.cmpi eq, %35, %c1 : index
      %183 = arith.select %182, %c0, %179 : index
      %extracted = tensor.extract %52[%181, %177, %178, %183] : tensor<?x2x4x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x4x?xf32>
    %74 = arith.muli %59, %c4_i64 : i64
    %75 = arith.muli %74, %1 : i64
    %76 = arith.select %19, %74, %75 : i64
    cf.assert %66, "must have at most one inferred (negative) dimension"
    %77 = arith.muli %0, %c8_i64 : i64
    %78 = arith.muli %77, %1 : i64
    %79 = arith.divsi %78, %76 : i64
    %80 = arith.select %58, %79, %53 : i64
    %81 = arith.select %19, %79, %1 : i64
    %from_elements_22 = tensor.from_elements %80, %c4_i64, %81 : tensor<3xi64>
    %reshape_23 = tensor.reshape %73(%from_elements_22) : (tensor<?x2x4x?xf32>, tensor<3xi64>) -> tensor<?x4x?xf32>
    %82 = arith.index_cast %70 : i64 to index
    %83 = arith.index_cast %71 : i64 to index
    %84 = arith.index_cast %81 : i64 to index
    %85 = arith.cmpi eq, %70, %80 : i64
    cf.assert %85, "mismatching contracting dimension"
    %86 = tensor.empty(%82, %83, %84) : tensor<?x?x?xf32>
    %87 = linalg.fill ins(%cst : f32) outs(%86 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %88 = linalg.batch_matmul ins(%reshape_21, %reshape_23 : tensor<?x?x4xf32>, tensor<?x4x?xf32>) outs(%87 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %89 = arith.muli %15, %c2_i64 : i64
    %90 = arith.muli %89, %1 : i64
    %91 = arith.select %19, %89, %90 : i64
    %92 = arith.muli %91, %1 : i64
    %93 = arith.addi %21, %c1_i64 : i64
    %94 = arith.select %19, %89, %92 : i64
    %95 = arith.select %19, %93, %16 : i64
    %96 = arith.cmpi sle, %95, %c1_i64 : i64
    cf.assert %96, "must have at most one inferred (negative) dimension"
    %97 = arith.muli %70, %71 : i64
    %98 = arith.muli %97, %81 : i64
    %99 = arith.divsi %98, %94 : i64
    %100 = arith.select %14, %99, %0 : i64
    %101 = arith.select %19, %99, %1 : i64
    %from_elements_24 = tensor.from_elements %100, %c2_i64, %101, %101 : tensor<4xi64>
    %reshape_25 = tensor.reshape %88(%from_elements_24) : (tensor<?x?x?xf32>, tensor<4xi64>) -> tensor<?x2x?x?xf32>
    %102 = arith.index_cast %100 : i64 to index
    %103 = arith.index_cast %101 : i64 to index
    %104 = arith.cmpi eq, %103, %dim_10 : index
    cf.assert %104, "mismatched size for broadcast"
    cf.assert %104, "mismatched size for broadcast"
    %105 = tensor.empty(%102, %103, %103) : tensor<?x2x?x?xf32>
    %106 = linalg.generic {indexing_maps = [#map7, #map11, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%reshape_25, %50 : tensor<?x2x?x?xf32>, tensor<?x?xf32>) outs(%105 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %in_36: f32, %out: f32):
      %176 = arith.addf %in, %in_36 : f32
      linalg.yield %176 : f32
    } -> tensor<?x2x?x?xf32>
    %107 = tensor.empty(%102, %103) : tensor<?x2x?xi64>
    %108 = linalg.fill ins(%c0_i64 : i64) outs(%107 : tensor<?x2x?xi64>) -> tensor<?x2x?xi64>
    %109 = tensor.empty(%102, %103) : tensor<?x2x?xf32>
    %110 = linalg.fill ins(%cst_0 : f32) outs(%109 : tensor<?x2x?xf32>) -> tensor<?x2x?xf32>
    %111:2 = linalg.generic {indexing_maps = [#map7, #map12, #map12], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%106 : tensor<?x2x?x?xf32>) outs(%110, %108 : tensor<?x2x?xf32>, tensor<?x2x?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_36: i64):
      %176 = linalg.index 3 : index
      %177 = arith.index_cast %176 : index to i64
      %178 = arith.maximumf %in, %out : f32
      %179 = arith.cmpf ogt, %in, %out : f32
      %180 = arith.select %179, %177, %out_36 : i64
      linalg.yield %178, %180 : f32, i64
    } -> (tensor<?x2x?xf32>, tensor<?x2x?xi64>)
    %expanded_26 = tensor.expand_shape %111#0 [[0], [1], [2, 3]] output_shape [%102, 2, %103, 1] : tensor<?x2x?xf32> into tensor<?x2x?x1xf32>
    %112 = linalg.generic {indexing_maps = [#map7, #map13, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%106, %expanded_26 : tensor<?x2x?x?xf32>, tensor<?x2x?x1xf32>) outs(%105 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %in_36: f32, %out: f32):
      %176 = arith.subf %in, %in_36 : f32
      linalg.yield %176 : f32
    } -> tensor<?x2x?x?xf32>
    %113 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%112 : tensor<?x2x?x?xf32>) outs(%105 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %176 = math.exp %in : f32
      linalg.yield %176 : f32
    } -> tensor<?x2x?x?xf32>
    %114 = tensor.empty(%102, %103) : tensor<?x2x?x1xf32>
    %115 = linalg.fill ins(%cst : f32) outs(%114 : tensor<?x2x?x1xf32>) -> tensor<?x2x?x1xf32>
    %116 = linalg.generic {indexing_maps = [#map7, #map13], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%113 : tensor<?x2x?x?xf32>) outs(%115 : tensor<?x2x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %176 = arith.addf %in, %out : f32
      linalg.yield %176 : f32
    } -> tensor<?x2x?x1xf32>
    %117 = linalg.generic {indexing_maps = [#map7, #map13, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%113, %116 : tensor<?x2x?x?xf32>, tensor<?x2x?x1xf32>) outs(%105 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %in_36: f32, %out: f32):
      %176 = arith.divf %in, %in_36 : f32
      linalg.yield %176 : f32
    } -> tensor<?x2x?x?xf32>
    %118 = tensor.empty(%102, %103, %103) : tensor<?x2x?x?xi1>
    %119 = linalg.generic {indexing_maps = [#map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%106 : tensor<?x2x?x?xf32>) outs(%118 : tensor<?x2x?x?xi1>) {
    ^bb0(%in: f32, %out: i1):
      %176 = arith.extf %in : f32 to f64
      %177 = arith.cmpf oeq, %176, %cst_4 : f64
      linalg.yield %177 : i1
    } -> tensor<?x2x?x?xi1>
    %120 = tensor.empty(%102, %103) : tensor<?x2x?x1xi1>
    %121 = linalg.fill ins(%true : i1) outs(%120 : tensor<?x2x?x1xi1>) -> tensor<?x2x?x1xi1>
    %122 = linalg.generic {indexing_maps = [#map7, #map13], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%119 : tensor<?x2x?x?xi1>) outs(%121 : tensor<?x2x?x1xi1>) {
    ^bb0(%in: i1, %out: i1):
      %176 = arith.andi %in, %out : i1
      linalg.yield %176 : i1
    } -> tensor<?x2x?x1xi1>
    %123 = arith.cmpi sge, %100, %c0_i64 : i64
    cf.assert %123, "negative values not allowed in new dimensions"
    %124 = arith.index_cast %100 : i64 to index
    %125 = arith.cmpi sge, %101, %c0_i64 : i64
    cf.assert %125, "negative values not allowed in new dimensions"
    %126 = arith.index_cast %101 : i64 to index
    cf.assert %125, "negative values not allowed in new dimensions"
    %127 = tensor.empty(%124, %126, %126) : tensor<?x2x?x?xf32>
    %128 = linalg.generic {indexing_maps = [#map14, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_1 : tensor<f32>) outs(%127 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x2x?x?xf32>
    %129 = arith.cmpi eq, %102, %124 : index
    cf.assert %129, "mismatched size for broadcast"
    %130 = arith.cmpi eq, %103, %126 : index
    cf.assert %130, "mismatched size for broadcast"
    %131 = arith.cmpi eq, %126, %103 : index
    cf.assert %131, "mismatched size for broadcast"
    %132 = tensor.empty(%102, %103, %126) : tensor<?x2x?x?xf32>
    %133 = linalg.generic {indexing_maps = [#map13, #map7, #map7, #map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%122, %128, %117 : tensor<?x2x?x1xi1>, tensor<?x2x?x?xf32>, tensor<?x2x?x?xf32>) outs(%132 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: i1, %in_36: f32, %in_37: f32, %out: f32):
      %176 = arith.select %in, %in_36, %in_37 : f32
      linalg.yield %176 : f32
    } -> tensor<?x2x?x?xf32>
    cf.assert %54, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %55, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %55, "unimplemented: dynamic negative broadcast sizes"
    %134 = tensor.empty(%dim, %dim_10, %dim_10) : tensor<?x2x?x?xf32>
    %135 = linalg.generic {indexing_maps = [#map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%134 : tensor<?x2x?x?xf32>) {
    ^bb0(%out: f32):
      %176 = linalg.index 0 : index
      %177 = linalg.index 1 : index
      %178 = linalg.index 2 : index
      %179 = linalg.index 3 : index
      %180 = arith.cmpi eq, %102, %c1 : index
      %181 = arith.select %180, %c0, %176 : index
      %182 = arith.cmpi eq, %103, %c1 : index
      %183 = arith.select %182, %c0, %178 : index
      %184 = arith.cmpi eq, %126, %c1 : index
      %185 = arith.select %184, %c0, %179 : index
      %extracted = tensor.extract %133[%181, %177, %183, %185] : tensor<?x2x?x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x?x?xf32>
    %136 = arith.muli %63, %1 : i64
    %137 = arith.addi %64, %c1_i64 : i64
    %138 = arith.select %19, %59, %136 : i64
    %139 = arith.select %19, %137, %60 : i64
    %140 = arith.cmpi sle, %139, %c1_i64 : i64
    cf.assert %140, "must have at most one inferred (negative) dimension"
    %141 = arith.muli %67, %1 : i64
    %142 = arith.divsi %141, %138 : i64
    %143 = arith.select %58, %142, %53 : i64
    %144 = arith.select %19, %142, %1 : i64
    %from_elements_27 = tensor.from_elements %143, %144, %144 : tensor<3xi64>
    %reshape_28 = tensor.reshape %135(%from_elements_27) : (tensor<?x2x?x?xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    cf.assert %54, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %55, "unimplemented: dynamic negative broadcast sizes"
    %145 = linalg.generic {indexing_maps = [#map7], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%56 : tensor<?x2x?x4xf32>) {
    ^bb0(%out: f32):
      %176 = linalg.index 0 : index
      %177 = linalg.index 1 : index
      %178 = linalg.index 2 : index
      %179 = linalg.index 3 : index
      %180 = arith.cmpi eq, %34, %c1 : index
      %181 = arith.select %180, %c0, %176 : index
      %182 = arith.cmpi eq, %35, %c1 : index
      %183 = arith.select %182, %c0, %178 : index
      %extracted = tensor.extract %collapsed_17[%181, %177, %183, %179] : tensor<?x2x?x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x?x4xf32>
    cf.assert %66, "must have at most one inferred (negative) dimension"
    %reshape_29 = tensor.reshape %145(%from_elements_20) : (tensor<?x2x?x4xf32>, tensor<3xi64>) -> tensor<?x?x4xf32>
    %146 = arith.index_cast %143 : i64 to index
    %147 = arith.index_cast %144 : i64 to index
    %148 = arith.cmpi eq, %143, %70 : i64
    cf.assert %148, "mismatching contracting dimension"
    %149 = arith.cmpi eq, %144, %71 : i64
    cf.assert %149, "mismatching contracting dimension"
    %150 = tensor.empty(%146, %147) : tensor<?x?x4xf32>
    %151 = linalg.fill ins(%cst : f32) outs(%150 : tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
    %152 = linalg.batch_matmul ins(%reshape_28, %reshape_29 : tensor<?x?x?xf32>, tensor<?x?x4xf32>) outs(%151 : tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
    %153 = arith.muli %91, %c4_i64 : i64
    cf.assert %23, "must have at most one inferred (negative) dimension"
    %154 = arith.muli %143, %144 : i64
    %155 = arith.muli %154, %c4_i64 : i64
    %156 = arith.divsi %155, %153 : i64
    %157 = arith.select %14, %156, %0 : i64
    %158 = arith.select %19, %156, %1 : i64
    %from_elements_30 = tensor.from_elements %157, %c2_i64, %158, %c4_i64 : tensor<4xi64>
    %reshape_31 = tensor.reshape %152(%from_elements_30) : (tensor<?x?x4xf32>, tensor<4xi64>) -> tensor<?x2x?x4xf32>
    %159 = arith.index_cast %157 : i64 to index
    %160 = arith.index_cast %158 : i64 to index
    %161 = tensor.empty(%159, %160) : tensor<?x?x2x4xf32>
    %transposed_32 = linalg.transpose ins(%reshape_31 : tensor<?x2x?x4xf32>) outs(%161 : tensor<?x?x2x4xf32>) permutation = [0, 2, 1, 3] 
    %162 = arith.muli %20, %c8_i64 : i64
    cf.assert %23, "must have at most one inferred (negative) dimension"
    %163 = arith.muli %157, %158 : i64
    %164 = arith.muli %163, %c8_i64 : i64
    %165 = arith.divsi %164, %162 : i64
    %166 = arith.select %14, %165, %0 : i64
    %167 = arith.select %19, %165, %1 : i64
    %from_elements_33 = tensor.from_elements %166, %167, %c8_i64 : tensor<3xi64>
    %reshape_34 = tensor.reshape %transposed_32(%from_elements_33) : (tensor<?x?x2x4xf32>, tensor<3xi64>) -> tensor<?x?x8xf32>
    %168 = arith.index_cast %166 : i64 to index
    %169 = arith.cmpi eq, %dim, %168 : index
    cf.assert %169, "mismatched size for broadcast"
    %170 = arith.index_cast %167 : i64 to index
    %171 = arith.cmpi eq, %170, %c1 : index
    cf.assert %171, "mismatched size for broadcast"
    %cast_35 = tensor.cast %reshape_34 : tensor<?x?x8xf32> to tensor<?x1x8xf32>
    %172 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%8, %cast_35 : tensor<?x1x8xf32>, tensor<?x1x8xf32>) outs(%2 : tensor<?x1x8xf32>) {
    ^bb0(%in: f32, %in_36: f32, %out: f32):
      %176 = arith.addf %in, %in_36 : f32
      linalg.yield %176 : f32
    } -> tensor<?x1x8xf32>
    %173 = tensor.empty(%dim) : tensor<?x8xf32>
    %174 = linalg.fill ins(%cst : f32) outs(%173 : tensor<?x8xf32>) -> tensor<?x8xf32>
    %175 = linalg.generic {indexing_maps = [#map1, #map15], iterator_types = ["parallel", "reduction", "parallel"]} ins(%172 : tensor<?x1x8xf32>) outs(%174 : tensor<?x8xf32>) {
    ^bb0(%in: f32, %out: f32):
      %176 = arith.addf %in, %out : f32
      linalg.yield %176 : f32
    } -> tensor<?x8xf32>
    return %175 : tensor<?x8xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_24_torch.float32: "0x040000007E65223EED78A73EE10B863EF143193D1D84B6BC7279B93DE1766CBC1A0D3EBD20FDF83D014793BE0BF299BE90B5BB3A6977DBBD731233BEC684A8BEE383723EF5CC66BCAF8342BE6D7913BEB75CBE3D124883BEB904BA3C09DE8EBB89AAF63D",
      torch_tensor_24_8_torch.float32: "0x04000000F532ACBD995624BD3701703B56966EBDFCE2D63D8512953E45A0633D9122033EF5905F3E83139C3DA5E3263E5AE83D3EBE6FA93E3E35A5BEE3C5F73D693C83BC8C0982BDC5940BBE69A8593E1E98A53E61BA93BE2D9A433EC6A4793E85197D3DBB78883B8F4C8B3E22BE2B3C3E9AB4BD6DE0D5BC314FE83DD143B53DDC439CBC2791E43D5002C33DE7A292BE596CB43DE1825D3EB913263DD12E04BD9FAA8A3E37279EBE673F25BE5CA323BEFF689C3EF915AFBEEB9F0F3DF959AFBEAC7B3EBC03F2063E2A54A9BDCCB8AF3E2985933A069438BEFBB6BA3D85483C3E912238BA79DB9A3EDD2365BE5E791A3E17944D3E49D2333E48FC07B9B9B2CE3D00038EBE530E8EBE4D06B4BC6E8035BD5869863E6871833EBE7A753E5DD325BE5D1B8EBEC2CBA9BE9506033E021DA3BE3FB4B4BE98F736BED7D598BECEAC0EBE91EB63BE08BD39BE7819AC3E357388BD9B29963E0886003C3A393ABD38FFD3BDC56581BE8B7091BEF7AE7A3EA221DFBD7B7DB0BE7620A63EADE6D63B234272BE784A8EBE700498BE4DBA9EBEE9CEA33E929F793EB0E3EC3C33479ABE3962BDBD710CAABE1888F93DBA41C0BDD5F29ABD02ECE1BD0BBE293EBCF7433EB79D9E3D585835BDCB1C0FBDDB6FCABB71CC86BE1AA2B03E15241CBEF5A2523E47F54ABE038C1B3B19DFF73D5B35A6BE2C11263E708F8ABEA8154A3D82958FBD6B874F3ED1EEAF3EA72EA33D256725BCC35E33BE29FB063EE3412EBED58B153EE4EA1CBE7093753E2DD98A3E25FF5D3E7A19683BA5E4273E62F3A4BE43CD923EC81FBCBDCBFB033E7C3A75BDBE22F3BDED032ABEF285693E85F744BE22607FBD64A1363E73F4113D404F98BE4500B4BE710330BE05F5A63E9DB580BE4488473E9493813E671016BEF4E01FBE5C3B82BEB5E2613D76724ABD77B78C3CC3091D3E8EFF173EBB71E4BDF9EBC63C8300AC3D339BF63B30E5903D7CA812BE7560943EA48914BDDB4839BD9777A2BE143783BE7730343C4BF65FBD970636BE66823D3EA6A501BD40A6FE3D6C77983E397226BE752F32BE548091BD3143F5BC051435BEEAD6ADBD5EF726BC",
      torch_tensor_64_8_torch.float32: "0x04000000AFAED63F3910983EF83F453FED4509BEDA24433E323EB43FB3B00F3F21C8513F958992BF5F75143EF235DCBEEBEFA2BF1A96B13EFD2943BE7D93803ECA55AD3F927CB93A046482BF95CF72BF41BB333F95848ABDE24E8A3FAE2A0EBFA483B4BFD0C142BF20E5FFBEAC7E70BF4E8B1D3F4CFA60BEC17E843C5F79FD3F2EA5C33FD751F3BF73F9C93E029D143F73A8A83C42DED63EBCBB46BF46799FBF6DBA813DC2A5263F9FA48ABF64E20B3FDB49AA3F228C2DBD0C6D0FBF3CD8313FB4568FBFB98458BD8405433FC0D242BFAFE756BF1D4C46BF31F249BFCB190CBFB1CE8BBEC3D4E53F497534BF8D58AABE988E1DBFC954A6BF1843393F6161D73F17A4B0BE11E1A13D1DA3D03EADFD843F8205E0BE4DC07D3FD6BBD13E9C73863F7AEA2FBF533074BF34233A3F3BAB44BFAA43A9BF3706F63EF868DCBED69A153D22FA013EBABA183FD91C6CBEF5ABE03E0B19C33E34ADDB3F367D80BB309C03C076C4CBBF7D1E7BBEA8069B3E0F95973F23D12B3F227580BF5B82F33E6E70563F7F5D563F95524BBF526EB9BEE74B0A402529A13E5E3B46400998463CDB9F4D3F953832BF274088BFFC15743EE410593C6AEED8BEF19BBDBD8E145ABF39495EBD7C724DBF8B218EBF0E3D5C3E0109B8BED618143F86D2473F28EDA53F79524BBFBB4792BF93C9493D3715D23E5905FB3CF7B680BD48E511BFFC3B9ABF7C30823ECF8982BD8BEC413E7A47533FA68C33BF3CAD493F2D1F8DBF4500023EAC87E93F2E1B14BE5234DBBFD835B93EE6CEECBE6CCC09C06676093F4BE6143F0E9AA9BF3247A8BF125906BFAEEEA6BF39008CBF750ADABF2D482CBF825B013F20B3BF3F02A20BBFBED5AABF41F0F23E3A01F83E8E69DE3EBAC43BBF7AEEE73EC832A63ED55AA7BF95FE23BF9273E6BEC3D9453F7612A43F27A3F6BEE0C19C3FF705E0BEE974BE3E3907A4BE1B6981BF988299BFF66B5A3E19D1E53FF18BD13E0AFEA93FB3CD84BFD7E1653E5A175F3E47FD6CBFAE83B03E9B0BB9BFAE7F6FBF68C4DABE01B100C05BCE583D1B6679BE5569C0BF181E153FA46DB1BFCA8D8F3F1ADCAA3FCE3B363F6E8947BFC8CEB7BF2EA0C6BF85226A3EABFC003E6E28883FAFEA9DBF3D9188BFF8E6A1BD0894EEBFCCBFDABFBD24883FDE76A23EC4D2BC3E8C62F93CF695C8BF23778EBF667E2B40AC186EBF4A8E77BE4587623F77A4513EE54A87BF778C0CC01207CE3D14EA8FBF2D65D4BEDE8B113FB2DC7BBF3AC36B3FABD2E1BD25BCEFBFE3BC9CBF23E48CBE4AD67D3FBBF6493FB1E7863F9123B9BF0BD4FEBE7529E2BFAAEA843FAFFB653D0DB135BFC9010D3F3AE1C43F2042ADBE1B3FBC3FAD8BA4BE072F0DC009D4803F674FAD3EAAFF203E77651440795E46BE6780CBBE995A55BF2E6C67BF5FE3C83E72EA48BE1B4B48BF385681BF82B979BF033A353FECDEAF3F170CC23F87DDD63EFB778BBFBAC2343E8943423F9EE082BD7377B03E0E30033FD4AB243F44D36CBFB7144C3F80DD1E3CF2A3ACBD8E94C2BF12878A3F58F6143F195EB43FF9418EBFD0D5DC3E8D20E13FA06D80BF99C1E3BE44F774BE0D70BF3E62201F404177CC3EB926023F90F6A2BDA9CA0BBDB9A2933FBB4633BF2D860E3EFF7183BDCB0A9EBFF22CBD3ECB4ACA3E532297BF8EE0D3BEDE6A77BD36519FBF53E23EBFB381653FB3FA0F3E65CBCE3FC4B4D1BE389442BDA87180BD49C645BFAEC52DBF8E2E00BF874432C010687C3F3708E43FCD11643F8DF117BF08037DBF7E4A68BF1FD1CFBFB3114D3F0BBAFF3F90ACDD3F13AED6BD321A2B3F2CCDE43EBC8AEA3E91292CBFB894AD3FA0479CBF2C1545BFA53F4EBF854B503FEAD426BC4262F03E35B8B73E190A55BED39B7EBF7EB9B6BE461FAA3ED6AEFBBF14C63E3FBDECEE3F823E75BF38F6203F34F7FFBC9298223FEAAB903C7A22CF3F1DA9B8BD7F37D23ED97B803F80C48DBFB3FBA53FCF2D18BE5C9B014049DE013FDB8AF1BEEBA7583E7A6C85BF3250623FB50C3FBF7F43EBBCCB37943EE661A93FD79D80BF021E213FC236AB3D1D987E3E468C52BF531BBABEAC8CE1BC7B065F3FB20BCE3E37D6B0BE6C16653F81F9E7BE8E3DB33FAE89433FF4C5433EA7340BBF98BB87BFF765D73F71C716402DF0A6BE0EBB3ABF10F0AE3F39DBE4BF3E75513E95C0D4BF8A32DABFD63E1DBF7868B03E3CDECC3E045C3EBEAE80CE3E9FC03C3F4FC60B3FA6409D3FB30CA4BF1543783EB427563F3E74ABBF189B633CB8958CBFC7C6F43E286629BCBC0854BFB2E0C4BF9258AD3EAC98913FE372BE3F89CAAC3FA43FF3BDB9F4943F86D989BF2A631F3E2D9C0D3FA81F1E3FEAEF0B3F0639EE3FE402003F3768A83EA935B4BE16D39B3F337D8D3F3F7A483F8B0090BF774E95BF74C553BF4406F23E56A358BD185C84BE8ED7B1BFBF14B33C615C133F55F50BBD7F4BB33F1459383EA8A71A3ED3AC93BFA93C67BF5556333E1F72363F2F7DE1BE7CD09FBF5F1F16BF6EE00D3F298BBFBF7B44C73D8F028EBF128AA0BFAA49F8BEAC75F3BDFBDB76BE095C263F59B0E63F7FF0AD3E54243ABD0BDEA33F7C7B18BDBA35A5BF5543963EF016B4BF8F9D0FBE82944EBF1AE2903DFA5EE0BF103F7BBF6223D1BE7505E63EBA33933C098350BD695CE63FEBAF43C07655DDBFA14375BF3DE34C3FD0F558BD67C6513F78C0B73D9D19193FA9AD7B3F66CCC1BE31708EBF5019913F69DF5BBF637FD93EDD72BA3EA24C8B3F23DF313CAA698FBFD0E4283C1E529FBE15CC273F34A57B3D84BF80BE649831BFB7371E3E3ABC5DBFCB1391BEA435F7BE3A4C783F111C72BEA166EFBF17C2A73E01DC05BF37356E3F29D464BFD6E70DBED597E13EBA5429BD686D323FC9F00EBEBF15613F8F294EBF262409BE0AC45C3F",
      torch_tensor_20_8_torch.float32: "0x040000004CE7C8BCFB0D213FC6508DBE0B732B3CE086943FD3D90C3EE88139BF2C7F27BF36F7F4BEE31290BE8C08FA3D1C35813F894E843FF8A4F93E1B2F6DBF002613BFEEE13A3F31BE6DBF7876323E3C78E83D5B92B1BFD7AA38C05FB570BD6CB1073F8A4CC6BF9157FE3EFD1ED63F0E53A1BEFED497BE7FB4B6BEABCEA93DAECA04BF5FE9ABBD4A48A73FA731383F039450BE7918943FC220E4BE2440223F57A2BDBFD199DD3FE5758ABE7B348C3FE435D6BF2EF6B43F011335BF449C61BFC5EB16BFEB1456BF03F0EABFCCF7F33EE1B1FCBD25F082BE7973A23EF72E57BFAFB74A3F284834BF4A0048BEEFF48DBEE93C153F09EB973E633A12BFE8135B3F845FDABDA3ED17BF323895BF0EEA103F1BB9CF3FBB4A84BDCC471FBF32245E3FA14E92BE46B31A3F8A80973D31E54CBF7D3CC7BDB027C4BFBC30C3BE9699D5BFAF208B3F236B2A3F987B623F4A29EF3E0C2D25BF77BCE1BEE52DA5BE36597EBF190952BF4EC2A3BEE6CD9EBE570DD33EC53AB9BF20FE96BFB43755BF8B40E83EE32652BF835C813F132BAB3FF568363ED5529DBC939602BF1FC9043D4B2B87BF781F53BE3BD0783FB36E27C081A1CFBD0D985C3F64879FBE155B453F357357BF8AEAE53F64FD443E62FD35BE5B8AA43EF48DF03FC1BC803F3AEE5E3FBCAD30BF5EBF98BF58DA543FE001133FDE95873E7861833F8C6FBDBEBED2413FF8A6A33E963BC43FF879513FBE25A03F7A02EABEB4FB8ABF8776303DBC8AFD3EB37F6FBFC99724BF3B5FA3BFF3772ABF7DFD4ABE7BD70B401FE137BD00B094BFC99317BF05E63E3F1BEF97BF317352BF54E91A3F918E7DBF50BC81BECEF2583D910FD43FB1CFE53E0608813E903811C049178F3F79885A3E76169E3EF18939BF146C8CBF663287BF"
    }
  }
#-}
