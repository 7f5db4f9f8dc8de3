"""Adding up flows between states, with rounding that neither creates nor destroys mass."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def exact_balance(
    mass: Float[Array, "S L"],
    flows: Callable[[Float[Array, "S L"]], Array],
    balance: Callable[[Array], Float[Array, "S L"]],
) -> Float[Array, "S L"]:
    """`balance(flows(mass))`, where `balance` gives what enters each state less what leaves it.

    Each flow is split into a whole number of tiny units, which add up exactly, and a rest too
    small for its rounding to matter.
    """
    info = jnp.finfo(mass.dtype)
    _, exponent = jnp.frexp(jnp.abs(mass).max(0))
    exponent = jnp.maximum(exponent + 2 - info.nmant, info.minexp)
    unit = jnp.ldexp(jnp.ones((), mass.dtype), exponent)
    # Dropping a bit fixes each product's rounding, which a fused multiply-add would skip.
    flow = lax.reduce_precision(flows(mass / unit), info.nexp, info.nmant - 1)
    whole = jnp.round(flow)
    return (balance(whole) + balance(flow - whole)) * unit


def inexact_part(mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
    """How much of each state's flows `exact_balance` may add up with ordinary rounding."""
    size = jnp.abs(mass)
    return jnp.minimum(size, 8 * len(mass) * jnp.finfo(mass.dtype).eps * size.max(0))
