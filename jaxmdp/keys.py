"""Random keys, and how an array of them lines up with a batch of models.

The axes of a key array are `[*runs, *batch]`: any number of independent runs, and then the
model's batch axes. A single key serves every member, as it would under `jax.vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.core.scheduling.batching import over_batch


def as_keys(key: Any, batch: inputs.Shape = ()) -> PRNGKeyArray:
    """Accepts new and old keys, and gives one for each run of each member."""
    if not hasattr(key, "dtype") or not (
        key.dtype == jnp.uint32 or jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    ):
        raise ValueError(f"key is {key!r}, but must be a JAX key such as jax.random.key(0).")
    if key.dtype == jnp.uint32:
        key = jax.random.wrap_key_data(key)
    if not batch or key.shape[-len(batch) :] == batch:
        return key
    if key.shape:
        raise ValueError(
            f"key has shape {key.shape}, but must be a single key or end with the batch axes, "
            f"{batch}. Use jax.random.split(key, {(*key.shape, *batch)})."
        )
    return jnp.broadcast_to(key, batch)


def over_keys(
    function: Callable[..., Any], batch_rank: int, key: PRNGKeyArray, own: Any, model: Any
) -> Any:
    """Maps `function(key, own, model)`. `own` has the axes of `key`, and `model` the batch axes."""
    function = over_batch(function, batch_rank)
    for _ in range(key.ndim - batch_rank):
        function = jax.vmap(function, (0, 0, None))
    return function(key, own, model)


def indices(name: str, value: Any, size: int | None, shape: inputs.Shape) -> Int[Array, "..."]:
    """States or actions, broadcast to `shape`. Concrete ones have to be below `size`, if given."""
    value = inputs.numbers(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, but its type is {value.dtype}.")
    inputs.require_broadcasts(name, value, shape)
    if size is not None and not inputs.is_traced(value):
        inputs.bounded(name, value, 0, size - 1)
    if value.dtype.itemsize > 4:
        value = value.clip(None, np.iinfo(np.int32).max).clip(-1, None)
    with jax.ensure_compile_time_eval():
        value = inputs.broadcast(value, shape)
    return inputs.on_device(name, value, np.int32)


def in_range(index: Int[Array, "..."], size: int) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
    """An index that is safe to read with, and whether it is the given one."""
    safe = jnp.clip(index, 0, size - 1)
    return safe, safe == index
