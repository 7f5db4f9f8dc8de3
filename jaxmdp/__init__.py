"""Solve and differentiate batches of finite Markov decision processes in JAX."""

from jaxmdp import chains, interop, learning, plot, pomdp, problems
from jaxmdp.building import build
from jaxmdp.core.successors import Successors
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
from jaxmdp.grid import Grid
from jaxmdp.model import MDP, reward_process, stack
from jaxmdp.policies import epsilon_greedy_policy, greedy_policy, softmax_policy, uniform_policy
from jaxmdp.policy_search import (
    SearchResult,
    SearchState,
    optimize_policy,
    search_step,
    start_search,
)
from jaxmdp.simulation import Step, Trajectory, reset, simulate, step
from jaxmdp.solvers.average import AverageReward, AverageSolution, evaluate_average, solve_average
from jaxmdp.solvers.constrained import ConstrainedSolution, solve_constrained
from jaxmdp.solvers.discounted import solve
from jaxmdp.solvers.finite_horizon import (
    evaluate_finite_horizon,
    occupancy_finite_horizon,
    solve_finite_horizon,
)
from jaxmdp.solvers.robust import evaluate_robust, solve_robust
from jaxmdp.solvers.soft import solve_soft
from jaxmdp.solvers.solution import FiniteHorizonSolution, SoftSolution, Solution, Status
from jaxmdp.trajectories import (
    discounted_returns,
    generalized_advantages,
    lambda_returns,
    n_step_returns,
)

__version__ = "0.5.1"

__all__ = [
    "MDP",
    "AverageReward",
    "AverageSolution",
    "ConstrainedSolution",
    "FiniteHorizonSolution",
    "Grid",
    "SearchResult",
    "SearchState",
    "SoftSolution",
    "Solution",
    "Status",
    "Step",
    "Successors",
    "Trajectory",
    "advantages",
    "backup",
    "build",
    "chains",
    "discounted_returns",
    "epsilon_greedy_policy",
    "evaluate",
    "evaluate_average",
    "evaluate_finite_horizon",
    "evaluate_robust",
    "expected_return",
    "generalized_advantages",
    "greedy_policy",
    "interop",
    "lambda_returns",
    "learning",
    "n_step_returns",
    "occupancy",
    "occupancy_finite_horizon",
    "optimize_policy",
    "plot",
    "policy_transition",
    "pomdp",
    "problems",
    "q_values",
    "reset",
    "reward_process",
    "search_step",
    "simulate",
    "softmax_policy",
    "solve",
    "solve_average",
    "solve_constrained",
    "solve_finite_horizon",
    "solve_robust",
    "solve_soft",
    "stack",
    "start_search",
    "step",
    "successor_representation",
    "uniform_policy",
]
