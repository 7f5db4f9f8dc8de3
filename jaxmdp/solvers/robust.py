"""The worst case, or the best, when each row of the transitions may move within an L1 ball."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxmdp import inputs, policy_checks
from jaxmdp.core.iteration.greedy import Maximum
from jaxmdp.core.linear.implicit import Equation, FixedPoint
from jaxmdp.core.process import Process, default_rtol
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, signed
from jaxmdp.solvers import newton
from jaxmdp.solvers.nature import Nature, Response
from jaxmdp.solvers.solution import Solution, Status

# Of the error allowed. At discount 0.9999, the agent needs two thirds of it in float32.
_NATURES_SHARE = 1 / 4


def solve_robust(
    mdp: MDP,
    radius: Any,
    *,
    optimistic: bool = False,
    rtol: Any = None,
    max_iterations: Any = None,
    warm_start: Any = None,
) -> Solution:
    """Finds the policy that does best when nature picks each row from a ball around it.

    Values, Q-values and advantages are differentiable in the model and the radius.

    Args:
        mdp: A model or a batch of them, with a discount below 1.
        radius: The L1 distance that a row may move: a scalar or `[S, A]`. Half of it is moved
            probability, which can go to any state, or to any that `Successors` list.
        optimistic: Whether nature picks the best rows for the agent, and not the worst.
        rtol: As for `solve`, and so are `max_iterations` and `warm_start`.
    """
    newton.require_discounting(mdp, "solve_robust")
    limits, warm_start = newton.options(mdp, "auto", rtol, max_iterations, warm_start)
    return _solve_batch(mdp, _as_radius(mdp, radius), bool(optimistic), limits, warm_start)


def evaluate_robust(
    mdp: MDP, policy: Any, radius: Any, *, optimistic: bool = False
) -> Float[Array, "*batch S"]:
    """The return of `policy` from each state in the worst case, or the best if `optimistic`.

    `policy` is as for `evaluate`, and the rest as for `solve_robust`.
    """
    newton.require_discounting(mdp, "evaluate_robust")
    policy = policy_checks.checked_policy(mdp, policy)
    return _evaluate_batch(mdp, policy, _as_radius(mdp, radius), bool(optimistic))


def _as_radius(mdp: MDP, radius: Any) -> Float[Array, "*batch #S #A"]:
    batch, table = mdp.batch_shape, (mdp.num_states, mdp.num_actions)
    radius = inputs.bounded("radius", radius, 0, shapes=[(), batch, table, batch + table])
    if radius.shape == batch == table:
        raise ValueError(
            f"radius has shape {table}, which is both [S, A] and the batch shape. Broadcast it to "
            f"{batch + table}."
        )
    if radius.shape in ((), batch):
        radius, table = radius[..., None, None], (1, 1)
    radius = inputs.broadcast(radius, batch + table)
    return inputs.on_device("radius", radius, mdp.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _solve_batch(
    mdp: MDP, radius: Array, optimistic: bool, limits: newton.Limits, warm_start: Array | None
) -> Solution:
    def one(mdp: MDP, radius: Array, warm_start: Array | None) -> Solution:
        nature = Nature.of(mdp, radius, optimistic)
        guess = None if warm_start is None else signed(mdp, warm_start)
        end = nature.play(Partial(_optimize, limits), limits.rtol * _NATURES_SHARE, guess)
        optimum = end.response.details
        cut_short = jnp.where(
            end.response.can_go_on, Status.PRECISION_LIMIT.value, Status.MAX_ITERATIONS.value
        )
        unproven = (optimum.status == Status.CONVERGED.value) & ~end.settled
        optimum = optimum._replace(
            error_bound=optimum.error_bound + end.error_bound,
            iterations=end.iterations,
            status=jnp.where(unproven, cut_short, optimum.status),
        )
        equation = Equation(nature.process(end.shift), optimum.actions)
        return optimum.solution(mdp, *equation.solve(end.point))

    return over_batch(one, len(mdp.batch_shape))(mdp, radius, warm_start)


@functools.partial(jax.jit, static_argnums=3)
def _evaluate_batch(mdp: MDP, policy: Array, radius: Array, optimistic: bool) -> Array:
    def one(mdp: MDP, policy: Array, radius: Array) -> Array:
        policy, good = policy_checks.clean(policy, mdp.terminal, mdp.available)
        respond = Partial(_follow, policy)
        nature = Nature.of(mdp, radius, optimistic)
        end = nature.play(respond, default_rtol(mdp.dtype) * _NATURES_SHARE, None)
        values, *_ = Equation(nature.process(end.shift), policy).solve(end.point)
        return signed(mdp, values) * nan_unless(end.settled & nature.valid & good.all())

    return over_batch(one, len(mdp.batch_shape))(mdp, policy, radius)


def _optimize(
    limits: newton.Limits, process: Process, guess: Array, spent: Array, needed: Array
) -> Response:
    rtol = limits.rtol * (1 - _NATURES_SHARE)
    left = newton.Limits(rtol, limits.iterations - spent.astype(jnp.float32))
    optimum = newton.settle(process, Maximum(), "auto", left, guess, needed)
    point = FixedPoint(optimum.gain, optimum.deviation, optimum.advantages)
    more = left.iterations >= optimum.iterations.astype(jnp.float32) + 1
    return Response(point, optimum.iterations, more & jnp.isfinite(point.gain), optimum)


def _follow(policy: Array, process: Process, guess: Array, spent: Array, needed: Array) -> Response:
    point, _ = Equation(process, policy)._fixed_point(None)
    return Response(point, jnp.int32(1), needed, None)
