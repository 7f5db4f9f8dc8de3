"""A policy's linear system, and the derivatives that come from it."""
