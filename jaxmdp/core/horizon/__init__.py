"""Backward induction and its derivatives."""
