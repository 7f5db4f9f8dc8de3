"""Policy iteration for the best gain and, given that, the best bias (Veinott, 1966), over lanes.

Actions are compared on the three terms of `expansion` in turn, and the policy moves only on a lead
in gain or bias that noise cannot explain. When none is left, two kinds of *trial* start from it:

- *Bold* steps follow smaller leads too, since a rare exit can magnify them.
- *Exploring* steps follow leads in delay among the actions that tie. They find loops that match
  the policy step by step, but are worth more if they are never left.

A trial is adopted only in the states where it proves better. Noise would otherwise lead to loops
that are almost never left, and many near ties would add up to a loss.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import Rewards, default_rtol
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.undiscounted.expansion import Expansion, LongRun, Term, summarise

_GAIN, _BIAS, _DELAY = range(3)
# A lane's phase is 0 outside trials, then the number of bold steps, and at last this.
_EXPLORING = 4
# After the first number of steps that gain nothing, only trials are made. The second ends a lane.
_PATIENCE, _MAX_SETBACKS = 3, 8
# Probes have the size of the bound on rounding, times up to this. Real errors have that of `eps`.
_PROBE_EXCESS = 2


class Optimum(NamedTuple):
    long_run: LongRun
    actions: Int[Array, "S ..."]
    tied: Bool[Array, "S A ..."]  # in gain and bias
    lasting: Bool[Array, "S A ..."]  # tied in delay too, so that they may be taken for ever
    passing: Bool[Array, "S A ..."]  # chosen, or tied and seen to lead away for good
    error: Float[Array, "S ..."]  # in the bias
    gain_error: Float[Array, "..."]
    accurate: Bool[Array, "..."]
    blurred: Bool[Array, "..."]  # whether a long wait has magnified rounding in the bias too much
    finished: Bool[Array, "..."]
    steps: Int[Array, "..."]

    @classmethod
    def zeros(cls, like: Float[Array, "S A ..."]) -> Optimum:
        long_run = LongRun.zeros(like)
        vector, none, no = long_run.gain, long_run.excess != 0, long_run.idle[0]
        actions, steps = vector.astype(jnp.int32), no.astype(jnp.int32)
        return cls(long_run, actions, none, none, none, vector, vector[0], no, no, no, steps)


class _Comparison(NamedTuple):
    """The actions compared on the terms before `depth`, and the policies that this suggests."""

    depth: Int[Array, ""]
    pending: Term  # the start of the next term
    rivals: Bool[Array, "S A L"]  # the other actions that still tie
    firm: Int[Array, "S L"]
    bold: Int[Array, "S L"]
    exploring: Int[Array, "S L"]
    unresolved: Bool[Array, "L"]  # whether refinement failed where it was needed
    blurred: Bool[Array, "L"]
    gain_gaps: Float[Array, "S A L"]
    bias: Term
    tied: Bool[Array, "S A L"]


class _Search(NamedTuple):
    optimum: Optimum  # the last policy that was not a trial
    first_exploring: Int[Array, "S L"]
    actions: Int[Array, "S L"]  # the next to evaluate
    phase: Int[Array, "L"]
    active: Bool[Array, "L"]
    setbacks: Int[Array, "L"]
    best_gain: Float[Array, "S L"]  # less the level
    best_gain_error: Float[Array, "S L"]
    best_bias: Float[Array, "S L"]  # since the gain last rose


def _differs(actions: Int[Array, "S L"], others: Int[Array, "S L"]) -> Bool[Array, "L"]:
    return (actions != others).any(0)


def _compare(expansion: Expansion, others: Bool[Array, "S A L"], search: _Search) -> _Comparison:
    actions, gain = expansion.policy, expansion.gain
    # Exploring keeps the ties and the bias that it started from, so it cannot go round in circles.
    frozen = search.phase == _EXPLORING
    others &= ~frozen | search.optimum.tied

    def next_term(state: _Comparison) -> _Comparison:
        depth, last = state.depth, state.depth == _DELAY
        term = expansion.refine(state.pending)
        leads, counts = expansion.leads(term), last | ~frozen
        tolerance = _tolerance(expansion, term) * _PROBE_EXCESS * expansion.rounding / expansion.eps
        tolerance = jnp.where((depth == _BIAS) & search.active, tolerance, jnp.inf)
        noise, value_noise = expansion.noise(term, state.rivals & search.active & counts, tolerance)
        # A lead in delay is what a loop would add to the bias, so the accuracy promised suffices.
        noise += default_rtol(leads.dtype) / 4 * jnp.abs(state.bias.values)[:, None]
        ahead = state.rivals & (expansion.gaps(term.advantages) > 0)
        best = lanes.best_actions(jnp.where(ahead & (leads > noise), leads, -jnp.inf))
        clear = lanes.largest(ahead & (leads > noise), 1)
        ahead &= leads > 2 * expansion.eps * term.size
        slight = jnp.where(clear, best, lanes.best_actions(jnp.where(ahead, leads, -jnp.inf)))
        rivals = state.rivals & ((leads >= -noise) | ~counts)
        doubtful = rivals & (term.values != 0)[:, None] & ~last

        bias = jnp.where(frozen, search.optimum.long_run.bias, term.values)
        size = jnp.abs(bias) + value_noise / expansion.rounding
        delay = jnp.broadcast_arrays(-bias[:, None], size[:, None], leads)[:2]
        failed = (state.rivals & jnp.isnan(leads + noise)).any((0, 1))
        failed |= doubtful.any((0, 1)) & ~expansion.settled(term)
        venture = lanes.largest(ahead, 1) & ~last & (state.bold == actions)
        return _Comparison(
            depth=depth + 1,
            pending=lanes.select(depth == _GAIN, gain.excess, Term(jnp.zeros_like(bias), *delay)),
            rivals=rivals,
            firm=jnp.where(clear & ~last & (state.firm == actions), best, state.firm),
            bold=jnp.where(venture, slight, state.bold),
            exploring=jnp.where(clear & last, best, actions),
            unresolved=state.unresolved | failed,
            blurred=state.blurred | (lanes.peak(value_noise) > tolerance),
            gain_gaps=jnp.where((depth == _GAIN) & ~rivals & others, leads, state.gain_gaps),
            bias=lanes.select(depth == _BIAS, term, state.bias),
            tied=jnp.where(depth == _BIAS, rivals, state.tied),
        )

    def undecided(state: _Comparison) -> Array:
        moves_on = _differs(state.firm, actions) & (search.setbacks < _PATIENCE - 1)
        wanted = search.active & (frozen | ((search.phase == 0) & ~moves_on))
        return state.depth < jnp.where((state.rivals & wanted).any(), _DELAY + 1, _DELAY)

    varies = (gain.centred != gain.centred[0]).any()
    zeros = jax.tree.map(jnp.zeros_like, gain.excess)
    start = _Comparison(
        depth=jnp.where(varies, _GAIN, _BIAS).astype(jnp.int32),
        pending=lanes.select(varies, gain.as_term(), gain.excess),
        rivals=others,
        firm=actions,
        bold=actions,
        exploring=actions,
        unresolved=jnp.zeros_like(frozen),
        blurred=jnp.zeros_like(frozen),
        gain_gaps=zeros.advantages,
        bias=zeros,
        tied=others,
    )
    return lax.while_loop(undecided, next_term, start)


def _tolerance(expansion: Expansion, bias: Term) -> Float[Array, "L"]:
    scale = lanes.peak(jnp.abs(bias.values) + expansion.mean(bias.size))
    return default_rtol(scale.dtype) * scale


def _margin(expansion: Expansion, bias: Term) -> Float[Array, "S L"]:
    """The least rise in each state's bias that counts."""
    relative = default_rtol(bias.values.dtype) / 4 + 2 * expansion.rounding
    carried = expansion.error_bound(expansion.eps * expansion.mean(bias.size))
    return relative * jnp.abs(bias.values) + carried


