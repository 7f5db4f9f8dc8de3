"""The transposed system `x = source + discount * x @ P`: discounted visits from a source."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes, series
from jaxmdp.core.estimate import rounding_factor
from jaxmdp.core.process import Discounting, default_rtol
from jaxmdp.core.transitions import Interleaved, Transitions


class _Refinement(NamedTuple):
    visits: Float[Array, "S L"]
    residual: Float[Array, "S L"]
    done: Bool[Array, "L"]
    helped: Bool[Array, "L"]


def _mass(vector: Array) -> Array:
    return lanes.total(jnp.abs(vector), 0)


def discounted_visits(
    chain: Transitions, discounting: Discounting, source: Float[Array, "S L"]
) -> Float[Array, "S L"]:
    """Solves by sweeps if they are quick and by factoring if not. NaN where both fail."""
    discount, leak = discounting.state_discount, discounting.state_leak
    if isinstance(chain, Interleaved):
        return chain.factor(discount, leak).solve(source, transpose=True)

    num_states = len(source)
    floor = rounding_factor(num_states) * jnp.finfo(source.dtype).eps
    budget = 2 * series.direct_solve_cost(num_states)

    def tolerance(visits: Array) -> Array:
        # A residual adds at most its mass, divided by the leak, to the visits of any state.
        return default_rtol(source.dtype) / 2 * discounting.leak * jnp.abs(visits).max(0)

    def by_sweeps(state: _Refinement) -> tuple[Array, Array, Array]:
        # Without terminal states the total is known, which removes the slowest mode.
        total = lanes.total(state.residual, 0) / discounting.leak
        total = jnp.where(discounting.terminal.any(0), 0, total)
        guess = jnp.broadcast_to(total / num_states, source.shape)
        first = state.residual - guess + chain.push(discount * guess)
        first_size = _mass(first)
        goal = jnp.maximum(
            tolerance(state.visits + guess + first) / 2, floor * (jnp.abs(total) + first_size)
        )

        def slow(sum: series.Sum) -> Array:
            unfinished = ~state.done & (sum.size > goal)
            return unfinished & series.too_slow(first_size, sum.size, goal, sum.num_terms, budget)

        rest = series.partial_sum(
            lambda term: chain.push(discount * term),
            lambda term: (term, _mass(term)),
            first,
            lambda sum: ~state.done & (sum.size > goal) & ~slow(sum).any(),
        )
        return guess + rest.total, rest.size + floor * first_size, ~slow(rest).any()

    def refine(state: _Refinement, approximate: Callable[..., tuple[Array, ...]]) -> _Refinement:
        def step(state: _Refinement) -> _Refinement:
            correction, missed, quick = approximate(state)
            correction = jnp.where(state.done, 0, correction)
            visits = state.visits + correction
            # NaN, from a bad model or source, also ends a lane.
            done = state.done | ~(missed + floor * _mass(correction) > tolerance(visits))

            def update(residual: Array) -> Array:
                return residual - leak * correction + chain.net_inflow(discount * correction)

            residual = lanes.when(~done, update, state.residual)
            first_step = (state.visits == 0).all(0)
            helped = quick & (first_step | (_mass(residual) < _mass(state.residual) / 2))
            return _Refinement(visits, residual, done, helped)

        state = state._replace(helped=jnp.ones_like(state.done))
        return lax.while_loop(lambda state: (~state.done & state.helped).any(), step, state)

    def by_factors(state: _Refinement) -> _Refinement:
        factors = chain.factor(discount, leak)
        # Sweeps that gave up may have left a worse residual than the source itself.
        state = lanes.select(state.done, state, start)
        return refine(state, lambda state: (factors.solve(state.residual, True), 0, True))

    undone = jnp.zeros(source.shape[1:], bool)
    start = _Refinement(jnp.zeros_like(source), source, undone, undone)
    state = refine(start, by_sweeps)
    state = lanes.when(~state.done, by_factors, state)
    return jnp.where(state.done, state.visits, jnp.nan)
