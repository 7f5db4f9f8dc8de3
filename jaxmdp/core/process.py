"""A model as the core sees it: rewards to maximise, one per state and action."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.successors import Transition


class Limit(NamedTuple):
    """What `limit` adds to the discount of a model in which it may be 1."""

    applies: Bool[Array, ""]
    ended: Bool[Array, "S"]  # closed classes that derivatives treat as terminal
    bias: Float[Array, "S"] | None
    excess: Float[Array, "S A"] | None  # the finite part of the advantages


class Discounting(NamedTuple):
    """The discount, for one model or, with a trailing axis, for each lane.

    `leak` is `1 - discount`, kept apart because that subtraction would lose its digits.
    """

    discount: Float[Array, "..."]
    leak: Float[Array, "..."]
    terminal: Bool[Array, "S ..."]
    limit: Limit | None = None

    @property
    def state_discount(self) -> Float[Array, "S ..."]:
        return jnp.where(self.terminal, 0, self.discount)

    @property
    def state_leak(self) -> Float[Array, "S ..."]:
        return jnp.where(self.terminal, 1, self.leak)

    @property
    def has_large_level(self) -> Bool[Array, "..."]:
        """Whether values can share a level that would round away the differences between them."""
        noise = jnp.finfo(self.leak.dtype).eps / (2 * default_rtol(self.leak.dtype))
        return (self.leak > 0) & (self.leak < noise) & ~self.terminal.any(0)


class Rewards(NamedTuple):
    """Rewards `mean + remainder`: `-inf` for unavailable actions and 0 in terminal states.

    The remainder keeps digits that a large mean has no room for. `spread` is the size of the
    terms that were summed to find it, which bounds its rounding. Both broadcast to `mean`.
    """

    mean: Float[Array, "S A ..."]
    remainder: Float[Array, "#S #A ..."]
    spread: Float[Array, "#S #A ..."]

    @classmethod
    def exact(cls, mean: Array) -> Rewards:
        zero = jnp.zeros((1, 1, 1)[: mean.ndim], mean.dtype)
        return cls(mean, zero, zero)

    def level(self, policy: Array) -> Float[Array, "L"]:
        """What the policy earns in every state, over lanes. Taking it out saves digits."""
        return lanes.nearest_zero(*lanes.extremes(lanes.under(policy, self.mean)))

    def minus(self, offset: Array | float) -> Array:
        return (self.mean - offset) + self.remainder

    def too_faint(self, num_terms: int, others: Array | float = 0.0) -> Bool[Array, "L"]:
        """Whether underflow, which error bounds ignore, would cost more than rounding, over lanes.

        `others` is the size of whatever else makes up the values.
        """
        size, info = lanes.peak(lanes.best(self.mean)) + others, jnp.finfo(self.mean.dtype)
        return (size > 0) & (size < num_terms * float(info.tiny / info.eps))


class Process(NamedTuple):
    transition: Transition
    rewards: Rewards
    discounting: Discounting


def default_rtol(dtype: jnp.dtype) -> float:
    return 1e-10 if dtype == jnp.float64 else 1e-5


def rounding_factor(num_terms: int) -> float:
    """The rounding of a weighted mean and a few more operations, in units of `eps`.

    The square root is the probabilistic bound of Higham and Mary (2019).
    """
    return 2 + math.sqrt(num_terms) / 2
