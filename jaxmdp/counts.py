"""Counting observed moves, and turning counts into probabilities."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.successors import IN_RANGE
from jaxmdp.core.transitions.sampling import flattened
from jaxmdp.inputs import in_range, nan_unless


def tally(
    shape: inputs.Shape,
    index: tuple[Int[Array, "..."], ...],
    counted: Bool[Array, "..."],
    amounts: Array,
) -> Array:
    """Adds each `counted` amount to a table at its index. One out of range makes it all NaN."""
    index, known = zip(*map(in_range, index, shape, strict=True), strict=True)
    valid = (functools.reduce(jnp.logical_and, known) | ~counted).all()
    amounts, dtype = jnp.where(counted, amounts, 0), inputs.float_type(amounts)
    spoiled = nan_unless(valid)
    if amounts.dtype != dtype:
        return _added(jnp.zeros(shape, amounts.dtype), index, amounts).astype(dtype) * spoiled
    # Starting from NaN saves a pass over the table.
    return _added(jnp.full(shape, spoiled - 1, dtype), index, amounts * spoiled)


def _added(table: Array, index: tuple[Array, ...], amounts: Array) -> Array:
    flat, index = flattened(table, index)
    return flat.at[index].add(amounts, **IN_RANGE).reshape(table.shape)


def count(
    shape: inputs.Shape,
    index: tuple[Int[Array, "..."], ...],
    counted: Bool[Array, "..."],
    dtype: np.dtype,
) -> Array:
    """`tally` of ones. Many are added as integers: in float32 the sum would stall at 16,777,216."""
    one = jnp.ones((), dtype if counted.size < 2**24 else jnp.int32)
    return tally(shape, index, counted, one).astype(dtype)


def checked(counts: Any, prior: Any) -> tuple[Float[Array, "... S"], Array]:
    """Observed and imagined counts, on the device."""
    counts, prior = inputs.bounded("counts", counts, 0), inputs.bounded("prior", prior, 0)
    inputs.require_broadcasts("prior", prior, counts.shape)
    dtype = inputs.float_type(counts)
    return inputs.on_device("counts", counts, dtype), inputs.on_device("prior", prior, dtype)


def _weights(counts: Array, prior: Array) -> tuple[Float[Array, "... S"], Float[Array, "... 1"]]:
    """The parameters of each row's Dirichlet distribution, and their sum."""
    prior = jnp.broadcast_to(prior, counts.shape)
    weights = (counts + prior) * nan_unless((counts >= 0) & (prior >= 0))
    total = lanes.stored(lanes.total(weights, -1))[..., None]
    # With nothing known, every state is as likely.
    return jnp.where(total == 0, 1, weights), jnp.where(total == 0, counts.shape[-1], total)


@jax.jit
def mean_rows(counts: Float[Array, "... S"], prior: Array) -> Float[Array, "... S"]:
    """The mean of each row's Dirichlet distribution."""
    return jnp.divide(*_weights(counts, prior))


def sample_rows(key: PRNGKeyArray, counts: Array, prior: Array) -> Float[Array, "... S"]:
    """A draw from each row's Dirichlet distribution. A weight of 0 gives probability 0."""
    weights, _ = _weights(counts, prior)
    logits = jax.random.loggamma(key, jnp.where(weights > 0, weights, 1), dtype=weights.dtype)
    return jax.nn.softmax(jnp.where(weights > 0, logits, -jnp.inf)) * nan_unless(weights < jnp.inf)
