"""Accepting rows of probabilities, and saying what is wrong with those that are refused."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.rules import from_reverse_rule, keeping_rule
from jaxmdp.inputs import Shape, first, is_traced, on_host, subscript

_FLOAT32_EPS = float(np.finfo(np.float32).eps)


def sum_tolerance(length: int) -> float:
    """How far from 1 a row may sum: 1e-5, or what float32 rounding of a long row explains."""
    return max(1e-5, length * _FLOAT32_EPS / 4) + _FLOAT32_EPS


@jax.custom_jvp
def blank(array: Array, keep: Bool[Array, "..."], used: Bool[Array, "..."]) -> Array:
    """Zeroes the entries outside `keep`.

    Those that are `used` keep their derivative, so a bad input's gradient is NaN and not 0.
    """
    return jnp.where(keep, array, 0)


@blank.defjvp
def _blank_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    _, keep, used = primals
    return blank(*primals), jnp.where(keep | used, tangents[0], 0)


@jax.jit
def normalize(rows: Float[Array, "*rows N"], used: Array | bool = True) -> tuple[Array, Array]:
    """Divides each row by its sum, and says which rows were distributions. Others become 0."""
    weights, total = _weights_and_total(lax.stop_gradient(rows))
    good = jnp.abs(total - 1) <= sum_tolerance(rows.shape[-1])
    rows = blank(rows, good[..., None], jnp.broadcast_to(used, good.shape)[..., None])
    total = jnp.where(good, total, 1)
    shares = jnp.where(good[..., None], weights, 0) / total[..., None]
    return keeping_rule(_shares)(rows, shares, total)[0], good


def _weights_and_total(rows: Float[Array, "*rows N"]) -> tuple[Array, Float[Array, "*rows"]]:
    """The entries, and their sum, which is NaN if any is negative."""

    def checked(entries: Array) -> Array:
        # `1 - p - q` often comes out just below zero.
        return jnp.where(entries < -_FLOAT32_EPS, jnp.nan, jnp.maximum(entries, 0))

    if rows.shape[-1] > lanes.SHORT_AXIS:
        # A CPU's sum needs them stored, and the result can then take their place.
        weights = lax.platform_dependent(checked(rows), cpu=lanes.stored, default=lambda x: x)
        return weights, lanes.stored(weights.sum(-1))
    # Checked before they are sliced, the rows would be stored a second time.
    total = functools.reduce(lax.add, map(checked, jnp.unstack(rows, axis=-1)))
    return jnp.maximum(rows, 0), lanes.stored(total)


@jax.custom_jvp
def _shares(rows: Float[Array, "*rows N"], shares: Array, total: Array) -> tuple[Array, Array]:
    """Gives derivatives to the rows' `shares`, and to their `total`, which higher ones need."""
    return shares, total


@_shares.defjvp
def _shares_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    shares, total = keeping_rule(_shares)(*primals)
    change = from_reverse_rule(lambda x: _centred(x, shares) / total[..., None], tangents[0])
    return (shares, total), (change, tangents[0].sum(-1))


@jax.custom_jvp
def softmax(logits: Float[Array, "*rows N"]) -> Float[Array, "*rows N"]:
    gaps = logits - lanes.largest(logits, -1)[..., None]
    # A CPU takes exponentials many at a time only in a long loop of their own.
    weights = lanes.stored(jnp.exp(lanes.stored(gaps.ravel()))).reshape(logits.shape)
    return weights / lanes.total(weights, -1)[..., None]


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    shares = softmax(*primals)
    return shares, from_reverse_rule(lambda x: shares * _centred(x, shares), *tangents)


def _centred(rows: Array, weights: Array) -> Array:
    return rows - lanes.weighted_total(rows, weights, -1)[..., None]


def first_bad_row(rows: Array, used: Any = True) -> Shape | None:
    """The index of the first `used` row that is not a distribution, if the rows are concrete."""
    if is_traced(rows):
        return None
    with jax.ensure_compile_time_eval():
        return first(~on_host(normalize(rows)[1]) & np.asarray(used))


def explain_row(name: str, rows: np.ndarray, index: Shape, sum_hint: str | None = None) -> str:
    """Why `rows[index]` is not a distribution."""
    row = rows[index].astype(np.float64)
    if (entry := first(~np.isfinite(row) | (row < -_FLOAT32_EPS))) is not None:
        fix = (
            "If these are logits, apply a softmax first."
            if row[entry] < 0
            else "Look for a division by zero where it was computed."
        )
        return f"{subscript(name, index + entry)} is {row[entry]:g}, not a probability. {fix}"
    fix = (
        "If the entries were rounded, divide each row by its sum."
        if abs(row.sum() - 1) < 0.05
        else "Divide counts or weights by their sum, and apply a softmax to logits."
    )
    return f"{subscript(name, index)} sums to {row.sum():.7g}, not 1. {sum_hint or fix}"
