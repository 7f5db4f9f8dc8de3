"""Robust solving, beside the usual loops in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxmdp
from benchmarks.obvious import RADIUS, worst_rows
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, Workload, garnets, on
from tests import robust_reference

_CHECKED = 16


def _value_iteration(transition: Array, reward: Array, discount: Array) -> Array:
    """Stops by MacQueen's bounds."""

    def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, order = worst_rows(transition, carry[0])
        values = (reward + discount * (rows * carry[0][order]).sum(-1)).max(1)
        change = (values - carry[0]) * discount / (1 - discount)
        return values - values[0], values + (change.min() + change.max()) / 2, jnp.ptp(change)

    start = jnp.zeros(len(reward)), jnp.zeros(len(reward)), jnp.inf
    return lax.while_loop(lambda carry: carry[2] > 2e-5 * abs(carry[1]).max(), sweep, start)[1]


def _policy_iteration(transition: Array, reward: Array, discount: Array) -> Array:
    """Changes rows and actions at once, which is quickest, though it can cycle."""
    states = jnp.arange(len(reward))

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        values, _, steps = carry
        rows, order = worst_rows(transition, values)
        actions = (reward + discount * (rows * values[order]).sum(-1)).argmax(1)
        matrix = jnp.eye(len(reward)) - discount * rows[states, actions][:, jnp.argsort(order)]
        return jnp.linalg.solve(matrix, reward[states, actions]), values, steps + 1

    def moving(carry: tuple[Array, ...]) -> Array:
        return (abs(carry[0] - carry[1]).max() > 1e-4 * abs(carry[0]).max()) & (carry[2] < 30)

    return lax.while_loop(moving, improve, (reward.max(1), jnp.zeros(len(reward)), 0))[0]


def robust(work: Workload, settings: Settings) -> Row:
    mdp = work.mdp
    arrays = [
        array.reshape(work.size, *array.shape[len(mdp.batch_shape) :])
        for array in (mdp.transition, mdp.reward, mdp.discount)
    ]

    def values(solution: jaxmdp.Solution) -> Array:
        assert solution.converged.all()
        return solution.values.reshape(work.size, -1)

    by_values, by_policies = (jax.jit(jax.vmap(f)) for f in (_value_iteration, _policy_iteration))
    expected: list[np.ndarray] = [
        robust_reference.values(model["transition"], model["reward"], settings.discount, RADIUS)
        for model in work.sample(settings)[:_CHECKED]
    ]
    return Row(
        f"robust: {work.title}",
        [Contender("solve_robust", lambda: jaxmdp.solve_robust(mdp, RADIUS), values)],
        [
            Contender("plain JAX policy iteration", lambda: by_policies(*arrays)),
            Contender("plain JAX value iteration", lambda: by_values(*arrays)),
        ],
        expected,
    )


ROWS = {
    "robust/small": on(robust, garnets, 8192, 8, 4, 3),
    "robust/large": on(robust, garnets, 1, 500, 8, 10),
}
