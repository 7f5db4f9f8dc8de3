"""Markov chains, given as `[..., S, S]` arrays whose rows sum to 1.

Leading axes are batch axes. No result's shape depends on the values, so every function works under
`jit` and `vmap`. A traced chain that is bad gets NaN, or -1 where results are integers.
"""

from jaxmdp.chains.classes import communicating_classes, period, recurrent_classes
from jaxmdp.chains.distributions import (
    distribution_after,
    mixing_time,
    stationary_distribution,
    stationary_distributions,
)
from jaxmdp.chains.passage import (
    absorption_probabilities,
    absorption_times,
    hitting_probabilities,
    hitting_times,
)
from jaxmdp.chains.paths import estimate, sample_paths

__all__ = [
    "absorption_probabilities",
    "absorption_times",
    "communicating_classes",
    "distribution_after",
    "estimate",
    "hitting_probabilities",
    "hitting_times",
    "mixing_time",
    "period",
    "recurrent_classes",
    "sample_paths",
    "stationary_distribution",
    "stationary_distributions",
]
