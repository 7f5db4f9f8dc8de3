"""Where distributions over one model's states move, when each takes a single action."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core import lanes, successors
from jaxmdp.core.products import dot
from jaxmdp.core.successors import Successors, Transition
from jaxmdp.core.transitions.sampling import entry

# Up to here, each distribution reads its own action's matrix sooner than all share one product.
MAX_GATHERED_STATES = 32


def after_each(transition: Transition, mass: Float[Array, "N S"]) -> Float[Array, "N A S"]:
    if isinstance(transition, Successors):
        return jax.vmap(jax.vmap(_pushed, (1, None)), (None, 0))(transition, mass)
    return dot(mass, lax.collapse(transition, 1), (1, 0)).reshape(-1, *transition.shape[1:])


def after(
    transition: Transition, mass: Float[Array, "N S"], action: Int[Array, "N"]
) -> Float[Array, "N S"]:
    if isinstance(transition, Successors):
        return jax.vmap(lambda x, action: _pushed(_rows(transition, action), x))(mass, action)
    if len(action) == 1:
        return dot(_rows(transition, action[0]), mass[0], (0, 0))[None]
    if len(transition) <= MAX_GATHERED_STATES:
        return lanes.fused_total(entry(transition.swapaxes(0, 1), action) * mass[..., None], 1)
    return entry(after_each(transition, mass), jnp.arange(len(mass), dtype=action.dtype), action)


def log_after(
    transition: Transition, log_mass: Float[Array, "N S"], action: Int[Array, "N"]
) -> Float[Array, "N S"]:
    """`after` for logarithms, with each next state scaled by its own largest term."""

    def one(log_mass: Array, action: Array) -> Array:
        table = _rows(transition, action)
        rows = successors.probabilities(table)
        terms = jnp.where(rows > 0, log_mass[:, None], -jnp.inf)
        lowest = jnp.full_like(log_mass, jnp.finfo(rows.dtype).min)
        if isinstance(table, Successors):
            peak = lowest.at[table.next_state].max(lax.stop_gradient(terms))
            total = successors.gathered(
                table, rows * jnp.exp(terms - successors.ahead(table, peak))
            )
        else:
            peak = jnp.maximum(lowest, lax.stop_gradient(terms).max(0))
            total = (rows * jnp.exp(terms - peak[None])).sum(0)
        return peak + safe_log(total)

    return jax.vmap(one)(log_mass, action)


def _rows[T](transition: T, action: Int[Array, ""]) -> T:
    def pick(table: Array) -> Array:
        if table.shape[1] == 1:
            return table[:, 0]
        return lax.dynamic_index_in_dim(table, action, 1, keepdims=False)

    return jax.tree.map(pick, transition)


def _pushed(table: Successors, mass: Float[Array, "S"]) -> Float[Array, "S"]:
    return successors.gathered(table, table.probability * mass[:, None])


def safe_log(probability: Array) -> Array:
    """A logarithm whose derivative at 0 spoils no other result."""
    return jnp.where(probability > 0, jnp.log(jnp.where(probability > 0, probability, 1)), -jnp.inf)
