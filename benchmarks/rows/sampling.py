"""Simulation and learning. Samples are checked by how close their averages come to exact ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmdp
from benchmarks import peers
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, keys
from jaxmdp import chains, learning, problems
from tests import reference

_PEER_PATHS = 1024


def _expected_shares(matrix: np.ndarray, steps: int) -> np.ndarray:
    """The share of a path's states that each state makes up, from a uniform start."""
    mass, total = np.full(len(matrix), 1 / len(matrix)), np.zeros(len(matrix))
    for _ in range(steps + 1):
        mass, total = mass @ matrix, total + mass
    return total / (steps + 1)


def _shares(states: Any, size: int) -> list[np.ndarray]:
    return [np.bincount(np.ravel(states), minlength=size) / np.size(states)]


def simulation(settings: Settings, states: int, steps: int = 500) -> Row:
    runs = keys(2048 * settings.scale)
    mdp = problems.garnet(keys(1), states, 4, 5, settings.discount)
    policy = jaxmdp.softmax_policy(mdp, jax.random.normal(keys(1), (states, 4)))
    matrix = (np.float64(mdp.transition) * np.float64(policy)[..., None]).sum(1)

    @jax.jit
    def by_scan(runs: jax.Array, mdp: jaxmdp.MDP, policy: jax.Array) -> Any:
        log_policy, log_transition = jnp.log(policy), jnp.log(mdp.transition)

        def step(state: jax.Array, pair: jax.Array) -> Any:
            action = jax.random.categorical(pair[0], log_policy[state])
            next_state = jax.random.categorical(pair[1], log_transition[state, action])
            return next_state, (next_state, action, mdp.reward[state, action])

        def one(key: jax.Array) -> Any:
            pairs = jax.random.split(key, (steps + 1, 2))
            start = jax.random.categorical(pairs[0, 0], jnp.log(mdp.initial))
            return lax.scan(step, start, pairs[1:])[1]

        return jax.vmap(one)(runs)

    ours = Contender(
        "simulate",
        lambda: jaxmdp.simulate(runs, mdp, policy, steps),
        lambda trajectory: _shares(trajectory.states, states),
    )
    plain = Contender(
        "plain JAX", lambda: by_scan(runs, mdp, policy), lambda out: _shares(out[0], states)
    )
    title = f"simulate: {len(runs):,} x {steps} steps of {states} x 4"
    return Row(title, [ours], [plain], [_expected_shares(matrix, steps)])


def paths(settings: Settings, states: int, steps: int = 500) -> Row:
    runs = keys(2048 * settings.scale)
    matrix = problems.dirichlet(keys(1), states, 1).transition[:, 0]
    exact = reference.distribution(np.float64(matrix))

    def shares(paths: Any) -> list[np.ndarray]:
        return _shares(paths, states)

    if peers.installed("quantecon"):
        from quantecon import MarkovChain

        chain, rng = MarkovChain(exact), np.random.default_rng(0)
        peer = Contender(
            "quantecon",
            lambda: chain.simulate_indices(steps + 1, num_reps=_PEER_PATHS, random_state=rng),
            shares,
            len(runs) / _PEER_PATHS,
        )
    else:

        @jax.jit
        def by_scan(runs: jax.Array, matrix: jax.Array) -> jax.Array:
            def step(state: jax.Array, key: jax.Array) -> Any:
                return (jax.random.categorical(key, jnp.log(matrix)[state]),) * 2

            return jax.vmap(lambda key: lax.scan(step, 0, jax.random.split(key, steps))[1])(runs)

        peer = Contender("plain JAX", lambda: by_scan(runs, matrix), shares)
    ours = Contender("sample_paths", lambda: chains.sample_paths(runs, matrix, steps), shares)
    title = f"paths: {len(runs):,} x {steps} steps of {states:,} states"
    return Row(title, [ours], [peer], [_expected_shares(exact, steps)])


def q_learning(settings: Settings, steps: int = 10_000, discount: float = 0.5) -> Row:
    """The discount is low, so that an answer can be checked after so few steps."""
    runs, mdp = keys(256 * settings.scale), problems.garnet(keys(1), 16, 4, 5, discount)
    transition, reward = reference.distribution(np.float64(mdp.transition)), np.float64(mdp.reward)

    if peers.installed("mdptoolbox"):
        from mdptoolbox.mdp import QLearning

        def by_toolbox() -> list[Any]:
            learner = QLearning(transition.swapaxes(0, 1), reward, discount, n_iter=steps)
            learner.run()
            return [learner.V]

        peer = Contender("pymdptoolbox", by_toolbox, scale=len(runs))
    else:

        @jax.jit
        @jax.vmap
        def by_scan(key: jax.Array) -> jax.Array:
            def step(carry: Any, three: jax.Array) -> Any:
                q, state = carry
                random = jax.random.randint(three[0], (), 0, mdp.num_actions)
                action = jnp.where(jax.random.bernoulli(three[1], 0.3), random, q[state].argmax())
                reached = jax.random.categorical(three[2], jnp.log(mdp.transition)[state, action])
                error = mdp.reward[state, action] + discount * q[reached].max() - q[state, action]
                return (q.at[state, action].add(0.1 * error), reached), None

            start = jnp.zeros_like(mdp.reward), 0
            return lax.scan(step, start, jax.random.split(key, (steps, 3)))[0][0].max(1)

        peer = Contender("plain JAX", lambda: by_scan(runs))
    ours = Contender(
        "q_learning",
        lambda: learning.q_learning(runs, mdp, steps, epsilon=0.3, episode_length=100),
        lambda learned: learned.q_values.max(-1),
    )
    title = f"Q-learning: {len(runs):,} x {steps:,} steps of 16 x 4"
    return Row(title, [ours], [peer], [reference.optimum(transition, reward, discount)])


ROWS: dict[str, Callable[[Settings], Row]] = {
    "simulate/8": lambda settings: simulation(settings, 8),
    "simulate/64": lambda settings: simulation(settings, 64),
    "paths/8": lambda settings: paths(settings, 8),
    "paths/1000": lambda settings: paths(settings, 1000),
    "q-learning": q_learning,
}
