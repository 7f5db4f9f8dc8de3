"""Optimising and evaluating at discount 1, and for average reward."""
