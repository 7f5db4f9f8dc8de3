"""Finishing the slowest members of a wide group apart, so that they do not hold up the rest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmdp.core import lanes
from jaxmdp.core.transitions import Transitions

# Narrower groups are limited by kernel launches, so a narrower one still would be no quicker.
_MIN_LANES = 2048
_SHARE = 8


def allowance(num_lanes: int) -> int:
    """How many lanes a loop over the whole group may leave unfinished."""
    return num_lanes // _SHARE if num_lanes >= _MIN_LANES else 0


def more_than(spare: int, flags: Bool[Array, "L"]) -> Bool[Array, ""]:
    return flags.sum(dtype=jnp.int32) > spare if spare else flags.any()


def finish[Problem, State](
    run: Callable[[Problem, State, int], State],
    unfinished: Callable[[State], Bool[Array, "L"]],
    problem: Problem,
    state: State,
) -> State:
    """Runs the whole group until few lanes are unfinished, and then those lanes alone.

    `run(problem, state, spare)` must leave no more than `spare` lanes unfinished.
    """
    num_lanes = lanes.count(state)
    spare = allowance(num_lanes)
    state = run(problem, state, spare)
    if not spare:
        return state

    def run_apart(state: State) -> State:
        (chosen,) = jnp.nonzero(unfinished(state), size=spare, fill_value=num_lanes)

        def take(leaf: Any) -> Any:
            return leaf.take(chosen) if _is_transitions(leaf) else lanes.take(leaf, chosen)

        problem_part, state_part = jax.tree.map(take, (problem, state), is_leaf=_is_transitions)
        finished = run(problem_part, state_part, 0)
        return jax.tree.map(
            lambda x, part: x.at[..., chosen].set(part, mode="drop"), state, finished
        )

    return lanes.when(unfinished(state), run_apart, state)


def _is_transitions(node: object) -> bool:
    return isinstance(node, Transitions)
