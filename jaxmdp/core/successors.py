"""Transitions stored as a short list of next states for each state and action."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room

# On a CPU, sums over this few successors are quickest written out.
_FEW_SUCCESSORS = 4
IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Successors:
    """Transitions with at most `K` next states each. It stands wherever `transition` does.

    Repeated next states add up. Pad a short row with any state and probability 0.

    Attributes:
        next_state: `[S, A, K]` integers, after any batch axes.
        probability: The probability of each, of the same shape.

    >>> import jaxmdp
    >>> ring = Successors(next_state=[[[1]], [[2]], [[0]]], probability=[[[1]], [[1]], [[1]]])
    >>> print(jaxmdp.evaluate(jaxmdp.MDP(ring, reward=[7, 0, 0], discount=0.5)))
    [8. 2. 4.]
    """

    next_state: Int[Array, "*batch S A K"]
    probability: Float[Array, "*batch S A K"]

    @property
    def dtype(self) -> jnp.dtype:
        return self.probability.dtype


Transition = Array | Successors


def probabilities(transition: Transition) -> Float[Array, "*batch S A N"]:
    """The probability of each outcome, where an outcome is a next state or a place in a list."""
    return transition.probability if isinstance(transition, Successors) else transition


def densified(table: Successors) -> Float[Array, "*batch S A S"]:
    """The dense transitions of tables with any batch axes, if they fit in memory."""
    next_state, probability = jnp.broadcast_arrays(table.next_state, table.probability)
    shape = (*probability.shape[:-1], probability.shape[-3])
    require_room("A dense array for these Successors", shape, table.dtype)
    rows = jnp.indices(shape[:-1], sparse=True)
    index = (*(row[..., None] for row in rows), next_state)
    return jnp.zeros(shape, table.dtype).at[index].add(probability, **IN_RANGE)


def targets(transition: Transition) -> Int[Array, "#S #A N"]:
    """The next state of each outcome of one model."""
    if isinstance(transition, Successors):
        return transition.next_state
    return jnp.arange(transition.shape[-1], dtype=jnp.int32)[None, None]


def ahead(table: Successors, values: Float[Array, "S"]) -> Float[Array, "S A K"]:
    """The value of each next state in one model."""
    return values.at[table.next_state].get(**IN_RANGE)


def of_outcomes(transition: Transition, values: Float[Array, "S"]) -> Float[Array, "#S #A N"]:
    """The value of the state that each outcome of one model leads to."""
    return ahead(transition, values) if isinstance(transition, Successors) else values[None, None]


def reweighted(transition: Transition, rows: Float[Array, "S A N"]) -> Transition:
    """The same outcomes with other probabilities."""
    return Successors(transition.next_state, rows) if isinstance(transition, Successors) else rows


def mean_of(table: Successors, values: Float[Array, "S"]) -> Float[Array, "S A"]:
    """The mean of `values` at the next state. Not for differentiating."""
    if table.probability.shape[2] <= _FEW_SUCCESSORS:
        return _written_out(table, lambda part: part.probability * ahead(part, values))
    # Each outcome would otherwise repeat the steps that made the values.
    return lanes.fused_total(table.probability * ahead(table, lanes.stored(values)), 2)


def drift_of(
    table: Successors, values: Float[Array, "S"], own: Float[Array, "R"]
) -> tuple[Float[Array, "R A"], Float[Array, "R A"]]:
    """The mean change from the table's `own` values to the next, and the mean size of that."""

    def flow(part: Successors) -> Array:
        return part.probability * (ahead(part, values) - own[:, None, None])

    if table.probability.shape[2] <= _FEW_SUCCESSORS:
        return _written_out(table, flow), _written_out(table, lambda part: jnp.abs(flow(part)))
    values = lanes.stored(values)
    terms = flow(table)
    return lanes.fused_totals((terms, jnp.abs(terms)), 2)


def _written_out(table: Successors, terms: Callable[[Successors], Array]) -> Float[Array, "S A"]:
    def column(place: int) -> Array:
        return terms(jax.tree.map(lambda x: x[..., place : place + 1], table))[..., 0]

    return functools.reduce(lax.add, map(column, range(table.probability.shape[2])))


def gathered(table: Successors, flow: Float[Array, "S A K"], size: int = 0) -> Float[Array, "S"]:
    """The total of one model's `flow` that arrives in each state, or in each of `size`."""
    return jnp.zeros(size or len(flow), flow.dtype).at[table.next_state].add(flow, **IN_RANGE)


def induced(table: Successors, policy: Array) -> Successors:
    """The one-action table that actions `[S]` or probabilities `[S, A]` induce in one model."""
    num_states, num_actions, size = table.probability.shape
    if policy.ndim == 2:
        weighted = Successors(table.next_state, table.probability * policy[..., None])
        return jax.tree.map(lambda x: x.reshape(num_states, 1, -1), weighted)
    rows = (num_actions * jnp.arange(num_states, dtype=policy.dtype) + policy)[:, None]
    return jax.tree.map(lambda x: x.reshape(-1, size).take(rows, 0, mode="clip"), table)
