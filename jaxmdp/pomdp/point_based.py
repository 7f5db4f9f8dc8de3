"""Point-based value iteration (Pineau, Gordon and Thrun, 2003), between two bounds."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.process import default_rtol, rounding_factor
from jaxmdp.core.products import dot
from jaxmdp.core.rules import keeping_rule
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.inputs import nan_unless
from jaxmdp.model import as_process, signed
from jaxmdp.pomdp import lower_bound, upper_bound
from jaxmdp.pomdp.bayes import Sensor, conditioned
from jaxmdp.pomdp.belief_models import belief_set
from jaxmdp.pomdp.model import POMDP, as_beliefs, require_pomdp
from jaxmdp.probabilities import normalize
from jaxmdp.solvers.newton import require_discounting
from jaxmdp.summary import summary

# What follows a known state matters this much, beside what follows the start belief.
_KNOWN_STATES_WEIGHT = 0.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeliefSolution:
    """Plans for a POMDP, after the model's batch axes. Costs, if the model holds costs.

    Attributes:
        alpha_vectors: What each plan earns from each state.
        actions: The first action of each plan.
        beliefs: The belief that each plan was made for. Known states come first, then the start.
        lower_bound: The optimal value of the start belief is at least this.
        upper_bound: And it is at most this.
        iterations: How many times every belief was backed up.
    """

    alpha_vectors: Float[Array, "*batch N S"]
    actions: Int[Array, "*batch N"]
    beliefs: Float[Array, "*batch N S"]
    lower_bound: Float[Array, "*batch"]
    upper_bound: Float[Array, "*batch"]
    iterations: Int[Array, "*batch"]
    minimize: bool = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return summary(self, ("lower_bound", "upper_bound", "alpha_vectors", "iterations"))

    @property
    def gap(self) -> Float[Array, "*batch"]:
        """How far from optimal the value of the start belief may be."""
        return self.upper_bound - self.lower_bound

    def value(self, belief: Any) -> Float[Array, "..."]:
        """What the best plan earns from `belief`, whose leading axes may end with the batch's."""
        return _best_plan(self, self._checked(belief))[0]

    def action(self, belief: Any) -> Int[Array, "..."]:
        """The first action of the best plan from `belief`."""
        return _best_plan(self, self._checked(belief))[1]

    def _checked(self, belief: Any) -> Array:
        *batch, _, size = self.alpha_vectors.shape
        belief = as_beliefs(belief, size, self.alpha_vectors.dtype)
        runs = belief.shape[: max(0, belief.ndim - 1 - len(batch))]
        return inputs.with_batch("belief", belief, (*runs, *batch), (size,))


@jax.jit
def _best_plan(solution: BeliefSolution, belief: Array) -> tuple[Array, Array]:
    def one(solution: BeliefSolution, belief: Array) -> tuple[Array, Array]:
        belief, good = normalize(belief)
        values = dot(solution.alpha_vectors, belief, (1, 0))
        best = lanes.best_actions(-values if solution.minimize else values, 0)
        return values[best] * nan_unless(good), jnp.where(good, solution.actions[best], -1)

    rank = solution.iterations.ndim
    function = over_batch(one, rank)
    for _ in range(belief.ndim - 1 - rank):
        function = jax.vmap(function, (None, 0))
    return function(solution, belief)


def solve(pomdp: POMDP, beliefs: Any = 128, *, max_iterations: Any = 1000) -> BeliefSolution:
    """Plans for a set of beliefs, and bounds the optimal value of the start belief.

    Its derivatives in the model are NaN. For true ones, `evaluate` a controller.

    Args:
        pomdp: A model or a batch of them, with a discount below 1.
        beliefs: How many beliefs to pick among those that can be reached, or `[N, S]` beliefs of
            your own. The start belief and each known state are added. More narrow the gap.
        max_iterations: A limit on `BeliefSolution.iterations`. The bounds hold whenever it stops.
    """
    require_pomdp(pomdp)
    require_discounting(pomdp.mdp, "pomdp.solve")
    limit = inputs.on_device("limit", inputs.scalar("max_iterations", max_iterations, 1), "f")
    if np.ndim(beliefs := inputs.numbers("beliefs", beliefs)):
        given, count = belief_set(pomdp, beliefs), beliefs.shape[-2]
    else:
        given, count = None, inputs.count("beliefs", beliefs, minimum=0)
    size = pomdp.num_states + 1 + count
    pairs = (*pomdp.batch_shape, size, pomdp.num_actions, pomdp.num_observations, size)
    require_room("pairs of beliefs", pairs, pomdp.dtype)
    return _solve_batch(pomdp, given, count, limit)


