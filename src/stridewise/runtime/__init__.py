"""Runs compiled programs. Nothing here imports a stage of the compiler, or torch."""
