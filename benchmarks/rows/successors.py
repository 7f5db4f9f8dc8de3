"""One large model with few successors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax import lax

import jaxmdp
from benchmarks import peers
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, peak_memory
from jaxmdp import MDP, Successors
from jaxmdp.core.transitions.one_model import absorbing
from tests.reference import RTOL

# mdpsolver's methods take minutes between them on the large maze.
_MAX_MDPSOLVER_DISCOUNT = 0.99


@jax.jit
def _value_iteration(
    table: Successors, reward: jax.Array, discount: float, error: float
) -> jax.Array:
    """Sweeps until the span of the change proves the error, and adds the midpoint correction."""
    horizon = discount / (1 - discount)

    def sweep(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ahead = (table.probability * carry[0][table.next_state]).sum(2)
        values = (reward + discount * ahead).max(1)
        return values, values - carry[0]

    start = sweep((0 * reward[:, 0],) * 2)
    values, change = lax.while_loop(lambda x: horizon * jnp.ptp(x[1]) > 2 * error, sweep, start)
    return values + horizon * (change.min() + change.max()) / 2


def _optimum(
    rows: scipy.sparse.csr_array, reward: np.ndarray, discount: float, actions: np.ndarray
) -> np.ndarray:
    """Float64 policy iteration from `actions`, which factors a chain only if it mixes slowly."""
    states = np.arange(len(reward))
    while True:
        chain = rows[states * reward.shape[1] + actions]
        matrix, paid = (
            scipy.sparse.eye_array(len(states)) - discount * chain,
            reward[states, actions],
        )
        values, failed = scipy.sparse.linalg.gmres(matrix, paid, rtol=1e-13, maxiter=3)
        if failed:
            values = scipy.sparse.linalg.spsolve(matrix.tocsc(), paid)
        q_values = reward + discount * (rows @ values).reshape(reward.shape)
        if (q_values.max(1) - values).max() < 1e-11 * (1 - discount) * np.abs(values).max() + 1e-11:
            return values
        actions = q_values.argmax(1)


def _solve(title: str, mdp: MDP, discount: float) -> Row:
    table = absorbing(mdp.transition, mdp.terminal)
    reward = jnp.where(mdp.terminal[:, None], 0, mdp.reward)
    weights = np.float64(table.probability)
    weights /= weights.sum(2, keepdims=True)
    starts = np.arange(0, weights.size + 1, weights.shape[2], dtype=np.int32)
    rows = scipy.sparse.csr_array(
        (weights.ravel(), np.array(table.next_state).ravel(), starts), (reward.size, mdp.num_states)
    )
    rows.sum_duplicates()

    def values(solution: jaxmdp.Solution) -> jax.Array:
        assert solution.converged
        return solution.values[None]

    start = jaxmdp.solve(mdp).actions
    best = _optimum(rows, np.float64(reward), discount, np.asarray(start))
    jax.clear_caches()  # so that the first timed call compiles
    error = RTOL[mdp.dtype] * np.abs(best).max()
    others = [
        Contender("plain JAX", lambda: _value_iteration(table, reward, discount, error)[None])
    ]
    libraries = peers.solvers([peers.Member(rows, np.float64(reward), discount, error)], 1)
    quick = discount <= _MAX_MDPSOLVER_DISCOUNT
    others += [peer for peer in libraries if quick or not peer.name.startswith("mdpsolver")]
    return Row(
        f"successors: {title}, discount {discount}",
        [Contender("solve", lambda: jaxmdp.solve(mdp), values)],
        others,
        [best],
        memory=peak_memory(jax.jit(jaxmdp.solve), mdp),
    )


def random_rows(num_states: int) -> Row:
    rng, shape = np.random.default_rng(0), (num_states, 5, 20)
    weights = rng.standard_exponential(shape, np.float32)
    weights /= weights.sum(2, keepdims=True)
    table = Successors(rng.integers(num_states, size=shape, dtype=np.int32), weights)
    return _solve(f"{num_states:,} x 5, 20 random", MDP(table, rng.random(shape[:2]), 0.9), 0.9)


def maze(side: int, discount: float) -> Row:
    mdp = jaxmdp.problems.maze(jax.random.key(1), side, side, discount, sparse=True)
    return _solve(f"maze of {side} x {side}", mdp, discount)


ROWS: dict[str, Callable[[Settings], Row]] = {
    "successors/random": lambda settings: random_rows(100_000 * min(settings.scale, 10)),
    "successors/maze": lambda settings: maze(300, 0.999),
    "successors/small-maze": lambda settings: maze(40, settings.discount),
}
