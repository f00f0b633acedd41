#map = affine_map<(d0, d1, d2) -> (d0, d1)>
#map1 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map2 = affine_map<(d0) -> (d0)>
#map3 = affine_map<(d0, d1) -> (d0)>
#map4 = affine_map<(d0, d1) -> (d0, d1)>
#map5 = affine_map<(d0, d1, d2) -> (d1, d2)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map7 = affine_map<(d0, d1) -> ()>
#map8 = affine_map<(d0, d1) -> (0, d1)>
#map9 = affine_map<(d0, d1) -> (d0, 0)>
#map10 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map11 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map12 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
#map13 = affine_map<(d0, d1, d2, d3) -> ()>
#map14 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
module {
  func.func @main(%arg0: tensor<?x?xi64>) -> tensor<?x2x4xf32> {
    %c2_i64 = arith.constant 2 : i64
    %c3_i64 = arith.constant 3 : i64
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c20 = arith.constant 20 : index
    %c64 = arith.constant 64 : index
    %c4_i64 = arith.constant 4 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %true = arith.constant true
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<f32>
    %cst_2 = arith.constant dense<0xFF800000> : tensor<f32>
    %cst_3 = arith.constant dense<true> : tensor<i1>
    %cst_4 = arith.constant 0xFFF0000000000000 : f64
    %cst_5 = arith.constant 0.70710678118654757 : f64
    %cst_6 = arith.constant dense_resource<torch_tensor_64_24_torch.float32> : tensor<64x24xf32>
    %cst_7 = arith.constant dense_resource<torch_tensor_20_24_torch.float32> : tensor<20x24xf32>
    %c24_i64 = arith.constant 24 : i64
    %c8_i64 = arith.constant 8 : i64
    %dim = tensor.dim %arg0, %c0 : tensor<?x?xi64>
    %0 = arith.index_cast %dim : index to i64
    %dim_8 = tensor.dim %arg0, %c1 : tensor<?x?xi64>
    %1 = arith.index_cast %dim_8 : index to i64
    %2 = tensor.empty(%dim, %dim_8) : tensor<?x?x24xf32>
    %3 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0 : tensor<?x?xi64>) outs(%2 : tensor<?x?x24xf32>) {
    ^bb0(%in: i64, %out: f32):
      %152 = arith.index_cast %in : i64 to index
      %153 = linalg.index 2 : index
      %154 = arith.cmpi slt, %152, %c20 : index
      cf.assert %154, "index must be smaller than dim size"
      %155 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %155, "index must be larger or equal to 0"
      %extracted = tensor.extract %cst_7[%152, %153] : tensor<20x24xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x?x24xf32>
    %4 = tensor.empty(%dim_8) : tensor<?xi64>
    %5 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%4 : tensor<?xi64>) {
    ^bb0(%out: i64):
      %152 = linalg.index 0 : index
      %153 = arith.index_cast %152 : index to i64
      linalg.yield %153 : i64
    } -> tensor<?xi64>
    %6 = tensor.empty(%dim_8) : tensor<?x24xf32>
    %7 = linalg.generic {indexing_maps = [#map3, #map4], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<?xi64>) outs(%6 : tensor<?x24xf32>) {
    ^bb0(%in: i64, %out: f32):
      %152 = arith.index_cast %in : i64 to index
      %153 = linalg.index 1 : index
      %154 = arith.cmpi slt, %152, %c64 : index
      cf.assert %154, "index must be smaller than dim size"
      %155 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %155, "index must be larger or equal to 0"
      %extracted = tensor.extract %cst_6[%152, %153] : tensor<64x24xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x24xf32>
    %8 = linalg.generic {indexing_maps = [#map1, #map5, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%3, %7 : tensor<?x?x24xf32>, tensor<?x24xf32>) outs(%2 : tensor<?x?x24xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %152 = arith.addf %in, %in_27 : f32
      linalg.yield %152 : f32
    } -> tensor<?x?x24xf32>
    %9 = arith.cmpi slt, %0, %c0_i64 : i64
    %10 = arith.select %9, %c1_i64, %0 : i64
    %11 = arith.extui %9 : i1 to i64
    %12 = arith.muli %10, %1 : i64
    %13 = arith.addi %11, %c1_i64 : i64
    %14 = arith.cmpi slt, %1, %c0_i64 : i64
    %15 = arith.select %14, %10, %12 : i64
    %16 = arith.select %14, %13, %11 : i64
    %17 = arith.muli %15, %c24_i64 : i64
    %18 = arith.cmpi sle, %16, %c1_i64 : i64
    cf.assert %18, "must have at most one inferred (negative) dimension"
    %19 = arith.muli %0, %1 : i64
    %20 = arith.muli %19, %c24_i64 : i64
    %21 = arith.divsi %20, %17 : i64
    %22 = arith.select %9, %21, %0 : i64
    %23 = arith.select %14, %21, %1 : i64
    %from_elements = tensor.from_elements %22, %23, %c3_i64, %c2_i64, %c4_i64 : tensor<5xi64>
    %reshape = tensor.reshape %8(%from_elements) : (tensor<?x?x24xf32>, tensor<5xi64>) -> tensor<?x?x3x2x4xf32>
    %24 = arith.index_cast %22 : i64 to index
    %25 = arith.index_cast %23 : i64 to index
    %26 = tensor.empty(%24, %25) : tensor<3x?x2x?x4xf32>
    %transposed = linalg.transpose ins(%reshape : tensor<?x?x3x2x4xf32>) outs(%26 : tensor<3x?x2x?x4xf32>) permutation = [2, 0, 3, 1, 4] 
    %extracted_slice = tensor.extract_slice %transposed[0, 0, 0, 0, 0] [1, %24, 2, %25, 4] [1, 1, 1, 1, 1] : tensor<3x?x2x?x4xf32> to tensor<1x?x2x?x4xf32>
    %extracted_slice_9 = tensor.extract_slice %transposed[1, 0, 0, 0, 0] [1, %24, 2, %25, 4] [1, 1, 1, 1, 1] : tensor<3x?x2x?x4xf32> to tensor<1x?x2x?x4xf32>
    %extracted_slice_10 = tensor.extract_slice %transposed[2, 0, 0, 0, 0] [1, %24, 2, %25, 4] [1, 1, 1, 1, 1] : tensor<3x?x2x?x4xf32> to tensor<1x?x2x?x4xf32>
    %collapsed = tensor.collapse_shape %extracted_slice [[0, 1], [2], [3], [4]] : tensor<1x?x2x?x4xf32> into tensor<?x2x?x4xf32>
    %collapsed_11 = tensor.collapse_shape %extracted_slice_9 [[0, 1], [2], [3], [4]] : tensor<1x?x2x?x4xf32> into tensor<?x2x?x4xf32>
    %collapsed_12 = tensor.collapse_shape %extracted_slice_10 [[0, 1], [2], [3], [4]] : tensor<1x?x2x?x4xf32> into tensor<?x2x?x4xf32>
    %27 = tensor.empty(%24, %25) : tensor<?x2x?x4xf32>
    %28 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed : tensor<?x2x?x4xf32>) outs(%27 : tensor<?x2x?x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %152 = arith.truncf %cst_5 : f64 to f32
      %153 = arith.mulf %in, %152 : f32
      linalg.yield %153 : f32
    } -> tensor<?x2x?x4xf32>
    %29 = arith.cmpi sge, %1, %c0_i64 : i64
    cf.assert %29, "negative values not allowed in new dimensions"
    cf.assert %29, "negative values not allowed in new dimensions"
    %30 = tensor.empty(%dim_8, %dim_8) : tensor<?x?xi1>
    %31 = linalg.generic {indexing_maps = [#map7, #map4], iterator_types = ["parallel", "parallel"]} ins(%cst_3 : tensor<i1>) outs(%30 : tensor<?x?xi1>) {
    ^bb0(%in: i1, %out: i1):
      linalg.yield %in : i1
    } -> tensor<?x?xi1>
    %expanded = tensor.expand_shape %5 [[0, 1]] output_shape [1, %dim_8] : tensor<?xi64> into tensor<1x?xi64>
    %expanded_13 = tensor.expand_shape %5 [[0, 1]] output_shape [%dim_8, 1] : tensor<?xi64> into tensor<?x1xi64>
    %32 = tensor.empty(%dim_8, %dim_8) : tensor<?x?xi64>
    %33 = linalg.generic {indexing_maps = [#map8, #map9, #map4], iterator_types = ["parallel", "parallel"]} ins(%expanded, %expanded_13 : tensor<1x?xi64>, tensor<?x1xi64>) outs(%32 : tensor<?x?xi64>) {
    ^bb0(%in: i64, %in_27: i64, %out: i64):
      %152 = arith.subi %in, %in_27 : i64
      linalg.yield %152 : i64
    } -> tensor<?x?xi64>
    %34 = tensor.empty(%dim_8, %dim_8) : tensor<?x?xi1>
    %35 = linalg.generic {indexing_maps = [#map4, #map4], iterator_types = ["parallel", "parallel"]} ins(%33 : tensor<?x?xi64>) outs(%34 : tensor<?x?xi1>) {
    ^bb0(%in: i64, %out: i1):
      %152 = arith.cmpi sle, %in, %c0_i64 : i64
      linalg.yield %152 : i1
    } -> tensor<?x?xi1>
    cf.assert %true, "mismatched size for broadcast"
    cf.assert %true, "mismatched size for broadcast"
    %36 = linalg.generic {indexing_maps = [#map4, #map4, #map4], iterator_types = ["parallel", "parallel"]} ins(%35, %31 : tensor<?x?xi1>, tensor<?x?xi1>) outs(%34 : tensor<?x?xi1>) {
    ^bb0(%in: i1, %in_27: i1, %out: i1):
      %152 = arith.andi %in, %in_27 : i1
      linalg.yield %152 : i1
    } -> tensor<?x?xi1>
    %37 = tensor.empty(%dim_8, %dim_8) : tensor<?x?xf32>
    %38 = linalg.generic {indexing_maps = [#map4, #map7, #map7, #map4], iterator_types = ["parallel", "parallel"]} ins(%36, %cst_1, %cst_2 : tensor<?x?xi1>, tensor<f32>, tensor<f32>) outs(%37 : tensor<?x?xf32>) {
    ^bb0(%in: i1, %in_27: f32, %in_28: f32, %out: f32):
      %152 = arith.select %in, %in_27, %in_28 : f32
      linalg.yield %152 : f32
    } -> tensor<?x?xf32>
    %39 = tensor.empty(%24, %25) : tensor<?x2x4x?xf32>
    %transposed_14 = linalg.transpose ins(%collapsed_11 : tensor<?x2x?x4xf32>) outs(%39 : tensor<?x2x4x?xf32>) permutation = [0, 1, 3, 2] 
    %40 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%transposed_14 : tensor<?x2x4x?xf32>) outs(%39 : tensor<?x2x4x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %152 = arith.truncf %cst_5 : f64 to f32
      %153 = arith.mulf %in, %152 : f32
      linalg.yield %153 : f32
    } -> tensor<?x2x4x?xf32>
    %41 = arith.muli %0, %c2_i64 : i64
    %42 = arith.cmpi sge, %0, %c0_i64 : i64
    cf.assert %42, "unimplemented: dynamic negative broadcast sizes"
    %43 = arith.cmpi sge, %1, %c0_i64 : i64
    cf.assert %43, "unimplemented: dynamic negative broadcast sizes"
    %44 = tensor.empty(%dim, %dim_8) : tensor<?x2x?x4xf32>
    %45 = linalg.generic {indexing_maps = [#map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%44 : tensor<?x2x?x4xf32>) {
    ^bb0(%out: f32):
      %152 = linalg.index 0 : index
      %153 = linalg.index 1 : index
      %154 = linalg.index 2 : index
      %155 = linalg.index 3 : index
      %156 = arith.cmpi eq, %24, %c1 : index
      %157 = arith.select %156, %c0, %152 : index
      %158 = arith.cmpi eq, %25, %c1 : index
      %159 = arith.select %158, %c0, %154 : index
      %extracted = tensor.extract %28[%157, %153, %159, %155] : tensor<?x2x?x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x?x4xf32>
    %46 = arith.cmpi slt, %41, %c0_i64 : i64
    %47 = arith.select %46, %c1_i64, %41 : i64
    %48 = arith.extui %46 : i1 to i64
    %49 = arith.muli %47, %1 : i64
    %50 = arith.addi %48, %c1_i64 : i64
    %51 = arith.select %14, %47, %49 : i64
    %52 = arith.select %14, %50, %48 : i64
    %53 = arith.muli %51, %c4_i64 : i64
    %54 = arith.cmpi sle, %52, %c1_i64 : i64
    cf.assert %54, "must have at most one inferred (negative) dimension"
    %55 = arith.muli %41, %1 : i64
    %56 = arith.muli %55, %c4_i64 : i64
    %57 = arith.divsi %56, %53 : i64
    %58 = arith.select %46, %57, %41 : i64
    %59 = arith.select %14, %57, %1 : i64
    %from_elements_15 = tensor.from_elements %58, %59, %c4_i64 : tensor<3xi64>
    %reshape_16 = tensor.reshape %45(%from_elements_15) : (tensor<?x2x?x4xf32>, tensor<3xi64>) -> tensor<?x?x4xf32>
    cf.assert %42, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %43, "unimplemented: dynamic negative broadcast sizes"
    %60 = tensor.empty(%dim, %dim_8) : tensor<?x2x4x?xf32>
    %61 = linalg.generic {indexing_maps = [#map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%60 : tensor<?x2x4x?xf32>) {
    ^bb0(%out: f32):
      %152 = linalg.index 0 : index
      %153 = linalg.index 1 : index
      %154 = linalg.index 2 : index
      %155 = linalg.index 3 : index
      %156 = arith.cmpi eq, %24, %c1 : index
      %157 = arith.select %156, %c0, %152 : index
      %158 = arith.cmpi eq, %25, %c1 : index
      %159 = arith.select %158, %c0, %155 : index
      %extracted = tensor.extract %40[%157, %153, %154, %159] : tensor<?x2x4x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x4x?xf32>
    %62 = arith.muli %47, %c4_i64 : i64
    %63 = arith.muli %62, %1 : i64
    %64 = arith.select %14, %62, %63 : i64
    cf.assert %54, "must have at most one inferred (negative) dimension"
    %65 = arith.muli %0, %c8_i64 : i64
    %66 = arith.muli %65, %1 : i64
    %67 = arith.divsi %66, %64 : i64
    %68 = arith.select %46, %67, %41 : i64
    %69 = arith.select %14, %67, %1 : i64
    %from_elements_17 = tensor.from_elements %68, %c4_i64, %69 : tensor<3xi64>
    %reshape_18 = tensor.reshape %61(%from_elements_17) : (tensor<?x2x4x?xf32>, tensor<3xi64>) -> tensor<?x4x?xf32>
    %70 = arith.index_cast %58 : i64 to index
    %71 = arith.index_cast %59 : i64 to index
    %72 = arith.index_cast %69 : i64 to index
    %73 = arith.cmpi eq, %58, %68 : i64
    cf.assert %73, "mismatching contracting dimension"
    %74 = tensor.empty(%70, %71, %72) : tensor<?x?x?xf32>
    %75 = linalg.fill ins(%cst : f32) outs(%74 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %76 = linalg.batch_matmul ins(%reshape_16, %reshape_18 : tensor<?x?x4xf32>, tensor<?x4x?xf32>) outs(%75 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %77 = arith.muli %10, %c2_i64 : i64
    %78 = arith.muli %77, %1 : i64
    %79 = arith.select %14, %77, %78 : i64
    %80 = arith.muli %79, %1 : i64
    %81 = arith.addi %16, %c1_i64 : i64
    %82 = arith.select %14, %77, %80 : i64
    %83 = arith.select %14, %81, %11 : i64
    %84 = arith.cmpi sle, %83, %c1_i64 : i64
    cf.assert %84, "must have at most one inferred (negative) dimension"
    %85 = arith.muli %58, %59 : i64
    %86 = arith.muli %85, %69 : i64
    %87 = arith.divsi %86, %82 : i64
    %88 = arith.select %9, %87, %0 : i64
    %89 = arith.select %14, %87, %1 : i64
    %from_elements_19 = tensor.from_elements %88, %c2_i64, %89, %89 : tensor<4xi64>
    %reshape_20 = tensor.reshape %76(%from_elements_19) : (tensor<?x?x?xf32>, tensor<4xi64>) -> tensor<?x2x?x?xf32>
    %90 = arith.index_cast %88 : i64 to index
    %91 = arith.index_cast %89 : i64 to index
    %92 = arith.cmpi eq, %91, %dim_8 : index
    cf.assert %92, "mismatched size for broadcast"
    cf.assert %92, "mismatched size for broadcast"
    %93 = tensor.empty(%90, %91, %91) : tensor<?x2x?x?xf32>
    %94 = linalg.generic {indexing_maps = [#map6, #map10, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%reshape_20, %38 : tensor<?x2x?x?xf32>, tensor<?x?xf32>) outs(%93 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %152 = arith.addf %in, %in_27 : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x?x?xf32>
    %95 = tensor.empty(%90, %91) : tensor<?x2x?xi64>
    %96 = linalg.fill ins(%c0_i64 : i64) outs(%95 : tensor<?x2x?xi64>) -> tensor<?x2x?xi64>
    %97 = tensor.empty(%90, %91) : tensor<?x2x?xf32>
    %98 = linalg.fill ins(%cst_0 : f32) outs(%97 : tensor<?x2x?xf32>) -> tensor<?x2x?xf32>
    %99:2 = linalg.generic {indexing_maps = [#map6, #map11, #map11], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%94 : tensor<?x2x?x?xf32>) outs(%98, %96 : tensor<?x2x?xf32>, tensor<?x2x?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_27: i64):
      %152 = linalg.index 3 : index
      %153 = arith.index_cast %152 : index to i64
      %154 = arith.maximumf %in, %out : f32
      %155 = arith.cmpf ogt, %in, %out : f32
      %156 = arith.select %155, %153, %out_27 : i64
      linalg.yield %154, %156 : f32, i64
    } -> (tensor<?x2x?xf32>, tensor<?x2x?xi64>)
    %expanded_21 = tensor.expand_shape %99#0 [[0], [1], [2, 3]] output_shape [%90, 2, %91, 1] : tensor<?x2x?xf32> into tensor<?x2x?x1xf32>
    %100 = linalg.generic {indexing_maps = [#map6, #map12, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%94, %expanded_21 : tensor<?x2x?x?xf32>, tensor<?x2x?x1xf32>) outs(%93 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %152 = arith.subf %in, %in_27 : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x?x?xf32>
    %101 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%100 : tensor<?x2x?x?xf32>) outs(%93 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %152 = math.exp %in : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x?x?xf32>
    %102 = tensor.empty(%90, %91) : tensor<?x2x?x1xf32>
    %103 = linalg.fill ins(%cst : f32) outs(%102 : tensor<?x2x?x1xf32>) -> tensor<?x2x?x1xf32>
    %104 = linalg.generic {indexing_maps = [#map6, #map12], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%101 : tensor<?x2x?x?xf32>) outs(%103 : tensor<?x2x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %152 = arith.addf %in, %out : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x?x1xf32>
    %105 = linalg.generic {indexing_maps = [#map6, #map12, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%101, %104 : tensor<?x2x?x?xf32>, tensor<?x2x?x1xf32>) outs(%93 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %in_27: f32, %out: f32):
      %152 = arith.divf %in, %in_27 : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x?x?xf32>
    %106 = tensor.empty(%90, %91, %91) : tensor<?x2x?x?xi1>
    %107 = linalg.generic {indexing_maps = [#map6, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%94 : tensor<?x2x?x?xf32>) outs(%106 : tensor<?x2x?x?xi1>) {
    ^bb0(%in: f32, %out: i1):
      %152 = arith.extf %in : f32 to f64
      %153 = arith.cmpf oeq, %152, %cst_4 : f64
      linalg.yield %153 : i1
    } -> tensor<?x2x?x?xi1>
    %108 = tensor.empty(%90, %91) : tensor<?x2x?x1xi1>
    %109 = linalg.fill ins(%true : i1) outs(%108 : tensor<?x2x?x1xi1>) -> tensor<?x2x?x1xi1>
    %110 = linalg.generic {indexing_maps = [#map6, #map12], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%107 : tensor<?x2x?x?xi1>) outs(%109 : tensor<?x2x?x1xi1>) {
    ^bb0(%in: i1, %out: i1):
      %152 = arith.andi %in, %out : i1
      linalg.yield %152 : i1
    } -> tensor<?x2x?x1xi1>
    %111 = arith.cmpi sge, %88, %c0_i64 : i64
    cf.assert %111, "negative values not allowed in new dimensions"
    %112 = arith.index_cast %88 : i64 to index
    %113 = arith.cmpi sge, %89, %c0_i64 : i64
    cf.assert %113, "negative values not allowed in new dimensions"
    %114 = arith.index_cast %89 : i64 to index
    cf.assert %113, "negative values not allowed in new dimensions"
    %115 = tensor.empty(%112, %114, %114) : tensor<?x2x?x?xf32>
    %116 = linalg.generic {indexing_maps = [#map13, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%cst_1 : tensor<f32>) outs(%115 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<?x2x?x?xf32>
    %117 = arith.cmpi eq, %90, %112 : index
    cf.assert %117, "mismatched size for broadcast"
    %118 = arith.cmpi eq, %91, %114 : index
    cf.assert %118, "mismatched size for broadcast"
    %119 = arith.cmpi eq, %114, %91 : index
    cf.assert %119, "mismatched size for broadcast"
    %120 = tensor.empty(%90, %91, %114) : tensor<?x2x?x?xf32>
    %121 = linalg.generic {indexing_maps = [#map12, #map6, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%110, %116, %105 : tensor<?x2x?x1xi1>, tensor<?x2x?x?xf32>, tensor<?x2x?x?xf32>) outs(%120 : tensor<?x2x?x?xf32>) {
    ^bb0(%in: i1, %in_27: f32, %in_28: f32, %out: f32):
      %152 = arith.select %in, %in_27, %in_28 : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x?x?xf32>
    cf.assert %42, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %43, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %43, "unimplemented: dynamic negative broadcast sizes"
    %122 = tensor.empty(%dim, %dim_8, %dim_8) : tensor<?x2x?x?xf32>
    %123 = linalg.generic {indexing_maps = [#map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%122 : tensor<?x2x?x?xf32>) {
    ^bb0(%out: f32):
      %152 = linalg.index 0 : index
      %153 = linalg.index 1 : index
      %154 = linalg.index 2 : index
      %155 = linalg.index 3 : index
      %156 = arith.cmpi eq, %90, %c1 : index
      %157 = arith.select %156, %c0, %152 : index
      %158 = arith.cmpi eq, %91, %c1 : index
      %159 = arith.select %158, %c0, %154 : index
      %160 = arith.cmpi eq, %114, %c1 : index
      %161 = arith.select %160, %c0, %155 : index
      %extracted = tensor.extract %121[%157, %153, %159, %161] : tensor<?x2x?x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x?x?xf32>
    %124 = arith.muli %51, %1 : i64
    %125 = arith.addi %52, %c1_i64 : i64
    %126 = arith.select %14, %47, %124 : i64
    %127 = arith.select %14, %125, %48 : i64
    %128 = arith.cmpi sle, %127, %c1_i64 : i64
    cf.assert %128, "must have at most one inferred (negative) dimension"
    %129 = arith.muli %55, %1 : i64
    %130 = arith.divsi %129, %126 : i64
    %131 = arith.select %46, %130, %41 : i64
    %132 = arith.select %14, %130, %1 : i64
    %from_elements_22 = tensor.from_elements %131, %132, %132 : tensor<3xi64>
    %reshape_23 = tensor.reshape %123(%from_elements_22) : (tensor<?x2x?x?xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    cf.assert %42, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %43, "unimplemented: dynamic negative broadcast sizes"
    %133 = linalg.generic {indexing_maps = [#map6], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%44 : tensor<?x2x?x4xf32>) {
    ^bb0(%out: f32):
      %152 = linalg.index 0 : index
      %153 = linalg.index 1 : index
      %154 = linalg.index 2 : index
      %155 = linalg.index 3 : index
      %156 = arith.cmpi eq, %24, %c1 : index
      %157 = arith.select %156, %c0, %152 : index
      %158 = arith.cmpi eq, %25, %c1 : index
      %159 = arith.select %158, %c0, %154 : index
      %extracted = tensor.extract %collapsed_12[%157, %153, %159, %155] : tensor<?x2x?x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x?x4xf32>
    cf.assert %54, "must have at most one inferred (negative) dimension"
    %reshape_24 = tensor.reshape %133(%from_elements_15) : (tensor<?x2x?x4xf32>, tensor<3xi64>) -> tensor<?x?x4xf32>
    %134 = arith.index_cast %131 : i64 to index
    %135 = arith.index_cast %132 : i64 to index
    %136 = arith.cmpi eq, %131, %58 : i64
    cf.assert %136, "mismatching contracting dimension"
    %137 = arith.cmpi eq, %132, %59 : i64
    cf.assert %137, "mismatching contracting dimension"
    %138 = tensor.empty(%134, %135) : tensor<?x?x4xf32>
    %139 = linalg.fill ins(%cst : f32) outs(%138 : tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
    %140 = linalg.batch_matmul ins(%reshape_23, %reshape_24 : tensor<?x?x?xf32>, tensor<?x?x4xf32>) outs(%139 : tensor<?x?x4xf32>) -> tensor<?x?x4xf32>
    %141 = arith.muli %79, %c4_i64 : i64
    cf.assert %18, "must have at most one inferred (negative) dimension"
    %142 = arith.muli %131, %132 : i64
    %143 = arith.muli %142, %c4_i64 : i64
    %144 = arith.divsi %143, %141 : i64
    %145 = arith.select %9, %144, %0 : i64
    %146 = arith.select %14, %144, %1 : i64
    %from_elements_25 = tensor.from_elements %145, %c2_i64, %146, %c4_i64 : tensor<4xi64>
    %reshape_26 = tensor.reshape %140(%from_elements_25) : (tensor<?x?x4xf32>, tensor<4xi64>) -> tensor<?x2x?x4xf32>
    %147 = arith.index_cast %145 : i64 to index
    %148 = tensor.empty(%147) : tensor<?x2x4xf32>
    %149 = linalg.fill ins(%cst : f32) outs(%148 : tensor<?x2x4xf32>) -> tensor<?x2x4xf32>
    %150 = linalg.generic {indexing_maps = [#map6, #map14], iterator_types = ["parallel", "parallel", "reduction", "parallel"]} ins(%reshape_26 : tensor<?x2x?x4xf32>) outs(%149 : tensor<?x2x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %152 = arith.addf %in, %out : f32
      linalg.yield %152 : f32
    } -> tensor<?x2x4xf32>
    %151 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%150 : tensor<?x2x4xf32>) outs(%148 : tensor<?x2x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %152 = arith.sitofp %146 : i64 to f32
      %153 = arith.divf %in, %152 : f32
      linalg.yield %153 : f32
    } -> tensor<?x2x4xf32>
    return %151 : tensor<?x2x4xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_64_24_torch.float32: "0x04000000BC8AEA3E91292CBFB894AD3FA0479CBF2C1545BFA53F4EBF854B503FEAD426BC4262F03E35B8B73E190A55BED39B7EBF7EB9B6BE461FAA3ED6AEFBBF14C63E3FBDECEE3F823E75BF38F6203F34F7FFBC9298223FEAAB903C7A22CF3F1DA9B8BD7F37D23ED97B803F80C48DBFB3FBA53FCF2D18BE5C9B014049DE013FDB8AF1BEEBA7583E7A6C85BF3250623FB50C3FBF7F43EBBCCB37943EE661A93FD79D80BF021E213FC236AB3D1D987E3E468C52BF531BBABEAC8CE1BC7B065F3FB20BCE3E37D6B0BE6C16653F81F9E7BE8E3DB33FAE89433FF4C5433EA7340BBF98BB87BFF765D73F71C716402DF0A6BE0EBB3ABF10F0AE3F39DBE4BF3E75513E95C0D4BF8A32DABFD63E1DBF7868B03E3CDECC3E045C3EBEAE80CE3E9FC03C3F4FC60B3FA6409D3FB30CA4BF1543783EB427563F3E74ABBF189B633CB8958CBFC7C6F43E286629BCBC0854BFB2E0C4BF9258AD3EAC98913FE372BE3F89CAAC3FA43FF3BDB9F4943F86D989BF2A631F3E2D9C0D3FA81F1E3FEAEF0B3F0639EE3FE402003F3768A83EA935B4BE16D39B3F337D8D3F3F7A483F8B0090BF774E95BF74C553BF4406F23E56A358BD185C84BE8ED7B1BFBF14B33C615C133F55F50BBD7F4BB33F1459383EA8A71A3ED3AC93BFA93C67BF5556333E1F72363F2F7DE1BE7CD09FBF5F1F16BF6EE00D3F298BBFBF7B44C73D8F028EBF128AA0BFAA49F8BEAC75F3BDFBDB76BE095C263F59B0E63F7FF0AD3E54243ABD0BDEA33F7C7B18BDBA35A5BF5543963EF016B4BF8F9D0FBE82944EBF1AE2903DFA5EE0BF103F7BBF6223D1BE7505E63EBA33933C098350BD695CE63FEBAF43C07655DDBFA14375BF3DE34C3FD0F558BD67C6513F78C0B73D9D19193FA9AD7B3F66CCC1BE31708EBF5019913F69DF5BBF637FD93EDD72BA3EA24C8B3F23DF313CAA698FBFD0E4283C1E529FBE15CC273F34A57B3D84BF80BE649831BFB7371E3E3ABC5DBFCB1391BEA435F7BE3A4C783F111C72BEA166EFBF17C2A73E01DC05BF37356E3F29D464BFD6E70DBED597E13EBA5429BD686D323FC9F00EBEBF15613F8F294EBF262409BE0AC45C3F8DFEB43E33ED57BF9F9014BE0C17A43D2E57B53F31BF0740AE1920BF5890BFBF59E069BFF79A2DBF3FB296BF55B484BF05CF93BEE7DA183FEF0394BF7DA35B3E507183BF7A50243F9BDDE4BFB4CBE3BF76DCDABE02406ABF7984AEBF32E0A7BFFABA1BBD4F4C11BFC2082BBE24F9E23F51D1CE3D55A2B9BFCBE3AEBFE4D7653EEFE4AC3FFA4146BE927889BDB514A33FEC8DE63FFC8B9BBF3B368C3FC3DF03C064E9103F62F2B33F3122E23E387014BF4F9B3E3EAA62C8BE5A63DD3D7FC15A3EE72CAF3F8F13CC3ECBE429BF8A967F3E2068FFBB943CB4BFE3F786BFD79B6A3F23FD2ABF11FE653FE41D35C030A393BF9DF43FBFA0A6D43AF0F8A8BF938C3C3F50B6EF3E431FF2BE9DB2823F6F960140560C0A3D06F5D73FCFF584BE9C4C413E422ABD3D0DAA82BFEAE6A73E3F81353CA935FF3FCDE5653F295F403F5038E03EECEC1B3F95FEC53F640F14BFE1960D40C70A943FD4B188BF4D60F23EC539DE3EB473DD3EEE4F0FC0562D573F6370323EAB8D9CBECE327FBDF72B4E3FFAD4B03E494044BEBC4075BE0C31F7BF2D9289BFDEAAF9BD9A8E4F3D04D33DBF32A06ABE1BCBB8BE1B35873E50C2C43FBA35CD3F9EF39EBFB7E3C6BE0F181CBF46C2C23D9D2D05BF99EC8F3F537E8ABD31D00C40E49B3DBF86E9B7BFD176243E6DD9963FA18076BFA853973EEFAC04BFC18AFF3F65C9B1BEDE1F843F77922FBF889DD5BDC226833FBB8FCD3E361C43BF6D3F31BE07B43E3F201EA63F101F0FBF0F044ABFC5A06BBFBF618ABF8C8BC4BCCAACC1BF076B5A3E274E60BF8C3A183F22E1DEBFB6FB683F1CF9653FECA20BBD29F6E63F7CADE23E23C1283EDE1D863F28D0ABBE8481FD3EE510823CA1C8483FD10CE6BEB225113F672D82BF4F87A6BFCF0A9C3FFC584ABF7DB0CEBEBCC2A7BFA5935BBFDC58B7BE2194AB3FAE03BFBF3DA757BFFE6631BE231EBFBE33C4B3BDE4A51FBFF524953F9F445ABFAB18FF3EC058B73E2118923E09878CBD9284F2BC259E58BF83BF3ABF7FC7623A51A24DBFE857BFBFEEEE1DBE4F2A0A3F1C0F9A3F765E1E3FB68C4B3E90CBD83FA034413F81FE0A3ED19341BF8AB90840BAA6E63FE066A2BF6EE726BFD2ADC2BC65DD8E3FAD030B3F663EB5BF6559B53FB13F6A3F944584BC4F7D6A3F5900B43FB3EB7B3EEF4B6BBF20BBBABEF620AC3E688F36BE5BEC813F265708BFFAEB153D0669DEBE16C09ABFCAC18ABF6C91243F9BB751BF3D9F7BBF52A9DFBDC2B09DBFABA28A3FDFD55EBFEE77B53FBBEE2DBF7046BDBFFDAA533E91795DBF6A8716BF31483BBE0AC8033FAA0F853E721ED0BEEE8A873FAE42E53DDE7E923A56B5AD3EF61026BF657ED53E7E085B3FC0A9A23F736392BF20D5833E4873A0BF40662C3F017162BFC58BB33F34CFCBBE02C2F63ED61D8BBFF1939BBF362F2B3FE5FF82C00951C2BD743FA7BFA72284BFEE36F0BE41E7D1BF870E573F7DF910C0F88B3EBFB4B6D5BF44A1B93F9F7C1ABF8F1BD73E22309FBFADB8963F5BEA79BE9F9C973F7D10ACBE895A8E3FE2C3D33D83591CBE68D7BE3FA1F7B0BEFF7F88BEEB53923FBDB972BD6863813F1941E7BF207B713EA7CF07BF2D93EC3F623AF43DD9920B407A4C053F09659DBDFBCADD3F28D2CDBDBBEBC93E8880C0BE468B8B3FD1E096BE06B646BF37B46ABE9DA18ABFA2489EBF509497BF9ADA01BEAE15DE3FF94681BFA8A496BE179BCEBED1843C3EDAA6203F93630640918B443F83F256BF9E0BB5BEF9854CBFD4D3093F5AE673BF8DCBEF3E045025BF4496A2BFD88A14BB4D0B9A3F1D7318BF692F773F36EE053FB2CCB3BEACE92F3FCE71D13C44EEC13F1A22E7BF53547ABF6F7EB4BDAF51E5BF07B424BF461294BFE6A3FFBD96C2203FD6F31EBF623CE53F624C9F3F5B5AF73F642315BF2EF2A7BFF02B3D3F226BC0BE954ED13F45C1803E24909ABE68147A3E9E0062BF6874483D9D34D73F27D4EEBFF9D6F9BEF31380BFB6BB123E735670BF2A651ABFF99B4CBEAB7A9A3E2C90E33E8E1A3E3F6A534EBF43654FBE084B643FCEAB413EAC54CF3F5AC8C4BE4C9DF0BFE700933E6A1F863E1E6CB7BE7DEA3540E3DD23BF705F16BFD7A7903F2A5900BF30941BBF4EDC0ABE399A21BF495C2BBC25783D3FA6A6DBBFAE9F22BC7F6632BF7F5CDABFFDA39CBEA4A5094082CF5E3E883EF6BE6EBF1D3F197496BEDB7D8A3E77E44A3FDFFA14BF011DBF3E605FB0BF6F590C3FD0FF0C40131544BFD542AD3F02AEFF3E89B5C7BFC1D3903F737A4EBDC8560C3F05189EBF4FA2F3BE1A5E60BFCE6C833EFB0EDB3F876960BF200C5D3FACCB4C3FB173B8BDCE7040BFC7576C3D560D6FBFE3DE6EBFB49793BF238E8D3FC669283E2482383FAE132C3ED68B54BFFD11E3BEC0EED6BE75C6093E414D7B3FB52FE1BF78E406BF6A42A93F640A00C09C5423BFA0EF95BFC06F57BFCC8B07C011959FBD79A34ABEBB490E3FEA9ECABF3B20BF3DE43436BF4F65E6BE5828C3BF8C9103C0058599BE8D1525BFACF0203F6E4F30BF88E392BFF28D2F3F6863F0BC6E02DCBFF6AA96BE08D3C43F5B33E03F7A1E42BF232EC0BE947598BFFE17103F8F9AEABFB3C6613FD7B2ACBF41380E3F1F145B3F05B34FBE8471BCBE4C4327BF626964BFA0F964BEEC60E03E80F4AEBFAF17CEBF1F76263F759193BE59570640BF884FBEE87ECEBED6C5EA3F5840D53E8FBE783F47EE3BBE1F9F1D3F02CC3840FD9917BF139C433FF1CEE1BEB42FEFBF0064143FB9FEA1BF0AEA5C3F9BB301BD6CE88FBE689CAB3E9D9087BEEE2640BFCA75753DDF776CBF275300BED3770FBFDD60933F164C723E9484B43F1177473F84E045408FB310C0DD2461BFB95FA93F19ED643E25FB793F9F07FCBDA388523E263FE23EE057053F9820AFBF10AE1B3DCEA96ABE054C6CBE83AAFCBE34B4CABFDCDEC8BDF24184BEB22E88BD662E6ABD872A123E8A63943F704C40BF99ED8F3F0D6DB7BF724687BE5B499F3E94CEA7BE8362CFBFFDB88ABE92998A3F0633A3BF2623DCBC31CD3B3F14C6CEBEC03CA3BE7FDA10BF481C1CBF229C813DC8916FBEBF2C2FBF5332C73F187DCBBE07705B3F11AEB83FE50374BE533D553F751EE9BE26E33BBFB168B5BF028ADB3D2CE14FBF1887E0BF31E978BF832057BF1B032D3F465323BFF3F269BE9BE61F3E48F02BBFFECBFB3D9A3F573FEEC8983E0BA4A93E473516BF3FD3ACBDD8F183BE269208BF9FB25FBF427CF9BE29FD25BE7467EB3EFF7B6D3F3400863F7B762BBEE08EA63FE44FF53EEB5A91BF759B4ABF9FAA353F2BC15D3D00524CBF2C79A4BF511F103F25EBA43F4E39AEBFB969C0BFF9901CBE6A51F6BFC27FDDBF65870D3E993FF5BF01671A3E203738BE3D32CE3E55BD0CBFC1E0E23F01D6813F02B9003FEE2C9C3D53A05C3FEC47C6BF28C82ABFB51F84BF4807393EA42CA13F7E825ABF1B9667BF7739E73FEB96613FF1B36BBF1042BEBDD4A4F8BD21492D3F86B3783F40490C3F22052A3E7CE1E73FDB21213E958D2CBF45175A3E2914B03F478DAF3F968408C0D5DBB23F83F6D63E3312FE3E11D2CCBDE84F93BF134EA0BD256695BFAA18943FB4B8133FFA45153E7E21D83E9A61C43E3AA11CBF98F7553FC366063E9312333D1112D63E4F33203FCF752840304EF9BEFCB2A6BE5F6FB83F0C95493E80BF89BFD5771E4025A4FCBE6DB186BE4850CBBD3D7484BE62449FBE38E727BFA044AABE16207B3F44852C3B1A06FDBFB0C37A3F0E0D8E3F55EE08BF3CA8343FA01513BEFBCF19BF80B7A13EC2CC1ABF14EF99BE6B1FC0BED61FC13E734D10BE1B79943F945517404135A43E96BECB3ED01A2EBF13CF99BF78478A3EEE5E16BD9B0D79BF4BDA4A3FA15F94BFD0A288BC3B3F2ABFF1444F3F219CD7BFA7A74A3DF9A6863D312A8F3E8F328ABF23459A3EF74A813F62BEF3BD89B5D6BD11A86A3FB2D805BF3675F83E994C9CBF3FDD024083792BBF8073033E9AD2A43DD4CFBE3E152A3EBD198F3BBFFAA4CABE17564E3C3A9C2EBEBEEF34BF90D25CBFEEB096BF66E2A53E02A67EBFC603A1BFD17CDBBFC866A23E2C5D90BF8A371C3FC225AABF0B5F27BF9A5C82BED0FF1F3E04870B3F31D1A8BE5CFA103F7AE56BBFE2AE2FBF68618DBC1E8BC73E8EDED0BEF6B0AC3E5C91413FE8CB963F7CA2C0BEB545F3BD2699D7BE1EB7DABFC4E1AD3E070587BFAA4F5D3E688AF03F32FC6B3E3C0B7BBF3D12863FFFF636C0E0534ABF960E913D7A29B2BFA6549ABF96B30240811D513F5EDD92BE018CB03F0952D73FC6EF813FD623A7BFC11E3F3EDED487BF74DFFE3F15B910BE197D973DDC37833F8353F13C861C2EBED76EBABF6C0AEF3EC13227BF513AD33E9D48FE3E32451A40EC9165BF37E2D9BEEFD8283DF0310BBF468A7D3F9ADC70BFC2C2A13F5E11EE3EFCB2B4BF4ACF883F05E934409FCDC8BE6506943FE852B4BF5D99733FD41F63BFAC823C3C70C1593FDF3A6F3FA4E6C63EF3372F4055D6FF3F5B480EBF0B9D553E02220FC08BCE92BFBDA3773F30752C3FB069C43D9DB4523FFA980440AB15C83E7A60433F05EFD2BEC990B1BF82580CBFFD26B3BED83EE73F20A481BF9A09483FD11AA63D230BA13F4F8180BF828DA4BF4BDD70BF9564373EBD82883E96B630BE15248F3E0B7CB1BE39A515BFE2D9453F6D0C40BE64DC293F47D9503FCDB1493F744D383F9E1B573E0EE89CBF7515073F09E1533D07394E3F9DA3F7BDADFE0FBF9AEB4F3F5298873F46170C3FAF89A23FA5811940D55AF6BE58203D3FA35D51BF219A103E63F012BF5F87C13B72BCE13EE2934C3FA9B5703E5BC7983C2426403D40DF8EBF2C114FBD6C6053BFC1B71DBF1F9AAC3EF90B073E25C2A5BF9FDB743F9246543F7CE38FBF394B503FF5D81F3F2D80153F135296BE7BF4B83E2B483DBF08C2E7BF44C9613F027D82BFB5893A3E852079BFC333813EE3F0CC3F6766283F66A399BE34E65C3FA94116BF19FD83BEAC1532BFFB7924C0C743293FEEEA44BEB8F93B3F960A22BF35741BBD378D93BFBB9508404D5C7BBFC21FBE3F0C0CDD3EBF38DB3EE39B3E3F564DB9BFD2480FBDFF66A03E0105483E8E82243FD1FA9EBE0A6AC2BEC479FBBE17D1DDBF754BCD3ED1B752BFD8F4A23E1438AFBF14B7303E9DAB86BEA681EABE10D107C0B8FA59BF7CA40ABE23369FBFD6BF8C3FA789983C1B03753F21233ABF38306C3DE8620CBFC613A03D939D75BE43FE673E18BDF83ECAE876BE2E5D28C0C0DF0EBF8984A7BEF267233DE9C3493FFE69D03E72A7143FCDD57CBF7019693F54FD2F402C44B5BE294CD9BD65A8FFBCF6023E3E5A6496BE0FBD8EBF2724853EF00797BF548DD03E673EC03E332566BE3850CCBE384554BFEABD1DBD53BD5E3F882965BF50A5213FDC68B73E41B1DABEBE9C0C3D925C8CBFEBE0023E0149A63F53D4C1BE3C32AE3FC6CF673F2D62463ED2305EBFB89406BF5F74313F5CE99EBFA2D745BF0B9F18BE022FD2BFC327123D2D79903E5E8A963E0A84FD3FE11CC6BF46A8933F50ED0A40066E763DB6B9B8BD8380A53FCE5E47BF75E6E0BED367833FABAABBBF35CC7EBF3192D3BE975019BF0914E63F4B8CD53FC7F7294003B0A13D67E529BEC01610BFF254C93D878DEBBFFD9284BFA682B23EE873403EA533193F3482123FABCC06BE18218DBD79DA4F3F5E48243FF7E2763F456D31BF96759EBEBCF4633F5CD92ABF8D5C1B3FA39E7B3FD6BF26C057F3573EB5ABD23DEB4C5FBF34F88CBF89BDAC3ECE27233F8896F1BE1E980DBEF4B2A2BFC49E43BE03401840DE069ABEA2BB2D3F300DBABE2E773BBFA0449ABD67087C3F860CBCBFB761A1BD5D740DBD9293D23FB80A6EBF0E4C073D7E9EF1BF3117803F3B11893FEF530FBF734693BFBCA9BFBEF3762A3FCF1994BF771F39BFA64781BF5ECC2B3F635EE2BF0A5468BFFE09AF3F1F05D83F885E44BF319C80BEAF17723E3A11B33EDBF77ABFCD1A423F76B33F3FD659BCBE52FA643F618A0DBF811B963DA5CC673EE42A953F775B0E3FACB82CBF478D2E3F63911EBFB23D053F886715BE48512FBE49507E3F88F011BF0949EC3E595CBABDF972D43FA870353ED2B5FCBA1770E63E46044B3F7E0FDB3FC17B99BEB411423EEEB87DBEFF5C55BC5B9AABBF9144B73FA270BE3E5BCE913FA078993ED3DB64BFDA88BBBF71F3C0BEDBDFAF3F682CE4BFB165B4BCA33B3EBF124DD5BEA6D4BEBE60FC063D91F580BFF97001C0081E913F326349BF683CADBEC5988BBFA181A7BF29A02FBFB0F7373ECED84EBF75DFFCBE4BA182BF2EAB18BFE1E7C6BFA268C6BF452D2A3FD10549BF9509AE3F0F0DC8BE2354ADBFDCF14ABE4F4B91BF433EC63D1D31453FF964B23FF55EB53E28DF8EBF82E1DA3FAF4E153F7F540A3F050A92BF95C208BF0FCC843F7C98C03F33A7843F62D2573F5986E73E9E8E52BF53742CBE1833AC3E8F2D233EB73191BF25A1023FDE3F8B3E24A4A63FD781833FECD0983F87D59B3E1D7D833FCA483F3E5B2B383F3F2E9FBE14D98FBF7823A0BE7FAA2E40C74FB1BFDA400EBF29E7A03E5902743FCA825D3F75140C3F7790B3BBB72F623F2DE7B23F8CAEEDBF052F493FFBBE573F97EBB13F56EAF2BF199D843E908758C017BFA4BE1D99C13FC6A77BBF5B176A3FD93749BFF0FE903E9B2A1A3F4E40333E9424B53F3010AC3EEC6F0ABEE44AAD3C034FEE3C4B8525BF65691E40F5188FBFC50B263FF324EA3EAD7AC83DDD909A3F19B41D3E3324D2BF1413803ED3F2ADBF754A243F12D842BE71FB9F3AF907923F527EF3BE072E34BEF78EA33FEEB8863F5B31ACBE580F37BE345E7FBFF231E9BF0A2B39BFFA06803F049F663EEAB812C019D725BC689FA3BEC7304CBD10E878BF1B84A0BFAF8365BF80256EBF9E8E79BF847BE5BEC691433F9C032ABF76F411BFEE16D23F6AD2FCBE639DD13EE3B35C3D5021BEBFA8B106BF1CA0E6BFE5E1A7BFFEE89CBFE0566C3F478A21BE90D9ACBF0C0AB0BF931EE1BF7267443D437484BFF1E32340AE89913DD0B1573ECDF00DBF63D9A63FC5AD63BF1EF6DEBEE91BAB3F4CADDC3EFA2310BFDFE48ABF62C5B53EA580FB3E7B6D7BBBA48817BF37AF9DBD69AE9E3F0A8B63BF7A9D1F3FC716453F176C0F40643A05C044684C3FEC9D9A3F6E3EF9BE3AF8F9BEE3123FBF919161BE76E2AF3D0EE4B7BE88D21FC065750E3F0945433EB5D6303FA644553F0432DB3E1D2E87BF8CE9A03F28941FBF22DD2FBEE596683FDB278D3F16BE3F3F96C8ACBFBB6A94BE3C80943EA740D93FC15A823E48C8D33EE08C06BFB31AA8BF639B413FB359B73C3DBF36BF088F5EBF6A3F1E3F02D408C0E1EC15BF9FA39D3D30F0853F43BDB43F4F8BB1BFCE93213E234689BE9241A33C764E56BF9244AA3D262930BFFDD69EBE6749B73F24DBB23EA36F9FBD8FE5033E83DB8C3F7E5C6FBFD0161CBF1642003FB47FEEBE04A4D0BFED2211BE8D8D9ABE6D5E8E3F9C0C02BF54D7E93E46DC993E0D412CC08F507EBFE24D12BFC7E7C73F7CA88CBFB1A35CBEAC3BAC3E6B11173FDF1D55BFE38DAFBFAEE3853FA7D698BE16EF113F9D880C408EA2E13BFC7A44BFF56DBA3F9E7730BD3CCBB03DCB85F93E8AEA9CBE59F43A3FAD7331BF",
      torch_tensor_20_24_torch.float32: "0x040000004CE7C8BCFB0D213FC6508DBE0B732B3CE086943FD3D90C3EE88139BF2C7F27BF36F7F4BEE31290BE8C08FA3D1C35813F894E843FF8A4F93E1B2F6DBF002613BFEEE13A3F31BE6DBF7876323E3C78E83D5B92B1BFD7AA38C05FB570BD6CB1073F8A4CC6BF9157FE3EFD1ED63F0E53A1BEFED497BE7FB4B6BEABCEA93DAECA04BF5FE9ABBD4A48A73FA731383F039450BE7918943FC220E4BE2440223F57A2BDBFD199DD3FE5758ABE7B348C3FE435D6BF2EF6B43F011335BF449C61BFC5EB16BFEB1456BF03F0EABFCCF7F33EE1B1FCBD25F082BE7973A23EF72E57BFAFB74A3F284834BF4A0048BEEFF48DBEE93C153F09EB973E633A12BFE8135B3F845FDABDA3ED17BF323895BF0EEA103F1BB9CF3FBB4A84BDCC471FBF32245E3FA14E92BE46B31A3F8A80973D31E54CBF7D3CC7BDB027C4BFBC30C3BE9699D5BFAF208B3F236B2A3F987B623F4A29EF3E0C2D25BF77BCE1BEE52DA5BE36597EBF190952BF4EC2A3BEE6CD9EBE570DD33EC53AB9BF20FE96BFB43755BF8B40E83EE32652BF835C813F132BAB3FF568363ED5529DBC939602BF1FC9043D4B2B87BF781F53BE3BD0783FB36E27C081A1CFBD0D985C3F64879FBE155B453F357357BF8AEAE53F64FD443E62FD35BE5B8AA43EF48DF03FC1BC803F3AEE5E3FBCAD30BF5EBF98BF58DA543FE001133FDE95873E7861833F8C6FBDBEBED2413FF8A6A33E963BC43FF879513FBE25A03F7A02EABEB4FB8ABF8776303DBC8AFD3EB37F6FBFC99724BF3B5FA3BFF3772ABF7DFD4ABE7BD70B401FE137BD00B094BFC99317BF05E63E3F1BEF97BF317352BF54E91A3F918E7DBF50BC81BECEF2583D910FD43FB1CFE53E0608813E903811C049178F3F79885A3E76169E3EF18939BF146C8CBF663287BFAFAED63F3910983EF83F453FED4509BEDA24433E323EB43FB3B00F3F21C8513F958992BF5F75143EF235DCBEEBEFA2BF1A96B13EFD2943BE7D93803ECA55AD3F927CB93A046482BF95CF72BF41BB333F95848ABDE24E8A3FAE2A0EBFA483B4BFD0C142BF20E5FFBEAC7E70BF4E8B1D3F4CFA60BEC17E843C5F79FD3F2EA5C33FD751F3BF73F9C93E029D143F73A8A83C42DED63EBCBB46BF46799FBF6DBA813DC2A5263F9FA48ABF64E20B3FDB49AA3F228C2DBD0C6D0FBF3CD8313FB4568FBFB98458BD8405433FC0D242BFAFE756BF1D4C46BF31F249BFCB190CBFB1CE8BBEC3D4E53F497534BF8D58AABE988E1DBFC954A6BF1843393F6161D73F17A4B0BE11E1A13D1DA3D03EADFD843F8205E0BE4DC07D3FD6BBD13E9C73863F7AEA2FBF533074BF34233A3F3BAB44BFAA43A9BF3706F63EF868DCBED69A153D22FA013EBABA183FD91C6CBEF5ABE03E0B19C33E34ADDB3F367D80BB309C03C076C4CBBF7D1E7BBEA8069B3E0F95973F23D12B3F227580BF5B82F33E6E70563F7F5D563F95524BBF526EB9BEE74B0A402529A13E5E3B46400998463CDB9F4D3F953832BF274088BFFC15743EE410593C6AEED8BEF19BBDBD8E145ABF39495EBD7C724DBF8B218EBF0E3D5C3E0109B8BED618143F86D2473F28EDA53F79524BBFBB4792BF93C9493D3715D23E5905FB3CF7B680BD48E511BFFC3B9ABF7C30823ECF8982BD8BEC413E7A47533FA68C33BF3CAD493F2D1F8DBF4500023EAC87E93F2E1B14BE5234DBBFD835B93EE6CEECBE6CCC09C06676093F4BE6143F0E9AA9BF3247A8BF125906BFAEEEA6BF39008CBF750ADABF2D482CBF825B013F20B3BF3F02A20BBFBED5AABF41F0F23E3A01F83E8E69DE3EBAC43BBF7AEEE73EC832A63ED55AA7BF95FE23BF9273E6BEC3D9453F7612A43F27A3F6BEE0C19C3FF705E0BEE974BE3E3907A4BE1B6981BF988299BFF66B5A3E19D1E53FF18BD13E0AFEA93FB3CD84BFD7E1653E5A175F3E47FD6CBFAE83B03E9B0BB9BFAE7F6FBF68C4DABE01B100C05BCE583D1B6679BE5569C0BF181E153FA46DB1BFCA8D8F3F1ADCAA3FCE3B363F6E8947BFC8CEB7BF2EA0C6BF85226A3EABFC003E6E28883FAFEA9DBF3D9188BFF8E6A1BD0894EEBFCCBFDABFBD24883FDE76A23EC4D2BC3E8C62F93CF695C8BF23778EBF667E2B40AC186EBF4A8E77BE4587623F77A4513EE54A87BF778C0CC01207CE3D14EA8FBF2D65D4BEDE8B113FB2DC7BBF3AC36B3FABD2E1BD25BCEFBFE3BC9CBF23E48CBE4AD67D3FBBF6493FB1E7863F9123B9BF0BD4FEBE7529E2BFAAEA843FAFFB653D0DB135BFC9010D3F3AE1C43F2042ADBE1B3FBC3FAD8BA4BE072F0DC009D4803F674FAD3EAAFF203E77651440795E46BE6780CBBE995A55BF2E6C67BF5FE3C83E72EA48BE1B4B48BF385681BF82B979BF033A353FECDEAF3F170CC23F87DDD63EFB778BBFBAC2343E8943423F9EE082BD7377B03E0E30033FD4AB243F44D36CBFB7144C3F80DD1E3CF2A3ACBD8E94C2BF12878A3F58F6143F195EB43FF9418EBFD0D5DC3E8D20E13FA06D80BF99C1E3BE44F774BE0D70BF3E62201F404177CC3EB926023F90F6A2BDA9CA0BBDB9A2933FBB4633BF2D860E3EFF7183BDCB0A9EBFF22CBD3ECB4ACA3E532297BF8EE0D3BEDE6A77BD36519FBF53E23EBFB381653FB3FA0F3E65CBCE3FC4B4D1BE389442BDA87180BD49C645BFAEC52DBF8E2E00BF874432C010687C3F3708E43FCD11643F8DF117BF08037DBF7E4A68BF1FD1CFBFB3114D3F0BBAFF3F90ACDD3F13AED6BD321A2B3F2CCDE43E"
    }
  }
#-}
