"""Derivatives of the soft optimum, from the equation that it satisfies.

That equation is `gain + deviation = softmax(reward + discount * P deviation)`. Its tangent is the
soft policy's linear system. The gain has a tangent of its own, so that the tangents of advantages
and log probabilities are never small differences of large values.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.iteration.greedy import Softmax
from jaxmdp.core.linear.chain_solver import solve_chain
from jaxmdp.core.linear.implicit import Equation
from jaxmdp.core.process import Discounting, Process
from jaxmdp.core.rules import jvp_of_perturbed, keeping_rule
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.gate import if_any_needs
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.one_model import lookahead


class SoftPoint(NamedTuple):
    """Values `gain / leak + deviation`, with their advantages and policy."""

    gain: Float[Array, ""]
    deviation: Float[Array, "S"]
    advantages: Float[Array, "S A"]
    log_policy: Float[Array, "S A"]


def differentiable(equation: Equation, softmax: Softmax, point: SoftPoint) -> SoftPoint:
    """Gives the solution `point` its derivatives of every order. `equation`'s policy is ignored."""
    return _attached(equation, softmax, lax.stop_gradient(point))


@jax.custom_jvp
def _attach(equation: Equation, softmax: Softmax, point: SoftPoint) -> SoftPoint:
    return point


_attached = keeping_rule(_attach)


def _attach_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    equation, softmax, _ = primals
    point = _attached(*primals)  # carries the higher derivatives
    policy, available = jnp.exp(point.log_policy), ~jnp.isneginf(point.advantages)
    process, system = equation.process, equation._replace(policy=policy).system

    def earned(process: Process, softmax: Softmax) -> tuple[Array, Array]:
        q_values = process.rewards.minus(0) + lookahead(process, point.deviation)
        return jnp.where(available, q_values, 0), softmax.bonus(point.log_policy)

    def mean(table: Array) -> Array:
        return (table * policy).sum(1)

    # The policy is optimal, so its own change has no first-order effect on the values.
    q_change, bonus_change = jvp_of_perturbed(
        earned, (process, softmax), (tangents[0].process, tangents[1])
    )
    direct_change = mean(q_change + bonus_change)
    chain = process.transition, policy, process.discounting._replace(limit=None)
    # The kernel skips the groups that have no need, but only after a CPU has copied them.
    shares = if_any_needs(
        lax.stop_gradient(process.discounting).has_large_level,
        functools.partial(_long_run_shares, *lax.stop_gradient(chain)),
        jnp.zeros_like(lax.stop_gradient(point.deviation)),
    )
    gain_change = (direct_change * shares).sum()
    deviation_change = system.solve(direct_change - gain_change)
    q_change += lookahead(process, deviation_change)
    advantage_change = q_change - mean(q_change + bonus_change)[:, None]
    return point, SoftPoint(
        gain_change,
        deviation_change,
        jnp.where(available, advantage_change, 0),
        softmax.log_policy_change(point.log_policy, advantage_change + bonus_change),
    )


_attach.defjvp(_attach_jvp, symbolic_zeros=True)


@functools.partial(scheduled, by_state=True)
def _long_run_shares(
    transitions: Transitions, policy: Array, discounting: Discounting, *, num_lanes: int
) -> Float[Array, "S L"]:
    """Weights whose mean of a reward is its gain, or zeros where a gain would save no digits.

    Any weights give the same derivatives but for rounding.
    """
    leak, num_states = discounting.leak, len(discounting.terminal)
    needed = discounting.has_large_level

    def shares(zeros: Array) -> Array:
        source = zeros + leak / num_states
        _, visits = solve_chain(transitions.under(policy), discounting, None, source, num_lanes)
        assert visits is not None
        return jnp.where(needed & jnp.isfinite(visits), visits, 0)

    return lanes.when(needed, shares, jnp.zeros((num_states, num_lanes), leak.dtype))
