"""The entropy-regularised optimum. Most tests share one shape, so that they compile once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp import MDP, Status, solve_soft
from tests import models, reference
from tests.reference import relative_error
from tests.soft_reference import soft_optimum

BATCH, SIZE, ACTIONS = 2 * len(models.FAMILIES), 5, 3


def check_against_reference(rng, size, discount, temperature, prior=None):
    transition, reward = models.assorted(rng, size, ACTIONS, np.float32)
    terminal = np.zeros((BATCH, size), bool)
    terminal[::2, 0] = True
    reward[::3, 1, 0], reward[1::3, 2, 1] = -1e9, -np.inf
    mdps = MDP(transition, reward, discount, terminal=terminal)
    found = jax.device_get(solve_soft(mdps, temperature, prior=prior))
    assert found.converged.all()
    assert found.values.dtype == found.log_policy.dtype == np.float32
    for i, live in enumerate(~terminal):
        weights = 1.0 if prior is None else prior[i]
        values, log_policy = soft_optimum(
            transition[i], reward[i], discount, temperature, weights, terminal[i]
        )
        assert relative_error(found.values[i], values) <= 1e-5
        assert np.abs(found.values[i] - values).max() <= found.error_bound[i]
        # Log probabilities are advantages over the temperature, and are as sensitive as those.
        atol = 1e-5 * (1 + np.ptp(values) / temperature)
        assert_allclose(found.log_policy[i][live], log_policy[live], 1e-5, atol)


@pytest.mark.parametrize("temperature", [1e-3, 1.0])
@pytest.mark.parametrize("discount", [0.0, 0.9, 0.9999])
def test_small_models(rng, discount, temperature):
    check_against_reference(rng, SIZE, discount, temperature)


@pytest.mark.parametrize("temperature", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_larger_models_with_a_prior(rng, discount, temperature):
    prior = (1 + rng.multinomial(61, [0.1, 0.3, 0.6], (BATCH, 20))) / 64  # sums are exact
    prior[::4] *= 3
    prior[1::4, 3, 2] = 0
    check_against_reference(rng, 20, discount, temperature, prior)


def test_a_constant_in_the_rewards_changes_no_log_policy(rng):
    transition, reward = models.assorted(rng, SIZE, ACTIONS, np.float32)
    reward = np.round(16 * reward) / 16
    plain, shifted = (solve_soft(MDP(transition, reward + c, 0.999), 0.5) for c in (0, 2**18))
    assert shifted.converged.all()
    # A gap between closed classes is a difference of two values, each within 1e-5 of its own size.
    assert_allclose(shifted.log_policy, plain.log_policy, rtol=4e-5, atol=1e-5)


@pytest.mark.parametrize("temperature", [0.0, 1e-30, 1e-4])
def test_low_temperatures_tend_to_the_hard_maximum(rng, temperature):
    transition, reward = models.assorted(rng, SIZE, ACTIONS, np.float32)
    transition[:, 0, 1], reward[:, 0, 1], reward[:, 0, 2] = (
        transition[:, 0, 0],
        reward[:, 0, 0],
        -99,
    )
    found = jax.device_get(solve_soft(MDP(transition, reward, 0.9), temperature))
    assert found.converged.all()
    hard = np.array(
        [reference.optimum(*model, 0.9) for model in zip(transition, reward, strict=True)]
    )
    assert_allclose(found.values, hard, rtol=1e-5, atol=1e-5 + 10 * temperature * np.log(ACTIONS))
    assert_allclose(found.policy.sum(-1), 1, rtol=1e-6)
    assert_allclose(found.policy[:, 0], np.tile([0.5, 0.5, 0], (BATCH, 1)), atol=1e-3)
    assert_array_equal(found.optimal_actions[:, 0], np.tile([True, True, False], (BATCH, 1)))


def test_it_says_when_it_stopped_short(rng):
    transition, reward = models.assorted(rng, SIZE, ACTIONS, np.float32)
    mdps = MDP(transition, reward, 0.999)
    rushed, exact = solve_soft(mdps, 0.1, max_iterations=1), solve_soft(mdps, 0.1)
    assert_array_equal(rushed.status, Status.MAX_ITERATIONS)
    assert (np.abs(np.subtract(rushed.values, exact.values)).max(1) <= rushed.error_bound).all()
    assert_array_equal(solve_soft(mdps, 0.1, rtol=1e-9).status, Status.PRECISION_LIMIT)


class Case(NamedTuple):
    """Costs for four states and three actions, and weights for a summary of their solution."""

    point: tuple  # transition, cost, discount, temperature, prior
    direction: list
    terminal: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, point, terminal, counted=True):
        rng = np.random.default_rng(1)
        point = tuple(map(np.float64, point))
        direction = [np.nan_to_num(x, posinf=0) * rng.uniform(0, 0.1, x.shape) for x in point]
        direction[2] = np.float64(-0.1)
        counted = np.column_stack([np.ones(4), point[1] < np.inf]) * np.reshape(counted, (-1, 1))
        return cls(
            point, direction, terminal, ~terminal[:, None] * counted * rng.normal(size=(4, 4))
        )

    def moved(self, step):
        return [x + step * dx for x, dx in zip(self.point, self.direction, strict=True)]

    def summary(self, values, log_policy):
        table = jnp.column_stack([values, log_policy])
        return (self.weights * jnp.where(self.weights == 0, 0, table)).sum()

    def reference(self, step):
        transition, cost, *rest = self.moved(step)
        values, log_policy = soft_optimum(transition, -cost, *rest, self.terminal)
        return self.summary(-values, log_policy)


@jax.jit
def solution_and_derivatives(case):
    """Along one direction in every input at once."""

    def summary(step):
        transition, cost, discount, temperature, prior = case.moved(step)
        transition /= transition.sum(-1, keepdims=True)
        mdp = MDP(transition, cost, discount, terminal=case.terminal, minimize=True)
        found = solve_soft(mdp, temperature, prior=prior)
        return case.summary(found.values, found.log_policy), found

    first, second, found = jax.jvp(jax.grad(summary, has_aux=True), (0.0,), (1.0,), has_aux=True)
    return found, first, second


LAST, NONE = np.arange(4) == 3, np.zeros(4, bool)


@pytest.mark.parametrize(("discount", "terminal"), [(0.9, NONE), (0.9, LAST), (1, LAST)])
@pytest.mark.slow
def test_first_and_second_derivatives(rng, float64, discount, terminal):
    transition, cost = models.fast_mixing(rng, 4, 3)
    cost[1, 1] = np.inf
    case = Case.of((transition, cost, discount, 0.7, rng.random((4, 3)) + 0.1), terminal)
    found, first, second = solution_and_derivatives(case)
    below, at, above = map(case.reference, (-1e-4, 0, 1e-4))
    assert found.converged
    assert_allclose(case.summary(found.values, found.log_policy), at, rtol=1e-9)
    assert_allclose(first, (above - below) / 2e-4, rtol=1e-6)
    assert_allclose(second, (above - 2 * at + below) / 1e-8, rtol=1e-4)


X, EXIT = np.inf, -np.log(1 - np.exp(-1))


@pytest.mark.parametrize(
    ("loop_costs", "temperature", "values"),
    [
        ([1, X], 1, [2 - EXIT, 2 - EXIT, 5]),  # a geometric series of ways to leave
        ([0.5, 0.5], 1, [-X, -X, 5]),  # choosing between two loops earns more than they cost
        ([0, X], 1, [-X, -X, 5]),  # every time to leave is as good, so their entropy has no limit
        ([0, X], 0, [0, 0, 5]),
        ([1, X], 0, [2, 2, 5]),
    ],
)
def test_loops_at_discount_one(float64, loop_costs, temperature, values):
    transition = np.eye(4)[[[1, 1, 1], [1, 1, 3], [3, 3, 3], [3, 3, 3]]]
    cost = [[0, X, X], [*loop_costs, 2], [5, X, X], [0, 0, 0]]
    case = Case.of((transition, cost, 1, temperature, np.ones((4, 3))), LAST, [0, 0, 1, 0])
    found, first, _ = jax.device_get(solution_and_derivatives(case))
    assert found.status == (Status.CONVERGED if np.isfinite(values).all() else Status.UNBOUNDED)
    assert_allclose(found.values, [*values, 0], rtol=1e-10)
    assert_allclose(found.policy.sum(1), 1)
    assert not np.isnan(found.q_values).any()
    cost_change, prior_change = case.direction[1][2, 0], case.direction[4][2, 0]
    assert_allclose(first, case.weights[2, 0] * (cost_change - temperature * prior_change))


def test_a_trap_at_discount_one_is_avoided(float64):
    transition = np.eye(4)[[[1, 2, 3], [1, 1, 1], [2, 2, 2], [3, 3, 3]]]
    cost = [[-9, 1, 1], [2, 2, 2], [0, X, X], [0, 0, 0]]
    case = Case.of((transition, cost, 1, 1, np.ones((4, 3))), LAST, False)
    found, *_ = jax.device_get(solution_and_derivatives(case))
    assert found.status == Status.UNBOUNDED
    assert_allclose(found.values, [1 - np.log(2), X, 0, 0])
    assert_allclose(found.policy[0], [0, 0.5, 0.5])


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize(("temperature", "weight"), [(-1, 1), (np.nan, 1), (1, -1), (1, 0)])
def test_traced_bad_input(rng, float64, discount, temperature, weight):
    point = *models.fast_mixing(rng, 4, 3), discount, temperature, np.full((4, 3), weight)
    found, *derivatives = jax.device_get(solution_and_derivatives(Case.of(point, LAST)))
    assert found.status == Status.INVALID
    assert_array_equal(found.actions, -1)
    assert all(np.isnan(x).all() for x in (found.values, found.log_policy, derivatives))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": [1, 2]}, "temperature has shape"),
        ({"prior": [0.5, 0.5]}, "prior has shape"),
        ({"prior": [[1, -2], [1, 1]]}, r"prior\[0, 1\] is -2.*logits"),
        ({"prior": [[1, 1], [0, 1]]}, r"prior\[1\] gives no weight"),
    ],
)
def test_bad_input(options, message):
    mdp = MDP(np.full((2, 2, 2), 0.5), [[0, 1], [0, -np.inf]], 0.9)
    with pytest.raises(ValueError, match=message):
        solve_soft(mdp, **({"temperature": 1} | options))
