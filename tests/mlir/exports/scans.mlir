module {
  func.func @main(%arg0: tensor<3x5xf32>, %arg1: tensor<4x2xi64>) -> (tensor<3x5xf32>, tensor<4x2xi64>, tensor<3x5xf32>) {
    %cst = arith.constant 0.000000e+00 : f32
    %c0_i64 = arith.constant 0 : i64
    %cst_0 = arith.constant 1.000000e+00 : f32
    %0 = tensor.empty() : tensor<3x5xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<3x5xf32>) -> tensor<3x5xf32>
    %2 = tensor.empty() : tensor<3xf32>
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<3xf32>) -> tensor<3xf32>
    %4:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%arg0 : tensor<3x5xf32>) outs(%1, %3 : tensor<3x5xf32>, tensor<3xf32>) {
    ^bb0(%arg2: f32, %arg3: f32):
      %14 = arith.addf %arg2, %arg3 : f32
      tm_tensor.yield %14 : f32
    } -> tensor<3x5xf32>, tensor<3xf32>
    %5 = tensor.empty() : tensor<4x2xi64>
    %6 = linalg.fill ins(%c0_i64 : i64) outs(%5 : tensor<4x2xi64>) -> tensor<4x2xi64>
    %7 = tensor.empty() : tensor<2xi64>
    %8 = linalg.fill ins(%c0_i64 : i64) outs(%7 : tensor<2xi64>) -> tensor<2xi64>
    %9:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%arg1 : tensor<4x2xi64>) outs(%6, %8 : tensor<4x2xi64>, tensor<2xi64>) {
    ^bb0(%arg2: i64, %arg3: i64):
      %14 = arith.addi %arg2, %arg3 : i64
      tm_tensor.yield %14 : i64
    } -> tensor<4x2xi64>, tensor<2xi64>
    %10 = linalg.fill ins(%cst_0 : f32) outs(%0 : tensor<3x5xf32>) -> tensor<3x5xf32>
    %11 = tensor.empty() : tensor<5xf32>
    %12 = linalg.fill ins(%cst_0 : f32) outs(%11 : tensor<5xf32>) -> tensor<5xf32>
    %13:2 = tm_tensor.scan dimension(0) inclusive(true) ins(%arg0 : tensor<3x5xf32>) outs(%10, %12 : tensor<3x5xf32>, tensor<5xf32>) {
    ^bb0(%arg2: f32, %arg3: f32):
      %14 = arith.mulf %arg2, %arg3 : f32
      tm_tensor.yield %14 : f32
    } -> tensor<3x5xf32>, tensor<5xf32>
    return %4#0, %9#0, %13#0 : tensor<3x5xf32>, tensor<4x2xi64>, tensor<3x5xf32>
  }
}
