"""Turning what users pass into arrays of the right type and shape."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxmdp.core.memory import require_room

Shape = tuple[int, ...]


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def eagerly[T](function: Callable[..., T], *args: Any) -> T:
    """Gives a concrete result for concrete arguments, even under `jit`.

    Traced ones are left alone, or the zeros in their derivatives would become constants.
    """
    if is_traced(args):
        return function(*args)
    with jax.ensure_compile_time_eval():
        return function(*args)


def on_host(array: Any) -> np.ndarray:
    """A concrete array in NumPy. If other processes hold some of it, they must ask for it too."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        with jax.ensure_compile_time_eval():
            return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def numbers(name: str, value: Any) -> Any:
    """`value` as a NumPy or JAX array of real numbers, with none of its digits lost yet."""
    if not isinstance(value, jax.Array):
        if dataclasses.is_dataclass(value) and not hasattr(value, "__array__"):
            kind, names = type(value).__name__, (field.name for field in dataclasses.fields(value))
            fields = ", ".join(field for field in names if not field.startswith("_"))
            raise ValueError(
                f"{name} must be an array, not {kind}. Pass one of its fields: {fields}."
            )
        try:
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, but its type is {value.dtype}.")
    return value


def float_type(*arrays: Any) -> np.dtype:
    """The widest float type among the arrays as JAX holds them, and at least float32."""
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    wide = not floats or any(dtype.itemsize > 4 for dtype in floats)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def on_device(name: str, array: Any, dtype: DTypeLike) -> Array:
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    with jax.ensure_compile_time_eval():
        if isinstance(array, jax.Array):
            return jnp.asarray(array, dtype)
        require_room(name, array.shape, dtype)
        # Always a copy, since JAX may go on sharing its memory.
        return jax.device_put(np.array(array, dtype, order="C"))


def int32(name: str, array: Any) -> Array:
    """Indices on the device."""
    return on_device(name, _narrowed(array), np.int32)


def _narrowed(array: Any) -> Any:
    """Indices that are too large for 32 bits stay out of range, and do not wrap around."""
    if np.can_cast(array.dtype, np.int32):
        return array
    return array.clip(max(np.iinfo(array.dtype).min, -(2**31)), array.dtype.type(2**31 - 1))


def integers(name: str, value: Any) -> Any:
    """32-bit integers. NumPy's stay there, as a compiled function takes those soonest."""
    value = numbers(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, but its type is {value.dtype}.")
    if isinstance(value, jax.Array):
        return eagerly(int32, name, value) if value.dtype != np.int32 else value
    return np.array(_narrowed(value), np.int32)


def indices(name: str, value: Any, size: int | None, shape: Shape) -> Any:
    """States or actions, broadcast to `shape`. Concrete ones have to be below `size`, if given."""
    narrow = integers(name, value)
    require_broadcasts(name, narrow, shape)
    if size is not None:
        bounded(name, value, 0, size - 1)
    return narrow if narrow.shape == shape else eagerly(lambda x: broadcast(x, shape), narrow)


def in_range(index: Int[Array, "..."], size: int) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
    """An index that is safe to read with, and whether it is the given one."""
    safe = jnp.clip(index, 0, size - 1)
    return safe, safe == index


def require_shape(name: str, array: Any, *allowed: Shape, hint: str = "") -> None:
    if array.shape not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        problem = f"{name} has shape {array.shape}, but must have shape {expected}."
        raise ValueError(f"{problem} {hint}".rstrip())


def require_broadcasts(name: str, array: Any, shape: Shape) -> None:
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}.")


def with_batch(name: str, array: Any, batch: Shape, shape: Shape, hint: str = "") -> Any:
    """Broadcasts an array that may leave out the batch axes."""
    require_shape(name, array, shape, batch + shape, hint=hint)
    return broadcast(array, batch + shape)


def broadcast(array: Any, shape: Shape) -> Any:
    """Leaves a NumPy array in NumPy, where this costs nothing."""
    return array if array.shape == shape else array.__array_namespace__().broadcast_to(array, shape)


def first(faults: Any) -> Shape | None:
    """The index of the first true entry."""
    faults = on_host(faults)
    if not faults.any():
        return None
    return tuple(map(int, np.unravel_index(faults.argmax(), faults.shape)))


def flags(name: str, value: Any, default: bool, batch: Shape, shape: Shape) -> Array:
    """A boolean mask, which may be given as zeros and ones."""
    array = np.full(shape, default) if value is None else numbers(name, value)
    hint = "It is a mask of booleans, not a list of indices."
    if array.dtype != bool:
        if not is_traced(array) and len(bad := np.setdiff1d(on_host(array), (0, 1))):
            raise ValueError(f"{name} holds {bad[0]}, which is neither true nor false. {hint}")
        array = array != 0
    return on_device(name, with_batch(name, array, batch, shape, hint), bool)


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A size or a number of steps, which has to be known when JAX traces."""
    if is_traced(value):
        raise ValueError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    if (
        np.ndim(value)
        or np.asarray(value).dtype.kind not in "iuf"
        or not value >= minimum
        or value % 1
    ):
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")
    return int(value)


def subscript(name: str, index: Shape) -> str:
    return f"{name}{list(index)}" if index else name


def bounded(
    name: str, value: Any, low: float = -np.inf, high: float = np.inf, shapes: Sequence[Shape] = ()
) -> Any:
    """Finite `numbers` within limits, and of one of `shapes` if any are given.

    Traced values are left to whatever uses them.
    """
    value = numbers(name, value)
    if shapes:
        require_shape(name, value, *shapes)
    if is_traced(value) or not value.size:
        return value
    array = on_host(value)

    def outside(array: np.ndarray) -> np.ndarray:
        return ~(np.isfinite(array) & (array >= low) & (array <= high))

    if outside(np.array([array.min(), array.max()])).any():
        index = first(outside(array)) or ()
        limits = "finite" if low == -np.inf else f"finite and at least {low:g}"
        limits = limits if high == np.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{subscript(name, index)} is {array[index]}, but must be {limits}.")
    return value


def scalar(name: str, value: Any, low: float = -np.inf, high: float = np.inf) -> Any:
    return bounded(name, value, low, high, [()])


def in_doubt(good: Array) -> bool:
    """Whether checks on the host must follow a compiled function that has checked its inputs.

    Those checks take longer than many functions do. Under `jit` the verdict is not yet known.
    """
    return is_traced(good) or not on_host(good)


def is_amount(value: Array) -> Bool[Array, "..."]:
    """Whether a temperature or a radius, which may have been traced, is finite and at least 0."""
    return (value >= 0) & (value < jnp.inf)


def nan_unless(valid: Bool[Array, "..."]) -> Array:
    """A factor that spoils a result and, unlike `where`, its derivatives too."""
    return jnp.where(valid, 1.0, jnp.nan)
