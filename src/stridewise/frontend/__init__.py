"""Captures PyTorch models as programs."""
