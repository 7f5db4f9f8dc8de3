"""A dense chain up to its first visit to some states, with no discount, over lanes."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear import mixing
from jaxmdp.core.process import Discounting
from jaxmdp.core.transitions import Transitions, as_dense


def safety_leak(dtype: jnp.dtype) -> float:
    """A leak that keeps visits from overflowing, and shows only after 1e21 steps in float32."""
    return float(jnp.finfo(dtype).tiny) ** 0.75


def at(stops: Bool[Array, "S L"], dtype: jnp.dtype) -> Discounting:
    one = jnp.ones(1, dtype)
    return Discounting(one, one * safety_leak(dtype), stops)


def too_long(steps: Float[Array, "S L"]) -> Bool[Array, "S L"]:
    """Where there are more steps than the float type can count."""
    return ~(steps * safety_leak(steps.dtype) < jnp.finfo(steps.dtype).eps)


def total(
    chain: Transitions, stops: Bool[Array, "S L"], vector: Float[Array, "S L"], transpose: bool
) -> Float[Array, "S L"]:
    """The expected sum of `vector` up to a stop, or NaN if some state takes too long to stop."""
    factors = as_dense(chain).eliminate(at(stops, vector.dtype))
    lost = too_long(factors.solve(jnp.ones_like(vector))).any(0)
    return jnp.where(lost, jnp.nan, factors.solve(vector, transpose))


def stationary(
    chain: Transitions, like: Float[Array, "S L"]
) -> tuple[Float[Array, "S L"], Bool[Array, "L"]]:
    """The share of visits between returns to a busy state, and whether every state leads there."""
    anchor = mixing.busy_state(chain, like)
    visits = total(chain, anchor, chain.push(anchor.astype(like.dtype)), transpose=True)
    cycle = lanes.total(visits, 0)
    return visits / cycle, jnp.isfinite(cycle)
