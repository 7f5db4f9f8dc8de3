"""Value, policy and modified policy iteration over lanes.

`estimate` decides when a lane is done. `spare` is the number of lanes that a loop may leave
unfinished, for `stragglers` to finish apart. Policy iteration is Newton's method on the Bellman
equation, so with a soft greedy step the same loops find the soft optimum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import Factors
from jaxmdp.core.iteration import series, ties
from jaxmdp.core.iteration.estimate import Bank, Bellman, Estimate, open_bank, reward_scale
from jaxmdp.core.iteration.greedy import Greedy, Maximum
from jaxmdp.core.process import Discounting, Rewards
from jaxmdp.core.scheduling.stragglers import more_than
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.transitions.patching import KeptChain

NO_LIMIT = 2**31 - 2**16
_SWEEPS_PER_CHECK = 4
# Modified policy iteration evaluates until the span has shrunk this much, or more near the end.
_PARTIAL_EVALUATION = 1 / 8
# A soft policy's factors serve again while no probability has moved by more than the first number,
# and each step shrinks the span by the second.
_SMALL_MOVE, _QUICK_SHRINK = 0.02, 1 / 8


class Progress(NamedTuple):
    bank: Bank
    estimate: Estimate
    active: Bool[Array, "L"]
    iterations: Int[Array, "L"]
    floor: Float[Array, "L"]  # the rounding that ended the last round; infinite in the first
    record: Float[Array, "L"]  # the span when it last halved
    idle: Int[Array, "L"]  # steps since then
    probe: Float[Array, "S L"]  # from the last exact step, for `ties`; zero before any


class Iteration(NamedTuple):
    bellman: Bellman
    max_iterations: Int[Array, "L"]
    patience: Float[Array, "L"]  # steps that the span may take to halve

    def value_iteration(self, state: Progress, budget: Array | None, spare: int) -> Progress:
        """Sweeps until done, or until more than `budget` further sweeps seem needed."""

        def step(before: Progress, _: None) -> tuple[Progress, Array, None]:
            after = self.sweep(before, _SWEEPS_PER_CHECK)
            spans = before.estimate.span, after.estimate.span, after.estimate.goal
            return after, series.too_slow(*spans, _SWEEPS_PER_CHECK, budget), None

        return self.until_done_or_slow(step, state, spare)

    def modified_policy_iteration(
        self, state: Progress, budget: Array | None, spare: int
    ) -> Progress:
        """Improves the policy and sweeps its chain, until done or slower than `budget` sweeps."""
        discount = self.bellman.discounting.state_discount
        first_span = state.estimate.span
        one_policy = state.estimate.q_values.shape[1] == 1

        transitions = self.bellman.transitions

        def step(state: Progress, kept: KeptChain | None) -> tuple[Progress, Array, Any]:
            estimate, policy = state.estimate, state.estimate.policy
            span, goal = estimate.span, estimate.goal
            shrink = 0 if one_policy else jnp.minimum(_PARTIAL_EVALUATION, span / first_span)
            chain, kept = (
                kept.under(transitions, policy) if kept else (transitions.under(policy), None)
            )
            correction = series.partial_sum(
                lambda term: discount * chain.expect(term)[:, 0],
                lanes.centre,
                estimate.residual,
                target=jnp.where(state.active, jnp.maximum(shrink * span, goal / 2), jnp.inf),
                is_slow=lambda size, steps: series.too_slow(span, size, goal, steps, budget),
                spare=spare,
            )
            deviation = estimate.deviation + correction.total + correction.next_term
            state = self._advance(state, deviation)
            slow = correction.slow | ((budget is not None) & (state.idle > 2))
            return state, slow, kept

        kept = None if one_policy else KeptChain.of(transitions, state.estimate.policy)
        return self.until_done_or_slow(step, state, spare, kept)

    def policy_iteration(
        self, state: Progress, lookahead: Array | int | None, spare: int
    ) -> Progress:
        """Evaluates greedy policies exactly, with `lookahead` cheap sweeps before each."""

        def evaluate_exactly(state: Progress) -> Progress:
            policy = state.estimate.policy
            factors = self.bellman.transitions.under(policy).factor(self.bellman.discounting)
            probe: Array | float = 1.0  # where a solve is costly, `ties` makes one if it must
            if not matrix_free(self.bellman.transitions):
                probe = ties.probe(factors, self.bellman.discounting, len(state.active))
            state = state._replace(probe=jnp.where(state.active, probe, state.probe))
            return self.correct(state, policy, factors, spare)

        def step(state: Progress) -> Progress:
            if lookahead is not None:
                state = self.sweep(state, lookahead)
            # The branch also stops XLA from hoisting the factors out of a loop that may not run.
            return lanes.when(more_than(spare, state.active), evaluate_exactly, state)

        return lax.while_loop(lambda state: more_than(spare, state.active), step, state)

    def correct(self, state: Progress, policy: Array, factors: Factors, spare: int) -> Progress:
        """Takes Newton steps with one policy's factors, until another is clearly better."""

        def step(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
            state, _ = carry
            estimate = state.estimate
            hard = estimate.choice is None
            backed_up = lanes.under(policy, estimate.q_values) if hard else estimate.backed_up
            residual = backed_up - estimate.deviation - estimate.gain
            state = self._advance(state, estimate.deviation + factors.solve(residual))
            # An exact step magnifies rounding by up to `1 / leak`, which can keep two policies
            # swapping far above the floor. Banking ends that, and is tried ever more rarely.
            noisy = (
                state.estimate.span * self.bellman.discounting.leak <= 2 * state.estimate.rounding
            )
            pairs = state.idle // 2  # a lookahead and an exact step
            overdue = (pairs >= 2) & (pairs & (pairs - 1) == 0)
            state = self._bank_if_stalled(state, spare, early=noisy & overdue)
            outdated = state.active & _outdated(policy, estimate, state.estimate)
            return state, more_than(spare, state.active) & ~more_than(spare // 2, outdated)

        return lax.while_loop(lambda carry: carry[1], step, (state, state.active.any()))[0]

    def unfinished(self, estimate: Estimate, iterations: Array) -> Bool[Array, "L"]:
        solvable = jnp.isfinite(estimate.error + estimate.tolerance)
        return solvable & (estimate.error > estimate.tolerance) & (iterations < self.max_iterations)

    def until_done_or_slow(
        self, step: Callable[..., tuple[Any, ...]], state: Progress, spare: int, kept: Any = None
    ) -> Progress:
        """Repeats `state, slow, kept = step(state, kept)`, banking where needed."""

        def body(carry: tuple[Progress, Array, Any]) -> tuple[Progress, Array, Any]:
            state, slow, kept = step(self._bank_if_stalled(carry[0], spare), carry[2])
            slow &= state.active
            return state, more_than(spare, state.active) & ~more_than(spare // 2, slow), kept

        return lax.while_loop(lambda carry: carry[1], body, (state, state.active.any(), kept))[0]

    def sweep(self, state: Progress, count: Array | int) -> Progress:
        """`count` steps of value iteration, or as many as the limit leaves."""
        left = jnp.where(state.active, self.max_iterations - state.iterations, count).min()
        backups = jnp.minimum(left, count)
        gain = state.estimate.gain

        def backup(_: Array, deviation: Array) -> Array:
            return self.bellman.greedy.values(self.bellman.backup(state.bank, deviation)) - gain

        first = state.estimate.backed_up - gain
        deviation = lax.fori_loop(1, backups, backup, first)
        return self._advance(state, deviation, backups)

    def _advance(self, state: Progress, deviation: Array, backups: Array | int = 1) -> Progress:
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

    def _bank_if_stalled(
        self, state: Progress, spare: int, early: Array | bool = False
    ) -> Progress:
        """Starts a round of refinement in lanes that rounding has stopped, if rounds still help.

        Lanes banked `early` carry on with the round that they are in.
        """
        overdue = state.idle.astype(self.patience.dtype) > self.patience
        stalled = state.active & (state.estimate.at_floor | overdue)
        hopeless = stalled & ~(state.estimate.rounding < state.floor / 2)
        banking = (stalled | (state.active & early)) & ~hopeless

        def deposit(state: Progress) -> Progress:
            bank = self.bellman.deposit(state.bank, state.estimate)
            estimate = self.bellman.assess(bank)
            fresh = state._replace(
                bank=bank,
                estimate=estimate,
                active=self.unfinished(estimate, state.iterations),
                floor=jnp.where(stalled, state.estimate.rounding, state.floor),
                record=jnp.where(stalled, estimate.span, state.record),
                idle=jnp.where(stalled, 0, state.idle),
            )
            return lanes.select(banking, fresh, state)

        state = state._replace(active=state.active & ~hopeless)
        return lanes.when(
            more_than(spare // 2, banking) & more_than(spare, state.active), deposit, state
        )


def _outdated(policy: Array, before: Estimate, after: Estimate) -> Bool[Array, "L"]:
    """Whether the step after this one needs the factors of a newer policy."""
    if after.choice is None:
        regret = lanes.largest(after.backed_up - lanes.under(policy, after.q_values), 0)
        return regret > after.goal / 2
    moved = lanes.largest(lanes.best(jnp.abs(after.policy - policy)), 0)
    return (moved > _SMALL_MOVE) | (after.span > _QUICK_SHRINK * before.span)


def begin(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    num_lanes: int,
    rtol: Float[Array, "L"],
    max_iterations: Int[Array, "L"] | None = None,
    warm_start: Float[Array, "S L"] | None = None,
    greedy: Greedy = Maximum(),  # noqa: B008
) -> tuple[Iteration, Progress]:
    """Sets up an iteration and takes its first backup. Lanes whose `rtol` is NaN stop at once."""
    leak = discounting.leak
    bank = open_bank(rewards, transitions.num_terms, num_lanes)
    rtol = jnp.maximum(rtol, 4 * jnp.finfo(leak.dtype).eps)
    bellman = Bellman(transitions, discounting, greedy, rtol, greedy.resolution(reward_scale(bank)))
    limit = jnp.full(1, NO_LIMIT, jnp.int32) if max_iterations is None else max_iterations
    # Exact steps may need one for each state before the span shrinks at all.
    iteration = Iteration(bellman, limit, jnp.full_like(leak, 50 + 2 * len(bank.deviation)))

    if warm_start is not None:
        low, high = lanes.extremes(greedy.values(bank.reward))
        warm_start = jnp.where(discounting.terminal, 0, warm_start - bank.gain / leak)
        warm_start = jnp.clip(warm_start, low / leak, high / leak)
    estimate = lanes.widen(bellman.assess(bank, warm_start), num_lanes)
    iterations = jnp.ones(num_lanes, jnp.int32)
    return iteration, Progress(
        bank=bank,
        estimate=estimate,
        active=iteration.unfinished(estimate, iterations),
        iterations=iterations,
        floor=jnp.full_like(estimate.span, jnp.inf),
        record=estimate.span,
        idle=jnp.zeros_like(iterations),
        probe=jnp.zeros_like(estimate.deviation),
    )
