"""Targets: each is a description of a chip, and a printer of the kernel IR."""
