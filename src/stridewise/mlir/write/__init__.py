"""From a program to MLIR text."""
