"""Solving `x = b + step(x)` by summing `b + step(b) + ...`, for as long as that is quick."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

# A look at the size of a term costs about as much as a term, on a CPU or a GPU.
_TERMS_PER_CHECK = 3


def direct_solve_cost(num_states: int) -> float:
    """Factoring a chain, counted in products of that chain with a vector.

    Measured: 40, 70 and 170 at 32, 128 and 2,000 states on a CPU; 19, 30 and 350 at 32, 128 and
    8,000 states on an H100.
    """
    return 5 * math.sqrt(num_states)


def too_slow(before: Array, after: Array, goal: Array, steps: Array | int, budget: float) -> Array:
    """Whether, at the rate seen over `steps`, reaching `goal` takes over `budget` more."""
    return jnp.log(after / goal) * jnp.asarray(steps, after.dtype) > budget * jnp.log(
        before / after
    )


class Sum(NamedTuple):
    total: Float[Array, "S L"]
    next_term: Float[Array, "S L"]
    size: Float[Array, "L"]
    num_terms: Int[Array, ""]


def partial_sum(
    step: Callable[[Array], Array],
    measure: Callable[[Array], tuple[Array, Array]],
    first: Float[Array, "S L"],
    keep_going: Callable[[Sum], Bool[Array, "L"]],
) -> Sum:
    """Adds terms while `keep_going` holds in any lane. `next_term` is then the residual.

    `measure` returns a term, less any part that the caller has no use for, and its size.
    """

    def add_terms(state: Sum) -> Sum:
        total, term = state.total, state.next_term
        for _ in range(_TERMS_PER_CHECK):
            total, term = total + term, step(term)
        return Sum(total, *measure(term), state.num_terms + _TERMS_PER_CHECK)

    start = Sum(jnp.zeros_like(first), first, jnp.zeros_like(first[0]), jnp.int32(0))
    return lax.while_loop(
        lambda state: (state.num_terms == 0) | keep_going(state).any(), add_terms, start
    )
