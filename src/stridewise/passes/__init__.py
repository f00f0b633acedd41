"""Rewrites of whole programs, from the tensor IR down to the loop nests of single kernels."""
