"""Solve a gridworld and 2,000 random models, differentiate a value, and learn a policy."""

import jax
import numpy as np
import optax

import jaxmdp

LAYOUT = """
    S . . # G
    . # . # .
    . # . . .
    . . . X .
"""

print("1. A slippery gridworld: each step costs 1, and falling into X costs 20 more.\n")
world = jaxmdp.problems.gridworld(LAYOUT, discount=0.95, slip=0.2, exits={"G": 0, "X": -20})
solution = jaxmdp.solve(world)
cells = np.where(world.terminal, LAYOUT.split(), np.array(list("^>v<"))[solution.actions])
for arrows, values in zip(cells.reshape(4, 5), solution.values.reshape(4, 5), strict=True):
    print("  ", *arrows, "  ", *(f"{value:6.2f}" for value in values))
status = jaxmdp.Status(int(solution.status))
print(f"\n   {status.name}: no value is off by more than {solution.error_bound:.0e}.")

print("\n2. An exact derivative, straight through the solver.\n")
slope = jax.grad(lambda discount: jaxmdp.solve(world.replace(discount=discount)).values[0])(0.95)
print(f"   Raising the discount by 0.01 moves the start's value by about {slope / 100:.2f}.")

print("\n3. 2,000 random models with 10 states and 4 actions, solved in one call.\n")
keys = jax.random.split(jax.random.key(0), 2000)
models = jaxmdp.problems.garnet(keys, num_states=10, num_actions=4, branching=3, discount=0.9)
solutions = jaxmdp.solve(models)
best = solutions.values.mean(axis=1)
print(f"   {solutions.converged.sum():,} converged.")
print(f"   Optimal returns run from {best.min():.2f} to {best.max():.2f}.")

print("\n4. Gradient ascent on a softmax policy for each of the first 100.\n")
search = jaxmdp.optimize_policy(models[:100], optax.adam(0.1), steps=300)
for step in (0, 10, 50, 299):
    print(f"   mean return after {step:3} steps: {search.history[:, step].mean():.3f}")
print(f"   mean optimal return:         {best[:100].mean():.3f}")
