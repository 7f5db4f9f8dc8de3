"""Discounted solving, gradients and policy search."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxmdp
from benchmarks import peers, plain
from benchmarks.timing import Contender
from benchmarks.workloads import (
    MAIN,
    Row,
    Settings,
    Workload,
    garnets,
    many_policies,
    mazes,
    on,
    one_model,
    peak_memory,
)
from jaxmdp import MDP
from tests import reference


def solve(work: Workload, settings: Settings) -> Row:
    mdp, arrays, members = work.mdp, work.arrays, work.sample(settings)
    expected = [reference.optimum(m["transition"], m["reward"], m["discount"]) for m in members]
    rtol = reference.RTOL[mdp.dtype]

    def values(solution: jaxmdp.Solution) -> jax.Array:
        assert solution.converged.all()
        return solution.values.reshape(work.size, -1)

    @work.each
    def mapped(fields: Any, _: None, mdp: MDP) -> jaxmdp.Solution:
        return jaxmdp.solve(mdp.replace(**fields) if fields else mdp)

    @work.each
    def by_hand(fields: Any, _: None, arrays: Any) -> jax.Array:
        model = arrays | fields
        return plain.policy_iteration(model["transition"], model["reward"], model["discount"])

    ours = [Contender("jit(vmap(solve))", lambda: mapped(work.varied, None, mdp), values)]
    if not work.varied:
        ours.insert(0, Contender("solve", lambda: jaxmdp.solve(mdp), values))
    sample = [
        peers.Member(m["transition"], m["reward"], m["discount"], rtol * np.abs(best).max())
        for m, best in zip(members, expected, strict=True)
    ]
    others = [Contender("plain JAX", lambda: by_hand(work.varied, None, arrays))]
    others += peers.solvers(sample, work.size / len(sample))
    return Row(
        f"solve: {work.title}",
        ours,
        others,
        expected,
        work.one_read,
        peak_memory(mapped, work.varied, None, mdp),
    )


def gradient(work: Workload, settings: Settings) -> Row:
    mdp, arrays = work.mdp, work.arrays
    shape = (work.size,) * (work.size > 1) + (mdp.num_states, mdp.num_actions)
    logits = jax.random.normal(jax.random.key(1), shape)
    members = work.sample(settings)
    first_logits = np.asarray(logits.reshape(-1, *shape[-2:])[: len(members)])
    expected = [
        reference.policy_gradient(logits=x, **m) for x, m in zip(first_logits, members, strict=True)
    ]
    # A walled-in start has no gradient to measure an error against.
    expected = [answer if np.abs(answer).max() > 1e-6 else None for answer in expected]

    @work.each
    @functools.partial(jax.value_and_grad, argnums=1)
    def ours(_: None, logits: jax.Array, mdp: MDP) -> jax.Array:
        return jaxmdp.expected_return(mdp, jaxmdp.softmax_policy(mdp, logits))

    @work.each
    @functools.partial(jax.value_and_grad, argnums=1)
    def by_hand(_: None, logits: jax.Array, arrays: Any) -> jax.Array:
        return plain.expected_return(logits, **arrays)

    return Row(
        f"gradient: {work.title}",
        [Contender("value_and_grad", lambda: ours(None, logits, mdp), lambda out: out[1])],
        [Contender("plain JAX", lambda: by_hand(None, logits, arrays), lambda out: out[1])],
        expected,
        work.one_read,
        peak_memory(ours, None, logits, mdp),
    )


def sensitivity(work: Workload, settings: Settings) -> Row:
    """Differentiating optimal values, beside only solving: the ratio is below 1."""
    mdp, members = work.mdp, work.sample(settings)

    def start_value(fields: Any, _: None, mdp: MDP) -> jax.Array:
        return (mdp.initial * jaxmdp.solve(mdp.replace(**fields)).values).sum()

    fields = {"discount": mdp.discount, "reward": mdp.reward}
    both, alone = work.each(jax.value_and_grad(start_value)), work.each(start_value)
    return Row(
        f"sensitivity: {work.title}",
        [Contender("value_and_grad", lambda: both(fields, None, mdp), lambda out: out[0])],
        [Contender("solve alone", lambda: alone(fields, None, mdp))],
        [
            m["initial"] @ reference.optimum(m["transition"], m["reward"], m["discount"])
            for m in members
        ],
    )


def build(work: Workload, settings: Settings) -> Row:
    """Checking and storing NumPy arrays, beside only copying them: the ratio is below 1."""
    arrays = np.array(work.mdp.transition), np.array(work.mdp.reward)
    return Row(
        f"build: {work.title}",
        [Contender("MDP", lambda: MDP(*arrays, settings.discount), lambda _: [])],
        [Contender("a copy", lambda: [jnp.array(array) for array in arrays], lambda _: [])],
        [],
    )


def search(settings: Settings, steps: int = 10_000) -> Row:
    work = garnets(dataclasses.replace(settings, scale=1), 32, 16, 4, 4)
    optimizer, arrays = optax.adam(0.1), work.arrays
    expected = [
        reference.optimum(m["transition"], m["reward"], m["discount"]).mean()
        for m in work.sample(settings)
    ]

    @jax.jit
    @jax.vmap
    def by_hand(arrays: Any) -> jax.Array:
        def step(carry: Any, _: None) -> Any:
            logits, state = carry
            loss, grad = jax.value_and_grad(lambda x: -plain.expected_return(x, **arrays))(logits)
            updates, state = optimizer.update(grad, state)
            return (optax.apply_updates(logits, updates), state), -loss

        logits = jnp.zeros_like(arrays["reward"])
        return lax.scan(step, (logits, optimizer.init(logits)), length=steps)[1]

    def ours() -> jax.Array:
        return jaxmdp.optimize_policy(work.mdp, optimizer, steps).history

    return Row(
        f"search: {steps:,} steps on {work.title}",
        [Contender("optimize_policy", ours, lambda history: history[:, -1])],
        [Contender("plain JAX", lambda: by_hand(arrays), lambda history: history[:, -1])],
        expected,
    )


_BETWEEN: dict[str, tuple[Any, ...]] = {
    "3": (garnets, 100_003, 3, 2, 2),
    "13": (garnets, 10_007, 13, 3, 3),
    "21": (garnets, 5003, 21, 6, 4),
    "400": (garnets, 23, 400, 3, 3),
    "one-maze": (mazes, 1, 40),
    "one-tiny": (garnets, 1, 5, 2, 3),
}

ROWS: dict[str, Callable[[Settings], Row]] = {
    **{f"solve/{name}": on(solve, *work) for name, work in MAIN.items()},
    **{f"shared/{name}": on(solve, one_model, name) for name in ("discount", "reward")},
    **{f"gradient/{name}": on(gradient, *work) for name, work in MAIN.items()},
    "gradient/policies": on(gradient, many_policies),
    **{f"sensitivity/{name}": on(sensitivity, *work) for name, work in MAIN.items()},
    "build": on(build, *MAIN["32"]),
    "search": search,
    **{f"between/{name}": on(solve, *work) for name, work in _BETWEEN.items()},
}
