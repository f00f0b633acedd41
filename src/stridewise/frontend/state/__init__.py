"""What a model keeps between calls, and what it does to its arguments."""