@functools.partial(jax.jit, static_argnums=2)
def _solve_batch(pomdp: POMDP, given: Array | None, count: int, limit: Array) -> BeliefSolution:
    def one(pomdp: POMDP, given: Array | None) -> BeliefSolution:
        mdp, size, sensor = pomdp.mdp, pomdp.num_states, Sensor.of(pomdp)
        leak = as_process(mdp).discounting.leak
        valid = pomdp._valid & (leak > 0) & (limit >= 1)
        beliefs = jnp.concatenate([jnp.eye(size, dtype=pomdp.dtype), mdp.initial[None]])
        if given is None:
            beliefs = _explore(pomdp, sensor, beliefs, count)
        else:
            given, good = normalize(given)
            beliefs, valid = jnp.concatenate([beliefs, given]), valid & good.all()
        outcomes = sensor.outcomes(beliefs)
        upper = upper_bound.solve(pomdp, beliefs, outcomes, valid)
        plans, iterations = lower_bound.solve(pomdp, beliefs, outcomes, upper, limit, valid)

        # Rounding acts as a change in the rewards, which adds up over `1 / leak` steps.
        values = (beliefs * plans.vectors).sum(1)
        level = lanes.nearest_zero(values.min(), values.max())
        spread = (beliefs * jnp.abs(plans.vectors - level)).sum(1).max()
        factor = rounding_factor(size + pomdp.num_observations) * jnp.finfo(pomdp.dtype).eps
        margin = factor * spread / leak + default_rtol(pomdp.dtype) * (spread + jnp.abs(level))
        low, high = values[size] - margin, upper.start + margin
        low, high = (-high, -low) if mdp.minimize else (low, high)
        return BeliefSolution(
            alpha_vectors=signed(mdp, plans.vectors) * nan_unless(valid),
            actions=jnp.where(valid, plans.actions, -1),
            beliefs=beliefs * nan_unless(valid),
            lower_bound=low * nan_unless(valid),
            upper_bound=high * nan_unless(valid),
            iterations=iterations,
            minimize=mdp.minimize,
        )

    solution = over_batch(one, len(pomdp.batch_shape))(*lax.stop_gradient((pomdp, given)))
    zero = keeping_rule(_zero_with_nan_derivatives)(pomdp)
    names = "alpha_vectors", "lower_bound", "upper_bound"
    return dataclasses.replace(solution, **{name: getattr(solution, name) + zero for name in names})


@jax.custom_jvp
def _zero_with_nan_derivatives(pomdp: POMDP) -> Float[Array, ""]:
    """Derivatives that were never computed must not pass for 0."""
    return jnp.zeros((), pomdp.dtype)


@_zero_with_nan_derivatives.defjvp
def _nan_jvp(primals: tuple[POMDP], tangents: tuple[POMDP]) -> tuple[Array, Array]:
    moved = [leaf.sum() for leaf in jax.tree.leaves(tangents) if leaf.dtype == primals[0].dtype]
    return _zero_with_nan_derivatives(*primals), jnp.nan * jnp.stack(moved).sum()


def _explore(pomdp: POMDP, sensor: Sensor, roots: Float[Array, "S+1 S"], count: int) -> Array:
    """Adds `count` beliefs, each the next belief that is likeliest and farthest from the rest."""
    size, first = pomdp.num_states, len(roots)

    def children(beliefs: Array, weights: Array) -> tuple[Array, Array]:
        """`[S, C]` next beliefs and their discounted chances."""
        following, chance = conditioned(sensor.outcomes(beliefs))
        chance *= pomdp.mdp.discount * weights[:, None, None]
        return following.reshape(-1, size).T, chance.reshape(-1)

    def distance(beliefs: Float[Array, "S C"], belief: Float[Array, "S"]) -> Float[Array, "C"]:
        return lanes.total(jnp.abs(beliefs - belief[:, None]), 0)

    def add(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        chosen, pool, weights, gaps = carry
        best = jnp.argmax(weights * gaps)
        belief = jnp.where(weights[best] * gaps[best] > 0, pool[:, best], roots[-1])
        chosen = chosen.at[:, index].set(belief)
        new, new_weights = children(belief[None], weights[best, None])
        new_gaps = jax.vmap(distance, (None, 1))(chosen, new).min(1)
        gaps = jnp.minimum(gaps, distance(pool, belief))
        place = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=index * width, axis=-1
        )
        return chosen, *map(place, (pool, weights, gaps), (new, new_weights, new_gaps), strict=True)

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count * width)])

    width = pomdp.num_actions * pomdp.num_observations
    weights = jnp.full(first, _KNOWN_STATES_WEIGHT / size, pomdp.dtype).at[-1].set(1)
    pool, weights = children(roots, weights)
    gaps = jnp.minimum(2 * (1 - pool.max(0)), distance(pool, roots[-1]))
    chosen = jnp.pad(roots.T, ((0, 0), (0, count)), "edge")
    start = chosen, *map(padded, (pool, weights, gaps))
    return lax.fori_loop(first, first + count, add, start)[0].T
