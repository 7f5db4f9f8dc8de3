"""Elimination without subtraction, a tile at a time, for under half the work of an inverse.

Each block of states in turn has its flow rerouted past the earlier blocks. Solutions for right
sides of one sign are accurate in every entry, even with no leak.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import block_size, invert
from jaxmdp.core.products import matmul, times

# Below the first, a whole inverse takes a CPU under a millisecond. From the second, this is twice
# as fast as LAPACK, which makes up for two more seconds of compiling.
MIN_STATES, MIN_STATES_FOR_SPEED = 256, 1500
# More blocks would need less arithmetic, but in products that are too small to run at full speed.
_NUM_BLOCKS, _MAX_TILE = 4, 512

_at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class Tiled(NamedTuple):
    """The tiles of `N` blocks of `B` states, row by row.

    Those on the diagonal hold the visits within a block, those after it where the block is left
    for, and those before it the flow into earlier blocks.
    """

    tiles: Float[Array, "N*N L B B"]

    @property
    def num_blocks(self) -> int:
        return math.isqrt(len(self.tiles))

    def tile(self, row: Array, column: Array) -> Float[Array, "L B B"]:
        return _at(self.tiles, row * self.num_blocks + column)

    def with_tile(self, row: Array, column: Array, tile: Array) -> Tiled:
        return Tiled(_put(self.tiles, tile, row * self.num_blocks + column))

    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        def product(row: Array, column: Array, part: Array) -> Array:
            tile = self.tile(column, row) if transpose else self.tile(row, column)
            return times(tile, part, transpose)

        # One loop goes forward and then back, since two would take longer to compile.
        def substitute(step: Array, parts: Array) -> Array:
            backward = step >= count
            row = jnp.where(backward, 2 * count - 1 - step, step)
            first, stop = jnp.where(backward, row + 1, 0), jnp.where(backward, count, row)
            part = _add(_at(parts, row), first, stop, lambda k: product(row, k, _at(parts, k)))
            return _put(parts, jnp.where(backward == transpose, product(row, row, part), part), row)

        count = self.num_blocks
        parts = _loop(0, 2 * count, substitute, _in_blocks(vector, self, 0))
        return lax.collapse(parts, 0, 2)[: len(vector)]


def _loop[T](first: Array | int, stop: Array | int, step: Callable[[Array, T], T], carry: T) -> T:
    return lax.fori_loop(jnp.int32(first), jnp.int32(stop), step, carry)


def _add(start: Array, first: Array | int, stop: Array | int, term: Callable[..., Array]) -> Array:
    return _loop(first, stop, lambda k, total: total + term(k), start)


def _in_blocks(vector: Float[Array, "S L"], like: Tiled, padding: int) -> Float[Array, "N B L"]:
    _, num_lanes, width, _ = like.tiles.shape
    vector = lanes.widen(vector, max(vector.shape[1], num_lanes))
    extra = (0, like.num_blocks * width - len(vector))
    padded = jnp.pad(vector, (extra, (0, 0)), constant_values=padding)
    return padded.reshape(like.num_blocks, width, -1)


def decompose(flow: Float[Array, "L S S"], leak: Float[Array, "#L S"]) -> Tiled:
    """Takes its matrix as the solvers in `factors` do."""
    num_lanes, size = max(len(flow), len(leak)), flow.shape[-1]
    width = block_size(size, min(-(-size // _NUM_BLOCKS), _MAX_TILE))
    count, extra = -(-size // width), (0, -size % width)
    flow = jnp.pad(jnp.broadcast_to(flow, (num_lanes, size, size)), ((0, 0), extra, extra))
    tiles = flow.reshape(-1, count, width, count, width).transpose(1, 3, 0, 2, 4)
    ones = jnp.ones((width, num_lanes), flow.dtype)

    def finish_row(row: Array, carry: tuple[Tiled, Array]) -> tuple[Tiled, Array]:
        def reroute(column: Array, table: Tiled) -> Tiled:
            def through(k: Array) -> Array:
                return matmul(table.tile(row, k), table.tile(k, column))

            tile = _add(table.tile(row, column), 0, jnp.minimum(row, column), through)
            return table.with_tile(row, column, tile)

        table, leaks = _loop(0, count, reroute, carry[0]), carry[1]
        lost = _add(_at(leaks, row), 0, row, lambda k: times(table.tile(row, k), _at(leaks, k)))
        leaving = _add(lost, row + 1, count, lambda k: times(table.tile(row, k), ones))
        visits = invert(table.tile(row, row), leaving.T)

        def leave(column: Array, table: Tiled) -> Tiled:
            return table.with_tile(row, column, matmul(visits, table.tile(row, column)))

        table = _loop(row + 1, count, leave, table.with_tile(row, row, visits))
        return table, _put(leaks, times(visits, lost), row)

    start = Tiled(lax.collapse(tiles, 0, 2))
    return _loop(0, count, finish_row, (start, _in_blocks(leak.T, start, 1)))[0]
