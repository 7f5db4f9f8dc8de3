"""Solve and differentiate batches of finite Markov decision processes in JAX."""

from jaxmdp import interop, problems
from jaxmdp.evaluation import (
    advantages,
    backup,
    evaluate,
    expected_return,
    occupancy,
    policy_transition,
    q_values,
    successor_representation,
)
from jaxmdp.model import MDP, reward_process, stack
from jaxmdp.policies import epsilon_greedy_policy, greedy_policy, softmax_policy, uniform_policy
from jaxmdp.policy_search import SearchResult, optimize_policy
from jaxmdp.solvers.discounted import solve
from jaxmdp.solvers.solution import Solution, Status
from jaxmdp.trajectories import discounted_returns

__version__ = "0.1.0"

__all__ = [
    "MDP",
    "SearchResult",
    "Solution",
    "Status",
    "advantages",
    "backup",
    "discounted_returns",
    "epsilon_greedy_policy",
    "evaluate",
    "expected_return",
    "greedy_policy",
    "interop",
    "occupancy",
    "optimize_policy",
    "policy_transition",
    "problems",
    "q_values",
    "reward_process",
    "softmax_policy",
    "solve",
    "stack",
    "successor_representation",
    "uniform_policy",
]
