"""The scripts in `examples/` run, and reach the right answers."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from jaxmdp import problems
from tests import reference
from tests.soft_reference import soft_optimum

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion")]


def run(name, run_name=None):
    """The variables that an example ends with."""
    path = Path(__file__).parent.parent / "examples" / f"{name}.py"
    return runpy.run_path(str(path), run_name=run_name)


def test_natural_gradient():
    missing = run("natural_gradient")["missing"]
    assert missing["natural"][:, -1].max() < np.median(missing["plain"][:, -1])


def test_inverse_rl():
    example = run("inverse_rl")
    assert_allclose(example["learner"], example["expert"], atol=1e-2)


def test_reward_design():
    example = run("reward_design")
    assert example["history"][-1] < 0.1 < 2 < example["history"][0]
    assert (np.asarray(example["tolls"])[example["lawn"]] > 0).all()


def test_discount_sensitivity():
    example = run("discount_sensitivity")
    model = np.asarray(example["forest"].transition), np.asarray(example["forest"].reward)
    for age, threshold in zip(example["ages"], example["thresholds"], strict=True):
        wait, cut = reference.q_values(*model, threshold, reference.optimum(*model, threshold))[age]
        assert_allclose(wait, cut, rtol=1e-5)


def test_the_estimate_maximises_the_likelihood_and_its_errors_are_the_curvature(float64):
    example = run("bus_engine", "__main__")
    costs, errors, counts = example["costs"], example["errors"], np.asarray(example["counts"])
    assert (np.abs(costs - list(example["TRUE_COSTS"].values())) < 3 * errors).all()

    transition = np.asarray(problems.bus_engine().transition)

    def loss(shift):
        replacement, maintenance = costs + shift
        cost = np.stack([maintenance * np.arange(90) / 1000, np.full(90, replacement)], 1)
        return -(counts * soft_optimum(transition, -cost, 0.9999, 1)[1]).sum()

    steps = 1e-3 * np.eye(2)
    gradient = [(loss(x) - loss(-x)) / 2e-3 for x in steps]
    hessian = [
        [loss(x + y) - loss(x - y) - loss(y - x) + loss(-x - y) for x in steps] for y in steps
    ]
    covariance = np.linalg.inv(np.array(hessian) / 4e-6)
    assert_allclose(example["loss"], loss(0), rtol=1e-5)
    assert (np.abs(covariance @ gradient) < 1e-3 * errors).all()
    assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=1e-4)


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
    solution, rules, slope = run("perishable_inventory")["main"](shelf_life=2, max_order=4)
    assert_allclose(solution.values, optimal_costs(4), rtol=1e-5)
    assert min(rules) >= optimal_costs(4)[0] * (1 - 1e-5)
    assert_allclose(slope, (optimal_costs(4.0001) - optimal_costs(3.9999))[0] / 2e-4, rtol=1e-4)


def test_a_controller_learns_to_read_the_sign():
    _, returns = run("memory_controller")["train"](length=1, restarts=2, steps=100)
    optimal = 4 * 0.95**2 - 0.1
    assert optimal - 0.05 < returns.max() <= optimal


def test_both_agents_learn_to_swim_and_sampling_learns_sooner():
    regrets = run("river_swim_regret")["regrets"](seeds=16, plans=100)
    optimistic, sampling = (regret.mean(0) for regret in regrets.values())
    assert sampling[-1] < optimistic[-1]
    for regret in (optimistic, sampling):
        assert regret[-1] - regret[-26] < regret[24] / 2
