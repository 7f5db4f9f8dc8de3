import itertools
import runpy
from pathlib import Path

import jax
import numpy as np
import scipy.stats
from numpy.testing import assert_allclose

from tests import reference


def optimal_costs(mean_demand):
    """Two days of shelf life, with each unit handed out in turn."""
    chances = reference.distribution(scipy.stats.poisson.pmf(range(16), mean_demand))
    transition, cost = np.zeros((5, 5, 5, 5, 5)), np.zeros((5, 5, 5))
    for new, old, order, demand in itertools.product(range(5), range(5), range(5), range(16)):
        left = (["new"] * new + ["old"] * old)[demand:]
        paid = 3 * order + 5 * max(0, demand - new - old) + 2 * left.count("old")
        transition[new, old, order, order, left.count("new")] += chances[demand]
        cost[new, old, order] += chances[demand] * (paid + 0.1 * left.count("new"))
    return -reference.optimum(transition.reshape(25, 5, 25), -cost.reshape(25, 5), 0.99)


def test_a_small_shop():
    path = Path(__file__).parent.parent / "examples" / "perishable_inventory.py"
    with jax.numpy_dtype_promotion("standard"):
        solution, rules, slope = runpy.run_path(str(path))["main"](shelf_life=2, max_order=4)
    assert_allclose(solution.values, optimal_costs(4), rtol=1e-5)
    assert min(rules) >= optimal_costs(4)[0] * (1 - 1e-5)
    assert_allclose(slope, (optimal_costs(4.0001) - optimal_costs(3.9999))[0] / 2e-4, rtol=1e-4)
