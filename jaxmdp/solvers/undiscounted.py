"""What discount 1 and average reward share: the policy with the best gain and then the best bias.

A discounted solve gets close cheaply, and exact steps without discounting finish the job.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration.choice import Method
from jaxmdp.core.iteration.greedy import Greedy, Maximum
from jaxmdp.core.process import Discounting, Process, Rewards, default_rtol
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.gate import if_any_needs, if_needed, only_if_needed
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.undiscounted import bias_iteration, detours
from jaxmdp.core.undiscounted.expansion import LongRun
from jaxmdp.core.undiscounted.shortcut import ending, endless, screened
from jaxmdp.core.undiscounted.shortcut.trials import Trial
from jaxmdp.model import MDP
from jaxmdp.solvers import newton
from jaxmdp.solvers.solution import Solution, Status, status_of

# The smallest leak that discounted solving is built for, and one that sweeps alone can afford.
_LEAK, _LEAK_FOR_SWEEPS = 1e-4, 1e-2
# The relative accuracy that exact steps can be trusted for, in units of `eps`.
_ATTAINABLE = 32

_confirm_ending = scheduled(ending.confirm, by_state=True)
_optimise = scheduled(bias_iteration.optimise, by_state=True)
_escaping = scheduled(detours.escaping, by_state=True)


class Best(NamedTuple):
    """One model's optimum, without derivatives."""

    long_run: LongRun
    actions: Int[Array, "S"]
    optimal_actions: Bool[Array, "S A"]
    gain_bound: Float[Array, ""]
    bias_bound: Float[Array, ""]  # for the states without a gain
    iterations: Int[Array, ""]
    status: Int[Array, ""]
    blurred: Bool[Array, ""]  # whether rounding has spoiled the bias, which `status` ignores


class _Start(NamedTuple):
    """Where the exact steps begin."""

    actions: Int[Array, "S ..."]
    iterations: Int[Array, "..."]
    status: Int[Array, "..."]

    @classmethod
    def of(cls, optimum: newton.Optimum) -> _Start:
        return cls(optimum.actions, optimum.iterations, optimum.status)


def approach(
    process: Process,
    greedy: Greedy,
    applies: Bool[Array, ""],
    method: Method,
    limits: newton.Limits,
    warm_start: Float[Array, "S"] | None,
    valid: Bool[Array, ""],
) -> newton.Optimum:
    """Solves a model at a discount just below 1 if that `applies`, and otherwise at its own."""
    leak = _LEAK if method in ("auto", "policy_iteration") else _LEAK_FOR_SWEEPS
    process = process._replace(discounting=_nearby(process.discounting, applies, leak))
    return newton.settle(process, greedy, method, limits, warm_start, valid)


def _nearby(discounting: Discounting, applies: Array | bool, leak: float) -> Discounting:
    return discounting._replace(
        discount=jnp.where(applies, 1 - leak, discounting.discount),
        leak=jnp.where(applies, leak, discounting.leak),
    )


def best_on_average(process: Process, limits: newton.Limits, valid: Bool[Array, ""]) -> Best:
    """`approach` and `finish`, but with the shortcut for chains that mix, as most then do."""
    process, limits = lax.stop_gradient((process, limits))
    start, trial = _approach_and_confirm(*process, limits.rtol_if(valid), limits.allowed)
    return _after(trial, process, start.status != Status.INVALID.value, limits, start)


@functools.partial(scheduled, sweeps=True, by_state=True)
def _approach_and_confirm(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    rtol: Float[Array, "L"],
    limit: Int[Array, "L"],
    *,
    num_lanes: int,
) -> tuple[_Start, Trial]:
    """One kernel, so that a CPU brings each model into its cache once."""
    model, valid = (transitions, rewards, discounting.terminal), ~jnp.isnan(rtol)

    def from_discounted() -> tuple[_Start, Trial]:
        nearby = transitions, rewards, _nearby(discounting, True, _LEAK), Maximum(), rtol, limit
        near = newton.solve_lanes(*nearby, None, None, num_lanes=num_lanes, method="auto")
        start = lanes.stored(lanes.widen(_Start.of(near), num_lanes))
        steps = steps_left(valid, limit, start.iterations)
        return start, endless.confirm(*model, start.actions, steps, num_lanes=num_lanes)

    if not screened.suits(transitions, num_lanes):
        return from_discounted()
    trial = screened.solve(transitions, *model[1:], jnp.where(valid, limit, 0))
    start = _Start(
        trial.actions, jnp.ones_like(limit), jnp.full_like(limit, Status.CONVERGED.value)
    )
    return lanes.replace(~trial.verdict.holds, from_discounted, (start, trial))


