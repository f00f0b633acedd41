"""What GPU kernels add: a chip's description, a builder, and rewrites."""
