"""A model as a Gymnasium environment. Importing this needs Gymnasium."""

from typing import Any

import gymnasium
import numpy as np

from jaxmdp.core.successors import probabilities, targets
from jaxmdp.interop.entries import outcome_rewards, require_single
from jaxmdp.model import MDP


class Environment(gymnasium.Env):
    """See `to_gymnasium`. It samples in NumPy, since a call to JAX takes longer than a step."""

    def __init__(self, mdp: MDP) -> None:
        require_single(mdp)
        self.observation_space = gymnasium.spaces.Discrete(mdp.num_states)
        self.action_space = gymnasium.spaces.Discrete(mdp.num_actions)
        self._probability = np.asarray(probabilities(mdp.transition))
        self._next_state = np.broadcast_to(
            np.asarray(targets(mdp.transition)), self._probability.shape
        )
        self._reward, self._sign = outcome_rewards(mdp), -1 if mdp.minimize else 1
        self._initial, self._terminal = np.asarray(mdp.initial), np.asarray(mdp.terminal)
        self._available = np.asarray(mdp.available)
        self._state: int | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._draw(self._initial)
        return self._state, self._info(self._state)

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if (state := self._state) is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if action not in range(self._available.shape[1]):
            raise ValueError(f"action is {action!r}, which is not in {self.action_space}.")
        available, reward = self._available[state], 0.0
        action = int(action if available[int(action)] else available.argmax())
        if not self._terminal[state]:
            move = state, action, self._draw(self._probability[state, action])
            state, reward = int(self._next_state[move]), self._sign * float(self._reward[move])
        self._state, info = state, self._info(state) | {"action": action}
        return state, reward, bool(self._terminal[state]), False, info

    def _draw(self, row: np.ndarray) -> int:
        edges = row.cumsum(dtype=float)
        return int(edges.searchsorted(self.np_random.random() * edges[-1], "right"))

    def _info(self, state: int) -> dict[str, Any]:
        return {"action_mask": self._available[state].astype(np.int8)}
