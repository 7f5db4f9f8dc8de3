"""Textbook models and random generators."""

from jaxmdp.problems.grids import gridworld, maze
from jaxmdp.problems.hidden import t_maze, tiger
from jaxmdp.problems.operations import bus_engine, car_rental, inventory
from jaxmdp.problems.random import dirichlet, garnet
from jaxmdp.problems.textbook import (
    bandit,
    forest,
    gambler,
    river_swim,
    student_decision_process,
    student_reward_process,
    three_state,
)

__all__ = [
    "bandit",
    "bus_engine",
    "car_rental",
    "dirichlet",
    "forest",
    "gambler",
    "garnet",
    "gridworld",
    "inventory",
    "maze",
    "river_swim",
    "student_decision_process",
    "student_reward_process",
    "t_maze",
    "three_state",
    "tiger",
]
