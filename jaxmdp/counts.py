"""Counting observed moves, and turning counts into probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.inputs import in_range, nan_unless


def tally(
    shape: inputs.Shape,
    index: tuple[Int[Array, "..."], ...],
    counted: Bool[Array, "..."],
    amounts: Array,
) -> Array:
    """Adds each `counted` amount to a table at its index. One out of range makes it all NaN."""
    index, known = zip(*map(in_range, index, shape), strict=True)
    totals = jnp.zeros(shape, amounts.dtype).at[index].add(jnp.where(counted, amounts, 0))
    valid = (jnp.stack(known) | ~counted[None]).all()
    return totals.astype(inputs.float_type(amounts)) * nan_unless(valid)


def count(
    shape: inputs.Shape, index: tuple[Int[Array, "..."], ...], counted: Bool[Array, "..."]
) -> Array:
    """`tally` of ones, added as integers: in float32 the sum would stall at 16,777,216."""
    return tally(shape, index, counted, jnp.ones((), jnp.int32))


def with_prior(counts: Any, prior: Any) -> Float[Array, "... S"]:
    """The checked sum of observed and imagined counts."""
    counts, prior = inputs.bounded("counts", counts, 0), inputs.bounded("prior", prior, 0)
    inputs.require_broadcasts("prior", prior, counts.shape)
    dtype = inputs.float_type(counts)
    return _add(inputs.on_device("counts", counts, dtype), inputs.on_device("prior", prior, dtype))


@jax.jit
def _add(counts: Array, prior: Array) -> Array:
    prior = jnp.broadcast_to(prior, counts.shape)
    weights = (counts + prior) * nan_unless((counts >= 0) & (prior >= 0))
    return jnp.where((weights == 0).all(-1, keepdims=True), 1, weights)  # nothing known: uniform


@jax.jit
def mean_rows(weights: Float[Array, "... S"]) -> Float[Array, "... S"]:
    """The mean of each row's Dirichlet distribution."""
    return weights / weights.sum(-1, keepdims=True)


def sample_rows(key: PRNGKeyArray, weights: Float[Array, "... S"]) -> Float[Array, "... S"]:
    """A draw from each row's Dirichlet distribution. A weight of 0 gives probability 0."""
    logits = jax.random.loggamma(key, jnp.where(weights > 0, weights, 1), dtype=weights.dtype)
    return jax.nn.softmax(jnp.where(weights > 0, logits, -jnp.inf)) * nan_unless(weights < jnp.inf)
