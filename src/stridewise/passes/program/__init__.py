"""Passes from a program to a program."""
