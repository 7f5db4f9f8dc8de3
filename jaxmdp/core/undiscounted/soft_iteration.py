"""Newton's method for the soft optimum without discounting, over lanes.

Each step finds a policy's gain and bias exactly (`expansion`). The next policy is the softmax of
its advantages, over the actions that lead to the best gain. Values rise from step to step, so where
the optimum is infinite the exits grow ever less likely, until they close and leave a gain.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration.greedy import Softmax
from jaxmdp.core.process import Rewards, default_rtol
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.undiscounted.expansion import Expansion, LongRun, summarise

# An action this many temperatures behind, and so 1e-13 times as likely, is never taken.
_NEGLIGIBLE = 30
# A value that diverges slowly takes a step for each of those temperatures.
_MAX_STEPS = 4 * _NEGLIGIBLE
# Gains this close to the best, relative to its lead, count as the best.
_GAIN_TOLERANCE = 1e-3
# A bound below this many default tolerances is trusted at any temperature.
_ROOM = 10


class SoftOptimum(NamedTuple):
    long_run: LongRun  # its `excess` is relative to the soft maximum
    log_policy: Float[Array, "S A ..."]
    error_bound: Float[Array, "..."]  # for the states without a gain
    accurate: Bool[Array, "..."]
    steps: Int[Array, "..."]

    @classmethod
    def zeros(cls, like: Float[Array, "S A ..."]) -> SoftOptimum:
        long_run = LongRun.zeros(like)
        no = long_run.idle[0]
        return cls(long_run, long_run.excess, long_run.gain[0], no, no.astype(jnp.int32))


class _Search(NamedTuple):
    optimum: SoftOptimum
    q_values: Float[Array, "S A L"]  # whose softmax is the next policy
    passing: Bool[Array, "S L"]  # the states that were transient, with a finite value
    diverging: Bool[Array, "S L"]
    active: Bool[Array, "L"]


def optimise(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    softmax: Softmax,
    q_values: Float[Array, "S A L"],
    limit: Int[Array, "L"],
    *,
    num_lanes: int,
) -> SoftOptimum:
    """Starts from the softmax of `q_values`. A lane whose `limit` on steps is 0 is left alone."""
    limit = jnp.minimum(limit, _MAX_STEPS + len(terminal))

    def step(search: _Search) -> _Search:
        after = _step(transitions, rewards, terminal, softmax, search)
        after = after._replace(active=after.active & (after.optimum.steps < limit))
        return lanes.select(search.active, after, search)

    blank = SoftOptimum.zeros(rewards.mean)
    start = _Search(blank, q_values, blank.long_run.idle, blank.long_run.idle, limit > 0)
    return lax.while_loop(lambda s: s.active.any(), step, lanes.widen(start, num_lanes)).optimum


def _step(
    transitions: Transitions, rewards: Rewards, terminal: Array, softmax: Softmax, search: _Search
) -> _Search:
    available, temperature = ~jnp.isneginf(rewards.mean), softmax.temperature
    negligible = _NEGLIGIBLE * temperature[:, None]
    taken = softmax.advantages(search.q_values) >= -negligible
    current = jnp.where(taken, search.q_values, -jnp.inf)
    policy, surprise = softmax.choose(current).policy, -softmax.advantages(current)
    entropy = lanes.under(policy, surprise)
    # A free loop with an exit is worth `temperature * log(1 / leak)`, which is infinite without
    # being a gain. It is given one, so that the states that can reach it find out.
    bonus = (entropy + jnp.where(search.diverging, temperature, 0))[:, None]
    spread = rewards.spread + lanes.under(policy, jnp.abs(surprise))[:, None]
    earned = Rewards(rewards.mean, rewards.remainder + bonus, spread)
    level = rewards.level(policy)
    expansion = Expansion.of(transitions, earned, terminal, policy, level)
    bias, gain_gaps = expansion.refine(expansion.gain.excess), expansion.gain_gaps()
    long_run, finite = summarise(expansion, bias, gain_gaps), expansion.gain.values == 0
    closed = search.passing & expansion.structure.recurrent & finite

    lead = lanes.best(jnp.where(available, gain_gaps, -jnp.inf))[:, None]
    allowed = available & (gain_gaps >= lead - _GAIN_TOLERANCE * jnp.abs(lead))
    excess = jnp.where(available, long_run.excess - entropy[:, None], -jnp.inf)
    q_values = jnp.where(allowed, excess, -jnp.inf)
    choice = softmax.choose(q_values)
    step_error = expansion.step_error(bias) + choice.rounding
    error = 2 * expansion.error_bound(step_error + jnp.abs(choice.values))
    error = lanes.peak(jnp.where(finite, error + expansion.eps * jnp.abs(bias.values), 0))

    # What dropping unlikely actions loses, no further step would win back.
    dropped = lanes.total(jnp.where(taken, 0, choice.policy), 1)
    lost = jnp.where(dropped < 2 * math.exp(-_NEGLIGIBLE), 2 * dropped * temperature, 0)
    improves = (choice.values > step_error + lost) | lanes.largest(taken & ~allowed, 1)

    # Behind exits too rare to resolve, advantages only show which of those exits to close.
    settled, noise = expansion.settled(bias), 4 * expansion.rounding * lanes.peak(bias.values)
    closing = taken & (softmax.advantages(q_values) < -negligible - noise)
    closing &= ~settled & lanes.largest(taken & ~closing, 1)[:, None]
    next_q_values = jnp.where(closing.any((0, 1)), jnp.where(closing, -jnp.inf, current), q_values)

    finished = ~(improves | closed | lanes.largest(closing, 1)).any(0)
    # The bound counts this policy's steps. An error near the temperature could change their number
    # without limit, as it does where the rewards round a loop cancel.
    scale = _ROOM * default_rtol(error.dtype) * lanes.peak(jnp.where(finite, bias.values, 0))
    stable = error <= jnp.maximum(lanes.largest(temperature, 0) / 2, scale)
    accurate = finished & settled & stable & jnp.isfinite(long_run.bias).all(0)
    return _Search(
        optimum=SoftOptimum(
            long_run=long_run._replace(excess=excess - choice.values[:, None]),
            log_policy=softmax.values_and_log_policy(q_values)[1],
            error_bound=jnp.where(accurate, error, jnp.inf),
            accurate=accurate,
            steps=search.optimum.steps + 1,
        ),
        q_values=jnp.where(closed.any(0), current, next_q_values),
        passing=finite & ~expansion.structure.recurrent,
        diverging=search.diverging | closed,
        active=~finished,
    )
