import dataclasses
import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, Status, solve_constrained
from tests import constrained_reference, models, reference

STATES, ACTIONS, BUDGETS = 18, 3, 3  # enough states for sweeps
DISCOUNTS = (0.0, 0.9, 0.99, 0.9999)


class Case:
    """A problem whose budgets are what `policy` spends, until a twist changes them."""

    def __init__(self, rng, family, discount, twist):
        self.transition, self.reward = map(np.float32, family(rng, STATES, ACTIONS))
        self.discount, self.twist = discount, twist
        self.initial = np.eye(STATES)[0] if rng.random() < 0.5 else np.full(STATES, 1 / STATES)
        self.terminal, self.mask = np.zeros(STATES, bool), np.ones((STATES, ACTIONS), bool)
        self.costs = rng.random((BUDGETS, STATES, ACTIONS), np.float32)
        self.policy = rng.dirichlet(np.ones(ACTIONS), STATES)
        self.factors = np.ones(BUDGETS)
        twist(self)
        self.budgets = np.float32(self.factors * self.spent(self.policy))

    @property
    def used(self):
        return self.mask & ~self.terminal[:, None]

    def visits(self, policy):
        model = self.transition, self.discount, self.initial
        return constrained_reference.occupancy(*model, policy, self.terminal)

    def spent(self, policy, size=lambda costs: costs):
        return (size(self.costs) * self.visits(policy))[:, self.used].sum(1)

    def optimum(self):
        model = self.transition, self.reward, self.discount, self.initial
        # HiGHS needs room for the rounding of the budgets, and cannot price a cost of 1e9.
        budgets = self.budgets + 1e-7 * np.abs(np.float64(self.budgets))
        used = self.used & (self.costs[0] < 1e9) & (self.reward > -1e9)
        return constrained_reference.optimum(*model, self.costs, budgets, used)


def several(case):
    pass


def one(case):
    case.factors[1:] = np.inf


def slack(case):
    case.costs += 0.1
    case.factors[:] = 20


def redundant(case):
    case.costs[1] = 2 * case.costs[0]


def equality(case):
    case.costs[1] = -case.costs[0]


def ties(case):
    case.transition[:, 1] = case.transition[:, 0]
    case.reward, case.costs = np.round(2 * case.reward), np.ceil(2 * case.costs)


def reward_is_a_cost(case):
    case.costs[0] = case.reward


def no_reward(case):
    case.reward[:] = 0


def zero_budget(case):
    case.costs[0, :, :2] = case.policy[:, 2] = 0
    case.factors[1:] = 1.001


def masked(case):
    case.mask[::2, 1], case.terminal[-1] = False, True
    case.policy[~case.mask], case.costs[:, ~case.used] = 0, np.nan


def prohibitive(case):
    case.reward[0, 2], case.costs[0, 1, 2], case.policy[:2, 2] = -1e9, 1e9, 0


def rescaled(case):
    case.costs *= np.float32([1e-4, 1, 1e4])[:, None, None]


def infeasible(case):
    case.costs[1] = 1 - case.costs[0]
    case.factors[0] = 0.99


TWISTS = [
    *(several, one, slack, redundant, equality, ties, reward_is_a_cost, no_reward),
    *(zero_budget, masked, prohibitive, rescaled, infeasible),
]


def run(cases, limit=1000, **changes):
    """Every call compiles to the same program."""

    def stacked(name):
        return changes.get(name, np.array([getattr(case, name) for case in cases]))

    masks = {"terminal": stacked("terminal"), "action_mask": stacked("mask")}
    fields = map(stacked, ("transition", "reward", "discount"))
    mdp = MDP(*fields, initial=stacked("initial"), **masks)
    return jax.device_get(traced_solve(mdp, stacked("costs"), stacked("budgets"), limit))


@jax.jit
def traced_solve(mdp, costs, budgets, limit):
    return solve_constrained(mdp, costs, budgets, max_iterations=limit)


@pytest.fixture(scope="module")
def cases():
    rng, discounts = np.random.default_rng(0), itertools.cycle(DISCOUNTS)
    combinations = itertools.product(TWISTS, models.FAMILIES)
    return [Case(rng, family, next(discounts), twist) for twist, family in combinations]


@pytest.fixture(scope="module")
def solved(cases):
    solution = run(cases)

    def with_twist(twist):
        indices = [index for index, case in enumerate(cases) if case.twist is twist]
        return [(cases[i], jax.tree.map(lambda leaf, i=i: leaf[i], solution)) for i in indices]

    return with_twist


@pytest.mark.parametrize("twist", TWISTS[:-1])
def test_the_policy_meets_the_budgets_and_matches_the_linear_programme(solved, twist):
    for case, solution in solved(twist):
        assert solution.converged
        assert_allclose(solution.policy.sum(1), 1, rtol=1e-6)
        assert (solution.policy >= 0).all()
        assert not solution.policy[~case.mask].any()

        spent, size = case.spent(solution.policy), case.spent(solution.policy, np.abs)
        assert (spent <= case.budgets + 1e-5 * size).all()
        assert (np.abs(spent - solution.expected_costs) <= 1e-5 * size).all()
        earned = case.visits(solution.policy) * case.reward
        tolerance = 2e-5 * np.abs(earned).sum()
        assert_allclose(float(solution.expected_return), earned.sum(), rtol=0, atol=tolerance)
        assert_allclose(earned.sum(), case.optimum()[0], rtol=0, atol=tolerance)


