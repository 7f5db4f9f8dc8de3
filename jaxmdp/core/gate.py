"""Work that few batches need, skipped for the rest even under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

T = TypeVar("T")


@custom_vmap
def _for_any_member(flag: Array) -> Array:
    return flag


@_for_any_member.def_vmap
def _for_any_member_mapped(size: int, mapped: Any, flags: Array) -> tuple[Array, bool]:
    return _for_any_member(flags.any()), False


def if_needed(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `needed`. If one member of a batch needs it, all pay for it.

    Never differentiate this: the branch not taken would fill a copy of the other's inputs.
    """

    def choose() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), compute(), otherwise)

    return lax.cond(_for_any_member(needed), choose, lambda: otherwise)
