"""The policy with the highest expected return plus entropy."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.iteration.choice import Method
from jaxmdp.core.iteration.greedy import Softmax
from jaxmdp.core.linear.implicit import Equation
from jaxmdp.core.linear.soft_implicit import SoftPoint, differentiable
from jaxmdp.core.process import Process
from jaxmdp.core.scheduling.batching import over_batch, scheduled
from jaxmdp.core.scheduling.gate import if_needed
from jaxmdp.core.undiscounted import limit, soft_iteration
from jaxmdp.core.undiscounted.soft_iteration import SoftOptimum
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, may_be_undiscounted, require_model, signed
from jaxmdp.solvers import newton, undiscounted
from jaxmdp.solvers.priors import as_prior, as_soft_process
from jaxmdp.solvers.solution import SoftSolution, Status, status_of

_optimise = scheduled(soft_iteration.optimise, by_state=True)


def solve_soft(
    mdp: MDP,
    temperature: Any,
    *,
    prior: Any = None,
    method: Method = "auto",
    rtol: Any = None,
    max_iterations: Any = None,
    warm_start: Any = None,
    progress: bool = False,
) -> SoftSolution:
    """Finds the entropy-regularised optimum: `v[s] = temperature * logsumexp(q[s] / temperature)`.

    For costs that is `-temperature * logsumexp(-q[s] / temperature)`. Values, Q-values, advantages
    and `log_policy` are differentiable in the model, the temperature and the prior, to any order.

    Args:
        mdp: A model or a batch of them.
        temperature: At least 0, for all members or for each. 0 gives the hard maximum.
        prior: `[S, A]` weights of the terms in the sum, by default 1. With a policy here, the
            penalty is the Kullback-Leibler divergence from it. A weight of 0 forbids an action.
        method: As for `solve`, like the options that follow. Policy iteration is Newton's method.
        rtol: The largest error allowed, relative to the largest absolute value.
        max_iterations: A limit on `Solution.iterations`. By default there is none.
        warm_start: `[S]` values to start from, or the `Solution` of a similar model.
        progress: Shows a progress bar, which needs tqdm.

    >>> import jaxmdp
    >>> solution = solve_soft(jaxmdp.problems.forest(discount=0.9), temperature=2.0)
    >>> print(f"{solution.policy[0, 0]:.2f}", solution.converged)
    0.75 True
    """
    require_model(mdp)
    up_to_one = may_be_undiscounted(mdp)
    limits, warm_start = newton.options(mdp, method, rtol, max_iterations, warm_start, progress)
    temperature = inputs.bounded("temperature", temperature, 0)
    may_be_cold = up_to_one and (
        inputs.is_traced(temperature) or not np.all(inputs.on_host(temperature))
    )
    temperature = inputs.with_batch("temperature", temperature, mdp.batch_shape, ())
    temperature = inputs.on_device("temperature", temperature, mdp.dtype)
    cases = _Cases(up_to_one, may_be_cold)
    return _solve_batch(mdp, cases, method, limits, temperature, as_prior(mdp, prior), warm_start)


class _Cases(NamedTuple):
    """What code has to be compiled for."""

    undiscounted: bool
    cold: bool  # temperature 0, which differs only at discount 1


@functools.partial(jax.jit, static_argnums=(1, 2))
def _solve_batch(
    mdp: MDP, cases: _Cases, method: Method, limits: newton.Limits, *args: Any
) -> SoftSolution:
    def one(
        mdp: MDP, temperature: Array, prior: Array | None, warm_start: Array | None
    ) -> SoftSolution:
        process, softmax, valid = as_soft_process(mdp, temperature, prior)
        options = method, limits, None if warm_start is None else signed(mdp, warm_start), valid
        if not cases.undiscounted:
            return _below_one(mdp, process, softmax, newton.settle(process, softmax, *options))
        applies = process.discounting.leak == 0
        near = undiscounted.approach(process, softmax, applies, *options)
        return _up_to_one(mdp, process, softmax, near, limits, cases.cold)

    return over_batch(one, len(mdp.batch_shape))(mdp, *args)


def _point(optimum: newton.Optimum) -> SoftPoint:
    assert optimum.log_policy is not None
    return SoftPoint(optimum.gain, optimum.deviation, optimum.advantages, optimum.log_policy)


def _below_one(
    mdp: MDP, process: Process, softmax: Softmax, optimum: newton.Optimum
) -> SoftSolution:
    point = differentiable(Equation(process, optimum.actions), softmax, _point(optimum))
    values = point.gain / process.discounting.leak + point.deviation
    log_policy = point.log_policy * nan_unless(optimum.status != Status.INVALID.value)
    solution = optimum.solution(mdp, values, values[:, None] + point.advantages, point.advantages)
    return SoftSolution(**vars(solution), log_policy=log_policy)


def _up_to_one(
    mdp: MDP,
    process: Process,
    softmax: Softmax,
    near: newton.Optimum,
    limits: newton.Limits,
    may_be_cold: bool,
) -> SoftSolution:
    applies, cold = process.discounting.leak == 0, (softmax.temperature == 0).all()
    cold &= may_be_cold
    best, log_policy = _finish(process, softmax, applies & ~cold, limits, near)
    if may_be_cold:
        # Mixing tied actions could idle for ever, so the hard solver picks among them.
        hard = undiscounted.finish(process, applies & cold, limits, near)
        certain = jnp.log(jax.nn.one_hot(hard.actions, mdp.num_actions, dtype=mdp.dtype))
        best, log_policy = lanes.select(cold, (hard, certain), (best, log_policy))

    earned, available = best.long_run, ~jnp.isneginf(process.rewards.mean)
    excess = jnp.where(available, earned.excess, -jnp.inf)
    point = SoftPoint(jnp.zeros_like(near.gain), earned.bias, excess, log_policy)
    equation = limit.at_limit(Equation(process, near.actions), earned)
    point = differentiable(equation, softmax, lanes.select(applies, point, _point(near)))
    values = point.gain / equation.process.discounting.leak + point.deviation
    finite = values, values[:, None] + point.advantages, point.advantages
    tables = limit.with_infinities(earned, available, *finite)
    solution = undiscounted.solution(mdp, applies, best, near, tables)
    log_policy = point.log_policy * nan_unless(near.status != Status.INVALID.value)
    return SoftSolution(**vars(solution), log_policy=log_policy)


def _finish(
    process: Process, softmax: Softmax, applies: Array, limits: newton.Limits, start: newton.Optimum
) -> tuple[undiscounted.Best, Float[Array, "S A"]]:
    """`undiscounted.finish` for the soft maximum, and the log policy."""
    (transition, rewards, discounting), softmax = lax.stop_gradient((process, softmax))
    valid = start.status != Status.INVALID.value
    steps = undiscounted.steps_left(applies & valid, limits.allowed, start.iterations)
    problem = transition, rewards, discounting.terminal, softmax, start.advantages, steps
    found = if_needed(steps > 0, lambda: _optimise(*problem), SoftOptimum.zeros(rewards.mean))

    earned, iterations = found.long_run, start.iterations + found.steps - 1
    scale = lanes.peak(jnp.where(earned.gain == 0, earned.bias, 0))
    precise = limits.rtol >= 4 * softmax.rounding(rewards.mean)
    precise |= found.error_bound <= limits.rtol * scale
    status = status_of(found.accurate & precise, ~found.accurate & (iterations >= limits.allowed))
    gaps = (lanes.best(found.log_policy)[:, None] - found.log_policy) * softmax.temperature[:, None]
    best = undiscounted.Best(
        long_run=earned,
        actions=lanes.best_actions(found.log_policy),
        optimal_actions=gaps <= jnp.minimum(found.error_bound, limits.rtol * scale),
        gain_bound=lanes.peak(earned.gain_error),
        bias_bound=found.error_bound,
        iterations=iterations,
        status=jnp.where(valid, status, Status.INVALID.value),
        blurred=jnp.zeros_like(valid),
    )
    return best, found.log_policy
