"""Trying a policy and a few improvements on it, over lanes, until one is proven optimal."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.scheduling.stragglers import more_than
from jaxmdp.core.undiscounted.expansion import LongRun

_MAX_STEPS = 4
# Another step of a whole group costs about as much as full care for one lane in this many.
_LANES_PER_STEP = 32


class Verdict(NamedTuple):
    """What a policy earns, with one gain for all states, and whether it `holds` as the optimum."""

    gain: Float[Array, "..."]
    bias: Float[Array, "S ..."]
    delay: Float[Array, "S ..."]
    advantages: Float[Array, "S A ..."]
    better: Bool[Array, "S A ..."]
    tied: Bool[Array, "S A ..."]
    gain_error: Float[Array, "..."]
    bias_error: Float[Array, "..."]  # 0 if there is a gain
    holds: Bool[Array, "..."]

    def long_run(self, terminal: Bool[Array, "S ..."]) -> LongRun:
        blank = LongRun.zeros(self.advantages)
        return blank._replace(
            gain=blank.gain + self.gain,
            gain_error=blank.gain + self.gain_error,
            bias=self.bias,
            delay=self.delay,
            excess=jnp.where(jnp.isneginf(self.advantages), 0, self.advantages),
            gain_ahead=blank.gain_ahead + self.gain,
            idle=terminal,
        )


class Trial(NamedTuple):
    verdict: Verdict
    actions: Int[Array, "S ..."]
    steps: Int[Array, "..."]
    active: Bool[Array, "..."]


Judge = Callable[[Int[Array, "S L"], Bool[Array, "L"]], Verdict]


def untried(like: Float[Array, "S A L"], actions: Array, active: Bool[Array, "L"]) -> Trial:
    """A trial with a blank verdict, which does not hold."""
    table, actions = jnp.zeros_like(like), lanes.widen(actions, len(active))
    vector, zero, none = table[:, 0], table[0, 0], table != 0
    blank = Verdict(zero, vector, vector, table, none, none, zero, zero, none[0, 0])
    return Trial(blank, actions, jnp.zeros_like(actions[0]), active)


def run(
    judge: Judge, like: Float[Array, "S A L"], actions: Int[Array, "S L"], limit: Int[Array, "L"]
) -> Trial:
    """Gives `judge` at most `limit` policies in each lane, and says which lanes are active."""
    num_lanes = like.shape[2]
    limit = lanes.widen(jnp.minimum(limit, _MAX_STEPS), num_lanes)

    def step(last: Trial) -> Trial:
        better, active = last.verdict.better, last.active
        best = lanes.best_actions(jnp.where(better, last.verdict.advantages, -jnp.inf))
        actions = lanes.stored(jnp.where(lanes.best(better), best, last.actions))
        verdict, steps = judge(actions, active), last.steps + 1
        improvable = lanes.largest(lanes.best(verdict.better), 0) & ~verdict.holds
        return lanes.select(
            active, Trial(verdict, actions, steps, improvable & (steps < limit)), last
        )

    def going(trial: Trial) -> Array:
        waiting = (trial.active & (trial.steps == 0)).any()
        return waiting | more_than(num_lanes // _LANES_PER_STEP, trial.active)

    return lax.while_loop(going, step, untried(like, actions, limit > 0))
