"""Making policies, and checking the ones that users bring.

A policy is `[S]` integer actions or `[S, A]` probabilities, after the model's batch axes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.inputs import nan_unless, on_host, subscript
from jaxmdp.model import MDP, signed
from jaxmdp.probabilities import explain_row, normalize, softmax


def action_table(mdp: MDP, name: str, value: Any) -> Float[Array, "*batch S A"]:
    table = inputs.numbers(name, value)
    inputs.require_shape(name, table, mdp.action_mask.shape)
    return inputs.on_device(name, table, mdp.dtype)


def uniform_policy(mdp: MDP) -> Float[Array, "*batch S A"]:
    """Equal probability on each available action."""
    return _evenly(mdp, None)


@jax.jit
def _evenly(mdp: MDP, chosen: Bool[Array, "*batch S A"] | None) -> Array:
    """Equal probability on the `chosen` actions, or on all that are available."""
    weights = (mdp.available if chosen is None else chosen).astype(mdp.dtype)
    share = nan_unless(mdp._valid)[..., None] / lanes.total(weights, -1)
    return weights * lanes.stored(share)[..., None]


def softmax_policy(mdp: MDP, logits: Any) -> Float[Array, "*batch S A"]:
    """The softmax of `logits`, `[S, A]`, over the available actions."""
    return _softmax(mdp, action_table(mdp, "logits", logits))


@jax.jit
def _softmax(mdp: MDP, logits: Array) -> Array:
    logits = jnp.where(mdp.terminal[..., None] & ~jnp.isfinite(logits), 0, logits)
    spoiled = nan_unless(mdp._valid)[..., None, None]
    return softmax(jnp.where(mdp.available, logits, -jnp.inf) * spoiled)


def greedy_policy(mdp: MDP, q_values: Any) -> Float[Array, "*batch S A"]:
    """Equal probability on the available actions with the highest Q-value, or the lowest cost."""
    return _greedy(mdp, action_table(mdp, "q_values", q_values))


@jax.jit
def _greedy(mdp: MDP, q_values: Array) -> Array:
    q_values = jnp.where(mdp.terminal[..., None], 0, signed(mdp, q_values))
    q_values = jnp.where(mdp.available, q_values, -jnp.inf)
    return _evenly(mdp, mdp.available & (q_values == lanes.largest(q_values, -1)[..., None]))


def epsilon_greedy_policy(mdp: MDP, q_values: Any, epsilon: Any) -> Float[Array, "*batch S A"]:
    """`uniform_policy` with probability `epsilon`, and otherwise `greedy_policy`."""
    epsilon = inputs.bounded("epsilon", epsilon, 0, 1, [(), mdp.batch_shape])
    return _epsilon_greedy(mdp, action_table(mdp, "q_values", q_values), epsilon)


@jax.jit
def _epsilon_greedy(mdp: MDP, q_values: Array, epsilon: Array) -> Array:
    greedy, uniform = _greedy(mdp, q_values), uniform_policy(mdp)
    epsilon = jnp.broadcast_to(epsilon.astype(mdp.dtype), mdp.batch_shape)[..., None, None]
    return ((1 - epsilon) * greedy + epsilon * uniform) * nan_unless(
        (epsilon >= 0) & (epsilon <= 1)
    )


def entropy(policy: Float[Array, "S A"]) -> Float[Array, "S"]:
    # Smaller probabilities add nothing, and their second derivatives would overflow.
    counts = policy > jnp.finfo(policy.dtype).tiny ** 0.5
    return -lanes.total(policy * jnp.log(jnp.where(counts, policy, 1)), 1)


def as_policy(mdp: MDP, policy: Any) -> Array:
    """Converts a policy and checks its shape. `clean` checks its values."""
    states = mdp.terminal.shape
    if policy is None:
        if mdp.num_actions > 1:
            raise ValueError(f"This model has {mdp.num_actions} actions, so it needs a policy.")
        policy = np.zeros(states, np.int32)
    policy = inputs.numbers("policy", policy)
    hint = "That is [S] actions or [S, A] probabilities, after the model's batch axes."
    inputs.require_shape("policy", policy, states, mdp.action_mask.shape, hint=hint)
    if policy.shape != states:
        return inputs.on_device("policy", policy, mdp.dtype)
    if not jnp.issubdtype(policy.dtype, jnp.integer):
        raise ValueError(
            f"policy has shape {states}, so it lists actions and must hold integers, but its type "
            f"is {policy.dtype}. Use policy.astype(int), or give [S, A] probabilities."
        )
    return inputs.int32("policy", policy)


@jax.jit
def clean(
    policy: Array, terminal: Array, available: Array
) -> tuple[Array, Bool[Array, "*batch S"]]:
    """The policy that counts, with terminal rows replaced, and the states in which it is valid."""
    num_actions = available.shape[-1]
    fallback = lanes.best_actions(available.astype(jnp.int8), -1)
    if policy.ndim == terminal.ndim:
        policy = jnp.where(terminal, fallback, policy)
        chosen = jax.nn.one_hot(policy, num_actions, dtype=bool)
        return policy, lanes.largest(available & chosen, -1)
    fallback = jax.nn.one_hot(fallback, num_actions, dtype=policy.dtype)
    policy, good = normalize(jnp.where(terminal[..., None], fallback, policy))
    return policy, good & ~lanes.largest(~available & (policy > 0), -1)


def require_valid(mdp: MDP, policy: Array) -> None:
    """Raises if a concrete policy is bad, as far as the model's concrete fields can show."""
    with jax.ensure_compile_time_eval():
        masks = (
            mdp.available,
            mdp.action_mask | mdp.terminal[..., None],
            np.ones(mdp.action_mask.shape, bool),
        )
        available = on_host(next(mask for mask in masks if not inputs.is_traced(mask)))
        _, good = clean(policy, mdp.terminal, available)
        if inputs.is_traced(good) or (state := inputs.first(~on_host(good))) is None:
            return
        given = on_host(policy)
        if given.ndim == good.ndim:
            problem = (
                "not available there" if 0 <= given[state] < mdp.num_actions else "out of range"
            )
            raise ValueError(
                f"{subscript('policy', state)} is {given[state]}, an action that is {problem}. "
                f"Actions run from 0 to {mdp.num_actions - 1}; mdp.available shows those allowed."
            )
        if not normalize(given[state])[1]:
            raise ValueError(explain_row("policy", given, state))
    index = (*state, int(np.argmax(~available[state] & (given[state] > 0))))
    raise ValueError(
        f"{subscript('policy', index)} is {given[index]:g}, but that action is not available. "
        "softmax_policy and uniform_policy respect the mask."
    )
