"""Tabulating a model from a function that describes one step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.successors import Successors
from jaxmdp.grid import Grid, corners, written
from jaxmdp.model import MDP, mean_rewards
from jaxmdp.probabilities import normalize

# How many successors are worked out at once. A CPU keeps their working arrays in its cache.
_CPU_CHUNK_ENTRIES = 2**17
_ACCELERATOR_CHUNK_ENTRIES = 2**24


def build(
    step: Callable[[Any, Any, Any], tuple[Any, Any, Any]],
    states: Any,
    actions: Any,
    outcomes: Any,
    discount: Any,
    *,
    initial: Any = None,
    terminal: Any = None,
    action_mask: Any = None,
    minimize: bool = False,
    outcome_rewards: bool = False,
) -> MDP:
    """A model with `Successors`, from a JAX function that describes one step.

    The function is called on a chunk of states at a time, so its working arrays stay small. The
    model is differentiable in whatever the function closes over.

    Args:
        step: Maps one `(state, action, outcome)` to `(next_state, probability, reward)`. The
            probabilities of the outcomes must sum to 1. A next state between the points of a
            continuous axis is shared between them linearly. One off the grid is an error, unless
            it has probability 0 or its action is unavailable. A reward of `-inf`, or a cost of
            `+inf`, makes the action unavailable.
        states: A `Grid`, or the one axis of one, such as a count.
        actions: A `Grid`, a count, or an array with an entry for each action.
        outcomes: The same for the random outcomes of a step.
        discount: The model's discount.
        initial: The start distribution, `[S]` or in the grid's shape. Uniform by default.
        terminal: A function of a state, or booleans shaped like `initial`.
        action_mask: A function of a state and an action, or `[S, A]` booleans. `step` never sees
            an action that this rules out, or a terminal state.
        minimize: Whether `step` gives costs.
        outcome_rewards: Whether to keep each outcome's reward, as `simulate` needs in order to
            pay it. Values depend only on the mean, which is all that is kept by default.

    >>> import jaxmdp
    >>> def bet(money, stake, won):
    ...     money = money + jnp.where(won == 1, stake, -stake)
    ...     return money, jnp.where(won == 1, 0.4, 0.6), money == 4
    >>> build(bet, states=5, actions=[1, 2], outcomes=2, discount=1,
    ...       terminal=lambda money: money % 4 == 0,
    ...       action_mask=lambda money, stake: (stake <= money) & (money + stake <= 4))
    MDP(5 states, 2 actions, 2 successors, discount 1, float32)
    """
    grid = states if isinstance(states, Grid) else Grid(states)
    actions, outcomes = _listed("actions", actions), _listed("outcomes", outcomes)
    rules = _Rules(step, grid, actions, outcomes, bool(minimize), outcome_rewards)
    shape = (grid.size, *rules.row_shape())
    require_room("Successors", (*shape, 2 + outcome_rewards), jnp.result_type(float))

    terminal, mask = _masks(rules, terminal, action_mask, shape[:2])
    # Not cached by function: what `step` reads from around it may have changed.
    mdp, good = jax.jit(lambda *masks: _model(rules, shape, *masks))(terminal, mask)
    if not inputs.is_traced(good) and (at := inputs.first(~good)) is not None:
        raise ValueError(_explain(rules, *at))
    # Fields given outside `jit` are checked, so their faults raise as usual.
    initial = _flat("initial", initial, grid)
    return mdp.replace(discount=discount, initial=initial, action_mask=mdp.action_mask)


class _Table(NamedTuple):
    next_state: Int[Array, "*rows K"]
    probability: Float[Array, "*rows K"]
    reward: Float[Array, "..."]
    forbidden: Bool[Array, "*rows"]
    good: Bool[Array, "*rows"]


@dataclasses.dataclass(frozen=True)
class _Rules:
    step: Callable[..., Any]
    grid: Grid
    actions: Any
    outcomes: Any
    minimize: bool
    outcome_rewards: bool

    def arguments(self, state: Any, action: Any) -> tuple[Any, Any]:
        return self.grid.point(state), _pick(self.actions, action)

    def results(self, state: Any, action: Any) -> tuple[Any, Array, Array]:
        """What `step` gives for each outcome of a numbered state and action."""

        def one(outcome: Any) -> tuple[Any, Array, Array]:
            result = self.step(*self.arguments(state, action), outcome)
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise ValueError("step must return (next_state, probability, reward).")
            numbers = _single("step's probability", result[1]), _single("step's reward", result[2])
            dtype = inputs.float_type(*numbers)
            return result[0], numbers[0].astype(dtype), numbers[1].astype(dtype)

        return jax.vmap(one)(self.outcomes)

    def row(self, state: Array, action: Array, used: Array) -> _Table:
        point, probability, reward = self.results(state, action)
        index, weight, inside = jax.vmap(lambda point: corners(self.grid, point))(point)
        if inside.ndim != 1:
            raise ValueError(f"step must return one next state, a point of {self.grid}.")
        shares, is_distribution = normalize(probability)
        mean, remainder, _ = mean_rewards(shares, reward)
        # A forbidden action is excused from having a distribution.
        ruinous = reward == (jnp.inf if self.minimize else -jnp.inf)
        forbidden = lanes.largest(ruinous & (probability != 0), 0) | ~lanes.largest(~ruinous, 0)
        forbidden &= used
        used &= ~forbidden
        lost = ~inside & (probability > 0)
        good = ~used | (is_distribution & jnp.isfinite(mean) & ~lanes.largest(lost, 0))
        # `solve_robust` may use any listed state, so an outcome off the grid repeats a real one.
        likeliest = shares.argmax()
        index = jnp.where(inside[:, None], index, index[likeliest])
        if self.outcome_rewards:
            reward = jnp.where(inside, reward, reward[likeliest])
            reward = jnp.broadcast_to(reward[:, None], weight.shape).ravel()
        else:
            reward = mean + remainder
        return _Table(
            jnp.where(lost[:, None], -1, index).ravel(),
            jnp.where(used, probability[:, None] * weight.astype(probability.dtype), 0).ravel(),
            jnp.where(used, reward, 0),
            forbidden,
            good,
        )

    def row_shape(self) -> tuple[int, int]:
        """The numbers of actions and of successors."""
        row = jax.eval_shape(lambda *row: self.row(*row), 0, 0, True)
        return len(jax.tree.leaves(self.actions)[0]), len(row.next_state)


def _listed(name: str, given: Any) -> Any:
    """Actions or outcomes, as arrays with an entry for each."""
    if isinstance(given, Grid):
        return given.points
    values = inputs.numbers(name, given)
    if values.ndim == 0:
        return jnp.arange(inputs.count(name, given))
    if not len(values):
        raise ValueError(f"{name} is empty.")
    return jnp.asarray(values)


def _pick(listed: Any, index: Any) -> Any:
    return jax.tree.map(lambda entries: entries[index], listed)


def _single(name: str, value: Any) -> Array:
    value = inputs.numbers(name, value)
    inputs.require_shape(name, value, (), hint="The function sees one case at a time.")
    return jnp.asarray(value)


def _flat(name: str, values: Any, grid: Grid) -> Any:
    if values is None:
        return None
    values = inputs.numbers(name, values)
    return values.ravel() if values.shape == grid.shape else values


def _masks(rules: _Rules, terminal: Any, mask: Any, shape: inputs.Shape) -> tuple[Array, Array]:
    def over(function: Callable[..., Any], *spaces: Any) -> Array:
        for axis in reversed(range(len(spaces))):
            function = jax.vmap(function, [0 if i == axis else None for i in range(len(spaces))])
        return jax.jit(function)(*spaces)

    if callable(terminal):
        terminal = over(terminal, rules.grid.points)
    if callable(mask):
        mask = over(mask, rules.grid.points, rules.actions)
    terminal = inputs.flags(
        "terminal", _flat("terminal", terminal, rules.grid), False, (), shape[:1]
    )
    return terminal, inputs.flags("action_mask", mask, True, (), shape)


def _model(rules: _Rules, shape: inputs.Shape, terminal: Array, mask: Array) -> tuple[MDP, Array]:
    """A model at discount 0, and which of its rows are good. Under `jit` no table is copied."""
    table = _tabulate(rules, mask & ~terminal[:, None], shape)
    transition, mask = Successors(table.next_state, table.probability), mask & ~table.forbidden
    options: dict[str, Any] = {"terminal": terminal, "action_mask": mask}
    return MDP(transition, table.reward, 0, minimize=rules.minimize, **options), table.good


def _tabulate(rules: _Rules, used: Bool[Array, "S A"], shape: inputs.Shape) -> _Table:
    num_states, num_actions, size = shape
    acts = lanes.largest(used, 1)
    some_state = acts.argmax()

    def rows(state: Array) -> _Table:
        # Unused rows borrow a used one's arguments. Theirs might give NaN, which derivatives keep.
        stand_in = jnp.where(acts[state], state, some_state)
        actions = jnp.where(used[stand_in], jnp.arange(num_actions), used[stand_in].argmax())
        return jax.vmap(rules.row, (None, 0, 0))(stand_in, actions, used[state])

    entries = _CPU_CHUNK_ENTRIES if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_ENTRIES
    chunk = max(1, entries // (num_actions * size))
    if chunk >= num_states:
        return jax.vmap(rows)(jnp.arange(num_states))

    @jax.checkpoint
    def rows_from(start: Array) -> _Table:
        return jax.vmap(rows)(start + jnp.arange(chunk))

    def add_chunk(table: _Table, start: Array) -> tuple[_Table, None]:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, table, rows_from(start)), None

    # A short last chunk overlaps the one before it.
    starts = jnp.arange(0, num_states, chunk).clip(None, num_states - chunk)
    row = jax.eval_shape(rows, starts[0])
    empty = jax.tree.map(lambda x: jnp.zeros((num_states, *x.shape), x.dtype), row)
    return lax.scan(add_chunk, empty, starts)[0]


def _explain(rules: _Rules, state: int, action: int) -> str:
    """What is wrong with a row, in the terms that `step` uses."""
    points, probability, reward = jax.device_get(rules.results(state, action))
    inside = np.asarray(jax.vmap(lambda point: corners(rules.grid, point).inside)(points))
    arguments = ", ".join(map(written, rules.arguments(state, action)))

    def call(at: inputs.Shape) -> str:
        return f"step({arguments}, {written(_pick(rules.outcomes, at))})"

    if not normalize(probability)[1]:
        if (at := inputs.first(~(probability >= -np.finfo(np.float32).eps))) is not None:
            return f"{call(at)} gives {probability[at]:g}, which is not a probability."
        return (
            f"The probabilities of step({arguments}, outcome) sum to {probability.sum():.7g}, not "
            "1. If a tail of outcomes was cut off, add its probability to the last one."
        )
    if (at := inputs.first(~inside & (probability > 0))) is not None:
        return (
            f"{call(at)} leads to {written(_pick(points, at))}, which is not on {rules.grid}. Clip "
            "it, widen the grid, or rule the action out with action_mask."
        )
    at = (int(np.where(probability > 0, np.abs(reward), 0).argmax()),)
    return (
        f"{call(at)} gives a reward of {reward[at]:g}, which must be finite. To rule the action "
        "out use action_mask, a reward of -inf or a cost of +inf."
    )
