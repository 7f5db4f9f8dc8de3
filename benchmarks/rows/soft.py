"""The soft optimum with a gradient: that of the log-likelihood of some choices, in the rewards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

import jaxmdp
from benchmarks import plain
from benchmarks.timing import Contender
from benchmarks.workloads import MAIN, Row, Settings, Workload, on, peak_memory

TEMPERATURE = 0.2


def _plain_log_policy(transition: jax.Array, reward: jax.Array, discount: jax.Array) -> jax.Array:
    """Newton's method. A last step with the factors held still is the implicit derivative."""
    size, precision = len(reward), plain.PRECISION
    rows = lax.collapse(transition, 0, 2)

    def logits(reward: jax.Array, values: jax.Array) -> jax.Array:
        ahead = jnp.matmul(rows, values, precision=precision).reshape(reward.shape)
        return (reward + discount * ahead) / TEMPERATURE

    def newton(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        values, _, _, steps = carry
        scores = logits(lax.stop_gradient(reward), values)
        chain = jnp.einsum("sa,sat->st", jax.nn.softmax(scores), transition, precision=precision)
        factors = lu_factor(jnp.eye(size) - discount * chain)
        residual = TEMPERATURE * jax.nn.logsumexp(scores, 1) - values
        going = jnp.abs(residual).max() > 32 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
        return values + lu_solve(factors, residual), factors, going, steps + 1

    start = jnp.zeros(size), (jnp.eye(size), jnp.arange(size, dtype=jnp.int32)), True, 0
    values, factors, _, _ = lax.while_loop(lambda carry: carry[2] & (carry[3] < 30), newton, start)
    residual = TEMPERATURE * jax.nn.logsumexp(logits(reward, values), 1) - values
    return jax.nn.log_softmax(logits(reward, values + lu_solve(factors, residual)))


def _gradient(member: dict[str, Any], counts: np.ndarray) -> np.ndarray:
    transition, discount = member["transition"], member["discount"]
    values = np.zeros(len(counts))
    for _ in range(100):
        logits = (member["reward"] + discount * (transition @ values)) / TEMPERATURE
        policy = scipy.special.softmax(logits, 1)
        matrix = np.eye(len(values)) - discount * np.einsum("sa,sat->st", policy, transition)
        residual = TEMPERATURE * scipy.special.logsumexp(logits, 1) - values
        if np.abs(residual).max() <= 1e-14 * np.abs(values).max():
            break
        values += np.linalg.solve(matrix, residual)
    direct = (counts - policy * counts.sum(1, keepdims=True)) / TEMPERATURE
    visits = np.linalg.solve(matrix.T, discount * np.einsum("sa,sat->t", direct, transition))
    return direct + visits[:, None] * policy


def likelihood(work: Workload, settings: Settings) -> Row:
    mdp, arrays, members = work.mdp, work.arrays, work.sample(settings)
    counts = jax.random.uniform(jax.random.key(1), mdp.reward.shape)
    first = np.float64(counts.reshape(work.size, mdp.num_states, -1)[: len(members)])

    @work.each
    @functools.partial(jax.value_and_grad, argnums=0)
    def ours(reward: jax.Array, counts: jax.Array, mdp: jaxmdp.MDP) -> jax.Array:
        return (
            counts * jaxmdp.solve_soft(mdp.replace(reward=reward), TEMPERATURE).log_policy
        ).sum()

    @work.each
    @functools.partial(jax.value_and_grad, argnums=0)
    def by_hand(reward: jax.Array, counts: jax.Array, arrays: Any) -> jax.Array:
        return (counts * _plain_log_policy(arrays["transition"], reward, arrays["discount"])).sum()

    return Row(
        f"soft gradient: {work.title}",
        [Contender("value_and_grad", lambda: ours(mdp.reward, counts, mdp), lambda out: out[1])],
        [Contender("plain JAX", lambda: by_hand(mdp.reward, counts, arrays), lambda out: out[1])],
        [_gradient(member, x) for member, x in zip(members, first, strict=True)],
        work.one_read,
        peak_memory(ours, mdp.reward, counts, mdp),
    )


ROWS: dict[str, Callable[[Settings], Row]] = {
    f"soft/{name}": on(likelihood, *MAIN[name]) for name in ("8", "32", "128", "large")
}
