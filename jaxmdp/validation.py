"""Checks on a model's fields. Concrete faults raise; traced ones mark their batch member."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmdp import inputs
from jaxmdp.inputs import Shape, first
from jaxmdp.probabilities import explain_row, subscript, sum_tolerance


def check_transition_shape(shape: Shape) -> None:
    if len(shape) >= 3 and shape[-3] == shape[-1] and 0 not in shape[-3:]:
        return
    hint = ""
    if len(shape) == 2:
        hint = "For a chain without actions, use reward_process."
    elif len(shape) > 2 and shape[-2] == shape[-1] != 0:
        hint = "This looks like [A, S, S] order: pass transition.swapaxes(-3, -2)."
    raise ValueError(
        f"transition has shape {shape}, but must be [..., S, A, S], with at least one state and "
        f"one action. {hint}"
    )


def check_reward_shape(reward: Any, transition_shape: Shape) -> None:
    hint = "That is [S], [S, A] or [S, A, S], after the same batch axes as transition."
    if reward.shape == (*transition_shape[:-3], *transition_shape[-2:]):
        hint += " This looks like [A, S] order: pass reward.swapaxes(-2, -1)."
    shapes = transition_shape[:-2], transition_shape[:-1], transition_shape
    inputs.require_shape("reward", reward, *shapes, hint=hint)


def _explain_transition(transition: np.ndarray, index: Shape) -> str:
    message = explain_row("transition", transition, index)
    member = transition[index[:-2]].astype(np.float64)
    if (np.abs(member.sum(0) - 1) <= sum_tolerance(len(member))).all():
        return (
            f"{message.partition('not 1.')[0]}not 1. The columns do sum to 1, so the matrix looks "
            "transposed: the next state belongs on the last axis."
        )
    if not transition[index].any():
        return (
            f"{message} If the action is unavailable, say so in action_mask. If the episode ends "
            "here, mark the state in terminal."
        )
    return message


def _explain_reward(reward: np.ndarray, transition: Any, index: Shape) -> str:
    index = index[: reward.ndim]
    if reward.ndim > len(index):
        possible = np.asarray(transition[index]) > 0
        row = np.where(possible, reward[index], 0)
        index = (*index, int(np.nan_to_num(np.abs(row), nan=np.inf).argmax()))
    return (
        f"{subscript('reward', index)} is {reward[index]:g}, but must be finite. To forbid an "
        "action use action_mask, a reward of -inf or a cost of +inf."
    )


def valid_members(model: Any, given: Mapping[str, Any]) -> Bool[Array, "*batch"]:
    """Checks `model`, quoting from the fields as they were `given`.

    Concrete fields are checked in NumPy, so their faults raise even while JAX is tracing.
    """

    def host(array: Array) -> Any:
        return array if inputs.is_traced(array) else np.asarray(array)

    def field(name: str) -> np.ndarray:
        return np.asarray(given.get(name, getattr(model, name)))

    batch_rank = len(model.batch_shape)
    terminal, mask = host(model.terminal), host(model.action_mask)
    reward = host(model._action_reward) * (-1 if model.minimize else 1)
    used = mask & ~terminal[..., None]
    discount = host(model.discount)

    checks = [
        (
            used & ~host(model._good_rows),
            lambda at: _explain_transition(field("transition"), at),
        ),
        (
            used & ~(reward < np.inf),
            lambda at: _explain_reward(field("reward"), model.transition, at),
        ),
        (
            ~terminal & ~(mask & (reward != -np.inf)).any(-1),
            lambda at: (
                f"{subscript('action_mask', at)} and the rewards leave state {at[-1]} with no "
                "available action. Allow one, or mark the state in terminal."
            ),
        ),
        (
            ~((discount >= 0) & ((1 - discount) + host(model._discount_rounding) >= 0)),
            lambda at: f"{subscript('discount', at)} must be between 0 and 1.",
        ),
        (
            ~(host(model.initial) > 0).any(-1),
            lambda at: explain_row("initial", field("initial"), at[: field("initial").ndim - 1]),
        ),
    ]
    if model.reward.ndim == terminal.ndim:
        checks.append(
            (
                terminal & (reward[..., 0] != 0),
                lambda at: (
                    f"{subscript('reward', at)} is {field('reward')[at]:g}, but that state is "
                    "terminal, and rewards are paid on leaving a state. Set it to zero, or pay it "
                    "on entry with a reward of shape [S, A, S]."
                ),
            )
        )

    valid: Any = np.ones(model.batch_shape, bool)
    for faults, explain in checks:
        if not isinstance(faults, np.ndarray | np.generic):
            valid = valid & ~faults.any(tuple(range(batch_rank, faults.ndim)))
        elif (index := first(faults)) is not None:
            raise ValueError(explain(index))
    return jnp.asarray(valid)
