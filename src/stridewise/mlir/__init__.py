"""MLIR text in and out.

Reading has two halves. `syntax` parses text into ops in MLIR's generic form, whatever their
spelling, and `read` builds a program from those. `write` prints a program whose ops have been
unfolded to match MLIR's one to one.
"""
