"""Textbook models and random generators."""

from jaxmdp.problems.grids import gridworld, maze
from jaxmdp.problems.random import dirichlet, garnet
from jaxmdp.problems.textbook import forest, student_reward_process, three_state

__all__ = [
    "dirichlet",
    "forest",
    "garnet",
    "gridworld",
    "maze",
    "student_reward_process",
    "three_state",
]
