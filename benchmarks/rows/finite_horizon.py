"""Backward induction: the values and actions of every step."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmdp
from benchmarks import peers, plain
from benchmarks.timing import Contender
from benchmarks.workloads import MAIN, Row, Settings, Workload, garnets, on, peak_memory

HORIZON = 100


def _plain_jax(transition: jax.Array, reward: jax.Array, discount: jax.Array) -> Any:
    rows = lax.collapse(transition, 0, 2)

    def step(later: jax.Array, _: None) -> Any:
        ahead = jnp.matmul(rows, later, precision=plain.PRECISION)
        q_values = reward + discount * ahead.reshape(reward.shape)
        values = q_values.max(1)
        return values, (values, q_values.argmax(1))

    return lax.scan(step, jnp.zeros(len(reward)), length=HORIZON, reverse=True)[1]


def _first_values(member: dict[str, Any]) -> np.ndarray:
    values = np.zeros(len(member["reward"]))
    rows = member["transition"].reshape(-1, len(values))
    for _ in range(HORIZON):
        ahead = (rows @ values).reshape(len(values), -1)
        values = (member["reward"] + member["discount"] * ahead).max(1)
    return values


def _libraries(members: list[dict[str, Any]], scale: float) -> Iterator[Contender]:
    if peers.installed("quantecon"):
        from quantecon.markov import DiscreteDP, backward_induction

        models = [DiscreteDP(m["reward"], m["transition"], m["discount"]) for m in members]
        yield Contender(
            "quantecon",
            lambda: [backward_induction(dp, HORIZON)[0][0] for dp in models],
            scale=scale,
        )
    if peers.installed("mdptoolbox"):
        from mdptoolbox.mdp import FiniteHorizon

        solvers = [
            FiniteHorizon(
                m["transition"].swapaxes(0, 1).copy(), m["reward"], m["discount"], HORIZON
            )
            for m in members
        ]
        yield Contender(
            "pymdptoolbox",
            lambda: [solver.run() for solver in solvers],
            lambda _: [solver.V[:, 0] for solver in solvers],
            scale,
        )


def backward(work: Workload, settings: Settings) -> Row:
    mdp, arrays, members = work.mdp, work.arrays, work.sample(settings)

    def first_values(plan: jaxmdp.FiniteHorizonSolution) -> jax.Array:
        assert plan.converged.all()
        return plan.values[..., 0, :].reshape(work.size, -1)

    @work.each
    def mapped(_: None, __: None, mdp: jaxmdp.MDP) -> jaxmdp.FiniteHorizonSolution:
        return jaxmdp.solve_finite_horizon(mdp, HORIZON)

    @work.each
    def by_hand(_: None, __: None, arrays: Any) -> Any:
        return _plain_jax(arrays["transition"], arrays["reward"], arrays["discount"])

    return Row(
        f"{HORIZON} steps: {work.title}",
        [
            Contender(
                "solve_finite_horizon",
                lambda: jaxmdp.solve_finite_horizon(mdp, HORIZON),
                first_values,
            )
        ],
        [
            Contender("plain JAX", lambda: by_hand(None, None, arrays), lambda out: out[0][:, 0]),
            *_libraries(members, work.size / len(members)),
        ],
        [_first_values(member) for member in members],
        work.one_read,
        peak_memory(mapped, None, None, mdp),
    )


_WORK = {"8": (garnets, 16_384, 8, 4, 3), **{name: MAIN[name] for name in ("32", "large", "mazes")}}

ROWS: dict[str, Callable[[Settings], Row]] = {
    f"horizon/{name}": on(backward, *work) for name, work in _WORK.items()
}
