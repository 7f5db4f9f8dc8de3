"""Keeping one large model's chain up to date, by rewriting only the rows whose action changed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.listed import Listed
from jaxmdp.core.transitions.picking import over_chunks

# A chain with fewer entries stays in the cache, where gathering it again costs little.
_MIN_ENTRIES = 2**19
# Changed rows are rewritten in chunks, of which this many would cover every state.
_NUM_CHUNKS = 64


class KeptChain(NamedTuple):
    """A chain's arrays as plain matrices, which XLA can update in place, and its actions."""

    rows: Any
    actions: Int[Array, "S"]

    @classmethod
    def of(cls, transitions: Transitions, policy: Array) -> KeptChain | None:
        """None unless `policy` is the actions of a single lane, in a large model."""
        large = len(policy) * transitions.num_terms >= _MIN_ENTRIES
        if not (isinstance(transitions, Stacked | Listed) and large and policy.shape[1:] == (1,)):
            return None
        states, actions = jnp.arange(len(policy), dtype=jnp.int32), policy[:, 0]
        return cls(_rows(transitions, states, actions), actions)

    def under(self, transitions: Transitions, policy: Array) -> tuple[Transitions, KeptChain]:
        """`transitions.under(policy)`, and the chain to keep."""
        chunk, actions = -(-len(policy) // _NUM_CHUNKS), policy[:, 0]

        def rewrite(states: Array, rows: Any) -> Any:
            new = _rows(transitions, states, actions)
            return jax.tree.map(lambda x, new: x.at[states].set(new, mode="drop"), rows, new)

        rows = over_chunks(actions != self.actions, chunk, rewrite, self.rows)
        like = jax.eval_shape(transitions.under, policy)
        return jax.tree.map(lambda x, y: x.reshape(y.shape), rows, like), KeptChain(rows, actions)


def _rows(transitions: Transitions, states: Int[Array, "K"], actions: Int[Array, "S"]) -> Any:
    def take(table: Array) -> Array:
        rows = table.reshape(-1, transitions.num_terms)
        chosen = len(rows) // len(actions) * states + actions.take(states, mode="clip")
        return rows.take(chosen, 0, mode="clip")

    return jax.tree.map(take, transitions)
