#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d0)>
#map2 = affine_map<(d0) -> (d0)>
module {
  func.func @main(%arg0: tensor<3x5xf32>) -> (tensor<3x5xf32>, tensor<3x5xi64>, tensor<3x5xf32>, tensor<3x5xi64>, tensor<3x2xf32>, tensor<3x2xi64>, tensor<3xf32>, tensor<3xi64>) {
    %cst = arith.constant 0x7F800000 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %c2147483647_i32 = arith.constant 2147483647 : i32
    %c0_i64 = arith.constant 0 : i64
    %c0_i32 = arith.constant 0 : i32
    %0 = tensor.empty() : tensor<3x5xi64>
    %1 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel"]} outs(%0 : tensor<3x5xi64>) {
    ^bb0(%out: i64):
      %20 = linalg.index 1 : index
      %21 = arith.index_cast %20 : index to i64
      linalg.yield %21 : i64
    } -> tensor<3x5xi64>
    %2:2 = tm_tensor.sort dimension(1) outs(%arg0, %1 : tensor<3x5xf32>, tensor<3x5xi64>) {
    ^bb0(%arg1: f32, %arg2: f32, %arg3: i64, %arg4: i64):
      %20 = arith.cmpf ole, %arg1, %arg2 : f32
      tm_tensor.yield %20 : i1
    } -> tensor<3x5xf32>, tensor<3x5xi64>
    %3 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel"]} outs(%0 : tensor<3x5xi64>) {
    ^bb0(%out: i64):
      %20 = linalg.index 0 : index
      %21 = arith.index_cast %20 : index to i64
      linalg.yield %21 : i64
    } -> tensor<3x5xi64>
    %4:2 = tm_tensor.sort dimension(0) outs(%arg0, %3 : tensor<3x5xf32>, tensor<3x5xi64>) {
    ^bb0(%arg1: f32, %arg2: f32, %arg3: i64, %arg4: i64):
      %20 = arith.cmpf oge, %arg1, %arg2 : f32
      tm_tensor.yield %20 : i1
    } -> tensor<3x5xf32>, tensor<3x5xi64>
    %5:2 = tm_tensor.sort dimension(1) outs(%arg0, %1 : tensor<3x5xf32>, tensor<3x5xi64>) {
    ^bb0(%arg1: f32, %arg2: f32, %arg3: i64, %arg4: i64):
      %20 = arith.cmpf oge, %arg1, %arg2 : f32
      tm_tensor.yield %20 : i1
    } -> tensor<3x5xf32>, tensor<3x5xi64>
    %extracted_slice = tensor.extract_slice %5#0[0, 0] [3, 2] [1, 1] : tensor<3x5xf32> to tensor<3x2xf32>
    %extracted_slice_1 = tensor.extract_slice %5#1[0, 0] [3, 2] [1, 1] : tensor<3x5xi64> to tensor<3x2xi64>
    %6 = tensor.empty() : tensor<3x2xf32>
    %7 = linalg.fill ins(%cst : f32) outs(%6 : tensor<3x2xf32>) -> tensor<3x2xf32>
    %8 = tensor.empty() : tensor<3x2xi32>
    %9 = linalg.fill ins(%c2147483647_i32 : i32) outs(%8 : tensor<3x2xi32>) -> tensor<3x2xi32>
    %10:2 = tm_tensor.topk dimension(1) ins(%arg0 : tensor<3x5xf32>) outs(%7, %9 : tensor<3x2xf32>, tensor<3x2xi32>) {
    ^bb0(%arg1: f32, %arg2: f32):
      %20 = arith.cmpf olt, %arg1, %arg2 : f32
      tm_tensor.yield %20 : i1
    } -> tensor<3x2xf32>, tensor<3x2xi32>
    %11 = tensor.empty() : tensor<3xf32>
    %12 = linalg.fill ins(%cst_0 : f32) outs(%11 : tensor<3xf32>) -> tensor<3xf32>
    %13 = tensor.empty() : tensor<3xi64>
    %14 = linalg.fill ins(%c0_i64 : i64) outs(%13 : tensor<3xi64>) -> tensor<3xi64>
    %15:2 = linalg.generic {indexing_maps = [#map, #map1, #map1], iterator_types = ["parallel", "reduction"]} ins(%10#0 : tensor<3x2xf32>) outs(%12, %14 : tensor<3xf32>, tensor<3xi64>) {
    ^bb0(%in: f32, %out: f32, %out_2: i64):
      %20 = linalg.index 1 : index
      %21 = arith.index_cast %20 : index to i64
      %22 = arith.maximumf %in, %out : f32
      %23 = arith.cmpf ogt, %in, %out : f32
      %24 = arith.select %23, %21, %out_2 : i64
      linalg.yield %22, %24 : f32, i64
    } -> (tensor<3xf32>, tensor<3xi64>)
    %16 = tensor.empty() : tensor<3xi32>
    %17 = linalg.fill ins(%c0_i32 : i32) outs(%16 : tensor<3xi32>) -> tensor<3xi32>
    %18 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel"]} ins(%15#1 : tensor<3xi64>) outs(%17 : tensor<3xi32>) {
    ^bb0(%in: i64, %out: i32):
      %20 = arith.index_cast %in : i64 to index
      %21 = linalg.index 0 : index
      %extracted = tensor.extract %10#1[%21, %20] : tensor<3x2xi32>
      linalg.yield %extracted : i32
    } -> tensor<3xi32>
    %19 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel"]} ins(%18 : tensor<3xi32>) outs(%14 : tensor<3xi64>) {
    ^bb0(%in: i32, %out: i64):
      %20 = arith.index_cast %in : i32 to index
      %21 = arith.index_cast %20 : index to i64
      linalg.yield %21 : i64
    } -> tensor<3xi64>
    return %2#0, %2#1, %4#0, %4#1, %extracted_slice, %extracted_slice_1, %15#0, %19 : tensor<3x5xf32>, tensor<3x5xi64>, tensor<3x5xf32>, tensor<3x5xi64>, tensor<3x2xf32>, tensor<3x2xi64>, tensor<3xf32>, tensor<3xi64>
  }
}
