"""Listing the next states of dense rows that have few, as gridworlds' and queues' do."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxmdp.core.successors import Successors
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.listed import Listed

LENGTH = 8
_SAMPLED_ROWS = 16


def seems_to_fit(transitions: Stacked, used: Bool[Array, "S A L"]) -> Bool[Array, ""]:
    """Whether a few of the `used` rows fit. That costs nothing beside listing them all."""
    stride = transitions.rows.shape[1] // _SAMPLED_ROWS
    counts = jnp.count_nonzero(transitions.rows[:, ::stride], 2).T
    return ((counts <= LENGTH) | ~lax.collapse(used, 0, 2)[::stride]).all()


def of(transitions: Stacked, used: Bool[Array, "S A L"]) -> tuple[Listed, Bool[Array, ""]]:
    """The likeliest next states, and whether the `used` rows have no others."""
    # A CPU has a quick way to do this only for matrices.
    found = lax.top_k(lax.collapse(transitions.rows, 0, 2), LENGTH + 1)
    probability, next_state = (x.reshape(-1, *used.shape[:2], LENGTH + 1) for x in found)
    fits = (probability[..., -1] == 0) | ~jnp.moveaxis(used, -1, 0)
    return Listed.of(Successors(next_state[..., :-1], probability[..., :-1])), fits.all()
