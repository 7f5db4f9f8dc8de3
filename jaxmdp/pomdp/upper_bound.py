"""An upper bound on the optimal values at a set of beliefs, whose first are the known states.

The optimal value is convex. So an MDP that splits each next belief among the set, in any way that
keeps its mean, is worth at least as much. The split used is Hauskrecht's (2000) sawtooth: as much
as fits of one belief, and known states for the rest. Values and splits are improved in turn.

Where the set is sparse, his fast informed bound is tighter: the agent learns each state one step
late. The lower of the two counts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.iteration.greedy import Maximum
from jaxmdp.core.iteration.methods import NO_LIMIT
from jaxmdp.core.process import default_rtol, rounding_factor
from jaxmdp.core.products import dot
from jaxmdp.model import as_process, signed
from jaxmdp.pomdp.belief_models import over_beliefs
from jaxmdp.pomdp.model import POMDP, rewards
from jaxmdp.solvers import newton

# Every round gives a bound. They stop when one gains this little beside the range of the values.
_SMALL_GAIN = 1e-4
_MAX_ROUNDS = 16
_MAX_SWEEPS = 256


class Bound(NamedTuple):
    """In rewards, even for a model of costs."""

    start: Float[Array, ""]
    advantages: Float[Array, "S A"]  # in the known states


def solve(
    pomdp: POMDP,
    beliefs: Float[Array, "N S"],
    outcomes: Float[Array, "N A O S"],
    valid: Bool[Array, ""],
) -> Bound:
    size, dtype = pomdp.num_states, pomdp.dtype
    inner, rtol = beliefs[size:], default_rtol(dtype)
    fits = lanes.stored(_fits(outcomes, inner))
    arriving = lanes.total(outcomes, 2)
    limits = newton.Limits(jnp.asarray(rtol, dtype), jnp.float32(NO_LIMIT))

    def split(values: Float[Array, "N"]) -> Float[Array, "N A N"]:
        saving = dot(inner, values[:size], (1, 0)) - values[size:]
        savings = fits * saving[None, None, None]
        best = jax.nn.one_hot(lanes.best_actions(savings, 3), len(inner), dtype=bool)
        shares = lanes.total(jnp.where(best & (savings >= 0), fits, 0), 2)
        rest = jnp.maximum(arriving - dot(shares, inner, (2, 0)), 0)
        return jnp.concatenate([rest, shares], 2)

    def improve(carry: tuple[Array, Bound, Array, Array]) -> tuple[Array, Bound, Array, Array]:
        values, bound, rounds, _ = carry
        process = as_process(over_beliefs(pomdp, beliefs, split(values), valid))
        optimum = newton.settle(process, Maximum(), "policy_iteration", limits, None, valid)
        new = optimum.values(process)
        start = new[size] + jnp.fmin(optimum.error_bound, optimum.promised(new, rtol))
        gained = (values - new).max() > _SMALL_GAIN * jnp.ptp(new) + rtol * jnp.abs(new).max()
        going = valid & (gained | (rounds == 0)) & (rounds + 1 < _MAX_ROUNDS)
        bound = Bound(jnp.minimum(bound.start, start), optimum.advantages[:size])
        return new, bound, rounds + 1, going

    bound = Bound(jnp.asarray(jnp.inf, dtype), jnp.zeros((size, pomdp.num_actions), dtype))
    # These values favour the beliefs that are least certain.
    start = (beliefs**2).sum(1), bound, jnp.int32(0), jnp.bool_(True)
    values, bound, *_ = lax.while_loop(lambda carry: carry[3], improve, start)
    q_values = values[:size, None] + bound.advantages
    informed = _informed(pomdp, outcomes[: size + 1], beliefs[: size + 1], q_values)
    return bound._replace(start=jnp.fmin(bound.start, informed))


def _informed(pomdp: POMDP, outcomes: Array, beliefs: Array, guess: Float[Array, "S A"]) -> Array:
    """The fast informed bound at the last of `beliefs`, which come after the known states."""
    _, leak, *_ = as_process(pomdp.mdp).discounting
    discount, available = pomdp.mdp.discount, pomdp.available[None]
    level = lanes.nearest_zero(lanes.best(guess).min(), guess.max())
    reward = dot(beliefs, signed(pomdp.mdp, rewards(pomdp)), (1, 0)) - leak * level
    rounding = rounding_factor(sum(outcomes.shape[2:])) * jnp.finfo(leak.dtype).eps

    def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        q_values, _, sweeps, _ = carry
        scores = dot(outcomes, jnp.where(available, q_values, 0), (3, 0))
        best = lanes.largest(jnp.where(available[None, None], scores, -jnp.inf), 3)
        new = jnp.where(available, reward + discount * lanes.total(best, 2), -jnp.inf)
        # MacQueen's bounds on what further sweeps would add. A prohibitive penalty has rounding
        # of its own, which counts only as often as the penalty is paid.
        change, slack = new[:-1] - q_values, rounding * jnp.abs(q_values)
        high = jnp.where(available, change - slack, -jnp.inf).max()
        low = jnp.where(available, change + slack, jnp.inf).min()
        noise = 4 * rounding * lanes.peak(lanes.best(new))
        bound = new[-1].max() + (discount * high + noise) / leak
        return new[:-1], bound, sweeps + 1, (high > low) & (sweeps + 1 < _MAX_SWEEPS)

    start: tuple[Array, ...] = guess - level, level, jnp.int32(0), jnp.bool_(True)
    return level + lax.while_loop(lambda carry: carry[3], sweep, start)[1]


def _fits(outcomes: Float[Array, "N A O S"], beliefs: Float[Array, "J S"]) -> Array:
    """The largest multiple of each belief that each outcome holds, `[N, A, O, J]`."""
    scales = (1 / beliefs).T

    def narrow(state: Array, fits: Array) -> Array:
        # A state that neither of them holds gives NaN, and sets no limit.
        ratio = by_state[state][..., None] * scales[state][None, None, None]
        return jnp.where(ratio < fits, ratio, fits)

    by_state = jnp.moveaxis(outcomes, -1, 0)
    start = jnp.ones((*outcomes.shape[:-1], len(beliefs)), beliefs.dtype)
    return lax.fori_loop(0, len(scales), narrow, start, unroll=lanes.SHORT_AXIS)
