"""Drawing from rows of probabilities. Everything that is simulated goes through here."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmdp.core import lanes
from jaxmdp.core.successors import IN_RANGE, Successors, Transition, probabilities
from jaxmdp.core.transitions.one_model import absorbing

# Probabilities are rounded to whole tickets. Unlike floats these add up exactly in any order, so
# an outcome of probability 0 holds none, and a rare one is as likely at either end of its row.
_TICKETS = np.uint32(2**31)


def tickets(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "..."]:
    """The randomness for one draw each."""
    return jax.random.bits(key, shape, jnp.uint32) >> 1


def packed_tickets(key: PRNGKeyArray, count: int) -> UInt32[Array, "count"]:
    """Other `tickets`, for half the work: a new key holds two words, and `bits` keeps just one."""
    words = jax.random.key_data(key).size
    return jax.random.key_data(jax.random.split(key, -(-count // words))).ravel()[:count] >> 1


def flattened(table: Array, index: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    """The same entries by one index. XLA would store several side by side before it used them."""
    if len(index) < 2 or math.prod(table.shape[: len(index)]) >= 2**31:
        return table, index
    flat = index[0]
    for size, place in zip(table.shape[1:], index[1:], strict=False):
        flat = size * flat + place
    return lax.collapse(table, 0, len(index)), (flat,)


def entry(table: Array, *index: Int[Array, "..."]) -> Array:
    """`table[index]`, without the cost of checking indices that are known to be in range."""
    table, index = flattened(table, index)
    return table.at[index].get(**IN_RANGE)


def _running_totals(rows: Array) -> Array:
    size = rows.shape[-1]
    if size > lanes.SHORT_AXIS:
        return lax.cumsum(rows, rows.ndim - 1)
    earlier = jnp.broadcast_to(np.tri(size, dtype=bool), (*rows.shape, size))
    return lanes.total(jnp.where(earlier, rows[..., None, :], 0), -1)


class Lottery(NamedTuple):
    """Distributions, ready to draw from. An outcome holds the tickets just below its edge."""

    edges: UInt32[Array, "*rows N"]

    @classmethod
    def of(cls, rows: Float[Array, "*rows N"]) -> Self:
        held = jnp.round(lax.stop_gradient(rows) * float(_TICKETS)).astype(jnp.uint32)
        edges = _running_totals(held)
        # Rounding leaves a few tickets too many or too few. Outcomes share them in proportion.
        total = edges[..., -1:]
        spare = (_TICKETS - total).astype(jnp.int32).astype(rows.dtype)
        share = spare * (edges.astype(rows.dtype) / total.astype(rows.dtype))
        stretched = edges + share.astype(jnp.int32).astype(jnp.uint32)
        return cls(jnp.where(edges == total, _TICKETS, stretched))

    def draw(self, ticket: UInt32[Array, ""], *row: Int[Array, ""]) -> Int[Array, ""]:
        """The outcome that holds `ticket`, by a binary search without branches."""
        outcome, candidates = jnp.int32(0), self.edges.shape[-1]
        while candidates > 1:
            half = candidates // 2
            # The sign bit of a difference, since a CPU would guess at a comparison and often lose.
            short = (ticket - entry(self.edges, *row, outcome + (half - 1))).astype(jnp.int32) >> 31
            outcome, candidates = outcome + (half & ~short), candidates - half
        return outcome


class Behaviour(NamedTuple):
    """A policy, ready to draw from."""

    choices: Lottery | Int[Array, "*steps S"]

    @classmethod
    def of(cls, policy: Array) -> Self:
        return cls(policy if jnp.issubdtype(policy.dtype, jnp.integer) else Lottery.of(policy))

    def draw(self, ticket: UInt32[Array, ""], state: Int[Array, ""]) -> Int[Array, ""]:
        if isinstance(self.choices, Lottery):
            return self.choices.draw(ticket, state)
        return entry(self.choices, state)


class Move(NamedTuple):
    state: Int[Array, "..."]
    place: Int[Array, "..."] | None  # in a row of `Successors`

    @classmethod
    def of(cls, next_state: Array | None, state: Array, action: Array, outcome: Array) -> Self:
        if next_state is None:
            return cls(outcome, None)
        return cls(entry(next_state, state, action, outcome), outcome)


def _next_states(transition: Transition) -> Int[Array, "S A K"] | None:
    return transition.next_state if isinstance(transition, Successors) else None


class Dynamics(NamedTuple):
    """A model's moves, ready for many draws. Terminal states lead to themselves."""

    outcomes: Lottery
    next_state: Int[Array, "S A K"] | None

    @classmethod
    def of(cls, transition: Transition, terminal: Bool[Array, "S"]) -> Self:
        transition = absorbing(transition, terminal)
        return cls(Lottery.of(probabilities(transition)), _next_states(transition))

    def draw(self, ticket: UInt32[Array, ""], state: Array, action: Array) -> Move:
        return Move.of(self.next_state, state, action, self.outcomes.draw(ticket, state, action))


def one_move(
    transition: Transition, ticket: UInt32[Array, ""], state: Array, action: Array
) -> Move:
    """A draw that reads only the row that is needed."""
    outcome = Lottery.of(entry(probabilities(transition), state, action)).draw(ticket)
    return Move.of(_next_states(transition), state, action, outcome)


def paid(reward: Array, state: Array, action: Array, move: Move) -> Array:
    """What these moves earn, from rewards for each state, action or outcome."""
    outcome = move.state if move.place is None else move.place
    return entry(reward, *(state, action, outcome)[: reward.ndim])
