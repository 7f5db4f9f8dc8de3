"""Reading only some rows of one large model, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import block_size
from jaxmdp.core.products import row_sums
from jaxmdp.core.transitions.dense import Stacked

# Enough rows for two cores to share, and few enough to stay in their cache.
_CHUNK = 256
# Each row is read in this many pieces. Eight are about as quick, and sixteen a fifth slower.
_PIECES = 10
# A picked row costs as much as this many in a pass over them all.
_PICKED_ROW_COST = 2.5


def over_chunks[T](
    wanted: Bool[Array, "N"], chunk: int, update: Callable[[Int[Array, "K"], T], T], state: T
) -> T:
    """Gives `update` the `wanted` indices, `chunk` at a time. The last are padded with `N`."""
    size = len(wanted)
    places = jnp.where(wanted, jnp.cumsum(wanted, dtype=jnp.int32) - 1, size + chunk)
    # `jnp.nonzero` would take a second running sum.
    listed = jnp.full(size + chunk, size, jnp.int32)
    listed = listed.at[places].set(jnp.arange(size, dtype=jnp.int32), mode="drop")

    def step(index: Array, state: T) -> T:
        return update(lax.dynamic_slice_in_dim(listed, index * chunk, chunk), state)

    return lax.fori_loop(jnp.int32(0), -(-wanted.sum(dtype=jnp.int32) // chunk), step, state)


def _means(transitions: Stacked, rows: Int[Array, "K"], values: Float[Array, "S N"]) -> Array:
    """Adds up the pieces of each row as it reads them. A product would copy the rows first."""
    matrix, (size, num_vectors) = transitions.rows[0], values.shape
    width = min(block_size(size, -(-size // _PIECES)), size)
    # A row is picked once for each vector, or XLA would store it to share it.
    rows = jnp.repeat(rows, num_vectors)

    def piece(first: int) -> Float[Array, "K N W"]:
        start = min(first, size - width)  # the last overlaps the one before it

        def of_row(row: Array) -> Array:
            corner = row, jnp.int32(start)
            return lax.dynamic_slice(matrix, corner, (1, width), allow_negative_indices=False)

        weights = jnp.pad(values[first : start + width].T, ((0, 0), (first - start, 0)))
        return jax.vmap(of_row)(rows).reshape(-1, num_vectors, width) * lanes.stored(weights)

    folded = functools.reduce(lax.add, map(piece, range(0, size, width)))
    return row_sums(lanes.stored(folded).reshape(-1, width)).reshape(-1, num_vectors)


def expect_where(
    transitions: Stacked,
    values: Float[Array, "S 1"],
    wanted: Bool[Array, "S A 1"],
    otherwise: Float[Array, "S A 1"],
) -> Float[Array, "S A 1"]:
    """`transitions.expect(values)`, at least where it is `wanted`."""

    def read(rows: Array, table: Array) -> Array:
        return table.at[rows].set(_means(transitions, rows, values), mode="drop")

    def picked() -> Array:
        table = over_chunks(wanted.ravel(), _CHUNK, read, otherwise.reshape(-1, 1))
        return table.reshape(wanted.shape)

    few = wanted.sum() < int(wanted.size / _PICKED_ROW_COST)
    return lax.cond(few, picked, lambda: transitions.expect(values))


class PickedChain(NamedTuple):
    """One policy's chain, read where it lies. A copy costs a CPU as much as eight such reads."""

    transitions: Stacked
    actions: Int[Array, "S 1"]

    def expect(self, values: Float[Array, "S N"]) -> Float[Array, "S 1 N"]:
        size, actions = len(values), self.actions[:, 0]
        rows = self.transitions.rows.shape[1] // size * jnp.arange(size, dtype=jnp.int32) + actions
        chunks = jnp.pad(rows, (0, -size % _CHUNK)).reshape(-1, _CHUNK)
        means = lax.map(lambda rows: _means(self.transitions, rows, values), chunks)
        return lax.collapse(means, 0, 2)[:size, None]
