"""Gridworlds. State `row * width + column` is a cell, and the actions are up, right, down, left."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.successors import Successors, Transition, probabilities
from jaxmdp.model import MDP
from jaxmdp.problems.random import model_keys

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_TURNS = (0, 1, -1)  # straight on, and a slip to either side
_FLOOR, _WALL, _START = ".", "#", "S"


def gridworld(
    layout: str | Sequence[str],
    discount: Any = 0.99,
    *,
    slip: Any = 0.0,
    step_reward: Any = -1.0,
    exits: Mapping[str, Any] | None = None,
    sparse: bool = False,
) -> MDP:
    """A gridworld from a text map.

    Moving into a wall or off the map leaves the agent where it is. Walls keep their state numbers,
    as terminal states that are never entered, so `values.reshape(height, width)` is the map.

    Args:
        layout: Rows of `.` (floor), `#` (wall), `S` (start) and exits, as lines or a list. Spaces
            and blank lines are ignored. Without an `S`, episodes start on any floor cell.
        discount: The model's discount.
        slip: The probability of moving at a right angle to the action, half to each side.
        step_reward: Paid on every step.
        exits: The characters that end an episode, each with an extra reward for entering it.
            By default `{"G": 0.0}`.
        sparse: Whether to store the transitions as `Successors`, as a large map needs.

    >>> import jaxmdp
    >>> mdp = gridworld(["S#G", "..."], discount=0.5)
    >>> print(jaxmdp.solve(mdp).values.reshape(2, 3))
    [[-1.875  0.     0.   ]
     [-1.75  -1.5   -1.   ]]
    """
    exits = {"G": 0.0} if exits is None else exits
    if not isinstance(exits, Mapping):
        raise TypeError(
            f"exits is {exits!r}, but must map characters to rewards, as in {{'G': 1}}."
        )
    inputs.scalar("step_reward", step_reward)
    for symbol in exits:
        if len(symbol) != 1 or symbol.isspace() or symbol in (_FLOOR, _WALL, _START):
            raise ValueError(f"exits has {symbol!r}. Use one character other than '.', '#' or 'S'.")
    cells = _read_map(layout, {_FLOOR, _WALL, _START, *exits})
    inputs.scalar("slip", slip, 0, 1)
    require_room("transition", _table_shape(cells.size, sparse), jnp.result_type(float))
    start = cells == (_START if _START in cells else _FLOOR)
    if not start.any():
        raise ValueError("layout has no cell to start from. Add an 'S' or a '.'.")

    transition = _moves(cells == _WALL, slip, sparse)
    reward = jnp.full((cells.size, len(MOVES)), step_reward, transition.dtype)
    if inputs.is_traced(exits) or any(exits.values()):
        bonus = sum(
            jnp.where(cells.ravel() == symbol, 1.0 * value, 0) for symbol, value in exits.items()
        )
        entered = transition.next_state if sparse else np.arange(cells.size)[None, None]
        reward = reward[..., None] + jnp.asarray(bonus)[entered]
    terminal = np.isin(cells, [_WALL, *exits]).ravel()
    return MDP(transition, reward, discount, initial=start.ravel() / start.sum(), terminal=terminal)


def _read_map(layout: str | Sequence[str], symbols: set[str]) -> np.ndarray:
    lines = layout.splitlines() if isinstance(layout, str) else layout
    rows = [row for line in lines if (row := "".join("".join(line).split()))]
    if not rows:
        raise ValueError("layout is empty.")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"layout row {number} has {len(row)} cells, but row 0 has {len(rows[0])}. Spaces "
                "are ignored: write floor as '.'."
            )
        for column, symbol in enumerate(row):
            if symbol not in symbols:
                raise ValueError(
                    f"layout has {symbol!r} at row {number}, column {column}. Known cells are "
                    f"{sorted(symbols)}; name other exits in exits."
                )
    return np.array([list(row) for row in rows])


def maze(
    key: PRNGKeyArray,
    height: int,
    width: int,
    discount: Any = 0.99,
    *,
    wall_probability: Any = 0.2,
    slip: Any = 0.2,
    sparse: bool = False,
) -> MDP:
    """A `gridworld` with random walls, from the top left to the bottom right at -1 a step.

    Walls are independent, so they may cut cells off from the goal, the start included. An array
    of keys gives a batch. `sparse` stores the transitions as `Successors`, as a large maze needs.
    """
    height, width = inputs.count("height", height), inputs.count("width", width)
    inputs.scalar("wall_probability", wall_probability, 0, 1)
    inputs.scalar("slip", slip, 0, 1)
    size = height * width
    keys = model_keys(key, _table_shape(size, sparse))
    transition, terminal = _random_mazes(keys, (height, width), sparse, wall_probability, slip)
    reward = np.full(probabilities(transition).shape[:-1], -1, transition.dtype)
    return MDP(transition, reward, discount, initial=np.arange(size) == 0, terminal=terminal)


def _table_shape(num_states: int, sparse: bool) -> inputs.Shape:
    return num_states, len(MOVES), len(_TURNS) if sparse else num_states


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_mazes(
    keys: PRNGKeyArray, shape: inputs.Shape, sparse: bool, wall_probability: Array, slip: Array
) -> tuple[Transition, Array]:
    def one(key: PRNGKeyArray) -> tuple[Transition, Array]:
        walls = jax.random.bernoulli(key, jnp.asarray(wall_probability, float), shape)
        walls = walls.at[0, 0].set(False).at[-1, -1].set(False)
        possible = inputs.nan_unless((wall_probability >= 0) & (wall_probability <= 1))
        return _moves(walls, slip * possible, sparse), walls.at[-1, -1].set(True).ravel()

    return over_batch(one, keys.ndim)(keys)


@functools.partial(jax.jit, static_argnums=2)
def _moves(walls: Bool[Array, "H W"], slip: Array, sparse: bool) -> Any:
    states = jnp.arange(walls.size, dtype=jnp.int32)
    cells = jnp.stack(jnp.unravel_index(states, walls.shape))
    rows, columns = cells[..., None] + MOVES.T[:, None].astype(np.int32)
    neighbours = jnp.ravel_multi_index((rows, columns), walls.shape, mode="clip")
    targets = jnp.where(walls.ravel()[neighbours], states[:, None], neighbours)
    reached = [jnp.roll(targets, turn, axis=1) for turn in _TURNS]
    chances = [1.0 - slip, slip / 2, slip / 2]
    if sparse:
        next_state = jnp.stack(reached, -1)
        return Successors(next_state, jnp.broadcast_to(jnp.array(chances, float), next_state.shape))
    return sum(
        chance * jax.nn.one_hot(target, walls.size)
        for chance, target in zip(chances, reached, strict=True)
    )
