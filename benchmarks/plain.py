"""What research code does without this library: JAX's dense solver, under `jit` and `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# A GPU needs this to be accurate. A CPU does not, and would be slowed by it.
PRECISION = None if jax.default_backend() == "cpu" else "highest"


def policy_iteration(transition: Array, reward: Array, discount: Array) -> Array:
    states, identity = jnp.arange(len(reward)), jnp.eye(len(reward))

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        actions, _, _, steps = carry
        matrix = identity - discount * transition[states, actions]
        values = jnp.linalg.solve(matrix, reward[states, actions])
        q_values = reward + discount * jnp.matmul(transition, values, precision=PRECISION)
        # Without a margin, rounding makes tied actions swap for ever.
        margin = 128 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
        better = q_values.max(1) > q_values[states, actions] + margin
        return jnp.where(better, q_values.argmax(1), actions), values, better.any(), steps + 1

    start = (reward.argmax(1), reward[:, 0], jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(lambda carry: carry[2] & (carry[3] < 200), improve, start)[1]


def expected_return(
    logits: Array, transition: Array, reward: Array, discount: Array, initial: Array
) -> Array:
    policy = jax.nn.softmax(logits)
    chain = jnp.einsum("sa,sat->st", policy, transition, precision=PRECISION)
    values = jnp.linalg.solve(jnp.eye(len(chain)) - discount * chain, (policy * reward).sum(1))
    return (initial * values).sum()


def stationary(matrix: Any, arrays: Any = jnp) -> Any:
    """The usual way, which is right only for a chain with one recurrent class."""
    size = len(matrix)
    return arrays.linalg.solve(arrays.eye(size) - matrix.T + 1 / size, arrays.full(size, 1 / size))
