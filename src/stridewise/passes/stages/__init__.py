"""Lowering a program to stages, and the passes over those: fusion and splitting."""
