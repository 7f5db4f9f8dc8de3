"""What hard and soft solving share: their options, one iteration, and the verdict on it."""

import functools
import math
import typing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.iteration import choice, methods, rounds, ties
from jaxmdp.core.iteration.choice import Method
from jaxmdp.core.iteration.greedy import Greedy, Softmax
from jaxmdp.core.iteration.methods import NO_LIMIT, Progress
from jaxmdp.core.process import Discounting, Process, Rewards, default_rtol
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.transitions import Transitions
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, may_be_undiscounted, require_model, signed
from jaxmdp.solvers.solution import Solution, Status, status_of


class Limits(NamedTuple):
    """When to stop. Every member of a batch has the same."""

    rtol: Float[Any, ""]
    iterations: Float[Any, ""]
    bar: tuple[()] | None = None  # present if progress is shown, so that `jit` can tell

    @property
    def allowed(self) -> Int[Array, ""]:
        return jnp.minimum(self.iterations, NO_LIMIT).astype(jnp.int32)

    def rtol_if(self, valid: Bool[Array, ""]) -> Float[Array, ""]:
        """The tolerance, or NaN, which stops a lane at once as `INVALID`."""
        valid &= (self.rtol >= 0) & (self.iterations >= 1)
        return lax.stop_gradient(self.rtol) * nan_unless(valid)


_KEPT_LIMITS: dict[np.dtype, Limits] = {}


class Optimum(NamedTuple):
    """Values `gain / leak + deviation`, and the rest of a `Solution`, without derivatives."""

    gain: Float[Array, "..."]
    deviation: Float[Array, "S ..."]
    advantages: Float[Array, "S A ..."]
    log_policy: Float[Array, "S A ..."] | None  # for a soft greedy step
    actions: Int[Array, "S ..."]
    optimal_actions: Bool[Array, "S A ..."]
    error_bound: Float[Array, "..."]
    iterations: Int[Array, "..."]
    status: Int[Array, "..."]

    def values(self, process: Process) -> Float[Array, "S"]:
        return self.gain / process.discounting.leak + self.deviation

    def promised(self, values: Array, rtol: Array | float) -> Float[Array, ""]:
        """The error that the status allows in these `values`, often far less than the bound."""
        converged = self.status == Status.CONVERGED.value
        return jnp.where(converged, rtol * jnp.abs(values).max(), jnp.inf)

    def solution(self, mdp: MDP, values: Array, q_values: Array, advantages: Array) -> Solution:
        """The result in the model's own units, given its tables with their derivatives."""
        valid = self.status != Status.INVALID.value
        return Solution(
            values=signed(mdp, values) * nan_unless(valid),
            q_values=signed(mdp, q_values) * nan_unless(valid),
            advantages=signed(mdp, advantages) * nan_unless(valid),
            actions=jnp.where(valid, self.actions, -1),
            optimal_actions=self.optimal_actions & valid,
            error_bound=self.error_bound * nan_unless(valid),
            iterations=self.iterations,
            status=self.status,
        )


def require_discounting(mdp: MDP, function: str) -> None:
    require_model(mdp)
    if not inputs.is_traced(mdp.discount, mdp._discount_rounding) and may_be_undiscounted(mdp):
        raise ValueError(f"discount is 1, but {function} needs less, such as 0.9999.")


def options(
    mdp: MDP,
    method: Method,
    rtol: Any,
    max_iterations: Any,
    warm_start: Any,
    progress: bool = False,
) -> tuple[Limits, Float[Array, "*batch S"] | None]:
    """Checks a solver's options, and gives its limits and starting values."""
    if method not in typing.get_args(Method):
        raise ValueError(f"method is {method!r}, but must be one of {typing.get_args(Method)}.")
    limits = _default_limits(mdp)
    if rtol is not None:
        limits = limits._replace(rtol=inputs.scalar("rtol", rtol, 0).astype(mdp.dtype))
    if max_iterations is not None:
        limit = inputs.scalar("max_iterations", max_iterations, 1)
        limits = limits._replace(iterations=limit.astype(np.float32))
    if warm_start is not None:
        if isinstance(warm_start, Solution):
            warm_start = jnp.where(jnp.isinf(warm_start.values), 0, warm_start.values)
        values = inputs.bounded("warm_start", warm_start)
        values = inputs.with_batch("warm_start", values, mdp.batch_shape, (mdp.num_states,))
        warm_start = inputs.on_device("warm_start", values, mdp.dtype)
    return limits._replace(bar=()) if progress else limits, warm_start


def _default_limits(mdp: MDP) -> Limits:
    limits = Limits(mdp.dtype.type(default_rtol(mdp.dtype)), np.float32(NO_LIMIT))
    if inputs.is_traced(mdp._valid):
        return limits
    # Sending them to the device takes as long as solving a tiny model, so they are kept there.
    if mdp.dtype not in _KEPT_LIMITS or _KEPT_LIMITS[mdp.dtype].rtol.is_deleted():
        with jax.ensure_compile_time_eval():
            _KEPT_LIMITS[mdp.dtype] = jax.device_put(limits)
    return _KEPT_LIMITS[mdp.dtype]


