"""Confirming cheaply that a policy has the best gain and bias, over lanes.

That is possible for most models: the gain is the same everywhere, the chain mixes well, and every
other action is clearly worse. The rest need the care of `bias_iteration`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration.estimate import rounding_factor
from jaxmdp.core.process import Rewards, default_rtol
from jaxmdp.core.structure import mixing
from jaxmdp.core.structure.anchored import analyse
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.listed import Listed


class _Evaluation(NamedTuple):
    gain: Float[Array, "L"]
    bias: Float[Array, "S L"]
    delay: Float[Array, "S L"]
    horizon: Float[Array, "L"]  # the steps over which errors add up; infinite if unknown


def _by_inverse(chain: Transitions, terminal: Array, reward: Float[Array, "S L"]) -> _Evaluation:
    structure = analyse(chain, terminal)
    gain, bias = structure.split(reward)
    horizon = jnp.where((gain == gain[0]).all(0), 1 + lanes.peak(structure.steps()), jnp.inf)
    return _Evaluation(gain[0], bias, -structure.split(bias)[1], horizon)


def _by_sweeps(
    chain: Stacked | Listed, terminal: Array, reward: Array, guess: Array
) -> _Evaluation:
    mixes = mixing.forgets(chain, lanes.widen(~terminal.any(0), lanes.count(guess)))
    goal = jnp.where(mixes, default_rtol(guess.dtype) / 32 * jnp.ptp(guess, 0), jnp.inf)
    residual = mixing.fade(chain, reward + chain.expect(guess)[:, 0] - guess, goal)
    values = guess + residual.total
    mean = mixing.fade(chain, values, 4 * goal)
    mixes &= (residual.span <= goal) & (mean.span <= 4 * goal)
    # Those sweeps shrank the values about `exp(14)` times, at least.
    horizon = jnp.where(mixes, 2 + mean.sweeps.astype(guess.dtype) / 7, jnp.inf)
    return _Evaluation(residual.level, values - mean.level, -mean.total, horizon)


def confirm(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    actions: Int[Array, "S L"],
    guess: Float[Array, "S L"],
    *,
    num_lanes: int,
) -> tuple[Float[Array, "3 S L"], Float[Array, "L"], Bool[Array, "L"]]:
    """The terms of `expansion`, a bound on the gain's error, and whether `actions` alone is best.

    `guess` is roughly the bias, plus any constant.
    """
    level = lanes.nearest_zero(*lanes.extremes(lanes.under(actions, rewards.mean)))
    table = rewards.minus(level)
    chain, reward = lanes.stored((transitions.under(actions), lanes.under(actions, table)))
    if isinstance(chain, Stacked | Listed) and mixing.pays(chain):
        found = _by_sweeps(chain, terminal, reward, lanes.widen(guess, num_lanes))
    else:
        found = _by_inverse(chain, terminal, reward)

    eps, rtol = jnp.finfo(reward.dtype).eps, default_rtol(reward.dtype)
    spread = jnp.broadcast_to(rewards.spread, table.shape)
    scale, size = lanes.peak(found.bias), lanes.peak(jnp.abs(reward) + lanes.under(actions, spread))
    rounding = rounding_factor(chain.num_terms) * eps
    advantages = (table - found.gain) + transitions.expect(found.bias) - found.bias[:, None]
    chosen = lanes.choices(actions, table.shape[1]) | terminal[:, None]
    margin = 4 * eps * found.horizon * (size + scale) + rtol / 4 * scale + rounding * spread
    alone = lanes.largest(lanes.best(jnp.where(chosen, -jnp.inf, advantages + margin)), 0) < 0

    gain = level + found.gain
    residual = lanes.peak(jnp.where(terminal, 0, lanes.under(actions, advantages)))
    error = residual + rounding * (size + scale) + eps * jnp.abs(level)
    # A gain that may be 0 has to be found to be so.
    accurate = (eps * found.horizon * size <= rtol * scale) & (
        (jnp.abs(gain) > error) | (gain == 0)
    )
    terms = jnp.stack(jnp.broadcast_arrays(gain, found.bias, found.delay))
    return terms, error, alone & accurate