def finish(
    process: Process,
    applies: Bool[Array, ""],
    limits: newton.Limits,
    start: newton.Optimum,
) -> Best:
    """Improves on `start` until it is optimal. Earns zeros, for no work, unless that `applies`."""
    process, limits, start = lax.stop_gradient((process, limits, start))
    long_run = LongRun.zeros(process.rewards.mean)
    zero, none = long_run.gain[0], long_run.excess != 0
    skipped = Best(
        long_run, start.actions, none, zero, zero, start.iterations, start.status, none[0, 0]
    )
    wanted = applies & (start.status != Status.INVALID.value)

    def improve() -> Best:
        transition, rewards, discounting = process
        steps = steps_left(wanted, limits.allowed, start.iterations)
        trial = _confirm_ending(transition, rewards, discounting.terminal, start.actions, steps)
        return _after(trial, process, wanted, limits, _Start.of(start))

    return if_any_needs(wanted, improve, skipped)


def steps_left(
    wanted: Array, limit: Int[Array, "..."], spent: Int[Array, "..."]
) -> Int[Array, "..."]:
    # Evaluating the last policy is no further backup, so it is never cut.
    return jnp.where(wanted, jnp.maximum(limit - spent, 0) + 1, 0)


def solution(
    mdp: MDP, applies: Bool[Array, ""], best: Best, near: newton.Optimum, tables: tuple[Array, ...]
) -> Solution:
    """The result in the model's own units: `best` if discount 1 `applies`, and otherwise `near`.

    `tables` holds the values, Q-values and advantages, with their derivatives.
    """
    unbounded = (best.status == Status.CONVERGED.value) & (best.long_run.gain != 0).any()
    at_one = near._replace(
        actions=best.actions,
        optimal_actions=best.optimal_actions,
        error_bound=best.bias_bound,
        iterations=best.iterations,
        status=jnp.where(unbounded, Status.UNBOUNDED.value, best.status),
    )
    return lanes.select(applies, at_one, near).solution(mdp, *tables)


def _after(
    trial: Trial,
    process: Process,
    wanted: Bool[Array, ""],
    limits: newton.Limits,
    start: _Start,
) -> Best:
    """Takes the policy that a shortcut has confirmed. Only members without one go on."""
    found = trial.verdict
    confirmed = Best(
        long_run=found.long_run(process.discounting.terminal),
        actions=trial.actions,
        optimal_actions=found.tied,
        gain_bound=found.gain_error,
        bias_bound=found.bias_error,
        iterations=start.iterations + trial.steps - 1,
        status=jnp.where(wanted, Status.CONVERGED.value, start.status),
        blurred=jnp.zeros_like(found.holds),
    )
    needed = wanted & ~(found.holds & (limits.rtol >= default_rtol(limits.rtol.dtype)))
    return _carefully(needed, (process, needed, limits, start), confirmed)


@only_if_needed
def _carefully(
    process: Process, wanted: Bool[Array, ""], limits: newton.Limits, start: _Start
) -> Best:
    transition, rewards, discounting = process
    steps = steps_left(wanted, limits.allowed, start.iterations)
    found = _optimise(transition, rewards, discounting.terminal, start.actions, steps)
    sure = found.lasting | found.passing
    doubtful = (found.tied & ~sure).any(1)
    escapes = if_needed(
        doubtful.any(),
        lambda: _escaping(transition, discounting.terminal, found.tied, found.lasting, doubtful),
        sure,
    )

    long_run = found.long_run
    bias_bound = lanes.peak(jnp.where(long_run.gain == 0, found.error, 0))
    precise = limits.rtol >= _ATTAINABLE * jnp.finfo(bias_bound.dtype).eps
    precise |= bias_bound <= limits.rtol * lanes.peak(
        jnp.where(long_run.gain == 0, long_run.bias, 0)
    )
    iterations = start.iterations + found.steps - 1
    out_of_time = ~found.finished & (iterations >= limits.allowed)
    return Best(
        long_run=long_run,
        actions=found.actions,
        optimal_actions=sure | escapes,
        gain_bound=jnp.where(found.accurate, found.gain_error, jnp.inf),
        bias_bound=jnp.where(found.accurate, bias_bound, jnp.inf),
        iterations=iterations,
        status=status_of(found.accurate & precise, out_of_time),
        blurred=found.blurred,
    )
