"""Running kernels on the devices that hold their data, however JAX was told about the mesh.

Left to XLA, a kernel's loop over groups would gather the batch. Instead each device runs the
kernel on its own shards, in one of three ways:

- Explicit axes show in the types, so `shard_map` does it while tracing.
- Automatic axes are only known to the compiler, so `custom_partitioning` does it while compiling.
- Inside the user's `shard_map` it is done already, and only the types need care.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxmdp.core.transitions.split import Part

Axes = tuple[str, ...]


def _axes(array: Any, sharding: Any, axis: int) -> Axes:
    """The mesh axes that divide an axis of an array into equal shards."""
    entry = (*getattr(sharding, "spec", ()), *[None] * array.ndim)[axis]
    names = (entry,) if isinstance(entry, str) else entry or ()
    names = tuple(name for name in names if sharding.mesh.shape[name] > 1)
    return () if array.shape[axis] % math.prod(sharding.mesh.shape[x] for x in names) else names


def _batch_axes(arrays: Sequence[Any], shardings: Sequence[Any], rank: int) -> tuple[Axes, ...]:
    """The mesh axes for each leading axis, from the first of the arrays that has any free."""
    chosen: list[Axes] = [()] * rank
    for (array, sharding), axis in itertools.product(
        zip(arrays, shardings, strict=True), range(rank)
    ):
        names = _axes(array, sharding, axis)
        if not chosen[axis] and set(names).isdisjoint(itertools.chain(*chosen)):
            chosen[axis] = names
    return tuple(chosen)


def _on(mesh: Any, axes: Sequence[Axes]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in axes)))


def _mesh_of(tree: Any) -> AbstractMesh:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def _in_types(leaves: Sequence[Array]) -> list[NamedSharding]:
    return [jax.typeof(leaf).sharding for leaf in leaves]


class _Division(NamedTuple):
    """How the arguments of a kernel are shared out. The first holds the transitions."""

    mesh: Any
    batch: tuple[Axes, ...]
    states: Axes

    @classmethod
    def of(cls, mesh: Any, args: Any, shardings: Any, rank: int, by_state: bool) -> _Division:
        leaves = jax.tree.leaves(args)
        tables = list(zip(jax.tree.leaves(args[0]), shardings, strict=False))
        states = max((_axes(*table, rank) for table in tables), key=len) if by_state else ()
        # An axis of the mesh that divides the states is of more use there.
        batch = _batch_axes(leaves, shardings, rank)
        return cls(mesh, tuple(x if set(x).isdisjoint(states) else () for x in batch), states)

    def inputs(self, args: Any) -> Any:
        def sharding(states: Axes, leaf: Any) -> NamedSharding:
            sizes = zip(self.batch, leaf.shape, strict=False)
            batch = [() if size == 1 else names for names, size in sizes]
            return _on(self.mesh, [*batch, states] if states else batch)

        tables = jax.tree.map(functools.partial(sharding, self.states), args[0])
        return tables, *jax.tree.map(functools.partial(sharding, ()), args[1:])

    @property
    def output(self) -> NamedSharding:
        return _on(self.mesh, self.batch)

    def run[T](self, function: Callable[..., T], transition: Any, *args: Any) -> T:
        return function(Part(transition, self.states) if self.states else transition, *args)


def per_device[T](function: Callable[..., T], args: Any, rank: int, by_state: bool) -> T:
    """`function(transition, *rest)`, run by each device on the members that it holds.

    Every array has `rank` batch axes, each of full length or 1. If the function can work
    `by_state` and the states are sharded, it gets a `Part` in place of the transitions.
    """
    mesh = _mesh_of(args)
    if mesh.manual_axes:
        return unchecked(function, *args)
    partitioned = functools.partial(_when_compiled, function, rank, by_state)
    shardings = _in_types(jax.tree.leaves(args))
    if not any(any(sharding.spec) for sharding in shardings):
        may_be_divided = jax.device_count() > 1 and (rank > 0 or by_state)
        return partitioned(*args) if may_be_divided else function(*args)

    division = _Division.of(mesh, args, shardings, rank, by_state)
    if mesh.auto_axes:
        return _automatic(partitioned, division.output)(*args)
    run = functools.partial(division.run, function)
    return _by_shards(run, args, division.inputs(args), division.output)


def _by_shards[T](function: Callable[..., T], args: Any, inputs: Any, output: NamedSharding) -> T:
    specs = jax.tree.map(lambda sharding: sharding.spec, inputs)
    return jax.shard_map(
        function, mesh=output.mesh, in_specs=specs, out_specs=output.spec, check_vma=False
    )(*jax.sharding.reshard(args, inputs))


def _when_compiled[T](function: Callable[..., T], rank: int, by_state: bool, *args: Any) -> T:
    float64 = jax.config.jax_enable_x64

    def partition(mesh: Any, shapes: Any, results: Any) -> tuple[Any, ...]:
        shardings = [leaf.sharding for leaf in jax.tree.leaves(shapes)]
        division = _Division.of(mesh, shapes, shardings, rank, by_state)

        def run(*shards: Any) -> T:
            # The compiler calls this in a context of its own, and the shards are on no mesh.
            with jax.enable_x64(float64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return division.run(function, *shards)

        return mesh, run, jax.tree.map(lambda _: division.output, results), division.inputs(shapes)

    def rule(mesh: Any, operands: Any, results: Any) -> str:
        """Says that the batch axes line up, and that no others do."""
        others = (f"other{index}" for index in itertools.count())

        def names(shape: Sequence[int]) -> str:
            return " ".join(
                f"batch{axis}" if axis < rank and size > 1 else next(others)
                for axis, size in enumerate(shape)
            )

        sides = (", ".join(names(array.shape) for array in side) for side in (operands, results))
        return " -> ".join(sides)

    # The `jit` keeps the function's constants inside it, as `custom_partitioning` requires.
    partitioned = custom_partitioning(lambda *args: jax.jit(function)(*args))
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned(*args)


def _automatic[T](function: Callable[..., T], output: NamedSharding) -> Callable[..., T]:
    return jax.sharding.auto_axes(function, axes=output.mesh.explicit_axes, out_sharding=output)


def mapped[T](function: Callable[..., T], rank: int, *args: Any) -> T:
    """Calls a function that is mapped over `rank` leading axes, and hides explicit axes from it.

    Code for one model would have to name the sharding of every gather and product, and `vmap`
    loses explicit axes in loops and branches.
    """
    leaves, mesh = jax.tree.leaves(args), _mesh_of(args)
    if not mesh.explicit_axes:
        return function(*args)
    shardings = _in_types(leaves)
    axes = _batch_axes(leaves, shardings, rank)
    batch = _on(mesh, axes)
    within_members = any(any(tuple(sharding.spec)[rank:]) for sharding in shardings)
    if within_members or mesh.auto_axes or not any(axes):
        automatic = _automatic(function, batch)
        if jax.device_count() == 1:
            return automatic(*args)
        # Values saved for a backward pass would be on a second mesh, which one program cannot mix
        # with the first if it is partitioned while compiling. So they are computed again.
        return jax.checkpoint(automatic, prevent_cse=False)(*args)
    return _by_shards(function, args, jax.tree.map(lambda _: batch, args), batch)


def alike[T](tree: T, rank: int) -> T:
    """Shards the `rank` batch axes of every leaf as those of the first that has them sharded."""
    leaves, structure = jax.tree.flatten(tree)
    shardings = [
        jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding
        for leaf in leaves
    ]
    batch = _batch_axes(leaves, shardings, rank)
    if not any(batch):
        return tree
    meshes = [x.mesh for x in shardings if any(getattr(x, "spec", ()))]
    mesh = max(meshes, key=lambda mesh: isinstance(mesh, Mesh))

    def move(leaf: Array, sharding: Any) -> Array:
        now = tuple(_axes(leaf, sharding, axis) for axis in range(leaf.ndim))
        if now[:rank] == batch:
            return leaf
        rest = (x if set(x).isdisjoint(itertools.chain(*batch)) else () for x in now[rank:])
        wanted = _on(mesh, [*batch, *rest])
        if isinstance(mesh, Mesh) and not isinstance(leaf, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                return jax.device_put(leaf, wanted)
        return jax.sharding.reshard(leaf, wanted) if mesh.are_all_axes_explicit else leaf

    return jax.tree.unflatten(structure, map(move, leaves, shardings, strict=True))


# The identity, whose result is typed as the same on every device of a `shard_map`.
_as_uniform = Primitive("as_uniform")
_as_uniform.def_impl(lambda array: array)
_as_uniform.def_abstract_eval(
    lambda x: jax.core.ShapedArray(x.shape, x.dtype, x.weak_type, sharding=x.sharding)
)
mlir.register_lowering(_as_uniform, lambda _, array: [array])


def _varying(tree: Any) -> frozenset[str]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(type_.manual_axis_type.varying for type_ in types))


def varying_like[T](tree: T, *others: Any) -> T:
    """Types every leaf as differing between the devices of a `shard_map` wherever any here does.

    The carry of a loop and the branches of a condition need that.
    """
    axes = _varying((tree, others))

    def cast(leaf: Array) -> Array:
        missing = tuple(sorted(axes - _varying(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def unchecked[T](function: Callable[..., T], *args: Any) -> T:
    """Calls a function without collectives, sparing each of its loops the need for `varying_like`.

    It can then be neither mapped nor differentiated.
    """
    uniform = jax.tree.map(lambda leaf: _as_uniform.bind(leaf) if _varying(leaf) else leaf, args)
    return varying_like(function(*uniform), args)
