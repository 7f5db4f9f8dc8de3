"""Accepting rows of probabilities, and saying what is wrong with those that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes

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


def subscript(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def explain_row(name: str, rows: np.ndarray, index: tuple[int, ...]) -> str:
    """Why `rows[index]` is not a distribution."""
    row = rows[index].astype(np.float64)
    for entry in np.flatnonzero(~np.isfinite(row) | (row < -_FLOAT32_EPS))[:1]:
        fix = (
            "If these are logits, apply a softmax first."
            if row[entry] < 0
            else "Look for a division by zero where it was computed."
        )
        where = subscript(name, (*index, int(entry)))
        return f"{where} is {row[entry]:g}, which is not a probability. {fix}"
    problem = f"{subscript(name, index)} sums to {row.sum():.7g}, not 1."
    if row.sum() == 0:
        return problem
    if abs(row.sum() - 1) < 0.05:
        return f"{problem} If the entries were rounded, divide each row by its sum."
    return f"{problem} Divide counts or weights by their sum, and apply a softmax to logits."
