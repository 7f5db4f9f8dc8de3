"""The distribution within an L1 ball that gives the least mean, for each row of a table.

Half the radius is taken from the best outcomes in turn, and given to the worst (Strehl and
Littman, 2008). That depends on the order of the outcomes alone.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.products import dot

# Up to here, comparing all pairs is quicker than sorting.
_MAX_COMPARED = 64


def ranks(key: Float[Array, "*rows N"], tie_break: Array | None = None) -> Int[Array, "*rows N"]:
    """The place of each entry, largest first. Of equal entries, the earlier comes first."""
    keys = [key] if tie_break is None else [key, tie_break]
    axis = key.ndim - 1
    if key.shape[-1] > _MAX_COMPARED:
        index = lax.broadcasted_iota(jnp.int32, key.shape, axis)
        order = lax.sort([*(-key for key in keys), index], num_keys=len(keys))[-1]
        return jnp.put_along_axis(index, order, index, axis, inplace=False)
    pairs = (*key.shape, key.shape[-1])
    ahead = lax.broadcasted_iota(jnp.int32, pairs, axis) < lax.broadcasted_iota(
        jnp.int32, pairs, axis + 1
    )
    for key in reversed(lanes.stored(keys)):
        other, own = key[..., None], key[..., None, :]
        ahead = (other > own) | ((other == own) & ahead)
    return lanes.stored(lanes.total(ahead.astype(jnp.int32), axis))


class Shift(NamedTuple):
    """Which outcomes lose their probability: all ranked before `cut`, and part of that one."""

    rank: Int[Array, "#S #A N"]
    cut: Int[Array, "S A"]

    @classmethod
    def of(cls, rows: Float[Array, "S A N"], budget: Float[Array, "S A"], rank: Array) -> Self:
        """Finds each cut by bisection, which needs no sorted copy of the rows."""
        size = rows.shape[-1]
        if size > _MAX_COMPARED and rank.size == size:
            return cls(rank, _shared_cut(rows, budget, rank.ravel()))
        cut = jnp.zeros(budget.shape, jnp.int32)
        for bit in reversed(range((size - 1).bit_length())):
            further = cut + 2**bit
            fits = (further < size) & (cls(rank, further)._emptied(rows) <= budget)
            cut = lanes.stored(jnp.where(fits, further, cut))
        return cls(rank, cut)

    def _before(self) -> Bool[Array, "S A N"]:
        return self.rank < self.cut[..., None]

    def _emptied(self, rows: Array) -> Float[Array, "S A"]:
        return lanes.total(jnp.where(self._before(), rows, 0), -1)

    def apply(self, rows: Float[Array, "S A N"], budget: Float[Array, "S A"]) -> Array:
        """The rows after `budget` has moved, which is linear in both."""
        # With no budget, an impossible outcome that gained probability would keep it.
        live = budget > 0
        rest = lanes.stored(budget - jnp.where(live, self._emptied(rows), 0))[..., None]

        def reaches(place: Array | int) -> Array:
            """1 from this rank on, and 0 before. A CPU would branch on a comparison."""
            return jnp.clip(self.rank + 1 - place, 0, 1).astype(rows.dtype)

        cut = lanes.stored(jnp.where(live, self.cut, 0))[..., None]
        at_cut = reaches(self.cut[..., None]) - reaches(self.cut[..., None] + 1)
        moved = (rows * reaches(cut) - rest * at_cut) + budget[..., None] * reaches(
            rows.shape[-1] - 1
        )
        return moved - lax.stop_gradient(jnp.minimum(moved, 0))


def _shared_cut(rows: Array, budget: Float[Array, "S A"], rank: Int[Array, "N"]) -> Array:
    """When all rows have one order, a product finds the block that holds each cut, in one pass."""
    size = len(rank)
    width = math.isqrt(size)
    starts = jnp.arange(0, size, width, dtype=jnp.int32)
    before = dot(rows, (rank[:, None] < starts[None]).astype(rows.dtype), (2, 0))
    fits = before <= budget[..., None]
    start = jnp.where(fits, starts[None, None], 0).max(2)
    places = start[..., None] + jnp.arange(width, dtype=jnp.int32)[None, None]
    block = jnp.take_along_axis(rows, jnp.argsort(rank).take(places, mode="clip"), 2, mode="clip")
    running = dot(block, jnp.tri(width, dtype=rows.dtype), (2, 1))
    left = budget - jnp.where(fits, before, 0).max(2)
    return jnp.minimum(start + (running <= left[..., None]).sum(2, dtype=jnp.int32), size - 1)
