"""Reward design: the smallest tolls and subsidies that keep a self-interested agent off a lawn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmdp

park = jaxmdp.problems.gridworld([".....", "S...G", "....."], discount=0.95)
lawn = np.isin(np.arange(15), [6, 7, 8])
optimizer = optax.adam(0.05)


def harm(tolls):
    """Steps on the lawn by an agent that does what is best for itself, plus a price on meddling."""
    tolled = park.replace(reward=park.reward - tolls[:, None])
    policy = jaxmdp.solve_soft(tolled, temperature=0.2).policy
    trampling = jaxmdp.occupancy(park, policy).sum(1) @ lawn
    return trampling + 0.05 * (tolls**2).sum(), trampling


@jax.jit
def redesign(tolls, state):
    grad, trampling = jax.grad(harm, has_aux=True)(tolls)
    updates, state = optimizer.update(grad, state)
    return optax.apply_updates(tolls, updates), state, trampling


tolls = jnp.zeros(15)
state, history = optimizer.init(tolls), []
for _ in range(200):
    tolls, state, trampling = redesign(tolls, state)
    history.append(float(trampling))

print(f"Steps on the lawn: {history[0]:.2f} without tolls, and {history[-1]:.2f} with these:")
print(np.asarray(tolls).reshape(3, 5).round(2))
