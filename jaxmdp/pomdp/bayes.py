"""Bayes' rule for the beliefs of one model. After an impossible observation they are 0."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.products import row_sums
from jaxmdp.core.successors import Successors, Transition
from jaxmdp.core.transitions import prediction
from jaxmdp.core.transitions.prediction import safe_log
from jaxmdp.core.transitions.sampling import entry
from jaxmdp.pomdp.model import POMDP, moves


class Sensor(NamedTuple):
    transition: Transition
    likelihood: Float[Array, "A O S"]
    # For a small model: the chance of each next state together with each observation.
    combined: Float[Array, "S A*O S"] | None = None

    @classmethod
    def of(cls, pomdp: POMDP) -> Self:
        return cls(moves(pomdp), pomdp.observation.swapaxes(1, 2))

    def for_updates(self, count: int) -> Self:
        """Makes `count` updates quicker, if they are enough to pay for a table."""
        num_actions, num_observations, size = self.likelihood.shape
        small = (
            size <= prediction.MAX_GATHERED_STATES and num_actions * num_observations < count / 8
        )
        if isinstance(self.transition, Successors) or not small:
            return self
        combined = self.transition.swapaxes(0, 1)[:, None] * self.likelihood[:, :, None]
        return self._replace(combined=lax.collapse(combined, 0, 2).swapaxes(0, 1))

    def update(
        self, belief: Float[Array, "N S"], action: Int[Array, "N"], seen: Int[Array, "N"]
    ) -> tuple[Float[Array, "N S"], Float[Array, "N"]]:
        """The next beliefs, and the chance of what was seen."""
        if self.combined is None:
            return self.observe(prediction.after(self.transition, belief, action), action, seen)
        pair = action * self.likelihood.shape[1] + seen
        return conditioned(lanes.stored(prediction.after(self.combined, belief, pair)))

    def observe(self, expected: Array, action: Array, seen: Array) -> tuple[Array, Array]:
        """`update`, given the distribution of the next state before anything is seen."""
        return conditioned(lanes.stored(expected * entry(self.likelihood, action, seen)))

    def update_logarithms(self, belief: Array, action: Array, seen: Array) -> tuple[Array, Array]:
        joint = prediction.log_after(self.transition, belief, action)
        joint += safe_log(entry(self.likelihood, action, seen))
        peak = lax.stop_gradient(jnp.where(jnp.isneginf(joint).all(1), 0, joint.max(1)))
        total = safe_log(jnp.exp(joint - peak[:, None]).sum(1)) + peak
        return joint - jnp.where(jnp.isneginf(total), 0, total)[:, None], total

    def outcomes(self, beliefs: Float[Array, "N S"]) -> Float[Array, "N A O S"]:
        """The chance of each observation and next state, after each action."""
        return prediction.after_each(self.transition, beliefs)[:, :, None] * self.likelihood[None]


def conditioned(joint: Float[Array, "... S"]) -> tuple[Float[Array, "... S"], Float[Array, "..."]]:
    """Joint probabilities divided by their sum, or 0 if that is 0, and the sum."""
    total = row_totals(joint)
    divisor = jnp.where(total > 0, total, 1)
    # Dividing in two steps keeps a tiny total from being squared in the derivatives.
    scale = lax.stop_gradient(divisor)
    return joint / scale[..., None] * (1 / (divisor / scale))[..., None], total


def row_totals(rows: Float[Array, "... S"]) -> Float[Array, "..."]:
    if rows.shape[-1] <= lanes.SHORT_AXIS:
        return lanes.stored(lanes.total(rows, -1))
    return row_sums(rows)
