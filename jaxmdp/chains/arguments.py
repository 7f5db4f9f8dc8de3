"""Checking chains, and running a function of one over a batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.structure.long_run import Chain
from jaxmdp.probabilities import explain_row, first_bad_row, normalize, sum_tolerance

Matrix = Float[Array, "S S"]


def as_matrices(transition: Any) -> Float[Array, "*batch S S"]:
    """Converts a chain and checks its shape. `require_rows` checks its values."""
    transition = inputs.numbers("transition", transition)
    if transition.ndim < 2 or not transition.shape[-1] == transition.shape[-2] > 0:
        raise ValueError(
            f"transition has shape {transition.shape}, but must be [..., S, S] with at least one "
            "state. For a model's chain under a policy, use jaxmdp.policy_transition."
        )
    return inputs.on_device("transition", transition, inputs.float_type(transition))


def as_start(transition: Array, initial: Any) -> Float[Array, "*batch S"] | None:
    if initial is None:
        return None
    initial, (*batch, size, _) = inputs.numbers("initial", initial), transition.shape
    hint = "It is a distribution over states: for one start state use jax.nn.one_hot."
    every = inputs.with_batch("initial", initial, tuple(batch), (size,), hint)
    require_rows("initial", inputs.on_device("initial", initial, transition.dtype))
    return inputs.on_device("initial", every, transition.dtype)


def require_rows(name: str, rows: Array) -> None:
    """Raises if a concrete row is not a distribution."""
    if (index := first_bad_row(rows)) is not None:
        given, hint = inputs.on_host(rows), None
        columns = given[index[:-1]].sum(0, np.float64)
        if name == "transition" and (np.abs(columns - 1) <= sum_tolerance(len(columns))).all():
            hint = (
                "The columns do, so it looks transposed: the next state belongs on the last axis."
            )
        raise ValueError(explain_row(name, given, index, hint))


def start_of(matrix: Matrix, initial: Array | None) -> tuple[Float[Array, "S"], Bool[Array, ""]]:
    """The start distribution, uniform by default, and whether it is valid."""
    if initial is None:
        return jnp.full(len(matrix), 1 / len(matrix), matrix.dtype), jnp.array(True)
    return normalize(initial)


def marked(result: Array, valid: Array) -> Array:
    if jnp.issubdtype(result.dtype, jnp.integer):
        return jnp.where(valid, result, -1)
    return result * inputs.nan_unless(valid)


def for_each(function: Callable[..., Array], transition: Array, *args: Any, **fixed: Any) -> Array:
    """Applies `function(matrix, *args, **fixed)` to each member. `fixed` values set shapes."""
    result, good = _run_batch(function, tuple(fixed.items()), transition, *args)
    if inputs.in_doubt(good):
        require_rows("transition", transition)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_batch(
    function: Callable[..., Array], fixed: tuple[Any, ...], transition: Array, *args: Any
) -> tuple[Array, Array]:
    def one(matrix: Matrix, *args: Any) -> tuple[Array, Array]:
        matrix, good = normalize(matrix)
        valid = ~lanes.largest(~good, 0)
        return marked(function(matrix, *args, **dict(fixed)), valid), valid

    result, valid = over_batch(one, transition.ndim - 2)(transition, *args)
    return result, valid.all()


def as_chain(matrix: Matrix, stops: Bool[Array, "S"] | None = None) -> Chain:
    """The core's form of a chain, in which any `stops` absorb."""
    stops = jnp.zeros(len(matrix), bool) if stops is None else stops
    return Chain(matrix[:, None], jnp.zeros(len(matrix), jnp.int32), stops)
