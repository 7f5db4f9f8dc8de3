"""Derivatives of a policy's values and advantages, from the equation that they satisfy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear import System
from jaxmdp.core.process import Process
from jaxmdp.core.rules import jvp_of_perturbed, keeping_rule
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
    deviation, advantages = keeping_rule(_attach)(process, policy, bonus, deviation, advantages)
    return gain / process.discounting.leak + deviation, advantages


@jax.custom_jvp
def _attach(
    process: Process, policy: Array, bonus: Array | None, deviation: Array, advantages: Array
) -> tuple[Array, Array]:
    return deviation, advantages


def _attach_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    process, policy, bonus, *_ = primals
    deviation, advantages = keeping_rule(_attach)(*primals)  # carries higher derivatives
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

    q_change, change = jvp_of_perturbed(backup, (process, policy, bonus), tangents[:3])
    change = System(process.transition, policy, process.discounting).solve(change)
    advantage_change = q_change + lookahead(process, change) - change[:, None]
    return (deviation, advantages), (change, jnp.where(available, advantage_change, 0))


_attach.defjvp(_attach_jvp, symbolic_zeros=True)
