"""An estimate of the optimal values, with a proof of how far off it can be.

Values are held as `gain / leak + deviation`, so that their common level, which grows as the
discount nears 1, costs no digits. One backup gives a residual in each state, and MacQueen's bound
(1966) then puts the true values, and what the greedy policy earns, within `span / leak`, where
`span` is the range of the residuals.

Rounding puts a floor under the span. An estimate that reaches the floor first is *banked*: the
rewards are replaced by its advantages, which leaves a problem with the same optimal policies whose
values are the estimate's small errors. That is iterative refinement, applied to the whole problem.

All of this holds for the soft maximum too, except that banking cannot shrink its own rounding. That
rounding is charged to the rewards instead: a residual counts only as far as it exceeds it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration.greedy import Choice, Greedy
from jaxmdp.core.process import Discounting, Rewards, rounding_factor
from jaxmdp.core.transitions import Transitions

# Rewards this many times the typical one are prohibitive penalties, and set no scale.
_OUTLIER_RATIO = 1e3


class Bank(NamedTuple):
    """Values already accounted for, and the rewards of the problem that remains."""

    gain: Float[Array, "L"]
    deviation: Float[Array, "S L"]
    reward: Float[Array, "S A L"]
    rounding: Float[Array, "S A L"]  # bounds the error in `reward`
    refined: Bool[Array, "L"]  # whether any estimate has been banked

    def total(self, estimate: Estimate) -> tuple[Array, Array]:
        """The best guess of the whole problem's gain and deviation: mid-way between the bounds."""
        middle = jnp.where(estimate.gain == 0, 0, (estimate.low + estimate.high) / 2)
        deviation = self.deviation + (estimate.backed_up - middle)
        return self.gain + middle, deviation


class Estimate(NamedTuple):
    """Values of the remaining problem, and what one backup says about them."""

    deviation: Float[Array, "S L"]
    q_values: Float[Array, "S A L"]
    choice: Choice | None  # of a soft greedy step
    low: Float[Array, "L"]  # the smallest residual
    high: Float[Array, "L"]  # the largest
    rounding: Float[Array, "L"]  # bounds the error in each residual
    promise: Float[Array, "L"]  # the `error` that meets the accuracy asked for
    tolerance: Float[Array, "L"]  # the `error` aimed for, which may be smaller

    @property
    def gain(self) -> Array:
        # Terminal states have residual 0, so their models have gain 0 and they stay worth 0.
        return lanes.nearest_zero(self.low, self.high)

    @property
    def span(self) -> Array:
        return self.high - self.low

    @property
    def error(self) -> Array:
        """The error bound, in reward per step."""
        return self.span + 2 * self.rounding

    @property
    def accurate(self) -> Bool[Array, "L"]:
        return self.error <= self.promise

    @property
    def at_floor(self) -> Bool[Array, "L"]:
        return self.span <= 2 * self.rounding

    @property
    def goal(self) -> Array:
        """The span at which iterating stops, accurate or at the floor."""
        return jnp.maximum(self.tolerance - 2 * self.rounding, 2 * self.rounding)

    @property
    def actions(self) -> Int[Array, "S L"]:
        return lanes.best_actions(self.q_values)

    @property
    def policy(self) -> Array:
        """The greedy policy, as actions `[S, L]` or probabilities `[S, A, L]`."""
        return self.actions if self.choice is None else self.choice.policy

    @property
    def backed_up(self) -> Float[Array, "S L"]:
        return lanes.best(self.q_values) if self.choice is None else self.choice.values

    @property
    def residual(self) -> Float[Array, "S L"]:
        return self.backed_up - self.deviation - self.gain


