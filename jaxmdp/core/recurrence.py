"""The recursion `G[t] = rewards[t] + discount[t] * G[t + 1]`, without a loop over time.

Arrays are `[B, T, C]`: the axes before time, time, and the axes after it. Reshaping to that moves
no data, whichever axis is time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.rules import keeping_rule

# A block of steps is one CPU vector. With 16 or 20, XLA's code is three to ten times slower.
_BLOCK = 8


class Decay(NamedTuple):
    """A factor in `[0, 1]` for each step, or one for all of them.

    A single factor also keeps its logarithm from before rounding, to take high powers with.
    """

    factor: Float[Array, "..."]
    log: Float[Array, ""] | None = None

    def times(self, other: Decay) -> Decay:
        if self.log is None or other.log is None:
            return Decay(self.factor * other.factor)
        return Decay(self.factor * other.factor, self.log + other.log)


def discounted(factor: Array, later: Array) -> Array:
    """`factor * later`, where 0 hides even NaN, and only finite entries have derivatives."""
    finite = jnp.isfinite(later)
    rest = lax.stop_gradient(jnp.where(finite | (factor == 0), 0, later))
    return factor * jnp.where(finite, later, 0) + rest


def accumulate(
    rewards: Float[Array, "B T C"], decay: Decay, last: Float[Array, "B 1 C"]
) -> Float[Array, "B T C"]:
    """Every `G[t]`, given that `G[T]` is `last`."""
    if decay.log is None:
        decay = Decay(lanes.stored(jnp.broadcast_to(decay.factor, rewards.shape)))
    return keeping_rule(_accumulate)(rewards, decay, last)


@jax.custom_jvp
def _accumulate(rewards: Array, decay: Decay, last: Array) -> Array:
    return _in_blocks(rewards, decay, last)


@_accumulate.defjvp
def _accumulate_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    _, decay, last = primals
    reward_change, decay_change, last_change = tangents
    returns, zero = keeping_rule(_accumulate)(*primals), jnp.zeros_like(last)

    def solve(_: object, rewards: Array) -> Array:
        return _in_blocks(rewards, decay, zero)

    def solve_transposed(_: object, rewards: Array) -> Array:
        flipped = Decay(_next(decay.factor[:, ::-1], zero)) if decay.log is None else decay
        return _in_blocks(rewards[:, ::-1], flipped, zero)[:, ::-1]

    later = _next(returns, last)
    # Going backwards, a NaN after an episode's end would spoil the discount's whole gradient.
    change = reward_change + decay_change.factor * jnp.where(jnp.isfinite(later), later, 0)
    change += decay.factor * _next(jnp.zeros_like(returns), last_change)
    return returns, lax.custom_linear_solve(
        lambda values: values - decay.factor * _next(values, zero), change, solve, solve_transposed
    )


def _next(sequence: Array, last: Array) -> Array:
    return jnp.concatenate([sequence, last], 1)[:, 1:]


def _at(array: Array, step: int) -> Array:
    return lax.slice_in_dim(array, step, step + 1, axis=1) if array.ndim else array


def _step_back(rewards: Array, factor: Array, step: int, later: Array) -> Array:
    factor = _at(factor, step)
    return _at(rewards, step) + lax.select(
        jnp.broadcast_to(factor == 0, later.shape), jnp.zeros_like(later), factor * later
    )


def _fill(rewards: Array, factor: Array, last: Array) -> Array:
    """Each entry runs the recursion for itself, from the end. That is one pass over memory."""
    steps = lax.broadcasted_iota(jnp.int32, rewards.shape, 1)
    returns = jnp.broadcast_to(last, rewards.shape)
    for step in reversed(range(rewards.shape[1])):
        returns = lax.select(steps <= step, _step_back(rewards, factor, step, returns), returns)
    return returns


def _summarize(rewards: Array, decay: Decay) -> tuple[Array, Decay]:
    """Each block as a single step."""
    total = _at(rewards, _BLOCK - 1)
    for step in reversed(range(_BLOCK - 1)):
        total = _step_back(rewards, decay.factor, step, total)
    total = lanes.stored(total)
    # Only a true zero may end an episode, not a product that underflowed.
    tiny = np.finfo(rewards.dtype).tiny
    if decay.log is not None:
        log = _BLOCK * decay.log
        return total, Decay(jnp.where(decay.factor == 0, 0, jnp.exp(log) + tiny), log)
    product = _at(decay.factor, 0)
    ends = product == 0
    for step in range(1, _BLOCK):
        factor = _at(decay.factor, step)
        product, ends = product * factor, ends | (factor == 0)
    return total, Decay(lanes.stored(jnp.where(ends, 0, product + tiny)))


@jax.jit
def _in_blocks(rewards: Array, decay: Decay, last: Array) -> Array:
    """Finds the return at the start of each block, by the same method, and then fills them in.

    A scan would launch a kernel for each step on a GPU, and transpose the data twice on a CPU.
    """
    before, length, after = rewards.shape
    rewards, decay = lanes.stored((rewards, decay))
    if length <= _BLOCK:
        return _fill(rewards, decay.factor, last)
    count, padding = -(-length // _BLOCK), -length % _BLOCK

    def split(array: Array) -> Array:
        if not array.ndim:
            return array
        return jnp.pad(array, ((0, 0), (padding, 0), (0, 0))).reshape(before * count, _BLOCK, after)

    def join(array: Array) -> Array:
        return array.reshape(before, count * array.shape[1], after) if array.ndim else array

    rewards, decay = jax.tree.map(split, (rewards, decay))
    starts = _in_blocks(*jax.tree.map(join, _summarize(rewards, decay)), last)
    ends = lanes.stored(_next(lanes.stored(starts), last).reshape(before * count, 1, after))
    returns = _fill(rewards, decay.factor, ends)
    # Filled and cut in one loop, the blocks would not be vectorised.
    return join(lanes.stored(returns))[:, padding:] if padding else join(returns)
