"""MLIR text as ops in the generic form, with their types and attributes."""
