"""Whether a chain gets somewhere, and how long that takes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.chains.arguments import Matrix, as_chain, as_matrices, for_each
from jaxmdp.chains.classes import labels, membership
from jaxmdp.core import lanes
from jaxmdp.core.linear.system import System
from jaxmdp.core.process import Discounting
from jaxmdp.core.products import dot
from jaxmdp.core.scheduling.gate import if_needed, largest_of_members

# From this size, an inverse takes as long as solving for each of this many classes.
_MIN_STATES_ONE_BY_ONE, _FEW_CLASSES = 256, 3


def hitting_probabilities(transition: Any, targets: Any) -> Float[Array, "*batch S"]:
    """From each state, the probability of ever being in `targets`, an `[S]` mask."""
    transition = as_matrices(transition)
    return for_each(_hitting_probabilities, transition, _as_targets(transition, targets))


def hitting_times(transition: Any, targets: Any) -> Float[Array, "*batch S"]:
    """From each state, the expected number of steps until it is in `targets`, an `[S]` mask.

    That is 0 for a target, and infinite for a state that may never reach one.

    >>> print(hitting_times([[0.75, 0.25, 0], [0, 0, 1], [0, 0, 1]], [False, True, False]))
    [ 4.  0. inf]
    """
    transition = as_matrices(transition)
    return for_each(_hitting_times, transition, _as_targets(transition, targets))


def absorption_probabilities(transition: Any) -> Float[Array, "*batch S S"]:
    """From each state (row), the probability of ending in each recurrent class (column).

    Classes are numbered as by `recurrent_classes`, and the columns left over are 0.
    """
    return for_each(_absorption_probabilities, as_matrices(transition))


def absorption_times(transition: Any) -> Float[Array, "*batch S"]:
    """From each state, the expected number of steps until it is in a recurrent class."""
    return for_each(_absorption_times, as_matrices(transition))


def _as_targets(transition: Array, targets: Any) -> Bool[Array, "*batch S"]:
    targets = inputs.numbers("targets", targets)
    return inputs.flags("targets", targets, False, transition.shape[:-2], transition.shape[-1:])


def _fates(matrix: Matrix, targets: Bool[Array, "S"]) -> tuple[Array, Array]:
    """The states that may reach a target, and those that may never do so."""
    chain = as_chain(matrix, targets)
    may_hit = chain.reaching(targets)
    return may_hit, chain.reaching(~may_hit)


def _steps_until(matrix: Matrix, stops: Bool[Array, "S"]) -> Float[Array, "S"]:
    return as_chain(matrix, stops).total(jnp.ones(len(matrix), matrix.dtype))


def _hitting_probabilities(matrix: Matrix, targets: Bool[Array, "S"]) -> Float[Array, "S"]:
    may_hit, may_miss = _fates(matrix, targets)
    chain, certain = as_chain(matrix, ~may_hit | ~may_miss), (~may_miss).astype(matrix.dtype)
    return certain + chain.total(chain.step(certain))


def _hitting_times(matrix: Matrix, targets: Bool[Array, "S"]) -> Float[Array, "S"]:
    _, may_miss = _fates(matrix, targets)
    return jnp.where(may_miss, jnp.inf, _steps_until(matrix, targets | may_miss))


def _absorption_times(matrix: Matrix) -> Float[Array, "S"]:
    chain = as_chain(matrix)
    # Most chains that are asked about end in single states, which need no search for classes.
    leaves = lanes.largest((matrix > 0) & ~jnp.eye(len(matrix), dtype=bool), 1)
    others = ~chain.reaching(~leaves).all()
    return _steps_until(matrix, if_needed(others, lambda: chain.classes()[1], ~leaves))


def _absorption_probabilities(matrix: Matrix) -> Matrix:
    chain = as_chain(matrix)
    reach, recurrent = chain.classes()
    named, size = labels(reach, recurrent), len(matrix)
    first = lanes.largest(jnp.where(reach & recurrent[None], -named[None], -size), 1)
    last = lanes.largest(jnp.where(reach, named[None], -1), 1)
    # A state with one possible end needs no arithmetic, however long it takes to get there.
    decided, one = last == -first, jnp.ones((), matrix.dtype)
    ends = jnp.where(decided, last, size)
    certain = membership(ends).astype(matrix.dtype)

    def all_at_once() -> Matrix:
        system = System(chain.transition, chain.policy, Discounting(one, 0 * one, decided))
        entering = jnp.zeros_like(matrix).at[ends].add(matrix.T, mode="drop")
        return certain + dot(system.inverse(), entering, (1, 1))

    def one_by_one() -> Matrix:
        until_decided = as_chain(matrix, decided)
        each = jax.vmap(lambda end: until_decided.total(until_decided.step(end)), 1, 1)
        return certain.at[:, :_FEW_CLASSES].add(each(certain[:, :_FEW_CLASSES]))

    if size < _MIN_STATES_ONE_BY_ONE:
        return all_at_once()
    return lax.cond(largest_of_members(named.max()) < _FEW_CLASSES, one_by_one, all_at_once)
