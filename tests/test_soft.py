"""The entropy-regularised optimum. Most tests share one shape, so that they compile once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp import MDP, Status, solve_soft
from tests import models, reference
from tests.reference import RTOL, relative_error
from tests.soft_reference import soft_optimum

BATCH, SIZE, ACTIONS = 2 * len(models.FAMILIES), 5, 3


def check_against_reference(rng, size, dtype, discount, temperature, prior=None):
    transition, reward = models.assorted(rng, size, ACTIONS, dtype)
    terminal = np.zeros((BATCH, size), bool)
    terminal[::2, 0] = True
    reward[::3, 1, 0], reward[1::3, 2, 1] = -1e9, -np.inf
    mdps = MDP(transition, reward, discount, terminal=terminal)
    found = jax.device_get(solve_soft(mdps, temperature, prior=prior))
    assert found.converged.all()
    assert found.values.dtype == found.log_policy.dtype == dtype
    for i, live in enumerate(~terminal):
        weights = 1.0 if prior is None else prior[i]
        values, log_policy = soft_optimum(
            transition[i], reward[i], discount, temperature, weights, terminal[i]
        )
        assert relative_error(found.values[i], values) <= RTOL[dtype]
        assert np.abs(found.values[i] - values).max() <= found.error_bound[i]
        # Log probabilities are advantages over the temperature, and are as sensitive as those.
        atol = RTOL[dtype] * (1 + np.ptp(values) / temperature)
        assert_allclose(found.log_policy[i][live], log_policy[live], RTOL[dtype], atol)


@pytest.mark.parametrize("temperature", [1e-3, 1.0])
@pytest.mark.parametrize("discount", [0.0, 0.9, 0.9999])
def test_small_models(rng, discount, temperature):
    check_against_reference(rng, SIZE, np.dtype("float32"), discount, temperature)


@pytest.mark.parametrize("temperature", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_larger_models_with_a_prior(rng, dtype, discount, temperature):
    prior = (1 + rng.multinomial(61, [0.1, 0.3, 0.6], (BATCH, 20))) / 64  # sums are exact
    prior[::4] *= 3
    prior[1::4, 3, 2] = 0
    check_against_reference(rng, 20, dtype, discount, temperature, prior)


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


def test_derivatives_of_costs_with_masks_and_a_prior(rng, float64):
    """Along one direction in every input at once, against finite differences."""
    transition, cost = models.fast_mixing(rng, 4, 3)
    mask = np.arange(12).reshape(4, 3) != 4
    point = (transition, cost, 0.9, 0.7, rng.random((4, 3)) + 0.1)
    direction = [x * rng.normal(size=np.shape(x)) / 10 for x in point]
    weights = rng.normal(size=(4, 4))

    def moved(step):
        return [x + step * dx for x, dx in zip(point, direction, strict=True)]

    def summary(values, log_policy):
        return weights[:, 0] @ values + (weights[:, 1:][mask] * log_policy[mask]).sum()

    def ours(step, terminal):
        transition, cost, discount, temperature, prior = moved(step)
        transition /= transition.sum(-1, keepdims=True)
        mdp = MDP(transition, cost, discount, terminal=terminal, action_mask=mask, minimize=True)
        found = solve_soft(mdp, temperature, prior=prior)
        return summary(found.values, jnp.where(terminal[:, None], 0, found.log_policy))

    def theirs(step, terminal):
        transition, cost, *rest = moved(step)
        values, log_policy = soft_optimum(
            transition, np.where(mask, -cost, -np.inf), *rest, terminal
        )
        return summary(-values, np.where(terminal[:, None], 0, log_policy))

    derivatives = jax.jit(lambda end: jax.jvp(lambda x: jax.grad(ours)(x, end), (0.0,), (1.0,)))
    for terminal in (np.zeros(4, bool), np.arange(4) == 3):
        below, at, above = (theirs(step, terminal) for step in (-1e-4, 0, 1e-4))
        first, second = derivatives(terminal)
        assert_allclose(first, (above - below) / 2e-4, rtol=1e-6)
        assert_allclose(second, (above - 2 * at + below) / 1e-8, rtol=1e-4)


def test_gradients_keep_their_digits_and_bad_members_keep_to_themselves(rng):
    transition, reward = (np.float32(x) for x in models.sparse(rng, SIZE, ACTIONS, successors=4))
    weights, direction = np.float32(rng.normal(size=(2, SIZE, ACTIONS)))
    mdp = MDP(transition, reward, 0.9999)

    @jax.jit
    @jax.vmap
    def gradients(temperature):
        def score(reward):
            found = solve_soft(mdp.replace(reward=reward), temperature)
            return (weights * found.policy).sum(), found

        return jax.grad(score, has_aux=True)(reward)

    def theirs(step):
        log_policy = soft_optimum(transition, reward + step * np.float64(direction), 0.9999, 0.5)[1]
        return (weights * np.exp(log_policy)).sum()

    gradient, found = jax.device_get(gradients(np.float32([0.5, 0, -1, np.nan])))
    terms = gradient[0] * direction
    assert abs(terms.sum() - (theirs(1e-4) - theirs(-1e-4)) / 2e-4) <= 1e-5 * np.abs(terms).sum()
    assert_array_equal(gradient[1], 0)
    assert_array_equal(found.status, [0, 0, Status.INVALID, Status.INVALID])
    assert_array_equal(found.actions[2:], -1)
    assert all(np.isnan(x[2:]).all() for x in (gradient, found.values, found.log_policy))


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
