"""The transitions of a single model, in code that JAX differentiates and maps as usual."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import successors
from jaxmdp.core.process import Process
from jaxmdp.core.successors import Successors, Transition
from jaxmdp.core.transitions.dense import Stacked, as_rows


def absorbing(transition: Transition, terminal: Bool[Array, "S"]) -> Transition:
    """The transitions, with every action of a terminal state staying there."""
    rows, ended = successors.probabilities(transition), terminal[:, None, None]
    state, outcome = (lax.broadcasted_iota(jnp.int32, rows.shape, axis) for axis in (0, 2))
    if isinstance(transition, Successors):
        first = (outcome == 0).astype(rows.dtype)
        return Successors(
            jnp.where(ended, state, transition.next_state), jnp.where(ended, first, rows)
        )
    return jnp.where(ended, (state == outcome).astype(rows.dtype), rows)


def expectation(transition: Transition, values: Float[Array, "S"]) -> Array:
    """The mean of `values` at the next state, `[S, A]`."""
    if isinstance(transition, Successors):
        return (transition.probability * successors.ahead(transition, values)).sum(2)
    return Stacked(as_rows(transition)[None]).expect(values[:, None])[..., 0]


def lookahead(process: Process, values: Float[Array, "S"]) -> Float[Array, "S A"]:
    """The discounted `expectation`, which is 0 in terminal states."""
    return process.discounting.state_discount[:, None] * expectation(process.transition, values)


def arrivals(transition: Transition, mass: Float[Array, "S A"]) -> Float[Array, "S"]:
    """Where `mass` on states and actions moves in one step."""
    if isinstance(transition, Successors):
        return successors.gathered(transition, transition.probability * mass[..., None])
    return Stacked(as_rows(transition)[None]).push(mass.reshape(-1, 1))[:, 0]


def mixture(transition: Transition, policy: Array) -> Float[Array, "S S"]:
    """The chain that actions `[S]` or probabilities `[S, A]` induce."""
    if isinstance(transition, Successors):
        return successors.densified(successors.induced(transition, policy))[:, 0]
    return Stacked(as_rows(transition)[None]).under(policy[..., None]).rows[0]


def action_weights(transition: Transition, policy: Array) -> Float[Array, "S A"]:
    """Actions `[S]` or probabilities `[S, A]` as probabilities."""
    if policy.ndim == 2:
        return policy
    rows = successors.probabilities(transition)
    # A bad member's actions of -1 would weigh nothing, and a GPU would drop its NaN derivatives.
    return jax.nn.one_hot(jnp.maximum(policy, 0), rows.shape[1], dtype=rows.dtype)
