"""Acting for a fixed number of steps: the best policy for each, and what a given one does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs, policies, policy_checks
from jaxmdp.core.horizon import plans as core
from jaxmdp.core.horizon.induction import Follow, Rule, Schedule, discounted_count
from jaxmdp.core.iteration.greedy import Maximum
from jaxmdp.core.memory import require_room
from jaxmdp.core.process import Process, default_rtol
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.evaluation import as_temperature
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, as_process, require_model, signed
from jaxmdp.policy_checks import checked_plan, checked_policy
from jaxmdp.solvers.priors import as_prior, as_soft_process
from jaxmdp.solvers.solution import FiniteHorizonSolution, Status


def solve_finite_horizon(
    mdp: MDP,
    horizon: int,
    *,
    final_values: Any = None,
    temperature: Any = 0.0,
    prior: Any = None,
    time_varying: bool = False,
) -> FiniteHorizonSolution:
    """Backward induction: `v[t, s] = max_a reward[s, a] + discount * P[s, a] . v[t + 1]`.

    Values and soft policies are differentiable in the model and in every array given here.

    Args:
        mdp: A model or a batch of them, with any discount.
        horizon: The number of steps, `T`.
        final_values: `[S]`, what each state is worth after the last step. By default 0, as
            terminal states always are.
        temperature: Above 0, each maximum is soft, as in `solve_soft`.
        prior: `[S, A]` weights for the soft maximum, as in `solve_soft`.
        time_varying: Whether the model's last batch axis is time. It must have length `T`.

    >>> import jaxmdp
    >>> plan = solve_finite_horizon(jaxmdp.problems.forest(discount=1), horizon=3)
    >>> print(plan.actions[:, 1], f"{plan.values[0, 0]:.2f}")
    [0 0 1] 3.33
    """
    horizon, batch = _checked_horizon(mdp, horizon, time_varying)
    temperature, prior = _temperatures(mdp, temperature, batch), as_prior(mdp, prior)
    if temperature is None and prior is not None:
        temperature = jnp.zeros(mdp.batch_shape, mdp.dtype)
    columns = 2 if temperature is None else 2 + mdp.num_actions
    require_room("The plan", (*batch, horizon, mdp.num_states, columns), mdp.dtype)
    final_values = _final_values(mdp, final_values, batch)
    return _run_batch(_solve, horizon, len(batch), mdp, final_values, temperature, prior)


def evaluate_finite_horizon(
    mdp: MDP,
    policy: Any,
    horizon: int,
    *,
    final_values: Any = None,
    temperature: Any = 0.0,
    time_varying: bool = False,
) -> Float[Array, "*batch T+1 S"]:
    """The expected discounted return from each step and state, `[T + 1, S]`.

    `policy` is `[T, S]` integer actions or `[T, S, A]` probabilities. If the model does not vary in
    time, it may also be one `[S]` or `[S, A]` policy for all steps, or None for a single action.
    Each step also earns `temperature` times the policy's entropy, or costs that less. The rest is
    as for `solve_finite_horizon`.
    """
    horizon, batch = _checked_horizon(mdp, horizon, time_varying)
    require_room("The values", (*batch, horizon, mdp.num_states), mdp.dtype)
    policy, temperature = (
        _policy(mdp, policy, horizon, batch),
        _temperatures(mdp, temperature, batch),
    )
    final_values = _final_values(mdp, final_values, batch)
    return _run_batch(_evaluate, horizon, len(batch), mdp, final_values, policy, temperature)


def occupancy_finite_horizon(
    mdp: MDP, policy: Any, horizon: int, *, time_varying: bool = False
) -> Float[Array, "*batch T S A"]:
    """The probability of each state and action at each step `t`, times `discount ** t`.

    Episodes start from `mdp.initial`, and terminal states get 0. The arguments are as for
    `evaluate_finite_horizon`.
    """
    horizon, batch = _checked_horizon(mdp, horizon, time_varying)
    require_room("The occupancy", (*batch, horizon, mdp.num_states, mdp.num_actions), mdp.dtype)
    return _run_batch(_occupancy, horizon, len(batch), mdp, _policy(mdp, policy, horizon, batch))


def _checked_horizon(mdp: MDP, horizon: Any, time_varying: bool) -> tuple[int, inputs.Shape]:
    """The number of steps, and the batch axes other than time."""
    require_model(mdp)
    horizon = inputs.count("horizon", horizon, minimum=1 if time_varying else 0)
    if time_varying and mdp.batch_shape[-1:] != (horizon,):
        raise ValueError(
            f"With time_varying the model's last batch axis is time, so its length must be the "
            f"horizon, {horizon}, but the batch shape is {mdp.batch_shape}. Use jaxmdp.stack to "
            "join one model for each step."
        )
    return horizon, mdp.batch_shape[:-1] if time_varying else mdp.batch_shape


def _temperatures(mdp: MDP, temperature: Any, batch: inputs.Shape) -> Array | None:
    """`as_temperature`, for one that may leave out the time axis alone."""
    given = inputs.numbers("temperature", temperature)
    if batch and given.shape == batch != mdp.batch_shape:
        temperature = given[..., None].repeat(mdp.batch_shape[-1], -1)
    return as_temperature(mdp, temperature)


def _final_values(mdp: MDP, values: Any, batch: inputs.Shape) -> Array | None:
    if values is None:
        return None
    values = inputs.bounded("final_values", values)
    values = inputs.with_batch("final_values", values, batch, (mdp.num_states,))
    return inputs.on_device("final_values", values, mdp.dtype)


def _policy(mdp: MDP, policy: Any, horizon: int, batch: inputs.Shape) -> Follow | Schedule:
    if batch != mdp.batch_shape:
        return Follow(checked_policy(mdp, policy), None)
    policy, has_steps = checked_plan(mdp, policy, horizon)
    return Schedule(Follow(policy, None)) if has_steps else Follow(policy, None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_batch(function: Callable[..., Any], horizon: int, batch_rank: int, *args: Any) -> Any:
    return over_batch(functools.partial(function, horizon), batch_rank)(*args)


def _problem(
    stage: Callable[..., tuple[Process, Rule, Array]], mdp: MDP, final_values: Any, *args: Any
) -> core.Problem:
    """Applies `stage` to one member, or to each of its steps if it varies in time."""
    process, rule, valid = over_batch(stage, len(mdp.batch_shape))(mdp, *args)
    terminal = mdp.terminal[-1] if mdp.batch_shape else mdp.terminal
    final_values = jnp.zeros(mdp.num_states, mdp.dtype) if final_values is None else final_values
    final_values = jnp.where(terminal, 0, signed(mdp, final_values))
    return core.Problem(process, rule, final_values, valid.all() & jnp.isfinite(final_values).all())


def _optimizing(mdp: MDP, temperature: Any, prior: Any) -> tuple[Process, Rule, Bool[Array, ""]]:
    if temperature is None:
        return as_process(mdp), Maximum(), mdp._valid
    return as_soft_process(mdp, temperature, prior)


def _following(mdp: MDP, given: Follow | Schedule, temperature: Any) -> tuple[Process, Rule, Array]:
    def follow(given: Follow) -> tuple[Follow, Array]:
        policy, good = policy_checks.clean(given.policy, mdp.terminal, mdp.available)
        paid = temperature is not None and policy.ndim == 2
        return Follow(policy, temperature * policies.entropy(policy) if paid else None), good

    rule: Rule
    if isinstance(given, Schedule):
        steps, good = jax.vmap(follow)(given.steps)
        rule = Schedule(steps)
    else:
        rule, good = follow(given)
    valid = mdp._valid & good.all()
    if temperature is not None:
        valid &= inputs.is_amount(temperature)
    return as_process(mdp), rule, valid


def _solve(horizon: int, mdp: MDP, final_values: Any, *softness: Any) -> FiniteHorizonSolution:
    problem = _problem(_optimizing, mdp, final_values, *softness)
    plan = core.plan(problem, horizon)
    assert plan.actions is not None
    # As in `newton`, what banking rounds adds up like a martingale's changes.
    steps = discounted_count(max(horizon, 1), problem.process.discounting.leak.min())
    attainable = jnp.finfo(mdp.dtype).eps * (4 + 0.5 * jnp.sqrt(steps))
    converged = (attainable <= default_rtol(mdp.dtype)) & jnp.isfinite(plan.error_bound)
    status = jnp.where(converged, Status.CONVERGED.value, Status.PRECISION_LIMIT.value)
    error_bound = jnp.where(jnp.isnan(plan.error_bound), jnp.inf, plan.error_bound)
    return FiniteHorizonSolution(
        values=signed(mdp, plan.values),
        actions=plan.actions,
        error_bound=error_bound * nan_unless(problem.valid),
        status=jnp.where(problem.valid, status, Status.INVALID.value).astype(jnp.int32),
        _log_policy=plan.log_policy,
        num_actions=mdp.num_actions,
    )


def _evaluate(horizon: int, mdp: MDP, final_values: Any, *behaviour: Any) -> Array:
    return signed(
        mdp, core.plan(_problem(_following, mdp, final_values, *behaviour), horizon).values
    )


def _occupancy(horizon: int, mdp: MDP, policy: Follow | Schedule) -> Array:
    problem = _problem(_following, mdp, None, policy, None)
    initial = mdp.initial[0] if mdp.batch_shape else mdp.initial
    return core.occupancy(problem, initial, horizon) * nan_unless(problem.valid)
