import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp.trajectories import (
    discounted_returns,
    generalized_advantages,
    lambda_returns,
    n_step_returns,
)


def by_loop(rewards, discount, bootstrap=0.0):
    discount = np.broadcast_to(np.float64(discount), rewards.shape)
    returns, later = np.zeros(rewards.shape), bootstrap
    for t in reversed(range(rewards.shape[-1])):
        returns[..., t] = later = rewards[..., t] + discount[..., t] * later
    return returns


@pytest.mark.parametrize("length", [0, 1, 8, 9, 1100])
def test_returns_follow_the_recursion(rng, length):
    rewards, bootstrap = rng.random((3, length)), rng.random(3)
    per_step = rng.uniform(0.9, 1, (3, length)) * (rng.random((3, length)) > 0.01)
    for discount in (0.0, 0.9, 1.0, per_step):
        found = discounted_returns(rewards, discount, bootstrap=bootstrap)
        assert_allclose(found, by_loop(rewards, discount, bootstrap), rtol=1e-5)


def test_any_axis_and_a_broadcast_discount(rng):
    rewards, discount = rng.random((40, 3)), np.array([[0.1, 0.5, 0.9]])
    found = discounted_returns(rewards, discount, axis=0)
    assert_allclose(found, by_loop(rewards.T, discount.T).T, rtol=1e-5)


def test_long_sequences_stay_accurate():
    found = discounted_returns(np.full(100_000, 0.1), 0.9999)
    assert_allclose(found, 1000 * (1 - 0.9999 ** np.arange(100_000, 0, -1)), rtol=1e-5)


@pytest.mark.parametrize("length", [3, 200])
def test_nothing_leaks_across_the_end_of_an_episode(length):
    rewards, going = np.full(length, np.nan), np.arange(length) != 1
    rewards[:2] = 1, 4

    def first_return(discount):
        return discounted_returns(rewards, jnp.where(going, discount, 0), bootstrap=np.inf)[0]

    assert jax.value_and_grad(first_return)(0.5) == (3, 4)


def test_nan_reaches_only_earlier_steps():
    rewards = np.where(np.arange(500) == 400, np.nan, 1)
    assert_array_equal(np.isnan(discounted_returns(rewards, 0.01)), np.arange(500) <= 400)


