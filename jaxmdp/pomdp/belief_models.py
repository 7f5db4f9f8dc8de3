"""MDPs whose states are beliefs. A next belief that is not one of them is shared among some."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.products import dot
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.successors import Successors
from jaxmdp.core.transitions.ball import ranks
from jaxmdp.model import MDP
from jaxmdp.pomdp.bayes import Sensor, conditioned
from jaxmdp.pomdp.model import POMDP, as_beliefs, derived, ended, require_pomdp, rewards
from jaxmdp.probabilities import normalize

# From a belief to the states that stand for it, and the share of each.
Locate = Callable[[Float[Array, "S"]], tuple[Int[Array, "K"], Float[Array, "K"]]]
_BELIEFS_AT_ONCE = 64


def belief_grid(num_states: int, resolution: int) -> Float[np.ndarray, "N S"]:
    """Every belief whose probabilities are multiples of `1 / resolution`.

    They are the states of `belief_mdp(pomdp, resolution)`, in order.
    """
    size, resolution = (
        inputs.count("num_states", num_states),
        inputs.count("resolution", resolution),
    )
    require_room("belief grid", (_grid_size(size, resolution), size), np.float64)
    # A belief is listed by its tails: the total probability of each state and all later ones.
    tails = np.full((1, 1), resolution)
    for _ in range(size - 1):
        options = tails[:, -1] + 1
        tail = np.arange(options.sum()) - np.repeat(options.cumsum() - options, options)
        tails = np.column_stack([np.repeat(tails, options, 0), tail])
    return -np.diff(tails, append=0) / resolution


def _grid_size(num_states: int, resolution: int) -> int:
    return math.comb(resolution + num_states - 1, resolution)


def belief_mdp(pomdp: POMDP, beliefs: Any) -> MDP:
    """An MDP with `Successors`, whose states are beliefs. Every solver applies to it.

    Args:
        pomdp: A model or a batch of them.
        beliefs: `[N, S]` beliefs, of which each next belief is rounded to the nearest in L1
            distance. Or the resolution of a `belief_grid`, on which it is interpolated. The optimal
            values are then upper bounds on the true ones (Lovejoy, 1991), or lower for costs.
    """
    require_pomdp(pomdp)
    size, resolution, shares = pomdp.num_states, None, 1
    if not np.ndim(beliefs := inputs.numbers("beliefs", beliefs)):
        resolution, shares = inputs.count("resolution", beliefs), size
    count = _grid_size(size, resolution) if resolution else beliefs.shape[-2:][0]
    table = (count, pomdp.num_actions, pomdp.num_observations, size + 2 * shares)
    require_room("belief MDP", (*pomdp.batch_shape, *table), pomdp.dtype)
    beliefs = belief_set(pomdp, belief_grid(size, resolution) if resolution else beliefs)
    return _belief_mdp_batch(pomdp, beliefs, resolution)


def belief_set(pomdp: POMDP, beliefs: Any) -> Float[Array, "*batch N S"]:
    beliefs = as_beliefs(beliefs, pomdp.num_states, pomdp.dtype)
    shape = max(1, beliefs.shape[-2:][0]), pomdp.num_states
    return inputs.with_batch("beliefs", beliefs, pomdp.batch_shape, shape, "That is [N, S].")


@functools.partial(jax.jit, static_argnums=2)
def _belief_mdp_batch(pomdp: POMDP, beliefs: Array, resolution: int | None) -> MDP:
    def one(pomdp: POMDP, beliefs: Array) -> MDP:
        beliefs, good = normalize(beliefs)
        locate: Locate = functools.partial(_nearest, beliefs)
        if resolution:
            locate = functools.partial(_simplex, resolution)
        following, chance = conditioned(Sensor.of(pomdp).outcomes(beliefs))
        each_outcome = jax.vmap(jax.vmap(locate))
        if resolution:
            states, shares = jax.vmap(each_outcome)(following)
        else:
            states, shares = lax.map(each_outcome, following, batch_size=_BELIEFS_AT_ONCE)
        table = Successors(states, chance[..., None] * shares)
        states, shares = locate(pomdp.mdp.initial)
        return over_beliefs(
            pomdp,
            beliefs,
            jax.tree.map(lambda column: lax.collapse(column, 2), table),
            good.all(),
            initial=jnp.zeros(len(beliefs), pomdp.dtype).at[states].add(shares),
        )

    return over_batch(one, len(pomdp.batch_shape))(pomdp, beliefs)


def over_beliefs(pomdp: POMDP, beliefs: Array, transition: Any, valid: Any, **fields: Any) -> MDP:
    """One model's MDP over `[N, S]` beliefs, given the transitions between them."""
    reward = dot(beliefs, rewards(pomdp), (1, 0))
    fields |= {"action_mask": jnp.broadcast_to(pomdp.available, reward.shape)}
    return derived(pomdp, transition, reward, valid, terminal=ended(pomdp, beliefs), **fields)


def _nearest(beliefs: Float[Array, "N S"], belief: Float[Array, "S"]) -> tuple[Array, Array]:
    distance = lanes.total(jnp.abs(beliefs.T - belief[:, None]), 0)
    # On a CPU, two plain reductions are quicker than `argmin`.
    states = jnp.arange(len(beliefs), dtype=belief.dtype)
    nearest = jnp.where(distance == distance.min(), states, len(beliefs) - 1).min()
    return nearest.astype(jnp.int32)[None], jnp.ones(1, belief.dtype)


def _simplex(resolution: int, belief: Float[Array, "S"]) -> tuple[Array, Array]:
    """The grid points around `belief` in Freudenthal's triangulation, and its weight on each."""
    size = len(belief)
    if size == 1:
        return jnp.zeros(1, jnp.int32), jnp.ones_like(belief)
    later = jnp.asarray(np.tri(size, size - 1, -1, bool))
    tails = resolution * lanes.total(jnp.where(later, belief[:, None], 0), 0)
    base = jnp.minimum(jnp.floor(lax.stop_gradient(tails)), resolution - 1)
    fraction = tails - base
    # Corner `k` rounds up the `k` tails with the largest fractions.
    rank, corner = ranks(fraction)[None], jnp.arange(size, dtype=jnp.int32)[:, None]
    rounded = base.astype(jnp.int32)[None] + (rank < corner).astype(jnp.int32)
    ordered = lanes.total(jnp.where(rank == corner, fraction[None], 0), 1)
    weights = jnp.concatenate([jnp.ones(1, belief.dtype), ordered[:-1]]) - ordered
    # How many grid points agree with one on all the earlier tails, and have a smaller one here.
    skipped = np.ones((size, resolution + 1), np.int32)
    skipped[:, 0] = 0
    for place in reversed(range(size - 1)):
        skipped[place] = skipped[place + 1].cumsum()
    places = np.arange(size - 1, dtype=np.int32)[None]
    weights -= lax.stop_gradient(jnp.minimum(weights, 0))
    return lanes.total(jnp.asarray(skipped)[places, rounded], 1), weights
