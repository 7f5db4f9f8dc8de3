"""A temperature and a prior over actions, checked and put in the form that the core solves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.iteration.greedy import Softmax
from jaxmdp.core.process import Process, Rewards
from jaxmdp.inputs import subscript
from jaxmdp.model import MDP, as_process
from jaxmdp.probabilities import blank, sum_tolerance


def as_prior(mdp: MDP, prior: Any) -> Float[Array, "*batch S A"] | None:
    """Converts a prior, and raises if it is concrete and bad."""
    if prior is None:
        return None
    table = mdp.num_states, mdp.num_actions
    prior = inputs.with_batch("prior", inputs.numbers("prior", prior), mdp.batch_shape, table)
    if not inputs.is_traced(prior):
        with jax.ensure_compile_time_eval():
            masks = mdp._used, mdp.action_mask & ~mdp.terminal[..., None]
        used = next((inputs.on_host(mask) for mask in masks if not inputs.is_traced(mask)), None)
        if used is not None:
            _require_weights(inputs.on_host(prior), used)
    return inputs.on_device("prior", prior, mdp.dtype)


def _require_weights(prior: np.ndarray, used: np.ndarray) -> None:
    if (index := inputs.first(used & ~(np.isfinite(prior) & (prior >= 0)))) is not None:
        raise ValueError(
            f"{subscript('prior', index)} is {prior[index]:g}, but must be finite and at least 0. "
            "If these are logits, apply a softmax first."
        )
    if (index := inputs.first(used.any(-1) & ~(used & (prior > 0)).any(-1))) is not None:
        raise ValueError(
            f"{subscript('prior', index)} gives no weight to any available action. Give it some, "
            "or mark the state in terminal."
        )


def as_soft_process(
    mdp: MDP, temperature: Float[Array, ""], prior: Float[Array, "S A"] | None
) -> tuple[Process, Softmax, Bool[Array, ""]]:
    """One model in the form that the core solves, its greedy step, and whether all is valid."""
    process = as_process(mdp)
    valid = mdp._valid & inputs.is_amount(temperature)
    temperature = jnp.where(mdp.terminal, 0, temperature)
    if prior is None:
        return process, Softmax(temperature, None), valid

    weights = jnp.where(mdp._used, prior, mdp.available.astype(prior.dtype))
    total = lanes.total(jnp.where(weights < 0, jnp.nan, weights), 1)[:, None]
    good = (total > 0) & (total < jnp.inf)
    weights, total = blank(weights, good, mdp._used), jnp.where(good, total, 1)
    # The core takes rows that sum to 1, and the rest is a reward. Rounding in a sum is not paid.
    rounding = jnp.where(jnp.abs(total - 1) <= sum_tolerance(mdp.num_actions), total - 1, 0)
    extra = temperature[:, None] * jnp.log(total - lax.stop_gradient(rounding))
    mean, remainder, spread = process.rewards
    rewards = Rewards(
        jnp.where(weights / total > 0, mean, -jnp.inf), remainder + extra, spread + jnp.abs(extra)
    )
    return (
        process._replace(rewards=rewards),
        Softmax(temperature, weights / total),
        valid & good.all(),
    )
