"""How patient a forester must be to let a forest grow, from derivatives in the discount."""

import jax
import numpy as np

import jaxmdp

forest = jaxmdp.problems.forest(num_states=6)
ages = np.arange(1, 5)


@jax.jit
@jax.vmap
@jax.value_and_grad
def case_for_waiting(discount, age):
    """How much better it is to wait than to cut, and how fast that grows with the discount."""
    wait, cut = jaxmdp.solve(forest.replace(discount=discount)).advantages[age]
    return wait - cut


print("    age", *(f"{age:16}" for age in ages))
for discount in (0.3, 0.6, 0.9):
    leads = zip(*case_for_waiting(np.full(4, discount), ages), strict=True)
    cells = (f"{'wait' if lead > 0 else 'cut'} ({slope:+6.2f})" for lead, slope in leads)
    print(f"at {discount:.2f}", *(f"{cell:>16}" for cell in cells))

# Newton's method finds the discount at which the best action changes.
thresholds = np.full(4, 0.9)
for _ in range(10):
    lead, slope = map(np.asarray, case_for_waiting(thresholds, ages))
    thresholds -= lead / slope
print("wait from", *(f"{threshold:14.4f}  " for threshold in thresholds))
