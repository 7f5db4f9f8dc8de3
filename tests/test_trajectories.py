import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp import discounted_returns


def by_loop(rewards, discount, bootstrap=0.0):
    discount = np.broadcast_to(np.float64(discount), rewards.shape)
    returns, later = np.zeros(rewards.shape), bootstrap
    for t in reversed(range(rewards.shape[-1])):
        returns[..., t] = later = rewards[..., t] + discount[..., t] * later
    return returns


@pytest.mark.parametrize("length", [0, 1, 32, 33, 1100])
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
        return discounted_returns(rewards, jax.numpy.where(going, discount, 0), bootstrap=np.inf)[0]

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
