"""Direct solvers for `(I - discount * P) x = b` and its transpose.

Both take the matrix as `flow = discount * P` and `leak = 1 - discount`, and rebuild the diagonal
as the leak plus the off-diagonal flow, so that rounding in a row's sum never acts as a discount.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.process import Discounting
from jaxmdp.core.products import matmul

# Wide enough for matrix products to do most of the work: 2,048 states invert in 80 ms on a CPU.
_BLOCK_SIZES = (256, lanes.SHORT_AXIS)


class Factors(Protocol):
    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Array: ...


class Inverse(NamedTuple):
    """The explicit inverse, each entry accurate to rounding whatever the discount."""

    matrix: Float[Array, "S S L"]

    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        vector = lanes.stored(vector)
        if transpose:
            return lanes.weighted_total(self.matrix, vector[:, None], 0)
        return lanes.weighted_total(self.matrix, vector[None], 1)


class LU(NamedTuple):
    """LU factors. Solutions are off by about `eps / leak`, so callers refine them."""

    packed: Float[Array, "L S S"]

    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        shared = self.packed.shape[0] == 1
        columns = vector[None] if shared else vector.T[..., None]
        for lower in (True, False) if transpose else (False, True):
            columns = lax.linalg.triangular_solve(
                self.packed,
                columns,
                left_side=True,
                lower=lower,
                unit_diagonal=lower,
                transpose_a=not transpose,
            )
        return columns[0] if shared else columns[..., 0].T


def system(chain: Float[Array, "L S S"], discounting: Discounting) -> tuple[Array, Array]:
    """The flow and the leak, with the lane first."""
    return discounting.state_discount.T[..., None] * chain, discounting.state_leak.T


def decompose(flow: Float[Array, "L S S"], leak: Float[Array, "L S"]) -> LU:
    diagonal = jnp.eye(flow.shape[-1], dtype=bool)
    flow = jnp.where(diagonal, 0, flow)
    outflow = flow.sum(2)
    matrix = jnp.where(diagonal, (leak + outflow)[..., None], -flow)
    # The transpose is what LAPACK reads without a copy. Its diagonal dominates each column, so
    # no rows are swapped and there is no permutation to apply.
    packed, _, _ = lax.linalg.lu(matrix.mT)
    return LU(packed)


def eliminate(flow: Float[Array, "S S L"], leak: Float[Array, "S L"]) -> Inverse:
    """Inverts small systems side by side, by Gauss-Jordan elimination without subtraction.

    Each pivot is the leak plus the flow to the states that remain (Grassmann, Taksar and Heyman,
    1985), so nothing cancels and no pivoting is needed.
    """
    size = flow.shape[0]
    flow, leak = lanes.widen((flow, leak), lanes.count(flow, leak))
    rows = lax.broadcasted_iota(jnp.int32, (size, 1, 1), 0)
    columns = lax.broadcasted_iota(jnp.int32, (size + 1, 1), 0)

    def cross(table: Array, k: Array | int) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(table, k, 0, keepdims=False)
        pivot = lanes.total(jnp.where(columns > k, row, 0), 0)
        return jnp.where(columns == k, 1, row) / pivot, lax.dynamic_index_in_dim(table, k, 1)

    # The pivot's row and column ride in the carry so that the table can be updated in place.
    def step(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        table, row, column = carry
        table = jnp.where(rows == k, row, jnp.where(columns == k, 0, table) + column * row)
        return table, *cross(table, k + 1)

    table = jnp.concatenate([flow, leak[:, None]], axis=1)
    table, *_ = lax.fori_loop(0, size, step, (table, *cross(table, 0)))
    return Inverse(table[:, :size])


def invert(flow: Float[Array, "L S S"], leak: Float[Array, "L S"]) -> Float[Array, "L S S"]:
    """`eliminate` for systems of any size, a block of states at a time."""
    size = flow.shape[-1]
    if size <= _BLOCK_SIZES[-1]:
        return jnp.moveaxis(eliminate(jnp.moveaxis(flow, 0, -1), leak.T).matrix, -1, 0)
    num_blocks = -(-size // next(block for block in _BLOCK_SIZES if block < size))
    block = -(-size // num_blocks)
    padded = num_blocks * block
    columns = jnp.arange(padded + 1)

    def step(k: Array, table: Array) -> Array:
        start = k * block
        rows = lax.dynamic_slice_in_dim(table, start, block, 1)
        inverse = invert(
            lax.dynamic_slice_in_dim(rows, start, block, 2),
            jnp.where(columns >= start + block, rows, 0).sum(2),
        )
        rows = matmul(inverse, rows)
        rows = lax.dynamic_update_slice_in_dim(rows, inverse, start, 2)
        entering = lax.dynamic_slice_in_dim(table, start, block, 2)
        table = jnp.where(columns // block == k, 0, table)
        table += matmul(entering, rows)
        return lax.dynamic_update_slice_in_dim(table, rows, start, 1)

    extra = (0, padded - size)
    flow = jnp.pad(flow, ((0, 0), extra, extra))
    leak = jnp.pad(jnp.broadcast_to(leak, (len(flow), size)), ((0, 0), extra), constant_values=1)
    table = jnp.concatenate([flow, leak[..., None]], axis=2)
    return lax.fori_loop(0, num_blocks, step, table)[:, :size, :size]
