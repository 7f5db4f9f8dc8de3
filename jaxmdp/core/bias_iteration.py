"""Policy iteration for the best gain and, given that, the best bias (Veinott, 1966), over lanes.

Actions are compared on the three terms of `expansion` in turn. The third finds loops that tie step
by step with the policy, but would be worth more if they were never left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.expansion import Expansion, LongRun, Term, summarise
from jaxmdp.core.process import Rewards, default_rtol
from jaxmdp.core.transitions import Transitions

_GAIN, _BIAS, _DELAY = range(3)
# Any gap above its own rounding is tried at first, since a rare exit can magnify it. After this
# many steps that achieved nothing, a gap must also exceed the noise, and then ever more of it.
_FREE_SETBACKS = 2
_MAX_SETBACKS = 12


class Optimum(NamedTuple):
    long_run: LongRun
    actions: Int[Array, "S ..."]
    tied: Bool[Array, "S A ..."]  # in gain and bias
    lasting: Bool[Array, "S A ..."]  # tied in delay too, so that they may be taken for ever
    passing: Bool[Array, "S A ..."]  # tied, and seen to lead away for good
    error: Float[Array, "S ..."]  # in the bias
    gain_error: Float[Array, "..."]
    accurate: Bool[Array, "..."]
    finished: Bool[Array, "..."]
    steps: Int[Array, "..."]

    @classmethod
    def zeros(cls, like: Float[Array, "S A ..."]) -> "Optimum":
        long_run = LongRun.zeros(like)
        vector, none, no = long_run.gain, long_run.excess != 0, long_run.idle[0]
        actions, steps = vector.astype(jnp.int32), no.astype(jnp.int32)
        return cls(long_run, actions, none, none, none, vector, vector[0], no, no, steps)


class _Comparison(NamedTuple):
    """The actions compared on the terms before `depth`."""

    depth: Int[Array, ""]
    pending: Term  # the start of the next term
    rivals: Bool[Array, "S A L"]  # the other actions that still tie
    behind: Bool[Array, "S A L"]  # whether an action has only tied thanks to the noise
    proposal: Int[Array, "S L"]
    gambles: Bool[Array, "S L"]  # whether the proposed action is one of those
    material: Bool[Array, "L"]  # whether the proposal should raise the gain or the bias
    unresolved: Bool[Array, "L"]  # whether refinement failed where it was needed
    gain_gaps: Float[Array, "S A L"]
    bias: Term
    tied: Bool[Array, "S A L"]


def _compare(
    expansion: Expansion, others: Array, slack: Float[Array, "L"], active: Array
) -> _Comparison:
    actions, gain = expansion.policy, expansion.gain

    def next_term(state: _Comparison) -> _Comparison:
        depth, rivals = state.depth, state.rivals
        term = expansion.refine(state.pending)
        gaps = expansion.leads(term)
        noise, value_noise = expansion.noise(term, rivals & active)
        # A gap in delay is what a loop would add to the bias, so the accuracy promised suffices.
        allowed = default_rtol(gaps.dtype) / 4 * jnp.abs(state.bias.values)[:, None]
        better = gaps > 2 * expansion.eps * term.size + slack * noise + allowed
        better &= rivals & (expansion.gaps(term.advantages) > 0)
        switch = lanes.largest(better, 1) & (state.proposal == actions)
        best = lanes.best_actions(jnp.where(better, gaps, -jnp.inf))
        rivals &= gaps >= -(noise + allowed)
        doubtful = rivals & (term.values != 0)[:, None] & (depth < _DELAY)

        size = (jnp.abs(term.values) + value_noise / expansion.rounding)[:, None]
        delay = jnp.broadcast_arrays(-term.values[:, None], size, gaps)[:2]
        return _Comparison(
            depth=depth + 1,
            pending=lanes.select(depth == _GAIN, gain.excess, Term(0 * term.values, *delay)),
            rivals=rivals,
            behind=state.behind | (gaps < 0),
            proposal=jnp.where(switch, best, state.proposal),
            gambles=state.gambles
            | (switch & lanes.under(best, state.behind.astype(jnp.int8)).astype(bool)),
            material=state.material | (switch.any(0) & (depth < _DELAY)),
            unresolved=state.unresolved | (doubtful.any((0, 1)) & ~expansion.settled(term)),
            gain_gaps=jnp.where((depth == _GAIN) & ~rivals & others, gaps, state.gain_gaps),
            bias=lanes.select(depth == _BIAS, term, state.bias),
            tied=jnp.where(depth == _BIAS, rivals, state.tied),
        )

    def undecided(state: _Comparison) -> Array:
        tying = (state.rivals & active & ~state.material).any()
        return state.depth < jnp.where(tying, _DELAY + 1, _DELAY)

    varies = (gain.centred != gain.centred[0]).any()
    no, zeros = jnp.zeros_like(active), jax.tree.map(jnp.zeros_like, gain.excess)
    start = _Comparison(
        depth=jnp.where(varies, _GAIN, _BIAS).astype(jnp.int32),
        pending=lanes.select(varies, gain.as_term(), gain.excess),
        rivals=others,
        behind=jnp.zeros_like(others),
        proposal=actions,
        gambles=jnp.zeros_like(others[:, 0]),
        material=no,
        unresolved=no,
        gain_gaps=zeros.advantages,
        bias=zeros,
        tied=others,
    )
    return lax.while_loop(undecided, next_term, start)


class _Search(NamedTuple):
    optimum: Optimum
    proposal: Int[Array, "S L"]
    gambles: Bool[Array, "S L"]
    refuted: Bool[Array, "S A L"]  # actions that seemed to tie, and turned out worse
    material: Bool[Array, "L"]
    active: Bool[Array, "L"]
    setbacks: Int[Array, "L"]
    best_gain: Float[Array, "S L"]
    best_bias: Float[Array, "S L"]  # since the gain last rose


def optimise(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    actions: Int[Array, "S L"],
    limit: Int[Array, "L"],
    *,
    num_lanes: int,
) -> Optimum:
    """Improves `actions` for at most `limit` steps. A lane whose limit is 0 is left alone."""
    num_states, num_actions, _ = rewards.mean.shape
    available = ~jnp.isneginf(rewards.mean)
    # Steps that only reduce delay may be needed for each state, and never count as setbacks.
    limit = jnp.minimum(limit, 100 + 10 * num_states * num_actions)

    def step(search: _Search) -> _Search:
        actions, setbacks = search.proposal, search.setbacks
        expansion = Expansion.of(transitions, rewards, terminal, actions)
        gain, chosen = expansion.gain, lanes.choices(actions, num_actions)
        doublings = (setbacks - _FREE_SETBACKS).astype(gain.values.dtype) / 2
        slack = jnp.where(doublings < 0, 0, jnp.exp2(doublings))
        others = available & ~chosen & ~terminal[:, None] & ~search.refuted
        found = _compare(expansion, others, slack, search.active)
        long_run = summarise(expansion, found.bias, found.gain_gaps)

        bias, margin = found.bias.values, 2 * expansion.eps * jnp.abs(found.bias.values)
        gain_rose = (gain.values > search.best_gain).any(0)
        gain_fell = (gain.values < search.best_gain - 2 * gain.error - gain.centred_error).any(0)
        best_bias = jnp.where(gain_rose, -jnp.inf, search.best_bias)
        bias_rose = (bias > best_bias + margin).any(0) & ~gain_fell
        setbacks += (search.material & ~gain_rose & ~bias_rose).astype(jnp.int32)

        hidden = jnp.where(found.tied, long_run.excess + expansion.eps * found.bias.size, 0)
        hidden = jnp.maximum(lanes.best(hidden), 0)
        error = expansion.error_bound(expansion.step_error(found.bias))
        rtol = default_rtol(bias.dtype)
        tolerance = rtol * lanes.peak(jnp.abs(bias) + expansion.mean(found.bias.size))
        fell = gain_fell | (bias < best_bias - 2 * error - tolerance).any(0)
        error += expansion.error_bound(hidden)
        # Idling instead could add as much as the comparison of delays allowed.
        error += jnp.where(found.tied.any((0, 1)), rtol / 4 * jnp.abs(bias), 0)
        # A search that has ignored no gap is sound anyway: its gain rose by too little to show.
        regressed = (slack > 0) & (fell | (lanes.peak(hidden) > tolerance))
        time = expansion.structure.steps()
        nearer = transitions.expect(time) < (1 - expansion.rounding) * time[:, None]
        fixed = chosen | (available & terminal[:, None])
        finished = (found.proposal == actions).all(0)
        sound = jnp.isfinite(long_run.bias).all(0) & ~found.unresolved & ~regressed
        optimum = Optimum(
            long_run=long_run,
            actions=actions,
            tied=found.tied | fixed,
            lasting=found.rivals | fixed,
            passing=found.tied & nearer & ~expansion.structure.recurrent[:, None],
            error=error,
            gain_error=lanes.peak(gain.error + gain.centred_error + hidden),
            accurate=finished & sound,
            finished=finished,
            steps=search.optimum.steps + 1,
        )
        after = _Search(
            optimum=optimum,
            proposal=found.proposal,
            gambles=found.gambles,
            refuted=search.refuted | (chosen & (search.gambles & fell)[:, None]),
            material=found.material,
            active=~finished & (optimum.steps < limit) & (setbacks < _MAX_SETBACKS),
            setbacks=setbacks,
            best_gain=jnp.maximum(search.best_gain, gain.values),
            best_bias=jnp.where(gain_fell, best_bias, jnp.maximum(best_bias, bias)),
        )
        return lanes.select(search.active, after, search)

    blank = Optimum.zeros(rewards.mean)
    lowest = blank.error - jnp.inf
    start = _Search(
        blank,
        actions,
        blank.long_run.idle,
        blank.tied,
        blank.finished,
        limit > 0,
        blank.steps,
        lowest,
        lowest,
    )
    start = lanes.widen(start, num_lanes)
    return lax.while_loop(lambda search: search.active.any(), step, start).optimum
