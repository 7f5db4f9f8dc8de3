"""Models from experience."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmdp import inputs, validation
from jaxmdp.core.memory import require_room
from jaxmdp.counts import checked, count, mean_rows, sample_rows, tally
from jaxmdp.inputs import indices
from jaxmdp.keys import as_keys, over_keys
from jaxmdp.model import MDP
from jaxmdp.simulation import Trajectory


class Experience(NamedTuple):
    """All that trajectories say about a model.

    Attributes:
        counts: How often each state and action led to each next state.
        reward: The mean reward of each state and action, or 0 if it was never tried.
    """

    counts: Float[Array, "S A S"]
    reward: Float[Array, "S A"]


def summarize(trajectory: Trajectory, num_states: int, num_actions: int) -> Experience:
    """Pools the active steps of all the trajectories. For a summary of each, use `jax.vmap`."""
    size = inputs.count("num_states", num_states)
    shape = size, inputs.count("num_actions", num_actions), size
    rewards = inputs.numbers("rewards", trajectory.rewards)
    if not rewards.ndim:
        raise ValueError("rewards is a single number, but must have a time axis.")
    states, steps = inputs.numbers("states", trajectory.states), rewards.shape
    inputs.require_shape("states", states, (*steps[:-1], steps[-1] + 1))
    dtype = inputs.float_type(rewards)
    require_room("counts", shape, dtype)
    return _summarize(
        indices("states", states, size, states.shape),
        indices("actions", trajectory.actions, shape[1], steps),
        inputs.on_device("rewards", rewards, dtype),
        inputs.flags("active", trajectory.active, True, (), steps),
        shape,
    )


@functools.partial(jax.jit, static_argnums=4)
def _summarize(
    states: Array, actions: Array, rewards: Array, active: Array, shape: inputs.Shape
) -> Experience:
    choices = states[..., :-1], actions
    active |= actions < 0  # a spoiled trajectory must spoil the summary, not vanish from it
    counts = count(shape, (*choices, states[..., 1:]), active, rewards.dtype)
    tries = jnp.maximum(counts.sum(-1), 1)
    # A long running sum loses digits, so steps are dealt into piles. A second pass adds the rest.
    piles = max(1, min(math.isqrt(rewards.size), rewards.size // tries.size))
    pile = jnp.arange(rewards.size, dtype=jnp.int32).reshape(rewards.shape) % piles

    def mean(amounts: Array) -> Array:
        return tally((piles, *tries.shape), (pile, *choices), active, amounts).sum(0) / tries

    rough = mean(rewards)
    return Experience(counts, rough + mean(rewards - rough[choices]))


def estimate_model(
    counts: Any, reward: Any, discount: Any, *, prior: Any = 0.0, **options: Any
) -> MDP:
    """The model under which `counts` are most likely. An action never tried gets a uniform row.

    Args:
        counts: `[S, A, S]`, after any batch axes.
        reward: As for `MDP`, and so are `discount` and the `options`.
        discount: In `[0, 1]`.
        prior: Imagined counts to add, which broadcast to `counts`. The transitions are then the
            mean of a Dirichlet posterior.
    """
    return MDP(mean_rows(*_checked(counts, prior)), reward, discount, **options)


def sample_model(
    key: PRNGKeyArray, counts: Any, reward: Any, discount: Any, *, prior: Any = 1.0, **options: Any
) -> MDP:
    """A model whose transitions are drawn from the Dirichlet posterior, or one for each key.

    The arguments are as for `estimate_model`. A prior of 0 rules out a move that was never seen.
    """
    counts, prior = _checked(counts, prior)
    key = as_keys(key, counts.shape[:-3])
    require_room("transition", key.shape + counts.shape[-3:], counts.dtype)
    if (runs := key.ndim - (counts.ndim - 3)) == 0:
        return MDP(_sample(key, counts, prior), reward, discount, **options)
    mdp = MDP(mean_rows(counts, prior), reward, discount, **options)
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, key.shape[:runs] + leaf.shape), mdp)
    return copies.replace(transition=_sample(key, counts, prior))


def _checked(counts: Any, prior: Any) -> tuple[Float[Array, "*batch S A S"], Array]:
    counts = inputs.numbers("counts", counts)
    validation.check_transition_shape(counts.shape)
    return checked(counts, prior)


@jax.jit
def _sample(key: PRNGKeyArray, counts: Array, prior: Array) -> Array:
    both = counts, jnp.broadcast_to(prior, counts.shape)
    return over_keys(lambda key, _, both: sample_rows(key, *both), counts.ndim - 3, key, None, both)
