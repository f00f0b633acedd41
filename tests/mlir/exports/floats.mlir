#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d0)>
#map2 = affine_map<(d0, d1) -> (d0, 0)>
#map3 = affine_map<(d0, d1) -> ()>
#map4 = affine_map<(d0) -> (d0)>
#map5 = affine_map<(d0, d1) -> (0, d1)>
#map6 = affine_map<(d0, d1) -> (d1)>
module {
  func.func @main(%arg0: tensor<3x5xf32>) -> (tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3xf32>, tensor<3x5xi1>, tensor<3x5xf32>, tensor<i1>, tensor<3x5xi64>) {
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0xFF800000 : f32
    %cst_0 = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant 0.000000e+00 : f64
    %false = arith.constant false
    %cst_2 = arith.constant 4.000000e+00 : f64
    %cst_3 = arith.constant dense<-1.000000e+00> : tensor<f32>
    %cst_4 = arith.constant dense<0.000000e+00> : tensor<f32>
    %cst_5 = arith.constant dense<1.000000e+00> : tensor<f32>
    %cst_6 = arith.constant 0.69999999999999996 : f64
    %cst_7 = arith.constant 2.000000e+01 : f32
    %cst_8 = arith.constant 1.000000e+00 : f32
    %cst_9 = arith.constant 5.000000e+00 : f64
    %0 = tensor.empty() : tensor<3xi64>
    %1 = linalg.fill ins(%c0_i64 : i64) outs(%0 : tensor<3xi64>) -> tensor<3xi64>
    %2 = tensor.empty() : tensor<3xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<3xf32>) -> tensor<3xf32>
    %4:2 = linalg.generic {indexing_maps = [#map, #map1, #map1], iterator_types = ["parallel", "reduction"]} ins(%arg0 : tensor<3x5xf32>) outs(%3, %1 : tensor<3xf32>, tensor<3xi64>) {
    ^bb0(%in: f32, %out: f32, %out_13: i64):
      %57 = linalg.index 1 : index
      %58 = arith.index_cast %57 : index to i64
      %59 = arith.maximumf %in, %out : f32
      %60 = arith.cmpf ogt, %in, %out : f32
      %61 = arith.select %60, %58, %out_13 : i64
      linalg.yield %59, %61 : f32, i64
    } -> (tensor<3xf32>, tensor<3xi64>)
    %expanded = tensor.expand_shape %4#0 [[0, 1]] output_shape [3, 1] : tensor<3xf32> into tensor<3x1xf32>
    %5 = tensor.empty() : tensor<3x5xf32>
    %6 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0, %expanded : tensor<3x5xf32>, tensor<3x1xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %57 = arith.subf %in, %in_13 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%6 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = math.exp %in : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %8 = tensor.empty() : tensor<3x1xf32>
    %9 = linalg.fill ins(%cst_0 : f32) outs(%8 : tensor<3x1xf32>) -> tensor<3x1xf32>
    %10 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["parallel", "reduction"]} ins(%7 : tensor<3x5xf32>) outs(%9 : tensor<3x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = arith.addf %in, %out : f32
      linalg.yield %57 : f32
    } -> tensor<3x1xf32>
    %11 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%10 : tensor<3x1xf32>) outs(%8 : tensor<3x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = math.log %in : f32
      linalg.yield %57 : f32
    } -> tensor<3x1xf32>
    %12 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel"]} ins(%6, %11 : tensor<3x5xf32>, tensor<3x1xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %57 = arith.subf %in, %in_13 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %13 = tensor.empty() : tensor<3x5xi1>
    %14 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%13 : tensor<3x5xi1>) {
    ^bb0(%in: f32, %out: i1):
      %57 = arith.cmpf ogt, %in, %cst_0 : f32
      linalg.yield %57 : i1
    } -> tensor<3x5xi1>
    %15 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%13 : tensor<3x5xi1>) {
    ^bb0(%in: f32, %out: i1):
      %57 = arith.cmpf olt, %in, %cst_0 : f32
      linalg.yield %57 : i1
    } -> tensor<3x5xi1>
    %16 = linalg.generic {indexing_maps = [#map, #map3, #map3, #map], iterator_types = ["parallel", "parallel"]} ins(%14, %cst_5, %cst_4 : tensor<3x5xi1>, tensor<f32>, tensor<f32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: i1, %in_13: f32, %in_14: f32, %out: f32):
      %57 = arith.select %in, %in_13, %in_14 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %17 = linalg.generic {indexing_maps = [#map, #map3, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%15, %cst_3, %16 : tensor<3x5xi1>, tensor<f32>, tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: i1, %in_13: f32, %in_14: f32, %out: f32):
      %57 = arith.select %in, %in_13, %in_14 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %18 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = math.roundeven %in : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %19 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = math.exp %in : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %20 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%19 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = math.log1p %in : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %21 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%13 : tensor<3x5xi1>) {
    ^bb0(%in: f32, %out: i1):
      %57 = arith.cmpf ogt, %in, %cst_7 : f32
      linalg.yield %57 : i1
    } -> tensor<3x5xi1>
    %22 = linalg.generic {indexing_maps = [#map, #map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%21, %arg0, %20 : tensor<3x5xi1>, tensor<3x5xf32>, tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: i1, %in_13: f32, %in_14: f32, %out: f32):
      %57 = arith.select %in, %in_13, %in_14 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %23 = linalg.generic {indexing_maps = [#map3, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%cst_4, %arg0 : tensor<f32>, tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %57 = arith.cmpf ogt, %in, %in_13 : f32
      %58 = arith.select %57, %in, %in_13 : f32
      linalg.yield %58 : f32
    } -> tensor<3x5xf32>
    %24 = linalg.generic {indexing_maps = [#map3, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%cst_4, %arg0 : tensor<f32>, tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %57 = arith.cmpf olt, %in, %in_13 : f32
      %58 = arith.select %57, %in, %in_13 : f32
      linalg.yield %58 : f32
    } -> tensor<3x5xf32>
    %25 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%24 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = math.exp %in : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %26 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%25 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = arith.subf %in, %cst_8 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %27 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%23, %26 : tensor<3x5xf32>, tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %57 = arith.addf %in, %in_13 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %28 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = arith.addf %in, %cst_8 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %29 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0, %28 : tensor<3x5xf32>, tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %57 = math.atan2 %in, %in_13 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %30 = tensor.empty() : tensor<5xi64>
    %31 = linalg.generic {indexing_maps = [#map4], iterator_types = ["parallel"]} outs(%30 : tensor<5xi64>) {
    ^bb0(%out: i64):
      %57 = linalg.index 0 : index
      %58 = arith.index_cast %57 : index to i64
      linalg.yield %58 : i64
    } -> tensor<5xi64>
    %expanded_10 = tensor.expand_shape %31 [[0, 1]] output_shape [1, 5] : tensor<5xi64> into tensor<1x5xi64>
    %32 = linalg.generic {indexing_maps = [#map4], iterator_types = ["parallel"]} outs(%0 : tensor<3xi64>) {
    ^bb0(%out: i64):
      %57 = linalg.index 0 : index
      %58 = arith.index_cast %57 : index to i64
      linalg.yield %58 : i64
    } -> tensor<3xi64>
    %expanded_11 = tensor.expand_shape %32 [[0, 1]] output_shape [3, 1] : tensor<3xi64> into tensor<3x1xi64>
    %33 = tensor.empty() : tensor<3x5xi64>
    %34 = linalg.generic {indexing_maps = [#map5, #map2, #map], iterator_types = ["parallel", "parallel"]} ins(%expanded_10, %expanded_11 : tensor<1x5xi64>, tensor<3x1xi64>) outs(%33 : tensor<3x5xi64>) {
    ^bb0(%in: i64, %in_13: i64, %out: i64):
      %57 = arith.subi %in, %in_13 : i64
      linalg.yield %57 : i64
    } -> tensor<3x5xi64>
    %35 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%34 : tensor<3x5xi64>) outs(%13 : tensor<3x5xi1>) {
    ^bb0(%in: i64, %out: i1):
      %57 = arith.cmpi sle, %in, %c0_i64 : i64
      linalg.yield %57 : i1
    } -> tensor<3x5xi1>
    %36 = linalg.generic {indexing_maps = [#map, #map, #map3, #map], iterator_types = ["parallel", "parallel"]} ins(%35, %arg0, %cst_4 : tensor<3x5xi1>, tensor<3x5xf32>, tensor<f32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: i1, %in_13: f32, %in_14: f32, %out: f32):
      %57 = arith.select %in, %in_13, %in_14 : f32
      linalg.yield %57 : f32
    } -> tensor<3x5xf32>
    %37 = tensor.empty() : tensor<3x5xf64>
    %38 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%37 : tensor<3x5xf64>) {
    ^bb0(%in: f32, %out: f64):
      %57 = arith.extf %in : f32 to f64
      linalg.yield %57 : f64
    } -> tensor<3x5xf64>
    %39 = tensor.empty() : tensor<3x1xf64>
    %40 = linalg.fill ins(%cst_1 : f64) outs(%39 : tensor<3x1xf64>) -> tensor<3x1xf64>
    %41 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["parallel", "reduction"]} ins(%38 : tensor<3x5xf64>) outs(%40 : tensor<3x1xf64>) {
    ^bb0(%in: f64, %out: f64):
      %57 = arith.addf %in, %out : f64
      linalg.yield %57 : f64
    } -> tensor<3x1xf64>
    %42 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%41 : tensor<3x1xf64>) outs(%39 : tensor<3x1xf64>) {
    ^bb0(%in: f64, %out: f64):
      %57 = arith.divf %in, %cst_9 : f64
      linalg.yield %57 : f64
    } -> tensor<3x1xf64>
    %43 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel"]} ins(%38, %42 : tensor<3x5xf64>, tensor<3x1xf64>) outs(%37 : tensor<3x5xf64>) {
    ^bb0(%in: f64, %in_13: f64, %out: f64):
      %57 = arith.subf %in, %in_13 : f64
      linalg.yield %57 : f64
    } -> tensor<3x5xf64>
    %44 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%43, %43 : tensor<3x5xf64>, tensor<3x5xf64>) outs(%37 : tensor<3x5xf64>) {
    ^bb0(%in: f64, %in_13: f64, %out: f64):
      %57 = arith.mulf %in, %in_13 : f64
      linalg.yield %57 : f64
    } -> tensor<3x5xf64>
    %45 = tensor.empty() : tensor<3xf64>
    %46 = linalg.fill ins(%cst_1 : f64) outs(%45 : tensor<3xf64>) -> tensor<3xf64>
    %47 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "reduction"]} ins(%44 : tensor<3x5xf64>) outs(%46 : tensor<3xf64>) {
    ^bb0(%in: f64, %out: f64):
      %57 = arith.addf %in, %out : f64
      linalg.yield %57 : f64
    } -> tensor<3xf64>
    %48 = linalg.generic {indexing_maps = [#map4, #map4], iterator_types = ["parallel"]} ins(%47 : tensor<3xf64>) outs(%45 : tensor<3xf64>) {
    ^bb0(%in: f64, %out: f64):
      %57 = arith.divf %in, %cst_2 : f64
      linalg.yield %57 : f64
    } -> tensor<3xf64>
    %49 = linalg.generic {indexing_maps = [#map4, #map4], iterator_types = ["parallel"]} ins(%48 : tensor<3xf64>) outs(%2 : tensor<3xf32>) {
    ^bb0(%in: f64, %out: f32):
      %57 = arith.truncf %in : f64 to f32
      linalg.yield %57 : f32
    } -> tensor<3xf32>
    %50 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg0 : tensor<3x5xf32>, tensor<3x5xf32>) outs(%13 : tensor<3x5xi1>) {
    ^bb0(%in: f32, %in_13: f32, %out: i1):
      %57 = arith.cmpf une, %in, %in_13 : f32
      linalg.yield %57 : i1
    } -> tensor<3x5xi1>
    %51 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x5xf32>) outs(%5 : tensor<3x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %57 = arith.truncf %cst_6 : f64 to f32
      %58 = arith.remf %in, %57 : f32
      %59 = arith.cmpf one, %58, %cst_0 : f32
      %60 = arith.cmpf olt, %57, %cst_0 : f32
      %61 = arith.cmpf olt, %58, %cst_0 : f32
      %62 = arith.xori %60, %61 : i1
      %63 = arith.andi %59, %62 : i1
      %64 = arith.addf %58, %57 : f32
      %65 = arith.select %63, %64, %58 : f32
      linalg.yield %65 : f32
    } -> tensor<3x5xf32>
    %52 = tensor.empty() : tensor<i1>
    %53 = linalg.fill ins(%false : i1) outs(%52 : tensor<i1>) -> tensor<i1>
    %54 = linalg.generic {indexing_maps = [#map, #map3], iterator_types = ["reduction", "reduction"]} ins(%arg0 : tensor<3x5xf32>) outs(%53 : tensor<i1>) {
    ^bb0(%in: f32, %out: i1):
      %57 = arith.cmpf une, %in, %cst_0 : f32
      %58 = arith.ori %57, %out : i1
      linalg.yield %58 : i1
    } -> tensor<i1>
    %expanded_12 = tensor.expand_shape %4#1 [[0, 1]] output_shape [3, 1] : tensor<3xi64> into tensor<3x1xi64>
    %55 = linalg.generic {indexing_maps = [#map2, #map6, #map], iterator_types = ["parallel", "parallel"]} ins(%expanded_12, %31 : tensor<3x1xi64>, tensor<5xi64>) outs(%13 : tensor<3x5xi1>) {
    ^bb0(%in: i64, %in_13: i64, %out: i1):
      %57 = arith.cmpi eq, %in, %in_13 : i64
      linalg.yield %57 : i1
    } -> tensor<3x5xi1>
    %56 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%55 : tensor<3x5xi1>) outs(%33 : tensor<3x5xi64>) {
    ^bb0(%in: i1, %out: i64):
      %57 = arith.extui %in : i1 to i64
      linalg.yield %57 : i64
    } -> tensor<3x5xi64>
    return %12, %17, %18, %22, %27, %29, %36, %49, %50, %51, %54, %56 : tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>, tensor<3xf32>, tensor<3x5xi1>, tensor<3x5xf32>, tensor<i1>, tensor<3x5xi64>
  }
}
