"""Running the method that was asked for, or the mix of them that suits the transitions."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration import series, ties
from jaxmdp.core.iteration.methods import Iteration, Progress
from jaxmdp.core.scheduling import stragglers
from jaxmdp.core.transitions import shortlist
from jaxmdp.core.transitions.dense import Interleaved, Stacked
from jaxmdp.core.transitions.listed import Listed

Method = Literal["auto", "value_iteration", "policy_iteration", "modified_policy_iteration"]

# An exact step on interleaved models costs about as much as this many sweeps.
_INTERLEAVED_LOOKAHEAD = 6
# A listed entry costs a CPU as much as this many dense ones.
_LISTED_ENTRY_COST = 10
# Residuals are still if, over this many sweeps, they change by less than this share of their span.
_SWEEPS_PER_LOOK, _STILL = 32, 1e-3


def run(iteration: Iteration, state: Progress, method: Method) -> Progress:
    """Iterates until each lane is accurate, out of iterations, or stopped by rounding."""
    # Sweeps halve the span within `1 / leak` steps.
    patient = iteration._replace(
        patience=iteration.patience + 1 / iteration.bellman.discounting.leak
    )
    match method:
        case "value_iteration":
            return patient.value_iteration(state, None, 0)
        case "modified_policy_iteration":
            return patient.modified_policy_iteration(state, None, 0)
        case "policy_iteration":
            return iteration.policy_iteration(state, None, 0)
        case "auto":
            return _hybrid(iteration, state)


def _hybrid(iteration: Iteration, state: Progress) -> Progress:
    """Sweeps while they contract quickly, and then exact steps."""
    transitions = iteration.bellman.transitions
    _, num_actions, num_lanes = state.estimate.q_values.shape
    spare, cost = stragglers.allowance(num_lanes), series.direct_solve_cost(transitions)
    lookahead: Array | int = jnp.maximum(1, cost // num_actions)
    if isinstance(transitions, Interleaved):
        lookahead = _INTERLEAVED_LOOKAHEAD
    elif transitions.shared and num_lanes > 1:
        # One matrix product sweeps every lane, for less than gathering their chains would cost.
        state = iteration.value_iteration(state, 2 * cost, spare)
    else:
        state = iteration.modified_policy_iteration(state, 2 * cost, spare)
        if shortlist.suits(transitions):
            state = _sweep_shortlist(iteration, transitions, cost, state)

    def exact_steps(iteration: Iteration, state: Progress, spare: int) -> Progress:
        return iteration.policy_iteration(state, lookahead if num_actions > 1 else None, spare)

    return stragglers.finish(exact_steps, lambda state: state.active, iteration, state)


def _sweep_shortlist(
    iteration: Iteration, transitions: Stacked, cost: Int[Array, ""], state: Progress
) -> Progress:
    """If dense rows have few next states, sweeps just those for as long as two exact steps take."""
    bellman, (num_states, num_actions, _) = iteration.bellman, state.bank.reward.shape
    budget = 4 * cost * num_states // (_LISTED_ENTRY_COST * shortlist.LENGTH * num_actions)

    def sweep(listed: Listed, state: Progress) -> Progress:
        limit = jnp.minimum(iteration.max_iterations, state.iterations + budget)
        for_ever = jnp.full_like(iteration.patience, jnp.inf)
        quick = Iteration(bellman._replace(transitions=listed), limit, for_ever)
        after = _sweep_out(quick, state, budget // 2)
        count = after.iterations - state.iterations
        probe = ties.swept_probe(listed.under(after.estimate.policy), bellman.discounting, count)
        return after._replace(
            active=state.active & iteration.unfinished(after.estimate, after.iterations),
            idle=jnp.zeros_like(after.idle),
            probe=jnp.where(state.active, probe, state.probe),
        )

    reward, terminal = state.bank.reward, bellman.discounting.terminal
    return shortlist.if_rows_fit(transitions, reward, terminal, state.active, sweep, state)


def _sweep_out(iteration: Iteration, state: Progress, budget: Array) -> Progress:
    """Sweeps until done, or until the residuals only decay and would for over `budget` more.

    Their span says nothing while good news is still on its way across the states.
    """
    decay = iteration.bellman.discounting.discount**_SWEEPS_PER_LOOK

    def step(before: Progress, _: None) -> tuple[Progress, Array, None]:
        after = iteration.sweep(before, _SWEEPS_PER_LOOK)
        old, new = before.estimate, after.estimate
        still = lanes.centre(new.residual - decay * old.residual)[1] < _STILL * new.span
        slow = series.too_slow(old.span, new.span, new.goal, _SWEEPS_PER_LOOK, budget)
        return after, still & slow, None

    return iteration.until_done_or_slow(step, state, 0)
