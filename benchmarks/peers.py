"""Other MDP libraries, each with its fast methods. Those not installed are skipped."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from benchmarks.timing import Contender

# Peers that take nested lists or rewards per transition are not given more entries than this.
_MAX_LIST_ENTRIES = 12_000_000
_MAX_JAXDP_ENTRIES = 100_000_000


class Member(NamedTuple):
    """One model in float64, with terminal states absorbing, and the absolute error allowed."""

    transition: Any  # `[S, A, S]`, or a sparse matrix with a row for each state and action
    reward: np.ndarray
    discount: float
    tolerance: float

    @property
    def sparse(self) -> bool:
        return scipy.sparse.issparse(self.transition)


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _quantecon(members: Sequence[Member], scale: float) -> Iterator[Contender]:
    from quantecon.markov import DiscreteDP

    def build(m: Member) -> Any:
        if not m.sparse:
            return DiscreteDP(m.reward, m.transition, m.discount)
        pairs = np.indices(m.reward.shape).reshape(2, -1)
        return DiscreteDP(m.reward.ravel(), m.transition, m.discount, *pairs)

    models = [(build(m), m.tolerance) for m in members]
    # Policy iteration cycles on ties, and the other method stops early on its default limit.
    # A single factorisation of a large random chain would take hours.
    for method, limit in (("pi", 30), ("mpi", 10**6))[members[0].sparse :]:

        def run(method: str = method, limit: int = limit) -> list[np.ndarray]:
            return [dp.solve(method, epsilon=2 * tol, max_iter=limit).v for dp, tol in models]

        yield Contender(f"quantecon {method}", run, scale=scale)


def by_mdpsolver(
    members: Sequence[Member], scale: float, criterion: str = "discounted"
) -> Iterator[Contender]:
    import mdpsolver

    def arguments(m: Member) -> dict[str, Any]:
        rows = scipy.sparse.lil_array(m.transition.reshape(m.reward.size, -1))
        return {
            "discount": m.discount,
            "rewards": m.reward.tolist(),
            "tranMatProbs": rows.data.reshape(m.reward.shape).tolist(),
            "tranMatColumns": rows.rows.reshape(m.reward.shape).tolist(),
        }

    if sum((m.transition != 0).sum() for m in members) > _MAX_LIST_ENTRIES:
        return
    inputs = [arguments(m) for m in members]
    models: list[Any] = []

    def prepare() -> None:
        # A model that has been solved starts from its answer.
        models[:] = [mdpsolver.model() for _ in inputs]
        for model, given in zip(models, inputs, strict=True):
            model.mdp(**given)

    def answers(_: None) -> list[np.ndarray]:
        values = [np.array(model.getValueVector()) for model in models]
        if criterion == "discounted":
            return values
        # It reports relative values only, which one backup turns into the gain.
        pairs = zip(members, values, strict=True)
        return [(m.reward + m.transition @ v).max(1) - v for m, v in pairs]

    for method in ("mpi", "vi"):
        for parallel in (False, True):

            def run(method: str = method, parallel: bool = parallel) -> None:
                for model, member in zip(models, members, strict=True):
                    model.solve(
                        method,
                        member.tolerance,
                        criterion=criterion,
                        parallel=parallel,
                        makeFinalCheck=False,
                    )

            name = f"mdpsolver {method}{' parallel' * parallel}"
            yield Contender(name, run, answers, scale, prepare)


def _pymdptoolbox(members: Sequence[Member], scale: float) -> Iterator[Contender]:
    from mdptoolbox.mdp import PolicyIteration

    solvers: list[Any] = []
    rows = [np.ascontiguousarray(m.transition.swapaxes(0, 1)) for m in members]

    def prepare() -> None:
        solvers[:] = [
            PolicyIteration(transition, m.reward, m.discount, max_iter=30)
            for transition, m in zip(rows, members, strict=True)
        ]

    def run() -> None:
        for solver in solvers:
            solver.run()

    yield Contender("pymdptoolbox pi", run, lambda _: [s.V for s in solvers], scale, prepare)


def _jaxdp(members: Sequence[Member], scale: float) -> Iterator[Contender]:
    import chex
    import jaxdp

    if sum(m.transition.size for m in members) > _MAX_JAXDP_ENTRIES:
        return
    transition = jnp.asarray(np.array([m.transition.transpose(1, 2, 0) for m in members]))
    reward = jnp.asarray(np.array([m.reward.T for m in members]))
    reward = jnp.broadcast_to(reward[..., None], transition.shape)
    discount, tolerance = (jnp.array([m[field] for m in members]) for field in (2, 3))

    @jax.jit
    @jax.vmap
    def solve(transition: Any, reward: Any, discount: Any, tolerance: Any) -> Any:
        states = jnp.ones(transition.shape[-1])
        mdp = jaxdp.MDP(transition=transition, reward=reward, initial=states, terminal=0 * states)
        planner = jaxdp.planning.PolicyIteration(gamma=discount)

        def step(carry: Any) -> Any:
            state = planner.update(mdp, carry[0])
            return state, jnp.abs(state.v_val - carry[0].v_val).max(), carry[2] + 1

        start = planner.init(mdp, jaxdp.greedy_map.v(mdp, 0 * states, discount))
        going = lambda carry: (carry[1] > tolerance) & (carry[2] < 30)  # noqa: E731
        return jax.lax.while_loop(going, step, (start, jnp.inf, 0))[0].v_val

    def run() -> Any:
        chex.disable_asserts()  # its value checks cannot be traced
        return solve(transition, reward, discount, tolerance)

    yield Contender("jaxdp pi", run, scale=scale)


_SPARSE_SOLVERS = {"quantecon": _quantecon, "mdpsolver": by_mdpsolver}
_SOLVERS = _SPARSE_SOLVERS | {"mdptoolbox": _pymdptoolbox, "jaxdp": _jaxdp}


def solvers(members: Sequence[Member], scale: float) -> list[Contender]:
    known = _SPARSE_SOLVERS if members[0].sparse else _SOLVERS
    found = [make for module, make in known.items() if installed(module)]
    return [contender for make in found for contender in make(members, scale)]
