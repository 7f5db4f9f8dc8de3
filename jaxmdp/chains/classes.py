"""What follows from which steps are possible, however unlikely they are."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxmdp.chains.arguments import Matrix, as_chain, as_matrices, for_each
from jaxmdp.core import lanes
from jaxmdp.core.scheduling.gate import if_needed
from jaxmdp.core.scheduling.sharding import varying_like


def communicating_classes(transition: Any) -> Int[Array, "*batch S"]:
    """A label for each state, shared by those that can reach each other.

    Labels count from 0, in the order of each class's first state.

    >>> print(communicating_classes([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]]))
    [0 1 1]
    """
    return for_each(_communicating, as_matrices(transition))


def recurrent_classes(transition: Any) -> Int[Array, "*batch S"]:
    """Labels, counting from 0, for the classes that are never left. Transient states get -1."""
    return for_each(recurrent_labels, as_matrices(transition))


def period(transition: Any) -> Int[Array, "*batch S"]:
    """For each state, the greatest common divisor of the times at which it can return.

    That is 1 for an aperiodic state, and 0 for one that never returns.
    """
    return for_each(_period, as_matrices(transition))


def _first_in_class(reach: Bool[Array, "S S"]) -> Int[Array, "S"]:
    return lanes.best_actions((reach & reach.T).astype(jnp.int8))


def labels(reach: Bool[Array, "S S"], counted: Bool[Array, "S"]) -> Int[Array, "S"]:
    """Numbers the classes of the `counted` states."""
    first = _first_in_class(reach)
    leads = counted & (first == jnp.arange(len(reach), dtype=jnp.int32))
    return jnp.where(counted, jnp.cumsum(leads, dtype=jnp.int32)[first] - 1, -1)


def _communicating(matrix: Matrix) -> Int[Array, "S"]:
    return labels(as_chain(matrix).classes()[0], jnp.ones(len(matrix), bool))


def recurrent_labels(matrix: Matrix) -> Int[Array, "S"]:
    return labels(*as_chain(matrix).classes())


def membership(labels: Int[Array, "S"]) -> Bool[Array, "S S"]:
    """Whether each state (row) has each label (column)."""
    return labels[:, None] == jnp.arange(len(labels), dtype=labels.dtype)[None]


def _period(matrix: Matrix) -> Int[Array, "S"]:
    return periods(matrix, as_chain(matrix).classes()[0])


def periods(matrix: Matrix, reach: Bool[Array, "S S"]) -> Int[Array, "S"]:
    """A class in which some state can stay put has period 1, as most have."""
    stays = lanes.largest(reach & reach.T & (jnp.diagonal(matrix) > 0)[None], 1)
    return if_needed(~stays.all(), lambda: _by_detours(matrix, reach), stays.astype(jnp.int32))


def _by_detours(matrix: Matrix, reach: Bool[Array, "S S"]) -> Int[Array, "S"]:
    """A class's period is the greatest common divisor of its edges' detours.

    An edge's detour is how much it lengthens the shortest path from the first state of its class.
    """
    size, together = len(matrix), reach & reach.T
    edges = together & (matrix > 0)

    def search(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found, depth = carry
        return found | lanes.largest(edges & found[:, None], 0), depth + (~found).astype(jnp.int32)

    roots = _first_in_class(reach) == jnp.arange(size, dtype=jnp.int32)
    start = varying_like((roots, jnp.zeros(size, jnp.int32)), matrix)
    _, depth = lax.while_loop(lambda carry: ~carry[0].all(), search, start)
    detours = jnp.where(edges, depth[:, None] + 1 - depth[None], 0)

    def largest_in_class(table: Int[Array, "S S"]) -> Int[Array, "S"]:
        return lanes.largest(jnp.where(together, lanes.largest(table, 1)[None], 0), 1)

    # Euclid's algorithm, for many numbers at once. The nearer multiple halves the divisor.
    def divide(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        divisor, _ = carry
        above = lax.rem(detours, jnp.maximum(divisor, 1)[:, None])
        rest = largest_in_class(jnp.minimum(above, divisor[:, None] - above))
        return jnp.where(rest > 0, rest, divisor), (rest > 0).any()

    first = varying_like((largest_in_class(detours), jnp.array(True)))
    return lax.while_loop(lambda carry: carry[1], divide, first)[0]
