"""Maximum-entropy inverse RL: find rewards whose soft optimum behaves as an expert does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmdp

world = jaxmdp.problems.gridworld(["S....", ".....", "....G"], discount=0.95, slip=0.1)
mud = np.array([[0, 0, 0, 0, 0], [0, 1, 1, 1, 0], [0, 1, 0, 0, 0]]).ravel()
optimizer = optax.adam(0.1)


def behaviour(cell_costs):
    """The log-policy and the visits of a soft-optimal agent that pays for each cell it leaves."""
    model = world.replace(reward=jnp.where(world.terminal, 0, -cell_costs))
    solution = jaxmdp.solve_soft(model, temperature=1.0)
    return solution.log_policy, jaxmdp.occupancy(model, solution.policy)


@jax.jit
def learn(costs, state, observed):
    """A step up the likelihood of the `observed` visits to each state and action."""

    def loss(costs):
        log_policy, visits = behaviour(costs)
        return -(observed * log_policy).sum(), visits

    grad, visits = jax.grad(loss, has_aux=True)(costs)
    updates, state = optimizer.update(grad, state)
    return optax.apply_updates(costs, updates), state, visits


_, expert = jax.jit(behaviour)(2.0 + 3 * mud)
costs = jnp.full(15, 3.0, world.dtype)
state = optimizer.init(costs)
for _ in range(500):
    costs, state, learner = learn(costs, state, expert)

for title, table in [
    ("The expert's visits", np.asarray(expert).sum(1)),
    ("The learner's visits", np.asarray(learner).sum(1)),
    ("Learned costs (5 in the mud and 2 elsewhere)", np.where(world.terminal, 0, costs)),
]:
    print(f"{title}\n{table.reshape(3, 5).round(2)}\n")
