"""Long-run answers by sweeps, for large chains that soon forget where they started, over lanes.

Small changes from one sweep to the next prove nothing: there may be several closed classes, or
nearly so. `horizon` tests for that. Lanes in which anything here fails need another method.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import default_rtol
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.transitions.dense import OnChip, Stacked
from jaxmdp.core.transitions.picking import PickedChain
from jaxmdp.core.transitions.split import Split

_SWEEPS_PER_CHECK, _STEPS_TO_GATHER = 2, 4
# Converging within this many sweeps also limits how far they can magnify rounding.
_MAX_SWEEPS = 100
# A sum has to fade further than noise does.
_MAX_TERMS = 170
# It may stop this far from its limit, as a share of the error allowed.
_SHARE_OF_ERROR = 1 / 2
# After this many sweeps, a span that keeps this share from one check to the next is given up on.
_PATIENCE, _STUCK = 8, 0.95
# Noise that fades this far has shrunk by `exp` of the second number along each slow mode, at least.
_FADED, _SURE_FOLDS = 1e-5, 6


def pays(chain: Transitions) -> TypeGuard[Stacked | Split]:
    """Whether sweeps can be much cheaper than inverting the chain."""
    return matrix_free(chain) or (isinstance(chain, Stacked) and not isinstance(chain, OnChip))


def busy_state(chain: Transitions, like: Float[Array, "S L"]) -> Bool[Array, "S L"]:
    """Marks the state that holds most mass after a few steps, which is almost always recurrent."""
    mass = lax.fori_loop(0, _STEPS_TO_GATHER, lambda _, x: chain.push(x), jnp.ones_like(like))
    return lanes.stored(lanes.choices(lanes.best_actions(mass[None]), len(mass))[0])


class Faded(NamedTuple):
    """The powers of a chain applied to a vector, until it was constant."""

    level: Float[Array, "L"]  # that constant
    total: Float[Array, "S L"]  # the sum of the powers, each less `level`
    weighted: Float[Array, "S L"]  # the same with weights 1, 2, ..., but for a constant
    rest: Float[Array, "S L"]  # the last power less `level`
    span: Float[Array, "L"]  # of `rest`
    terms: Float[Array, "1"]  # in the sums
    sweeps: Int[Array, "L"]  # until each lane had enough
    going: Bool[Array, "L"]


def _fade(
    chain: Transitions | PickedChain,
    vector: Float[Array, "S L"],
    unfinished: Callable[[Faded], Bool[Array, "L"]],
    limit: int,
) -> Faded:
    """Sweeps until each lane is finished, or its span is stuck, or `limit` times."""
    sweeps_per_check = 1 if isinstance(chain, PickedChain) else _SWEEPS_PER_CHECK

    def centred(state: Faded) -> Faded:
        low, high = lanes.extremes(state.rest)
        # The middle of the range would round away every entry beside a huge one.
        common, span = lanes.nearest_zero(low, high), high - low
        moving = (state.sweeps < _PATIENCE) | (span < _STUCK * state.span)
        state = state._replace(
            level=state.level + common,
            total=state.total - state.terms * common,
            rest=state.rest - common,
            span=span,
        )
        going = state.going & moving & unfinished(state) & (state.sweeps < limit)
        return state._replace(going=going)

    def sweep(state: Faded) -> Faded:
        for _ in range(sweeps_per_check):
            state = state._replace(
                total=state.total + state.rest,
                weighted=state.weighted + (state.terms + 1) * state.rest,
                rest=chain.expect(state.rest)[:, 0],
                terms=state.terms + 1,
            )
        sweeps = state.sweeps + jnp.where(state.going, sweeps_per_check, 0)
        return centred(state._replace(sweeps=sweeps))

    zeros, zero = jnp.zeros_like(vector), jnp.zeros_like(vector[0])
    start = Faded(zero, zeros, zeros, vector, zero, zero[:1], zero.astype(jnp.int32), zero == 0)
    return lax.while_loop(lambda state: state.going.any(), sweep, centred(start))


def _noise(like: Float[Array, "S L"], num_lanes: int) -> Float[Array, "S L"]:
    """Numbers with no pattern. Their part along a slow mode is rarely small by chance."""
    return lanes.widen(lanes.scrambled(len(like), like.dtype), num_lanes)


def _lasts(noise: Faded, wanted: Bool[Array, "L"]) -> Float[Array, "L"]:
    steps = 2 + noise.sweeps.astype(noise.span.dtype) / _SURE_FOLDS
    return jnp.where(wanted & (noise.span <= _FADED), steps, jnp.inf)


def horizon(
    chain: Transitions,
    wanted: Bool[Array, "L"],
    like: Float[Array, "S L"],
    limit: int = _MAX_SWEEPS,
) -> Float[Array, "L"]:
    """About how many steps an error lasts, or infinity if `limit` sweeps do not show that."""
    noise = _fade(chain, _noise(like, len(wanted)), lambda x: wanted & (x.span > _FADED), limit)
    return _lasts(noise, wanted)


def summed(
    chain: Transitions | PickedChain,
    wanted: Bool[Array, "L"],
    vector: Float[Array, "S L"],
    offset: Float[Array, "L"],
) -> tuple[Faded, Float[Array, "L"]]:
    """The powers applied to `vector`, and the `horizon` if their total and level are accurate.

    The `offset` has been taken out of the vector, and counts towards the level's size.
    """
    # The total spans at least half as much as the vector does.
    rtol, scale = _SHARE_OF_ERROR * default_rtol(vector.dtype), jnp.ptp(vector, 0) / 2

    def inexact(sums: Faded, lasts: Array) -> Array:
        # Each term so far is off by the error in the level, and the rest is still to come.
        total_holds = sums.span * (sums.terms + lasts) <= rtol * scale
        return ~(total_holds & (sums.span <= rtol * jnp.abs(offset + sums.level)))

    if isinstance(chain, PickedChain):  # one reading serves the noise too

        def apart(both: Faded) -> tuple[Faded, Faded]:
            return jax.tree.map(lambda x: x[..., :1], both), jax.tree.map(
                lambda x: x[..., -1:], both
            )

        def unfinished(both: Faded) -> Array:
            noise, sums = apart(both)
            noisy = noise.span > _FADED
            return wanted & jnp.append(noisy, noisy | inexact(sums, _lasts(noise, wanted)))

        both = jnp.hstack([_noise(vector, 1), vector])
        noise, sums = apart(_fade(chain, both, unfinished, _MAX_SWEEPS))
        lasts = _lasts(noise, wanted)
    else:
        lasts = horizon(chain, wanted, vector)
        sums = _fade(chain, vector, lambda x: (lasts < jnp.inf) & inexact(x, lasts), _MAX_TERMS)
    return sums, jnp.where(inexact(sums, lasts), jnp.inf, lasts)


def _has_one_class(chain: Stacked, wanted: Array, uniform: Array) -> Bool[Array, "L"]:
    """Whether every start soon gives a busy state about the same probability."""
    size, busiest = len(uniform), busy_state(chain, uniform).astype(uniform.dtype)
    faded = _fade(chain, busiest, lambda x: wanted & (x.span > x.level), _MAX_SWEEPS)
    # Centring leaves rounding in the level, so one near 0 may belong to a state that is left.
    return wanted & (faded.span <= faded.level) & (faded.level * size > 0.1)


def stationary(chain: Stacked, wanted: Bool[Array, "L"]) -> tuple[Array, Bool[Array, "L"]]:
    """The only stationary distribution, and the lanes in which each of its entries is accurate."""
    num_states = chain.rows.shape[1]
    uniform = jnp.full((num_states, len(wanted)), 1 / num_states, chain.rows.dtype)
    wanted = _has_one_class(chain, jnp.isfinite(horizon(chain, wanted, uniform)), uniform)
    tolerance = default_rtol(chain.rows.dtype) / 8

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mass, _, sweeps = carry
        moved = chain.push(mass)
        moved /= lanes.total(moved, 0)
        return moved, (jnp.abs(moved - mass) <= tolerance * moved).all(0), sweeps + 1

    def going(carry: tuple[Array, Array, Array]) -> Array:
        return (wanted & ~carry[1]).any() & (carry[2] < _MAX_SWEEPS)

    mass, still, _ = lax.while_loop(going, sweep, (uniform, jnp.zeros_like(wanted), jnp.int32(0)))
    return mass, wanted & still
