"""Solving one chain's linear system and its transpose over lanes, sharing any factors."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import Factors
from jaxmdp.core.iteration import series
from jaxmdp.core.iteration.methods import Iteration, Progress, begin
from jaxmdp.core.linear.visits import Transposed, Visits
from jaxmdp.core.process import Discounting, Rewards, default_rtol
from jaxmdp.core.scheduling import stragglers
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Interleaved, Inverted, Stacked
from jaxmdp.core.transitions.split import Split

_MAX_REFINEMENTS = 6
# Refining visits that are any larger than this share of the most possible would add rounding.
_CANCELLED = 1 / 16


class Centred(NamedTuple):
    """Values `gain / leak + deviation`."""

    gain: Float[Array, "L"]
    deviation: Float[Array, "S L"]


def solve_chain(
    chain: Transitions,
    discounting: Discounting,
    reward: Float[Array, "S L"] | None,
    source: Float[Array, "S L"] | None,
    num_lanes: int,
) -> tuple[Centred | None, Float[Array, "S L"] | None]:
    """The values of `reward` and the discounted visits from `source`, for whichever are given.

    A lane in which the default accuracy cannot be reached gets NaN.
    """
    chain = lanes.stored(chain)
    reward, source = lanes.widen((reward, source), num_lanes)
    if isinstance(chain, Interleaved | Inverted):
        return _by_elimination(chain, discounting, reward, source)
    return _by_iteration(chain, discounting, reward, source)


def _by_elimination(
    chain: Interleaved | Inverted,
    discounting: Discounting,
    reward: Array | None,
    source: Array | None,
) -> tuple[Centred | None, Array | None]:
    inverse, leak = chain.factor(discounting), discounting.leak
    visits = None if source is None else inverse.solve(source, transpose=True)
    if reward is None:
        assert source is not None and visits is not None
        return None, _mend_cancellation(chain, discounting, inverse, source, visits)
    values = inverse.solve(reward)
    level = lanes.nearest_zero(*lanes.extremes(values))
    gain = leak * level

    # The values are accurate already, but their differences are off by `eps / leak` of a reward.
    # Each refinement multiplies that by the same factor.
    factor = jnp.finfo(leak.dtype).eps / leak
    needed = jnp.minimum(math.log(default_rtol(leak.dtype)) / jnp.log(factor), _MAX_REFINEMENTS)
    needed = jnp.where((factor > 0) & (factor < 0.5), needed, 0).astype(jnp.int32)

    def refine(done: Array, deviation: Array) -> Array:
        drift = discounting.state_discount * chain.drift(deviation)[0][:, 0]
        correction = inverse.solve((reward - gain) - leak * deviation + drift)
        return deviation + jnp.where(done < needed, correction, 0)

    return Centred(gain, lax.fori_loop(jnp.int32(0), needed.max(), refine, values - level)), visits


def _mend_cancellation(
    chain: Transitions, discounting: Discounting, inverse: Factors, source: Array, visits: Array
) -> Float[Array, "S L"]:
    """Refines the visits from a source whose signs cancel, as those of derivatives do."""

    def refined() -> Array:
        residual = (source - visits) + chain.push(discounting.state_discount * visits)
        return visits + inverse.solve(residual, transpose=True)

    size, most = (lanes.total(jnp.abs(x), 0) for x in (visits, source / discounting.leak))
    return lanes.replace(~discounting.terminal.any(0) & (size < _CANCELLED * most), refined, visits)


class _Problem(NamedTuple):
    chain: Stacked | Split
    discounting: Discounting
    forward: Iteration | None
    transposed: Transposed | None


class _State(NamedTuple):
    values: Progress | None
    visits: Visits | None

    def unfinished(self) -> Array:
        values, visits = self
        return jnp.logical_or(values.active if values else False, ~visits.done if visits else False)


def _by_iteration(
    chain: Stacked | Split,
    discounting: Discounting,
    reward: Array | None,
    source: Array | None,
) -> tuple[Centred | None, Array | None]:
    """Sweeps while they are quick, and then factors."""
    num_lanes, leak = lanes.count(reward, source), discounting.leak
    spare = stragglers.allowance(num_lanes)
    budget = series.direct_solve_cost(chain)
    forward = transposed = values = visits = None
    quick = jnp.bool_(True)
    if reward is not None:
        rtol = jnp.full_like(leak, default_rtol(leak.dtype))
        forward, values = begin(chain, Rewards.exact(reward[:, None]), discounting, num_lanes, rtol)
        values = forward.modified_policy_iteration(values, budget, spare)
        quick = ~stragglers.more_than(spare, values.active)
    if source is not None:
        transposed = problem = Transposed(chain, discounting, source)
        visits = lanes.when(
            quick, lambda x: problem.by_sweeps(x, budget, spare), Visits.start(source)
        )

    whole = _Problem(chain, discounting, forward, transposed)
    values, visits = stragglers.finish(
        _by_factors, _State.unfinished, whole, _State(values, visits)
    )
    counts = visits.counts if visits else None
    if values is None:
        return None, counts
    gain, deviation = values.bank.total(values.estimate)
    return Centred(gain, jnp.where(values.estimate.accurate, deviation, jnp.nan)), counts


def _by_factors(problem: _Problem, state: _State, spare: int) -> _State:
    def finish(state: _State) -> _State:
        values, visits = state
        factors = problem.chain.factor(problem.discounting)
        if problem.forward and values:
            values = problem.forward.correct(values, values.estimate.actions, factors, 0)
        if problem.transposed and visits:
            visits = problem.transposed.by_factors(visits, factors)
        return _State(values, visits)

    return lanes.when(stragglers.more_than(spare, state.unfinished()), finish, state)