@pytest.mark.parametrize("twist", [several, one, masked])
def test_multipliers_match_the_linear_programme(solved, twist):
    for case, solution in solved(twist):
        expected = np.zeros(BUDGETS)
        expected[np.isfinite(case.budgets)] = case.optimum()[1]
        assert_allclose(solution.multipliers, expected, rtol=1e-3, atol=1e-4)


def test_slack_budgets_cost_one_solve(solved):
    for _, solution in solved(slack):
        assert solution.iterations == 1
        assert_array_equal(solution.multipliers, 0)
        assert_array_equal(np.count_nonzero(solution.policy, 1), 1)


def test_the_multipliers_prove_that_no_policy_fits(solved):
    for case, solution in solved(infeasible):
        assert solution.status == Status.INFEASIBLE
        assert solution.expected_return == -np.inf
        assert_allclose(case.spent(solution.policy), solution.expected_costs, rtol=1e-5)
        priced = np.tensordot(np.float64(solution.multipliers), case.costs, 1)
        least = -case.initial @ reference.optimum(case.transition, -priced, case.discount)
        assert least > solution.multipliers @ case.budgets


def test_a_search_that_is_cut_short_says_so(cases):
    whole, short = run(cases), run(cases, limit=3)
    assert_array_equal(short.status[whole.iterations > 3] == Status.CONVERGED, False)
    assert (short.status == Status.MAX_ITERATIONS).any()
    assert_array_equal(short.iterations, np.minimum(whole.iterations, 3))
    assert_allclose(short.policy.sum(2), 1, rtol=1e-6)


def test_traced_bad_input_spoils_only_its_own_member(cases):
    costs, budgets = (np.array([getattr(x, name) for x in cases]) for name in ("costs", "budgets"))
    costs[0, 0, 0, 0], budgets[1, 2] = np.inf, np.nan
    good, bad = run(cases), run(cases, costs=costs, budgets=budgets)
    assert_array_equal(bad.status[:2], Status.INVALID)
    assert all(np.isnan(result[:2]).all() for result in dataclasses.astuple(bad)[:4])
    assert_array_equal(bad.status[2:], good.status[2:])
    assert_allclose(bad.expected_return[2:], good.expected_return[2:], rtol=1e-5)


@pytest.mark.slow
def test_costs_in_float64_with_derivatives_of_both_orders(rng, float64):
    """Moves every input along a line."""
    transition, _ = models.sparse(rng, 6, 3, successors=4)
    start = (transition, rng.random((6, 3, 6)), 0.9, np.full(6, 1 / 6), rng.random((2, 6, 3)))
    start += (np.array([4.2, 4.4]),)
    ends = [part * rng.uniform(0.9, 1.1, np.shape(part)) for part in start]
    ends[0], ends[3] = reference.distribution(ends[0]), reference.distribution(ends[3])

    def problem(x):
        return [part + x * (end - part) for part, end in zip(start, ends, strict=True)]

    def value(x):
        *fields, initial, costs, budgets = problem(x)
        solution = solve_constrained(MDP(*fields, initial=initial, minimize=True), costs, budgets)
        return solution.expected_return, solution

    def results(x):
        slope, solution = jax.grad(value, has_aux=True)(x)
        return (solution.expected_return, slope, solution.policy, solution.multipliers), solution

    step = 1e-5
    along = jax.jit(lambda x: jax.jvp(results, (x,), (1.0,), has_aux=True))
    found, slopes, solution = jax.tree.map(lambda *x: np.stack(x), *map(along, (-step, 0.0, step)))
    assert solution.converged.all()
    for result, slope in zip(found, slopes, strict=True):
        assert_allclose(slope[1], (result[2] - result[0]) / (2 * step), rtol=1e-4, atol=1e-4)
    assert_allclose(found[1], slopes[0], rtol=1e-8)

    reward = -(start[0] * start[1]).sum(2)
    best, multipliers = constrained_reference.optimum(start[0], reward, *start[2:])
    assert (multipliers > 0).all()
    assert_allclose(solution.expected_return[1], -best, rtol=1e-9)
    assert_allclose(solution.multipliers[1], multipliers, rtol=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"costs": np.ones((3, 2))}, r"pass \[cost\] and \[budget\]"),
        ({"costs": np.ones((1, 2, 3))}, "costs has shape"),
        ({"costs": np.full((1, 3, 2), np.inf)}, r"costs\[0, 0, 0\] is inf"),
        ({"budgets": [1, 2]}, "one for each cost"),
        ({"budgets": [np.nan]}, r"budgets\[0\] is nan"),
        ({"max_iterations": 0}, "max_iterations is 0"),
        ({"discount": 1}, "discount is 1"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"costs": np.ones((1, 3, 2)), "budgets": [1], "discount": 0.9} | changes
    mdp = jaxmdp.problems.three_state(arguments.pop("discount"))
    with pytest.raises(ValueError, match=message):
        solve_constrained(mdp, **arguments)
