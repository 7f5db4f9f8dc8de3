"""What a solver returns."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.summary import summary


class Status(enum.IntEnum):
    """How a solve ended. `Solution.status` holds one of these for each batch member."""

    CONVERGED = 0
    """The values, and what the policy earns, are as accurate as `rtol` asks."""
    PRECISION_LIMIT = 1
    """The float type cannot show that accuracy. `error_bound` still holds."""
    MAX_ITERATIONS = 2
    """The iterations ran out first. `error_bound` still holds."""
    UNBOUNDED = 3
    """Some values are infinite. Never the case below discount 1."""
    INFEASIBLE = 4
    """No policy meets the constraints. Never the case without any."""
    INVALID = 5
    """A traced input was bad. Results are NaN and actions are -1."""


def status_of(accurate: Bool[Array, "..."], out_of_time: Bool[Array, "..."]) -> Int[Array, "..."]:
    failure = jnp.where(out_of_time, Status.MAX_ITERATIONS.value, Status.PRECISION_LIMIT.value)
    return jnp.where(accurate, Status.CONVERGED.value, failure).astype(jnp.int32)


class Reported:
    """A result with a `Status` for each batch member."""

    status: Int[Array, "*batch"]

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        return self.status == Status.CONVERGED.value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution(Reported):
    """Optimal values and actions, after the model's batch axes. Costs, if the model holds costs.

    Attributes:
        values: The optimal value of each state.
        q_values: The return from taking each action and then acting optimally.
        advantages: Q-values minus values. `-inf` for unavailable actions, or `+inf` for costs.
        actions: One optimal action in each state.
        optimal_actions: Every optimal action, including those that tie within rounding.
        error_bound: An upper bound on the largest absolute error in `values`. It may be loose.
        iterations: How many times every action was backed up.
        status: A `Status`.
    """

    values: Float[Array, "*batch S"]
    q_values: Float[Array, "*batch S A"]
    advantages: Float[Array, "*batch S A"]
    actions: Int[Array, "*batch S"]
    optimal_actions: Bool[Array, "*batch S A"]
    error_bound: Float[Array, "*batch"]
    iterations: Int[Array, "*batch"]
    status: Int[Array, "*batch"]

    def __repr__(self) -> str:
        return summary(self, ("values", "actions", "error_bound", "iterations"), Status)

    @property
    def policy(self) -> Float[Array, "*batch S A"]:
        """`actions` as probabilities."""
        return certain(self.actions, self.advantages.shape[-1], self.values.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class SoftSolution(Solution):
    """A `Solution` whose policy is random. `actions` and `optimal_actions` are its likeliest.

    Attributes:
        log_policy: The log probability of each action, `-inf` for those that are unavailable.
    """

    log_policy: Float[Array, "*batch S A"]

    @property
    def policy(self) -> Float[Array, "*batch S A"]:
        """The probability of each action."""
        return jnp.exp(self.log_policy)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FiniteHorizonSolution(Reported):
    """Optimal values and actions for each of `T` steps, after the model's batch axes.

    Attributes:
        values: The optimal value of each state before each step, and then the final values.
        actions: One optimal action for each step and state, or a soft policy's likeliest.
        error_bound: An upper bound on the largest absolute error in `values`. It may be loose.
        status: A `Status`.
    """

    values: Float[Array, "*batch T+1 S"]
    actions: Int[Array, "*batch T S"]
    error_bound: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    _log_policy: Float[Array, "*batch T S A"] | None  # a hard policy is made on demand
    num_actions: int = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return summary(self, ("values", "actions", "error_bound"), Status)

    @property
    def policy(self) -> Float[Array, "*batch T S A"]:
        """The probability of each action."""
        if self._log_policy is None:
            return certain(self.actions, self.num_actions, self.values.dtype)
        return jnp.exp(self._log_policy)

    @property
    def log_policy(self) -> Float[Array, "*batch T S A"]:
        """The logarithm of `policy`, accurate even where that underflows."""
        return jnp.log(self.policy) if self._log_policy is None else self._log_policy


def certain(actions: Int[Array, "..."], num_actions: int, dtype: jnp.dtype) -> Array:
    policy = jax.nn.one_hot(actions, num_actions, dtype=dtype)
    return jnp.where(actions[..., None] < 0, jnp.nan, policy)
