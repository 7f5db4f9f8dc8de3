"""Random models. Each generator takes a key, or an array of keys for a batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.keys import as_keys
from jaxmdp.model import MDP


def model_keys(key: PRNGKeyArray, transition_shape: inputs.Shape) -> PRNGKeyArray:
    """Accepts new and old keys, and refuses a batch that would not fit in memory."""
    key = as_keys(key)
    require_room("transition", key.shape + transition_shape, jnp.result_type(float))
    return key


def garnet(
    key: PRNGKeyArray, num_states: int, num_actions: int, branching: int, discount: Any = 0.99
) -> MDP:
    """A Garnet model (Archibald, McKinnon and Thomas, 1995).

    Each state and action leads to `branching` distinct random states, with probabilities uniform
    on the simplex, and pays a reward uniform on `[0, 1)`.
    """
    shape = _shape(num_states, num_actions)
    branching = inputs.count("branching", branching)
    if branching > num_states:
        raise ValueError(f"branching is {branching}, but there are only {num_states} states.")
    transition, reward = _sample(model_keys(key, shape), _sparse_rows, shape, branching, None)
    return MDP(transition, reward, discount)


def dirichlet(
    key: PRNGKeyArray,
    num_states: int,
    num_actions: int,
    concentration: Any = 1.0,
    discount: Any = 0.99,
) -> MDP:
    """A model with symmetric Dirichlet rows and rewards uniform on `[0, 1)`.

    A small `concentration` makes rows nearly deterministic, and a large one nearly uniform.
    """
    shape = _shape(num_states, num_actions)
    inputs.scalar("concentration", concentration, 1e-30)
    keys = model_keys(key, shape)
    if not inputs.is_traced(concentration) and concentration == 1:
        concentration = None
    transition, reward = _sample(keys, _dirichlet_rows, shape, None, concentration)
    return MDP(transition, reward, discount)


def _shape(num_states: int, num_actions: int) -> inputs.Shape:
    num_states = inputs.count("num_states", num_states)
    return num_states, inputs.count("num_actions", num_actions), num_states


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _sample(
    keys: PRNGKeyArray, rows: Callable[..., Array], shape: inputs.Shape, *options: Any
) -> tuple[Array, Array]:
    def one(key: PRNGKeyArray) -> tuple[Array, Array]:
        row_key, reward_key = jax.random.split(key)
        return rows(row_key, shape, *options), jax.random.uniform(reward_key, shape[:2])

    return over_batch(one, keys.ndim)(keys)


def _flat_dirichlet(key: PRNGKeyArray, shape: inputs.Shape) -> Array:
    # Exponential weights are many times faster to draw than gamma ones, and kept above zero.
    weights = -jnp.log(jax.random.uniform(key, shape, minval=1e-30))
    return weights / weights.sum(-1, keepdims=True)


def _dirichlet_rows(key: PRNGKeyArray, shape: inputs.Shape, _: None, concentration: Any) -> Array:
    if concentration is None:
        return _flat_dirichlet(key, shape)
    rows = jax.nn.softmax(jax.random.loggamma(key, concentration, shape))
    return rows * inputs.nan_unless(concentration > 0)


def _sparse_rows(key: PRNGKeyArray, shape: inputs.Shape, branching: int, _: None) -> Array:
    """Floyd's algorithm: a uniform subset of the states, from one draw for each member."""
    weight_key, state_key = jax.random.split(key)
    weights = _flat_dirichlet(weight_key, (*shape[:2], branching))
    last = shape[2] - branching + jnp.arange(branching)
    draws = jax.random.randint(state_key, weights.shape, 0, last[None, None] + 1)

    def keep_or_replace(k: Array, states: Array) -> Array:
        earlier = (jnp.arange(branching) < k)[None, None]
        taken = (earlier & (states == states[..., k, None])).any(-1)
        return states.at[..., k].set(jnp.where(taken, last[k], states[..., k]))

    states = lax.fori_loop(1, branching, keep_or_replace, draws)
    return jnp.put_along_axis(jnp.zeros(shape), states, weights, -1, inplace=False)
