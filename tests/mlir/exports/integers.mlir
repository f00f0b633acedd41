#map = affine_map<(d0) -> (d0)>
module {
  func.func @main(%arg0: tensor<7xi64>, %arg1: tensor<7xi64>) -> (tensor<7xi64>, tensor<7xi64>, tensor<7xf32>, tensor<7xi64>, tensor<7xi64>, tensor<7xi64>, tensor<7xi64>) {
    %c5_i64 = arith.constant 5 : i64
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %0 = tensor.empty() : tensor<7xi64>
    %1 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%arg0, %arg1 : tensor<7xi64>, tensor<7xi64>) outs(%0 : tensor<7xi64>) {
    ^bb0(%in: i64, %in_0: i64, %out: i64):
      %9 = arith.sitofp %in : i64 to f64
      %10 = arith.sitofp %in_0 : i64 to f64
      %11 = arith.divf %9, %10 : f64
      %12 = math.floor %11 : f64
      %13 = arith.fptosi %12 : f64 to i64
      linalg.yield %13 : i64
    } -> tensor<7xi64>
    %2 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%arg0, %arg1 : tensor<7xi64>, tensor<7xi64>) outs(%0 : tensor<7xi64>) {
    ^bb0(%in: i64, %in_0: i64, %out: i64):
      %9 = arith.remsi %in, %in_0 : i64
      %10 = arith.cmpi ne, %9, %c0_i64 : i64
      %11 = arith.cmpi slt, %in_0, %c0_i64 : i64
      %12 = arith.cmpi slt, %9, %c0_i64 : i64
      %13 = arith.xori %11, %12 : i1
      %14 = arith.andi %10, %13 : i1
      %15 = arith.addi %9, %in_0 : i64
      %16 = arith.select %14, %15, %9 : i64
      linalg.yield %16 : i64
    } -> tensor<7xi64>
    %3 = tensor.empty() : tensor<7xf32>
    %4 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%arg0, %arg1 : tensor<7xi64>, tensor<7xi64>) outs(%3 : tensor<7xf32>) {
    ^bb0(%in: i64, %in_0: i64, %out: f32):
      %9 = arith.sitofp %in : i64 to f32
      %10 = arith.sitofp %in_0 : i64 to f32
      %11 = arith.divf %9, %10 : f32
      linalg.yield %11 : f32
    } -> tensor<7xf32>
    %5 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%arg0, %arg0 : tensor<7xi64>, tensor<7xi64>) outs(%0 : tensor<7xi64>) {
    ^bb0(%in: i64, %in_0: i64, %out: i64):
      %9 = arith.muli %in, %in_0 : i64
      linalg.yield %9 : i64
    } -> tensor<7xi64>
    %6 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel"]} ins(%arg0, %arg1 : tensor<7xi64>, tensor<7xi64>) outs(%0 : tensor<7xi64>) {
    ^bb0(%in: i64, %in_0: i64, %out: i64):
      %9 = arith.divsi %in, %in_0 : i64
      linalg.yield %9 : i64
    } -> tensor<7xi64>
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<7xi64>) outs(%0 : tensor<7xi64>) {
    ^bb0(%in: i64, %out: i64):
      %9 = arith.maxsi %in, %c1_i64 : i64
      %10 = arith.minsi %9, %c5_i64 : i64
      linalg.yield %10 : i64
    } -> tensor<7xi64>
    %8 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel"]} ins(%arg0 : tensor<7xi64>) outs(%0 : tensor<7xi64>) {
    ^bb0(%in: i64, %out: i64):
      %9 = math.absi %in : i64
      linalg.yield %9 : i64
    } -> tensor<7xi64>
    return %1, %2, %4, %5, %6, %7, %8 : tensor<7xi64>, tensor<7xi64>, tensor<7xf32>, tensor<7xi64>, tensor<7xi64>, tensor<7xi64>, tensor<7xi64>
  }
}
