"""Regret on RiverSwim over many seeds: optimism against posterior sampling.

Each agent knows the rewards and learns the transitions. It plans, acts for a while, and repeats.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from jaxmdp import learning

STEPS_PER_PLAN = 50
river = jaxmdp.problems.river_swim(discount=0.99, small_reward=0.0005, large_reward=1)
size, reward = river.num_states, (river.transition * river.reward).sum(-1)


def optimistic(key, counts):
    """The best model within a confidence ball, which holds each row nine times in ten."""
    radius = jnp.sqrt(2 * np.log((2**size - 2) / 0.1) / jnp.maximum(counts.sum(-1), 1))
    estimate = learning.estimate_model(counts, reward, 0.99)
    return jaxmdp.solve_robust(estimate, radius, optimistic=True).actions


def posterior_sampling(key, counts):
    return jaxmdp.solve(learning.sample_model(key, counts, reward, 0.99, prior=1 / size)).actions


def all_knowing(key, counts):
    """Always swimming is optimal."""
    return jnp.ones(size, int)


def earnings(agent, seeds, plans):
    """The reward so far after each plan, for each seed."""

    def follow_plan(carry, key):
        state, counts = carry
        planning, acting = jax.random.split(key)
        path = jaxmdp.simulate(acting, river, agent(planning, counts), STEPS_PER_PLAN, state=state)
        counts = counts.at[path.states[:-1], path.actions, path.states[1:]].add(1)
        return (path.states[-1], counts), path.rewards.sum()

    def one_run(keys):
        return jax.lax.scan(follow_plan, (jnp.int32(1), jnp.zeros((size, 2, size))), keys)[1]

    keys = jax.random.split(jax.random.key(0), (seeds, plans))
    return np.cumsum(np.asarray(jax.jit(jax.vmap(one_run))(keys)), 1)


def regrets(seeds=256, plans=400):
    best = earnings(all_knowing, seeds, plans)
    agents = optimistic, posterior_sampling
    return {agent.__name__: best - earnings(agent, seeds, plans) for agent in agents}


if __name__ == "__main__":
    shown = np.array([10, 50, 100, 200, 400])
    print("Mean regret and its standard error\n")
    print(f"{'after step':20}", *(f"{step:13,}" for step in shown * STEPS_PER_PLAN))
    for name, regret in regrets().items():
        columns = regret[:, shown - 1].T
        print(f"{name:20}", *(f"{x.mean():7.1f} ±{x.std() / len(x) ** 0.5:4.1f}" for x in columns))
