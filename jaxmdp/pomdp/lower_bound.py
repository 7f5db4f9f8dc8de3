"""A plan for each of a set of beliefs. What a plan earns is a lower bound on the optimal value.

A backup picks each plan's action, and the plan to follow after each observation. That makes a
controller, whose sweeps cost far less than backups do. A belief keeps the best plan it has had.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import default_rtol
from jaxmdp.core.products import dot
from jaxmdp.core.transitions.one_model import expectation
from jaxmdp.model import as_process, signed
from jaxmdp.pomdp import controllers
from jaxmdp.pomdp.model import POMDP, moves, rewards
from jaxmdp.pomdp.upper_bound import Bound

_SWEEPS_PER_BACKUP = 16


class Plans(NamedTuple):
    """In rewards, even for a model of costs."""

    vectors: Float[Array, "N S"]
    actions: Int[Array, "N"]

    def best_at(self, beliefs: Float[Array, "B S"]) -> Plans:
        best = lanes.best_actions(dot(beliefs, self.vectors, (1, 1)), 1)
        return Plans(self.vectors[best], self.actions[best])


def _joined(*plans: Plans) -> Plans:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *plans)


class _Progress(NamedTuple):
    plans: Plans  # less the level
    level: Float[Array, ""]  # kept apart, as its rounding would add up over the sweeps
    iterations: Int[Array, ""]
    active: Bool[Array, ""]


def solve(
    pomdp: POMDP,
    beliefs: Float[Array, "N S"],
    outcomes: Float[Array, "N A O S"],
    upper: Bound,
    limit: Float[Array, ""],
    valid: Bool[Array, ""],
) -> tuple[Plans, Int[Array, ""]]:
    """Backs up until no belief gains, and also gives the number of backups."""
    mdp, transition, reward = pomdp.mdp, moves(pomdp), signed(pomdp.mdp, rewards(pomdp))
    discount, leak = mdp.discount, as_process(mdp).discounting.leak
    likelihood, rows = pomdp.observation.swapaxes(1, 2), jnp.arange(len(beliefs))
    rounding = _SWEEPS_PER_BACKUP * jnp.finfo(pomdp.dtype).eps
    small_gain = jnp.maximum(leak * default_rtol(pomdp.dtype), rounding)

    def backup(vectors: Array, reward: Array) -> tuple[Int[Array, "N"], Int[Array, "N O"]]:
        scores = dot(outcomes, vectors, (3, 1))
        q_values = dot(beliefs, reward, (1, 0)) + discount * lanes.total(scores.max(3), 2)
        actions = lanes.best_actions(jnp.where(pomdp.available[None], q_values, -jnp.inf), 1)
        return actions, lanes.best_actions(scores[rows, actions], 2)

    def improve(state: _Progress) -> _Progress:
        values = (beliefs * state.plans.vectors).sum(1) + state.level
        level = lanes.nearest_zero(values.min(), values.max())
        plans = state.plans._replace(vectors=state.plans.vectors - (level - state.level))
        actions, following = backup(plans.vectors, reward - leak * level)
        chances, earned = lanes.stored((likelihood[actions], reward.T[actions] - leak * level))

        def sweep(vectors: Array) -> Array:
            future = lanes.weighted_total(vectors[following], chances, 1)
            ahead = jax.vmap(expectation, (None, 0))(transition, future)
            ahead = lanes.under(actions[:, None], ahead.swapaxes(1, 2))
            return (earned - leak * ahead) + ahead

        once = sweep(plans.vectors)
        before, swept = lax.fori_loop(
            1, _SWEEPS_PER_BACKUP, lambda _, pair: (pair[1], sweep(pair[1])), (once, once)
        )
        # If every entry is still rising, the controller earns at least this much more (MacQueen).
        swept += jnp.maximum((swept - before).min(), 0) * discount / leak
        new = _joined(plans, Plans(once, actions), Plans(swept, actions)).best_at(beliefs)

        # Taking gains that rounding explains would ratchet the values up.
        gains = (beliefs * (new.vectors - plans.vectors)).sum(1)
        sizes = (beliefs * jnp.abs(new.vectors)).sum(1)
        better = gains > rounding * sizes
        new = Plans(
            jnp.where(better[:, None], new.vectors, plans.vectors),
            jnp.where(better, new.actions, plans.actions),
        )
        iterations = state.iterations + 1
        active = (gains > small_gain * sizes.max()).any() & (iterations.astype("f") + 1 <= limit)
        return _Progress(new, level, iterations, active)

    first = _first_plans(pomdp, upper).best_at(beliefs)
    start = _Progress(first, jnp.zeros_like(leak), jnp.int32(0), valid)
    plans, level, iterations, _ = lax.while_loop(lambda state: state.active, improve, start)
    return plans._replace(vectors=plans.vectors + level), iterations


def _first_plans(pomdp: POMDP, upper: Bound) -> Plans:
    """Exact values for repeating an action, and for acting as if the state were about to be seen.

    The second is optimal if observations do show the state, however slowly sweeps would converge.
    """
    count, dtype = pomdp.num_actions, pomdp.dtype
    actions = jnp.arange(count, dtype=jnp.int32)
    actions = jnp.where(
        pomdp.available, actions, lanes.best_actions(pomdp.available.astype(dtype), 0)
    )
    scores = dot(pomdp.observation[actions], jnp.nan_to_num(upper.advantages, neginf=0), (1, 0))
    reactive = lanes.best_actions(jnp.where(pomdp.available[None, None], scores, -jnp.inf), 2)
    repeating = jnp.broadcast_to(actions[:, None], reactive.shape)

    def values(following: Int[Array, "A O"]) -> Float[Array, "A S"]:
        choices = actions, following, actions[0]
        tables = (jax.nn.one_hot(choice, count, dtype=dtype) for choice in choices)
        return controllers.evaluate(pomdp, controllers.Controller(*tables))

    vectors = signed(pomdp.mdp, jax.vmap(values)(jnp.stack([repeating, reactive])))
    return Plans(lax.collapse(vectors, 0, 2), jnp.tile(actions, 2))
