"""Backward induction over lanes, with rounding that does not grow with the horizon.

A plain step rounds the whole value, and those errors add up. Here each block of steps starts by
*banking* the values (see `estimate`), so its steps round only what has changed since. The changes
are added to sums that keep their low digits. Once a step moves every state equally, MacQueen's
bound gives all earlier steps at once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration.estimate import open_bank, reward_scale
from jaxmdp.core.iteration.greedy import Greedy, Maximum, Softmax
from jaxmdp.core.process import Discounting, Rewards, default_rtol, rounding_factor
from jaxmdp.core.transitions import Transitions

# Banking costs two or three steps. A block's rounding is about this many times that of its change.
_BLOCK = 8
# A value that shrinks this much, as on escaping a penalty, would lose its digits to the bank.
_COLLAPSE = 64


class Follow(NamedTuple):
    """Takes the place of a greedy step to evaluate a policy, which may earn a bonus."""

    policy: Array
    bonus: Float[Array, "S ..."] | None

    def values(self, q_values: Array) -> Array:
        return lanes.under(self.policy, q_values) + (0 if self.bonus is None else self.bonus)


class Schedule(NamedTuple):
    """A `Follow` for each step, along the first axis."""

    steps: Follow


Rule = Greedy | Follow | Schedule


class Sum(NamedTuple):
    """`high + low`, where `low` holds the digits that `high` has no room for."""

    high: Array
    low: Array

    def plus(self, term: Array) -> Sum:
        term = lanes.stored(term + self.low)
        high = lanes.stored(self.high + term)
        taken = high - self.high
        return Sum(high, (self.high - (high - taken)) + (term - taken))


class Values(NamedTuple):
    """A level that all states share, and a deviation from it."""

    level: Sum
    deviation: Sum


class Plan(NamedTuple):
    """What each step is worth and does. Values are `levels + deviations`."""

    values: Float[Array, "T+1 S ..."]
    levels: Float[Array, "T+1 ..."]
    deviations: Float[Array, "T+1 S ..."]
    actions: Int[Array, "T S ..."] | None  # for a greedy step
    log_policy: Float[Array, "T S A ..."] | None  # for a soft one
    error_bound: Float[Array, "..."]


class _Block(NamedTuple):
    """The outcome of some steps."""

    values: Values
    rate: Float[Array, "L"]  # what each step added to the level, before discounting
    change: Float[Array, "S L"]  # in the deviation, on the last step
    size: Float[Array, "L"]  # of the last vector that a step rounded
    most: Float[Array, "L"]  # bounds that of any, for a rule that does not vary
    collapsed: Bool[Array, "S L"]


class _Progress(NamedTuple):
    remaining: Int[Array, ""]
    values: Values
    bankable: Bool[Array, "S L"]
    largest: Float[Array, "L"]  # absolute value so far
    rounding: Float[Array, "L"]  # an estimate of what the steps have added so far
    error_bound: Float[Array, "L"]
    rate: Float[Array, "L"]  # what further steps would add to the level, before discounting
    doubt: Float[Array, "L"]  # bounds the error in that, for any state
    settled: Bool[Array, "L"]


def discounted_count(steps: Array | int, leak: Array) -> Array:
    """`1 + discount + ...`, to `steps` terms, of which there must be at least one."""
    steps = jnp.asarray(steps).astype(leak.dtype)
    return jnp.where(leak > 0, -jnp.expm1(steps * jnp.log1p(-leak)) / leak, steps)


def _rule_at(rule: Rule, step: Array) -> Greedy | Follow:
    if isinstance(rule, Schedule):
        return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, step, 0, False), rule.steps)
    return rule


def _decide(rule: Greedy | Follow, q_values: Array) -> tuple[Array, Array | None, Array | None]:
    """Values, actions and log probabilities, as far as the rule has any."""
    if isinstance(rule, Softmax):
        values, log_policy = rule.values_and_log_policy(q_values)
        return values, lanes.best_actions(log_policy), log_policy
    actions = lanes.best_actions(q_values) if isinstance(rule, Maximum) else None
    return rule.values(q_values), actions, None


class Induction(NamedTuple):
    transitions: Transitions
    rewards: Rewards
    discounting: Discounting
    rule: Rule
    floating: Bool[Array, "L"]  # whether values may have a level, which terminal states forbid

    def run(self, final: Values, horizon: int, valid: Array) -> tuple[Plan, Values]:
        """Steps back from `final`, which has every lane. Also gives the first values in full."""
        zero, no = jnp.zeros_like(final.level.high), jnp.zeros(final.level.high.shape, bool)
        everywhere = jnp.ones(final.deviation.high.shape, bool)
        start = _Progress(jnp.int32(horizon), final, everywhere, zero, zero, zero, zero, zero, no)
        greedy = self.rule if isinstance(self.rule, Softmax) else Maximum()
        scale = greedy.resolution(
            reward_scale(open_bank(self.rewards, self.transitions.num_terms, len(zero)))
        )

        def unfinished(carry: tuple[_Progress, Any]) -> Array:
            return (carry[0].remaining > 0) & (valid & ~carry[0].settled).any()

        state, records = lax.while_loop(
            unfinished,
            lambda carry: self._advance(*carry, scale),
            (start, self._blank_records(final, horizon)),
        )
        return self._extrapolate(state, records, valid), state.values

    def _blank_records(self, final: Values, horizon: int) -> tuple[Any, ...]:
        """Levels, deviations, actions and log probabilities for each step."""
        q_values = lanes.widen(self.rewards.mean, lanes.count(final))
        _, *decisions = jax.eval_shape(_decide, _rule_at(self.rule, jnp.int32(0)), q_values)
        return (
            *(jnp.broadcast_to(part.high, (horizon + 1, *part.high.shape)) for part in final),
            *jax.tree.map(lambda x: jnp.zeros((horizon, *x.shape), x.dtype), decisions),
        )

    def _advance(self, state: _Progress, records: Any, scale: Array) -> tuple[_Progress, Any]:
        """Takes a block of steps, or prepares to take it again if banking lost digits."""
        discount, leak = self.discounting.discount, self.discounting.leak
        eps, rtol = jnp.finfo(leak.dtype).eps, default_rtol(leak.dtype)
        # Values that keep moving without growing could use up the accuracy. Single steps use none.
        careful = (state.rounding > rtol / 2 * state.largest).any()
        count = jnp.minimum(state.remaining, jnp.where(careful, 1, _BLOCK).astype(jnp.int32))
        block, records = self._take_steps(state, count, records)
        remaining, (level, deviation) = state.remaining - count, block.values

        low, high = lanes.extremes(block.change)
        middle = jnp.where(self.floating, (low + high) / 2, 0)
        rate = block.rate + discount * middle
        reach = discounted_count(jnp.maximum(remaining, 1), leak)
        lowest, highest = lanes.extremes(deviation.high)
        largest = jnp.maximum(
            state.largest, jnp.maximum(level.high + highest, -level.high - lowest)
        )
        first = level.high + (rate - leak * level.high) * reach
        eventual = jnp.maximum(largest, jnp.maximum(first + highest, -first - lowest))
        settled = ~(high - low > rtol * jnp.minimum(eventual / (4 * reach), scale))

        steps = count.astype(leak.dtype)
        decay = 1 - leak * discounted_count(count, leak)
        sizes = lanes.peak(state.values.deviation.high) + block.most
        step_error = self._step_error(sizes, block.rate)
        after = _Progress(
            remaining=remaining,
            values=block.values,
            bankable=jnp.ones_like(state.bankable),
            largest=largest,
            rounding=decay * state.rounding + 2 * eps * (steps - 1) * (block.size + high - low),
            error_bound=state.error_bound + steps * step_error,
            rate=rate,
            doubt=(high - low) + step_error,
            settled=settled & (not isinstance(self.rule, Schedule)),
        )
        again = state._replace(bankable=state.bankable & ~block.collapsed)
        return lanes.select(block.collapsed.any(), again, after), records

    def _take_steps(self, state: _Progress, count: Array, records: Any) -> tuple[_Block, Any]:
        discounting, (level, deviation) = self.discounting, state.values
        discount = discounting.state_discount[:, None]
        rule = _rule_at(self.rule, state.remaining - 1)

        def common_part(values: Array) -> Array:
            return jnp.where(self.floating, lanes.nearest_zero(*lanes.extremes(values)), 0)

        def deposit(reward: Array) -> Array:
            leaked = (discounting.state_leak * bank)[:, None]
            return (reward - leaked) + discount * self.transitions.drift(bank)[0]

        # The deviation's common part would never decay, and could come to cancel with the level.
        shift = common_part(deviation.high)
        level, deviation = level.plus(shift), deviation.plus(-shift)
        earned = (Maximum() if isinstance(rule, Softmax) else rule).values(self.rewards.mean)
        offset, bank = common_part(earned), jnp.where(state.bankable, deviation.high, 0)
        reward = lanes.when(
            bank != 0, deposit, lanes.widen(self.rewards.minus(offset), bank.shape[1])
        )
        residual = lanes.stored(rule.values(reward))
        gain = common_part(residual)
        reward = lanes.stored(reward - gain)
        trend = (offset - discounting.leak * level.high) + gain

        def step(done: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, later, rise, records = carry
            time = state.remaining - 1 - done
            q_values = lanes.stored(reward + discount * self.transitions.expect(later))
            now, *decision = _decide(_rule_at(self.rule, time), q_values)
            now, rise = lanes.stored(now), trend + discounting.discount * rise
            records = jax.tree.map(
                lambda record, row: lax.dynamic_update_index_in_dim(record, row, time, 0),
                records,
                (level.high + rise, bank + now, *decision),
            )
            return later, now, rise, records

        pending = (deviation.high - bank) + deviation.low
        start = pending, pending, jnp.zeros_like(trend), records
        later, now, rise, records = lax.fori_loop(jnp.int32(0), count, step, start)
        values = Values(level.plus(rise), Sum(bank, jnp.zeros_like(bank)).plus(now))
        ordinary = jnp.abs(values.deviation.high) + lanes.peak(earned - offset)
        collapsed = jnp.abs(bank) > _COLLAPSE * ordinary
        most = lanes.peak(pending) + _BLOCK * lanes.peak(residual - gain)
        return _Block(values, offset + gain, now - later, lanes.peak(now), most, collapsed), records

    def _step_error(self, size: Array, rate: Array) -> Float[Array, "L"]:
        """A bound on what one step adds to the error, rounding of the inputs included."""
        eps, spread = jnp.finfo(size.dtype).eps, lanes.largest(lanes.best(self.rewards.spread), 0)
        factor = rounding_factor(self.transitions.num_terms)
        error = eps * (factor * (4 * size + spread) + _BLOCK * jnp.abs(rate))
        if isinstance(self.rule, Softmax):
            error += self.rule.worst_rounding(self.rewards.mean)
        return error

    def _extrapolate(self, state: _Progress, records: Any, valid: Array) -> Plan:
        """Fills in the steps that remain, in which only the level moves."""
        leak, remaining = self.discounting.leak, state.remaining
        eps = jnp.finfo(leak.dtype).eps

        def repeat_last(record: Array) -> Array:
            times = lax.broadcasted_iota(jnp.int32, record.shape, 0)
            return jnp.where(times < remaining, lax.dynamic_index_in_dim(record, remaining), record)

        levels, deviations, actions, log_policy = jax.tree.map(repeat_last, records)
        further = remaining - lax.broadcasted_iota(jnp.int32, (len(levels), 1), 0)
        counts = lanes.stored(jnp.where(further > 0, discounted_count(further, leak), 0))
        decay = jnp.where(further > 0, jnp.exp(further.astype(leak.dtype) * jnp.log1p(-leak)), 1)
        levels = lanes.stored(jnp.where(valid, decay * levels + state.rate * counts, jnp.nan))
        size = lanes.peak(levels) + lanes.peak(state.values.deviation.high) + state.largest
        error_bound = state.error_bound + state.doubt * counts[0] + _BLOCK * eps * size
        temperature = lanes.peak(self.rule.temperature) if isinstance(self.rule, Softmax) else 0
        final = lanes.peak(levels[-1] + deviations[-1])
        faint = self.rewards.too_faint(self.transitions.num_terms, final + temperature)
        return Plan(
            values=levels[:, None] + deviations,
            levels=levels,
            deviations=deviations,
            actions=None if actions is None else jnp.where(valid, actions, -1),
            log_policy=None if log_policy is None else jnp.where(valid, log_policy, jnp.nan),
            error_bound=jnp.where(faint, jnp.inf, error_bound),
        )
