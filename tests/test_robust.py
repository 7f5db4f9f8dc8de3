import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp import MDP, Status, Successors, evaluate_robust, solve_robust
from jaxmdp.core.transitions.ball import Shift, ranks
from tests import models, reference, robust_reference

SIZE, ACTIONS = 6, 2


@jax.jit
def solved(mdp, radius, limit):
    """Compiled once for most of the tests."""
    return solve_robust(mdp, radius, max_iterations=limit)


def solve_listed(transition, reward, discount, radius, limit=10**6):
    return jax.device_get(solved(MDP(listed(transition), reward, discount), radius, limit))


@pytest.fixture
def assorted(rng):
    """Transitions, rewards and radii, from tiny ones to those that allow any row."""
    transition, reward = models.assorted(rng, SIZE, ACTIONS, np.float32)
    radius = rng.choice([1e-4, 0.01, 0.3, 3], (len(reward), 1, 1)) * rng.random(reward.shape)
    return transition, reward, np.float32(radius * (rng.random(reward.shape) < 0.7))


def listed(transition):
    """Only the possible next states, padded with repeats."""
    next_state = np.where(transition > 0, np.arange(SIZE), transition.argmax(-1)[..., None])
    return Successors(next_state, transition)


@pytest.mark.parametrize(("length", "orders"), [(1, 1), (5, 12), (70, 12), (70, 1)])
def test_a_shifted_row_solves_the_linear_programme(rng, length, orders):
    rows, _ = models.sparse(rng, length, 12, successors=length // 2 + 1)
    rows, worth = np.float32(rows[:1]), np.float32(rng.integers(9, size=(1, orders, length)))
    budget = np.float32([[0, 1, *rng.random(10) ** 2]])
    shifted = jax.jit(lambda: Shift.of(rows, budget, ranks(worth)).apply(rows, budget))()
    worth = np.broadcast_to(worth, rows.shape)
    expected = list(map(robust_reference.least_mean, rows[0], worth[0], 2 * budget[0], strict=True))
    assert_allclose((np.asarray(shifted) * worth).sum(-1)[0], expected, atol=1e-5)
    assert (np.abs(shifted - rows).sum(-1) <= 2 * budget + 1e-6).all()


@pytest.mark.parametrize("discount", [0, 0.9, 0.9999])
def test_values_are_accurate_and_the_policy_earns_them(assorted, discount):
    transition, reward, radius = assorted
    solution = solve_listed(transition, reward, discount, radius)
    assert solution.converged.all()
    for index, model in enumerate(zip(transition, reward, strict=True)):
        arguments, allowed = (*model, discount, radius[index]), model[0] > 0
        best = robust_reference.values(*arguments, allowed=allowed)
        earned = robust_reference.values(*arguments, solution.actions[index], allowed=allowed)
        assert reference.relative_error(solution.values[index], best) <= 1e-5
        assert reference.relative_error(earned, best) <= 1e-5
        assert np.abs(solution.values[index] - best).max() <= solution.error_bound[index]


def test_each_q_value_is_a_linear_programme(assorted):
    transition, reward, radius = assorted
    solution = solve_listed(transition, reward, 0.9, radius)
    for row in np.ndindex(4, SIZE, ACTIONS):
        possible = transition[row] > 0
        arguments = transition[row][possible], solution.values[row[0], possible], radius[row]
        expected = reward[row] + 0.9 * robust_reference.least_mean(*arguments)
        assert_allclose(solution.q_values[row], expected, rtol=1e-5)


def test_radius_zero_is_the_ordinary_optimum(assorted):
    transition, reward, radius = assorted
    solution = solve_listed(transition, reward, 0.99, 0 * radius)
    for values, *model in zip(solution.values, transition, reward, strict=True):
        assert reference.relative_error(values, reference.optimum(*model, 0.99)) <= 1e-5


def test_the_bound_holds_when_iterations_run_out(assorted):
    transition, reward, radius = assorted
    best = solve_listed(transition, reward, 0.99, radius)
    for limit in (1, 9):
        early = solve_listed(transition, reward, 0.99, radius, limit)
        assert (early.iterations <= limit).all()
        assert set(early.status[~early.converged]) == {Status.MAX_ITERATIONS}
        errors = np.abs(early.values - best.values).max(1)
        assert (errors <= early.error_bound + best.error_bound).all()


def test_a_traced_bad_radius_spoils_its_own_member(assorted):
    transition, reward, radius = assorted
    radius[1, 0, 0] = -1
    solution = solve_listed(transition, reward, 0.9, radius)
    assert solution.status[1] == Status.INVALID
    assert np.isnan(solution.values[1]).all()
    assert np.delete(solution.converged, 1).all()


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_optimistic_evaluation_of_costs_and_its_derivatives(rng):
    """With a terminal state, a masked action, and a transition that a NaN cost rules out."""
    transition, _ = models.sparse(rng, 4, 2, successors=3)
    cost, policy = rng.random((4, 2, 4)), rng.dirichlet([1, 1], 4)
    allowed, mask = np.ones((4, 2, 4), bool), np.ones((4, 2), bool)
    transition[0, 0], allowed[0, 0, 3] = [0.2, 0.5, 0.3, 0], False
    policy[1], mask[1, 1] = [1, 0], False
    point = {"P": transition, "cost": cost, "discount": 0.9, "radius": rng.random((4, 2)) / 2}
    direction = {name: rng.random(np.shape(x)) * x for name, x in point.items()}

    def ours(point):
        costs = jnp.where(allowed, point["cost"], jnp.nan)
        options = {"terminal": np.arange(4) == 3, "action_mask": mask, "minimize": True}
        mdp = MDP(point["P"], costs, point["discount"], **options)
        return evaluate_robust(mdp, policy, point["radius"], optimistic=True).sum()

    def expected(step):
        rows, cost, discount, radius = (x + step * direction[name] for name, x in point.items())
        rows[3], cost[3], radius[3] = [0, 0, 0, 1], 0, 0
        return robust_reference.values(rows, cost, discount, radius, policy, allowed=allowed).sum()

    value, gradient = jax.jit(jax.value_and_grad(ours))(point)
    slope = sum(np.vdot(gradient[name], direction[name]) for name in point)
    assert_allclose(value, expected(0), rtol=1e-10)
    assert_allclose(slope, (expected(1e-6) - expected(-1e-6)) / 2e-6, rtol=1e-7)


def test_bad_input_is_refused():
    mdp = jaxmdp.problems.three_state()
    with pytest.raises(ValueError, match=r"radius is -0\.1"):
        solve_robust(mdp, -0.1)
    with pytest.raises(ValueError, match=r"radius has shape \(3,\)"):
        solve_robust(mdp, np.ones(3))
    with pytest.raises(ValueError, match="discount is 1"):
        evaluate_robust(mdp.replace(discount=1), [0, 0, 0], 0.1)
    with pytest.raises(ValueError, match="out of range"):
        evaluate_robust(mdp, [0, 2, 0], 0.1)
