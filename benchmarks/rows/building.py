"""Making, converting and drawing models, beside doing so by hand and then calling `MDP`.

What has no obvious rival is timed beside its last step, which is then a floor and not a peer.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.scipy.ndimage import map_coordinates

import jaxmdp
from benchmarks.peers import installed
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, keys
from jaxmdp import MDP, Grid, Successors, interop, plot, pomdp, problems

_STATES = {"small": 23, "large": 1100}
_ACTIONS, _BRANCHING = 3, 7
Pair = tuple[Callable[[], Any], Callable[[], Any]]


def _model(size: int) -> MDP:
    return problems.garnet(keys(1), size, _ACTIONS, _BRANCHING)


def _arrays(size: int) -> tuple[np.ndarray, np.ndarray]:
    mdp = _model(size)
    return np.asarray(mdp.transition), np.asarray(mdp.reward)


def garnet(size: int) -> Pair:
    @jax.jit
    def by_hand(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        order, weights, rewards = jax.random.split(key, 3)
        states = jax.lax.top_k(jax.random.uniform(order, (size, _ACTIONS, size)), _BRANCHING)[1]
        shares = jax.random.dirichlet(weights, jnp.ones(_BRANCHING), (size, _ACTIONS))
        rows = jnp.put_along_axis(
            jnp.zeros((size, _ACTIONS, size)), states, shares, 2, inplace=False
        )
        return rows, jax.random.uniform(rewards, (size, _ACTIONS))

    return lambda: _model(size), lambda: MDP(*by_hand(keys(1)), 0.99)


def dirichlet(size: int) -> Pair:
    key, reward = keys(1), _model(size).reward
    by_hand = jax.jit(lambda key: jax.random.dirichlet(key, jnp.ones(size), (size, _ACTIONS)))
    return lambda: problems.dirichlet(key, size, _ACTIONS), lambda: MDP(by_hand(key), reward, 0.99)


def stack(size: int) -> Pair:
    models = [_model(size)] * (10 + 10_000 // size)

    def by_hand() -> MDP:
        return MDP(
            np.stack([m.transition for m in models]), np.stack([m.reward for m in models]), 0.9
        )

    return lambda: jaxmdp.stack(models), by_hand


def build(size: int) -> Pair:
    size *= 100

    def step(stock: Any, order: Any, demand: Any) -> tuple[Any, Any, Any]:
        sold = jnp.minimum(stock + order, demand)
        return jnp.minimum(stock + order - sold, size - 1), 1 / _BRANCHING, sold - order / 2

    def tables() -> tuple[Successors, jax.Array]:
        state, chance, reward = step(*jnp.indices((size, _ACTIONS, _BRANCHING)))
        return Successors(state, jnp.full(state.shape, chance)), (chance * reward).sum(2)

    # Each compiles afresh, as it must for a function that may have changed.
    return (
        lambda: jaxmdp.build(step, size, _ACTIONS, _BRANCHING, 0.9),
        lambda: MDP(*jax.jit(lambda: tables())(), 0.9),
    )


def interpolate(size: int) -> Pair:
    axis, rng = np.linspace(0, 1, size), np.random.default_rng(0)
    values, points = (jnp.asarray(rng.random(shape)) for shape in ((size, size), (2, 100 * size)))

    def by_hand(values: jax.Array, points: jax.Array) -> jax.Array:
        return map_coordinates(values, [jnp.interp(x, axis, np.arange(size)) for x in points], 1)

    ours, theirs = jax.jit(Grid(axis, axis).interpolate), jax.jit(by_hand)
    return lambda: ours(values, points), lambda: theirs(values, points)


def belief_grid(size: int) -> Pair:
    """About `10 * size` beliefs over three states."""
    steps = round((20 * size) ** 0.5)

    def by_hand() -> np.ndarray:
        tails = [(steps, a, b) for a in range(steps + 1) for b in range(a + 1)]
        return -np.diff(tails, append=0) / steps

    return lambda: pomdp.belief_grid(3, steps), by_hand


def successors_from_dense(size: int) -> Pair:
    rows, by_hand = _model(size).transition, jax.jit(jax.lax.top_k, static_argnums=1)
    return (
        lambda: interop.successors_from_dense(rows),
        lambda: Successors(*by_hand(rows, int(np.count_nonzero(np.asarray(rows), -1).max()))[::-1]),
    )


def successors_to_dense(size: int) -> Pair:
    table = interop.successors_from_dense(_model(size).transition)

    @jax.jit
    def by_hand(table: Successors) -> jax.Array:
        state, action, _ = jnp.indices(table.next_state.shape)
        return (
            jnp.zeros((size, _ACTIONS, size))
            .at[state, action, table.next_state]
            .add(table.probability)
        )

    return lambda: interop.successors_to_dense(table), lambda: by_hand(table)


def successors_from_scipy(size: int) -> Pair:
    matrix = scipy.sparse.csr_array(_arrays(size)[0].reshape(-1, size))

    def by_hand() -> Successors:
        entries = matrix.tocoo()
        places = np.arange(matrix.nnz) - matrix.indptr[entries.row]
        tables = [np.zeros((matrix.shape[0], places.max() + 1), dtype) for dtype in "if"]
        for table, values in zip(tables, (entries.col, entries.data), strict=True):
            table[entries.row, places] = values
        return Successors(*(table.reshape(size, _ACTIONS, -1) for table in tables))

    return lambda: interop.successors_from_scipy(matrix), by_hand


def from_mdptoolbox(size: int) -> Pair:
    transition, reward = _arrays(size)
    given = np.ascontiguousarray(transition.swapaxes(0, 1))
    return (
        lambda: interop.from_mdptoolbox(given, reward, 0.9),
        lambda: MDP(given.swapaxes(0, 1), reward, 0.9),
    )


def successors_to_scipy(size: int) -> Pair:
    table = interop.successors_from_dense(_model(size).transition)

    def by_hand() -> Any:
        next_state, probability = (np.ravel(x) for x in jax.device_get(jax.tree.leaves(table)))
        starts = np.arange(0, probability.size + 1, _BRANCHING)
        return scipy.sparse.csr_array((probability, next_state, starts), (size * _ACTIONS, size))

    return lambda: interop.successors_to_scipy(table), by_hand


def from_quantecon(size: int) -> Pair:
    transition, reward = _arrays(size)
    ddp = SimpleNamespace(Q=transition, R=reward, beta=0.9, s_indices=None, a_indices=None)
    return lambda: interop.from_quantecon(ddp), lambda: MDP(ddp.Q, ddp.R, ddp.beta)


def reward_process(size: int) -> Pair:
    chain, reward = (array[:, 0].copy() for array in _arrays(size))
    return (
        lambda: jaxmdp.reward_process(chain, reward, 0.9),
        lambda: MDP(chain[:, None], reward, 0.9),
    )


def to_gymnasium(size: int) -> Pair:
    """A thousand steps."""
    (transition, reward), rng = _arrays(size), np.random.default_rng(0)
    environment = interop.to_gymnasium(_model(size))
    environment.reset(seed=0)

    def ours() -> None:
        for _ in range(1000):
            environment.step(0)

    def by_hand(state: int = 0, earned: float = 0) -> None:
        for _ in range(1000):
            earned, state = earned + reward[state, 0], rng.choice(size, p=transition[state, 0])

    return ours, by_hand


def from_rows(size: int) -> Pair:
    transition, reward = _arrays(size)
    rows = [
        (f"s{s}", f"a{a}", f"s{t}", float(transition[s, a, t]), float(reward[s, a]))
        for s, a, t in np.argwhere(transition)
    ]

    def by_hand() -> MDP:
        states, actions = (
            {x: i for i, x in enumerate(dict.fromkeys(row[k] for row in rows))} for k in (0, 1)
        )
        table, paid = np.zeros(transition.shape), np.zeros(reward.shape)
        for state, action, reached, chance, earned in rows:
            table[states[state], actions[action], states[reached]] += chance
            paid[states[state], actions[action]] += chance * earned
        return MDP(table, paid, 0.9)

    return lambda: interop.from_rows(rows, 0.9).mdp, by_hand


def _beside_mdp(make: Callable[[], Any]) -> Pair:
    mdp = getattr(made := make(), "mdp", made)
    arrays = jax.device_get((mdp.transition, mdp.reward))
    return make, lambda: MDP(*arrays, 0.9, terminal=mdp.terminal, action_mask=mdp.action_mask)


def _beside_drawing(draw: Callable[[], Any]) -> Pair:
    import matplotlib.pyplot as plt

    def run() -> None:
        figure = draw().figure
        figure.canvas.draw()
        plt.close(figure)

    return run, draw().figure.canvas.draw


def _from_gymnasium() -> Pair:
    import gymnasium

    return _beside_mdp(functools.partial(interop.from_gymnasium, gymnasium.make("Taxi-v4"), 0.9))


def _plots() -> dict[str, Callable[[], Pair]]:
    def gridworld() -> Callable[[], Any]:
        maze = problems.maze(keys(1), 20, 20)
        return functools.partial(plot.gridworld, maze, jaxmdp.solve(maze).values, shape=(20, 20))

    drawings = {
        "gridworld": gridworld,
        "learning_curves": lambda: functools.partial(plot.learning_curves, np.ones((256, 2000))),
        "transition_graph": lambda: functools.partial(plot.transition_graph, problems.river_swim()),
        "value_against_discount": lambda: functools.partial(
            plot.value_against_discount, problems.forest()
        ),
        "value_polytope": lambda: functools.partial(plot.value_polytope, problems.forest(2)),
    }
    return {name: lambda make=make: _beside_drawing(make()) for name, make in drawings.items()}


def _answers(result: Any) -> list[np.ndarray]:
    """The mean number of the next state, however the transitions are stored."""
    result = getattr(result, "transition", result)
    if isinstance(result, Successors):
        return [(result.probability * result.next_state).sum(-1)]
    return [result @ np.arange(result.shape[-1]) if result.ndim > 1 else result]


def _row(title: str, peer: str, make: Callable[[], Pair], checked: bool, _: Settings) -> Row:
    ours, theirs = make()
    answers = _answers if checked else lambda _: []
    expected = _answers(theirs()) if checked else []
    return Row(
        title, [Contender("jaxmdp", ours, answers)], [Contender(peer, theirs, answers)], expected
    )


_RANDOM = (garnet, dirichlet, *[to_gymnasium] * installed("gymnasium"))
_RIVALLED = (
    *_RANDOM,
    reward_process,
    stack,
    build,
    interpolate,
    belief_grid,
    successors_from_dense,
    successors_to_dense,
    successors_from_scipy,
    successors_to_scipy,
    from_mdptoolbox,
    from_quantecon,
    from_rows,
)
_MODELS: dict[str, Callable[[], Any]] = {
    **{
        name: getattr(problems, name)
        for name in (
            "forest",
            "gambler",
            "river_swim",
            "inventory",
            "bus_engine",
            "car_rental",
            "t_maze",
            "three_state",
            "student_reward_process",
            "student_decision_process",
        )
    },
    "bandit": lambda: problems.bandit(np.arange(10.0)),
    "maze": lambda: problems.maze(keys(1), 30, 30),
    "gridworld": lambda: problems.gridworld(["." * 30] * 29 + ["." * 29 + "G"]),
    "product_model": lambda: pomdp.product_model(problems.tiger(), np.zeros((3, 3)))[0],
}
_FLOORED = {name: functools.partial(_beside_mdp, make) for name, make in _MODELS.items()}
if installed("gymnasium"):
    _FLOORED["from_gymnasium"] = _from_gymnasium

ROWS = {
    f"making/{make.__name__}/{name}": functools.partial(
        _row,
        f"{make.__name__}: {name}",
        "by hand",
        functools.partial(make, size),
        make not in _RANDOM,
    )
    for make in _RIVALLED
    for name, size in _STATES.items()
}
ROWS |= {
    f"making/{name}": functools.partial(_row, name, "MDP alone", x, False)
    for name, x in _FLOORED.items()
}
if installed("matplotlib"):
    ROWS |= {
        f"plot/{name}": functools.partial(_row, f"plot.{name}", "drawing alone", make, False)
        for name, make in _plots().items()
    }
