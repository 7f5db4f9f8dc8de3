"""Gain and bias, against exact fractions and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxmdp import MDP, Status, evaluate_average, solve, solve_average, solve_finite_horizon
from jaxmdp.core.transitions import picking
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.undiscounted import unichain
from jaxmdp.core.undiscounted.shortcut import screened
from tests import exact, models, reference


def gain_and_bias(transition, reward, policy, temperature=0):
    """For an aperiodic chain, from its powers."""
    chain, policy = reference.chain(transition, policy)
    paid = (policy * reward + temperature * scipy.special.entr(policy)).sum(1)
    limiting = chain
    for _ in range(40):
        limiting = reference.distribution(limiting @ limiting)
    gain = limiting @ paid
    return gain, np.linalg.solve(np.eye(len(chain)) - chain + limiting, paid - gain)


def assert_optimal(solution, transition, reward):
    gain, bias = gain_and_bias(transition, reward, solution.actions)
    assert solution.converged
    assert reference.relative_error(solution.gain, gain) < 1e-5
    assert np.abs(solution.gain - gain).max() <= solution.error_bound
    assert reference.relative_error(solution.bias, bias) < 1e-5
    ahead = reference.distribution(transition) @ np.stack([gain, bias], 1)
    assert (ahead[..., 0] <= gain[:, None] + 1e-6).all()
    keeps_gain = ahead[..., 0] >= gain[:, None] - 1e-12
    assert (reward + ahead[..., 1] <= (gain + bias)[:, None] + 1e-5)[keeps_gain].all()


@pytest.mark.parametrize(("unit", "offset"), [(0.1, 0), (1, 1e6)])
def test_optimum_of_all_policies(unit, offset):
    counts, reward, gain, bias, policies = exact.solved()
    costs = MDP(counts / exact.PARTS, -(unit * reward + offset), 0.5, minimize=True)
    solution = jax.device_get(solve_average(costs))
    assert solution.converged.all()
    np.testing.assert_allclose(-solution.gain, unit * gain + offset, 1e-6, 1e-6 * unit)
    assert (np.abs(solution.gain + (unit * gain + offset)).max(1) <= solution.error_bound).all()
    np.testing.assert_allclose(-solution.bias, unit * bias, 1e-5, 1e-5 * unit)
    exact.assert_optimal(solution, policies)


def test_bad_members_and_iteration_limits():
    counts, reward, *_ = exact.solved()
    cost = np.float32(-reward)
    cost[3, 0, 0] = np.nan
    mdps = jax.jit(lambda cost: MDP(counts / exact.PARTS, cost, 0.5, minimize=True))(cost)
    solution = jax.device_get(solve_average(mdps, max_iterations=1))
    assert np.flatnonzero(solution.status == Status.INVALID).tolist() == [3]
    assert np.flatnonzero(np.isnan(solution.gain).any(1)).tolist() == [3]
    assert (solution.actions[3] == -1).all()
    assert (solution.iterations <= 1).all()
    assert (solution.status == Status.MAX_ITERATIONS).any()
    errors = np.abs(solution.gain + exact.solved()[2]).max(1)
    assert np.delete(errors <= solution.error_bound, 3).all()


@pytest.mark.slow
def test_no_criterion_trusts_rewards_that_underflow(rng):
    transition, reward = models.fast_mixing(rng, 5, 2)
    mdp = MDP(transition, -1e-36 * reward, 1)
    episodic = solve(mdp.replace(terminal=np.arange(5) == 0))
    for solution in (solve_average(mdp), episodic, solve_finite_horizon(mdp, 50)):
        assert (solution.status, solution.error_bound) == (Status.PRECISION_LIMIT, np.inf)


@pytest.mark.slow
def test_the_gain_of_a_long_cycle(rng):
    """Each state is visited equally, though rounding adds up along the way round."""
    size = 500
    rows = (1 - 1e-5) * np.roll(np.eye(size), 1, 1) + 1e-5 / size
    for reward in (np.arange(size) < size // 2, np.arange(size) / size, rng.normal(0.5, 1, size)):
        mdp, gain = MDP(rows[:, None], np.float32(reward), 1), np.float32(reward).mean(dtype=float)
        solution = jax.device_get(solve_average(mdp))
        assert np.abs(solution.gain - gain).max() <= min(solution.error_bound, 2e-6 * gain)
        np.testing.assert_allclose(evaluate_average(mdp).gain, gain, 2e-6)


def test_small_models_that_mix_slowly(rng):
    members = [models.slow_mixing(rng, 5, 2) for _ in exact.solved()[0]]
    transition, reward = (np.float32(part) for part in zip(*members, strict=True))
    solution = jax.device_get(solve_average(MDP(transition, -reward, 0.5, minimize=True)))
    assert solution.converged.all()
    for found, *model in zip(solution.bias, transition, reward, solution.actions, strict=True):
        assert reference.relative_error(-found, gain_and_bias(*model)[1]) < 2e-6


def test_a_bias_that_a_long_wait_magnifies_is_right_or_not_converged():
    count = len(exact.solved()[0])
    transition, reward = np.zeros((count, 5, 2, 5), np.float32), np.zeros((count, 5, 2), np.float32)
    transition[:] = np.eye(5)[:, None]
    # A wait that pays almost the gain, before a rare fall into a class that pays nothing.
    transition[0, :2, :] = np.array([[1 - 1e-6, 1e-6, 0, 0, 0], [0, 1 / 3, 1e-5, 0, 2 / 3 - 1e-5]])[
        :, None
    ]
    reward[0] = np.array([1, -1, 0, 1, 1])[:, None]
    # A wait that pays nothing, in a class whose other rewards almost cancel.
    transition[1, [0, 2, 3]] = np.array(
        [[2 / 3, 0, 1 / 3, 0, 0], [1, 0, 0, 1e-9, 0], [0, 0, 1e-9, 1, 0]]
    )[:, None]
    reward[1] = np.array([-2, 0, 6, 0, 0])[:, None]
    solution = jax.device_get(solve_average(MDP(transition, -reward, 0.5, minimize=True)))
    for member in (0, 1):
        counts = np.vectorize(int, [object])(2.0**60 * transition[member, :, 0])
        _, bias = exact.gain_and_bias(counts, reward[member, :, 0].astype(int).astype(object))
        error = reference.relative_error(-solution.bias[member], np.array(bias, float))
        assert error <= 1e-5 or (member == 1 and solution.status[member] == Status.PRECISION_LIMIT)


@pytest.mark.slow
def test_larger_models_however_they_mix(rng):
    transition, reward = models.assorted(rng, 24, 3, np.float32, each=1)
    transition = (transition + np.eye(24, dtype=np.float32)[:, None] / 4) / 1.25
    solution = jax.device_get(jax.jit(jax.vmap(solve_average))(MDP(transition, reward, 1)))
    for i, model in enumerate(zip(transition, reward, strict=True)):
        assert_optimal(jax.tree.map(lambda x, i=i: x[i], solution), *model)


@pytest.mark.slow
def test_large_chains_whose_blocks_are_seldom_left():
    """Equal entries round alike, and their errors add up for as long as a block is not left."""
    states, crossings = np.arange(150), [1e-1, 3e-2, 1e-2, 1e-3, 1e-4]
    blocks = [states % 2, states % 5, states < 3]
    weights = [np.where(x[:, None] == x, 1, rate) for x in blocks for rate in crossings]
    transition = np.float32(reference.distribution(np.stack(weights)))[:, :, None]
    reward = np.float32(0.7 * (states // 10 % 2) + 1e-3 * (states % 2))[:, None]
    mdps = MDP(transition, np.broadcast_to(reward, transition.shape[:3]), 0.5)
    solution = jax.device_get(solve_average(mdps))
    assert solution.converged.reshape(3, -1)[:, :3].all()
    for rows, found, converged in zip(transition, solution.bias, solution.converged, strict=True):
        _, bias = gain_and_bias(rows, reward, 0 * states)
        scale = np.abs(bias).max() + 2 * reward.max()
        assert np.abs(found - bias).max() < 1e-5 * scale or not converged


@pytest.mark.slow
@pytest.mark.parametrize("crossing", [1e-1, 1e-2, 1e-3])
def test_errors_are_expected_to_last_as_long_as_they_do(default_promotion, crossing):
    half = np.arange(400) % 2
    rows = reference.distribution(np.where(half[:, None] == half, 1, crossing))
    deviation = np.linalg.inv(np.eye(400) - rows + 1 / 400) - 1 / 400
    chain, reward = Stacked(jnp.float32(rows)[None]), jnp.float32(half[:, None])
    horizon = jax.jit(unichain._by_factors)(chain, reward).horizon
    assert 0.5 < horizon[0] / np.abs(deviation).sum(1).max() < 2.5


@pytest.mark.slow
@pytest.mark.parametrize("size", [24, 150])
def test_a_huge_reward_that_is_paid_once_leaves_the_gain_alone(dtype, rng, size):
    transition, reward = models.fast_mixing(rng, size, 1)
    transition[..., 3] = 0
    transition = 0.6 * reference.distribution(transition) + 0.4 * np.eye(size)[:, None]
    gain, _ = gain_and_bias(transition, reward, np.zeros(size, int))
    for prize in (1e3, 3e4, -3e4, 1e9):
        mdp = MDP(transition, reward + prize * (np.arange(size) == 3)[:, None], 0.5)
        for result in (evaluate_average(mdp), solve_average(mdp)):
            assert reference.relative_error(result.gain, gain) <= reference.RTOL[dtype]


@pytest.mark.slow
def test_a_model_whose_rows_are_screened(rng, monkeypatch):
    monkeypatch.setattr(screened, "_MIN_ENTRIES", 0)
    monkeypatch.setattr(picking, "_CHUNK", 16)
    transition, reward = models.assorted(rng, 37, 6, np.float32, each=2)
    transition = (transition + np.eye(37, dtype=np.float32)[:, None] / 4) / 1.25
    for model in zip(transition, reward, strict=True):
        assert_optimal(jax.device_get(solve_average(MDP(*model, 0.5))), *model)

    # The worst reward is the only way to a state that is worth the sacrifice.
    rows, paid = rng.dirichlet(np.ones(37), (37, 6)), rng.random((37, 6))
    rows[:5, 0], paid[:5, 0], paid[-1], paid[7, 1:] = np.eye(37)[-1], -1, paid[-1] + 9, -np.inf
    solution = jax.device_get(solve_average(MDP(rows, paid, 0.5)))
    assert_optimal(solution, rows, np.maximum(paid, -1e3))
    assert (solution.actions[:5] == 0).all()
    stopped = solve_average(MDP(rows, paid, 0.5), max_iterations=1)
    assert (stopped.status, stopped.iterations) == (Status.MAX_ITERATIONS, 1)


@pytest.mark.slow
@pytest.mark.parametrize("group", [np.arange(6) % 3, np.zeros(20)], ids=["two classes", "swept"])
def test_derivatives(float64, rng, group):
    size = len(group)
    linked = ((group[:, None] == group) | (group[:, None] == 2))[:, None]
    tables, rewards, logits = (rng.normal(size=(2, size, 2, *more)) for more in ((size,), (), ()))
    weights = rng.normal(size=(2, size))

    def model(t, numpy):
        transition = numpy.exp(tables[0] + t * tables[1]) * (1.0 * linked)
        policy = numpy.exp(logits[0] + t * logits[1])
        transition, policy = (x / x.sum(-1, keepdims=True) for x in (transition, policy))
        return transition, rewards[0] + t * rewards[1], policy, 0.5 + t

    def ours(t):
        transition, reward, policy, temperature = model(t, jnp)
        result = evaluate_average(MDP(transition, reward, 1), policy, temperature=temperature)
        return weights[0] @ result.gain**2 + weights[1] @ result.bias**2

    def by_hand(t):
        return (weights * np.square(gain_and_bias(*model(t, np)))).sum()

    exact.assert_derivatives(ours, by_hand)
