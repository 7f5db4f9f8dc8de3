"""Solving `x = b + step(x)` by summing `b + step(b) + ...`, for as long as that is quick."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core.scheduling.stragglers import more_than
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.transitions.dense import OnChip
from jaxmdp.core.transitions.listed import Listed

# A look at the size of a term costs about as much as a term, on a CPU or a GPU.
_TERMS_PER_CHECK = 3
_MAX_TERMS = 60
# Products that a Krylov solve takes, roughly, on the chains for which sweeps are too slow.
_MATRIX_FREE_COST = 1000


def direct_solve_cost(transitions: Transitions) -> Int[Array, ""]:
    """The time to factor and solve a chain, counted in its products with a vector.

    Measured: about 100 up to 128 states and 180 at 2,000 on a CPU; 22, 35 and 350 at 32,
    128 and 8,000 states on an H100, or 9 and 15 at the first two in its registers.
    """
    if matrix_free(transitions):
        return jnp.int32(_MATRIX_FREE_COST)
    if isinstance(transitions, Listed):
        return jnp.int32(min(transitions.num_states, _MATRIX_FREE_COST))
    if isinstance(transitions, OnChip):
        # Counted high, for the backups between exact steps, which gave the quickest solves.
        return jnp.int32(max(9, transitions.num_terms // 4))
    root = math.sqrt(transitions.num_terms)
    return lax.platform_dependent(
        cpu=lambda: jnp.int32(80 + 2 * root), default=lambda: jnp.int32(4 * root - 2)
    )


def too_slow(
    before: Array, after: Array, goal: Array, steps: Array | int, budget: Array | None
) -> Bool[Array, "L"]:
    """Whether, at the rate seen over `steps`, reaching `goal` takes over `budget` more."""
    if budget is None:
        return jnp.zeros(after.shape, bool)
    steps, budget = jnp.asarray(steps, after.dtype), budget.astype(after.dtype)
    return (after > goal) & (jnp.log(after / goal) * steps > budget * jnp.log(before / after))


class Sum(NamedTuple):
    total: Float[Array, "S L"]
    next_term: Float[Array, "S L"]  # the residual of `total`
    size: Float[Array, "L"]  # of `next_term`
    slow: Bool[Array, "L"]
    num_terms: Int[Array, ""]


def partial_sum(
    step: Callable[[Array], Array],
    measure: Callable[[Array], tuple[Array, Array]],
    first: Float[Array, "S L"],
    *,
    target: Float[Array, "L"],
    is_slow: Callable[[Array, Array], Bool[Array, "L"]],
    spare: int,
) -> Sum:
    """Adds terms until they are no larger than `target`, or shrink too slowly.

    Args:
        step: Makes the next term.
        measure: Gives a term, less any part that the caller has no use for, and its size.
        first: The first term.
        target: Infinite in lanes that need no sum.
        is_slow: Takes the latest size and the number of terms so far.
        spare: How many lanes may be slow without stopping the others.
    """

    def add_terms(state: Sum) -> Sum:
        total, term = state.total, state.next_term
        for _ in range(_TERMS_PER_CHECK):
            total, term = total + term, step(term)
        term, size = measure(term)
        num_terms = state.num_terms + _TERMS_PER_CHECK
        return Sum(total, term, size, jnp.isfinite(target) & is_slow(size, num_terms), num_terms)

    def keep_going(state: Sum) -> Array:
        wanted = more_than(spare // 2, (state.size > target) & ~state.slow)
        going = wanted & ~more_than(spare, state.slow) & (state.num_terms < _MAX_TERMS)
        return going | (state.num_terms == 0)

    size = jnp.zeros_like(first[0])
    return lax.while_loop(
        keep_going, add_terms, Sum(0 * first, first, size, size > 0, jnp.int32(0))
    )
