"""Matrix products at full precision and full speed. The library uses no others."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def dot(left: Array, right: Array, axes: tuple[int, int], batch: tuple[int, ...] = ()) -> Array:
    """Contracts one axis of each operand. Put the larger first: on a CPU that is 5x faster."""
    dimensions = (axes[:1], axes[1:]), (batch, batch)
    product = functools.partial(lax.dot_general, dimension_numbers=dimensions)
    # By default NVIDIA cards keep ten bits of each float32. A CPU keeps them all anyway, and
    # asking it to makes jax 0.12 take a loop that is eight times slower.
    return lax.platform_dependent(
        left,
        right,
        cpu=functools.partial(product, precision=lax.Precision.DEFAULT),
        default=functools.partial(product, precision=lax.Precision.HIGHEST),
    )


def matmul(left: Array, right: Array) -> Array:
    """`left @ right`, for matrices with the same leading axes."""
    return dot(left, right, (left.ndim - 1, right.ndim - 2), tuple(range(left.ndim - 2)))


def row_sums(rows: Float[Array, "... N"]) -> Float[Array, "..."]:
    """A CPU would wake its other cores for a sum, which takes longer than this product."""
    return dot(rows, jnp.ones(rows.shape[-1], rows.dtype), (rows.ndim - 1, 0))


def times(
    matrices: Float[Array, "#L M N"], vector: Float[Array, "N #L"], transpose: bool = False
) -> Float[Array, "M L"]:
    """Each lane's matrix, or the one that all share, times that lane's vector."""
    axis = 0 if transpose else 1
    if len(matrices) > 1:
        vectors = lanes.widen(vector, len(matrices)).T
        return lanes.row_major(dot(matrices, vectors, (axis + 1, 1), (0,))).T
    if vector.shape[1] == 1:
        return dot(matrices[0], vector[:, 0], (axis, 0))[:, None]
    return dot(matrices[0], vector, (axis, 0))
