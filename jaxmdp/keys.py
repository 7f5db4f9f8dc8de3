"""Random keys, and how an array of them lines up with a batch of models.

The axes of a key array are `[*runs, *batch]`: any number of independent runs, and then the
model's batch axes. A single key serves every member, as it would under `jax.vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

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