def settle(
    process: Process,
    greedy: Greedy,
    method: Method,
    limits: Limits,
    warm_start: Float[Array, "S"] | None,
    valid: Bool[Array, ""],
) -> Optimum:
    """Solves one discounted model, from `warm_start` in rewards. Does no work unless `valid`."""
    valid &= process.discounting.leak > 0
    if warm_start is not None:
        valid &= jnp.isfinite(warm_start).all()
    rtol, limit = limits.rtol_if(valid), limits.allowed
    process, greedy, start = lax.stop_gradient((process, greedy, warm_start))
    finished = (
        None if limits.bar is None else rounds.run(process, greedy, rtol, limit, start, method)
    )
    return _KERNELS[method](*process, greedy, rtol, limit, start, finished)


def solve_lanes(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    greedy: Greedy,
    rtol: Array,
    limit: Array,
    warm_start: Array | None,
    finished: Progress | None,
    *,
    num_lanes: int,
    method: Method,
) -> Optimum:
    loop, start = methods.begin(
        transitions, rewards, discounting, num_lanes, rtol, limit, warm_start, greedy
    )
    progress = choice.run(loop, start, method) if finished is None else finished
    bellman, bank, estimate, leak = loop.bellman, progress.bank, progress.estimate, discounting.leak
    gain, deviation = bank.total(estimate)
    advantages = lanes.stored(greedy.advantages(estimate.q_values))
    scores = greedy.scores(estimate.q_values)
    actions, gaps = lanes.best_actions(scores), lanes.best(scores)[:, None] - scores
    eps = jnp.finfo(leak.dtype).eps

    # Actions this far behind the best have no say in a value.
    depth: Array | float = 0.0
    temperature: Array | float = 0.0
    log_policy, greedy_noise, greedy_rtol = None, jnp.zeros_like(leak), 0.0
    if isinstance(greedy, Softmax) and estimate.choice is not None:
        temperature = lanes.peak(greedy.temperature)
        depth = -2 * math.log(eps) * greedy.temperature[:, None]
        _, log_policy = greedy.values_and_log_policy(estimate.q_values)
        greedy_noise = 4 * lanes.peak(estimate.choice.rounding)
        greedy_rtol = 2 * greedy.rounding(gaps)

    def reach(rounding: Array) -> Array:
        """The most that `rounding` of the Q-values can move the value of any state."""
        behind = jnp.maximum(gaps - depth, 0)
        return lanes.peak(lanes.best(jnp.where(jnp.isposinf(gaps), 0, rounding - behind)))

    # The bound also covers rounding the inputs to this float type (the discount only to float64),
    # and rounding the outputs.
    size = jnp.abs(gain) / leak + lanes.peak(deviation)
    per_step = estimate.error + reach(bank.rounding + eps * jnp.abs(rewards.mean)) + 2**-53 * size
    error_bound = (per_step + greedy_noise) / leak + 4 * eps * size
    faint = rewards.too_faint(transitions.num_terms, temperature)
    error_bound = jnp.where(jnp.isnan(error_bound) | faint, jnp.inf, error_bound)

    # Rounding beyond the rewards' scale comes from prohibitive penalties, which other states avoid.
    noise = estimate.error + jnp.minimum(reach(bank.rounding), rtol * bellman.reward_scale)
    noise = jnp.where(estimate.accurate, noise + greedy_noise, 0)
    # Only a cold start shows how quickly a model mixes, and only exact steps leave a probe.
    has_probe = warm_start is None and finished is None and method in ("auto", "policy_iteration")
    sure_gaps = gaps - bank.rounding - lanes.under(actions, bank.rounding)[:, None]
    optimal = ties.tied(bellman, estimate, sure_gaps, noise, progress.probe if has_probe else None)

    # Banking rounds each reward relative to the change in value over a step. Those changes are
    # a martingale's, so over `1 / leak` steps they add up to `1 / sqrt(leak)` values at most.
    attainable = eps * jnp.where(bank.refined, 4 + 0.5 / jnp.sqrt(leak), 4) + greedy_rtol
    scale = lanes.peak(gain / leak + deviation)
    converged = (rtol >= attainable) | (2 * error_bound <= rtol * scale)
    converged &= estimate.accurate & jnp.isfinite(size) & ~faint
    out_of_time = ~estimate.accurate & (progress.iterations >= limit)
    return Optimum(
        gain=gain,
        deviation=deviation,
        advantages=advantages,
        log_policy=log_policy,
        actions=actions,
        optimal_actions=optimal,
        error_bound=error_bound,
        iterations=progress.iterations,
        status=jnp.where(jnp.isnan(rtol), Status.INVALID.value, status_of(converged, out_of_time)),
    )


_KERNELS = {
    method: scheduled(functools.partial(solve_lanes, method=method), sweeps=True, by_state=True)
    for method in typing.get_args(Method)
}
