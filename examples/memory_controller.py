"""Learning, by exact gradients, a controller that remembers the sign in a T-maze."""

import jax
import numpy as np
import optax

import jaxmdp
from jaxmdp import pomdp

DISCOUNT = 0.95


def train(length=2, nodes=6, restarts=8, steps=200):
    """The best controller from several random starts, and the return from each start."""
    maze = jaxmdp.problems.t_maze(length, DISCOUNT)
    shapes = (nodes, maze.num_actions), (nodes, maze.num_observations, nodes), (nodes,)
    rng = np.random.default_rng(0)
    starts = pomdp.Controller(*(rng.normal(size=(restarts, *shape)) for shape in shapes))

    def search(params):
        mdp, logits = pomdp.product_model(maze, params)
        result = jaxmdp.optimize_policy(mdp, optax.adam(0.1), steps, logits=logits, params=params)
        return pomdp.softmax_controller(maze, result.params), result.history[-1]

    controllers, returns = jax.device_get(jax.jit(jax.vmap(search))(starts))
    return jax.tree.map(lambda array: array[returns.argmax()], controllers), returns


if __name__ == "__main__":
    length = 2
    controller, returns = train(length)
    print(f"Guessing earns {(4 - 0.1) / 2 * DISCOUNT**length:.2f}")
    print(f"Reading the sign earns {4 * DISCOUNT ** (length + 1) - 0.1:.2f}")
    print("The searches found", *(f"{value:.2f}" for value in np.sort(returns)))
    maze = jaxmdp.problems.t_maze(length, DISCOUNT)
    history = pomdp.simulate(jax.random.split(jax.random.key(0), 4), maze, controller, 8)
    for states, actions, active in zip(
        history.states, history.actions, history.active, strict=True
    ):
        print(f"Sign {'NS'[states[0]]}:", *("NESW"[action] for action in actions[active]))
