"""Solving under budgets, beside the linear programme over occupancies."""

from collections.abc import Callable

import jax
import numpy as np
import scipy.optimize

import jaxmdp
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, Workload, garnets, on
from jaxmdp import ConstrainedSolution, solve_constrained
from tests import constrained_reference

_LINEAR_PROGRAMMES = 32


def constrained(work: Workload, settings: Settings, num_budgets: int) -> Row:
    """Each budget is a tenth less than the uniform policy spends."""
    mdp = work.mdp
    shape = (*mdp.batch_shape, num_budgets, mdp.num_states, mdp.num_actions)
    costs = jax.random.uniform(jax.random.key(1), shape)
    visits = jaxmdp.occupancy(mdp, jaxmdp.uniform_policy(mdp))[..., None, :, :]
    budgets = 0.9 * (costs * visits).sum((-2, -1))

    members = zip(
        work.sample(settings)[:_LINEAR_PROGRAMMES],
        np.asarray(costs).reshape(work.size, *shape[-3:]),
        np.asarray(budgets).reshape(work.size, -1),
        strict=False,
    )
    programmes = [
        constrained_reference.programme(**member, costs=cost, budgets=budget)
        for member, cost, budget in members
    ]

    def highs(method: str) -> Callable[[], list[float]]:
        def run() -> list[float]:
            results = [scipy.optimize.linprog(**lp, method=method) for lp in programmes]
            return [-result.fun if result.success else -np.inf for result in results]

        return run

    def returns(solution: ConstrainedSolution) -> jax.Array:
        assert (solution.converged | (solution.status == jaxmdp.Status.INFEASIBLE)).all()
        return solution.expected_return.reshape(-1)

    scale = work.size / len(programmes)
    return Row(
        f"constrained: {work.title}, {num_budgets} budget{'s' * (num_budgets > 1)}",
        [Contender("solve_constrained", lambda: solve_constrained(mdp, costs, budgets), returns)],
        [
            Contender("HiGHS interior point", highs("highs-ipm"), scale=scale),
            Contender("HiGHS simplex", highs("highs-ds"), scale=scale),
        ],
        [best if best > -np.inf else None for best in highs("highs-ipm")()],
    )


def _with(num_budgets: int) -> Callable[[Workload, Settings], Row]:
    return lambda work, settings: constrained(work, settings, num_budgets)


ROWS = {
    "constrained/one": on(_with(1), garnets, 1024, 16, 4, 4),
    "constrained/three": on(_with(3), garnets, 1024, 16, 4, 4),
    "constrained/large": on(_with(3), garnets, 1, 500, 5, 10),
}
