"""Hidden state, beside the textbook algorithms in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.obvious import einsum
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, keys
from jaxmdp import pomdp, problems
from tests import pomdp_reference

_CHECKED = 8


def _model(settings: Settings, states: int, actions: int, seen: int) -> pomdp.POMDP:
    mdp = problems.garnet(keys(1), states, actions, min(states, 5), settings.discount)
    return pomdp.POMDP(mdp, np.random.default_rng(0).dirichlet([0.5] * seen, (actions, states)))


def _arrays(model: pomdp.POMDP) -> tuple[Array, Array, Array]:
    return model.mdp.transition, model.mdp.reward, model.observation


def _exact(model: pomdp.POMDP) -> list[np.ndarray]:
    transition, reward, observation = map(np.float64, _arrays(model))
    return [
        transition / transition.sum(2)[..., None],
        reward,
        observation / observation.sum(2)[..., None],
    ]


def _title(model: pomdp.POMDP) -> str:
    return f"{model.num_states} x {model.num_actions} x {model.num_observations}"


def filtering(settings: Settings, runs: int, steps: int, *sizes: int) -> Row:
    model, runs = _model(settings, *sizes), runs * settings.scale
    history = pomdp.simulate(
        keys(runs), model, np.full((sizes[2] + 1, sizes[1]), 1 / sizes[1]), steps
    )
    given = history.actions, history.observations

    def forward(gather: bool, model: pomdp.POMDP, actions: Array, seen: Array) -> Any:
        transition, _, observation = _arrays(model)

        def step(belief: Array, now: tuple[Array, Array]) -> tuple[Array, Any]:
            if gather:
                ahead = einsum("s,st->t", belief, transition[:, now[0]])
            else:
                ahead = einsum("s,sat->at", belief, transition)[now[0]]
            joint = ahead * observation[now[0], :, now[1]]
            return joint / joint.sum(), (joint / joint.sum(), jnp.log(joint.sum()))

        beliefs, terms = lax.scan(step, model.mdp.initial, (actions, seen))[1]
        return beliefs, terms.sum()

    def peer(name: str, gather: bool) -> Contender:
        run = jax.jit(jax.vmap(functools.partial(forward, gather), (None, 0, 0)))
        return Contender(name, lambda: run(model, *given), last_belief)

    def last_belief(result: Any) -> Array:
        return result[0][:, -1]

    (transition, _, observation), start = _exact(model), np.float64(model.mdp.initial)
    histories = zip(*(np.asarray(array[:_CHECKED]) for array in given), strict=True)
    return Row(
        f"filter: {_title(model)}, {runs:,} histories of {steps}",
        [Contender("filter_history", lambda: pomdp.filter_history(model, *given), last_belief)],
        [peer("plain JAX, all actions", False), peer("plain JAX, gathered", True)],
        [pomdp_reference.forward(transition, observation, start, *one)[0] for one in histories],
    )


def simulation(settings: Settings, runs: int, steps: int, *sizes: int) -> Row:
    """The error is that of a mean over the runs."""
    model, all_keys = _model(settings, *sizes), keys(runs * settings.scale)
    policy = jnp.asarray(np.random.default_rng(0).dirichlet([1] * sizes[1], sizes[2] + 1))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, None))
    def by_hand(key: Array, model: pomdp.POMDP, policy: Array) -> tuple[Array, ...]:
        moves, sights, choices = (x.cumsum(-1) for x in (*_arrays(model)[::2], policy))

        def draw(edges: Array, uniform: Array) -> Array:
            return (edges[:-1] <= uniform).sum()

        def step(carry: tuple[Array, Array], uniform: Array) -> tuple[Any, Any]:
            action = draw(choices[carry[1]], uniform[0])
            state = draw(moves[carry[0], action], uniform[1])
            seen = draw(sights[action, state], uniform[2])
            return (state, seen), (model.mdp.reward[carry[0], action], state, action, seen)

        uniforms = jax.random.uniform(key, (steps + 1, 3))
        start = draw(model.mdp.initial.cumsum(), uniforms[-1, 0]), jnp.asarray(sizes[2])
        return lax.scan(step, start, uniforms[:-1])[1]

    def mean_return(rewards: Array) -> list[float]:
        return [(np.asarray(rewards) @ 0.5 ** np.arange(steps)).mean()]

    action, memory, start = map(np.float64, pomdp.memoryless(policy))
    values = pomdp_reference.controller_values(*_exact(model), 0.5, action, memory)
    ours = functools.partial(pomdp.simulate, all_keys, model, policy, steps)
    theirs = functools.partial(by_hand, all_keys, model, policy)
    return Row(
        f"hidden simulate: {_title(model)}, {len(all_keys):,} histories of {steps}",
        [Contender("simulate", ours, lambda history: mean_return(history.rewards))],
        [Contender("plain JAX", theirs, lambda result: mean_return(result[0]))],
        [start @ values.mean(1)],
    )


def controller_gradient(settings: Settings, count: int, nodes: int, *sizes: int) -> Row:
    model, rng = _model(settings, *sizes), np.random.default_rng(0)
    count *= settings.scale if count > 1 else 1
    shapes = (sizes[1], (count, nodes)), (nodes, (count, nodes, sizes[2])), (nodes, count)
    given = [rng.dirichlet([1] * size, shape) for size, shape in shapes]
    controllers = pomdp.Controller(*map(jnp.asarray, given))

    def by_hand(model: pomdp.POMDP, controller: pomdp.Controller) -> Array:
        (transition, reward, observation), (action, memory, start) = _arrays(model), controller
        switch = einsum("ma,ato,mon->mant", action, observation, memory)
        paid = einsum("ma,sa->ms", action, reward).ravel()
        chain = einsum("sat,mant->msnt", transition, switch).reshape(len(paid), -1)
        values = jnp.linalg.solve(jnp.eye(len(paid)) - model.mdp.discount * chain, paid)
        return (jnp.outer(start, model.mdp.initial).ravel() * values).sum()

    def contender(name: str, function: Callable[..., Array]) -> Contender:
        run = jax.jit(jax.vmap(jax.value_and_grad(function, 1), (None, 0)))
        return Contender(name, lambda: run(model, controllers), lambda result: result[0])

    arrays = (*_exact(model), settings.discount)
    return Row(
        f"controller gradient: {_title(model)}, {count:,} x {nodes} nodes",
        [contender("expected_return", pomdp.expected_return)],
        [contender("plain JAX", by_hand)],
        [
            start @ pomdp_reference.controller_values(*arrays, action, memory).mean(1)
            for action, memory, start in zip(*(x[:_CHECKED] for x in given), strict=True)
        ],
    )


def belief_model(settings: Settings, count: int, *sizes: int) -> Row:
    """The answer is the mean belief that each belief and action lead to."""
    model = _model(settings, *sizes)
    beliefs = np.random.default_rng(0).dirichlet([1] * sizes[0], count)
    on_device = jnp.asarray(beliefs)

    def tables(beliefs: Any, transition: Any, observation: Any, einsum: Any) -> tuple[Any, Any]:
        joint = einsum("nat,ato->naot", einsum("ns,sat->nat", beliefs, transition), observation)
        following = joint / joint.sum(3)[..., None]
        return abs(following[..., None, :] - beliefs).sum(4).argmin(3), joint.sum(3)

    def means(next_state: Any, probability: Any) -> list[np.ndarray]:
        return list(np.einsum("nao,naos->nas", probability, beliefs[next_state]))

    @jax.jit
    def by_hand(beliefs: Array, model: pomdp.POMDP) -> tuple[Array, Array]:
        return tables(beliefs, *_arrays(model)[::2], einsum)

    ours = functools.partial(pomdp.belief_mdp, model, on_device)
    transition, _, observation = _exact(model)
    joint = np.einsum("ns,sat,ato->naot", beliefs[:_CHECKED], transition, observation)
    distances = abs((joint / joint.sum(3)[..., None])[..., None, :] - beliefs).sum(4)
    return Row(
        f"belief MDP: {_title(model)}, {count:,} beliefs",
        [Contender("belief_mdp", ours, lambda mdp: means(*jax.tree.leaves(mdp.transition)))],
        [Contender("plain JAX", lambda: by_hand(on_device, model), lambda pair: means(*pair))],
        means(distances.argmin(3), joint.sum(3)),
    )


@jax.jit
def _textbook_backups(model: pomdp.POMDP, beliefs: Array, rtol: float) -> Array:
    """Point-based backups from the worst reward, until the values settle. No upper bound."""
    (transition, reward, observation), discount = _arrays(model), model.mdp.discount
    joint = einsum("ns,sat,ato->naot", beliefs, transition, observation)
    rows = jnp.arange(len(beliefs))

    def backup(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        vectors, values, _ = carry
        scores = einsum("naot,kt->naok", joint, vectors)
        actions = (einsum("ns,sa->na", beliefs, reward) + discount * scores.max(3).sum(2)).argmax(1)
        future = (vectors[scores[rows, actions].argmax(2)] * observation[actions].mT).sum(1)
        new = (reward + discount * einsum("sat,nt->nsa", transition, future))[rows, :, actions]
        vectors = jnp.where(((new * beliefs).sum(1) > values)[:, None], new, vectors)
        return vectors, (vectors * beliefs).sum(1), values

    def rising(carry: tuple[Array, ...]) -> Array:
        return (carry[1] - carry[2]).max() > rtol * (1 - discount) * abs(carry[1]).max()

    worst = jnp.full(beliefs.shape, reward.min() / (1 - discount))
    return lax.while_loop(rising, backup, (worst, worst[:, 0], worst[:, 0] - jnp.inf))[1]


def point_based(model: pomdp.POMDP, title: str) -> Row:
    """The peer is given our beliefs. Errors are from its values when it runs until they stop."""
    beliefs, start = pomdp.solve(model).beliefs, model.num_states
    theirs = functools.partial(_textbook_backups, model, beliefs)
    return Row(
        f"point-based: {title}",
        [Contender("solve", lambda: pomdp.solve(model), lambda x: [x.value(model.mdp.initial)])],
        [Contender("plain JAX", lambda: theirs(1e-4), lambda values: values[start, None])],
        [np.float64(theirs(0.0)[start])],
    )


ROWS: dict[str, Callable[[Settings], Row]] = {
    "pomdp/filter/small": lambda settings: filtering(settings, 8192, 100, 8, 3, 4),
    "pomdp/filter/large": lambda settings: filtering(settings, 64, 200, 500, 4, 10),
    "pomdp/filter/many": lambda settings: filtering(settings, 300, 50, 500, 4, 10),
    "pomdp/simulate/small": lambda settings: simulation(settings, 8192, 100, 8, 3, 4),
    "pomdp/simulate/large": lambda settings: simulation(settings, 1024, 200, 300, 4, 6),
    "pomdp/controller/small": lambda settings: controller_gradient(settings, 16_384, 3, 4, 3, 3),
    "pomdp/controller/large": lambda settings: controller_gradient(settings, 1, 20, 100, 4, 8),
    "pomdp/beliefs/small": lambda settings: belief_model(settings, 500, 4, 3, 4),
    "pomdp/beliefs/large": lambda settings: belief_model(settings, 1000, 30, 3, 4),
    "pomdp/solve/small": lambda settings: point_based(problems.tiger(settings.discount), "tiger"),
    "pomdp/solve/large": lambda settings: point_based(_model(settings, 60, 5, 8), "60 x 5 x 8"),
}