@pytest.mark.parametrize("discount", [0.0, 0.9])
def test_derivatives_in_the_discount(rng, discount):
    rewards = rng.random(70)
    polynomial = np.polynomial.Polynomial([*rewards, 2.0])

    def first_return(discount):
        return discounted_returns(rewards, discount, bootstrap=2.0)[0]

    assert_allclose(jax.grad(first_return)(discount), polynomial.deriv()(discount), rtol=1e-5)
    assert_allclose(jax.hessian(first_return)(discount), polynomial.deriv(2)(discount), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"discount": np.ones(3)}, "as many axes"),
        ({"discount": np.ones((3, 2))}, "does not broadcast"),
        ({"discount": 1.1}, "discount is 1.1"),
        ({"discount": 0.9, "bootstrap": np.ones(2)}, "bootstrap has shape"),
        ({"discount": 0.9, "axis": 2}, "axis is 2"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        discounted_returns(np.ones((3, 3)), **arguments)


def record(rng, length=21):
    """Rewards, discounts with terminations, values, next values, and truncations."""
    rewards, values, next_values = rng.normal(size=(3, 4, length))
    discount = rng.uniform(0.8, 1, rewards.shape) * (rng.random(rewards.shape) > 0.1)
    return rewards, discount, values, next_values, rng.random(rewards.shape) < 0.1


def by_windows(rewards, discount, next_values, n, truncated):
    returns, length = np.zeros(rewards.shape), rewards.shape[1]
    for row, start in np.ndindex(rewards.shape):
        weight = 1.0
        for t in range(start, min(start + n, length)):
            returns[row, start] += weight * rewards[row, t]
            weight *= discount[row, t]
            if truncated[row, t]:
                break
        returns[row, start] += weight * next_values[row, t]
    return returns


def by_mixing(rewards, discount, next_values, lambda_, truncated):
    """The definition: a geometric mixture of the n-step returns."""
    length = rewards.shape[1]
    weights = [(1 - lambda_) * lambda_**k for k in range(length - 1)] + [lambda_ ** (length - 1)]
    return sum(
        weight * by_windows(rewards, discount, next_values, n, truncated)
        for n, weight in enumerate(weights, 1)
    )


def test_n_step_and_lambda_returns_match_their_definitions(rng, dtype):
    rewards, discount, values, next_values, truncated = record(rng)
    values[:, 1:] = np.where(truncated, values[:, ::-1], next_values)[:, :-1]
    hidden = np.where(discount == 0, np.nan, next_values)

    @jax.jit
    def all_returns(rewards, discount, values, next_values, truncated):
        options = {"truncated": truncated, "axis": 0}
        return (
            [n_step_returns(rewards, discount, next_values, n, **options) for n in (1, 2, 7, 99)],
            lambda_returns(rewards, discount, next_values, 0.7, **options),
            generalized_advantages(rewards, discount, values, next_values, 0.7, **options),
        )

    windows, mixed, advantages = all_returns(rewards.T, discount.T, values.T, hidden.T, truncated.T)
    tolerance = 30 * np.finfo(dtype).eps
    for n, found in zip((1, 2, 7, 99), windows, strict=True):
        expected = by_windows(rewards, discount, next_values, n, truncated)
        assert_allclose(found.T, expected, atol=tolerance)
    expected = by_mixing(rewards, discount, next_values, 0.7, truncated)
    assert mixed.dtype == dtype
    assert_allclose(mixed.T, expected, atol=tolerance)
    assert_allclose(advantages.T, expected - values, atol=tolerance)


def test_derivatives_in_the_discount_and_lambda(rng):
    rewards, _, values, next_values, _ = record(rng, length=12)
    values[:, 1:], never = next_values[:, :-1], np.zeros(rewards.shape, bool)

    def totals(point):
        return jnp.stack(
            [
                lambda_returns(rewards, point[0], next_values, point[1]).sum(),
                generalized_advantages(rewards, point[0], values, next_values, point[1]).sum(),
                n_step_returns(rewards, point[0], next_values, 3).sum(),
            ]
        )

    def expected(discount, lambda_):
        arguments = rewards, np.full(rewards.shape, discount), next_values
        mixed = by_mixing(*arguments, lambda_, never).sum()
        return np.array([mixed, mixed, by_windows(*arguments, 3, never).sum()])

    points = np.array([[0.9, 0.6], [0, 0.6], [0.9, 0], [1, 1], [0.9, 1.5]])
    *found, invalid = jax.jit(jax.vmap(jax.jacrev(totals)))(points)
    for point, jacobian in zip(points, found, strict=False):
        slopes = [(expected(*point + h) - expected(*point - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
        assert_allclose(jacobian.T, slopes, rtol=1e-4, atol=1e-5)
    assert np.isnan(invalid[:2]).all()


def test_returns_agree_with_rlax(rng):
    rlax = pytest.importorskip("rlax")
    rewards, discount, values, next_values, _ = (np.float32(x[0]) for x in record(rng))
    path = np.append(values[0], next_values)

    @jax.jit
    def pairs(rewards, discount, path):
        arguments = rewards, discount, path[1:]
        return [
            (lambda_returns(*arguments, 0.8), rlax.lambda_returns(*arguments, 0.8)),
            (n_step_returns(*arguments, 4), rlax.n_step_bootstrapped_returns(*arguments, 4)),
            (
                generalized_advantages(rewards, discount, path[:-1], path[1:], 0.8),
                rlax.truncated_generalized_advantage_estimation(rewards, discount, 0.8, path),
            ),
        ]

    for ours, theirs in pairs(rewards, discount, path):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"next_values": np.ones(4)}, "all but the first"),
        ({"lambda_": -0.1}, "lambda_ is -0.1"),
        ({"lambda_": jnp.array([1, 2, 1])}, r"lambda_\[1\] is 2"),
        ({"truncated": [0, 2, 0]}, "neither true nor false"),
        ({"truncated": [True, False]}, "does not broadcast"),
    ],
)
def test_bad_input_to_lambda_returns(arguments, message):
    with pytest.raises(ValueError, match=message):
        lambda_returns(np.ones(3), 0.9, **{"next_values": np.ones(3), "lambda_": 0.5} | arguments)
