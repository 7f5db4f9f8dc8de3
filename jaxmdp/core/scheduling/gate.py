"""Work that few batches need, skipped for the rest even under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from jaxmdp.core import lanes
from jaxmdp.core.scheduling.batching import batch_size, collected
from jaxmdp.core.scheduling.sharding import varying_like

# On a GPU, gathered members run in at most this many rounds, of at least this many members.
_ROUNDS, _MIN_WIDTH = 16, 32
# A CPU takes about one of its groups at a time, so that few members cost little.
_CPU_ROUND_BYTES = 2**20


@custom_vmap
def largest_of_members(amount: Array) -> Array:
    """The largest of a flag or a size over all mapped axes, the same for every member."""
    return amount


@largest_of_members.def_vmap
def _largest_mapped(size: int, mapped: Any, amounts: Array) -> tuple[Array, bool]:
    return largest_of_members(amounts.max(0, initial=amounts.dtype.type(0))), False


def for_any_member(flag: Array) -> Array:
    """One flag for a whole batch, on which `lax.cond` can still skip a branch."""
    return largest_of_members(flag)


def if_any_needs[T](needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` for every member of a batch, if one of them needs it.

    Never differentiate this: the branch not taken would fill a copy of the other's inputs.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:
        otherwise = varying_like(otherwise, needed, jax.eval_shape(compute))
    return lax.cond(
        for_any_member(needed), lambda: varying_like(compute(), otherwise), lambda: otherwise
    )


def if_needed[T](needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`if_any_needs`, but the members that have no need keep `otherwise`."""
    return if_any_needs(needed, lambda: lanes.select(needed, compute(), otherwise), otherwise)


def _round_width(size: int, arguments: Any, mapped: Any) -> int:
    width = max(-(-size // _ROUNDS), _MIN_WIDTH)
    if jax.default_backend() != "cpu" or size <= _MIN_WIDTH:
        return width
    sizes = jax.tree.map(lambda x, own: own * x.size * x.dtype.itemsize, arguments, mapped)
    return max(1, min(width, _CPU_ROUND_BYTES * size // (1 + sum(jax.tree.leaves(sizes)))))


def only_if_needed[T](function: Callable[..., T]) -> Callable[[Array, Any, T], T]:
    """Makes `(needed, arguments, otherwise)` into `function(*arguments)` if `needed`.

    Under `vmap`, the members that need it are gathered, so the others pay nothing.
    """

    def in_place(needed: Array, arguments: Any, otherwise: T) -> T:
        return if_needed(needed, lambda: function(*arguments), otherwise)

    run = custom_vmap(in_place)

    @run.def_vmap
    def run_mapped(size: int, mapped: Any, needed: Array, arguments: Any, otherwise: T) -> Any:
        all_mapped = jax.tree.map(lambda _: True, otherwise)
        width = _round_width(size, arguments, mapped[1])
        if size <= width:
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            return jax.vmap(in_place, axes)(needed, arguments, otherwise), all_mapped

        def spread(leaf: Array, is_mapped: bool) -> Array:
            return leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape))

        needed, results = jax.tree.map(spread, (needed, otherwise), (mapped[0], mapped[2]))
        wanted = for_any_member(needed)
        (order,) = jnp.nonzero(wanted, size=size + width, fill_value=size)

        def gathered(index: Array, results: T) -> T:
            chosen = lax.dynamic_slice_in_dim(order, index * width, width)

            def one(member: Array) -> T:
                def own(leaf: Array, is_mapped: bool = True) -> Array:
                    return lax.dynamic_index_in_dim(leaf, member, 0, False) if is_mapped else leaf

                new = function(*jax.tree.map(own, arguments, mapped[1]))
                return jax.tree.map(
                    lambda x, old: jnp.where(own(needed), x, own(old)), new, results
                )

            part = jax.vmap(one)(chosen)
            return jax.tree.map(lambda x, new: x.at[chosen].set(new, mode="drop"), results, part)

        return lax.fori_loop(0, -(-wanted.sum() // width), gathered, results), all_mapped

    def run_all(rank: int, *args: Any) -> T:
        if rank == 0:
            return run(*args)
        axes = jax.tree.map(lambda x: 0 if len(x) == batch_size(args) else None, args)
        args = jax.tree.map(lambda x: x if len(x) == batch_size(args) else x[0], args)
        return jax.vmap(functools.partial(run_all, rank - 1), axes)(*args)

    # Members are gathered within each device, and never between them.
    return collected(run_all)
