"""Transitions as a flat list of entries, which is how most other formats hold them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.successors import Successors, probabilities, targets
from jaxmdp.model import MDP, require_model


class Entries(NamedTuple):
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray


def possible(entries: Entries) -> Entries:
    """Without the entries of probability 0, for formats that hold them by accident."""
    return Entries(*(column[entries.probability != 0] for column in entries))


def tabulated(entries: Entries, shape: inputs.Shape, sparse: bool) -> tuple[Any, np.ndarray]:
    """Transitions for `(S, A)`, and rewards that depend on the next state only if they must.

    Entries for the same move add up, and pay their mean reward. `solve_robust` can use moves of
    probability 0, so padding repeats a row's first move, and unlisted moves pay the row's mean.
    """
    state, action, next_state, probability, reward = entries
    row, num_rows = state.astype(np.int64) * shape[1] + action, shape[0] * shape[1]
    moves, move = np.unique(row * shape[0] + next_state, return_inverse=True)
    total = np.bincount(move, probability, len(moves))
    rows, reached = np.divmod(moves, shape[0])
    places = np.arange(len(rows)) - np.searchsorted(rows, rows) if sparse else reached
    size = int(places.max(initial=0)) + 1 if sparse else shape[0]
    dtype = inputs.float_type(probability)
    require_room("transition", (*shape, size), np.float64)

    def table(values: np.ndarray, dtype: Any, padding: np.ndarray | None = None) -> np.ndarray:
        result = np.zeros((num_rows, size), dtype)
        if padding is not None:
            result[:] = padding[:, None]
        result[rows, places] = values
        return result.reshape(*shape, size)

    def first_in_row(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows[places == 0], values[places == 0], num_rows)

    paid = np.zeros(shape, dtype if reward.dtype == dtype else float)
    paid[state, action] = reward
    if (paid[state, action] != reward).any():
        weights = np.where(total[move] != 0, probability, 1)
        means = _means(move, reward, weights, len(moves))
        padding = first_in_row(means) if sparse else _means(row, reward, probability, num_rows)
        paid = table(means, paid.dtype, padding)
    if not sparse:
        return table(total, dtype), paid
    columns: Any = table(reached, np.int32, first_in_row(reached)), table(total, dtype)
    return Successors(*columns), paid


def _means(group: np.ndarray, values: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    totals = np.bincount(group, weights, size)
    shares = weights / np.where(totals != 0, totals, 1)[group]
    return np.bincount(group, np.where(shares != 0, values, 0) * shares, size)


def require_single(mdp: MDP) -> None:
    """Refuses what cannot be read as one model on the host."""
    require_model(mdp)
    if mdp.batch_shape:
        raise ValueError(f"{mdp} is a batch. Choose one model, as in mdp[0].")
    if inputs.is_traced(mdp) or not mdp._valid:
        raise ValueError("This needs a concrete, valid model. Build it outside jit to see a fault.")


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
    elsewhere = (
        targets(mdp.transition) != jnp.arange(mdp.num_states, dtype=jnp.int32)[:, None, None]
    )
    leaves = (elsewhere & (probabilities(mdp.transition) > 0)).any(-1)
    terminal = ~(mdp._used & (leaves | (mdp._action_reward != 0))).any(-1)
    starts = (~terminal | terminal.all()).astype(mdp.dtype)
    return terminal, starts / starts.sum()
