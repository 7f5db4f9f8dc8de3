"""Plain against natural policy gradient, at the same learning rate, on 1,000 random models."""

import jax
import numpy as np
import optax

import jaxmdp

keys = jax.random.split(jax.random.key(0), 1000)
models = jaxmdp.problems.garnet(keys, num_states=10, num_actions=4, branching=3, discount=0.9)
best = np.asarray(jaxmdp.solve(models).values).mean(axis=1, keepdims=True)

shown = [0, 3, 10, 30, 99]
print("Share of the optimal return still missing\n")
print(f"{'after step':16}", *(f"{step:8}" for step in shown))
missing = {}
for name in ("plain", "natural"):
    result = jaxmdp.optimize_policy(models, optax.sgd(10.0), steps=100, natural=name == "natural")
    missing[name] = np.maximum(1 - np.asarray(result.history) / best, 0)
    for summary in (np.median, np.max):
        row = summary(missing[name][:, shown], axis=0)
        print(f"{name:8}{summary.__name__:8}", *(f"{share:8.0e}" for share in row))
