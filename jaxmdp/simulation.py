"""Sampling from a model: whole trajectories, or one step at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmdp import inputs, policy_checks
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.transitions.sampling import (
    Behaviour,
    Dynamics,
    Lottery,
    Move,
    entry,
    one_move,
    paid,
    tickets,
)
from jaxmdp.inputs import in_range, indices, nan_unless, on_host
from jaxmdp.keys import as_keys, over_keys
from jaxmdp.model import MDP, require_model

# The five results of each step, and the two tickets that they are drawn with.
_ARRAYS_PER_STEP = 7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trajectory:
    """What happened in `T` steps. Leading axes are those of the keys.

    Attributes:
        states: The start, and the state after each step.
        actions: The action at each step.
        rewards: What each step paid, or cost. 0 once the episode has ended.
        discounts: The model's discount, or 0 for a step that leads to a terminal state.
        active: Whether the step was taken from a state that is not terminal.
    """

    states: Int[Array, "*runs T+1"]
    actions: Int[Array, "*runs T"]
    rewards: Float[Array, "*runs T"]
    discounts: Float[Array, "*runs T"]
    active: Bool[Array, "*runs T"]


class Step(NamedTuple):
    """The outcome of one action.

    Attributes:
        state: The next state.
        reward: What the step paid, or cost.
        discount: The model's discount, or 0 if the episode has ended.
        terminated: Whether the next state is terminal.
    """

    state: Int[Array, "*runs"]
    reward: Float[Array, "*runs"]
    discount: Float[Array, "*runs"]
    terminated: Bool[Array, "*runs"]


def simulate(
    key: PRNGKeyArray, mdp: MDP, policy: Any, steps: int, *, state: Any = None
) -> Trajectory:
    """Follows `policy` for `steps` steps. A trajectory that reaches a terminal state stays there.

    Args:
        key: One key, or an array with one for each trajectory, whose last axes are the model's
            batch axes. A single key gives every member the same random numbers.
        mdp: A model or a batch of them.
        policy: `[S]` actions or `[S, A]` probabilities, or one for each step: `[steps, S]` or
            `[steps, S, A]`. None will do for a model with one action.
        steps: The number of steps.
        state: The start, which broadcasts to the keys. By default it is drawn from `mdp.initial`.

    >>> import jaxmdp
    >>> line = jaxmdp.reward_process([[0, 1], [0, 1]], [5, 0], 0.9, terminal=[False, True])
    >>> trajectory = simulate(jax.random.key(0), line, None, steps=2, state=0)
    >>> print(trajectory.states, trajectory.rewards, trajectory.active)
    [0 1 1] [5. 0.] [ True False]
    """
    require_model(mdp)
    key, steps = as_keys(key, mdp.batch_shape), inputs.count("steps", steps, minimum=0)
    require_steps(key.shape, steps, mdp.dtype)
    state = None if state is None else indices("state", state, mdp.num_states, key.shape)
    policy, varying = policy_checks.checked_plan(mdp, policy, steps)
    return _simulate(key, state, mdp, policy, steps, varying)


def require_steps(runs: inputs.Shape, steps: int, dtype: np.dtype) -> None:
    """Refuses more trajectories than would fit in memory."""
    require_room("trajectory", (*runs, steps, _ARRAYS_PER_STEP), dtype)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _simulate(
    key: PRNGKeyArray, state: Array | None, mdp: MDP, policy: Array, steps: int, varying: bool
) -> Trajectory:
    def one(key: PRNGKeyArray, state: Array | None, model: tuple[MDP, Array]) -> Trajectory:
        mdp, policy = model
        clean = jax.vmap(policy_checks.clean, (0, None, None)) if varying else policy_checks.clean
        policy, good = clean(policy, mdp.terminal, mdp.available)
        valid = mdp._valid & good.all()
        behaviour = Behaviour.of(jnp.where(valid, policy, 0))  # a bad action is no safe index
        dynamics = Dynamics.of(mdp.transition, mdp.terminal)

        def move(state: Array, given: Any) -> tuple[Array, Any]:
            action_ticket, move_ticket, now = given
            action = (now if varying else behaviour).draw(action_ticket, state)
            moved = dynamics.draw(move_ticket, state, action)
            return moved.state, (action, moved)

        # Drawn in one call, the tickets would need twice the workspace.
        start_key, action_key, move_key = jax.random.split(key, 3)
        start = Lottery.of(mdp.initial).draw(tickets(start_key)) if state is None else state
        start, known = in_range(start, mdp.num_states)
        given = tickets(action_key, steps), tickets(move_key, steps), behaviour if varying else None
        _, (actions, moves) = lax.scan(move, varying_like(start, mdp, policy, key), given)
        return recorded(mdp, start, actions, moves, valid & known)

    return over_keys(one, len(mdp.batch_shape), key, state, (mdp, policy))


def recorded(mdp: MDP, start: Array, actions: Array, moves: Move, valid: Array) -> Trajectory:
    """One run's moves, with what they paid."""
    states = jnp.concatenate([start[None], moves.state])
    # A batch of runs is transposed here, once, and not again for each result.
    states, actions = lanes.stored((jnp.where(valid, states, -1), jnp.where(valid, actions, -1)))
    safe, taken = jnp.maximum(states, 0), jnp.maximum(actions, 0)
    ended = lanes.stored(entry(mdp.terminal, safe))
    move = moves._replace(state=safe[1:])
    result = _outcome(mdp, safe[:-1], taken, move, valid, ended[:-1], ended[1:])
    return Trajectory(states, actions, result.reward, result.discount, valid & ~ended[:-1])


