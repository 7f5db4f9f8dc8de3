"""A model beside the names of its states and actions."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.interop.names import Names
from jaxmdp.model import MDP, require_model
from jaxmdp.policy_checks import checked_policy


class NamedMDP:
    """Names for a model's states and actions, which translate results and label plots.

    Attributes:
        mdp: The model, which is what solvers take.
        states: The name of each state, in order.
        actions: The name of each action, in order.
    """

    def __init__(self, mdp: MDP, states: Iterable[Any], actions: Iterable[Any]) -> None:
        require_model(mdp)
        self._states, self._actions = Names("state", states), Names("action", actions)
        self.mdp, self.states, self.actions = mdp, self._states.names, self._actions.names
        if (len(self.states), len(self.actions)) != (mdp.num_states, mdp.num_actions):
            raise ValueError(
                f"{mdp} needs as many distinct names, but got {len(self.states)} for states and "
                f"{len(self.actions)} for actions."
            )

    def __repr__(self) -> str:
        return f"Named{self.mdp!r}"

    def state_index(self, name: Any) -> int:
        """The number of a state."""
        return self._states.number(name)

    def action_index(self, name: Any) -> int:
        """The number of an action."""
        return self._actions.number(name)

    def by_state(self, results: Any) -> dict[Any, Any]:
        """`[S]` results as `{state: x}`, or `[S, A]` as `{state: {available action: x}}`."""
        results, available = np.asarray(results), np.asarray(self.mdp.available)
        inputs.require_shape("results", results, available.shape[:1], available.shape)
        if results.ndim == 1:
            return dict(zip(self.states, results.tolist(), strict=True))
        acts = available & ~np.asarray(self.mdp.terminal)[:, None]
        return {
            state: {self.actions[a]: results[s, a].item() for a in np.flatnonzero(acts[s])}
            for s, state in enumerate(self.states)
        }

    def choices(self, actions: Any) -> dict[Any, Any]:
        """`[S]` actions as `{state: action}`, for the states that are not terminal."""
        shapes = [(self.mdp.num_states,)]
        actions = np.asarray(inputs.bounded("actions", actions, 0, len(self.actions) - 1, shapes))
        checked_policy(self.mdp, actions)
        acting = np.flatnonzero(~np.asarray(self.mdp.terminal))
        return {self.states[state]: self.actions[actions[state]] for state in acting}

    def policy(self, choices: Mapping[Any, Any]) -> np.ndarray:
        """`[S, A]` probabilities from `{state: action}` or `{state: {action: probability}}`.

        States with nothing to choose may be left out.
        """
        available, terminal = np.asarray(self.mdp.available), np.asarray(self.mdp.terminal)
        policy = available / available.sum(1, keepdims=True)
        undecided = ~terminal & (available.sum(1) > 1)
        for state, choice in choices.items():
            s = self.state_index(state)
            policy[s], undecided[s] = 0, False
            for action, chance in (choice if isinstance(choice, Mapping) else {choice: 1}).items():
                if chance and not available[s, self.action_index(action)]:
                    raise ValueError(f"Action {action!r} is not available in state {state!r}.")
                policy[s, self.action_index(action)] += chance
        if (at := inputs.first(undecided)) is not None:
            raise ValueError(f"The policy has no action for state {self.states[at[0]]!r}.")
        return policy