def _describe(
    expansion: Expansion,
    found: _Comparison,
    fixed: Bool[Array, "S A L"],
    margin: Float[Array, "S L"],
) -> Optimum:
    """The policy as an optimum. `fixed` actions are its own, and those that make no difference."""
    structure, gain, bias = expansion.structure, expansion.gain, found.bias
    long_run = summarise(expansion, bias, found.gain_gaps)
    hidden = jnp.where(found.tied, long_run.excess + expansion.eps * bias.size, 0)
    hidden = jnp.maximum(lanes.best(hidden), 0)
    error = expansion.error_bound(expansion.step_error(bias) + hidden)
    time = structure.steps()
    nearer = expansion.transitions.expect(time) < (1 - expansion.rounding) * time[:, None]
    sound = (jnp.isfinite(long_run.bias) & ~jnp.isnan(error)).all(0) & ~found.unresolved
    tolerance = _tolerance(expansion, bias)
    scattered = expansion.scatter(bias, lanes.peak(error) > tolerance) > tolerance
    return Optimum(
        long_run=long_run,
        actions=expansion.policy,
        tied=found.tied | fixed,
        lasting=found.rivals | fixed,
        passing=(found.tied & nearer & ~structure.recurrent[:, None]) | fixed,
        error=error + jnp.where(found.tied.any((0, 1)), margin, 0),
        gain_error=lanes.peak(gain.error + gain.centred_error + hidden),
        accurate=sound & (lanes.peak(hidden) <= tolerance),
        blurred=found.blurred | scattered,
        finished=jnp.zeros_like(sound),
        steps=jnp.zeros(sound.shape, jnp.int32),
    )


