"""The forward and backward graphs that `torch.compile` hands to its backend."""
