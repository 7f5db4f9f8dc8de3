"""A dense chain up to its first visit to some states, with no discount, over lanes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.linear import mixing
from jaxmdp.core.process import Discounting, default_rtol, rounding_factor
from jaxmdp.core.transitions import Transitions, as_dense, flows
from jaxmdp.core.transitions.dense import Interleaved

# Smaller chains are eliminated in the time of a few dozen sweeps.
_MIN_SWEPT_STATES = 256
# After this many sweeps, each has to leave less than this share of the error.
_PATIENCE, _SLOW = 8, 0.8
# A cycle of fewer states loses under 1e-5 in float32.
_MIN_REFINED_STATES = 48


def safety_leak(dtype: jnp.dtype) -> float:
    """A leak that keeps visits from overflowing, and shows only after 1e21 steps in float32."""
    return float(jnp.finfo(dtype).tiny) ** 0.75


def at(stops: Bool[Array, "S L"], dtype: jnp.dtype) -> Discounting:
    one = jnp.ones(1, dtype)
    return Discounting(one, one * safety_leak(dtype), stops)


def too_long(steps: Float[Array, "S L"]) -> Bool[Array, "S L"]:
    """Where there are more steps than the float type can count."""
    return ~(steps * safety_leak(steps.dtype) < jnp.finfo(steps.dtype).eps)


def refined(
    chain: Transitions,
    stops: Bool[Array, "S L"],
    vector: Float[Array, "S L"],
    found: Float[Array, "S L"],
    solve: Callable[[Array], Array],
    transpose: bool,
) -> Float[Array, "S L"]:
    """Improves the sum of `vector` that `solve` has `found`.

    Elimination loses about `eps` for each state along a path, which adds up where rows are alike.
    A long wait magnifies a correction's own rounding, so only those that exceed it are made.
    """
    if len(found) < _MIN_REFINED_STATES or isinstance(chain, Interleaved):
        return found
    ended = jnp.where(stops, found, 0)
    if transpose:
        change, size = chain.net_inflow(found - ended), flows.inexact_part(found)
    else:
        change, size = (jnp.where(stops, 0, part[:, 0]) for part in chain.drift(found))
    residual = (vector - ended) + change
    size += jnp.abs(vector) + jnp.abs(residual)
    correction, noise = lax.map(solve, jnp.stack([residual, size]))
    noise *= rounding_factor(len(found)) * jnp.finfo(found.dtype).eps
    return jnp.where(jnp.abs(correction) > noise, found + correction, found)


def total(
    chain: Transitions, stops: Bool[Array, "S L"], vector: Float[Array, "S L"], transpose: bool
) -> Float[Array, "S L"]:
    """The expected sum of `vector` up to a stop, or NaN if some state takes too long to stop."""

    def by_elimination() -> Array:
        factors = as_dense(chain).eliminate(at(stops, vector.dtype))
        lost = too_long(factors.solve(jnp.ones_like(vector))).any(0)
        solve = functools.partial(factors.solve, transpose=transpose)
        found = refined(chain, stops, vector, solve(vector), solve, transpose)
        return jnp.where(lost, jnp.nan, found)

    if transpose or len(vector) < _MIN_SWEPT_STATES:
        return by_elimination()
    swept, accurate = _by_sweeps(chain, stops, vector)
    return lanes.replace(~accurate, by_elimination, swept)


class _Sum(NamedTuple):
    # At the latest step: the mean of the vector, and the chances of stopping next and at all.
    terms: Float[Array, "S 3 L"]
    earlier: Float[Array, "S 2 L"]  # the sums of the first two over the steps before it
    guess: Float[Array, "S L"]
    error: Float[Array, "L"]  # the largest in any entry of `guess`, relative to that entry
    sweeps: Int[Array, ""]
    going: Bool[Array, "L"]


def _by_sweeps(
    chain: Transitions, stops: Bool[Array, "S L"], vector: Float[Array, "S L"]
) -> tuple[Float[Array, "S L"], Bool[Array, "L"]]:
    """`total`, in about the time that the chain takes to mix, however long it takes to stop.

    If the latest term is between two multiples of the chance of stopping next, so are all later
    ones. Their sum is then between those multiples of the chance of stopping at all.
    """
    tolerance, tiny = default_rtol(vector.dtype) / 3, float(jnp.finfo(vector.dtype).tiny)

    def step(vector: Array) -> Array:
        return jnp.where(stops, 0, chain.expect(vector)[:, 0])

    def sweep(last: _Sum) -> _Sum:
        terms, earlier = jax.vmap(step, 1, 1)(last.terms), last.earlier + last.terms[:, :2]
        term, stopping, running = jnp.unstack(terms, axis=1)
        over = (running == 0) | (vector == 0).all(0)
        low = jnp.where(over, jnp.inf, term / stopping).min(0)
        high = jnp.where(over, -jnp.inf, term / stopping).max(0)
        guess = earlier[:, 0] + jnp.where(over, 0, (low + high) / 2 * running)
        # Underflow could matter to a result that is tiny, or that takes very many steps.
        safe = (jnp.abs(guess) > tiny**0.5) & (stopping > tiny**0.25 * running)
        doubt = jnp.where(safe, (high - low) / 2 * running / jnp.abs(guess), jnp.inf)
        # Rounding shows as probability that has neither stopped nor is still running.
        lost = jnp.where(stops, 0, jnp.abs(earlier[:, 1] + running - 1))
        error = (lost + jnp.where(over, 0, doubt)).max(0)
        quick = (last.sweeps < _PATIENCE) | (error < _SLOW * last.error)
        going = last.going & quick & ~(error <= tolerance)
        return _Sum(terms, earlier, guess, error, last.sweeps + 1, going)

    ones = jnp.ones_like(vector)
    terms = jnp.stack([vector, step(jnp.where(stops, ones, 0)), ones], 1)
    terms = jnp.where(stops[:, None], 0, terms)
    start = _Sum(terms, jnp.zeros_like(terms[:, :2]), ones, ones[0], jnp.int32(0), ones[0] > 0)
    end = lax.while_loop(lambda state: state.going.any(), sweep, start)
    return end.guess, end.error <= tolerance


def stationary(
    chain: Transitions, like: Float[Array, "S L"]
) -> tuple[Float[Array, "S L"], Bool[Array, "L"]]:
    """The share of visits between returns to a busy state, and whether every state leads there."""
    anchor = mixing.busy_state(chain, like)
    visits = total(chain, anchor, chain.push(anchor.astype(like.dtype)), transpose=True)
    cycle = lanes.total(visits, 0)
    return visits / cycle, jnp.isfinite(cycle)
