"""Telling actions that tie from actions that are slightly worse.

Errors in the residuals add up along the chain. Between states that mix quickly they stay a small
multiple of a residual, but between closed classes they grow to `1 / leak` of one. A *probe*, the
values of fixed pseudo-random rewards, shows which pairs of actions are exposed to that.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import Factors
from jaxmdp.core.iteration.estimate import Bellman, Estimate
from jaxmdp.core.process import Discounting
from jaxmdp.core.scheduling import stragglers
from jaxmdp.core.transitions import Transitions, matrix_free

# Sweeps finish a model only if it mixes within about this many steps.
_QUICK_MIXING = 12
# A probe can be small by chance where the real error is not.
_PROBE_MARGIN = 32


def _probe_rewards(discounting: Discounting) -> Float[Array, "S L"]:
    signs = lanes.scrambled(len(discounting.terminal), discounting.leak.dtype)
    return jnp.where(discounting.terminal, 0, signs)


def probe(factors: Factors, discounting: Discounting, num_lanes: int) -> Float[Array, "S L"]:
    return factors.solve(lanes.widen(_probe_rewards(discounting), num_lanes))


def swept_probe(
    chain: Transitions, discounting: Discounting, count: Int[Array, "L"]
) -> Float[Array, "S L"]:
    """The probe of a chain that settles in `count` sweeps. What is left then lasts for ever."""

    def sweep(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, term = carry
        return total + term, discounting.state_discount * chain.expect(term)[:, 0]

    reward = lanes.widen(_probe_rewards(discounting), len(count))
    total, term = lax.fori_loop(jnp.int32(0), count.max(), sweep, (jnp.zeros_like(reward), reward))
    return total + term / discounting.leak


def tied(
    bellman: Bellman,
    estimate: Estimate,
    gaps: Float[Array, "S A L"],
    noise: Float[Array, "L"],
    known_probe: Float[Array, "S L"] | None,
) -> Bool[Array, "S A L"]:
    """Which `gaps` below the best Q-value an error of `noise` in each residual could explain.

    `known_probe` is zero in lanes that were seen to mix quickly. Without it, one is made if needed.
    """
    discounting = bellman.discounting
    sure, most = jnp.minimum(_QUICK_MIXING, 1 / discounting.leak) * noise, noise / discounting.leak
    certain = gaps <= sure
    doubtful = lanes.largest(lanes.best(jnp.where(certain, -jnp.inf, -gaps)), 0) >= -most
    if known_probe is not None:
        doubtful &= lanes.peak(known_probe) > 0
    actions = lanes.best_actions(bellman.greedy.scores(estimate.q_values))
    question = _Question(
        bellman.transitions, discounting, estimate.policy, actions, gaps, noise, known_probe
    )
    return stragglers.finish(_settle, lambda state: state[1], question, (certain, doubtful))[0]


class _Question(NamedTuple):
    transitions: Transitions
    discounting: Discounting
    policy: Array
    actions: Int[Array, "S L"]
    gaps: Float[Array, "S A L"]
    noise: Float[Array, "L"]
    probe: Float[Array, "S L"] | None


def _settle(question: _Question, state: tuple[Array, Array], spare: int) -> tuple[Array, Array]:
    """Adds the ties that slow mixing explains, unless no more than `spare` lanes are in doubt."""
    transitions, discounting, policy, actions, gaps, noise, known_probe = question

    def widen(state: tuple[Array, Array]) -> tuple[Array, Array]:
        values = known_probe
        if values is None or matrix_free(transitions):
            values = probe(transitions.under(policy).factor(discounting), discounting, len(noise))
        ahead = transitions.expect(lanes.centre(values)[0])
        exposure = jnp.abs(ahead - lanes.under(actions, ahead)[:, None])
        reach = jnp.minimum(_PROBE_MARGIN * (exposure - _QUICK_MIXING / 2), 1 / discounting.leak)
        certain, doubtful = state
        return certain | (gaps <= reach * noise), jnp.zeros_like(doubtful)

    return lanes.when(stragglers.more_than(spare, state[1]), widen, state)
