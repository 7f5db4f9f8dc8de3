"""The discounted Bellman iteration, and the proof that it has finished."""
