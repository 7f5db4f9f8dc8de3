"""How much to order each day of a product that keeps for five days: 161,051 states.

The state counts the units of each age, newest first. Customers take the newest, an order arrives
the next morning, and what is left after its last day is thrown away. The best policy is compared
with the best rule that looks only at the total stock.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import poisson

import jaxmdp

UNIT_COST, SHORTAGE_COST, WASTE_COST, HOLDING_COST = 3.0, 5.0, 2.0, 0.1
MEAN_DEMAND, MAX_DEMAND = 4.0, 15


def shop(shelf, mean_demand):
    chances = poisson.pmf(jnp.arange(MAX_DEMAND + 1.0), mean_demand)
    chances = chances / chances.sum()

    def day(stock, order, demand):
        left, unmet = [], demand
        for units in stock:
            left.append(jnp.maximum(units - unmet, 0))
            unmet = jnp.maximum(unmet - units, 0)
        *kept, wasted = left
        cost = UNIT_COST * order + SHORTAGE_COST * unmet + WASTE_COST * wasted
        return (order, *kept), chances[demand], cost + HOLDING_COST * sum(kept)

    empty = np.arange(shelf.size) == 0
    return jaxmdp.build(
        day, shelf, shelf.shape[0], MAX_DEMAND + 1, discount=0.99, initial=empty, minimize=True
    )


def main(shelf_life=5, max_order=10):
    shelf = jaxmdp.Grid(*[max_order + 1] * shelf_life)

    def lowest_cost(mean_demand):
        mdp = shop(shelf, mean_demand)
        solution = jaxmdp.solve(mdp)
        return solution.values[0], (mdp, solution)

    slope, (mdp, solution) = jax.jit(jax.grad(lowest_cost, has_aux=True))(MEAN_DEMAND)
    print(mdp, solution, sep="\n")

    orders = np.reshape(solution.actions, shelf.shape)
    print("\nUnits to order, with 0, 1, 2, ... units in stock that are all")
    for age in range(shelf_life):
        print(f"  {age} days old:", np.moveaxis(orders, age, -1)[(0,) * (shelf_life - 1)])

    total = np.sum(shelf.points, 0)
    rules = [np.clip(level - total, 0, max_order) for level in range(2 * max_order)]
    costs = [float(jaxmdp.expected_return(mdp, rule)) for rule in rules]
    print(f"\nDiscounted cost from an empty shelf: {solution.values[0]:.2f}")
    print(f"Topping up to {np.argmin(costs)} units, the best such rule: {min(costs):.2f}")
    print(f"Cost of one more unit of daily demand: {slope:.2f}")
    return solution, costs, slope


if __name__ == "__main__":
    main()
