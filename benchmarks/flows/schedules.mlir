// Upstream's tiled flow: one transform script for each program, and the steps they share.
// The register tiles are for AVX-512, and divide the programs' sizes, so that nothing is masked.
// Their widths are powers of two: a width of 48 ran many times slower.

!op = !transform.any_op

module attributes {transform.with_named_sequence} {
  transform.named_sequence @matmul(%root: !op {transform.readonly}) {
    %matmul = transform.structured.match ops{["linalg.matmul"]} in %root : (!op) -> !op
    %fill = transform.structured.match ops{["linalg.fill"]} in %root : (!op) -> !op
    %panel, %panels = transform.structured.tile_using_forall %matmul tile_sizes [0, 64]
        : (!op) -> (!op, !op)
    %panel_fill, %0 = transform.structured.fuse_into_containing_op %fill into %panels
        : (!op, !op) -> (!op, !op)
    // A pad of nothing that may not fold is a copy: it packs the panel of weights.
    %packed, %pad, %1 = transform.structured.pad %panel {
        padding_values = [0.0 : f32, 0.0 : f32, 0.0 : f32], padding_dimensions = [0, 1, 2],
        nofold_flags = [0, 1, 0], copy_back_op = "none"} : (!op) -> (!op, !op, !op)
    %tile, %tiles = transform.structured.tile_using_forall %packed tile_sizes [4]
        : (!op) -> (!op, !op)
    %tile_fill, %2 = transform.structured.fuse_into_containing_op %panel_fill into %tiles
        : (!op, !op) -> (!op, !op)
    %step, %steps = transform.structured.tile_using_for %tile tile_sizes [0, 0, 1]
        : (!op) -> (!op, !op)
    transform.include @tidy failures(propagate) (%root) : (!op) -> ()
    %panel_pad = transform.structured.match ops{["tensor.pad"]} in %root : (!op) -> !op
    %copy = transform.structured.rewrite_in_destination_passing_style %panel_pad : (!op) -> !op
    %row, %rows = transform.structured.tile_using_for %copy tile_sizes [1] : (!op) -> (!op, !op)
    transform.include @vectorize failures(propagate) (%root) : (!op) -> ()
    transform.yield
  }

  transform.named_sequence @convolution(%root: !op {transform.readonly}) {
    %conv = transform.structured.match ops{["linalg.conv_2d_nhwc_hwcf"]} in %root : (!op) -> !op
    %fill = transform.structured.match ops{["linalg.fill"]} in %root : (!op) -> !op
    %tile, %tiles = transform.structured.tile_using_forall %conv tile_sizes [0, 1, 4, 64]
        : (!op) -> (!op, !op)
    %tile_fill, %0 = transform.structured.fuse_into_containing_op %fill into %tiles
        : (!op, !op) -> (!op, !op)
    %step, %steps:3 = transform.structured.tile_using_for %tile tile_sizes [0, 0, 0, 0, 1, 1, 1]
        : (!op) -> (!op, !op, !op, !op)
    // The vectorizer refuses a two-dimensional convolution, so this makes it one-dimensional.
    %row = transform.structured.decompose %step : (!op) -> !op
    transform.include @vectorize failures(propagate) (%root) : (!op) -> ()
    // As loops, which LLVM vectorizes. Left alone, the pad would call a library's generic copy.
    %pad = transform.structured.match ops{["tensor.pad"]} in %root : (!op) -> !op
    %insert = transform.structured.rewrite_in_destination_passing_style %pad : (!op) -> !op
    %copy = transform.structured.insert_slice_to_copy %insert : (!op) -> !op
    transform.yield
  }

  transform.named_sequence @attention(%root: !op {transform.readonly}) {
    %matmuls = transform.structured.match ops{["linalg.batch_matmul"]} in %root : (!op) -> !op
    %scoring, %summing = transform.split_handle %matmuls : (!op) -> (!op, !op)
    %transpose = transform.structured.match ops{["linalg.transpose"]} in %root : (!op) -> !op
    %square, %squares:3 = transform.structured.tile_using_for %transpose tile_sizes [1, 16, 16]
        : (!op) -> (!op, !op, !op, !op)
    // All else runs on 32 queries at a time, so that their scores stay in cache.
    transform.include @plain failures(propagate) (%root) : (!op) -> ()
    %block, %heads, %blocks = transform.structured.fuse %summing tile_sizes [1, 32]
        : (!op) -> (!op, !op, !op)
    // Fusion copies a producer for each of its readers. This merges the copies.
    transform.include @tidy failures(propagate) (%root) : (!op) -> ()

    %products = transform.structured.match ops{["linalg.batch_matmul"]} in %root : (!op) -> !op
    %tile, %tiles:2 = transform.structured.tile_using_for %products tile_sizes [0, 8, 32]
        interchange = [0, 2, 1] : (!op) -> (!op, !op, !op)
    %step, %steps = transform.structured.tile_using_for %tile tile_sizes [0, 0, 0, 1]
        : (!op) -> (!op, !op)
    %others = transform.structured.match ops{["linalg.generic", "linalg.fill"]} in %root
        : (!op) -> !op
    %row, %rows = transform.structured.tile_using_for %others tile_sizes [0, 1]
        : (!op) -> (!op, !op)
    transform.include @vectorize failures(propagate) (%root) : (!op) -> ()
    transform.yield
  }

  transform.named_sequence @tidy(%root: !op {transform.readonly}) {
    %function = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
    transform.apply_patterns to %function {
      transform.apply_patterns.canonicalization
      transform.apply_patterns.tensor.fold_tensor_empty
    } : !op
    transform.apply_cse to %function : !op
    transform.yield
  }

  // Tiles become vectors, and sums stay in registers across their loops.
  transform.named_sequence @vectorize(%root: !op {transform.readonly}) {
    transform.include @tidy failures(propagate) (%root) : (!op) -> ()
    %scalar = transform.structured.match ops{["func.func"]} in %root : (!op) -> !op
    %function = transform.structured.vectorize_children_and_apply_patterns %scalar : (!op) -> !op
    transform.apply_patterns to %function {
      transform.apply_patterns.tensor.fold_tensor_subset_ops_into_vector_transfers
      transform.apply_patterns.canonicalization
    } : !op
    transform.apply_cse to %function : !op
    %loops = transform.structured.match ops{["scf.for"]} in %function : (!op) -> !op
    transform.foreach %loops : !op {
    ^bb0(%loop: !op):
      transform.apply_licm to %loop : !op
      transform.loop.hoist_loop_invariant_subsets %loop : !op
    }
    transform.apply_patterns to %function {
      transform.apply_patterns.vector.cast_away_vector_leading_one_dim
      transform.apply_patterns.canonicalization
    } : !op
    transform.apply_patterns to %function {
      transform.apply_patterns.vector.lower_multi_reduction lowering_strategy = innerreduction
      transform.apply_patterns.canonicalization
    } : !op
    transform.yield
  }

  // The plain flow's only step: softmax is the one op here that has no lowering to loops.
  transform.named_sequence @plain(%root: !op {transform.readonly}) {
    %softmax = transform.structured.match ops{["linalg.softmax"]} in %root : (!op) -> !op
    %0 = transform.structured.decompose_interface %softmax : (!op) -> !op
    transform.yield
  }
}
