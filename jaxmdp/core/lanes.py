"""Array helpers for kernels, which hold one batch member per *lane*.

The lane axis `L` is always last, so a member's scalar `[L]` broadcasts against its vectors
`[S, L]` and tables `[S, A, L]`. An input that all members share has a single lane.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

# XLA's CPU reductions materialise their operand. Written out term by term, a sweep of 8-state
# models takes 15 ns a model instead of 250. Longer axes would cost too much compile time.
SHORT_AXIS = 16


def stored[T](tree: T) -> T:
    """Has XLA compute each array once. It would otherwise redo cheap steps for every reader."""
    return jax.tree.map(lax.optimization_barrier, tree)


def row_major(array: Array) -> Array:
    """Fixes the order in memory, which XLA would otherwise change to save itself a transpose."""
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def _transposed(matrix: Array) -> Array:
    if 1 not in matrix.shape:
        matrix = with_layout_constraint(row_major(matrix), Layout((1, 0)))
    return matrix.T


def from_batch(array: Array) -> Array:
    """Moves the first axis last, in memory too."""
    size, *shape = array.shape
    return row_major(_transposed(array.reshape(size, math.prod(shape))).reshape(*shape, size))


def to_batch(array: Array) -> Array:
    """Moves the last axis first, in memory too."""
    *shape, size = array.shape
    return _transposed(row_major(array).reshape(math.prod(shape), size)).reshape(size, *shape)


def _terms(array: Array, axis: int) -> tuple[Array, ...]:
    axis %= array.ndim
    return tuple(lax.index_in_dim(array, i, axis, False) for i in range(array.shape[axis]))


def _reduction(combine: Callable[..., Array], reduce: Callable[..., Array]) -> Callable[..., Array]:
    @functools.partial(jax.jit, static_argnums=1)
    def along(array: Array, axis: int) -> Array:
        if array.shape[axis] > SHORT_AXIS:
            return reduce(array, axis)
        return functools.reduce(combine, _terms(array, axis))

    return along


total = _reduction(lax.add, jnp.sum)
largest = _reduction(jnp.maximum, jnp.max)


@functools.partial(jax.jit, static_argnums=2)
def weighted_total(array: Array, weights: Array, axis: int) -> Array:
    """`total(array * weights, axis)`, without storing the products."""
    if array.shape[axis] > SHORT_AXIS:
        return (array * weights).sum(axis)
    products = map(jnp.multiply, _terms(array, axis), _terms(weights, axis), strict=True)
    return functools.reduce(lax.add, products)


@functools.partial(jax.jit, static_argnums=1)
def pairwise_total(array: Array, axis: int) -> Array:
    """`total`, in which a large term is rounded a few times and not once for every small one."""
    if array.shape[axis] <= SHORT_AXIS:
        return total(array, axis)
    array = stored(array)
    while (size := array.shape[axis]) > 1:
        array = jnp.pad(array, [(0, size % 2 * (x == axis)) for x in range(array.ndim)])
        array = lax.add(*jnp.split(array, 2, axis))
    return array.squeeze(axis)


def fused_totals(pair: tuple[Array, Array], axis: int) -> tuple[Array, Array]:
    """Two sums that a CPU takes as it computes their terms.

    A plain sum goes to a library, for which XLA stores every term first. A pair of sums does not.
    """

    def together(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        zero, add = jnp.zeros((), pair[0].dtype), functools.partial(jax.tree.map, lax.add)
        return lax.reduce(pair, (zero, zero), add, (axis,))

    apart = functools.partial(jax.tree.map, lambda array: array.sum(axis))
    return lax.platform_dependent(pair, cpu=together, default=apart)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def fused_total(array: Array, axis: int) -> Array:
    return lax.add(*fused_totals((array, jnp.zeros_like(array)), axis))


fused_total.defjvp(lambda axis, x, change: (fused_total(x[0], axis), change[0].sum(axis)))


def best(table: Float[Array, "S A L"]) -> Float[Array, "S L"]:
    return largest(table, 1)


@functools.partial(jax.jit, static_argnums=1)
def best_actions(table: Array, axis: int = 1) -> Array:
    """The first action with the largest entry."""
    if table.shape[axis] > SHORT_AXIS:
        return lax.argmax(table, axis % table.ndim, jnp.int32)
    highest, *others = _terms(table, axis)
    actions = jnp.zeros(highest.shape, jnp.int32)
    for action, entry in enumerate(others, 1):
        actions = jnp.where(entry > highest, action, actions)
        highest = lax.max(highest, entry)
    return actions


def choices(actions: Int[Array, "S L"], num_actions: int) -> Bool[Array, "S A L"]:
    return actions[:, None] == lax.broadcasted_iota(actions.dtype, (1, num_actions, 1), 1)


@jax.jit
def under(policy: Array, table: Float[Array, "S A L"]) -> Float[Array, "S L"]:
    """The mean entry in each state, under actions `[S, L]` or probabilities `[S, A, L]`."""
    if policy.ndim == 3:
        return weighted_total(jnp.where(policy > 0, table, 0), policy, 1)
    if table.shape[1] > SHORT_AXIS:
        return jnp.where(choices(policy, table.shape[1]), table, 0).sum(1)
    chosen, *others = _terms(table, 1)
    for action, entry in enumerate(others, 1):
        chosen = jnp.where(policy == action, entry, chosen)
    return chosen


def extremes(vector: Float[Array, "S L"]) -> tuple[Float[Array, "L"], Float[Array, "L"]]:
    vector = stored(vector)
    return stored((vector.min(0), vector.max(0)))


def peak(vector: Float[Array, "S L"]) -> Float[Array, "L"]:
    return largest(jnp.abs(vector), 0)


def nearest_zero(low: Array, high: Array) -> Array:
    """The point of `[low, high]` nearest 0: subtracting it makes no entry in range larger."""
    return jnp.minimum(jnp.maximum(low, 0), high)


def centre(vector: Float[Array, "S L"]) -> tuple[Float[Array, "S L"], Float[Array, "L"]]:
    """The vector less the level that all its entries share, and its span."""
    low, high = extremes(vector)
    return vector - nearest_zero(low, high), high - low


def scrambled(size: int, dtype: DTypeLike) -> Float[Array, "S 1"]:
    """Fixed numbers in `[-1, 1]` with no pattern, from a hash of each position."""
    bits = lax.broadcasted_iota(jnp.uint32, (size, 1), 0) + jnp.uint32(1)
    for _ in range(3):
        bits *= jnp.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.astype(dtype) / 2.0**31 - 1


def when[T](needed: Array, update: Callable[[T], T], state: T) -> T:
    """Applies `update` if any lane needs it, and otherwise skips its cost."""
    return lax.cond(needed.any(), update, lambda state: state, state)


def select[T](condition: Bool[Array, "L"], new: T, old: T) -> T:
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), new, old)


def replace[T](needed: Bool[Array, "L"], compute: Callable[[], T], old: T) -> T:
    """`compute()` in the lanes that need it, at no cost if none does."""
    return when(needed, lambda old: select(needed, compute(), old), old)


def take(array: Array, chosen: Int[Array, "K"]) -> Array:
    return array if array.shape[-1] == 1 else jnp.take(array, chosen, -1, mode="clip")


def widen[T](tree: T, num_lanes: int) -> T:
    """Gives every leaf all the lanes, as a loop's carry needs."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*leaf.shape[:-1], num_lanes)), tree)


def each(function: Callable[..., Any], tables: Any, *args: Any, out_axes: int = -1) -> Any:
    """Maps a function of one model over the lanes, which are the first axis of `tables`."""
    leaves, structure = jax.tree.flatten((tables, *args))
    axes = [0] * len(jax.tree.leaves(tables)) + [-1] * len(jax.tree.leaves(args))
    in_axes = [None if x.shape[axis] == 1 else axis for x, axis in zip(leaves, axes, strict=True)]
    leaves = [
        leaf.squeeze(axis) if mapped is None else leaf
        for leaf, axis, mapped in zip(leaves, axes, in_axes, strict=True)
    ]
    shared = all(axis is None for axis in in_axes)
    return jax.vmap(
        lambda *leaves: function(*jax.tree.unflatten(structure, leaves)),
        in_axes,
        out_axes,
        axis_size=1 if shared else None,
    )(*leaves)


def count(*trees: object) -> int:
    """The number of lanes that the leaves broadcast to."""
    return max(leaf.shape[-1] for leaf in jax.tree.leaves(trees))
