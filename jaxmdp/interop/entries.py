"""Transitions as a flat list of entries, which is how most other formats hold them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.successors import Successors, probabilities
from jaxmdp.model import MDP, require_model


class Entries(NamedTuple):
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray


def tabulated(entries: Entries, shape: inputs.Shape, sparse: bool) -> tuple[Any, np.ndarray]:
    """Transitions for `(S, A)`, and rewards that depend on the next state only if they must.

    Entries for the same move add up, and pay their mean reward.
    """
    state, action, next_state, probability, reward = (x[entries.probability != 0] for x in entries)
    row = state.astype(np.int64) * shape[1] + action
    moves, move = np.unique(row * shape[0] + next_state, return_inverse=True)
    total = np.bincount(move, probability, len(moves))
    rows, targets = np.divmod(moves, shape[0])
    places = np.arange(len(rows)) - np.searchsorted(rows, rows) if sparse else targets
    size = int(places.max(initial=0)) + 1 if sparse else shape[0]
    dtype = inputs.float_type(probability)
    require_room("transition", (*shape, size), np.float64)

    def table(values: np.ndarray, dtype: Any) -> np.ndarray:
        result = np.zeros((shape[0] * shape[1], size), dtype)
        result[rows, places] = values
        return result.reshape(*shape, size)

    paid = np.zeros(shape, dtype if reward.dtype == dtype else float)
    paid[state, action] = reward
    if (paid[state, action] != reward).any():
        paid = table(np.bincount(move, reward * (probability / total[move])), paid.dtype)
    transition: Any = table(total, dtype)
    listed: Any = table(targets, np.int32) if sparse else None
    return Successors(listed, transition) if sparse else transition, paid


def require_single(mdp: MDP) -> None:
    """Refuses what cannot be read as one model on the host."""
    require_model(mdp)
    if mdp.batch_shape:
        raise ValueError(f"{mdp} is a batch. Choose one model, as in mdp[0].")
    if inputs.is_traced(mdp) or not mdp._valid:
        raise ValueError("This needs a concrete, valid model. Build it outside jit to see a fault.")


def next_states(mdp: MDP) -> Any:
    """The next state of each outcome, which broadcasts to the probabilities."""
    if isinstance(mdp.transition, Successors):
        return mdp.transition.next_state
    return np.arange(mdp.num_states, dtype=np.int32)[None, None]


def outcome_rewards(mdp: MDP) -> np.ndarray:
    """The reward of each outcome of a concrete model."""
    reward = np.asarray(mdp.reward)
    shape = probabilities(mdp.transition).shape
    return np.broadcast_to(np.expand_dims(reward, tuple(range(reward.ndim, 3))), shape)


def with_ends(mdp: MDP, initial: Any = None) -> MDP:
    """Marks as terminal the states that are never left and never pay. Others share the start."""
    terminal, others = _ends(mdp)
    return mdp.replace(terminal=terminal, initial=others if initial is None else initial)


@jax.jit
def _ends(mdp: MDP) -> tuple[jax.Array, jax.Array]:
    elsewhere = next_states(mdp) != jnp.arange(mdp.num_states, dtype=jnp.int32)[:, None, None]
    leaves = (elsewhere & (probabilities(mdp.transition) > 0)).any(-1)
    terminal = ~(mdp._used & (leaves | (mdp._action_reward != 0))).any(-1)
    starts = (~terminal | terminal.all()).astype(mdp.dtype)
    return terminal, starts / starts.sum()
