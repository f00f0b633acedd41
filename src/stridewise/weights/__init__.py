"""A model's constant tensors: their formats, and their layouts in memory."""
