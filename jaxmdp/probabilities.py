"""Accepting rows of probabilities, and saying what is wrong with those that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.inputs import Shape, first, subscript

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
    # `1 - p - q` often comes out just below zero.
    rows = rows - jax.lax.stop_gradient(jnp.where((rows < 0) & (rows >= -_FLOAT32_EPS), rows, 0))
    total = lanes.total(jnp.where(rows < 0, jnp.nan, rows), rows.ndim - 1)
    good = jnp.abs(total - 1) <= sum_tolerance(rows.shape[-1])
    rows = blank(rows, good[..., None], jnp.broadcast_to(used, good.shape)[..., None])
    return rows / jnp.where(good, total, 1)[..., None], good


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
