"""The policy with the highest expected discounted return."""

import functools
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core import iteration, lanes, ties
from jaxmdp.core.batching import over_batch, scheduled
from jaxmdp.core.implicit import Equation, FixedPoint
from jaxmdp.core.iteration import NO_LIMIT, Method
from jaxmdp.core.process import Discounting, Rewards, default_rtol
from jaxmdp.core.transitions import Transitions
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, as_process, require_discounted, signed
from jaxmdp.solvers.solution import Solution, Status


def solve(
    mdp: MDP,
    *,
    method: Method = "auto",
    rtol: Any = None,
    max_iterations: Any = None,
    warm_start: Any = None,
) -> Solution:
    """Finds optimal values and actions: `v[s] = max_a reward[s, a] + discount * P[s, a] . v`.

    Values, Q-values and advantages are differentiable in the model, through the returned policy.

    Args:
        mdp: A model or a batch of them, with a discount below 1.
        method: `"value_iteration"`, `"policy_iteration"`, `"modified_policy_iteration"`, or
            `"auto"`, which sweeps while that converges quickly and then takes exact steps.
        rtol: The largest error allowed in the values and in what the policy earns, relative to
            the largest absolute value. By default 1e-5 in float32 and 1e-10 in float64.
        max_iterations: A limit on `Solution.iterations`. By default there is none.
        warm_start: `[S]` values to start from, or the `Solution` of a similar model.

    >>> import jaxmdp
    >>> solution = solve(jaxmdp.problems.forest(discount=0.9))
    >>> print(solution.values.round(2), solution.actions, solution.converged)
    [26.24 29.48 33.48] [0 0 0] True
    """
    if method not in typing.get_args(Method):
        raise ValueError(f"method is {method!r}, but must be one of {typing.get_args(Method)}.")
    require_discounted(mdp)
    if rtol is not None:
        rtol = inputs.scalar("rtol", rtol, 0).astype(mdp.dtype)
    if max_iterations is not None:
        max_iterations = inputs.scalar("max_iterations", max_iterations, 1).astype(np.float32)
    if warm_start is not None:
        warm_start = _starting_values(mdp, warm_start)
    return _solve_batch(mdp, method, rtol, max_iterations, warm_start)


def _starting_values(mdp: MDP, warm_start: Any) -> Array:
    values = warm_start.values if isinstance(warm_start, Solution) else warm_start
    values = inputs.bounded("warm_start", values)
    values = inputs.with_batch("warm_start", values, mdp.batch_shape, (mdp.num_states,))
    return inputs.on_device("warm_start", values, mdp.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _solve_batch(
    mdp: MDP, method: Method, rtol: Array | None, limit: Array | None, warm_start: Array | None
) -> Solution:
    rtol = jnp.asarray(default_rtol(mdp.dtype) if rtol is None else rtol, mdp.dtype)
    limit = jnp.minimum(jnp.float32(jnp.inf if limit is None else limit), NO_LIMIT)

    def one(mdp: MDP, warm_start: Array | None) -> Solution:
        process = as_process(mdp)
        valid = mdp._valid & (process.discounting.leak > 0) & (rtol >= 0) & (limit >= 1)
        if warm_start is not None:
            valid &= jnp.isfinite(warm_start).all()
            warm_start = signed(mdp, warm_start)
        # A NaN tolerance stops a lane at once.
        options = rtol * nan_unless(valid), limit.astype(jnp.int32), warm_start
        gain, solution = _KERNELS[method](*lax.stop_gradient((*process, *options)))
        point = FixedPoint(gain, solution.values, solution.advantages)
        values, advantages = Equation(process, solution.actions).solve(point)
        return Solution(
            values=signed(mdp, values) * nan_unless(valid),
            q_values=signed(mdp, values[:, None] + advantages) * nan_unless(valid),
            advantages=signed(mdp, advantages) * nan_unless(valid),
            actions=jnp.where(valid, solution.actions, -1),
            optimal_actions=solution.optimal_actions & valid,
            error_bound=solution.error_bound * nan_unless(valid),
            iterations=solution.iterations,
            status=jnp.where(valid, solution.status, Status.INVALID.value),
        )

    return over_batch(one, len(mdp.batch_shape))(mdp, warm_start)


def _solve_lanes(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    rtol: Array,
    limit: Array,
    warm_start: Array | None,
    *,
    num_lanes: int,
    method: Method,
) -> tuple[Float[Array, "L"], Solution]:
    """The gain, and a solution whose values are deviations from `gain / leak`."""
    loop, start = iteration.begin(
        transitions, rewards, discounting, num_lanes, rtol, limit, warm_start
    )
    progress = iteration.run(loop, start, method)
    bellman, bank, estimate, leak = loop.bellman, progress.bank, progress.estimate, discounting.leak
    gain, deviation = bank.total(estimate)
    advantages = lanes.stored(estimate.q_values - lanes.best(estimate.q_values)[:, None])
    eps = jnp.finfo(leak.dtype).eps

    def reach(rounding: Array) -> Array:
        """The most that `rounding` can move the best Q-value of any state."""
        return lanes.peak(lanes.best(jnp.where(jnp.isneginf(advantages), 0, advantages + rounding)))

    # The bound also covers rounding the inputs to this float type (the discount only to float64),
    # and rounding the outputs.
    size = jnp.abs(gain) / leak + lanes.peak(deviation)
    per_step = estimate.error + reach(bank.rounding + eps * jnp.abs(rewards.mean)) + 2**-53 * size
    error_bound = per_step / leak + 4 * eps * size
    error_bound = jnp.where(jnp.isnan(error_bound), jnp.inf, error_bound)

    # Rounding beyond the rewards' scale comes from prohibitive penalties, which other states avoid.
    noise = estimate.error + jnp.minimum(reach(bank.rounding), rtol * bellman.reward_scale)
    noise = jnp.where(estimate.accurate, noise, 0)
    # Only a cold start shows how quickly a model mixes, and only exact steps leave a probe.
    has_probe = warm_start is None and method in ("auto", "policy_iteration")
    gaps = -advantages - bank.rounding - lanes.under(estimate.actions, bank.rounding)[:, None]
    optimal = ties.tied(bellman, estimate, gaps, noise, progress.probe if has_probe else None)

    # Banking rounds each reward relative to the change in value over a step. Those changes are
    # a martingale's, so over `1 / leak` steps they add up to `1 / sqrt(leak)` values at most.
    attainable = eps * jnp.where(bank.refined, 4 + 0.5 / jnp.sqrt(leak), 4)
    scale = lanes.peak(gain / leak + deviation)
    converged = (rtol >= attainable) | (2 * error_bound <= rtol * scale)
    converged &= estimate.accurate & jnp.isfinite(size)
    out_of_time = ~estimate.accurate & (progress.iterations >= limit)
    failure = jnp.where(out_of_time, Status.MAX_ITERATIONS.value, Status.PRECISION_LIMIT.value)
    return gain, Solution(
        values=deviation,
        q_values=deviation[:, None] + advantages,
        advantages=advantages,
        actions=estimate.actions,
        optimal_actions=optimal,
        error_bound=error_bound,
        iterations=progress.iterations,
        status=jnp.where(converged, Status.CONVERGED.value, failure).astype(jnp.int32),
    )


_KERNELS = {
    method: scheduled(functools.partial(_solve_lanes, method=method), sweeps=True)
    for method in typing.get_args(Method)
}
