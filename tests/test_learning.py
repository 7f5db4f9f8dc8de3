import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import learning
from jaxmdp.simulation import Trajectory, simulate
from tests import reference
from tests.test_simulation import ACTIONS, KEY, STATES, count, episodic

RUNS = jax.random.split(KEY, 64)


@pytest.fixture
def task(rng):
    """`episodic`, and its transitions and mean costs in the form that the references take."""
    mdp, policy = episodic(rng)
    stay = np.eye(STATES)[:, None]
    transition = np.where(np.asarray(mdp._used)[..., None], np.float64(mdp.transition), stay)
    cost = (transition * np.nan_to_num(mdp.reward)).sum(-1) * np.asarray(mdp._used)
    return mdp, np.nan_to_num(policy, nan=1 / ACTIONS), transition, cost


def assert_mean(samples, expected, bias=1e-6):
    error = np.std(samples, 0, ddof=1) / len(samples) ** 0.5
    assert (np.abs(np.mean(samples, 0) - expected) <= 4 * error + bias).all()


def assert_calibrated(estimate, expected):
    """Runs are right on average, and scatter by about their standard errors."""
    mean, error = jax.device_get(estimate)
    assert_mean(mean, expected)
    assert_allclose(mean.std(0), np.sqrt((error**2).mean(0)), rtol=0.35, atol=1e-7)


def test_monte_carlo_values(task):
    mdp, policy, transition, cost = task
    expected = reference.values(transition, cost, 0.8, policy)
    assert_calibrated(learning.monte_carlo(RUNS, mdp, policy, 20, 64), expected)


@pytest.mark.slow
def test_reinforce_is_unbiased_and_baselines_help(task, rng):
    mdp, _, transition, cost = task
    logits = np.where(mdp.available, rng.normal(size=cost.shape), -np.inf)
    expected = reference.policy_gradient(transition, cost, 0.8, np.float64(mdp.initial), logits)
    keys = jax.random.split(KEY, 300)  # with few episodes each, a biased baseline would show
    plain = learning.reinforce(keys, mdp, logits, 8, 64, baseline=np.zeros(STATES))
    helped = learning.reinforce(keys, mdp, logits, 8, 64)
    assert_calibrated(plain, expected)
    assert_calibrated(helped, expected)
    assert np.var(helped.mean, 0).sum() < 0.7 * np.var(plain.mean, 0).sum()


def test_td_lambda_converges(task):
    mdp, policy, transition, cost = task
    for lambda_ in (0.0, 0.8):
        found = learning.td_lambda(RUNS, mdp, policy, 10_000, lambda_=lambda_, episode_length=6)
        assert_mean(np.asarray(found), reference.values(transition, cost, 0.8, policy), bias=2e-3)


def test_td_lambda_is_the_online_lambda_return_algorithm(float64):
    successor, reward, path = [1, 2, 1], np.array([1.0, -2, 5]), [0, 1, 2, 1, 2, 1, 2]
    mdp = jaxmdp.reward_process(np.eye(3)[successor], reward, 0.9, initial=[1, 0, 0])
    values = np.array([3.0, 1, 4])
    found = learning.td_lambda(
        KEY, mdp, None, 12, lambda_=0.7, learning_rate=0.4, episode_length=6, values=values
    )
    for _ in range(2):
        start, foreseen = values, []
        for horizon in range(1, 7):
            foreseen.append(values[path[horizon]])
            targets = [foreseen[-1]]
            for t in reversed(range(horizon)):
                targets.insert(0, reward[path[t]] + 0.9 * (0.3 * foreseen[t] + 0.7 * targets[0]))
            values = start.copy()
            for state, target in zip(path[:horizon], targets, strict=False):
                values[state] += 0.4 * (target - values[state])
    assert_allclose(found, values, rtol=1e-12)


@pytest.mark.parametrize("learner", [learning.q_learning, learning.sarsa])
def test_control_converges(task, learner):
    mdp, _, transition, cost = task
    available, used = np.asarray(mdp.available), np.asarray(mdp._used)
    epsilon = 0.6 if learner is learning.sarsa else 0
    expected = np.zeros(cost.shape)
    for _ in range(200):
        best, mean = expected.min(1, where=available, initial=99), expected.mean(1, where=available)
        expected = cost + 0.8 * transition @ ((1 - epsilon) * best + epsilon * mean)

    found = jax.device_get(learner(RUNS, mdp, 20_000, epsilon=0.6))
    assert_mean(found.q_values[:, available], expected[available], bias=0.01)
    assert (found.q_values[:, ~available] == np.inf).all()
    assert (found.visits[:, ~used] == 0).all()


