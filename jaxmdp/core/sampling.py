"""Drawing from rows of probabilities. Everything that is simulated goes through here."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmdp.core import lanes

# Probabilities are rounded to whole tickets. Unlike floats these add up exactly in any order, so
# an outcome of probability 0 holds none, and a rare one is as likely at either end of its row.
_TICKETS = np.uint32(2**31)


def tickets(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "..."]:
    """The randomness for one draw each."""
    return jax.random.bits(key, shape, jnp.uint32) >> 1


def entry(table: Array, *index: Int[Array, "..."]) -> Array:
    """`table[index]`, without the cost of checking indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
            beyond = entry(self.edges, *row, outcome + (half - 1)) <= ticket
            outcome, candidates = jnp.where(beyond, outcome + half, outcome), candidates - half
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


class Dynamics(NamedTuple):
    """A model's moves, ready for many draws. Terminal states lead to themselves."""

    moves: Lottery

    @classmethod
    def of(cls, transition: Float[Array, "S A S"], terminal: Bool[Array, "S"]) -> Self:
        stay = jnp.eye(len(terminal), dtype=transition.dtype)[:, None]
        return cls(Lottery.of(jnp.where(terminal[:, None, None], stay, transition)))

    def draw(self, ticket: UInt32[Array, ""], state: Array, action: Array) -> Int[Array, ""]:
        return self.moves.draw(ticket, state, action)


def one_move(
    transition: Float[Array, "S A S"], ticket: UInt32[Array, ""], state: Array, action: Array
) -> Int[Array, ""]:
    """The next state, reading only the row that is needed."""
    return Lottery.of(entry(transition, state, action)).draw(ticket)


def paid(reward: Array, state: Array, action: Array, next_state: Array) -> Array:
    """The entries of a reward of shape `[S]`, `[S, A]` or `[S, A, S]` that these moves earn."""
    return entry(reward, *(state, action, next_state)[: reward.ndim])
