"""The long-run reward per step, of a given policy and of the best one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core.linear.implicit import Equation
from jaxmdp.core.scheduling.batching import over_batch, scheduled
from jaxmdp.core.structure.long_run import gain_and_bias
from jaxmdp.core.undiscounted import unichain
from jaxmdp.evaluation import for_policy
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, as_process, require_model, signed
from jaxmdp.solvers import newton, undiscounted
from jaxmdp.solvers.solution import Reported, Status, certain
from jaxmdp.summary import summary

_terms = scheduled(unichain.terms, by_state=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AverageReward:
    """What a policy earns in the long run, after the model's batch axes. Costs, if it holds costs.

    Attributes:
        gain: The reward per step from each state.
        bias: The total reward beyond the gain from each state. Its own long-run mean is 0.
    """

    gain: Float[Array, "*batch S"]
    bias: Float[Array, "*batch S"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AverageSolution(AverageReward, Reported):
    """The best gain, and the best bias of the policies that earn it.

    Attributes:
        actions: A policy that earns both.
        optimal_actions: Every action that some such policy takes.
        error_bound: An upper bound on the largest absolute error in `gain`.
        iterations: How many times every action was backed up.
        status: A `Status`.
    """

    actions: Int[Array, "*batch S"]
    optimal_actions: Bool[Array, "*batch S A"]
    error_bound: Float[Array, "*batch"]
    iterations: Int[Array, "*batch"]
    status: Int[Array, "*batch"]

    def __repr__(self) -> str:
        return summary(self, ("gain", "bias", "actions", "error_bound", "iterations"), Status)

    @property
    def policy(self) -> Float[Array, "*batch S A"]:
        """`actions` as probabilities."""
        return certain(self.actions, self.optimal_actions.shape[-1], self.gain.dtype)


def evaluate_average(mdp: MDP, policy: Any = None, *, temperature: Any = 0.0) -> AverageReward:
    """The gain and bias of a policy, which may be periodic or have several closed classes.

    Both are differentiable in the model, the policy and the temperature.

    Args:
        mdp: A model or a batch of them. Its discount is ignored, and terminal states earn 0.
        policy: `[S]` actions or `[S, A]` probabilities. A model with one action needs none.
        temperature: Each step also earns this times the policy's entropy, or costs that less.

    >>> import jaxmdp
    >>> seesaw = jaxmdp.reward_process([[0, 1], [1, 0]], reward=[4, 0], discount=1)
    >>> result = evaluate_average(seesaw)
    >>> print(result.gain, result.bias)
    [2. 2.] [ 1. -1.]
    """
    return for_policy(_earned, mdp, policy, temperature)


def _earned(mdp: MDP, equation: Equation) -> AverageReward:
    (transition, rewards, discounting), policy, bonus = lax.stop_gradient(equation)
    terms = _terms(transition, rewards, discounting.terminal, policy, bonus)
    gain, bias = gain_and_bias(equation, terms)
    return AverageReward(signed(mdp, gain), signed(mdp, bias))


def solve_average(mdp: MDP, *, max_iterations: Any = None) -> AverageSolution:
    """Finds a policy with the highest gain in every state and, among those, the highest bias.

    Gain and bias are differentiable in the model, through the returned policy.

    Args:
        mdp: A model or a batch of them. Its discount is ignored, and terminal states earn 0.
        max_iterations: A limit on `AverageSolution.iterations`. By default there is none.
    """
    require_model(mdp)
    limits, _ = newton.options(mdp, "auto", None, max_iterations, None)
    return _solve_batch(mdp, limits)


@jax.jit
def _solve_batch(mdp: MDP, limits: newton.Limits) -> AverageSolution:
    def one(mdp: MDP) -> AverageSolution:
        process = as_process(mdp)
        found = undiscounted.best_on_average(process, limits, mdp._valid)
        gain, bias = gain_and_bias(Equation(process, found.actions), found.long_run.terms)
        valid = found.status != Status.INVALID.value
        blurred = found.blurred & (found.status == Status.CONVERGED.value)
        return AverageSolution(
            gain=signed(mdp, gain) * nan_unless(valid),
            bias=signed(mdp, bias) * nan_unless(valid),
            actions=jnp.where(valid, found.actions, -1),
            optimal_actions=found.optimal_actions & valid,
            error_bound=found.gain_bound * nan_unless(valid),
            iterations=found.iterations,
            status=jnp.where(blurred, Status.PRECISION_LIMIT.value, found.status),
        )

    return over_batch(one, len(mdp.batch_shape))(mdp)
