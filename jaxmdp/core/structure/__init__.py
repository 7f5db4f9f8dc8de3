"""A chain's classes and long-run behaviour."""
