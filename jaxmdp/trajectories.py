"""Returns and advantages of observed reward sequences.

An episode can stop in two ways. *Termination* is a discount of 0: nothing follows. *Truncation*,
such as a time limit, only stops the record: the value of the state reached stands for the rest.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.recurrence import Decay, accumulate, discounted

# This many steps back take less time than doubling their span would.
_FEW_STEPS = 6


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
    bootstrap = inputs.numbers("bootstrap", bootstrap)
    return _along_time(accumulate, axis, {"rewards": rewards}, {"discount": discount}, bootstrap)


def n_step_returns(
    rewards: Any, discount: Any, next_values: Any, n: int, *, truncated: Any = None, axis: int = -1
) -> Float[Array, "..."]:
    """The next `n` discounted rewards, plus the discounted value of the state they lead to.

    A window that meets a truncation or the end of the data is cut short there. The other
    arguments are as for `lambda_returns`.

    >>> print(n_step_returns([1, 1, 1], 0.5, next_values=[0, 4, 8], n=2))
    [2.5 3.5 5. ]
    """
    arrays = {"rewards": rewards, "next_values": next_values}
    function = _windows(inputs.count("n", n))
    return _along_time(function, axis, arrays, {"discount": discount}, truncated=truncated)


def lambda_returns(
    rewards: Any,
    discount: Any,
    next_values: Any,
    lambda_: Any,
    *,
    truncated: Any = None,
    axis: int = -1,
) -> Float[Array, "..."]:
    """`G[t] = rewards[t] + discount[t] * ((1 - lambda_) * next_values[t] + lambda_ * G[t + 1])`.

    Args:
        rewards: Any array with a time axis.
        discount: As for `discounted_returns`: 0 where an episode terminates.
        next_values: The value of the state that each step reached, before any reset. Derivatives
            flow through it, so apply `jax.lax.stop_gradient` to use the result as a target.
        lambda_: In `[0, 1]`, and shaped like a discount. 0 looks one step ahead, and 1 to the end.
        truncated: True at the steps after which an episode was cut off. These and the last step
            rely on `next_values` alone.
        axis: The time axis.

    >>> print(lambda_returns([1, 1, 1], 0.5, next_values=[0, 4, 8], lambda_=0.5))
    [1.8125 3.25   5.    ]
    """
    arrays = {"rewards": rewards, "next_values": next_values}
    factors = {"discount": discount, "lambda_": lambda_}
    return _along_time(_lambda_returns, axis, arrays, factors, truncated=truncated)


def generalized_advantages(
    rewards: Any,
    discount: Any,
    values: Any,
    next_values: Any,
    lambda_: Any,
    *,
    truncated: Any = None,
    axis: int = -1,
) -> Float[Array, "..."]:
    """The sum of later temporal-difference errors, decaying by `discount * lambda_` at each step.

    `values` is the value of the state that each step left, and the rest is as for `lambda_returns`
    (Schulman, Moritz, Levine, Jordan and Abbeel, 2016).

    >>> print(generalized_advantages([1, 1, 1], 0.5, [1, 0, 4], [0, 4, 8], lambda_=0.5))
    [0.8125 3.25   1.    ]
    """
    arrays = {"rewards": rewards, "values": values, "next_values": next_values}
    factors = {"discount": discount, "lambda_": lambda_}
    return _along_time(_advantages, axis, arrays, factors, truncated=truncated)


def _unless(truncated: Array | None, decay: Decay) -> Decay:
    return (
        decay
        if truncated is None
        else Decay(decay.factor * (~truncated).astype(decay.factor.dtype))
    )


def _lambda_returns(
    rewards: Array, next_values: Array, discount: Decay, lambda_: Decay, cut: Array | None = None
) -> Array:
    lambda_ = _unless(cut, lambda_)
    estimated = rewards + discounted(discount.factor * (1 - lambda_.factor), next_values)
    last = next_values[:, -1:].sum(1, keepdims=True)  # 0 if there are no steps
    return accumulate(lanes.stored(estimated), discount.times(lambda_), last)


def _advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    discount: Decay,
    lambda_: Decay,
    cut: Array | None = None,
) -> Array:
    errors = rewards + (discounted(discount.factor, next_values) - values)
    last = jnp.zeros((len(errors), 1, errors.shape[2]), errors.dtype)
    return accumulate(lanes.stored(errors), discount.times(_unless(cut, lambda_)), last)


@functools.cache
def _windows(n: int) -> Callable[..., Array]:
    def n_step(
        rewards: Array, next_values: Array, discount: Decay, cut: Array | None = None
    ) -> Array:
        length = rewards.shape[1]
        at_end = lax.broadcasted_iota(jnp.int32, rewards.shape, 1) == length - 1
        cut = at_end if cut is None else cut | at_end

        def ahead(array: Array, steps: int) -> Array:
            return jnp.pad(array[:, steps:], ((0, 0), (0, steps), (0, 0)))

        # Going back `span` steps turns a return G into `gain + factor * G`. Spans double.
        returns = rewards + discounted(discount.factor, next_values)
        gain, factor = jnp.where(cut, returns, rewards), jnp.where(cut, 0, discount.factor)
        span, missing = 1, min(n, length) - 1
        while True:
            repeats = missing if missing <= _FEW_STEPS else missing % 2
            for _ in range(repeats):
                returns = gain + discounted(factor, ahead(returns, span))
            if not (missing := (missing - repeats) // 2):
                break
            gain += discounted(factor, ahead(gain, span))
            factor, span = discounted(factor, ahead(factor, span)), 2 * span
        return returns

    return n_step


def _along_time(
    function: Callable[..., Array],
    axis: int,
    arrays: dict[str, Any],
    factors: dict[str, Any],
    bootstrap: Any = None,
    truncated: Any = None,
) -> Array:
    """Checks the arguments, and calls `function` on them, in order, as `[B, T, C]` arrays."""
    arrays = {name: inputs.numbers(name, array) for name, array in arrays.items()}
    factors = {name: _unit_interval(name, factor) for name, factor in factors.items()}
    shape = arrays["rewards"].shape
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}, but rewards has shape {shape}.")
    axis %= len(shape)
    for name, array in arrays.items():
        hint = "For values of T + 1 states, pass all but the first as next_values."
        inputs.require_shape(name, array, shape, hint=hint)
    for name, factor in factors.items():
        _require_per_step(name, factor, shape)
    dtype = inputs.float_type(*arrays.values(), *(x for x in factors.values() if x.ndim))
    if bootstrap is not None:
        bootstrap = bootstrap.astype(dtype)
        inputs.require_broadcasts("bootstrap", bootstrap, shape[:axis] + shape[axis + 1 :])
    if truncated is not None:
        truncated = inputs.numbers("truncated", truncated)
        _require_per_step("truncated", truncated, shape)
        truncated = inputs.flags("truncated", truncated, False, (), truncated.shape)
    sequences = [array.astype(dtype) for array in arrays.values()]
    # `1 - factor` is taken before rounding, which would lose most of its digits.
    pairs = [(x.astype(dtype), None if x.ndim else (1 - x).astype(dtype)) for x in factors.values()]
    return _run(function, axis, sequences, pairs, bootstrap, truncated)


def _unit_interval(name: str, value: Any) -> Any:
    value = inputs.numbers(name, value)
    if isinstance(value, jax.Array) and not inputs.is_traced(value):
        with jax.ensure_compile_time_eval():
            if _all_within_unit(value):  # far quicker than bringing every step to the host
                return value
    return inputs.bounded(name, value, 0, 1)


@jax.jit
def _all_within_unit(value: Array) -> Array:
    value = value.astype(inputs.float_type(value))
    return ((value >= 0) & (value <= 1)).all()


def _require_per_step(name: str, array: Any, shape: inputs.Shape) -> None:
    if array.ndim not in (0, len(shape)):
        raise ValueError(
            f"{name} has shape {array.shape}, but must be a scalar or have as many axes as "
            f"rewards, {shape}. Add axes of length 1 to say which one is time."
        )
    inputs.require_broadcasts(name, array, shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    function: Callable[..., Array],
    axis: int,
    sequences: list[Array],
    factors: list[tuple[Array, Array | None]],
    bootstrap: Array | None,
    truncated: Array | None,
) -> Array:
    shape = sequences[0].shape
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])

    def fold(array: Array) -> Array:
        return jnp.broadcast_to(array, shape).reshape(before, shape[axis], after)

    def decay(factor: Array, leak: Array | None) -> Decay:
        factor *= inputs.nan_unless((factor >= 0) & (factor <= 1))
        if leak is None:
            return Decay(fold(factor))
        return Decay(factor, jnp.log1p(-lax.stop_gradient(leak)))

    args = [*map(fold, sequences), *(decay(*pair) for pair in factors)]
    if bootstrap is not None:
        bootstrap = jnp.broadcast_to(bootstrap, shape[:axis] + shape[axis + 1 :])
        args.append(bootstrap.reshape(before, 1, after))
    if truncated is not None:
        args.append(fold(truncated))
    return function(*args).reshape(shape)
