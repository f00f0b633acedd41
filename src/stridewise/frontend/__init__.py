"""From PyTorch to programs."""
