"""Returns of observed reward sequences."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core.rules import keeping_rule

# Long sequences are summed in blocks, which run side by side and keep rounding from piling up.
_BLOCK = 32
# With this many sequences side by side already, blocks are needed only against rounding.
_WIDE, _WIDE_BLOCK = 256, 1024
_UNROLL = 4


def discounted_returns(
    rewards: Any, discount: Any, *, bootstrap: Any = 0.0, axis: int = -1
) -> Float[Array, "..."]:
    """`G[t] = rewards[t] + discount[t] * G[t + 1]` along `axis`.

    Args:
        rewards: Any array with a time axis.
        discount: In `[0, 1]`: a scalar, or an array of the same rank that broadcasts to `rewards`.
            A discount of 0 ends an episode, and nothing after it leaks in, not even NaN.
        bootstrap: The return after the last step. It broadcasts to `rewards` without its time axis.
        axis: The time axis.

    >>> print(discounted_returns([1, 0, 4], 0.5))
    [2. 2. 4.]
    """
    rewards = inputs.numbers("rewards", rewards)
    discount, bootstrap = (
        inputs.bounded("discount", discount, 0, 1),
        inputs.numbers("bootstrap", bootstrap),
    )
    if not -rewards.ndim <= axis < rewards.ndim:
        raise ValueError(f"axis is {axis}, but rewards has shape {rewards.shape}.")
    axis %= rewards.ndim
    if discount.ndim not in (0, rewards.ndim):
        raise ValueError(
            f"discount has shape {discount.shape}, but must be a scalar or have as many axes as "
            f"rewards, {rewards.shape}. Add axes of length 1 to say which one is time."
        )
    inputs.require_broadcasts("discount", discount, rewards.shape)
    inputs.require_broadcasts(
        "bootstrap", bootstrap, rewards.shape[:axis] + rewards.shape[axis + 1 :]
    )
    dtype = inputs.float_type(rewards, *([discount] if discount.ndim else []))
    leak = None if discount.ndim else (1.0 - discount).astype(dtype)
    rewards, discount, bootstrap = (x.astype(dtype) for x in (rewards, discount, bootstrap))
    return _along_axis(rewards, discount, leak, bootstrap, axis)


@functools.partial(jax.jit, static_argnums=4)
def _along_axis(
    rewards: Array, discount: Array, leak: Array | None, bootstrap: Array, axis: int
) -> Array:
    if discount.ndim:
        discount = jnp.moveaxis(jnp.broadcast_to(discount, rewards.shape), axis, -1)
    rewards = jnp.moveaxis(rewards, axis, -1)
    discount *= inputs.nan_unless((discount >= 0) & (discount <= 1))
    log_discount = None if leak is None else jnp.log1p(-lax.stop_gradient(leak))
    last = jnp.broadcast_to(bootstrap, rewards.shape[:-1])
    return jnp.moveaxis(keeping_rule(_returns)(rewards, discount, log_discount, last), -1, axis)


@jax.custom_jvp
def _returns(rewards: Array, discount: Array, log_discount: Array | None, last: Array) -> Array:
    return _in_blocks(rewards, discount, log_discount, last)


@_returns.defjvp
def _returns_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    _, discount, log_discount, last = primals
    reward_change, discount_change, _, last_change = tangents
    returns, zero = keeping_rule(_returns)(*primals), jnp.zeros_like(last)

    def solve(_: object, rewards: Array) -> Array:
        return _in_blocks(rewards, discount, log_discount, zero)

    def solve_transposed(_: object, rewards: Array) -> Array:
        flipped = _next(discount[..., ::-1], zero) if discount.ndim else discount
        return _in_blocks(rewards[..., ::-1], flipped, log_discount, zero)[..., ::-1]

    later = _next(returns, last)
    # Going backwards, a NaN after an episode's end would spoil the discount's whole gradient.
    change = reward_change + discount_change * jnp.where(jnp.isfinite(later), later, 0)
    change += discount * _next(jnp.zeros_like(returns), last_change)
    return returns, lax.custom_linear_solve(
        lambda returns: returns - discount * _next(returns, zero), change, solve, solve_transposed
    )


def _next(sequence: Array, last: Array) -> Array:
    return jnp.concatenate([sequence, last[..., None]], -1)[..., 1:]


def _discounted(discount: Array, later: Array) -> Array:
    return jnp.where(discount == 0, 0, discount * later)


def _scan(rewards: Array, discount: Array, last: Array) -> tuple[Array, Array]:
    """The recursion as written, with time first. Gives the first return and all of them."""

    def back(later: Array, step: tuple[Array, Array | None]) -> tuple[Array, Array]:
        reward, own_discount = step
        now = reward + _discounted(discount if own_discount is None else own_discount, later)
        return now, now

    steps = rewards, discount if discount.ndim else None
    return lax.scan(back, last, steps, reverse=True, unroll=_UNROLL)


def _in_blocks(rewards: Array, discount: Array, log_discount: Array | None, last: Array) -> Array:
    """Finds the return at the start of each block, by the same method, and then fills them in."""
    *batch, length = rewards.shape
    if length <= (_WIDE_BLOCK if math.prod(batch) >= _WIDE else _BLOCK):
        discount = jnp.moveaxis(discount, -1, 0) if discount.ndim else discount
        return jnp.moveaxis(_scan(jnp.moveaxis(rewards, -1, 0), discount, last)[1], 0, -1)

    padding = -length % _BLOCK

    def blocks(sequence: Array) -> Array:
        padded = jnp.pad(sequence, [(0, 0)] * len(batch) + [(padding, 0)])
        return jnp.moveaxis(padded.reshape(*batch, (length + padding) // _BLOCK, _BLOCK), -1, 0)

    rewards = blocks(rewards)
    if log_discount is None:
        discount = blocks(discount)
        block_discount, ends = discount.prod(0), (discount == 0).any(0)
    else:
        log_discount *= _BLOCK
        block_discount, ends = jnp.exp(log_discount), discount == 0
    # Only a true zero may end an episode, not a product that underflowed.
    block_discount += jnp.where(ends, 0, np.finfo(rewards.dtype).tiny)
    totals, _ = _scan(rewards, discount, jnp.zeros_like(rewards[0]))
    starts = _in_blocks(totals, block_discount, log_discount, last)
    _, returns = _scan(rewards, discount, _next(starts, last))
    return jnp.moveaxis(returns, 0, -1).reshape(*batch, length + padding)[..., padding:]
