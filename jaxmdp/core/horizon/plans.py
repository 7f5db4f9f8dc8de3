"""One model over a finite horizon: its `Plan`, with derivatives, and where a policy goes.

Tangents obey the linear recursion of the plan's own policy, so nothing in `induction` is
differentiated. If the model is `varying`, its arrays and its rule's have time as their first axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.horizon.induction import Follow, Induction, Plan, Rule, Schedule, Sum, Values
from jaxmdp.core.iteration.greedy import Maximum, Softmax
from jaxmdp.core.process import Discounting, Process, Rewards
from jaxmdp.core.rules import jvp_of_perturbed, keeping_rule
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.one_model import action_weights, arrivals, lookahead, mixture


class Problem(NamedTuple):
    process: Process
    rule: Rule
    final_values: Float[Array, "S"]  # 0 in terminal states
    valid: Bool[Array, ""]

    @property
    def varying(self) -> bool:
        return self.process.discounting.discount.ndim == 1

    @property
    def floating(self) -> Bool[Array, ""]:
        return ~self.process.discounting.terminal.any()


def plan(problem: Problem, horizon: int) -> Plan:
    """Runs backward induction. An invalid problem gets NaN, derivatives included."""
    if horizon > 0:
        return keeping_rule(functools.partial(_plan, horizon))(problem)
    # The loops need a step to trace. Its results are dropped, and with them any need for a policy.
    if isinstance(problem.rule, Schedule):
        problem = problem._replace(rule=Maximum())
    longer = plan(problem, 1)
    return Plan._make((*jax.tree.map(lambda part: part[1:], longer[:-1]), longer.error_bound))


@functools.cache
def _kernel(horizon: int) -> Callable[..., tuple[Plan, Values]]:
    def run(
        transitions: Transitions,
        rewards: Rewards,
        discounting: Discounting,
        rule: Rule,
        floating: Array,
        valid: Array,
        final: Values,
        *,
        num_lanes: int,
    ) -> tuple[Plan, Values]:
        # Lanes that share their transitions are swept by one product, which chains would not be.
        shared = num_lanes > 1 and isinstance(transitions, Stacked) and transitions.shared
        if isinstance(rule, Follow) and horizon > 1 and not shared:
            transitions = lanes.stored(transitions.under(rule.policy))
        induction = Induction(transitions, rewards, discounting, rule, floating)
        return induction.run(lanes.widen(final, num_lanes), horizon, valid)

    return scheduled(run, sweeps=True, by_state=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _plan(horizon: int, problem: Problem) -> Plan:
    process, rule, final, valid = problem
    level = jnp.where(problem.floating, lanes.nearest_zero(final.min(), final.max()), 0)
    last = Values(*(Sum(part, jnp.zeros_like(part)) for part in (level, final - level)))
    if not problem.varying:
        return _kernel(horizon)(*process, rule, problem.floating, valid, last)[0]

    def step(later: Values, stage: tuple[Process, Rule]) -> tuple[Values, Plan]:
        one_step, now = _kernel(1)(*stage[0], stage[1], problem.floating, valid, later)
        return now, one_step

    _, steps = lax.scan(step, varying_like(last, problem), (process, rule), reverse=True)
    values = (jnp.concatenate([part[:, 0], part[-1, 1:]]) for part in steps[:3])
    decisions = jax.tree.map(lambda part: part[:, 0], steps[3:5])
    return Plan._make((*values, *decisions, steps.error_bound.sum()))


class _Earned(NamedTuple):
    """One step's right side, with the later values and any optimal policy standing still."""

    level: Float[Array, ""]
    deviation: Float[Array, "S"]
    advantages: Float[Array, "S A"] | None  # with their bonus, for a soft step


def _earned(process: Process, rule: Rule, later: tuple[Array, Array], decision: Any) -> _Earned:
    level, deviation = later
    policy = _policy(process, rule, decision)
    # A constant in the rewards would swamp the derivative in the policy.
    earned = lax.stop_gradient(lanes.under(policy[..., None], process.rewards.mean[..., None]))
    q_values = process.rewards.minus(lanes.nearest_zero(earned.min(), earned.max()))
    q_values = jnp.where(jnp.isneginf(q_values), 0, q_values + lookahead(process, deviation))
    if isinstance(rule, Softmax):
        q_values += rule.bonus(decision)
    values = (q_values * policy).sum(1)
    if isinstance(rule, Follow) and rule.bonus is not None:
        values += rule.bonus
    advantages = q_values - values[:, None] if isinstance(rule, Softmax) else None
    return _Earned(process.discounting.discount * level, values, advantages)


def _policy(process: Process, rule: Rule, decision: Any) -> Float[Array, "S A"]:
    if isinstance(rule, Softmax):
        return jnp.exp(decision)
    return action_weights(process.transition, rule.policy if isinstance(rule, Follow) else decision)


