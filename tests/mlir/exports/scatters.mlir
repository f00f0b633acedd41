#map = affine_map<(d0) -> (d0, 0)>
#map1 = affine_map<(d0) -> (d0)>
module {
  func.func @main(%arg0: tensor<3x5xf32>, %arg1: tensor<3x2xi64>, %arg2: tensor<3x2xf32>) -> (tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>) {
    %c3 = arith.constant 3 : index
    %c2 = arith.constant 2 : index
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 1.000000e+00 : f32
    %0 = tensor.empty() : tensor<6x1xi64>
    %1 = linalg.fill ins(%c0_i64 : i64) outs(%0 : tensor<6x1xi64>) -> tensor<6x1xi64>
    %2 = tensor.empty() : tensor<6xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<6xf32>) -> tensor<6xf32>
    %4:3 = linalg.generic {indexing_maps = [#map, #map, #map1], iterator_types = ["parallel"]} outs(%1, %1, %3 : tensor<6x1xi64>, tensor<6x1xi64>, tensor<6xf32>) {
    ^bb0(%out: i64, %out_2: i64, %out_3: f32):
      %13 = linalg.index 0 : index
      %14 = arith.remsi %13, %c2 : index
      %15 = arith.divsi %13, %c2 : index
      %16 = arith.remsi %15, %c3 : index
      %extracted = tensor.extract %arg1[%16, %14] : tensor<3x2xi64>
      %extracted_4 = tensor.extract %arg2[%16, %14] : tensor<3x2xf32>
      %17 = arith.index_cast %16 : index to i64
      linalg.yield %17, %extracted, %extracted_4 : i64, i64, f32
    } -> (tensor<6x1xi64>, tensor<6x1xi64>, tensor<6xf32>)
    %5 = tensor.empty() : tensor<6x2xi64>
    %6 = linalg.fill ins(%c0_i64 : i64) outs(%5 : tensor<6x2xi64>) -> tensor<6x2xi64>
    %inserted_slice = tensor.insert_slice %4#0 into %6[0, 0] [6, 1] [1, 1] : tensor<6x1xi64> into tensor<6x2xi64>
    %inserted_slice_1 = tensor.insert_slice %4#1 into %inserted_slice[0, 1] [6, 1] [1, 1] : tensor<6x1xi64> into tensor<6x2xi64>
    %7 = tm_tensor.scatter {dimension_map = array<i64: 0, 1>} unique_indices(false) ins(%4#2, %inserted_slice_1 : tensor<6xf32>, tensor<6x2xi64>) outs(%arg0 : tensor<3x5xf32>) {
    ^bb0(%arg3: f32, %arg4: f32):
      tm_tensor.yield %arg3 : f32
    } -> tensor<3x5xf32>
    %8 = tm_tensor.scatter {dimension_map = array<i64: 0, 1>} unique_indices(false) ins(%4#2, %inserted_slice_1 : tensor<6xf32>, tensor<6x2xi64>) outs(%arg0 : tensor<3x5xf32>) {
    ^bb0(%arg3: f32, %arg4: f32):
      %13 = arith.maximumf %arg3, %arg4 : f32
      tm_tensor.yield %13 : f32
    } -> tensor<3x5xf32>
    %9 = tensor.empty() : tensor<3x5xf32>
    %10 = linalg.fill ins(%cst_0 : f32) outs(%9 : tensor<3x5xf32>) -> tensor<3x5xf32>
    %11 = tm_tensor.scatter {dimension_map = array<i64: 0, 1>} unique_indices(false) ins(%4#2, %inserted_slice_1 : tensor<6xf32>, tensor<6x2xi64>) outs(%arg0 : tensor<3x5xf32>) {
    ^bb0(%arg3: f32, %arg4: f32):
      %13 = arith.addf %arg3, %arg4 : f32
      tm_tensor.yield %13 : f32
    } -> tensor<3x5xf32>
    %12 = tm_tensor.scatter {dimension_map = array<i64: 0, 1>} unique_indices(false) ins(%4#2, %inserted_slice_1 : tensor<6xf32>, tensor<6x2xi64>) outs(%10 : tensor<3x5xf32>) {
    ^bb0(%arg3: f32, %arg4: f32):
      %13 = arith.addf %arg4, %cst_0 : f32
      tm_tensor.yield %13 : f32
    } -> tensor<3x5xf32>
    %mapped = linalg.map { arith.divf } ins(%11, %12 : tensor<3x5xf32>, tensor<3x5xf32>) outs(%9 : tensor<3x5xf32>)
    return %7, %8, %mapped : tensor<3x5xf32>, tensor<3x5xf32>, tensor<3x5xf32>
  }
}
