"""Solving one chain's `(I - discount * P) x = b`, by factors or without a matrix."""
