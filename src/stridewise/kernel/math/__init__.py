"""The math library: elementary functions and casts, in arithmetic that vectorizes."""
