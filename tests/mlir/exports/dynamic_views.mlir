#map = affine_map<()[s0, s1] -> (s0 + s1)>
#map1 = affine_map<(d0, d1) -> (d0, d1)>
module {
  func.func @main(%arg0: tensor<?x?xf32>, %arg1: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?xf32>, tensor<?x?xf32>, tensor<?x?xf32>, tensor<?xf32>) {
    %cst = arith.constant 0.000000e+00 : f32
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c0_i64 = arith.constant 0 : i64
    %c-1_i64 = arith.constant -1 : i64
    %c1_i64 = arith.constant 1 : i64
    %concat = tensor.concat dim(1) %arg0, %arg1 : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
    %dim = tensor.dim %arg0, %c1 : tensor<?x?xf32>
    %dim_0 = tensor.dim %arg1, %c1 : tensor<?x?xf32>
    %0 = affine.apply #map()[%dim, %dim_0]
    %1 = arith.index_cast %0 : index to i64
    %2 = arith.minsi %1, %c1_i64 : i64
    %3 = arith.index_cast %2 : i64 to index
    %dim_1 = tensor.dim %arg0, %c0 : tensor<?x?xf32>
    %4 = arith.subi %0, %3 : index
    %5 = arith.maxsi %4, %c0 : index
    %extracted_slice = tensor.extract_slice %concat[0, %3] [%dim_1, %5] [1, 1] : tensor<?x?xf32> to tensor<?x?xf32>
    %dim_2 = tensor.dim %arg1, %c0 : tensor<?x?xf32>
    %6 = arith.cmpi eq, %dim_1, %dim_2 : index
    cf.assert %6, "mismatched size for broadcast"
    %7 = arith.cmpi eq, %dim, %dim_0 : index
    cf.assert %7, "mismatched size for broadcast"
    %8 = tensor.empty(%dim_1, %dim) : tensor<?x?xf32>
    %9 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%arg0, %arg1 : tensor<?x?xf32>, tensor<?x?xf32>) outs(%8 : tensor<?x?xf32>) {
    ^bb0(%in: f32, %in_5: f32, %out: f32):
      %26 = arith.addf %in, %in_5 : f32
      linalg.yield %26 : f32
    } -> tensor<?x?xf32>
    %collapsed = tensor.collapse_shape %9 [[0, 1]] : tensor<?x?xf32> into tensor<?xf32>
    %10 = linalg.fill ins(%cst : f32) outs(%8 : tensor<?x?xf32>) -> tensor<?x?xf32>
    %11 = tensor.empty(%dim_1) : tensor<?xf32>
    %12 = linalg.fill ins(%cst : f32) outs(%11 : tensor<?xf32>) -> tensor<?xf32>
    %13:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%arg0 : tensor<?x?xf32>) outs(%10, %12 : tensor<?x?xf32>, tensor<?xf32>) {
    ^bb0(%arg2: f32, %arg3: f32):
      %26 = arith.addf %arg2, %arg3 : f32
      tm_tensor.yield %26 : f32
    } -> tensor<?x?xf32>, tensor<?xf32>
    %14 = tensor.empty(%dim_0, %dim_2) : tensor<?x?xf32>
    %transposed = linalg.transpose ins(%arg1 : tensor<?x?xf32>) outs(%14 : tensor<?x?xf32>) permutation = [1, 0] 
    cf.assert %7, "mismatching contracting dimension for torch.aten.mm"
    %15 = tensor.empty(%dim_1, %dim_2) : tensor<?x?xf32>
    %16 = linalg.fill ins(%cst : f32) outs(%15 : tensor<?x?xf32>) -> tensor<?x?xf32>
    %17 = linalg.matmul ins(%arg0, %transposed : tensor<?x?xf32>, tensor<?x?xf32>) outs(%16 : tensor<?x?xf32>) -> tensor<?x?xf32>
    %18 = arith.index_cast %dim : index to i64
    %19 = arith.addi %18, %c-1_i64 : i64
    %20 = arith.addi %19, %18 : i64
    %21 = arith.cmpi sge, %19, %c0_i64 : i64
    %22 = arith.select %21, %19, %20 : i64
    %23 = arith.maxsi %22, %c0_i64 : i64
    %24 = arith.minsi %23, %18 : i64
    %25 = arith.index_cast %24 : i64 to index
    %extracted_slice_3 = tensor.extract_slice %arg0[0, %25] [%dim_1, 1] [1, 1] : tensor<?x?xf32> to tensor<?x1xf32>
    %collapsed_4 = tensor.collapse_shape %extracted_slice_3 [[0, 1]] : tensor<?x1xf32> into tensor<?xf32>
    return %extracted_slice, %collapsed, %13#0, %17, %collapsed_4 : tensor<?x?xf32>, tensor<?xf32>, tensor<?x?xf32>, tensor<?x?xf32>, tensor<?xf32>
  }
}
