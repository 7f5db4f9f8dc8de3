"""Optimal policies, one module for each criterion."""
