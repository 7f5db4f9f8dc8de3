"""A policy's values and advantages, with derivatives from the equation that they satisfy.

That equation is `v = policy . (reward + discount * P v) + bonus`. Its gain is treated as a constant
taken out of the rewards, so that no derivative is a small difference of large values.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear.chain_solver import solve_chain
from jaxmdp.core.linear.system import System
from jaxmdp.core.process import Discounting, Process, Rewards
from jaxmdp.core.rules import jvp_of_perturbed, keeping_rule
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.one_model import lookahead


class FixedPoint(NamedTuple):
    """Values `gain / leak + deviation`, and advantages (`-inf` for unavailable actions)."""

    gain: Float[Array, "..."]
    deviation: Float[Array, "S ..."]
    advantages: Float[Array, "S A ..."]


class Equation(NamedTuple):
    """The Bellman equation of one model under a policy, with an extra reward in each state."""

    process: Process
    policy: Array
    bonus: Float[Array, "S"] | None = None

    @property
    def system(self) -> System:
        return System(self.process.transition, self.policy, self.process.discounting)

    def solve(self, point: FixedPoint | None = None) -> tuple[Array, Array, Array]:
        """Values, Q-values and advantages. If `point` holds them, only derivatives are added."""
        gain, deviation, advantages = self._fixed_point(None)[0] if point is None else point
        deviation, rough, advantages = _attached(self, *lax.stop_gradient((deviation, advantages)))
        values = lax.stop_gradient(gain) / self.process.discounting.leak + deviation
        return values, values[:, None] + rough, advantages

    def mean_value(self, weights: Float[Array, "S"]) -> Float[Array, ""]:
        """`weights . values`, whose derivatives share the work of finding it."""
        return keeping_rule(_mean_value)(self, weights)

    def _fixed_point(self, source: Array | None) -> tuple[FixedPoint, Array | None]:
        return _solve_lanes(*lax.stop_gradient((*self.process, self.policy, self.bonus, source)))


@functools.partial(scheduled, by_state=True)
def _solve_lanes(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    policy: Array,
    bonus: Float[Array, "S L"] | None,
    source: Float[Array, "S L"] | None,
    *,
    num_lanes: int,
) -> tuple[FixedPoint, Float[Array, "S L"] | None]:
    def earned(table: Array) -> Array:
        return lanes.under(policy, table) + (0 if bonus is None else bonus)

    # The rewards' common level is taken out before mixing, whose rounding would scale with it.
    level = rewards.level(policy)
    reward = rewards.minus(level)
    chain = transitions.under(policy)
    values, visits = solve_chain(chain, discounting, earned(reward), source, num_lanes)
    assert values is not None
    q_values = reward + discounting.state_discount[:, None] * transitions.expect(values.deviation)
    q_values = lanes.stored(q_values)
    advantages = q_values - lanes.stored(earned(q_values))[:, None]
    return FixedPoint(level + values.gain, values.deviation, advantages), visits


def _direct_change(
    equation: Equation, tangent: Equation, deviation: Array, advantages: Array
) -> tuple[Float[Array, "S A"], Float[Array, "S"]]:
    """How the Q-values and the equation's right side move while the values stand still."""
    available = ~jnp.isneginf(advantages)

    def mean(equation: Equation, table: Array) -> Array:
        return (equation.system.weights() * jnp.where(available, table, 0)).sum(1)

    def backup(moved: Equation) -> tuple[Array, Array]:
        q_values = moved.process.rewards.minus(0) + lookahead(moved.process, deviation)
        values = mean(equation, q_values) + mean(moved, advantages)
        return q_values, values if moved.bonus is None else values + moved.bonus

    return jvp_of_perturbed(backup, (equation,), (tangent,))


@jax.custom_jvp
def _attach(equation: Equation, deviation: Array, advantages: Array) -> tuple[Array, Array, Array]:
    """The advantages come twice. The first have a cheaper tangent, good enough for Q-values."""
    return deviation, advantages, advantages


_attached = keeping_rule(_attach)


def _attach_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    equation = primals[0]
    deviation, rough, advantages = _attached(*primals)  # carries the higher derivatives
    q_change, direct = _direct_change(equation, tangents[0], deviation, advantages)
    change = equation.system.solve(direct)

    def advantage_change(change: Array, gain_change: Array | float = 0.0) -> Array:
        ahead = (q_change - gain_change) + lookahead(equation.process, change)
        return jnp.where(jnp.isneginf(advantages), 0, ahead - change[:, None])

    # The change has a level of its own, which a second solve leaves out.
    transition, _, discounting = equation.process
    large = discounting.has_large_level
    system = System(transition, equation.policy, discounting._replace(limit=None))
    gain_change = jnp.where(large, lax.stop_gradient(discounting.leak), 0) * change.mean()
    centred = system.solve(jnp.where(large, direct - gain_change, 0))
    precise = advantage_change(jnp.where(large, centred, change), gain_change)
    return (deviation, rough, advantages), (change, advantage_change(change), precise)


_attach.defjvp(_attach_jvp, symbolic_zeros=True)


@jax.custom_jvp
def _mean_value(equation: Equation, weights: Array) -> Array:
    return (weights * equation.solve()[0]).sum()


def _mean_value_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The policy gradient theorem: visits times the direct change."""
    equation, weights = primals
    (gain, *point), visits = equation._fixed_point(weights)
    deviation, _, advantages = _attached(equation, *point)
    visits = equation.system.known_visits(weights, visits)
    _, change = _direct_change(equation, tangents[0], deviation, advantages)

    def mean(equation: Equation, weights: Array) -> Array:
        # A written-out sum may be redone with other rounding for each reader. Optax's line search
        # can then find a step both good enough and not, and never stop.
        return (weights * (gain / equation.process.discounting.leak + deviation)).sum()

    mean_change = jvp_of_perturbed(mean, primals, tangents) + (visits * change).sum()
    return mean(*primals), mean_change


_mean_value.defjvp(_mean_value_jvp, symbolic_zeros=True)
