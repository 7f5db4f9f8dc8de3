"""What a solver returns."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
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

    @property
    def policy(self) -> Float[Array, "*batch S A"]:
        """`actions` as probabilities."""
        policy = jax.nn.one_hot(self.actions, self.advantages.shape[-1], dtype=self.values.dtype)
        return jnp.where(self.actions[..., None] < 0, jnp.nan, policy)

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        return self.status == Status.CONVERGED.value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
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