def test_exploration_schedules_and_traced_faults():
    bandit = jaxmdp.MDP(np.ones((1, 3, 1)), [[1, 2, 3]], 0.0)
    first_only = np.arange(30) == 0

    @jax.jit
    @jax.vmap
    def run(epsilon, rates):
        return learning.q_learning(RUNS, bandit, 30, epsilon=epsilon, learning_rate=rates)

    rates = np.outer([0.5, 2, 0.5], first_only)
    q_values, visits, rewards = jax.device_get(run(np.array([0, 0, 0.6]), rates))
    chosen = visits[0, :, 0].argmax(1)
    assert set(chosen) == {0, 1, 2}
    assert_array_equal(rewards[0], np.tile(chosen[:, None] + 1, 30))
    assert_array_equal(q_values[0, :, 0], np.diag([0.5, 1, 1.5])[chosen])
    assert np.isnan(q_values[1]).all()
    repeated = rewards[2, :, 1:] == rewards[2, :, :1]
    assert_mean(repeated.ravel(), 0.4 + 0.6 / 3)


def test_models_from_experience(task):
    mdp, policy, *_ = task
    runs = jax.device_get(simulate(RUNS, mdp, policy, 60))
    moves = [x[runs.active] for x in (runs.states[:, :-1], runs.actions, runs.states[:, 1:])]
    experience = learning.summarize(runs, STATES, ACTIONS)
    counts = count(mdp.transition.shape, *moves)
    tries = counts.sum(-1, keepdims=True)
    assert_array_equal(experience.counts, counts)
    paid = (counts * np.nan_to_num(mdp.reward)).sum(-1)
    assert_allclose(experience.reward, paid / tries[..., 0].clip(1), rtol=1e-6)
    likeliest = learning.estimate_model(*experience, 0.8, terminal=mdp.terminal)
    assert_allclose(likeliest.transition, np.where(tries, counts / tries.clip(1), 0.2), rtol=1e-6)


def test_models_from_the_posterior():
    counts, prior = np.array([[[3, 0, 1]], [[0, 0, 0]], [[0, 40, 9]]]), np.array([0.5, 0, 2])
    drawn = learning.sample_model(jax.random.split(KEY, 2000), counts, [0, 1, 2], 0.8, prior=prior)
    weights = counts + prior
    mean = reference.distribution(weights)
    assert_mean(np.float64(drawn.transition), mean, bias=0)
    variance = mean * (1 - mean) / (weights.sum(-1, keepdims=True) + 1)
    assert_allclose(np.var(np.float64(drawn.transition), 0), variance, rtol=0.2)


def test_mean_rewards_survive_long_sums():
    zeros = np.zeros(2_000_001, int)
    runs = Trajectory(zeros, zeros[1:], np.full(len(zeros) - 1, 0.1), None, None)
    assert_allclose(learning.summarize(runs, 1, 1).reward, 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: learning.q_learning(KEY, mdp, 5, epsilon=2), "epsilon is 2"),
        (lambda mdp: learning.sarsa(KEY, mdp, 5, learning_rate=[0.1] * 4), r"shape \(4,\)"),
        (lambda mdp: learning.sarsa(KEY, mdp, 5, episode_length=0), "episode_length is 0"),
        (lambda mdp: learning.sarsa(KEY, mdp, 5, q_values=[[0, jnp.nan]]), r"q_values\[0, 1\]"),
        (lambda mdp: learning.td_lambda(KEY, mdp, [2], 5), r"policy\[0\] is 2"),
        (lambda mdp: learning.monte_carlo(KEY, mdp, [0], 0, 5), "episodes is 0"),
        (lambda mdp: learning.reinforce(KEY, mdp, [[0, 0]], 2, 5, baseline=0), "baseline has"),
        (lambda mdp: learning.estimate_model([[[-1]]], [0], 0.9), r"counts\[0, 0, 0\] is -1"),
        (lambda mdp: learning.summarize(Trajectory([0, 3], [0], [1], [1], [1]), 2, 1), "states"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(jaxmdp.MDP(np.ones((1, 2, 1)), [[0, 1]], 0.9))
