"""Checks on a model's fields. Concrete faults raise; traced ones mark their batch member."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmdp import inputs
from jaxmdp.core.successors import Successors, probabilities
from jaxmdp.inputs import Shape, first, on_host, subscript
from jaxmdp.probabilities import explain_row, sum_tolerance

# NumPy takes over a millisecond to check this many rows, and compiled code a tenth of that.
_MIN_COMPILED_ROWS = 2**15
_EMPTY_ROW_HINT = (
    "Mark an unavailable action in action_mask, and the end of an episode in terminal."
)


def as_transition(value: Any) -> Any:
    """Dense transitions or `Successors`, as arrays of numbers with the right shapes."""
    if not isinstance(value, Successors):
        if hasattr(value, "tocsr"):
            raise ValueError("transition is a sparse matrix. Use interop.successors_from_scipy.")
        value = inputs.numbers("transition", value)
        check_transition_shape(value.shape)
        return value
    next_state = inputs.numbers("next_state", value.next_state)
    probability = inputs.numbers("probability", value.probability)
    if next_state.ndim < 3 or 0 in next_state.shape[-3:]:
        raise ValueError(
            f"next_state has shape {next_state.shape}, but must be [..., S, A, K], with at least "
            "one state, action and successor."
        )
    inputs.require_shape("probability", probability, next_state.shape, hint="That is next_state's.")
    if not jnp.issubdtype(next_state.dtype, jnp.integer):
        raise ValueError(
            f"next_state must hold integers, but its type is {next_state.dtype}. The order is "
            "Successors(next_state, probability)."
        )
    return Successors(next_state, probability)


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
    hint = "That is [S], [S, A] or the shape of transition, after the same batch axes."
    if reward.shape == (*transition_shape[:-3], *transition_shape[-2:]):
        hint += " This looks like [A, S] order: pass reward.swapaxes(-2, -1)."
    shapes = transition_shape[:-2], transition_shape[:-1], transition_shape
    inputs.require_shape("reward", reward, *shapes, hint=hint)


def _explain_transition(given: Any, index: Shape) -> str:
    if given is None:
        return (
            f"{subscript('transition', index)} was not a distribution when the model was built, so "
            "it must stay masked or terminal. Replace transition too."
        )
    if isinstance(given, Successors):
        return _explain_successors(given, index)
    transition = on_host(given)
    member, hint = transition[index[:-2]].astype(np.float64), None
    if (np.abs(member.sum(0) - 1) <= sum_tolerance(len(member))).all():
        hint = "The columns do, so it looks transposed: the next state belongs on the last axis."
    elif not transition[index].any():
        hint = _EMPTY_ROW_HINT
    return explain_row("transition", transition, index, hint)


def _explain_successors(given: Successors, index: Shape) -> str:
    next_state, probability = on_host(given.next_state), on_host(given.probability)
    size, row = next_state.shape[-3], next_state[index]
    if (place := first((row < 0) | (row >= size))) is not None:
        return (
            f"{subscript('next_state', index + place)} is {row[place]}, but states run from 0 to "
            f"{size - 1}. Pad a short row with any of them and probability 0."
        )
    hint = None if probability[index].any() else _EMPTY_ROW_HINT
    return explain_row("probability", probability, index, hint)


def _explain_reward(reward: np.ndarray, transition: Any, index: Shape) -> str:
    index = index[: reward.ndim]
    if reward.ndim > len(index):
        row = np.where(on_host(transition)[index] > 0, reward[index], 0)
        index = (*index, int(np.nan_to_num(np.abs(row), nan=np.inf).argmax()))
    return (
        f"{subscript('reward', index)} is {reward[index]:g}, but must be finite in "
        f"{transition.dtype}. To forbid an action use action_mask, a reward of -inf or a cost of "
        "+inf."
    )


class _Check(NamedTuple):
    fields: tuple[str, ...]  # what the faults depend on
    faults: Any
    explain: Callable[[Shape], str]


def _checks(model: Any, given: Mapping[str, Any]) -> Iterator[_Check]:
    # Concrete fields are checked in NumPy, which needs no compiling.
    def host(array: Array) -> Any:
        return array if inputs.is_traced(array) else on_host(array)

    def field(name: str) -> np.ndarray:
        return on_host(given.get(name, getattr(model, name)))

    terminal, mask, discount = host(model.terminal), host(model.action_mask), host(model.discount)
    reward = host(model._action_reward) * (-1 if model.minimize else 1)
    used, masks = mask & ~terminal[..., None], ("terminal", "action_mask")
    rewards = ("reward", "minimize", *["transition"] * (model._expected_reward is not None))

    yield _Check(
        ("transition", *masks),
        used & ~host(model._good_rows),
        lambda at: _explain_transition(given.get("transition"), at),
    )
    yield _Check(
        rewards + masks,
        used & ~(reward < np.inf),
        lambda at: _explain_reward(field("reward"), probabilities(model.transition), at),
    )
    yield _Check(
        rewards + masks,
        ~terminal & ~(mask & (reward != -np.inf)).any(-1),
        lambda at: (
            f"{subscript('action_mask', at)} and the rewards leave state {at[-1]} with no "
            "available action. Allow one, or mark the state in terminal."
        ),
    )
    if model.reward.ndim == terminal.ndim:
        yield _Check(
            ("reward", "terminal"),
            terminal & (reward[..., 0] != 0),
            lambda at: (
                f"{subscript('reward', at)} is {field('reward')[at]:g}, but that state is "
                "terminal, and rewards are paid on leaving a state. Set it to zero, or pay it on "
                "entry with a reward of shape [S, A, S]."
            ),
        )
    yield _Check(
        ("discount",),
        ~((discount >= 0) & ((1 - discount) + host(model._discount_rounding) >= 0)),
        lambda at: (
            f"{subscript('discount', at[: field('discount').ndim])} is "
            f"{field('discount')[at[: field('discount').ndim]]}, but must be between 0 and 1."
        ),
    )
    yield _Check(
        ("initial",),
        ~(host(model.initial) > 0).any(-1),
        lambda at: explain_row("initial", field("initial"), at[: field("initial").ndim - 1]),
    )


def valid_members(model: Any, given: Mapping[str, Any]) -> Bool[Array, "*batch"]:
    """Raises for a fault in the concrete fields just `given`, and marks the members with others."""
    valid: Any = np.ones(model.batch_shape, bool)
    large = model.action_mask.size >= _MIN_COMPILED_ROWS and not inputs.is_traced(model)
    if large and on_host(_compiled_checks(model)).all():
        return inputs.on_device("valid", valid, bool)
    for fields, faults, explain in _checks(model, given):
        concrete = not inputs.is_traced(faults, [getattr(model, name) for name in fields])
        if concrete and given.keys() & fields and (index := first(faults)) is not None:
            raise ValueError(explain(index))
        valid = valid & ~faults.any(tuple(range(valid.ndim, faults.ndim)))
    return valid if inputs.is_traced(valid) else inputs.on_device("valid", np.asarray(valid), bool)


_compiled_checks = jax.jit(lambda model: valid_members(model, {}))
