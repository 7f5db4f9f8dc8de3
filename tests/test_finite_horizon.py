"""Backward induction. Most tests share one shape, so that they compile once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp import (
    MDP,
    Status,
    evaluate_finite_horizon,
    occupancy_finite_horizon,
    solve_finite_horizon,
)
from tests import models, reference
from tests.reference import RTOL, relative_error
from tests.soft_reference import backward_induction
from tests.test_cases import CASES

BATCH, SIZE, ACTIONS, HORIZON = len(models.FAMILIES), 4, 2, 1003


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] == "finite_horizon"])
def test_cases(case, dtype):
    mdp, expected = MDP(case["transition"], case["reward"], case["discount"]), case["expected"]
    plan = jax.device_get(solve_finite_horizon(mdp, case["horizon"]))
    assert plan.converged
    assert plan.values.dtype == dtype
    assert relative_error(plan.values[0], expected["values"]) <= RTOL[dtype]
    assert np.abs(plan.values[0] - expected["values"]).max() <= plan.error_bound
    assert all(
        a in best for a, best in zip(plan.actions[0], expected["optimal_actions"], strict=True)
    )


def assorted(rng):
    transition, reward = models.assorted(rng, SIZE, ACTIONS, np.float32, each=1)
    return transition, reward, np.zeros((BATCH, SIZE), np.float32), np.zeros((BATCH, SIZE), bool)


def solve_and_compare(transition, reward, final, terminal, discount):
    mdps = MDP(transition, reward, discount, terminal=terminal)
    plan = jax.device_get(solve_finite_horizon(mdps, HORIZON, final_values=final))
    rows, values, regret = reference.distribution(transition), [np.where(terminal, 0.0, final)], 0
    for actions in plan.actions.swapaxes(0, 1)[::-1]:
        q_values = reward + discount * np.einsum("bsat,bt->bsa", rows, np.float64(values[-1]))
        values.append(np.where(terminal, 0, q_values.max(2)))
        lost = q_values.max(2)[..., None] - q_values
        lost += discount * np.einsum("bsat,bt->bsa", rows, regret + 0 * values[-1])
        regret = np.where(terminal, 0, np.take_along_axis(lost, actions[..., None], 2)[..., 0])
    values = np.stack(values[::-1], 1)
    errors, scale = np.abs(plan.values - values).max((1, 2)), np.abs(values).max((1, 2))
    assert plan.converged.all()
    assert (errors <= np.minimum(plan.error_bound, 1e-5 * scale)).all()
    assert (regret.max(1) <= 1e-5 * scale).all()
    return plan, values


@pytest.mark.parametrize("discount", [0, 0.9, 0.9999, 1])
def test_long_horizons_keep_their_accuracy(rng, discount):
    transition, reward, final, terminal = assorted(rng)
    terminal[::3, 0], reward[1::2, 1, 0], reward[::2, 2, 1] = True, -np.inf, -1e9
    final[2:4], reward[2:4] = rng.normal(size=(2, SIZE)), 0
    solve_and_compare(transition, reward, final, terminal, discount)


@pytest.mark.parametrize("discount", [0.99, 1])
def test_models_that_settle_early(rng, discount):
    _, reward, final, terminal = assorted(rng)
    transition = np.float32([models.fast_mixing(rng, SIZE, ACTIONS)[0] for _ in range(BATCH)])
    terminal[::3, 0], reward = True, np.round(64 * reward) / 64
    plan, _ = solve_and_compare(transition, reward, final, terminal, discount)
    shifted, _ = solve_and_compare(transition, reward + 2**16, final, terminal, discount)
    assert_array_equal(shifted.actions[1::3], plan.actions[1::3])


def test_escaping_a_final_penalty_costs_no_digits(rng):
    _, reward, final, terminal = assorted(rng)
    transition = np.zeros((BATCH, SIZE, ACTIONS, SIZE), np.float32)
    transition[:, :, 0], transition[:, :, 1] = np.eye(SIZE), np.roll(np.eye(SIZE), 1, axis=1)
    final[:, 1:] = -1e9
    plan, values = solve_and_compare(transition, 1 + np.abs(reward), final, terminal, 1)
    assert_allclose(plan.values, values, rtol=1e-5)


def test_bad_members_keep_to_themselves(rng):
    transition, reward, final, _ = assorted(rng)
    final[1, 0] = np.nan

    @jax.jit
    @jax.grad
    def gradient(reward, final):
        plan = solve_finite_horizon(MDP(transition, reward, 1), 3, final_values=final)
        return plan.values[:, 0, 0].sum()

    found = np.asarray(gradient(reward, final))
    assert np.isnan(found[1]).any()
    assert_allclose(np.delete(found, 1, 0).sum((1, 2)), 3, rtol=1e-6)


@pytest.mark.parametrize("ending", [False, True])
def test_a_soft_plan_for_costs_that_vary_in_time(rng, ending, float64):
    """Values, and derivatives along one direction in every input at once."""
    steps = [models.fast_mixing(rng, 17, 2) for _ in range(3)]
    point = (*map(np.array, zip(*steps, strict=True)), 0.9, rng.random(17), 0.7)
    direction = [x * rng.normal(size=np.shape(x)) / 10 for x in point]
    terminal, weights = (np.arange(17) == 3) & ending, rng.normal(size=(3, 17, 3))
    weights[:, 3] = 0

    def theirs(step):
        transition, cost, discount, final, temperature = along(point, direction, step)
        values, logs = backward_induction(
            transition, -cost, discount, -final, temperature, terminal
        )
        return summary(weights, -values, logs)

    below, at, above = map(theirs, (-1e-4, 0, 1e-4))
    found = varying_expansion(point, direction, terminal, weights)
    assert_allclose(found[0], at, rtol=1e-12)
    assert_allclose(found[1], (above - below) / 2e-4, rtol=1e-6)
    assert_allclose(found[2], (above - 2 * at + below) / 1e-8, rtol=1e-4)


def along(point, direction, step):
    return [x + step * dx for x, dx in zip(point, direction, strict=True)]


def summary(weights, values, log_policy):
    return (weights[..., 0] * values[:-1]).sum() + (weights[..., 1:] * log_policy).sum()


@jax.jit
def varying_expansion(point, direction, terminal, weights):
    def ours(step):
        transition, cost, discount, final, temperature = along(point, direction, step)
        transition /= transition.sum(-1, keepdims=True)
        mdp = MDP(transition, cost, discount, terminal=terminal, minimize=True)
        options = {"final_values": final, "temperature": temperature, "time_varying": True}
        plan = solve_finite_horizon(mdp, 3, **options)
        return summary(weights, plan.values, jnp.where(terminal[None, :, None], 0, plan.log_policy))

    (value, first), (_, second) = jax.jvp(jax.value_and_grad(ours), (0.0,), (1.0,))
    return value, first, second


def test_evaluation_occupancy_and_the_policy_gradient(rng):
    transition, reward = models.fast_mixing(rng, SIZE, ACTIONS)
    policy, terminal = rng.dirichlet(np.ones(ACTIONS), (11, SIZE)), np.arange(SIZE) == 0
    mdp = MDP(transition, reward, 0.9, terminal=terminal)

    values, q_values, entropy = [np.zeros(SIZE)], [], -(policy * np.log(policy)).sum(2)
    for step in reversed(range(11)):
        q_values.insert(0, reward + 0.9 * transition @ values[0])
        values.insert(0, ~terminal * ((policy[step] * q_values[0]).sum(1) + 0.5 * entropy[step]))
    states, visits = np.full(SIZE, 1 / SIZE), []
    for step in range(11):
        visits.append((~terminal * states)[:, None] * policy[step])
        states = 0.9 * np.einsum("sa,sat->t", visits[-1], transition)
    advantages = q_values - 0.5 * np.log(policy) - np.array(values[:-1])[..., None]

    def mean_value(logits):
        values = evaluate_finite_horizon(mdp, jax.nn.softmax(logits), 11, temperature=0.5)
        return values[0].mean(), values

    gradient, found = jax.jit(jax.grad(mean_value, has_aux=True))(np.log(policy))
    assert relative_error(found, values) <= 1e-5
    assert relative_error(gradient, visits * advantages) <= 1e-5
    assert_allclose(occupancy_finite_horizon(mdp, policy, 11), visits, rtol=1e-5)


def test_no_steps_and_a_bad_temperature():
    mdp = MDP([[[1.0], [1.0]]], [[1, 2]], 0.5)
    run = jax.vmap(lambda x: solve_finite_horizon(mdp, 0, final_values=[3], temperature=x))
    plan = jax.device_get(run(np.float32([1, -1])))
    assert_array_equal(plan.values, [[[3]], [[np.nan]]])
    assert_array_equal(plan.status, [Status.CONVERGED, Status.INVALID])
    assert plan.policy.shape == (2, 0, 1, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda mdp: solve_finite_horizon(mdp, -1), ValueError, "horizon is -1"),
        (lambda mdp: solve_finite_horizon(mdp, 10**13), MemoryError, "The plan"),
        (lambda mdp: solve_finite_horizon(mdp, 2, time_varying=True), ValueError, "is time"),
        (lambda mdp: solve_finite_horizon(mdp, 2, final_values=[np.inf]), ValueError, "finite"),
        (lambda mdp: solve_finite_horizon(mdp, 2, final_values=[1, 2]), ValueError, "shape"),
        (lambda mdp: evaluate_finite_horizon(mdp, [[0], [2]], 2), ValueError, "At step 1"),
        (lambda mdp: occupancy_finite_horizon(mdp, [[0], [1]], 3), ValueError, "policy has shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(MDP([[[1.0], [1.0]]], [[1, 2]], 0.5))