class Bellman(NamedTuple):
    """The equation being solved, and the accuracy wanted."""

    transitions: Transitions
    discounting: Discounting
    greedy: Greedy
    rtol: Float[Array, "L"]
    reward_scale: Float[Array, "L"]

    def backup(self, bank: Bank, deviation: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        discount = self.discounting.state_discount[:, None]
        return bank.reward + discount * self.transitions.expect(deviation)

    def assess(self, bank: Bank, deviation: Array | None = None) -> Estimate:
        """Backs up `deviation`, or zeros, which needs no look at the transitions."""
        if deviation is None:
            deviation, q_values = jnp.zeros_like(bank.deviation), bank.reward
            size = jnp.zeros_like(bank.gain)
        else:
            low, high = lanes.extremes(deviation)
            level = lanes.nearest_zero(low, high)
            deviation, size = deviation - level, jnp.maximum(high - level, level - low)
            q_values = self.backup(bank, deviation)
        choice = self.greedy.choose(q_values)
        if choice is None:
            low, high = lanes.extremes(lanes.best(q_values) - deviation)
        else:
            low, high = _narrowest_range(choice.values - deviation, choice.rounding)
        gain = lanes.nearest_zero(low, high)

        eps, factor = jnp.finfo(gain.dtype).eps, rounding_factor(self.transitions.num_terms)
        rounding = eps * (factor * size + jnp.maximum(high, -low))
        per_step = bank.gain + gain + self.discounting.leak * (bank.deviation + deviation)
        value_scale = lanes.peak(per_step) - (high - low)
        # Once values are banked, half the allowance goes to the rounding of the new rewards.
        rtol = jnp.where(bank.refined, self.rtol / 2, self.rtol - 2 * eps)
        promise = rtol * jnp.maximum(value_scale, 0)
        # A large constant or penalty in the rewards loosens the promise, but must change no action.
        tolerance = jnp.minimum(promise, 2 * rtol * self.reward_scale)
        return Estimate(deviation, q_values, choice, low, high, rounding, promise, tolerance)

    def deposit(self, bank: Bank, estimate: Estimate) -> Bank:
        """Moves `estimate` into the bank."""
        discount = self.discounting.state_discount[:, None]
        leaked = (self.discounting.leak * estimate.deviation)[:, None]
        drift, drift_size = self.transitions.drift(estimate.deviation)
        reward = bank.reward - estimate.gain
        terms = _finite_size(reward) + jnp.abs(leaked) + discount * drift_size
        factor = rounding_factor(self.transitions.num_terms) * jnp.finfo(reward.dtype).eps
        return Bank(
            gain=bank.gain + estimate.gain,
            deviation=bank.deviation + estimate.deviation,
            reward=(reward - leaked) + discount * drift,
            rounding=bank.rounding + factor * terms,
            refined=jnp.ones_like(bank.refined),
        )


def _narrowest_range(vector: Array, slack: Array) -> tuple[Array, Array]:
    """The narrowest range that holds every entry, if each may move by its `slack`."""
    low, high = lanes.stored(vector + slack).min(0), lanes.stored(vector - slack).max(0)
    common = lanes.nearest_zero(high, low)
    return lanes.stored((jnp.where(low > high, common, low), jnp.where(low > high, common, high)))


def _finite_size(table: Array) -> Array:
    return jnp.where(jnp.isfinite(table), jnp.abs(table), 0)


def open_bank(rewards: Rewards, num_terms: int, num_lanes: int) -> Bank:
    """Banks the part of the rewards that every state can earn."""
    best = lanes.best(rewards.mean)
    gain = lanes.nearest_zero(*lanes.extremes(best))
    reward = rewards.minus(gain)
    eps = jnp.finfo(reward.dtype).eps
    rounding = eps * (_finite_size(reward) + rounding_factor(num_terms) * rewards.spread)
    bank = Bank(gain, jnp.zeros_like(best), reward, rounding, jnp.zeros(1, bool))
    return lanes.widen(bank, num_lanes)


def reward_scale(bank: Bank) -> Float[Array, "L"]:
    """How much the best reward differs between states, prohibitive penalties aside."""
    best = lanes.best(bank.reward)
    size = jnp.abs(best)
    ordinary = size <= lanes.total(size, 0) / len(size)
    typical = lanes.total(jnp.where(ordinary, size, 0), 0) / lanes.total(
        ordinary.astype(size.dtype), 0
    )
    _, span = lanes.centre(best)
    scale = jnp.where((typical > 0) & (span > _OUTLIER_RATIO * typical), typical, span)
    return jnp.where(scale > 0, scale, jnp.inf)
