"""Keeping one large model's chain up to date, by rewriting only the rows whose action changed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.listed import Listed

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

    def under(self, transitions: Transitions, policy: Array) -> tuple[Transitions, "KeptChain"]:
        """`transitions.under(policy)`, and the chain to keep."""
        size, actions = len(policy), policy[:, 0]
        chunk, changed = -(-size // _NUM_CHUNKS), actions != self.actions
        places = jnp.where(changed, jnp.cumsum(changed, dtype=jnp.int32) - 1, size + chunk)
        listed = jnp.full(size + chunk, size, jnp.int32)
        listed = listed.at[places].set(jnp.arange(size, dtype=jnp.int32), mode="drop")

        def rewrite(index: Array, rows: Any) -> Any:
            states = lax.dynamic_slice_in_dim(listed, index * chunk, chunk)
            new = _rows(transitions, states, actions)
            return jax.tree.map(lambda x, new: x.at[states].set(new, mode="drop"), rows, new)

        count = -(-changed.sum(dtype=jnp.int32) // chunk)
        rows = lax.fori_loop(jnp.int32(0), count, rewrite, self.rows)
        like = jax.eval_shape(transitions.under, policy)
        return jax.tree.map(lambda x, y: x.reshape(y.shape), rows, like), KeptChain(rows, actions)


def _rows(transitions: Transitions, states: Int[Array, "K"], actions: Int[Array, "S"]) -> Any:
    def take(table: Array) -> Array:
        rows = table.reshape(-1, transitions.num_terms)
        chosen = len(rows) // len(actions) * states + actions.take(states, mode="clip")
        return rows.take(chosen, 0, mode="clip")

    return jax.tree.map(take, transitions)
