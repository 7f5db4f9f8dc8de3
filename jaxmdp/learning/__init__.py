"""Estimating and learning from sampled experience, to set beside the exact answers.

Whatever samples takes a key or an array of them, as `jaxmdp.simulate` does, and a batch of models.
"""

from jaxmdp.learning.models import Experience, estimate_model, sample_model, summarize
from jaxmdp.learning.monte_carlo import Estimate, monte_carlo, reinforce
from jaxmdp.learning.temporal_difference import Learned, q_learning, sarsa, td_lambda

__all__ = [
    "Estimate",
    "Experience",
    "Learned",
    "estimate_model",
    "monte_carlo",
    "q_learning",
    "reinforce",
    "sample_model",
    "sarsa",
    "summarize",
    "td_lambda",
]
