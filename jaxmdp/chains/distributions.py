"""Where a chain is after some steps, where it settles, and how long that takes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.chains.arguments import (
    Matrix,
    as_chain,
    as_matrices,
    as_start,
    for_each,
    marked,
    start_of,
)
from jaxmdp.chains.classes import membership, periods, recurrent_labels
from jaxmdp.core import lanes
from jaxmdp.core.process import default_rtol
from jaxmdp.core.products import dot, matmul
from jaxmdp.core.scheduling.sharding import varying_like

# Squaring a matrix takes about as long as one product with a vector for every this many states.
_STATES_PER_PRODUCT = 8
# The mixing time is found a digit at a time. Wider digits need fewer squarings but more trials.
_DIGIT_BITS = 3
# Float32 can still count this far.
_MAX_SQUARINGS = 120


def distribution_after(
    transition: Any, steps: int, initial: Any = None
) -> Float[Array, "*batch S"]:
    """The distribution after `steps` steps from `initial`, which is uniform by default.

    The cost grows with the logarithm of `steps`.

    >>> print(distribution_after([[0.5, 0.5], [0, 1]], 2, initial=[1, 0]))
    [0.25 0.75]
    """
    transition, steps = as_matrices(transition), inputs.count("steps", steps, minimum=0)
    return for_each(_after, transition, as_start(transition, initial), steps=steps)


def stationary_distribution(transition: Any, initial: Any = None) -> Float[Array, "*batch S"]:
    """The long-run share of time in each state, from `initial`, which is uniform by default.

    This exists for periodic and reducible chains too. The start matters only if there are several
    recurrent classes.

    >>> print(stationary_distribution([[0, 1], [1, 0]]))
    [0.5 0.5]
    """
    transition = as_matrices(transition)
    return for_each(_stationary, transition, as_start(transition, initial))


def stationary_distributions(transition: Any) -> Float[Array, "*batch S S"]:
    """Row `k` is the stationary distribution of recurrent class `k`. The rows left over are 0.

    Classes are numbered as by `recurrent_classes`.
    """
    return for_each(_each_stationary, as_matrices(transition))


def mixing_time(transition: Any, tolerance: Any = 0.25) -> Float[Array, "*batch"]:
    """The fewest steps that bring every start within `tolerance` of the stationary distribution.

    Distance is total variation, and `tolerance` is at most 0.5. The result is a float, which is
    infinite if the chain has several recurrent classes or a periodic one. It has no derivative.
    """
    transition = as_matrices(transition)
    tolerance = inputs.bounded("tolerance", tolerance, default_rtol(transition.dtype), 0.5)
    tolerance = inputs.with_batch("tolerance", tolerance, transition.shape[:-2], ())
    return for_each(_mixing, transition, inputs.on_device("tolerance", tolerance, transition.dtype))


def _rescaled(rows: Array) -> Array:
    """Rounding in a sum would otherwise compound with every step."""
    total = lanes.total(rows, -1)[..., None]
    return rows / jnp.where(total > 0, total, 1)


def _then(first: Matrix, second: Matrix) -> Matrix:
    return _rescaled(matmul(first, second))


def _after(matrix: Matrix, initial: Array | None, steps: int) -> Float[Array, "S"]:
    mass, valid = start_of(matrix, initial)
    odd = []
    while steps > max(1, 2 * len(matrix) // _STATES_PER_PRODUCT):
        steps, bit = divmod(steps, 2)
        odd.append(bit == 1)

    def halve(carry: tuple[Array, Array], odd: Array) -> tuple[tuple[Array, Array], None]:
        mass, power = carry
        return (jnp.where(odd, dot(power, mass, (0, 0)), mass), _then(power, power)), None

    (mass, power), _ = lax.scan(halve, (mass, matrix), jnp.array(odd, bool))
    mass = lax.fori_loop(0, steps, lambda _, mass: dot(power, mass, (0, 0)), mass)
    return marked(_rescaled(mass), valid)


def _stationary(matrix: Matrix, initial: Array | None = None) -> Float[Array, "S"]:
    start, valid = start_of(matrix, initial)
    return marked(as_chain(matrix).distribution(start), valid)


def _each_stationary(matrix: Matrix) -> Matrix:
    labels = recurrent_labels(matrix)
    mass = as_chain(matrix).distribution((labels >= 0).astype(matrix.dtype))
    return _rescaled(jnp.where(membership(labels).T, mass[None], 0))


def _mixing(matrix: Matrix, tolerance: Array) -> Float[Array, ""]:
    matrix, tolerance = lax.stop_gradient((matrix, tolerance))
    reach, recurrent = as_chain(matrix).classes()
    settles = (~recurrent | (reach.all(0) & (periods(matrix, reach) == 1))).all()
    limit = _stationary(matrix)

    def is_far(power: Matrix) -> Array:
        distance = lanes.largest(lanes.total(jnp.abs(power - limit[None]), 1), 0) / 2
        return settles & (distance > tolerance)

    def search(
        far: Matrix, stride: Callable[[Matrix], Matrix], most: Array
    ) -> tuple[Matrix, Array]:
        """Takes up to `most` strides, for as long as some start is still far after them."""

        def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            far, count, _ = carry
            further = stride(far)
            taken = is_far(further)
            count += taken.astype(jnp.int32)
            return jnp.where(taken, further, far), count, taken & (count < most)

        start = varying_like((far, jnp.int32(0), most > 0))
        return lax.while_loop(lambda carry: carry[2], advance, start)[:2]

    def add_digit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        far, steps, bits = carry
        width = jnp.minimum(bits, _DIGIT_BITS)
        stride = lax.fori_loop(0, bits - width, lambda _, power: _then(power, power), matrix)
        far, digit = search(far, lambda far: _then(far, stride), (1 << width) - 1)
        return (
            far,
            steps * (1 << width).astype(steps.dtype) + digit.astype(steps.dtype),
            bits - width,
        )

    # Distance never grows. Keeping every square for a bisection would take too much memory.
    valid = (tolerance >= default_rtol(matrix.dtype)) & (tolerance <= 0.5)
    valid &= ~(settles & jnp.isnan(limit).any())
    slow = valid & is_far(matrix)
    far, bits = search(matrix, lambda far: _then(far, far), jnp.where(slow, _MAX_SQUARINGS, 0))
    valid &= bits < _MAX_SQUARINGS
    start = far, slow.astype(matrix.dtype), jnp.where(valid, bits, 0)
    _, steps, _ = lax.while_loop(lambda carry: carry[2] > 0, add_digit, start)
    steps += (settles & (1 - limit.min() > tolerance)).astype(steps.dtype)
    return marked(jnp.where(settles, steps, jnp.inf), valid)
