"""Making policies: `[S, A]` probabilities, after the model's batch axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, signed
from jaxmdp.probabilities import softmax


def action_table(mdp: MDP, name: str, value: Any) -> Float[Array, "*batch S A"]:
    table = inputs.numbers(name, value)
    inputs.require_shape(name, table, mdp.action_mask.shape)
    return inputs.on_device(name, table, mdp.dtype)


def uniform_policy(mdp: MDP) -> Float[Array, "*batch S A"]:
    """Equal probability on each available action."""
    return _evenly(mdp, None)


@jax.jit
def _evenly(mdp: MDP, chosen: Bool[Array, "*batch S A"] | None) -> Array:
    """Equal probability on the `chosen` actions, or on all that are available."""
    weights = (mdp.available if chosen is None else chosen).astype(mdp.dtype)
    share = nan_unless(mdp._valid)[..., None] / lanes.total(weights, -1)
    return weights * lanes.stored(share)[..., None]


def softmax_policy(mdp: MDP, logits: Any) -> Float[Array, "*batch S A"]:
    """The softmax of `logits`, `[S, A]`, over the available actions."""
    return _softmax(mdp, action_table(mdp, "logits", logits))


@jax.jit
def _softmax(mdp: MDP, logits: Array) -> Array:
    logits = jnp.where(mdp.terminal[..., None] & ~jnp.isfinite(logits), 0, logits)
    spoiled = nan_unless(mdp._valid)[..., None, None]
    return softmax(jnp.where(mdp.available, logits, -jnp.inf) * spoiled)


def greedy_policy(mdp: MDP, q_values: Any) -> Float[Array, "*batch S A"]:
    """Equal probability on the available actions with the highest Q-value, or the lowest cost."""
    return _greedy(mdp, action_table(mdp, "q_values", q_values))


@jax.jit
def _greedy(mdp: MDP, q_values: Array) -> Array:
    q_values = jnp.where(mdp.terminal[..., None], 0, signed(mdp, q_values))
    q_values = jnp.where(mdp.available, q_values, -jnp.inf)
    return _evenly(mdp, mdp.available & (q_values == lanes.largest(q_values, -1)[..., None]))


def epsilon_greedy_policy(mdp: MDP, q_values: Any, epsilon: Any) -> Float[Array, "*batch S A"]:
    """`uniform_policy` with probability `epsilon`, and otherwise `greedy_policy`."""
    epsilon = inputs.bounded("epsilon", epsilon, 0, 1, [(), mdp.batch_shape])
    return _epsilon_greedy(mdp, action_table(mdp, "q_values", q_values), epsilon)


@jax.jit
def _epsilon_greedy(mdp: MDP, q_values: Array, epsilon: Array) -> Array:
    greedy, uniform = _greedy(mdp, q_values), uniform_policy(mdp)
    epsilon = jnp.broadcast_to(epsilon.astype(mdp.dtype), mdp.batch_shape)[..., None, None]
    return ((1 - epsilon) * greedy + epsilon * uniform) * nan_unless(
        (epsilon >= 0) & (epsilon <= 1)
    )


def entropy(policy: Float[Array, "S A"]) -> Float[Array, "S"]:
    # Smaller probabilities add nothing, and their second derivatives would overflow.
    counts = policy > jnp.finfo(policy.dtype).tiny ** 0.5
    return -lanes.total(policy * jnp.log(jnp.where(counts, policy, 1)), 1)
