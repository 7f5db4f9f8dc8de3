"""The policy with the highest expected return among those that keep costs within budgets."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, as_process, signed
from jaxmdp.solvers import column_generation
from jaxmdp.solvers.column_generation import Problem, pool_size, total
from jaxmdp.solvers.newton import require_discounting
from jaxmdp.solvers.solution import Reported, Status
from jaxmdp.summary import summary

_ITERATIONS_PER_BUDGET = 200


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConstrainedSolution(Reported):
    """The best policy within the budgets, after the model's batch axes.

    If the status is `INFEASIBLE`, `policy` is one that comes close, `expected_return` is `-inf`
    (`+inf` for costs), and every policy's costs, weighted by `multipliers`, exceed the budgets'.

    Attributes:
        policy: Probabilities of actions.
        expected_return: What it earns from `mdp.initial`, or costs if the model holds costs.
        expected_costs: What it spends of each budget.
        multipliers: How much one more unit of each budget would improve the return. At least 0.
        iterations: How many unconstrained models were solved.
        status: A `Status`.
    """

    policy: Float[Array, "*batch S A"]
    expected_return: Float[Array, "*batch"]
    expected_costs: Float[Array, "*batch K"]
    multipliers: Float[Array, "*batch K"]
    iterations: Int[Array, "*batch"]
    status: Int[Array, "*batch"]

    def __repr__(self) -> str:
        return summary(
            self, ("expected_return", "expected_costs", "multipliers", "iterations"), Status
        )


def solve_constrained(
    mdp: MDP, costs: Any, budgets: Any, *, max_iterations: Any = None
) -> ConstrainedSolution:
    """Maximises `expected_return`, keeping each expected discounted cost within its budget.

    Every result is differentiable in the model, the costs and the budgets.

    Args:
        mdp: A model or a batch of them, with a discount below 1.
        costs: `[K, S, A]`, paid like rewards. The batch axes may be left out.
        budgets: `[K]` upper limits, from `mdp.initial`; `inf` for none. Batch axes likewise.
        max_iterations: A limit on the number of unconstrained solves. By default `200 * K`.
    """
    require_discounting(mdp, "solve_constrained")
    costs, budgets = _as_constraints(mdp, costs, budgets)
    if max_iterations is None:
        max_iterations = _ITERATIONS_PER_BUDGET * budgets.shape[-1]
    max_iterations = inputs.scalar("max_iterations", max_iterations, 1).astype(np.float32)
    return _solve_batch(mdp, costs, budgets, max_iterations)


def _as_constraints(mdp: MDP, costs: Any, budgets: Any) -> tuple[Array, Array]:
    costs, budgets = inputs.numbers("costs", costs), inputs.numbers("budgets", budgets)
    if costs.ndim < 3 or not costs.shape[-3]:
        raise ValueError(
            f"costs has shape {costs.shape}, but must be [K, S, A], with K at least 1. For one "
            "constraint pass [cost] and [budget]."
        )
    shape = (costs.shape[-3], mdp.num_states, mdp.num_actions)
    require_room("occupancies", (*mdp.batch_shape, pool_size(shape[0]), *shape[1:]), mdp.dtype)
    costs = inputs.with_batch("costs", costs, mdp.batch_shape, shape, "That is [K, S, A].")
    hint = "That is one for each cost. To try many budgets on one model, use jax.vmap."
    budgets = inputs.with_batch("budgets", budgets, mdp.batch_shape, shape[:1], hint)
    costs = inputs.on_device("costs", costs, mdp.dtype)
    budgets = inputs.on_device("budgets", budgets, mdp.dtype)
    with jax.ensure_compile_time_eval():
        inputs.bounded("costs", jnp.where(mdp._used[..., None, :, :], costs, 0))
        inputs.bounded("budgets", jnp.where(budgets == jnp.inf, 0, budgets))
    return costs, budgets


@jax.jit
def _solve_batch(mdp: MDP, costs: Array, budgets: Array, limit: Array) -> ConstrainedSolution:
    def one(mdp: MDP, costs: Array, budgets: Array) -> ConstrainedSolution:
        costs = jnp.where(mdp._used[None], costs, 0)
        valid = mdp._valid & (as_process(mdp).discounting.leak > 0) & (limit >= 1)
        valid &= jnp.isfinite(costs).all() & (budgets > -jnp.inf).all()
        problem = Problem.of(mdp, costs, budgets)
        search = column_generation.run(lax.stop_gradient(problem), valid, limit)
        occupancy, prices = column_generation.differentiable(problem, search)

        infeasible = search.status == Status.INFEASIBLE.value
        value = problem.levels[0] + total(problem.gains[0], occupancy)
        spoil = nan_unless(valid)
        return ConstrainedSolution(
            policy=column_generation.policy_of(occupancy, search.reply.actions) * spoil,
            expected_return=signed(mdp, jnp.where(infeasible, -jnp.inf, value)) * spoil,
            expected_costs=total(costs, occupancy[None]) * spoil,
            multipliers=jnp.where(infeasible, search.reply.prices[1:], prices) * spoil,
            iterations=search.iterations,
            status=jnp.where(valid, search.status, Status.INVALID.value),
        )

    return over_batch(one, len(mdp.batch_shape))(mdp, costs, budgets)
