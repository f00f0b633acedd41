"""From parsed ops to a program: one module for each dialect."""
