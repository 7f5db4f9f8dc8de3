"""Value, policy and modified policy iteration, and the hybrid of them, over lanes.

Evaluating a policy is the case of one action. `estimate` decides when to stop.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes, series
from jaxmdp.core.estimate import Bank, Bellman, Estimate, open_bank, reward_scale
from jaxmdp.core.factors import LU, Inverse
from jaxmdp.core.process import Discounting, Rewards
from jaxmdp.core.transitions import Interleaved, Stacked, Transitions

Method = Literal["auto", "value_iteration", "policy_iteration", "modified_policy_iteration"]

NO_LIMIT = 2**31 - 2**16
_SWEEPS_PER_CHECK = 4
# Modified policy iteration evaluates a policy until the span has shrunk this much, or more as
# the policy settles, but for no longer than `_MAX_POLICY_SWEEPS`.
_PARTIAL_EVALUATION = 1 / 8
_MAX_POLICY_SWEEPS = 60


class Progress(NamedTuple):
    bank: Bank
    estimate: Estimate
    active: Bool[Array, "L"]
    iterations: Int[Array, "L"]
    record: Float[Array, "L"]  # the span when it last halved
    idle: Float[Array, "L"]  # steps since then
    horizon: Float[Array, "L"]  # over about how many steps residuals add up between states


@dataclasses.dataclass(frozen=True)
class _Iteration:
    bellman: Bellman
    max_iterations: Int[Array, "L"]
    patience: Float[Array, "L"]  # steps that the span may take to halve

    def unfinished(self, estimate: Estimate, iterations: Array) -> Array:
        solvable = jnp.isfinite(estimate.error + estimate.tolerance)
        return solvable & (estimate.error > estimate.tolerance) & (iterations < self.max_iterations)

    def advance(self, state: Progress, deviation: Array, backups: Array | int = 1) -> Progress:
        """Moves the active lanes to `deviation`."""
        deviation = jnp.where(state.active, deviation, state.estimate.deviation)
        estimate = self.bellman.assess(state.bank, deviation)
        iterations = state.iterations + jnp.where(state.active, backups, 0)
        halved = estimate.span < state.record / 2
        return state._replace(
            estimate=estimate,
            active=state.active & self.unfinished(estimate, iterations),
            iterations=iterations,
            record=jnp.where(halved, estimate.span, state.record),
            idle=jnp.where(halved, 0, state.idle + 1),
        )

    def bank_if_stalled(self, state: Progress) -> Progress:
        """Starts a round of refinement in the lanes that rounding has stopped."""
        stalled = state.active & (state.estimate.at_floor | (state.idle > self.patience))

        def deposit(state: Progress) -> Progress:
            helps = state.estimate.error < state.bank.error / 2
            bank = self.bellman.deposit(state.bank, state.estimate)
            estimate = self.bellman.assess(bank)
            fresh = state._replace(
                bank=bank,
                estimate=estimate,
                active=self.unfinished(estimate, state.iterations),
                record=estimate.span,
                idle=jnp.zeros_like(state.idle),
            )
            state = state._replace(active=state.active & ~stalled)
            return lanes.select(stalled & helps, fresh, state)

        return lanes.when(stalled, deposit, state)

    def sweep(self, state: Progress, count: int) -> Progress:
        """`count` steps of value iteration."""
        left = jnp.where(state.active, self.max_iterations - state.iterations, count).min()
        backups = jnp.minimum(left, count)
        gain = state.estimate.gain

        def backup(_: Array, deviation: Array) -> Array:
            return lanes.best(self.bellman.backup(state.bank, deviation)) - gain

        first = lanes.best(state.estimate.q_values) - gain
        deviation = lax.fori_loop(1, backups, backup, first)
        return self.advance(_after_sweeps(state, backups), deviation, backups)

    def value_iteration(self, state: Progress, budget: float) -> Progress:
        """Sweeps until done, or until more than `budget` further sweeps seem needed."""

        def step(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
            before = self.bank_if_stalled(carry[0])
            after = self.sweep(before, _SWEEPS_PER_CHECK)
            spans = before.estimate.span, after.estimate.span, after.estimate.goal
            return after, after.active & series.too_slow(*spans, _SWEEPS_PER_CHECK, budget)

        return _until_done_or_slow(step, state, budget)

    def modified_policy_iteration(self, state: Progress, budget: float) -> Progress:
        """Improves the policy and sweeps its chain, until done or slower than `budget`."""
        discount = self.bellman.discounting.state_discount
        first_span = state.estimate.span
        one_policy = state.estimate.q_values.shape[1] == 1

        def step(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
            state = self.bank_if_stalled(carry[0])
            span, goal = state.estimate.span, state.estimate.goal
            shrink = 0 if one_policy else jnp.minimum(_PARTIAL_EVALUATION, span / first_span)
            target = jnp.maximum(shrink * span, goal / 2)
            chain = self.bellman.transitions.under(state.estimate.actions)

            def slow(sum: series.Sum) -> Array:
                return series.too_slow(span, sum.size, goal, sum.num_terms, budget)

            def keep_going(sum: series.Sum) -> Array:
                wanted = state.active & (sum.size > target) & (sum.num_terms < _MAX_POLICY_SWEEPS)
                return wanted if budget == math.inf else wanted & ~(wanted & slow(sum)).any()

            correction = series.partial_sum(
                lambda term: discount * chain.expect(term)[:, 0],
                lanes.centre,
                state.estimate.residual,
                keep_going,
            )
            deviation = state.estimate.deviation + correction.total + correction.next_term
            state = self.advance(_after_sweeps(state, correction.num_terms), deviation)
            return state, state.active & (slow(correction) | (state.idle > 2))

        return _until_done_or_slow(step, state, budget)

    def policy_iteration(self, state: Progress, lookahead: int) -> Progress:
        """Evaluates greedy policies exactly, with `lookahead` cheap sweeps before each."""
        discounting = self.bellman.discounting

        def evaluate_exactly(state: Progress) -> Progress:
            actions = state.estimate.actions
            chain = self.bellman.transitions.under(actions)
            factors = chain.factor(discounting.state_discount, discounting.state_leak)

            def correct(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
                state, _ = carry
                estimate = state.estimate
                chosen = lanes.under(actions, estimate.q_values)
                correction = factors.solve(chosen - estimate.deviation - estimate.gain)
                state = self.bank_if_stalled(self.advance(state, estimate.deviation + correction))
                # The factors serve again while no action is better by enough to matter.
                q_values = state.estimate.q_values
                regret = (lanes.best(q_values) - lanes.under(actions, q_values)).max(0)
                outdated = state.active & (regret > state.estimate.goal / 2)
                return state, state.active.any() & ~outdated.any()

            horizon = jnp.maximum(state.horizon, _mixing_time(factors, discounting))
            state = state._replace(horizon=jnp.where(state.active, horizon, state.horizon))
            return lax.while_loop(lambda carry: carry[1], correct, (state, jnp.bool_(True)))[0]

        def step(state: Progress) -> Progress:
            if lookahead:
                state = self.sweep(state, lookahead)
            # The branch also stops XLA from hoisting the factors out of a loop that may not run.
            return lanes.when(state.active, evaluate_exactly, state)

        return lax.while_loop(lambda state: state.active.any(), step, state)


def _until_done_or_slow(step, state: Progress, budget: float) -> Progress:  # type: ignore
    def keep_going(carry: tuple[Progress, Array]) -> Array:
        state, slow = carry
        return state.active.any() & ((budget == math.inf) | ~slow.any())

    return lax.while_loop(keep_going, step, (state, jnp.zeros_like(state.active)))[0]


def _after_sweeps(state: Progress, count: Array) -> Progress:
    # Shrinking a residual to rounding takes over ten mixing times, so a quarter errs high.
    steps = count.astype(state.horizon.dtype) / 4
    return state._replace(horizon=state.horizon + jnp.where(state.active, steps, 0))


def _mixing_time(factors: LU | Inverse, discounting: Discounting) -> Float[Array, "L"]:
    """A rough mixing time. Each closed or nearly closed class leaves one small pivot.

    The first such class only sets the common level, unless terminal states have set it already.
    """
    times = 1 / jnp.abs(factors.pivots)
    longest = times.max(0)
    is_longest = times == longest
    second = jnp.where(is_longest, 0, times).max(0)
    counts = (is_longest.sum(0) > 1) | discounting.terminal.any(0)
    return math.sqrt(len(times)) * jnp.where(counts, longest, second)


def iterate(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    *,
    num_lanes: int,
    rtol: Array,
    method: Method = "auto",
    max_iterations: Array | int = NO_LIMIT,
    warm_start: Float[Array, "S L"] | None = None,
) -> Progress:
    """Iterates until each lane is accurate, out of iterations, or stopped by rounding."""
    num_states, num_actions, _ = rewards.mean.shape
    leak = discounting.leak
    bank = open_bank(rewards, num_lanes)
    rtol = jnp.maximum(rtol, 4 * jnp.finfo(leak.dtype).eps)
    bellman = Bellman(transitions, discounting, rtol, reward_scale(bank))

    # Sweeps halve the span within `1 / leak` steps. Exact steps may need one per state.
    sweeps_only = method in ("value_iteration", "modified_policy_iteration")
    patience = 50 + 2 * num_states + (1 / leak if sweeps_only else jnp.zeros_like(leak))
    iteration = _Iteration(bellman, jnp.asarray(max_iterations, jnp.int32), patience)

    if warm_start is not None:
        low, high = lanes.extremes(lanes.best(bank.reward))
        warm_start = jnp.where(discounting.terminal, 0, warm_start - bank.gain / leak)
        warm_start = jnp.clip(warm_start, low / leak, high / leak)
    estimate = lanes.widen(bellman.assess(bank, warm_start), num_lanes)
    ones = jnp.ones(num_lanes, leak.dtype)
    iterations = ones.astype(jnp.int32)
    active = iteration.unfinished(estimate, iterations)
    state = Progress(bank, estimate, active, iterations, estimate.span, 0 * ones, 2 * ones)

    match method:
        case "value_iteration":
            return iteration.value_iteration(state, math.inf)
        case "modified_policy_iteration":
            return iteration.modified_policy_iteration(state, math.inf)
        case "policy_iteration":
            return iteration.policy_iteration(state, lookahead=0)

    # The hybrid: sweeps while they contract quickly, then exact steps.
    cost = series.direct_solve_cost(num_states)
    if isinstance(transitions, Interleaved):
        return iteration.policy_iteration(state, lookahead=4 if num_actions > 1 else 0)
    if transitions.shared and num_lanes > 1:
        state = iteration.value_iteration(state, 4 * cost)
    else:
        state = iteration.modified_policy_iteration(state, 3 * cost)
    lookahead = math.ceil(2 * cost / num_actions) if num_actions > 1 else 0
    return iteration.policy_iteration(state, lookahead)
