"""The gain and bias of a chain that has one closed class and mixes well, over lanes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import MAX_ELIMINATED_STATES
from jaxmdp.core.linear import mixing
from jaxmdp.core.process import Discounting, Rewards, default_rtol, rounding_factor
from jaxmdp.core.transitions import Transitions, as_dense, matrix_free
from jaxmdp.core.undiscounted import expansion

# The bias loses `eps` for each step to the anchor, and one refinement makes up for this much.
_MAX_LOSS = 2e-4
# The refinement leaves at most this many times the square of that loss.
_LEFT_UNREFINED = 8
_ROUNDS_OF_SIGNS = 4
# Each state's error counts as at least this share of the largest, so that none is overlooked.
_SMALLEST_SHARE = 1 / 8


class Evaluation(NamedTuple):
    gain: Float[Array, "L"]
    bias: Float[Array, "S L"]
    delay: Float[Array, "S L"]
    horizon: Float[Array, "L"]  # the steps over which errors add up; infinite if unknown

    @classmethod
    def of(cls, sums: mixing.Faded, horizon: Array) -> Evaluation:
        """The bias is the sum of the expected rewards at each step, less their limit."""
        return cls(sums.level, sums.total, -sums.weighted, horizon)


def _by_factors(chain: Transitions, reward: Float[Array, "S L"]) -> Evaluation:
    """Adds up rewards between visits to one busy state, the *anchor*."""
    one, anchor = jnp.ones(1, reward.dtype), mixing.busy_state(chain, reward)
    factors = as_dense(chain).eliminate(Discounting(one, 0 * one, anchor))

    def sums(vector: Array) -> tuple[Array, Array]:
        """From each state to the anchor, and from there back to it."""
        total = jnp.where(anchor, 0, factors.solve(jnp.where(anchor, 0, vector)))
        return total, lanes.total(jnp.where(anchor, vector + chain.expect(total)[:, 0], 0), 0)

    def split(vector: Array) -> tuple[Array, Array]:
        total, per_return = sums(vector)
        return per_return / cycle, lanes.stored(total - per_return / cycle * time)

    time, cycle = sums(jnp.ones_like(reward))
    gain, bias = split(reward)
    change, size = (part[:, 0] for part in chain.drift(bias))
    more_gain, more_bias = split((reward - gain) + change)
    mean, excess = split(bias + more_bias)
    horizon = 1 + lanes.peak(jnp.where(time >= 0, time, jnp.inf))
    if len(reward) > MAX_ELIMINATED_STATES:
        # Any one of many states is seldom visited, however well the chain mixes.
        unrefined = _LEFT_UNREFINED * jnp.finfo(reward.dtype).eps * horizon**2
        magnified = _magnification(lambda x: split(x)[1], jnp.abs(reward - gain) + size)
        horizon = jnp.fmin(horizon, 1 + magnified + unrefined)
    return Evaluation(gain + more_gain, (bias - mean) + more_bias, -excess, horizon)


def _magnification(bias_of: Callable[[Array], Array], sizes: Float[Array, "S L"]) -> Array:
    """About how far errors in proportion to `sizes` can move a bias, over the largest of them.

    The bias of one pattern of errors shows which signs would do more harm (Hager, 1984).
    """
    sizes = jnp.maximum(sizes / lanes.peak(sizes), _SMALLEST_SHARE)

    def worsen(_: Array, moved: Array) -> Array:
        low, high = lanes.extremes(moved)
        # Signs alone could cancel exactly along a slow mode, and never find it.
        return bias_of(sizes * jnp.clip(4 * (moved - (low + high) / 2) / (high - low), -1, 1))

    noise = jnp.broadcast_to(lanes.scrambled(len(sizes), sizes.dtype), sizes.shape)
    return lanes.centre(lax.fori_loop(0, _ROUNDS_OF_SIGNS, worsen, noise))[1]


def evaluate(chain: Transitions, wanted: Array, reward: Array, level: Array) -> Evaluation:
    """The rewards have had their `level` taken out, and so has the gain that is found."""
    if not mixing.pays(chain):
        return _by_factors(chain, reward)
    found = Evaluation.of(*mixing.summed(chain, wanted, reward, level))
    if matrix_free(chain):
        return found
    failed = wanted & jnp.isinf(found.horizon)
    return lanes.replace(failed, lambda: _by_factors(chain, reward), found)


def gain_error(
    found: Evaluation, level: Array, size: Array, residual: Array, num_terms: int
) -> Array:
    """A bound on the gain's error, or infinity if the evaluation cannot be trusted."""
    eps, scale = jnp.finfo(level.dtype).eps, lanes.peak(found.bias)
    error = residual + eps * (rounding_factor(num_terms) * (size + scale) + jnp.abs(level))
    loss = eps * found.horizon
    trusted = (loss * size <= default_rtol(level.dtype) * scale) & (loss < _MAX_LOSS)
    trusted &= eps**2 * scale > jnp.finfo(level.dtype).tiny  # or the last terms underflow
    # A gain that may be 0 has to be found to be so.
    return jnp.where(trusted & (jnp.abs(level + found.gain) > error), error, jnp.inf)


def terms(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    policy: Array,
    bonus: Float[Array, "S L"] | None,
    *,
    num_lanes: int,
) -> Float[Array, "3 S L"]:
    """The gain, bias and delay of any policy. Only chains that mix slowly take the long way."""

    def exactly() -> Array:
        found = expansion.evaluate(
            transitions, rewards, terminal, policy, bonus, num_lanes=num_lanes
        )
        return lanes.widen(found.terms, num_lanes)

    chain = transitions.under(policy)
    if not mixing.pays(chain):
        return exactly()
    level = rewards.level(policy)
    table = rewards.minus(level) + (0 if bonus is None else bonus[:, None])
    reward, wanted = lanes.widen((lanes.under(policy, table), ~terminal.any(0)), num_lanes)
    found = Evaluation.of(*mixing.summed(lanes.stored(chain), wanted, reward, level))
    size = lanes.peak(lanes.under(policy, jnp.abs(table) + rewards.spread))
    error = gain_error(found, level, size, default_rtol(size.dtype) * size, chain.num_terms)
    quick = jnp.stack(jnp.broadcast_arrays(level + found.gain, found.bias, found.delay))
    return lanes.replace(jnp.isinf(error), exactly, quick)
