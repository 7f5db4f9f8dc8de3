"""Telling actions that tie from actions that are slightly worse.

Errors in the residuals add up along the chain. Between states that mix quickly they stay a small
multiple of a residual, but between closed classes they grow to `1 / leak` of one. A *probe*, the
values of fixed pseudo-random rewards, shows which pairs of actions are exposed to that.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.estimate import Bellman, Estimate
from jaxmdp.core.factors import Factors
from jaxmdp.core.process import Discounting

# Sweeps finish a model only if it mixes within about this many steps.
_QUICK_MIXING = 12
# A probe can be small by chance where the real error is not.
_PROBE_MARGIN = 32


def probe(factors: Factors, discounting: Discounting, num_lanes: int) -> Float[Array, "S L"]:
    signs = np.random.default_rng(0).uniform(-1, 1, (len(discounting.terminal), 1))
    reward = jnp.where(discounting.terminal, 0, signs.astype(discounting.leak.dtype))
    return factors.solve(lanes.widen(reward, num_lanes))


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
    possible = gaps <= noise / discounting.leak
    certain = possible & (gaps <= _QUICK_MIXING * noise)

    def settle(_: Array) -> Array:
        actions, values = lanes.best_actions(bellman.greedy.scores(estimate.q_values)), known_probe
        if values is None:
            factors = bellman.transitions.under(estimate.policy).factor(discounting)
            values = probe(factors, discounting, len(noise))
        ahead = bellman.transitions.expect(lanes.centre(values)[0])
        exposure = jnp.abs(ahead - lanes.under(actions, ahead)[:, None])
        slow_part = exposure - _QUICK_MIXING / 2
        return certain | (possible & (gaps <= _PROBE_MARGIN * slow_part * noise))

    doubtful = possible & ~certain
    if known_probe is not None:
        doubtful &= lanes.peak(known_probe) > 0
    return lanes.when(doubtful, settle, certain)
