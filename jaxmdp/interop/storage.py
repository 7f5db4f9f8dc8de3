"""`Successors` from and to dense arrays and SciPy's sparse matrices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs, validation
from jaxmdp.core import lanes
from jaxmdp.core.successors import Successors, densified
from jaxmdp.interop.entries import Entries, possible, tabulated


def successors_from_dense(transition: Any, size: int | None = None) -> Successors:
    """The nonzero entries of `[..., S, A, S]` transitions.

    `size` is the number of successors, by default that of the fullest row. Traced transitions
    need it, and a row of theirs that has more becomes NaN. A reward for each transition becomes
    `jnp.take_along_axis(reward, table.next_state, -1)`.

    >>> table = successors_from_dense([[[0, 1]], [[1, 0]]])
    >>> print(table.next_state.ravel(), successors_to_dense(table).ravel())
    [1 0] [0. 1. 1. 0.]
    """
    transition = inputs.numbers("transition", transition)
    validation.check_transition_shape(transition.shape)
    size = None if size is None else min(inputs.count("size", size), transition.shape[-1])
    if not inputs.is_traced(transition):
        counts = np.count_nonzero(np.asarray(transition), -1)
        size = size or int(counts.max(initial=1))
        if (at := inputs.first(counts > size)) is not None:
            row = inputs.subscript("transition", at)
            raise ValueError(f"{row} has {counts[at]} next states, but size is {size}.")
    elif size is None:
        raise ValueError("transition is traced, so give size, the most next states of any row.")
    return _nonzero(inputs.on_device("transition", transition, inputs.float_type(transition)), size)


@functools.partial(jax.jit, static_argnums=1)
def _nonzero(transition: Array, size: int) -> Successors:
    *rows, length = transition.shape
    # Earlier states rank higher. A CPU has a quick way to find the highest only in a matrix.
    ranks = jnp.where(
        transition != 0, length - lax.broadcasted_iota(jnp.float32, transition.shape, len(rows)), 0
    )
    found = lanes.stored(lax.top_k(ranks.reshape(-1, length), min(size + 1, length)))
    nonzero, next_state = (x[:, :size].reshape(*rows, size) for x in found)
    fits = inputs.nan_unless((found[0][:, size:] == 0).all(1)).reshape(*rows, 1)
    probability = jnp.where(nonzero > 0, jnp.take_along_axis(transition, next_state, -1), 0)
    # Padding repeats a real next state, since `solve_robust` may use any that is listed.
    return Successors(jnp.where(nonzero > 0, next_state, next_state[..., :1]), probability * fits)


def successors_to_dense(table: Successors) -> Float[Array, "*batch S A S"]:
    """The `[..., S, A, S]` array that a table stands for, if it fits in memory."""
    table = _checked(table)
    probability = inputs.on_device("probability", table.probability, inputs.float_type(table))
    return _dense(inputs.int32("next_state", table.next_state), probability)


@jax.jit
def _dense(next_state: Array, probability: Array) -> Array:
    known = next_state.clip(0, next_state.shape[-3] - 1)
    good = (known == next_state) | (probability == 0)
    return densified(Successors(known, probability * inputs.nan_unless(good)))


def successors_from_scipy(matrices: Any) -> Successors:
    """From one sparse `[S * A, S]` matrix with row `s * A + a`, or a list of `[S, S]`, one for
    each action. Every row is padded to the length of the fullest.
    """
    import scipy.sparse

    if not hasattr(matrices, "tocoo"):
        return from_matrices("matrices", matrices)[0]
    matrix = scipy.sparse.coo_array(matrices)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % matrix.shape[1]:
        raise ValueError(f"The matrix has shape {matrix.shape}, but must be [S * A, S].")
    shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    state, action = np.divmod(matrix.row, shape[1])
    data = inputs.numbers("The matrix", matrix.data)
    entries = Entries(state, action, matrix.col, data, np.zeros_like(data))
    return tabulated(possible(entries), shape, True)[0]


def from_matrices(name: str, matrices: Any, rewards: Any = None) -> tuple[Successors, np.ndarray]:
    """A table from an `[S, S]` matrix for each action, and its rewards from as many more."""
    import scipy.sparse

    matrices = [scipy.sparse.coo_array(matrix) for matrix in matrices]
    if not matrices:
        raise ValueError(f"{name} is empty, but must have a matrix for each action.")
    size, parts = matrices[0].shape[0], []
    for action, matrix in enumerate(matrices):
        inputs.require_shape(f"{name}[{action}]", matrix, (size, size))
        data = inputs.numbers(f"{name}[{action}]", matrix.data)
        paid = np.zeros_like(data)
        if rewards is not None and len(data):
            reward = scipy.sparse.csr_array(rewards[action])
            inputs.require_shape(f"R[{action}]", reward, (size, size))
            paid = reward[matrix.row, matrix.col]
        parts.append((matrix.row, np.full(len(data), action), matrix.col, data, paid))
    entries = Entries(*map(np.concatenate, zip(*parts, strict=True)))
    return tabulated(possible(entries), (size, len(matrices)), True)


def successors_to_scipy(table: Successors) -> Any:
    """One table as a `scipy.sparse.csr_array` of shape `[S * A, S]`, with row `s * A + a`."""
    import scipy.sparse

    table = jax.tree.map(np.asarray, _checked(table))
    shape = table.probability.shape
    if len(shape) != 3:
        raise ValueError(f"next_state has shape {shape}, which is a batch. Choose one model.")
    state, action, _ = where = np.nonzero(table.probability)
    entries = table.probability[where], (state * shape[1] + action, table.next_state[where])
    return scipy.sparse.csr_array(entries, (shape[0] * shape[1], shape[0]))


def _checked(table: Successors) -> Successors:
    if not isinstance(table, Successors):
        raise TypeError(f"Expected Successors, but got {type(table).__name__}.")
    table = validation.as_transition(table)
    if not inputs.is_traced(table):
        reached = np.where(np.asarray(table.probability) != 0, table.next_state, 0)
        inputs.bounded("next_state", reached, 0, reached.shape[-3] - 1)
    return table
