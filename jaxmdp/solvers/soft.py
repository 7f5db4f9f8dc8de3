"""The policy with the highest expected return plus entropy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.batching import over_batch
from jaxmdp.core.greedy import Softmax
from jaxmdp.core.iteration import Method
from jaxmdp.core.process import Process, Rewards
from jaxmdp.core.soft_implicit import SoftPoint, differentiable
from jaxmdp.inputs import nan_unless, subscript
from jaxmdp.model import MDP, as_process, require_model, signed
from jaxmdp.probabilities import blank, sum_tolerance
from jaxmdp.solvers import newton
from jaxmdp.solvers.solution import SoftSolution, Status


def solve_soft(
    mdp: MDP,
    temperature: Any,
    *,
    prior: Any = None,
    method: Method = "auto",
    rtol: Any = None,
    max_iterations: Any = None,
    warm_start: Any = None,
) -> SoftSolution:
    """Finds the entropy-regularised optimum: `v[s] = temperature * logsumexp(q[s] / temperature)`.

    For costs that is `-temperature * logsumexp(-q[s] / temperature)`. Values, Q-values, advantages
    and `log_policy` are differentiable in the model, the temperature and the prior, to any order.

    Args:
        mdp: A model or a batch of them.
        temperature: At least 0, for all members or for each. 0 gives the hard maximum.
        prior: `[S, A]` weights of the terms in the sum, by default 1. With a policy here, the
            penalty is the Kullback-Leibler divergence from it. A weight of 0 forbids an action.
        method: As for `solve`, like the options that follow. Policy iteration is Newton's method.
        rtol: The largest error allowed, relative to the largest absolute value.
        max_iterations: A limit on `Solution.iterations`. By default there is none.
        warm_start: `[S]` values to start from, or the `Solution` of a similar model.

    >>> import jaxmdp
    >>> solution = solve_soft(jaxmdp.problems.forest(discount=0.9), temperature=2.0)
    >>> print(f"{solution.policy[0, 0]:.2f}", solution.converged)
    0.75 True
    """
    require_model(mdp)
    limits, warm_start = newton.options(mdp, method, rtol, max_iterations, warm_start)
    temperature = inputs.bounded("temperature", temperature, 0)
    temperature = inputs.with_batch("temperature", temperature, mdp.batch_shape, ())
    temperature = inputs.on_device("temperature", temperature, mdp.dtype)
    return _solve_batch(mdp, method, limits, temperature, as_prior(mdp, prior), warm_start)


@functools.partial(jax.jit, static_argnums=1)
def _solve_batch(mdp: MDP, method: Method, limits: newton.Limits, *args: Any) -> SoftSolution:
    def one(
        mdp: MDP, temperature: Array, prior: Array | None, warm_start: Array | None
    ) -> SoftSolution:
        process, softmax, valid = as_soft_process(mdp, temperature, prior)
        warm_start = None if warm_start is None else signed(mdp, warm_start)
        optimum = newton.settle(process, softmax, method, limits, warm_start, valid)
        assert optimum.log_policy is not None
        point = SoftPoint(optimum.gain, optimum.deviation, optimum.advantages, optimum.log_policy)
        gain, deviation, advantages, log_policy = differentiable(process, softmax, point)
        solution = optimum.solution(mdp, gain / process.discounting.leak + deviation, advantages)
        log_policy *= nan_unless(optimum.status != Status.INVALID.value)
        return SoftSolution(**vars(solution), log_policy=log_policy)

    return over_batch(one, len(mdp.batch_shape))(mdp, *args)


def as_prior(mdp: MDP, prior: Any) -> Float[Array, "*batch S A"] | None:
    """Converts a prior, and raises if it is concrete and bad."""
    if prior is None:
        return None
    table = mdp.num_states, mdp.num_actions
    prior = inputs.with_batch("prior", inputs.numbers("prior", prior), mdp.batch_shape, table)
    if not inputs.is_traced(prior):
        with jax.ensure_compile_time_eval():
            masks = mdp._used, mdp.action_mask & ~mdp.terminal[..., None]
        used = next((np.asarray(mask) for mask in masks if not inputs.is_traced(mask)), None)
        if used is not None:
            _require_weights(np.asarray(prior), used)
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
    valid = mdp._valid & (temperature >= 0) & (temperature < jnp.inf)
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