def _advance(
    search: _Search,
    expansion: Expansion,
    found: _Comparison,
    seen: Optimum,
    margin: Float[Array, "S L"],
) -> _Search:
    """Takes note of the policy just `seen`, and chooses the next."""
    actions, phase, bias = search.actions, search.phase, seen.long_run.bias
    trial, exploring = phase > 0, phase == _EXPLORING
    gain, gain_error = expansion.gain.centred, expansion.gain.centred_error
    keeps_gain = gain >= search.best_gain - (gain_error + search.best_gain_error)
    rose = gain > search.best_gain + (gain_error + search.best_gain_error)
    rose |= keeps_gain & (bias > search.best_bias + margin)
    setbacks = jnp.where(rose.any(0), 0, search.setbacks + 1)
    setbacks = jnp.where(trial, search.setbacks, setbacks)

    # Leads that go nowhere may be a cycle, which must not end at its low point.
    fell = (~keeps_gain | (bias < search.best_bias - _tolerance(expansion, found.bias))).any(0)
    seen = seen._replace(accurate=seen.accurate & ~(fell & _differs(found.firm, actions)))
    optimum = lanes.select(trial, search.optimum, seen)
    if matrix_free(expansion.transitions):
        # Iterative solves give up long before the float range does, on trials that may be better.
        optimum = optimum._replace(accurate=optimum.accurate & ~jnp.isnan(bias).any(0))
    first_exploring = jnp.where(trial, search.first_exploring, found.exploring)
    explored = jnp.where(exploring, found.exploring, first_exploring)

    adopts = trial & rose.any(0)
    improves = ~trial & _differs(found.firm, actions) & (setbacks < _PATIENCE)
    dares = (phase < _EXPLORING - 1) & _differs(found.bold, actions)
    explores = _differs(explored, jnp.where(exploring, actions, optimum.actions))
    finished = ~(adopts | improves | dares | explores)
    proposal = jnp.where(improves, found.firm, jnp.where(dares, found.bold, explored))
    record = ~trial & (gain > search.best_gain)
    best_bias = jnp.where(record.any(0), -jnp.inf, search.best_bias)
    return _Search(
        optimum=optimum._replace(
            lasting=jnp.where(exploring, seen.lasting, optimum.lasting),
            finished=finished,
            steps=search.optimum.steps + 1,
        ),
        first_exploring=first_exploring,
        actions=jnp.where(adopts, jnp.where(rose, actions, optimum.actions), proposal),
        phase=jnp.where(adopts | improves, 0, jnp.where(dares, phase + 1, _EXPLORING)),
        active=~finished & (setbacks < _MAX_SETBACKS),
        setbacks=setbacks,
        best_gain=jnp.where(record, gain, search.best_gain),
        best_gain_error=jnp.where(record, gain_error, search.best_gain_error),
        best_bias=jnp.where(trial | ~keeps_gain, search.best_bias, jnp.maximum(best_bias, bias)),
    )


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
    level = lanes.nearest_zero(*lanes.extremes(lanes.best(rewards.mean)))
    # Exploring may need a step for each state. Only a failure of rounding could need this many.
    limit = jnp.minimum(limit, 100 + 10 * num_states)

    def step(search: _Search) -> _Search:
        expansion = Expansion.of(transitions, rewards, terminal, search.actions, level)
        fixed = lanes.choices(search.actions, num_actions) | (available & terminal[:, None])
        found = _compare(expansion, available & ~fixed, search)
        margin = _margin(expansion, found.bias)
        seen = _describe(expansion, found, fixed, margin)
        after = _advance(search, expansion, found, seen, margin)
        after = after._replace(active=after.active & (after.optimum.steps < limit))
        return lanes.select(search.active, after, search)

    blank = Optimum.zeros(rewards.mean)
    lowest = blank.error - jnp.inf
    start = _Search(
        blank, actions, actions, blank.steps, limit > 0, blank.steps, lowest, blank.error, lowest
    )
    end = lax.while_loop(lambda search: search.active.any(), step, lanes.widen(start, num_lanes))
    trusted = end.optimum.finished & ~rewards.too_faint(transitions.num_terms)
    return end.optimum._replace(accurate=end.optimum.accurate & trusted)