def outcome(mdp: MDP, state: Array, action: Array, move: Move, valid: Array) -> Step:
    """What one model pays for a move, and how that discounts the future."""
    ends = entry(mdp.terminal, state), entry(mdp.terminal, move.state)
    return _outcome(mdp, state, action, move, valid, *ends)


def _outcome(
    mdp: MDP, state: Array, action: Array, move: Move, valid: Array, ended: Array, terminated: Array
) -> Step:
    reward, spoiled = jnp.where(ended, 0, paid(mdp.reward, state, action, move)), nan_unless(valid)
    discount = jnp.where(terminated, 0, mdp.discount)
    return Step(
        jnp.where(valid, move.state, -1), reward * spoiled, discount * spoiled, terminated & valid
    )


def reset(key: PRNGKeyArray, mdp: MDP) -> Int[Array, "*runs"]:
    """A start state drawn from `mdp.initial`, for each key. Keys are as for `simulate`."""
    require_model(mdp)
    return _reset(as_keys(key, mdp.batch_shape), mdp)


@jax.jit
def _reset(key: PRNGKeyArray, mdp: MDP) -> Array:
    def one(key: PRNGKeyArray, _: None, mdp: MDP) -> Array:
        return jnp.where(mdp._valid, Lottery.of(mdp.initial).draw(tickets(key)), -1)

    return over_keys(one, len(mdp.batch_shape), key, None, mdp)


def step(key: PRNGKeyArray, mdp: MDP, state: Any, action: Any) -> Step:
    """Takes `action` in `state`. A terminal state ignores the action, stays and pays nothing.

    Keys are as for `simulate`, and `state` and `action` broadcast to them.

    >>> import jaxmdp
    >>> mdp = jaxmdp.MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[0, 3], [1, 0]], discount=0.5)
    >>> print(*step(jax.random.key(0), mdp, state=0, action=1))
    1 3.0 0.5 False
    """
    require_model(mdp)
    key = as_keys(key, mdp.batch_shape)
    choice = indices("state", state, None, key.shape), indices("action", action, None, key.shape)
    result, good = _step(key, *choice, mdp)
    if inputs.in_doubt(good):
        inputs.bounded("state", state, 0, mdp.num_states - 1)
        if not inputs.is_traced(choice, mdp.terminal, mdp.action_mask):
            given = (np.broadcast_to(on_host(x), key.shape) for x in (state, action))
            _require_available(mdp, *given)
    return result


def _require_available(mdp: MDP, state: np.ndarray, action: np.ndarray) -> None:
    with jax.ensure_compile_time_eval():
        available = mdp.action_mask if inputs.is_traced(mdp._action_reward) else mdp.available
    row = (*np.indices(mdp.batch_shape), state)
    safe = action.astype(int).clip(0, mdp.num_actions - 1)
    allowed = on_host(mdp.terminal)[row] | (on_host(available)[*row, safe] & (safe == action))
    if (index := inputs.first(~allowed)) is not None:
        raise ValueError(
            f"{inputs.subscript('action', index)} is {action[index]}, which is not available in "
            f"state {state[index]}. mdp.available shows the actions allowed."
        )


@jax.jit
def _step(key: PRNGKeyArray, state: Array, action: Array, mdp: MDP) -> tuple[Step, Array]:
    def one(key: PRNGKeyArray, choice: tuple[Array, Array], mdp: MDP) -> Step:
        state, known_state = in_range(choice[0], mdp.num_states)
        action, known_action = in_range(choice[1], mdp.num_actions)
        ended = entry(mdp.terminal, state)
        allowed = ended | (known_action & entry(mdp.available, state, action))
        move = one_move(mdp.transition, tickets(key), state, action)
        move = move._replace(state=jnp.where(ended, state, move.state))
        return outcome(mdp, state, action, move, mdp._valid & known_state & allowed)

    result = over_keys(one, len(mdp.batch_shape), key, (state, action), mdp)
    return result, (result.state >= 0).all()
