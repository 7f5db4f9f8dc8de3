"""Learning a table one step at a time, from a single stream of experience."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmdp import inputs, policy_checks
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.transitions.sampling import Behaviour, Dynamics, Lottery, entry, tickets
from jaxmdp.inputs import nan_unless
from jaxmdp.keys import as_keys, over_keys
from jaxmdp.model import MDP, require_model, signed
from jaxmdp.policy_checks import checked_policy
from jaxmdp.simulation import Step, outcome

# The default learning rate has to fall even at discount 1.
_MAX_HORIZON = 100


class Learned(NamedTuple):
    """The end of a run of Q-learning or SARSA.

    Attributes:
        q_values: The table. Unavailable actions get `-inf`, or `+inf` for costs.
        visits: How often each action was taken in each state.
        rewards: What each step paid, or cost.
    """

    q_values: Float[Array, "*runs S A"]
    visits: Int[Array, "*runs S A"]
    rewards: Float[Array, "*runs steps"]


class _Moment(NamedTuple):
    """What a learner is given at each step."""

    state: Int[Array, ""]
    fresh: Bool[Array, ""]  # whether an episode starts here
    take: Callable[[Array], Step]
    tickets: Array  # two, for choosing actions
    learning_rate: Callable[[Array], Array]  # given the number of earlier updates
    setting: Float[Array, ""]  # epsilon or lambda


class _Plan(NamedTuple):
    """Settings are scalars, or hold a value for each step."""

    learning_rate: Array | None
    setting: Array
    episode_length: Array


def td_lambda(
    key: PRNGKeyArray,
    mdp: MDP,
    policy: Any,
    steps: int,
    *,
    lambda_: Any = 0.0,
    learning_rate: Any = None,
    episode_length: int | None = None,
    values: Any = None,
) -> Float[Array, "*runs S"]:
    """Estimates `jaxmdp.evaluate` by true online TD(lambda) (van Seijen and Sutton, 2014).

    `lambda_` is in `[0, 1]`, and `values`, `[S]`, is the table to start from. The other arguments
    are as for `q_learning`.
    """
    key, steps, plan = _prepare(key, mdp, steps, learning_rate, "lambda_", lambda_, episode_length)
    values = _table(mdp, "values", values, ~mdp.terminal)
    return _evaluate(key, (mdp, checked_policy(mdp, policy), values), plan, steps)


def q_learning(
    key: PRNGKeyArray,
    mdp: MDP,
    steps: int,
    *,
    epsilon: Any = 0.1,
    learning_rate: Any = None,
    episode_length: int | None = None,
    q_values: Any = None,
) -> Learned:
    """Learns the optimal Q-values while acting epsilon-greedily (Watkins, 1989).

    Args:
        key: A key, or an array with one for each run.
        mdp: A model or a batch of them. Each episode starts from `mdp.initial`.
        steps: The number of steps, over all episodes.
        epsilon: The chance of a uniformly random action: a scalar, or `[steps]` for a schedule.
        learning_rate: In `[0, 1]`: a scalar or `[steps]`. By default an entry that has had `n`
            updates uses `H / (H + n)`, where `H` is `1 / (1 - discount)`, but at most 100.
        episode_length: Truncates longer episodes. By default only a terminal state ends one.
        q_values: `[S, A]`, the table to start from. Zeros by default.
    """
    key, steps, plan = _prepare(key, mdp, steps, learning_rate, "epsilon", epsilon, episode_length)
    return _control(key, (mdp, _table(mdp, "q_values", q_values, mdp._used)), plan, steps, False)


def sarsa(
    key: PRNGKeyArray,
    mdp: MDP,
    steps: int,
    *,
    epsilon: Any = 0.1,
    learning_rate: Any = None,
    episode_length: int | None = None,
    q_values: Any = None,
) -> Learned:
    """Like `q_learning`, but learns the Q-values of its own policy, exploration included."""
    key, steps, plan = _prepare(key, mdp, steps, learning_rate, "epsilon", epsilon, episode_length)
    return _control(key, (mdp, _table(mdp, "q_values", q_values, mdp._used)), plan, steps, True)


def _prepare(
    key: PRNGKeyArray, mdp: MDP, steps: int, rate: Any, name: str, setting: Any, length: int | None
) -> tuple[PRNGKeyArray, int, _Plan]:
    require_model(mdp)
    key, steps = as_keys(key, mdp.batch_shape), inputs.count("steps", steps)
    require_room("rewards", (*key.shape, steps), mdp.dtype)
    require_room("tables", (*key.shape, mdp.num_states, mdp.num_actions), mdp.dtype)
    if steps > np.iinfo(np.int32).max:
        raise ValueError(f"steps is {steps}, but must be below 2**31. Continue from the result.")

    def schedule(name: str, value: Any) -> Array:
        return inputs.on_device(name, inputs.bounded(name, value, 0, 1, [(), (steps,)]), mdp.dtype)

    length = steps if length is None else min(steps, inputs.count("episode_length", length))
    rate = None if rate is None else schedule("learning_rate", rate)
    return key, steps, _Plan(rate, schedule(name, setting), jnp.int32(length))


def _table(mdp: MDP, name: str, table: Any, used: Array) -> Array:
    """A starting table, with 0 in the entries that are never updated."""
    table = np.zeros(used.shape) if table is None else inputs.numbers(name, table)
    inputs.require_shape(name, table, used.shape)
    with jax.ensure_compile_time_eval():
        return inputs.bounded(name, jnp.where(used, inputs.on_device(name, table, mdp.dtype), 0))


def _interact(
    key: PRNGKeyArray,
    mdp: MDP,
    plan: _Plan,
    steps: int,
    learn: Callable[[Any, _Moment], tuple[Any, Step]],
    memory: Any,
) -> tuple[Any, Float[Array, "steps"], Bool[Array, ""]]:
    """Runs one episode after another. Gives what was learned, the rewards, and if all was valid."""
    dynamics, starts = Dynamics.of(mdp.transition, mdp.terminal), Lottery.of(mdp.initial)
    horizon = 1 / jnp.maximum(1 - mdp.discount, 1 / _MAX_HORIZON)

    def advance(carry: tuple[Any, Array, Array], time: Array) -> tuple[Any, Array]:
        memory, state, age = carry
        drawn = tickets(jax.random.fold_in(key, time), 4)
        state = jnp.where(age == 0, starts.draw(drawn[0]), state)
        rate, setting, _ = jax.tree.map(lambda x: entry(x, time) if x.ndim else x, plan)

        def take(action: Array) -> Step:
            return outcome(
                mdp, state, action, dynamics.draw(drawn[1], state, action), jnp.array(True)
            )

        def learning_rate(updates: Array) -> Array:
            return horizon / (horizon + updates.astype(mdp.dtype)) if rate is None else rate

        moment = _Moment(state, age == 0, take, drawn[2:], learning_rate, setting)
        memory, step = learn(memory, moment)
        age = jnp.where(step.terminated | (age + 1 == plan.episode_length), 0, age + 1)
        return (memory, step.state, age), step.reward

    start = memory, jnp.int32(0), jnp.int32(0)
    (memory, _, _), rewards = lax.scan(advance, start, jnp.arange(steps, dtype=jnp.int32))
    in_range = [((x >= 0) & (x <= 1)).all() for x in jax.tree.leaves(plan[:2])]
    return memory, rewards, jnp.stack([mdp._valid, *in_range]).all()


@functools.partial(jax.jit, static_argnums=3)
def _evaluate(key: PRNGKeyArray, model: tuple[MDP, Array, Array], plan: _Plan, steps: int) -> Array:
    def one(key: PRNGKeyArray, _: object, model: tuple[MDP, Array, Array]) -> Array:
        mdp, policy, start = model
        policy, good = policy_checks.clean(policy, mdp.terminal, mdp.available)
        behaviour = Behaviour.of(jnp.where(good.all(), policy, 0))

        def learn(memory: tuple[Array, ...], now: _Moment) -> tuple[tuple[Array, ...], Step]:
            values, visits, traces, foreseen = memory
            step = now.take(behaviour.draw(now.tickets[0], now.state))
            value, next_value = entry(values, now.state), entry(values, step.state)
            here = jnp.arange(mdp.num_states, dtype=jnp.int32) == now.state
            rate = now.learning_rate(entry(visits, now.state))
            traces *= jnp.where(now.fresh, 0, mdp.discount * now.setting)
            traces = jnp.where(here, traces + rate * (1 - traces), traces)
            # Earlier states were promised the value foreseen here, which has since been updated.
            foreseen = jnp.where(now.fresh, value, foreseen)
            error = step.reward + step.discount * next_value - foreseen
            values += error * traces - jnp.where(here, rate * (value - foreseen), 0)
            return (values, visits + here.astype(jnp.int32), traces, next_value), step

        memory = start, jnp.zeros(start.shape, jnp.int32), jnp.zeros_like(start), start[0]
        (values, *_), _, valid = _interact(key, mdp, plan, steps, learn, memory)
        return values * nan_unless(valid & good.all() & jnp.isfinite(start).all())

    return over_keys(one, len(model[0].batch_shape), key, None, model)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _control(
    key: PRNGKeyArray, model: tuple[MDP, Array], plan: _Plan, steps: int, on_policy: bool
) -> Learned:
    def one(key: PRNGKeyArray, _: object, model: tuple[MDP, Array]) -> Learned:
        mdp, start = model
        available = mdp.available

        def choose(table: Array, state: Array, epsilon: Array, ticket: Array) -> Array:
            """An epsilon-greedy action, with ties broken at random."""
            row, allowed = entry(table, state), entry(available, state)
            best = allowed & (row == lanes.largest(row, 0))
            greedy, uniform = (x.astype(mdp.dtype) for x in (best, allowed))
            greedy, uniform = greedy / lanes.total(greedy, 0), uniform / lanes.total(uniform, 0)
            return Lottery.of((1 - epsilon) * greedy + epsilon * uniform).draw(ticket)

        def learn(memory: tuple[Array, ...], now: _Moment) -> tuple[tuple[Array, ...], Step]:
            table, visits, planned = memory
            action = choose(table, now.state, now.setting, now.tickets[0])
            action = jnp.where(now.fresh, action, planned) if on_policy else action
            step = now.take(action)
            if on_policy:
                planned = choose(table, step.state, now.setting, now.tickets[1])
                future = entry(table, step.state, planned)
            else:
                future = lanes.largest(entry(table, step.state), 0)
            at = now.state, action
            error = signed(mdp, step.reward) + step.discount * future - entry(table, *at)
            table = table.at[at].add(now.learning_rate(entry(visits, *at)) * error)
            return (table, visits.at[at].add(1), planned), step

        table = jnp.where(available, signed(mdp, start), -jnp.inf)
        memory = table, jnp.zeros(table.shape, jnp.int32), jnp.int32(0)
        (table, visits, _), rewards, valid = _interact(key, mdp, plan, steps, learn, memory)
        valid &= jnp.isfinite(start).all()
        visits = jnp.where(valid & mdp._used, visits, 0)
        return Learned(signed(mdp, table) * nan_unless(valid), visits, rewards * nan_unless(valid))

    return over_keys(one, len(model[0].batch_shape), key, None, model)
