"""Where distributions over one model's states move, when each takes a single action."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core import lanes, successors
from jaxmdp.core.products import dot
from jaxmdp.core.successors import Successors, Transition


class Predictor(NamedTuple):
    """Transitions with the action first: `[A, next state, state]`, or tables `[A, S, K]`."""

    tables: Transition
    given: Transition  # for a single lane, which need not wait for all the actions to be reordered

    @classmethod
    def of(cls, transition: Transition) -> Self:
        if isinstance(transition, Successors):
            return cls(jax.tree.map(lambda table: table.swapaxes(0, 1), transition), transition)
        return cls(transition.transpose(1, 2, 0), transition)

    def after_each(self, mass: Float[Array, "N S"]) -> Float[Array, "N A S"]:
        if isinstance(self.tables, Successors):
            return jax.vmap(jax.vmap(_pushed, (0, None)), (None, 0))(self.tables, mass)
        return dot(mass, self.tables, (1, 2))

    def after(self, mass: Float[Array, "S L"], action: Int[Array, "L"]) -> Float[Array, "S L"]:
        if isinstance(self.tables, Successors):
            return jax.vmap(lambda x, a: _pushed(self._table(a), x), -1, -1)(mass, action)
        if len(action) == 1:
            rows = lax.dynamic_index_in_dim(
                successors.probabilities(self.given), action[0], 1, False
            )
            return dot(rows, mass[:, 0], (0, 0))[:, None]
        # One product for all the actions costs less than gathering a matrix for each lane.
        if len(mass) <= lanes.SHORT_AXIS:
            each = lanes.weighted_total(self.tables[..., None], mass[None, None], 2)
        else:
            each = dot(self.tables, mass, (2, 0))
        return lanes.under(action[None], each.swapaxes(0, 1))

    def log_after(self, log_mass: Float[Array, "S L"], action: Int[Array, "L"]) -> Array:
        """`after` for logarithms, with each next state scaled by its own largest term."""

        def one(log_mass: Array, action: Array) -> Array:
            table = self._table(action)
            rows = successors.probabilities(table)
            terms = log_mass[:, None] if isinstance(table, Successors) else log_mass[None]
            terms = jnp.where(rows > 0, terms, -jnp.inf)
            lowest = jnp.full_like(log_mass, jnp.finfo(rows.dtype).min)
            if isinstance(table, Successors):
                peak = lowest.at[table.next_state].max(lax.stop_gradient(terms))
                flow = rows * jnp.exp(terms - successors.ahead(table, peak))
                total = successors.gathered(table, flow)
            else:
                peak = jnp.maximum(lowest, lax.stop_gradient(terms).max(1))
                total = (rows * jnp.exp(terms - peak[:, None])).sum(1)
            return peak + safe_log(total)

        return jax.vmap(one, -1, -1)(log_mass, action)

    def _table(self, action: Int[Array, ""]) -> Any:
        def pick(table: Array) -> Array:
            return (
                table[0] if len(table) == 1 else lax.dynamic_index_in_dim(table, action, 0, False)
            )

        return jax.tree.map(pick, self.tables)


def _pushed(table: Successors, mass: Float[Array, "S"]) -> Float[Array, "S"]:
    return successors.gathered(table, table.probability * mass[:, None])


def safe_log(probability: Array) -> Array:
    """A logarithm whose derivative at 0 spoils no other result."""
    return jnp.where(probability > 0, jnp.log(jnp.where(probability > 0, probability, 1)), -jnp.inf)
