"""Problems in which the state is hidden."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.successors import Successors
from jaxmdp.model import MDP
from jaxmdp.pomdp.model import POMDP


def tiger(discount: Any = 0.95, *, accuracy: Any = 0.85) -> POMDP:
    """The tiger of Kaelbling, Littman and Cassandra (1998): behind the left door (0) or the right.

    Listening (action 0) costs 1, and tells the tiger's side with probability `accuracy`. Opening
    the left door (1) or the right (2) pays 10, or -100 if the tiger is there. It then hides anew.
    """
    inputs.scalar("accuracy", accuracy, 0, 1)
    same, either = np.eye(2), np.full((2, 2), 0.5)
    heard = jnp.where(same > 0, accuracy, 1 - accuracy)
    mdp = MDP(np.stack([same, either, either], 1), [[-1, -100, 10], [-1, 10, -100]], discount)
    return POMDP(mdp, jnp.where(np.arange(3)[:, None, None] == 0, heard, 0.5))


def t_maze(length: int = 4, discount: Any = 0.95) -> POMDP:
    """A T-maze after Bakker (2002), in which a sign at the start must be remembered at the end.

    The agent starts at the sign, `length` steps west of a junction. Actions 0 to 3 go north, east,
    south and west. Turning at the junction ends the episode, and pays 4 on the side that the sign
    shows and -0.1 on the other. Walking into a wall pays -0.1. State `2 * position + side` has side
    0 for north, and the last state is terminal.

    Observations are a sign for north (0) or south (1), the corridor (2), the junction (3) and the
    end (4). They follow actions, so the agent reads the sign by staying at it for a step.
    """
    length = inputs.count("length", length)
    end = 2 * (length + 1)
    require_room("observation", (4, end + 1, 5), jnp.result_type(float))
    states = np.arange(end + 1)
    position, side = np.divmod(states, 2)
    turned = np.where(position == length, end, states)
    east, west = np.where(position < length, states + 2, states), states - 2 * (position > 0)
    next_state = np.stack([turned, east, turned, west], 1)
    reward = np.where(next_state == states[:, None], -0.1, 0)
    reward[position == length, ::2] = [[4, -0.1], [-0.1, 4]]
    seen = np.select([position == 0, position < length, position == length], [side, 2, 3], 4)
    transition = Successors(next_state[..., None], np.ones((end + 1, 4, 1)))  # type: ignore[arg-type]
    mdp = MDP(transition, reward, discount, initial=(position == 0) / 2, terminal=states == end)
    return POMDP(mdp, np.broadcast_to(np.eye(5)[seen], (4, end + 1, 5)))
