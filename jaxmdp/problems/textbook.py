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
