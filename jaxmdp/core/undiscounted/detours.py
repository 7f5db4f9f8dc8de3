"""Which tied actions an optimal policy can take without discounting, over lanes.

An action may tie with the best and yet only postpone it. Such an action is optimal just where the
policy can pass through its state and leave for good, to loop elsewhere on *lasting* actions.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxmdp.core import lanes
from jaxmdp.core.products import matmul
from jaxmdp.core.structure import graph
from jaxmdp.core.structure.anchored import dense
from jaxmdp.core.structure.propagation import fixed_point
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.transitions.split import Split

# A large table is searched for one state at a time, until this many entries have been read.
_SEARCH_ENTRIES = 2**30


def escaping(
    transitions: Transitions,
    terminal: Bool[Array, "S L"],
    tied: Bool[Array, "S A L"],
    lasting: Bool[Array, "S A L"],
    doubtful: Bool[Array, "S L"],
    *,
    num_lanes: int,
) -> Bool[Array, "S A L"]:
    """The actions after which tied ones can reach a lasting loop without coming back.

    Only `doubtful` states need an answer.
    """
    tied, lasting = lanes.widen((tied, lasting), num_lanes)

    def search(_: Array) -> Array:
        if matrix_free(transitions):
            return _state_by_state(transitions, terminal, tied, lasting, doubtful)
        return _all_at_once(transitions, terminal, tied, lasting)

    return lanes.when(doubtful, search, jnp.zeros_like(tied))


def _all_at_once(transitions: Transitions, terminal: Array, tied: Array, lasting: Array) -> Array:
    """Sets of states are held as `[L, state, avoided]`, one for each state to be avoided."""
    num_states, num_actions, _ = tied.shape
    itself = jnp.eye(num_states, dtype=bool)
    each_action = jnp.arange(num_actions)

    def edges(allowed: Bool[Array, "S A L"]) -> Bool[Array, "L S S"]:
        chain = transitions.under(allowed.astype(transitions.dtype))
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
    refuge, _ = fixed_point(self_contained, (looping | ~reach) & ~itself)
    steps = edges(tied)
    safe, _ = fixed_point(lambda states: (states | can_enter(steps, states)) & ~itself, refuge)
    escapes = lax.map(lambda action: (edges(tied & only(action)) & safe.mT).any(2), each_action)
    return escapes.transpose(2, 0, 1)


def _state_by_state(
    transitions: Split, terminal: Array, tied: Array, lasting: Array, doubtful: Array
) -> Bool[Array, "S A L"]:
    """`escaping` with no matrix. States that the search has no time for get no action."""
    states = lax.broadcasted_iota(jnp.int32, (len(tied), 1), 0)
    max_passes = _SEARCH_ENTRIES // (tied[..., 0].size * transitions.num_terms)

    def can_enter(states: Bool[Array, "S L"]) -> Bool[Array, "S A L"]:
        return transitions.expect(states.astype(transitions.dtype)) > 0

    def self_contained(kept: Array) -> Array:
        return kept & (terminal | lanes.largest(lasting & ~can_enter(~kept), 1))

    def settle_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        escapes, waiting, passes = carry
        others = states != lax.argmax(waiting, 0, jnp.int32)
        refuge, shrinking = fixed_point(self_contained, others)
        safe, growing = fixed_point(
            lambda safe: safe | (others & lanes.largest(tied & can_enter(safe), 1)), refuge
        )
        escapes |= (waiting & ~others)[:, None] & tied & can_enter(safe)
        return escapes, waiting & others, passes + shrinking + growing

    start = jnp.zeros_like(tied), lanes.widen(doubtful, tied.shape[2]), jnp.int32(0)
    return lax.while_loop(lambda c: c[1].any() & (c[2] < max_passes), settle_next, start)[0]
