"""Derivatives of a policy's values and advantages, from the equation that they satisfy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear import System
from jaxmdp.core.process import Process
from jaxmdp.core.transitions import expectation


class FixedPoint(NamedTuple):
    """Values `gain / leak + deviation`, and advantages (`-inf` for unavailable actions)."""

    gain: Float[Array, ""]
    deviation: Float[Array, "S"]
    advantages: Float[Array, "S A"]


def differentiable(
    process: Process, policy: Array, bonus: Float[Array, "S"] | None, point: FixedPoint
) -> tuple[Float[Array, "S"], Float[Array, "S A"]]:
    """The values and advantages in `point`, with their derivatives in the other arguments.

    `point` solves `v = policy . (reward + discount * P v) + bonus`, and was found without
    derivatives. Its gain is treated as a constant taken out of the rewards, so that no
    derivative is a small difference of large values.
    """
    gain, deviation, advantages = lax.stop_gradient(point)
    deviation, advantages = _attach(process, policy, bonus, deviation, advantages)
    return gain / process.discounting.leak + deviation, advantages


@jax.custom_jvp
def _attach(
    process: Process, policy: Array, bonus: Array | None, deviation: Array, advantages: Array
) -> tuple[Array, Array]:
    return deviation, advantages


def _attach_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    process, policy, bonus, *_ = primals
    deviation, advantages = _attach(*primals)  # the outer call carries higher derivatives
    available = ~jnp.isneginf(advantages)

    def lookahead(process: Process, values: Array) -> Array:
        discount = process.discounting.state_discount[:, None]
        return discount * expectation(process.transition, values)

    def mean(policy: Array, table: Array) -> Array:
        if policy.ndim == 1:
            return lanes.under(policy[:, None], table[..., None])[:, 0]
        return lanes.total(policy * table, 1)

    def backup(process: Process, moved_policy: Array, bonus: Array | None) -> tuple[Array, Array]:
        q_values = jnp.where(available, process.rewards.minus(0) + lookahead(process, deviation), 0)
        values = mean(policy, q_values) + mean(moved_policy, jnp.where(available, advantages, 0))
        return q_values, values if bonus is None else values + bonus

    q_change, change = _jvp_of_perturbed(backup, (process, policy, bonus), tangents[:3])
    change = System(process.transition, policy, process.discounting).solve(change)
    advantage_change = q_change + lookahead(process, change) - change[:, None]
    return (deviation, advantages), (change, jnp.where(available, advantage_change, 0))


_attach.defjvp(_attach_jvp, symbolic_zeros=True)


def _jvp_of_perturbed(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The output's tangent, at no cost for the inputs that are not being differentiated."""
    leaves, structure = jax.tree.flatten(primals)
    perturbed = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_perturbed(moved: dict[int, Array]) -> Any:
        return function(*structure.unflatten(moved.get(*item) for item in enumerate(leaves)))

    return jax.jvp(of_perturbed, ({index: leaves[index] for index in perturbed},), (perturbed,))[1]
