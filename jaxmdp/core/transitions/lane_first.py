"""What the layouts with the lane on their first axis have in common."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


class LaneFirst:
    """A pytree with one field, whose arrays have a row for each lane or one for all."""

    @classmethod
    def of(cls, tables: Any) -> Self:
        return cls(tables)  # type: ignore[call-arg]

    @staticmethod
    def into_lanes(array: Array) -> Array:
        return jnp.moveaxis(array, 0, -1)

    @staticmethod
    def out_of_lanes(array: Array) -> Array:
        return jnp.moveaxis(array, -1, 0)

    @property
    def num_lanes(self) -> int:
        return max(map(len, jax.tree.leaves(self)))

    @property
    def shared(self) -> bool:
        return self.num_lanes == 1

    @property
    def dtype(self) -> jnp.dtype:
        return jax.tree.leaves(self)[-1].dtype

    def take(self, chosen: Int[Array, "K"]) -> Self:
        """The `chosen` lanes."""
        return jax.tree.map(lambda x: x if len(x) == 1 else x.take(chosen, 0, mode="clip"), self)
