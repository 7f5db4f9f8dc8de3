"""The transposed system `x = source + discount * x @ P`, by iterative refinement over lanes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import Factors
from jaxmdp.core.iteration import series
from jaxmdp.core.linear import mixing
from jaxmdp.core.process import Discounting, default_rtol, rounding_factor
from jaxmdp.core.scheduling.stragglers import more_than
from jaxmdp.core.transitions import matrix_free
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.split import Split

# Errors die out in a chain that forgets its start within this many sweeps, and need no refinement.
# Its terms add up to at most the second number times the first of them.
_MAX_MIXING_SWEEPS, _MIXED_SUM = 24, 16


class _Correction(NamedTuple):
    counts: Float[Array, "S L"]
    missed: Float[Array, "L"]  # the residual's mass after it
    enough: Bool[Array, "L"]  # whatever that mass
    slow: Bool[Array, "L"]


class Visits(NamedTuple):
    """An estimate of the discounted visits to each state."""

    counts: Float[Array, "S L"]
    residual: Float[Array, "S L"]
    done: Bool[Array, "L"]

    @classmethod
    def start(cls, source: Float[Array, "S L"]) -> Visits:
        return cls(jnp.zeros_like(source), source, jnp.zeros(source.shape[1:], bool))


def _mass(vector: Float[Array, "S L"]) -> Float[Array, "L"]:
    return lanes.total(jnp.abs(vector), 0)


class Transposed(NamedTuple):
    chain: Stacked | Split
    discounting: Discounting
    source: Float[Array, "S L"]

    def by_sweeps(self, state: Visits, budget: Array, spare: int) -> Visits:
        """Refines until done, or until more than `budget` further sweeps seem needed."""
        discount, rtol = self.discounting.state_discount, default_rtol(self.source.dtype)
        closed = lanes.widen(~self.discounting.terminal.any(0), len(state.done))
        # Equal terms would all round the same way.
        shares = 1 + lanes.scrambled(len(discount), discount.dtype) / 8
        shares /= lanes.total(shares, 0)
        mixes = jnp.zeros_like(closed)
        if 2 * self._rounding < rtol:
            horizon = mixing.horizon(self.chain, closed & ~state.done, shares, _MAX_MIXING_SWEEPS)
            mixes = horizon < jnp.inf

        def measure(term: Array) -> tuple[Array, Array]:
            term -= jnp.where(mixes, lanes.total(term, 0), 0) * shares
            return term, jnp.where(mixes, lanes.peak(term), _mass(term))

        def approximate(state: Visits) -> _Correction:
            # Without terminal states the total is known, which removes the slowest mode.
            total = jnp.where(closed, lanes.total(state.residual, 0) / self.discounting.leak, 0)
            guess = total * shares
            first, size = measure(state.residual - guess + self.chain.push(discount * guess))
            rough, floor = state.counts + guess + first, self._rounding * (jnp.abs(total) + size)
            goal = jnp.maximum(self._tolerance(rough) / 2, floor)
            goal = jnp.where(mixes, rtol / (2 * _MIXED_SUM) * lanes.peak(rough), goal)
            rest = series.partial_sum(
                lambda term: self.chain.push(discount * term),
                measure,
                first,
                target=jnp.where(state.done, jnp.inf, goal),
                is_slow=lambda now, steps: series.too_slow(size, now, goal, steps, budget),
                spare=spare,
            )
            missed = jnp.where(mixes, jnp.inf, rest.size + floor)
            return _Correction(guess + rest.total, missed, mixes & (rest.size <= goal), rest.slow)

        return self._refine(state, approximate, spare)

    def by_factors(self, state: Visits, factors: Factors) -> Visits:
        """Refines until done. Lanes in which refinement fails become NaN."""

        def approximate(state: Visits) -> _Correction:
            correction = factors.solve(state.residual, transpose=True)
            missed = jnp.zeros_like(correction[0])
            if matrix_free(self.chain):
                missed = _mass(self._after(state.residual, correction))
            no = jnp.zeros_like(state.done)
            return _Correction(correction, missed, no, no)

        # Sweeps that gave up may have left a worse residual than the source itself.
        state = lanes.select(state.done, state, Visits.start(self.source))
        counts, residual, done = self._refine(state, approximate, 0)
        return Visits(jnp.where(done, counts, jnp.nan), residual, jnp.ones_like(done))

    @property
    def _rounding(self) -> float:
        return rounding_factor(len(self.source)) * float(jnp.finfo(self.source.dtype).eps)

    def _tolerance(self, counts: Float[Array, "S L"]) -> Float[Array, "L"]:
        # A residual adds at most its mass, divided by the leak, to the visits of any state.
        return default_rtol(counts.dtype) / 2 * self.discounting.leak * jnp.abs(counts).max(0)

    def _after(self, residual: Array, correction: Array) -> Float[Array, "S L"]:
        """The residual that `correction` leaves."""
        discount, leak = self.discounting.state_discount, self.discounting.state_leak
        return residual - leak * correction + self.chain.net_inflow(discount * correction)

    def _refine(
        self, state: Visits, approximate: Callable[[Visits], _Correction], spare: int
    ) -> Visits:
        def step(carry: tuple[Visits, Array]) -> tuple[Visits, Array]:
            state, _ = carry
            correction, missed, enough, slow = approximate(state)
            correction = jnp.where(state.done, 0, correction)
            counts = state.counts + correction
            missed += self._rounding * _mass(correction)
            done = state.done | enough | ~(missed > self._tolerance(counts))  # NaN also ends a lane

            going = more_than(spare, ~done) & ~more_than(spare, slow)
            residual = lanes.when(going, lambda x: self._after(x, correction), state.residual)
            first_step = (state.counts == 0).all(0)
            helped = first_step | (_mass(residual) < _mass(state.residual) / 2)
            return Visits(counts, residual, done), going & more_than(spare // 2, ~done & helped)

        return lax.while_loop(lambda carry: carry[1], step, (state, ~state.done.all()))[0]
