"""Where small chains settle, by removing their states one at a time, over lanes.

Removing a state reroutes the flow through it, with no subtraction (Grassmann, Taksar and Heyman,
1985). One with nowhere left to go is the last of a closed class, and stays as its *anchor*. So the
classes need no search of their own, and no inverse is formed.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import OnChip

# On a CPU this is 1.5x as fast as `anchored.analyse` at 8 states, 3.6x at 32, and level at 64.
_MAX_STATES = 32


def pays(chain: Transitions, num_states: int) -> bool:
    return num_states <= _MAX_STATES and not isinstance(chain, OnChip)


def settle(
    matrix: Float[Array, "S S L"], start: Float[Array, "S L"]
) -> tuple[Float[Array, "S L"], Bool[Array, "L"]]:
    """`start @ P*`, and the lanes in which it holds because no product left the float range."""
    size = len(matrix)
    matrix, start = lanes.widen((matrix, start), lanes.count(matrix, start))
    states = lax.broadcasted_iota(jnp.int32, (size, 1), 0)
    sources = lax.broadcasted_iota(jnp.int32, (size + 1, 1, 1), 0)

    def exits(table: Array, pivots: Array, k: Array | int) -> tuple[Array, Array, Array]:
        row = lax.dynamic_index_in_dim(table, k, 0, keepdims=False)
        row = jnp.where((states > k) | (pivots == 0), row, 0)
        pivot = lanes.pairwise_total(row, 0)
        column = jnp.where(sources > k, lax.dynamic_index_in_dim(table, k, 1), 0)
        return row / jnp.where(pivot > 0, pivot, 1), column, pivot

    # The next row and column ride in the carry so that the table can be updated in place.
    def remove(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        table, pivots, row, column, pivot = carry
        table, pivots = table + column * row, jnp.where(states == k, pivot, pivots)
        return table, pivots, *exits(table, pivots, k + 1)

    # The start is one more row, which ends with all its mass on the anchors.
    table, pivots = jnp.concatenate([matrix, start[None]]), jnp.ones_like(start)
    table, pivots, *_ = lax.fori_loop(0, size, remove, (table, pivots, *exits(table, pivots, 0)))
    anchors = pivots == 0

    def restore(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Gives a state its visits for each one to an anchor, and that anchor's number."""
        visits, classes = carry
        k = size - 1 - count
        inflow = visits * lax.dynamic_index_in_dim(table, k, 1, keepdims=False)[:size]
        here = (states == k) & ~anchors
        source = lanes.largest(jnp.where(inflow > 0, classes, 0), 0)
        visits = jnp.where(here, lanes.total(inflow, 0) / pivots, visits)
        return visits, jnp.where(here, source, classes)

    first = anchors.astype(start.dtype), jnp.broadcast_to(states, start.shape)
    visits, classes = lax.fori_loop(0, size, restore, first)
    together = (classes[:, None] == classes).astype(start.dtype)
    mass = lanes.weighted_total(together, jnp.where(anchors, table[size], 0)[None], 1)
    shares = mass * (visits / jnp.maximum(lanes.weighted_total(together, visits[None], 1), 1))

    # Every factor above is one of these numbers, or at least as large as one of them.
    root = float(jnp.finfo(start.dtype).tiny) ** 0.5
    extreme = lanes.largest((table > 0) & (table < root), 0)
    extreme |= ~(visits < 1 / root) | ((visits > 0) & (visits < root))
    return shares, ~lanes.largest(extreme, 0)
