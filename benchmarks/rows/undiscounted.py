"""Average reward, and total reward at discount 1."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

import jaxmdp
from benchmarks import peers
from benchmarks.plain import PRECISION
from benchmarks.timing import Contender
from benchmarks.workloads import (
    MAIN,
    Row,
    Settings,
    Workload,
    episodes,
    mazes,
    on,
    peak_memory,
    two_halves,
)
from tests import reference

_MAX_SWEEPS = 1000


def _backup(transition: Array, reward: Array, values: Array) -> Array:
    return reward + jnp.matmul(transition, values, precision=PRECISION)


def _policy_iteration(
    transition: Array, reward: Array, actions: Array, evaluate: Callable[..., Any]
) -> Array:
    """`evaluate` takes `I - P` and the rewards, and gives values to improve on and an answer."""
    states, identity = jnp.arange(len(reward)), jnp.eye(len(reward))

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        actions, _, _, steps = carry
        values, answer = evaluate(identity - transition[states, actions], reward[states, actions])
        q_values = _backup(transition, reward, values)
        margin = 32 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
        better = q_values.max(1) > q_values[states, actions] + margin
        return jnp.where(better, q_values.argmax(1), actions), answer, better.any(), steps + 1

    start = (actions, reward[:, 0], jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(lambda carry: carry[2] & (carry[3] < 30), improve, start)[1]


def _sweeps(transition: Array, reward: Array, relative: bool) -> tuple[Array, Array]:
    """Value iteration. Gives the values and their last change."""

    def sweep(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        values, _, steps = carry
        updated = _backup(transition, reward, values).max(1)
        return updated - relative * updated[0], updated - values, steps + 1

    def going(carry: tuple[Array, ...]) -> Array:
        values, change, steps = carry
        scale = jnp.abs(change if relative else values).max()
        return (jnp.ptp(change) > reference.RTOL[reward.dtype] * scale) & (steps < _MAX_SWEEPS)

    start = sweep((0 * reward[:, 0], reward[:, 0], jnp.int32(0)))
    return lax.while_loop(lambda carry: going(carry) | (carry[2] < 2), sweep, start)[:2]


def _gain_by_policies(transition: Array, reward: Array) -> Array:
    """Howard's method, which assumes one closed class."""

    def evaluate(matrix: Array, paid: Array) -> tuple[Array, Array]:
        found = jnp.linalg.solve(matrix.at[:, 0].set(1), paid)
        return found.at[0].set(0), jnp.full_like(found, found[0])

    return _policy_iteration(transition, reward, reward.argmax(1), evaluate)


def _total_by_policies(transition: Array, reward: Array) -> Array:
    """Starts from the values of acting at random, so that every policy ends."""
    random = jnp.linalg.solve(jnp.eye(len(reward)) - transition.mean(1), reward.mean(1))
    actions = _backup(transition, reward, random).argmax(1)
    return _policy_iteration(transition, reward, actions, lambda *x: (jnp.linalg.solve(*x),) * 2)


def _toolbox(members: list[dict[str, Any]], scale: float, kind: str, rtol: float) -> Contender:
    from mdptoolbox import mdp

    rows = [np.ascontiguousarray(m["transition"].swapaxes(0, 1)) for m in members]
    solvers: list[Any] = []

    def build(transition: np.ndarray, reward: np.ndarray) -> Any:
        if kind == "average":
            return mdp.RelativeValueIteration(transition, reward, rtol, _MAX_SWEEPS)
        with contextlib.redirect_stdout(None):  # it warns about discount 1 for each model
            return mdp.ValueIteration(transition, reward, 1, 10 * rtol, _MAX_SWEEPS)

    def prepare() -> None:
        solvers[:] = [build(x, m["reward"]) for x, m in zip(rows, members, strict=True)]

    def run() -> None:
        for solver in solvers:
            solver.run()

    def answers(_: None) -> list[Any]:
        return [np.full(s.S, s.average_reward) if kind == "average" else s.V for s in solvers]

    return Contender("pymdptoolbox vi", run, answers, scale, prepare)


def _near_one(member: dict[str, Any], power: int) -> np.ndarray:
    """The limit of `leak**power * values`, extrapolated from two small leaks."""
    near, far = (
        leak**power * reference.optimum(member["transition"], member["reward"], 1 - leak)
        for leak in (2.0**-22, 2.0**-21)
    )
    return 2 * near - far


def _row(
    title: str,
    work: Workload,
    solver: Callable[..., Any],
    field: str,
    plain: dict[str, Callable[[Array, Array], Array]],
    others: list[Contender],
    expected: list[np.ndarray],
) -> Row:
    mdp = work.mdp
    # Rows of terminal states are zero, as plain code at discount 1 needs them to be.
    transition = jnp.where(mdp.terminal[..., None, None], 0, mdp.transition)
    reward = work.arrays["reward"]
    mapped = work.each(lambda _, __, mdp: solver(mdp))

    def answers(solution: Any) -> Array:
        assert solution.converged.all()
        return getattr(solution, field).reshape(work.size, -1)

    def by_hand(name: str) -> Contender:
        function = work.each(lambda _, __, arrays: plain[name](*arrays))
        return Contender(f"plain JAX {name}", lambda: function(None, None, (transition, reward)))

    ours = [Contender(solver.__name__, lambda: solver(mdp), answers)]
    memory = peak_memory(mapped, None, None, mdp)
    contenders = [*map(by_hand, plain), *others]
    return Row(f"{title}: {work.title}", ours, contenders, expected, work.one_read, memory)


def average(work: Workload, settings: Settings) -> Row:
    members, rtol = work.sample(settings), reference.RTOL[work.mdp.dtype]
    scale, others = work.size / len(members), []
    if peers.installed("mdpsolver"):
        sample = [peers.Member(m["transition"], m["reward"], m["discount"], rtol) for m in members]
        others += peers.by_mdpsolver(sample, scale, "average")
    if peers.installed("mdptoolbox"):
        others.append(_toolbox(members, scale, "average", rtol))
    plain = {"pi": _gain_by_policies, "vi": lambda *model: _sweeps(*model, relative=True)[1]}
    expected = [_near_one(member, 1) for member in members]
    return _row("average", work, jaxmdp.solve_average, "gain", plain, others, expected)


def total(work: Workload, settings: Settings) -> Row:
    # The peers cannot give infinite values, so cells that are cut off from the goal become walls.
    mdp = work.mdp.replace(discount=1)
    work = work._replace(mdp=mdp.replace(terminal=mdp.terminal | _cut_off(mdp)))
    members, others = work.sample(settings), []
    if peers.installed("mdptoolbox"):
        rtol = reference.RTOL[mdp.dtype]
        others.append(_toolbox(members, work.size / len(members), "total", rtol))
    plain = {"pi": _total_by_policies, "vi": lambda *model: _sweeps(*model, relative=False)[0]}
    expected = [answer if answer.any() else None for answer in (_near_one(m, 0) for m in members)]
    return _row("discount 1", work, jaxmdp.solve, "values", plain, others, expected)


def _cut_off(mdp: jaxmdp.MDP) -> Array:
    return jnp.isinf(jaxmdp.solve(mdp).values)


ROWS: dict[str, Callable[[Settings], Row]] = {
    **{f"average/{name}": on(average, *MAIN[name]) for name in ("8", "32", "128", "large")},
    "average/slow": on(average, two_halves),
    "total/8": on(total, episodes, *MAIN["8"][1:]),
    "total/mazes": on(total, *MAIN["mazes"]),
    "total/one-maze": on(total, mazes, 1, 40),
}
