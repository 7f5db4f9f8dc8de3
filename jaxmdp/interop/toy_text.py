"""Models from and to Gymnasium, in the manner of its toy-text environments."""

from typing import Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.interop.entries import Entries, possible, tabulated
from jaxmdp.model import MDP

_NEUTRAL_WRAPPERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
_OUTCOME = np.dtype(
    [
        ("state", int),
        ("action", int),
        ("probability", float),
        ("next_state", int),
        ("reward", float),
        ("terminated", bool),
    ]
)


def from_gymnasium(env: Any, discount: Any, *, sparse: bool = False) -> MDP:
    """The model in the table `env.unwrapped.P`, which Gymnasium's toy-text environments have.

    States keep their numbers. A state that is only ever entered as an episode ends is marked
    terminal. If episodes also end in states that can be passed through, as in Taxi, those
    transitions lead to one extra terminal state, the last.

    The start distribution is the environment's `initial_state_distrib`, or uniform over the
    states that are not terminal if it has none. Time limits are not part of the model. `sparse`
    stores the transitions as `Successors`.
    """
    base = getattr(env, "unwrapped", env)
    _require_faithful_table(env, base)
    outcomes = _read_outcomes(base.P)
    num_states, num_actions = len(base.P), int(outcomes["action"].max()) + 1
    initial = getattr(base, "initial_state_distrib", None)
    if initial is not None:
        initial = np.asarray(initial, float)
        inputs.require_shape("initial_state_distrib", initial, (num_states,))

    terminal = _terminal_states(outcomes, num_states, initial)
    if initial is None:
        initial = ~terminal / max(1, (~terminal).sum())
    passable = ~terminal[outcomes["state"]] & ~terminal[outcomes["next_state"]]
    if (redirected := outcomes["terminated"] & passable).any():
        outcomes["next_state"][redirected] = num_states
        terminal, initial = np.append(terminal, True), np.append(initial, 0)

    entries = Entries(*(outcomes[field] for field in Entries._fields))
    transition, reward = tabulated(possible(entries), (len(terminal), num_actions), sparse)
    return MDP(transition, reward, discount, initial=initial, terminal=terminal)


def to_gymnasium(mdp: MDP) -> Any:
    """A `gymnasium.Env` that samples from one model. Observations are state numbers.

    Costs are paid as negative rewards. `info["action_mask"]` holds the actions available next. An
    unavailable action is replaced by the first available one, which changes no optimal value, and
    `info["action"]` is the one taken. The discount and any time limit are left to the agent.
    """
    from jaxmdp.interop.environment import Environment

    return Environment(mdp)


def _require_faithful_table(env: Any, base: Any) -> None:
    if not hasattr(base, "P"):
        raise ValueError(
            f"{base} has no transition table P. Use an environment with finitely many states that "
            "has one, such as Taxi, FrozenLake or CliffWalking."
        )
    if getattr(base, "fickle_passenger", False):
        raise ValueError(
            "Taxi's table P leaves out fickle_passenger. Make the environment without it."
        )
    while env is not base:
        if type(env).__name__ not in _NEUTRAL_WRAPPERS:
            raise ValueError(
                f"The table P leaves out whatever the wrapper {type(env).__name__} changes. Pass "
                "env.unwrapped, and make any such change to the model with replace."
            )
        env = env.env


def _read_outcomes(table: Any) -> np.ndarray:
    outcomes = np.array(
        [
            (state, action, *outcome)
            for state in range(len(table))
            for action in range(len(table[state]))
            for outcome in table[state][action]
            if outcome[0] != 0
        ],
        _OUTCOME,
    )
    outside = (outcomes["next_state"] < 0) | (outcomes["next_state"] >= len(table))
    if (index := inputs.first(outside | (outcomes["probability"] < 0))) is not None:
        state, action, probability, next_state, *_ = outcomes[index]
        raise ValueError(
            f"P[{state}][{action}] leads to state {next_state} with probability {probability:g}. "
            f"States run from 0 to {len(table) - 1}, and probabilities cannot be negative."
        )
    return outcomes


def _terminal_states(outcomes: np.ndarray, size: int, initial: np.ndarray | None) -> np.ndarray:
    """The states in which nothing is ever earned, because no episode goes on from them."""
    ends, moves = outcomes["terminated"], outcomes["next_state"] != outcomes["state"]

    def among(states: np.ndarray) -> np.ndarray:
        return np.bincount(states, minlength=size) > 0

    only_at_end = among(outcomes["next_state"][moves & ends])
    only_at_end &= ~among(outcomes["next_state"][moves & ~ends])
    only_at_end &= False if initial is None else initial == 0
    inert = ~among(outcomes["state"][moves | ~ends | (outcomes["reward"] != 0)])
    return only_at_end | (inert & among(outcomes["state"]))
