"""Direct solvers for `(I - discount * P) x = b` and its transpose.

The solvers take the matrix as `flow = discount * P` and `leak = 1 - discount`. Each pivot is
the leak and the off-diagonal flow, so that rounding in a row's sum never acts as a discount.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.process import Discounting
from jaxmdp.core.products import matmul, times

# Wide enough for matrix products to do most of the work.
_WIDE_BLOCK, _NARROW_BLOCK = 256, 64
# Products of 250 states take a CPU half as long again as those of 256.
_ALIGNMENT = 16
# At 32 and 64 states a CPU inverts a system 2.4 times as fast as LAPACK factors it, and as fast as
# it sweeps one that mixes well. At 128 states LAPACK is level, and sweeps are far ahead.
MAX_ELIMINATED_STATES = 80
# Fewer pivots to a pass leave loops so short that the compiler does not vectorise them.
_PIVOTS_LANE_LAST, _PIVOTS_LANE_FIRST = 2, 4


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


def flow_and_leak(chain: Float[Array, "L S S"], discounting: Discounting) -> tuple[Array, Array]:
    """Both with the lane first."""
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


def _eliminate(flow: Array, leak: Array, row_axis: int, pivots_per_pass: int) -> Array:
    """Inverts the matrices on `row_axis` and the axis after it, with no subtraction.

    Each step adds the paths through one more state (Kleene, 1956). Its pivot is the leak plus the
    flow to the states that remain (Grassmann, Taksar and Heyman, 1985), so nothing cancels.
    """
    size, column_axis = flow.shape[row_axis], row_axis + 1
    flow = jnp.broadcast_to(flow, jnp.broadcast_shapes(flow.shape, leak.shape))
    leak = jnp.broadcast_to(leak, lax.index_in_dim(flow, 0, column_axis).shape)
    rows, columns = (
        jnp.expand_dims(jnp.arange(size, dtype=jnp.int32), [x for x in range(3) if x != axis])
        for axis in (row_axis, column_axis)
    )
    at = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)

    def detours(paths: Array, leak: Array, first: Array | int) -> tuple[Array, list[Any]]:
        """The ways into and out of each of the next states, and the leak through them."""
        found: list[tuple[Array, Array]] = []
        for k in (first + offset for offset in range(pivots_per_pass)):
            into, out = at(paths, k, column_axis), at(paths, k, row_axis)
            for earlier_into, earlier_out in found:
                into += earlier_into * at(earlier_out, k, column_axis)
                out += at(earlier_into, k, row_axis) * earlier_out
            onward = lanes.pairwise_total(jnp.where(columns > k, out, 0), column_axis)
            lost = at(leak, k, row_axis)
            stays = 1 / (jnp.expand_dims(onward, column_axis) + lost)
            stays = jnp.where(k < size, stays, 0) if size % pivots_per_pass else stays
            leak += into * (lost * stays)
            found.append((into, out * stays))
        return leak, found

    # The next detours ride in the carry so that the table can be updated in place.
    def one_pass(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        paths, leak, found = carry
        for into, out in found:
            paths += into * out
        return paths, *detours(paths, leak, (index + 1) * pivots_per_pass)

    passes = jnp.int32(-(-size // pivots_per_pass))
    paths, *_ = lax.fori_loop(jnp.int32(0), passes, one_pass, (flow, *detours(flow, leak, 0)))
    return jnp.where(rows == columns, paths + 1, paths)


def eliminate(flow: Float[Array, "S S L"], leak: Float[Array, "S L"]) -> Inverse:
    """Inverts small systems side by side."""
    return Inverse(_eliminate(flow, leak[:, None], 0, _PIVOTS_LANE_LAST))


def block_size(size: int, most: int) -> int:
    """The size of equal blocks, of about `most` states or fewer, that cover `size` of them."""
    return _ALIGNMENT * -(-size // (_ALIGNMENT * -(-size // most)))


def invert(flow: Float[Array, "L S S"], leak: Float[Array, "L S"]) -> Float[Array, "L S S"]:
    """Inverts systems of any size with no subtraction, large ones a block of states at a time."""
    size = flow.shape[-1]
    if size <= MAX_ELIMINATED_STATES:
        return _eliminate(flow, leak[..., None], 1, _PIVOTS_LANE_FIRST)
    block = block_size(size, _WIDE_BLOCK if size > 2 * _WIDE_BLOCK else _NARROW_BLOCK)
    extra = (0, -size % block)
    columns = jnp.arange(size + extra[1])

    def step(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (table, leak), start = carry, k * block
        rows, lost = (lax.dynamic_slice_in_dim(x, start, block, 1) for x in carry)
        onward = times(rows, (columns >= start + block).astype(rows.dtype)[:, None]).T
        inverse = invert(lax.dynamic_slice_in_dim(rows, start, block, 2), lost + onward)
        rows = lax.dynamic_update_slice_in_dim(matmul(inverse, rows), inverse, start, 2)
        entering = lax.dynamic_slice_in_dim(table, start, block, 2)
        table = jnp.where(columns // block == k, 0, table) + matmul(entering, rows)
        leak += times(entering, times(inverse, lost.T)).T
        return lax.dynamic_update_slice_in_dim(table, rows, start, 1), leak

    flow = jnp.pad(flow, ((0, 0), extra, extra))
    leak = jnp.pad(jnp.broadcast_to(leak, (len(flow), size)), ((0, 0), extra), constant_values=1)
    return lax.fori_loop(0, len(columns) // block, step, (flow, leak))[0][:, :size, :size]
