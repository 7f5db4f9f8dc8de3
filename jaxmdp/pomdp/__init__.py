"""Models whose state is hidden: POMDPs, and hidden Markov models as those with one action."""

from jaxmdp.pomdp.belief_models import belief_grid, belief_mdp
from jaxmdp.pomdp.controllers import (
    Controller,
    evaluate,
    expected_return,
    memoryless,
    product_model,
    softmax_controller,
)
from jaxmdp.pomdp.filtering import Filtered, filter_history, update_belief
from jaxmdp.pomdp.model import POMDP, stack
from jaxmdp.pomdp.point_based import BeliefSolution, solve
from jaxmdp.pomdp.simulation import History, simulate

__all__ = [
    "POMDP",
    "BeliefSolution",
    "Controller",
    "Filtered",
    "History",
    "belief_grid",
    "belief_mdp",
    "evaluate",
    "expected_return",
    "filter_history",
    "memoryless",
    "product_model",
    "simulate",
    "softmax_controller",
    "solve",
    "stack",
    "update_belief",
]
