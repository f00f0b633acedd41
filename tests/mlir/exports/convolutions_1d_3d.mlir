#map = affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2 * 2 + d5, d3 * 2 + d6, d4 * 2 + d7)>
#map1 = affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d5, d6, d7)>
#map2 = affine_map<(d0, d1, d2, d3, d4, d5, d6, d7) -> (d0, d1, d2, d3, d4)>
module {
  func.func @main(%arg0: tensor<1x2x9xf32>, %arg1: tensor<3x2x3xf32>, %arg2: tensor<1x2x4x4x4xf32>, %arg3: tensor<2x2x2x2x2xf32>) -> (tensor<1x3x4xf32>, tensor<1x2x3x3x3xf32>, tensor<1x2x2x2x2xf32>) {
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %0 = tensor.empty() : tensor<1x3x4xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<1x3x4xf32>) -> tensor<1x3x4xf32>
    %2 = linalg.conv_1d_ncw_fcw {dilations = dense<1> : vector<1xi64>, strides = dense<2> : vector<1xi64>} ins(%arg0, %arg1 : tensor<1x2x9xf32>, tensor<3x2x3xf32>) outs(%1 : tensor<1x3x4xf32>) -> tensor<1x3x4xf32>
    %3 = tensor.empty() : tensor<1x2x3x3x3xf32>
    %4 = linalg.fill ins(%cst : f32) outs(%3 : tensor<1x2x3x3x3xf32>) -> tensor<1x2x3x3x3xf32>
    %5 = linalg.conv_3d_ncdhw_fcdhw {dilations = dense<1> : vector<3xi64>, strides = dense<1> : vector<3xi64>} ins(%arg2, %arg3 : tensor<1x2x4x4x4xf32>, tensor<2x2x2x2x2xf32>) outs(%4 : tensor<1x2x3x3x3xf32>) -> tensor<1x2x3x3x3xf32>
    %6 = tensor.empty() : tensor<1x2x2x2x2xf32>
    %7 = linalg.fill ins(%cst_0 : f32) outs(%6 : tensor<1x2x2x2x2xf32>) -> tensor<1x2x2x2x2xf32>
    %8 = tensor.empty() : tensor<2x2x2xf32>
    %9 = linalg.generic {indexing_maps = [#map, #map1, #map2], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]} ins(%arg2, %8 : tensor<1x2x4x4x4xf32>, tensor<2x2x2xf32>) outs(%7 : tensor<1x2x2x2x2xf32>) {
    ^bb0(%in: f32, %in_1: f32, %out: f32):
      %10 = arith.maximumf %in, %out : f32
      linalg.yield %10 : f32
    } -> tensor<1x2x2x2x2xf32>
    return %2, %5, %9 : tensor<1x3x4xf32>, tensor<1x2x3x3x3xf32>, tensor<1x2x2x2x2xf32>
  }
}
