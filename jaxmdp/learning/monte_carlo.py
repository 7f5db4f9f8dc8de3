"""Averages over whole episodes: values, and the policy gradient."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.counts import tally
from jaxmdp.keys import as_keys, over_keys
from jaxmdp.model import MDP, require_model
from jaxmdp.policies import softmax_policy
from jaxmdp.policy_checks import checked_policy
from jaxmdp.simulation import Trajectory, require_steps, simulate
from jaxmdp.trajectories import discounted_returns


class Estimate(NamedTuple):
    """An average over episodes.

    Attributes:
        mean: The average.
        standard_error: Its estimated standard deviation, which is NaN after a single episode.
    """

    mean: Float[Array, "..."]
    standard_error: Float[Array, "..."]


def _average(samples: Float[Array, "episodes ..."]) -> Estimate:
    variance = samples.var(0, ddof=1) / len(samples)
    # The root has no derivative at 0, which every terminal state would bring.
    error = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
    return Estimate(samples.mean(0), error)


def monte_carlo(key: PRNGKeyArray, mdp: MDP, policy: Any, episodes: int, steps: int) -> Estimate:
    """Estimates `jaxmdp.evaluate`, `[S]`, from the returns of `episodes` episodes from each state.

    Episodes are cut off after `steps` steps, which leaves out at most `discount ** steps` times the
    largest value.
    """
    key, episodes, steps = _sizes(key, mdp, episodes, steps)
    require_steps((*key.shape, episodes, mdp.num_states), steps, mdp.dtype)
    return _monte_carlo(key, mdp, checked_policy(mdp, policy), episodes, steps)


def reinforce(
    key: PRNGKeyArray, mdp: MDP, logits: Any, episodes: int, steps: int, *, baseline: Any = None
) -> Estimate:
    """Estimates the gradient of `expected_return` in the `logits` of a softmax policy, `[S, A]`.

    This is Williams' (1992) estimator, with each step weighted by its discount. It is unbiased for
    the return of the first `steps` steps, whatever the baseline.

    Args:
        key: A key, or an array of them.
        mdp: A model or a batch of them. Episodes start from `mdp.initial`.
        logits: `[S, A]`, as for `softmax_policy`.
        episodes: The number of episodes to average.
        steps: The length of each.
        baseline: `[S]`, subtracted from the returns to reduce their variance. By default each
            episode uses the mean return that the other episodes saw from the same state.
    """
    key, episodes, steps = _sizes(key, mdp, episodes, steps)
    require_steps((*key.shape, episodes), steps, mdp.dtype)
    require_room("gradients", (*key.shape, episodes, mdp.num_states, mdp.num_actions), mdp.dtype)
    if baseline is not None:
        baseline = inputs.bounded("baseline", baseline, shapes=[mdp.terminal.shape])
        baseline = inputs.on_device("baseline", baseline, mdp.dtype)
    policy = checked_policy(mdp, softmax_policy(mdp, logits))
    return _reinforce(key, mdp, policy, baseline, episodes, steps)


def _sizes(key: PRNGKeyArray, mdp: MDP, episodes: int, steps: int) -> tuple[Array, int, int]:
    require_model(mdp)
    sizes = inputs.count("episodes", episodes), inputs.count("steps", steps)
    return as_keys(key, mdp.batch_shape), *sizes


@functools.partial(jax.jit, static_argnums=(3, 4))
def _monte_carlo(key: Array, mdp: MDP, policy: Array, episodes: int, steps: int) -> Estimate:
    def one(key: PRNGKeyArray, _: None, model: tuple[MDP, Array]) -> Estimate:
        keys = jax.random.split(key, (episodes, mdp.num_states))
        runs = simulate(keys, *model, steps, state=jnp.arange(mdp.num_states))
        return _average(discounted_returns(runs.rewards, runs.discounts)[..., 0])

    return over_keys(one, len(mdp.batch_shape), key, None, (mdp, policy))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _reinforce(
    key: Array, mdp: MDP, policy: Array, baseline: Array | None, episodes: int, steps: int
) -> Estimate:
    def one(key: PRNGKeyArray, _: None, model: tuple[MDP, Array, Array | None]) -> Estimate:
        mdp, policy, baseline = model

        def totals(run: Trajectory) -> tuple[Array, Array]:
            """The discounted visits to each state and action, and the returns that followed."""
            weights = mdp.discount ** jnp.arange(steps, dtype=mdp.dtype)
            returns = discounted_returns(run.rewards, run.discounts)
            add = functools.partial(tally, policy.shape, (run.states[:-1], run.actions), run.active)
            spoiled = inputs.nan_unless(run.states[0] >= 0)
            return add(weights), add(weights * returns) * spoiled

        runs = simulate(jax.random.split(key, episodes), mdp, policy, steps)
        visits, returns = jax.vmap(totals)(runs)
        baselines = (
            _from_others(visits.sum(2), returns.sum(2)) if baseline is None else baseline[None]
        )
        excess = returns - visits * baselines[..., None]
        return _average(excess - policy[None] * excess.sum(2, keepdims=True))

    return over_keys(one, len(mdp.batch_shape), key, None, (mdp, policy, baseline))


def _from_others(visits: Float[Array, "episodes S"], returns: Float[Array, "episodes S"]) -> Array:
    """Each state's mean return in the other episodes. An episode's own would bias its gradient."""
    seen = _others(visits)
    return _others(returns) / jnp.where(seen > jnp.finfo(seen.dtype).tiny ** 0.5, seen, 1)


def _others(totals: Float[Array, "episodes S"]) -> Float[Array, "episodes S"]:
    # Subtracting an episode from the sum of all would leave its rounding behind.
    padded = jnp.pad(totals, ((1, 1), (0, 0)))
    return jax.lax.cumsum(padded)[:-2] + jax.lax.cumsum(padded, reverse=True)[2:]
