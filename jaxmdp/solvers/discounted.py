"""The policy with the highest expected discounted return."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmdp.core.iteration.choice import Method
from jaxmdp.core.iteration.greedy import Maximum
from jaxmdp.core.linear.implicit import Equation, FixedPoint
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.undiscounted import limit
from jaxmdp.model import MDP, as_process, may_be_undiscounted, require_model, signed
from jaxmdp.solvers import newton, undiscounted
from jaxmdp.solvers.solution import Solution


def solve(
    mdp: MDP,
    *,
    method: Method = "auto",
    rtol: Any = None,
    max_iterations: Any = None,
    warm_start: Any = None,
    progress: bool = False,
) -> Solution:
    """Finds optimal values and actions: `v[s] = max_a reward[s, a] + discount * P[s, a] . v`.

    Values, Q-values and advantages are differentiable in the model, through the returned policy.
    Discount 1 means the limit as the discount rises, which may be infinite in some states.

    Args:
        mdp: A model or a batch of them.
        method: `"value_iteration"`, `"policy_iteration"`, `"modified_policy_iteration"`, or
            `"auto"`, which sweeps while that converges quickly and then takes exact steps.
        rtol: The largest error allowed in the values and in what the policy earns, relative to
            the largest absolute value. By default 1e-5 in float32 and 1e-10 in float64.
        max_iterations: A limit on `Solution.iterations`. By default there is none.
        warm_start: `[S]` values to start from, or the `Solution` of a similar model.
        progress: Shows a progress bar, which needs tqdm.

    >>> import jaxmdp
    >>> solution = solve(jaxmdp.problems.forest(discount=0.9))
    >>> print(solution.values.round(2), solution.actions, solution.converged)
    [26.24 29.48 33.48] [0 0 0] True
    """
    require_model(mdp)
    up_to_one = may_be_undiscounted(mdp)
    limits, warm_start = newton.options(mdp, method, rtol, max_iterations, warm_start, progress)
    return _solve_batch(mdp, up_to_one, method, limits, warm_start)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _solve_batch(
    mdp: MDP, up_to_one: bool, method: Method, limits: newton.Limits, warm_start: Array | None
) -> Solution:
    def one(mdp: MDP, warm_start: Array | None) -> Solution:
        warm_start = None if warm_start is None else signed(mdp, warm_start)
        return (_up_to_one if up_to_one else _below_one)(mdp, method, limits, warm_start)

    return over_batch(one, len(mdp.batch_shape))(mdp, warm_start)


def _below_one(
    mdp: MDP, method: Method, limits: newton.Limits, warm_start: Array | None
) -> Solution:
    process = as_process(mdp)
    optimum = newton.settle(process, Maximum(), method, limits, warm_start, mdp._valid)
    point = FixedPoint(optimum.gain, optimum.deviation, optimum.advantages)
    return optimum.solution(mdp, *Equation(process, optimum.actions).solve(point))


def _up_to_one(
    mdp: MDP, method: Method, limits: newton.Limits, warm_start: Array | None
) -> Solution:
    process = as_process(mdp)
    applies = process.discounting.leak == 0
    near = undiscounted.approach(
        process, Maximum(), applies, method, limits, warm_start, mdp._valid
    )
    best = undiscounted.finish(process, applies, limits, near)
    equation = Equation(process, jnp.where(applies, best.actions, near.actions))
    point = FixedPoint(near.gain, near.deviation, near.advantages)
    tables = limit.tables(equation, best.long_run, point)
    return undiscounted.solution(mdp, applies, best, near, tables)
