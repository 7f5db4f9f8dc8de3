"""A policy's results at discount 1, as limits, for models that may share a batch with others.

Values are `gain / leak + bias` in the limit. The bias satisfies the same equation as a discounted
deviation, with `H` for the inverse, so it takes its derivatives from `implicit` and discounted
members pay for no second rule. Infinities are put in afterwards, wherever there is a gain.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear.implicit import Equation, FixedPoint
from jaxmdp.core.linear.system import System
from jaxmdp.core.process import Discounting, Limit
from jaxmdp.core.rules import keeping_rule
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.gate import if_needed
from jaxmdp.core.structure.long_run import EXPANSIONS, Chain
from jaxmdp.core.undiscounted import expansion
from jaxmdp.core.undiscounted.expansion import LongRun

_evaluate = scheduled(expansion.evaluate, by_state=True)


def _limit_of(discounting: Discounting) -> Limit:
    assert discounting.limit is not None
    return discounting.limit


def _with_limit(discounting: Discounting, limit: Limit) -> Discounting:
    # No gain is divided by this leak, which only has to keep 0 from being divided by 0.
    return discounting._replace(leak=jnp.where(limit.applies, 1, discounting.leak), limit=limit)


def _without_limit(discounting: Discounting) -> Discounting:
    """Discount 0 in place of 1, so that discounted kernels finish those members at once."""
    discount = jnp.where(_limit_of(discounting).applies, 0, discounting.discount)
    return discounting._replace(discount=discount, limit=None)


class _System(System):
    def solve(self, vector: Float[Array, "S"], transpose: bool = False) -> Float[Array, "S"]:
        held = lax.stop_gradient(self)
        discounted = System(held.transition, held.policy, _without_limit(held.discounting))
        chain = held.transition, held.policy, held.discounting.terminal

        def solver(transpose: bool) -> Any:
            return lambda _, b: if_needed(
                _limit_of(held.discounting).applies,
                lambda: held.live(EXPANSIONS[transpose](*chain, held.live(b)[None])[0]),
                discounted.solve(b, transpose),
            )

        def multiply(x: Array) -> Array:
            return x - self.step(x, transpose)

        solvers = solver(transpose), solver(not transpose)
        return self.live(lax.custom_linear_solve(multiply, self.live(vector), *solvers))


class _Equation(Equation):
    @property
    def system(self) -> System:
        discounting = self.process.discounting
        terminal = discounting.terminal | _limit_of(discounting).ended
        return _System(
            self.process.transition, self.policy, discounting._replace(terminal=terminal)
        )

    def _fixed_point(self, source: Array | None) -> tuple[FixedPoint, Array | None]:
        process, system = lax.stop_gradient((self.process, self.system))
        discounted = process._replace(discounting=_without_limit(process.discounting))
        point, visits = Equation(discounted, self.policy, self.bonus)._fixed_point(source)
        limit = _limit_of(process.discounting)
        if source is not None:
            chain = system.transition, system.policy, system.discounting.terminal
            start = system.live(lax.stop_gradient(source))[None]
            visits = if_needed(limit.applies, lambda: EXPANSIONS[True](*chain, start)[0], visits)
        return _prefer_limit(limit, point), visits


def _prefer_limit(limit: Limit, point: FixedPoint) -> FixedPoint:
    assert limit.bias is not None and limit.excess is not None
    undiscounted = FixedPoint(jnp.zeros_like(point.gain), limit.bias, limit.excess)
    return lanes.select(limit.applies, undiscounted, point)


@jax.custom_jvp
def _diverge(finite: Array, rate: Array) -> Array:
    return jnp.where(rate == 0, finite, rate * jnp.inf)


@_diverge.defjvp
def _diverge_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    spoil = jnp.where(primals[1] == 0, 1, jnp.nan)
    # Plain transposition would multiply the zero cotangent of an unused output by NaN.
    change = lax.custom_linear_solve(
        lambda x: x,
        tangents[0],
        lambda _, x: x * spoil,
        lambda _, x: jnp.where(x == 0, 0, x * spoil),
    )
    return diverge(*primals), change


def diverge(finite: Array, rate: Array) -> Array:
    """`finite + rate / leak` in the limit. Only infinite entries have NaN derivatives."""
    return keeping_rule(_diverge)(finite, lax.stop_gradient(rate))


def _long_run_if_needed(equation: Equation) -> LongRun:
    """What the policy earns if the discount is 1, with no derivatives."""
    (transition, rewards, discounting), policy, bonus = lax.stop_gradient(equation)
    problem = transition, rewards, discounting.terminal, policy, bonus
    return if_needed(
        discounting.leak == 0, lambda: _evaluate(*problem), LongRun.zeros(rewards.mean)
    )


def at_limit(equation: Equation, earned: LongRun) -> Equation:
    """The equation, with `earned` standing in for its solution where the discount is 1."""
    process = equation.process
    excess = jnp.where(jnp.isneginf(process.rewards.mean), -jnp.inf, earned.excess)
    limit = Limit(process.discounting.leak == 0, earned.idle, earned.bias, excess)
    process = process._replace(discounting=_with_limit(process.discounting, limit))
    return _Equation(process, equation.policy, equation.bonus)


def tables(
    equation: Equation, earned: LongRun | None = None, point: FixedPoint | None = None
) -> tuple[Float[Array, "S"], Float[Array, "S A"], Float[Array, "S A"]]:
    """Values, Q-values and advantages.

    A solver that knows them passes `earned`, which is 0 for a discounted member, and `point`.
    """
    earned = _long_run_if_needed(equation) if earned is None else earned
    equation = at_limit(equation, earned)
    limit = _limit_of(equation.process.discounting)
    values, q_values, excess = equation.solve(
        None if point is None else _prefer_limit(limit, point)
    )
    available = ~jnp.isneginf(excess)
    # The rule holds the gain still. Its change is what keeps the mean advantage at 0.
    moved = lanes.total(equation.system.weights() * jnp.where(available, excess, 0), 1)
    moved = jnp.where(limit.applies, moved + (0 if equation.bonus is None else equation.bonus), 0)
    return with_infinities(earned, available, values, q_values, excess - moved[:, None])


def with_infinities(
    earned: LongRun, available: Array, values: Array, q_values: Array, advantages: Array
) -> tuple[Float[Array, "S"], Float[Array, "S A"], Float[Array, "S A"]]:
    """The limits of tables that leave out the gain."""
    return (
        diverge(values, earned.gain),
        diverge(q_values + earned.gain[:, None], jnp.where(available, earned.gain_ahead, 0)),
        diverge(advantages, jnp.where(available, earned.gain_gaps, 0)),
    )


def mean_value(equation: Equation, weights: Float[Array, "S"]) -> Float[Array, ""]:
    """`weights . values`, in which opposite infinities may cancel."""
    earned = _long_run_if_needed(equation)
    gain = lanes.total(weights * earned.gain, 0)
    gain = jnp.where(jnp.abs(gain) <= lanes.total(weights * earned.gain_error, 0), 0, gain)
    return diverge(at_limit(equation, earned).mean_value(weights), gain)


def _classes(system: System) -> tuple[Bool[Array, "S S"], Bool[Array, "S"]]:
    """Which states each state visits for ever, and the states of closed classes."""
    terminal = system.discounting.terminal
    reach, recurrent = Chain(system.transition, system.policy, terminal).classes()
    return reach & (recurrent & ~terminal)[None], recurrent


def _stopped(system: System, closed: Bool[Array, "S"]) -> Discounting:
    return system.discounting._replace(terminal=system.discounting.terminal | closed)


def occupancy(system: System, start: Float[Array, "S"]) -> Float[Array, "S A"]:
    """Visits to each state and action, which are infinite in the closed classes reached."""
    applies, none = system.discounting.leak == 0, jnp.zeros(start.shape, bool)
    terminal = system.discounting.terminal

    def endless_and_closed() -> tuple[Array, Array]:
        reached, closed = Chain(system.transition, system.policy, terminal).reached(start > 0)
        return reached & closed & ~terminal, closed

    endless, closed = if_needed(applies, endless_and_closed, (none, none))
    discounting = _with_limit(_stopped(system, closed), Limit(applies, closed, None, None))
    visits = _System(system.transition, system.policy, discounting).solve(start, transpose=True)
    weights = system.weights()
    return diverge(visits[:, None] * weights, jnp.where(endless[:, None], weights, 0))


def successors(system: System) -> Float[Array, "S S"]:
    """Visits from each state, which are infinite in the closed classes that it reaches."""
    size = len(system.discounting.terminal)
    none = jnp.zeros((size, size), bool), jnp.zeros(size, bool)
    endless, closed = if_needed(system.discounting.leak == 0, lambda: _classes(system), none)
    visits = system._replace(discounting=_stopped(system, closed)).inverse()
    return diverge(visits, endless.astype(visits.dtype))
