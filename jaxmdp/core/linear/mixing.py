"""Long-run answers by sweeps, for large chains that soon forget where they started, over lanes.

Small changes from one sweep to the next prove nothing: there may be several closed classes, or
nearly so. `horizon` tests for that. Lanes in which anything here fails need another method.
"""

from typing import NamedTuple, TypeGuard

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import default_rtol
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.transitions.dense import OnChip, Stacked
from jaxmdp.core.transitions.split import Split

_SWEEPS_PER_CHECK, _STEPS_TO_GATHER = 2, 4
# Converging within this many sweeps also limits how far they can magnify rounding.
_MAX_SWEEPS = 100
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
    total: Float[Array, "S L"]  # the sum of the powers, but for a constant
    rest: Float[Array, "S L"]  # the last power less `level`
    span: Float[Array, "L"]  # of `rest`
    sweeps: Int[Array, "L"]
    going: Bool[Array, "L"]


def fade(
    chain: Transitions,
    vector: Float[Array, "S L"],
    goal: Float[Array, "L"],
    rtol: float = 0,
    limit: int = _MAX_SWEEPS,
) -> Faded:
    """Sweeps until the span is at most `goal + rtol * level`, or is stuck, or `limit` times."""

    def centred(state: Faded, vector: Array) -> Faded:
        low, high = lanes.extremes(vector)
        level, span = state.level + (low + high) / 2, high - low
        going = state.going & (span > goal + rtol * level) & (state.sweeps < limit)
        going &= (state.sweeps < _PATIENCE) | (span < _STUCK * state.span)
        return state._replace(level=level, rest=vector - (low + high) / 2, span=span, going=going)

    def sweep(state: Faded) -> Faded:
        total, rest = state.total, state.rest
        for _ in range(_SWEEPS_PER_CHECK):
            total, rest = total + rest, chain.expect(rest)[:, 0]
        sweeps = state.sweeps + jnp.where(state.going, _SWEEPS_PER_CHECK, 0)
        return centred(state._replace(total=total, sweeps=sweeps), rest)

    zero = jnp.zeros_like(vector[0])
    start = Faded(zero, 0 * vector, vector, zero, zero.astype(jnp.int32), zero == 0)
    return lax.while_loop(lambda state: state.going.any(), sweep, centred(start, vector))


def horizon(
    chain: Transitions,
    wanted: Bool[Array, "L"],
    like: Float[Array, "S L"],
    limit: int = _MAX_SWEEPS,
) -> Float[Array, "L"]:
    """About how many steps an error lasts, or infinity if `limit` sweeps do not show that.

    Numbers with no pattern have a part along every slow mode, which is rarely small by chance.
    """
    noise = jnp.broadcast_to(lanes.scrambled(len(like), like.dtype), (len(like), len(wanted)))
    faded = fade(chain, noise, jnp.where(wanted, _FADED, jnp.inf).astype(like.dtype), 0, limit)
    steps = 2 + faded.sweeps.astype(like.dtype) / _SURE_FOLDS
    return jnp.where(wanted & (faded.span <= _FADED), steps, jnp.inf)


def _has_one_class(chain: Stacked, wanted: Array, uniform: Array) -> Bool[Array, "L"]:
    """Whether every start soon gives a busy state about the same probability."""
    size, busiest = len(uniform), busy_state(chain, uniform).astype(uniform.dtype)
    faded = fade(chain, busiest, jnp.where(wanted, 0, jnp.inf), rtol=0.5)
    # Centring leaves rounding in the level, so one near 0 may belong to a state that is left.
    return wanted & (faded.span <= faded.level / 2) & (faded.level * size > 0.1)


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
