"""Checking the policies that users bring: `[S]` integer actions or `[S, A]` probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.inputs import on_host, subscript
from jaxmdp.model import MDP
from jaxmdp.probabilities import explain_row, normalize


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


@jax.jit
def _is_valid(mdp: MDP, policy: Array) -> Bool[Array, ""]:
    return clean(policy, mdp.terminal, mdp.available)[1].all()


def require_valid(mdp: MDP, policy: Array) -> None:
    """Raises if a concrete policy is bad, as far as the model's concrete fields can show."""
    with jax.ensure_compile_time_eval():
        if not inputs.is_traced(mdp) and on_host(_is_valid(mdp, policy)):
            return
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


def checked_policy(mdp: MDP, policy: Any) -> Array:
    """Converts a policy, and raises if it is concrete and bad."""
    policy = as_policy(mdp, policy)
    if not inputs.is_traced(policy):
        require_valid(mdp, policy)
    return policy


def checked_plan(mdp: MDP, policy: Any, steps: int) -> tuple[Array, bool]:
    """`checked_policy` for one that may have a step axis, and whether it has."""
    varying = policy is not None and _has_steps(mdp, inputs.numbers("policy", policy), steps)
    policy = _checked_each_step(mdp, policy, steps) if varying else checked_policy(mdp, policy)
    return policy, varying


def _has_steps(mdp: MDP, policy: Any, steps: int) -> bool:
    shape = policy.shape[len(mdp.batch_shape) :]
    if len(shape) == 2 and jnp.issubdtype(policy.dtype, jnp.integer):
        return shape == (steps, mdp.num_states) or shape != (mdp.num_states, mdp.num_actions)
    return len(shape) > 2


def _checked_each_step(mdp: MDP, policy: Any, steps: int) -> Array:
    """`checked_policy`, for one with a step axis after the batch axes."""
    policy, axis = inputs.numbers("policy", policy), len(mdp.batch_shape)
    states = (*mdp.batch_shape, steps, mdp.num_states)
    hint = "That is [steps, S] actions or [steps, S, A] probabilities, after the batch axes."
    inputs.require_shape("policy", policy, states, (*states, mdp.num_actions), hint=hint)
    if policy.shape == states:
        policy = inputs.indices("policy", policy, None, states)
    else:
        policy = inputs.on_device("policy", policy, mdp.dtype)
    if not inputs.is_traced(policy, mdp):
        with jax.ensure_compile_time_eval():
            each_step = jax.vmap(clean, (axis, None, None))
            if fault := inputs.first(~each_step(policy, mdp.terminal, mdp.available)[1]):
                try:
                    require_valid(mdp, policy.take(fault[0], axis))
                except ValueError as error:
                    raise ValueError(f"At step {fault[0]}, {error}") from None
    return policy
