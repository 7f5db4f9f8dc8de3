"""Small models with published answers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.model import MDP, reward_process


def forest(
    num_states: int = 3,
    discount: Any = 0.9,
    *,
    fire_probability: Any = 0.1,
    wait_reward: Any = 4.0,
    cut_reward: Any = 2.0,
) -> MDP:
    """Forest management, as in the MDP toolbox. The state is the forest's age.

    Waiting (action 0) ages the forest unless a fire resets it, and pays `wait_reward` at the
    oldest age. Cutting (action 1) resets it, and pays 0 at age 0, `cut_reward` at the oldest age
    and 1 in between.
    """
    size = inputs.count("num_states", num_states, minimum=2)
    inputs.scalar("fire_probability", fire_probability, 0, 1)
    inputs.scalar("wait_reward", wait_reward)
    inputs.scalar("cut_reward", cut_reward)
    require_room("transition", (size, 2, size), jnp.result_type(float))
    age = np.arange(size)
    reset = jax.nn.one_hot(0 * age, size)
    older = jax.nn.one_hot(np.minimum(age + 1, size - 1), size)
    wait = fire_probability * reset + (1 - fire_probability) * older
    reward = jnp.zeros((size, 2)).at[1:, 1].set(1).at[-1, 0].set(wait_reward)
    return MDP(jnp.stack([wait, reset], axis=1), reward.at[-1, 1].set(cut_reward), discount)


def student_reward_process(discount: Any = 0.9) -> MDP:
    """The student of D. Silver's UCL course, lecture 2.

    The states are class 1 (the start), class 2, class 3, pass, pub, phone and sleep (terminal).
    """
    transition = [
        [0.0, 0.5, 0.0, 0.0, 0.0, 0.5, 0.0],
        [0.0, 0.0, 0.8, 0.0, 0.0, 0.0, 0.2],
        [0.0, 0.0, 0.0, 0.6, 0.4, 0.0, 0.0],
        [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0],
        [0.2, 0.4, 0.4, 0.0, 0.0, 0.0, 0.0],
        [0.1, 0.0, 0.0, 0.0, 0.0, 0.9, 0.0],
        [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0],
    ]
    reward, states = [-2, -2, -2, 10, 1, -1, 0], np.arange(7)
    return reward_process(transition, reward, discount, initial=states == 0, terminal=states == 6)


def three_state(discount: Any = 0.9) -> MDP:
    """The classic model with three states, two actions and two rewarded transitions."""
    transition = [
        [[0.5, 0.0, 0.5], [0.0, 0.0, 1.0]],
        [[0.7, 0.1, 0.2], [0.0, 0.95, 0.05]],
        [[0.4, 0.0, 0.6], [0.3, 0.3, 0.4]],
    ]
    reward = np.zeros((3, 2, 3))
    reward[1, 0, 0], reward[2, 1, 0] = 5, -1
    return MDP(transition, reward, discount)


def student_decision_process(discount: Any = 1.0) -> MDP:
    """The student of `student_reward_process`, with choices.

    The states are class 1 (the start), class 2, class 3, phone and sleep (terminal). Action 0
    studies, or puts the phone down. Action 1 is the phone in class 1, sleep in class 2, the pub in
    class 3, and more of the phone after that.
    """
    transition = np.eye(5)[[[1, 3], [2, 4], [4, 4], [0, 3], [4, 4]]]
    transition[2, 1] = 0.2, 0.4, 0.4, 0, 0
    reward, states = [[-2, -1], [-2, 0], [10, 1], [0, -1], [0, 0]], np.arange(5)
    return MDP(transition, reward, discount, initial=states == 0, terminal=states == 4)


def gambler(goal: int = 100, discount: Any = 1.0, *, win_probability: Any = 0.4) -> MDP:
    """The gambler of Sutton and Barto's example 4.3. Values are the chances of reaching `goal`.

    The state is the capital, and the action is the stake: at least 1, and no more than the gambler
    has or needs. Reaching `goal` pays 1 and, like ruin, ends the game. It starts anywhere else.
    """
    goal = inputs.count("goal", goal, minimum=2)
    inputs.scalar("win_probability", win_probability, 0, 1)
    shape = goal + 1, goal // 2 + 1, goal + 1
    require_room("transition", shape, jnp.result_type(float))
    capital, stake, after = np.ogrid[: shape[0], : shape[1], : shape[2]]
    won = jnp.where(after == capital + stake, win_probability, 0.0)
    lost = jnp.where(after == capital - stake, 1 - win_probability, 0.0)
    allowed = ((stake > 0) & (stake <= np.minimum(capital, goal - capital)))[..., 0]
    playing = allowed.any(1)
    options = {"initial": playing / playing.sum(), "terminal": ~playing, "action_mask": allowed}
    return MDP(won + lost, np.broadcast_to(after == goal, shape), discount, **options)


def river_swim(
    num_states: int = 6, discount: Any = 0.95, *, small_reward: Any = 5, large_reward: Any = 10_000
) -> MDP:
    """RiverSwim (Strehl and Littman, 2008), in which the large reward is hard to find.

    Action 0 drifts one state down the river, and pays `small_reward` in state 0. Action 1 swims up
    with probability 0.3 and is pushed down with 0.1, or with 0.7 from the last state, where
    holding on pays `large_reward`. The swimmer starts in state 1 or 2.
    """
    size = inputs.count("num_states", num_states, minimum=3)
    inputs.scalar("small_reward", small_reward)
    inputs.scalar("large_reward", large_reward)
    require_room("transition", (size, 2, size), jnp.result_type(float))
    states, stay = np.arange(size), np.eye(size)
    down, up = stay[np.maximum(states - 1, 0)], stay[np.minimum(states + 1, size - 1)]
    swim = 0.1 * down + 0.6 * stay + 0.3 * up
    swim[-1] = 0.7 * down[-1] + 0.3 * stay[-1]
    reward = (
        jnp.zeros((size, 2, size)).at[0, 0, 0].set(small_reward).at[-1, 1, -1].set(large_reward)
    )
    return MDP(np.stack([down, swim], 1), reward, discount, initial=(stay[1] + stay[2]) / 2)


def bandit(means: Any, discount: Any = 0.0) -> MDP:
    """A bandit: one state, in which arm `a` pays `means[a]`. At discount 0 there is one pull.

    Axes of `means` before the last are batch axes.
    """
    means = inputs.numbers("means", means)
    if not means.ndim or not means.shape[-1]:
        raise ValueError(f"means has shape {means.shape}, but must list at least one arm.")
    reward = means[..., None, :]
    return MDP(np.ones((*reward.shape, 1), int), reward, discount)
