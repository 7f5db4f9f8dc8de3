"""The linear programme over occupancies, for one model, solved by SciPy's HiGHS."""

import numpy as np
import scipy.optimize
import scipy.sparse

from tests import reference


def occupancy(transition, discount, initial, policy, terminal=False):
    going = ~np.broadcast_to(terminal, len(initial))
    chain, policy = reference.chain(transition, policy)
    visits = np.linalg.solve(np.eye(len(chain)) - discount * (chain * going[:, None]).T, initial)
    return (visits * going)[:, None] * policy


def programme(transition, reward, discount, initial, costs, budgets, used=True):
    """Arguments for `linprog`. A state with no `used` action is terminal."""
    used = np.broadcast_to(used, reward.shape)
    outflow = np.eye(len(used))[:, None] - discount * reference.distribution(transition)
    going, limited = used.any(1), np.isfinite(budgets)
    return {
        "c": -np.float64(reward)[used],
        "A_ub": np.float64(costs)[limited][:, used],
        "b_ub": np.float64(budgets)[limited],
        "A_eq": scipy.sparse.csc_array(outflow[used][:, going].T),
        "b_eq": np.float64(initial)[going],
    }


def optimum(*problem):
    """The best return and the finite budgets' multipliers, or None if there is no such policy."""
    options = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = scipy.optimize.linprog(**programme(*problem), options=options)
    assert result.success or "infeasible" in result.message.lower()
    return (-result.fun, -result.ineqlin.marginals) if result.success else None
