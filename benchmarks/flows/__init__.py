"""The same MLIR text through Stridewise, through upstream's own tools, and through IREE."""