def _split(problem: Problem) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The process and rule as far as all steps share them, and as far as each has its own."""
    process, rule = problem.process, problem.rule
    if problem.varying:
        return (None, None), (process, rule)
    if isinstance(rule, Schedule):
        return (process, None), (None, rule.steps)
    return (process, rule), (None, None)


def _stage(shared: tuple[Any, Any], own: tuple[Any, Any]) -> tuple[Process, Rule]:
    process, rule = (y if x is None else x for x, y in zip(shared, own, strict=True))
    return process, rule


def _plan_jvp(horizon: int, primals: tuple[Problem], tangents: tuple[Any]) -> tuple[Plan, Plan]:
    (problem,) = primals
    found = plan(problem, horizon)  # carries the higher derivatives
    decisions = found.actions if found.log_policy is None else found.log_policy
    shared, own = _split(problem)

    def right_sides(problem: Problem) -> tuple[_Earned, Array]:
        shared, own = _split(problem)
        each = jax.vmap(lambda own, *rest: _earned(*_stage(shared, own), *rest))
        return each(own, (found.levels[1:], found.deviations[1:]), decisions), problem.final_values

    def step(later: tuple[Array, Array], given: Any) -> tuple[tuple[Array, Array], Any]:
        own, decision, direct = given
        process, rule = _stage(shared, own)
        ahead = lookahead(process, later[1])
        mean = (ahead * _policy(process, rule, decision)).sum(1)
        deviation, log_policy = direct.deviation + mean, None
        if isinstance(rule, Softmax):
            advantages = direct.advantages + (ahead - mean[:, None])
            log_policy = rule.log_policy_change(decision, advantages)
        # Tangents have a level too, which would otherwise cost the policy's tangent its digits.
        common = jnp.where(problem.floating, deviation.mean(), 0)
        level = later[0] + ((direct.level + common) - process.discounting.leak * later[0])
        now = level, deviation - common
        return now, (now, log_policy)

    direct, final = jvp_of_perturbed(right_sides, primals, tangents)
    last = varying_like((jnp.zeros((), final.dtype), final), problem)
    _, (parts, log_policy) = lax.scan(step, last, (own, decisions, direct), reverse=True)
    levels, deviations = (jnp.concatenate([x, y[None]]) for x, y in zip(parts, last, strict=True))
    spoiled = jnp.where(problem.valid, 1.0, jnp.nan)
    no_change = jax.tree.map(jax.custom_derivatives.zero_from_primal, found)
    return found, no_change._replace(
        values=(levels[:, None] + deviations) * spoiled,
        levels=levels,
        deviations=deviations,
        log_policy=None if log_policy is None else log_policy * spoiled,
    )


_plan.defjvp(_plan_jvp, symbolic_zeros=True)


def occupancy(problem: Problem, initial: Float[Array, "S"], horizon: int) -> Float[Array, "T S A"]:
    """The discounted probability of each state and action at each step, under a given policy."""
    shared, own = _split(problem)
    chain = None
    if shared[1] is not None and _mixing_pays(problem.process, horizon):
        chain = mixture(problem.process.transition, _policy(*shared, None))[:, None]

    def step(carry: tuple[Array, Array], own: Any) -> tuple[tuple[Array, Array], Array]:
        (process, rule), (states, ended) = _stage(shared, own), carry
        terminal = process.discounting.terminal
        # Dividing by the total stops rounding in the rows' sums from compounding.
        total = lanes.total(states, 0) + ended
        ended = (ended + lanes.total(jnp.where(terminal, states, 0), 0)) / total
        states = jnp.where(terminal, 0, states / total)
        if chain is not None:
            return (arrivals(chain, states[:, None]), ended), states
        mass = states[:, None] * _policy(process, rule, None)
        return (arrivals(process.transition, mass), ended), states

    start = varying_like((initial, jnp.zeros_like(initial[0])), problem)
    _, states = lax.scan(step, start, own, length=horizon)
    policies = jax.vmap(lambda own: _policy(*_stage(shared, own), None), axis_size=horizon)(own)
    return (states * _powers(problem.process.discounting, horizon)[:, None])[..., None] * policies


def _mixing_pays(process: Process, horizon: int) -> bool:
    """Whether a policy's dense chain saves time, and takes no more room than a few results."""
    num_states, num_actions = process.rewards.mean.shape
    return isinstance(process.transition, jax.Array) and num_states <= 4 * horizon * num_actions


def _powers(discounting: Discounting, horizon: int) -> Float[Array, "T"]:
    """The product of the discounts before each step. High ones multiply through their leak."""
    discount, leak = discounting[:2]
    high = discount > 0.5
    logs, low = jnp.log1p(-jnp.where(high, leak, 0)), jnp.where(high, 1, discount)
    if discount.ndim:
        logs = jnp.pad(jnp.cumsum(logs[:-1]), (1, 0))
    else:
        logs *= jnp.arange(horizon, dtype=logs.dtype)
    start, factors = varying_like(jnp.ones((), low.dtype), low), jnp.broadcast_to(low, horizon)
    return jnp.exp(logs) * lax.scan(lambda power, x: (power * x, power), start, factors)[1]
