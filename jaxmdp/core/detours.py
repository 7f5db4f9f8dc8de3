"""Which tied actions an optimal policy can take without discounting, over lanes.

An action may tie with the best and yet only postpone it. Such an action is optimal just where the
policy can pass through its state and leave for good, to loop elsewhere on *lasting* actions.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxmdp.core import graph, lanes
from jaxmdp.core.products import matmul
from jaxmdp.core.structure import dense
from jaxmdp.core.transitions import Transitions


def _fixed_point(update: Callable[[Array], Array], start: Array) -> Array:
    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        updated = update(carry[0])
        return updated, (updated != carry[0]).any()

    return lax.while_loop(lambda carry: carry[1], step, (start, jnp.bool_(True)))[0]


def escaping(
    transitions: Transitions,
    terminal: Bool[Array, "S L"],
    tied: Bool[Array, "S A L"],
    lasting: Bool[Array, "S A L"],
    *,
    num_lanes: int,
) -> Bool[Array, "S A L"]:
    """The actions after which tied ones can reach a lasting loop without coming back.

    Sets of states are held as `[L, state, avoided]`, one for each state that is to be avoided.
    """
    num_states, num_actions, _ = tied.shape
    tied, lasting = lanes.widen((tied, lasting), num_lanes)
    itself = jnp.eye(num_states, dtype=bool)
    each_action = jnp.arange(num_actions)
    dtype = next(x.dtype for x in jax.tree.leaves(transitions) if x.dtype.kind == "f")

    def edges(allowed: Bool[Array, "S A L"]) -> Bool[Array, "L S S"]:
        chain = transitions.under(allowed.astype(dtype))
        found = (dense(chain, terminal) > 0) & allowed.any(1)[:, None]
        return jnp.moveaxis(found, -1, 0)

    def only(action: Array) -> Bool[Array, "A 1"]:
        return (each_action == action)[:, None]

    def can_enter(edges: Array, states: Array) -> Array:
        return matmul(edges.astype(jnp.float32), states.astype(jnp.float32)) > 0

    def self_contained(states: Array) -> Array:
        def add(action: Array, kept: Array) -> Array:
            steps = edges(lasting & only(action))
            return kept | (steps.any(2, keepdims=True) & ~can_enter(steps, ~states))

        return states & lax.fori_loop(0, num_actions, add, jnp.zeros_like(states))

    # Leaving out states that are on no loop, and keeping those that are clear, only saves steps.
    steps = edges(lasting)
    reach = jnp.moveaxis(graph.closure(jnp.moveaxis(steps, 0, -1)), -1, 0)
    looping = (steps & reach.mT).any(2, keepdims=True)
    refuge = _fixed_point(self_contained, (looping | ~reach) & ~itself)
    steps = edges(tied)
    safe = _fixed_point(lambda states: (states | can_enter(steps, states)) & ~itself, refuge)
    escapes = lax.map(lambda action: (edges(tied & only(action)) & safe.mT).any(2), each_action)
    return escapes.transpose(2, 0, 1)
