#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0) -> (d0)>
#map2 = affine_map<(d0, d1) -> (d0)>
module {
  func.func @main(%arg0: tensor<3x5xf32>, %arg1: tensor<3x2xi64>) -> (tensor<3x2xf32>, tensor<2x5xf32>) {
    %c3_i64 = arith.constant 3 : i64
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %c5 = arith.constant 5 : index
    %0 = tensor.empty() : tensor<3x2xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<3x2xf32>) -> tensor<3x2xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg1 : tensor<3x2xi64>) outs(%1 : tensor<3x2xf32>) {
    ^bb0(%in: i64, %out: f32):
      %7 = linalg.index 0 : index
      %8 = arith.index_cast %in : i64 to index
      %9 = arith.cmpi slt, %8, %c5 : index
      cf.assert %9, "index must be smaller than dim size"
      %10 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %10, "index must be larger or equal to 0"
      %extracted = tensor.extract %arg0[%7, %8] : tensor<3x5xf32>
      linalg.yield %extracted : f32
    } -> tensor<3x2xf32>
    %extracted_slice = tensor.extract_slice %arg1[0, 0] [1, 2] [1, 1] : tensor<3x2xi64> to tensor<1x2xi64>
    %collapsed = tensor.collapse_shape %extracted_slice [[0, 1]] : tensor<1x2xi64> into tensor<2xi64>
    %3 = tensor.empty() : tensor<2xi64>
    %4 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel"]} ins(%collapsed : tensor<2xi64>) outs(%3 : tensor<2xi64>) {
    ^bb0(%in: i64, %out: i64):
      %7 = arith.remsi %in, %c3_i64 : i64
      %8 = arith.cmpi ne, %7, %c0_i64 : i64
      %9 = arith.cmpi slt, %7, %c0_i64 : i64
      %10 = arith.andi %8, %9 : i1
      %11 = arith.addi %7, %c3_i64 : i64
      %12 = arith.select %10, %11, %7 : i64
      linalg.yield %12 : i64
    } -> tensor<2xi64>
    %5 = tensor.empty() : tensor<2x5xf32>
    %6 = linalg.generic {indexing_maps = [#map2, #map], iterator_types = ["parallel", "parallel"]} ins(%4 : tensor<2xi64>) outs(%5 : tensor<2x5xf32>) {
    ^bb0(%in: i64, %out: f32):
      %7 = arith.cmpi slt, %in, %c0_i64 : i64
      %8 = arith.addi %in, %c3_i64 : i64
      %9 = arith.select %7, %8, %in : i64
      %10 = arith.index_cast %9 : i64 to index
      %11 = linalg.index 1 : index
      %extracted = tensor.extract %arg0[%10, %11] : tensor<3x5xf32>
      linalg.yield %extracted : f32
    } -> tensor<2x5xf32>
    return %2, %6 : tensor<3x2xf32>, tensor<2x5xf32>
  }
}
