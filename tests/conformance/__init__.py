"""PyTorch's own OpInfo samples, compiled and compared with eager."""
