"""How a kernel runs over a batch on each platform.

A kernel takes `Transitions` and arrays with a trailing lane axis (see `lanes`). `scheduled` turns
it into a function of one model. However that function is then mapped, the members are gathered
into one flat batch on each device, and handed to the kernel in groups that suit the platform.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import MAX_ELIMINATED_STATES
from jaxmdp.core.factoring.tiles import MIN_STATES_FOR_SPEED
from jaxmdp.core.scheduling import sharding
from jaxmdp.core.successors import Successors, Transition, densified
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import (
    Eliminated,
    Interleaved,
    Inverted,
    OnChip,
    Stacked,
    as_rows,
)
from jaxmdp.core.transitions.listed import MAX_FACTORED_STATES, Listed
from jaxmdp.core.transitions.split import Part, Split

# A CPU group stays in the second-level cache, and stops as soon as its own members are done.
# At 32 states, half this was a third slower and four times this no faster.
_CPU_GROUP_BYTES = 512 * 2**10
# Interleaved groups are whole vectors wide, but not 256, whose strides collide in the cache.
_VECTOR_WIDTH = 16
_MAX_VECTORS = 15
# Members that share transitions are swept by one matrix product, which needs width to pay.
_CPU_SHARED_GROUP = 64
_CPU_SHARED_GROUP_BYTES = 16 * 2**20
# A GPU takes the whole batch, unless an `[S, S]` matrix for each member would exceed this.
_ACCELERATOR_GROUP_BYTES = 2**30
# Successors for this few states are quicker as dense arrays, made for one group at a time.
_MAX_DENSIFIED_STATES = 128
# A thread's registers hold a column of this size, and what it needs to work on it.
_ON_CHIP_COLUMN_BYTES = 512


class Plan(NamedTuple):
    group: int
    layout: type[Transitions]


def cpu_plan(size: int, rows: Float[Array, "#B S*A S"]) -> Plan:
    num_matrices, num_rows, num_states = rows.shape
    in_cache = _CPU_GROUP_BYTES // (num_rows * num_states * rows.dtype.itemsize)
    if num_states <= lanes.SHORT_AXIS:
        vectors = min(max(1, in_cache // _VECTOR_WIDTH), _MAX_VECTORS)
        return Plan(min(size, vectors * _VECTOR_WIDTH), Interleaved)
    layout = Eliminated if num_states >= MIN_STATES_FOR_SPEED else Stacked
    layout = Inverted if num_states <= MAX_ELIMINATED_STATES else layout
    if num_matrices == 1:
        chains = _CPU_SHARED_GROUP_BYTES // (num_states**2 * rows.dtype.itemsize)
        return Plan(max(1, min(size, chains, _CPU_SHARED_GROUP)), layout)
    return Plan(max(1, min(size, in_cache)), layout)


def accelerator_plan(size: int, rows: Float[Array, "#B S*A S"], sweeps: bool) -> Plan:
    num_states = rows.shape[2]
    num_groups = -(-size * num_states**2 * rows.dtype.itemsize // _ACCELERATOR_GROUP_BYTES)
    group = -(-size // num_groups)
    if num_states * rows.dtype.itemsize <= _ON_CHIP_COLUMN_BYTES and _runs_on_chip():
        return Plan(group, OnChip)
    # On an H100, interleaving halves a direct solve of 8 states, but slows sweeps by a fifth.
    return Plan(group, Interleaved if num_states <= lanes.SHORT_AXIS and not sweeps else Stacked)


def _listed_plan(size: int, tables: Successors, group_bytes: int) -> Plan:
    _, num_states, num_actions, num_successors = tables.probability.shape
    entries = 2 * num_actions * num_successors
    if num_states <= MAX_FACTORED_STATES:
        entries = max(entries, num_states)
    return Plan(
        max(1, min(size, group_bytes // (num_states * entries * tables.dtype.itemsize))), Listed
    )


def _plans(size: int, rows: Transition | Part, sweeps: bool) -> tuple[Plan, Plan]:
    """The plans for a CPU and for an accelerator."""
    if isinstance(rows, Part):
        member_bytes = math.prod(rows.rows.shape[1:]) * rows.rows.dtype.itemsize
        plan = Plan(max(1, min(size, _ACCELERATOR_GROUP_BYTES // member_bytes)), Split)
        return plan, plan
    if isinstance(rows, Successors):
        if rows.probability.shape[1] > _MAX_DENSIFIED_STATES:
            room = _CPU_SHARED_GROUP_BYTES if batch_size(rows) == 1 else _CPU_GROUP_BYTES
            cpu = _listed_plan(min(size, _CPU_SHARED_GROUP), rows, room)
            return cpu, _listed_plan(size, rows, _ACCELERATOR_GROUP_BYTES)
        _, num_states, num_actions, _ = rows.probability.shape
        shape = (batch_size(rows), num_states * num_actions, num_states)
        rows = jax.ShapeDtypeStruct(shape, rows.dtype)  # type: ignore[assignment]
    assert not isinstance(rows, Successors)
    return cpu_plan(size, rows), accelerator_plan(size, rows, sweeps)


def _runs_on_chip() -> bool:
    """Whether this is the generation of card that `on_chip` has run on, with a JAX that it knows.

    The kernel is written for an experimental interface, which later versions may change.
    """
    is_hopper = getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"
    return is_hopper and jax.__version_info__ < (0, 13)


def batch_size(args: Any) -> int:
    """The length of the leading axis, which is 1 on leaves that the members share."""
    return next((len(leaf) for leaf in jax.tree.leaves(args) if len(leaf) != 1), 1)


def _run_group(kernel: Callable[..., Any], layout: type[Transitions], rows: Any, *args: Any) -> Any:
    size = batch_size((rows, args))
    if isinstance(rows, Successors) and layout is not Listed:
        rows = as_rows(densified(rows))
    args = lanes.stored(jax.tree.map(layout.into_lanes, args))
    with jax.numpy_rank_promotion("allow"):
        results = lanes.widen(kernel(layout.of(rows), *args, num_lanes=size), size)
    return jax.tree.map(layout.out_of_lanes, lanes.stored(results))


def _run_plan(run_group: Callable[..., Any], plan: Plan, *args: Any) -> Any:
    size = batch_size(args)
    if plan.group == size:
        return run_group(plan.layout, *args)

    def solve_group(start: Array | int) -> Any:
        def members(leaf: Array) -> Array:
            return leaf if len(leaf) == 1 else lax.dynamic_slice_in_dim(leaf, start, plan.group)

        return run_group(plan.layout, *jax.tree.map(members, args))

    def step(index: Array, results: Any) -> Any:
        # Slices are clamped, so a short last group overlaps the one before it.
        start = index * plan.group
        store = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(store, results, solve_group(start))

    shapes = jax.eval_shape(solve_group, 0)
    empty = jax.tree.map(lambda leaf: jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.fori_loop(0, -(-size // plan.group), step, empty)


def _run_nested(run: Callable[..., Any], args: Any) -> Any:
    """Runs arguments with two leading axes, each of full length or 1, as flat batches."""
    shape = jnp.broadcast_shapes(*(leaf.shape[:2] for leaf in jax.tree.leaves(args)))

    if all(leaf.shape[:2] in (shape, (1, 1)) for leaf in jax.tree.leaves(args[0])):

        def flatten(leaf: Array) -> Array:
            if leaf.shape[:2] == (1, 1):
                return leaf[0]
            return lax.collapse(jnp.broadcast_to(leaf, shape + leaf.shape[2:]), 0, 2)

        results = run(*jax.tree.map(flatten, args))
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)

    # The transitions vary along one axis only. Flattening would copy them along the other.
    axis = int(shape[1] < shape[0])

    def run_slice(index: Array) -> Any:
        return run(*jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, axis, False), args))

    results = lax.map(run_slice, jnp.arange(shape[axis]))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, axis), results)


def _run_all(run_flat: Callable[..., Any], rank: int, transition: Any, *args: Any) -> Any:
    """Runs arguments with `rank` leading axes, each of full length or 1."""

    def run(rank: int, *args: Any) -> Any:
        if rank == 0:
            return jax.tree.map(lambda x: x[0], run_flat(*jax.tree.map(lambda x: x[None], args)))
        return run_flat(*args) if rank == 1 else _run_nested(functools.partial(run, rank - 1), args)

    rows = transition if isinstance(transition, Successors | Part) else as_rows(transition)
    return run(rank, rows, *args)


def scheduled(
    kernel: Callable[..., Any], sweeps: bool = False, by_state: bool = False
) -> Callable[..., Any]:
    """Turns `kernel(transitions, *args, num_lanes)` into a function of one model's arrays.

    `sweeps` says that the kernel's time goes mostly on repeated passes over the transitions, and
    `by_state` that it can work on `Split` ones. Other kernels gather a model sharded by state.
    The result has no derivative of its own: call it under `stop_gradient` or a derivative rule.
    """
    run_group = jax.jit(functools.partial(_run_group, kernel), static_argnums=0, inline=True)

    def run_flat(*args: Any) -> Any:
        cpu, accelerator = _plans(batch_size(args), args[0], sweeps)
        if cpu == accelerator:
            return _run_plan(run_group, cpu, *args)
        return lax.platform_dependent(
            *args,
            cpu=functools.partial(_run_plan, run_group, cpu),
            default=functools.partial(_run_plan, run_group, accelerator),
        )

    run_one = collected(functools.partial(_run_all, run_flat), by_state)
    return functools.wraps(kernel)(run_one)


def collected(run_all: Callable[..., Any], by_state: bool = False) -> Callable[..., Any]:
    """A function of one member which, however it is mapped, runs as `run_all(rank, *args)`.

    That gets one device's members on `rank` leading axes, each of full length or 1.
    """

    @functools.cache
    def with_axes(rank: int) -> Callable[..., Any]:
        @custom_vmap
        def run(*args: Any) -> Any:
            return sharding.per_device(functools.partial(run_all, rank), args, rank, by_state)

        @run.def_vmap
        def run_mapped(size: int, mapped: Any, *args: Any) -> tuple[Any, Any]:
            args = jax.tree.map(lambda x, is_mapped: x if is_mapped else x[None], args, (*mapped,))
            if size == 0:
                one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
                shapes = jax.eval_shape(run, *one)
                results = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), shapes)
            else:
                results = with_axes(rank + 1)(*args)
            return results, jax.tree.map(lambda _: True, results)

        return run

    return lambda *args: with_axes(0)(*args)


def over_batch(function: Callable[..., Any], batch_rank: int) -> Callable[..., Any]:
    """Maps a function of one model over `batch_rank` leading axes of all its arguments."""
    for _ in range(batch_rank):
        function = jax.vmap(function)
    return functools.partial(sharding.mapped, function, batch_rank)
