"""Confirming cheaply that a policy has the best gain and bias, which is possible for most models.

The rest need the care of `bias_iteration`.
"""
