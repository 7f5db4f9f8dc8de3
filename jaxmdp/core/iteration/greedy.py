"""Greedy steps: how the Q-values of a state become its value and its policy.

They take tables `[S, A]` of one model, or `[S, A, L]` over lanes.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmdp.core import lanes

# Log probabilities are advantages over the temperature, so a low one calls for finer advantages,
# down to the fraction of the rewards that their own rounding spoils.
_TEMPERATURES_RESOLVED = 4
_FINEST_FRACTION = 1 / 100


class Choice(NamedTuple):
    """The outcome of a soft greedy step."""

    values: Float[Array, "S ..."]
    policy: Float[Array, "S A ..."]
    rounding: Float[Array, "S ..."]  # bounds the error that the step itself adds to `values`


class Maximum(NamedTuple):
    """The best action. Its value and index are cheap to find again, so it keeps no `Choice`."""

    def values(self, q_values: Array) -> Array:
        return lanes.best(q_values)

    def choose(self, q_values: Array) -> None:
        return None

    def advantages(self, q_values: Array) -> Array:
        return q_values - lanes.best(q_values)[:, None]

    def scores(self, q_values: Array) -> Array:
        """A table that ranks the actions by how likely they are."""
        return q_values

    def resolution(self, reward_scale: Array) -> Array:
        """The size of the differences between actions that matter."""
        return reward_scale


class _Terms(NamedTuple):
    best: Float[Array, "S ..."]
    exponents: Float[Array, "S A ..."]  # the gap to `best`, in temperatures
    weights: Float[Array, "S A ..."]
    total: Float[Array, "S ..."]
    log_total: Float[Array, "S ..."]


class Softmax(NamedTuple):
    """`temperature * log(sum(prior * exp(q_values / temperature)))`.

    Each state has its own temperature, which is 0 if it is terminal. Rows of `prior` sum to 1, and
    without one every weight is 1. At temperature 0, the prior shares out exact ties.
    """

    temperature: Float[Array, "S ..."]
    prior: Float[Array, "S A ..."] | None

    def values(self, q_values: Array) -> Array:
        terms = self._terms(q_values)
        return terms.best + self.temperature * terms.log_total

    def choose(self, q_values: Array) -> Choice:
        best, exponents, weights, total, log_total = self._terms(q_values)
        policy = weights * lanes.stored(1 / total)[:, None]
        size = self.temperature * (jnp.abs(log_total) - lanes.under(policy, exponents))
        return Choice(best + self.temperature * log_total, policy, self.rounding(q_values) * size)

    def advantages(self, q_values: Array) -> Array:
        terms = self._terms(q_values)
        return (q_values - terms.best[:, None]) - (self.temperature * terms.log_total)[:, None]

    def values_and_log_policy(self, q_values: Array) -> tuple[Array, Array]:
        terms = self._terms(q_values)
        log_policy = (terms.exponents - terms.log_total[:, None]) + self._log_prior
        return terms.best + self.temperature * terms.log_total, log_policy

    def scores(self, q_values: Array) -> Array:
        if self.prior is None:
            return q_values
        return q_values + self.temperature[:, None] * self._log_prior

    def resolution(self, reward_scale: Array) -> Array:
        scale = _TEMPERATURES_RESOLVED * lanes.largest(self.temperature, 0)
        finest = jnp.where(jnp.isfinite(reward_scale), _FINEST_FRACTION * reward_scale, 0)
        return jnp.where(scale > 0, jnp.clip(scale, finest, reward_scale), reward_scale)

    @staticmethod
    def rounding(table: Array) -> float:
        """The rounding of a step, relative to the entropy that it pays for."""
        return (4 + math.sqrt(table.shape[1])) * float(jnp.finfo(table.dtype).eps)

    def worst_rounding(self, table: Array) -> Array:
        """The most that `Choice.rounding` can be in any state, whatever the Q-values."""
        surprise = math.log(table.shape[1]) + lanes.best(jnp.zeros_like(table) - self._log_prior)
        return 2 * self.rounding(table) * lanes.largest(self.temperature * surprise, 0)

    def bonus(self, log_policy: Array) -> Array:
        """What each action earns on top of its reward for being unlikely."""
        possible = ~jnp.isneginf(log_policy)
        return self.temperature[:, None] * jnp.where(possible, self._log_prior - log_policy, 0)

    def log_policy_change(self, log_policy: Array, advantage_change: Array) -> Array:
        """The tangent of `log_policy`, given that of the advantages with their `bonus`."""
        inverse = 1 / jnp.where(self.temperature == 0, jnp.inf, self.temperature)
        return jnp.where(jnp.isneginf(log_policy), 0, advantage_change) * inverse[:, None]

    @property
    def _log_prior(self) -> Array | float:
        # Actions that the prior rules out have a Q-value of `-inf` already.
        return 0.0 if self.prior is None else jnp.log(jnp.where(self.prior > 0, self.prior, 1))

    def _terms(self, q_values: Array) -> _Terms:
        """The sum and its logarithm, which keeps its digits when the sum is close to 1."""
        q_values = lanes.stored(q_values)
        best = lanes.stored(lanes.best(q_values))
        gaps = q_values - best[:, None]
        exponents = jnp.where(gaps == 0, 0, gaps * (1 / jnp.abs(self.temperature))[:, None])
        if self.prior is None:
            weights = lanes.stored(jnp.exp(exponents))
            is_best = gaps == 0
            others = lanes.total(jnp.where(is_best, 0, weights), 1)
            excess = lanes.stored(others + (lanes.total(is_best.astype(best.dtype), 1) - 1))
            return _Terms(best, exponents, weights, 1 + excess, lanes.stored(jnp.log1p(excess)))
        weights = lanes.stored(self.prior * jnp.exp(exponents))
        total = lanes.stored(lanes.total(weights, 1))
        excess = lanes.stored(lanes.total(self.prior * jnp.expm1(exponents), 1))
        log_total = jnp.where(total > 0.5, jnp.log1p(excess), jnp.log(total))
        return _Terms(best, exponents, weights, total, lanes.stored(log_total))


Greedy = Maximum | Softmax
