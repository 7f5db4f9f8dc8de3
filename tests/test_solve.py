import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp import MDP, Status, solve
from tests import models, reference
from tests.reference import relative_error


def test_optimum_is_the_best_deterministic_policy(rng):
    transition, reward = models.assorted(rng, 4, 3, np.float32)
    values = np.asarray(solve(MDP(transition, reward, 0.95)).values)
    for found, *model in zip(values, transition, reward, strict=True):
        assert relative_error(found, reference.best_of_all_policies(*model, 0.95)) <= 1e-5


def test_optimum_matches_a_linear_programme_and_beats_stochastic_policies(rng):
    transition, reward = models.assorted(rng, 40, 3, np.float32, each=3)
    values = np.asarray(solve(MDP(transition, reward, 0.95)).values)
    for found, *model in zip(values, transition, reward, strict=True):
        assert relative_error(found, reference.linear_programme(*model, 0.95)) <= 1e-5
        slack = 1e-5 * np.abs(found).max()
        assert np.abs(found).max() <= np.abs(model[1]).max() / 0.05 + slack
        for policy in rng.dirichlet(np.full(3, 0.3), (5, 40)):
            assert (reference.values(*model, 0.95, policy) <= found + slack).all()


@pytest.fixture
def model(rng):
    """Rewards in 64ths, to which float32 can add a large constant exactly."""
    transition, reward = models.sparse(rng, 20, 3, successors=4)
    return transition, np.round(64 * reward) / 64


def test_costs_mirror_rewards(model):
    transition, reward = model
    reward[0, 1] = -np.inf
    gains, costs = solve(MDP(*model, 0.9)), solve(MDP(transition, -reward, 0.9, minimize=True))
    assert_array_equal(costs.actions, gains.actions)
    assert_allclose(costs.values, -gains.values, rtol=1e-6)
    assert_allclose(costs.q_values, -gains.q_values, rtol=1e-6)
    assert costs.advantages[0, 1] == np.inf
    assert not costs.optimal_actions[0, 1]


@pytest.mark.parametrize("family", [models.sparse, models.reducible])
@pytest.mark.parametrize("per_transition", [False, True])
def test_a_constant_in_the_rewards_changes_no_action(rng, family, per_transition):
    transition, reward = family(rng, 20, 3)
    if per_transition:
        reward = reward[..., None] + rng.random(transition.shape)
    reward = np.round(8 * reward) / 8
    plain, shifted = (solve(MDP(transition, reward + offset, 0.99)) for offset in (0, 1e6))
    assert shifted.converged
    assert_array_equal(shifted.optimal_actions, plain.optimal_actions)
    assert_allclose(shifted.advantages, plain.advantages, rtol=1e-5, atol=1e-4)


def test_a_prohibitive_penalty_changes_nothing(model):
    transition, reward = model
    plain = solve(MDP(*model, 0.9999))
    reward[np.arange(20), np.argmin(plain.advantages, 1)] = -1e9
    penalised = solve(MDP(transition, reward, 0.9999))
    assert penalised.converged
    assert_array_equal(penalised.optimal_actions, plain.optimal_actions)
    assert_allclose(penalised.values, plain.values, rtol=1e-5)
    assert penalised.error_bound < 1e-4 * plain.values.max()


def test_a_ruinous_state_costs_the_others_no_accuracy(model):
    transition, reward = model
    transition[1:, 1:, 1] += transition[1:, 1:, 0]
    transition[1:, 1:, 0] = 0
    transition[0], reward[0] = np.eye(20)[0], -1e9
    solution = solve(MDP(transition, reward, 0.99))
    safe = np.where(transition[1:, :, 0] > 0, -np.inf, reward[1:])
    expected = reference.optimum(transition[1:, :, 1:], safe, 0.99)
    assert relative_error(solution.values[1:], expected) <= 1e-4
    assert_array_equal(solution.optimal_actions[1:].sum(1), 1)


@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_ties_between_closed_classes_are_found(rng, discount):
    inner, paid = models.sparse(rng, 9, 2, successors=4)
    order = rng.permutation(9)
    transition, reward = np.zeros((20, 2, 20)), np.zeros((20, 2))
    transition[2:11, :, 2:11], reward[2:11] = inner, paid
    transition[11:, :, 11:], reward[11:] = inner[order][:, :, order], paid[order]
    transition[:2, 0, 2 + order[0]] = transition[:2, 1, 11] = 1
    reward[1, 1] = -0.1
    for method in ("auto", "policy_iteration"):
        solution = solve(MDP(transition, reward, discount), method=method)
        assert solution.converged
        assert solution.optimal_actions[:2].tolist() == [[True, True], [True, False]]


def test_a_warm_start_keeps_ties():
    room, transition = np.array([[2, 6], [3, 5]]) / 8, np.zeros((5, 2, 5))
    transition[1:3, :, 1:3], transition[3:, :, 3:] = room[:, None], room[::-1, ::-1][:, None]
    transition[0, 0, 1] = transition[0, 1, 4] = 1
    mdp = MDP(transition, [0, 0, 3, 3, 0], 0.99)
    assert solve(mdp, warm_start=solve(mdp)).optimal_actions[0].all()


def test_closed_classes_do_not_make_a_worse_action_a_tie():
    stay = np.repeat(np.eye(20)[:, None], 3, axis=1)
    solution = solve(MDP(stay, np.linspace(0, 1, 20)[:, None] - [0, 0.001, 0], 0.9999))
    assert_array_equal(solution.optimal_actions, [[True, False, True]] * 20)


def test_waiting_does_not_tie_with_collecting_a_reward():
    mdp = MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[0, 1], [0, 0]], 0.9999)
    assert solve(mdp, method="policy_iteration").optimal_actions[0].tolist() == [False, True]


def test_rounding_does_not_keep_two_policies_swapping():
    states, cells = np.arange(60), np.eye(60)
    transition = np.stack([cells[np.maximum(states - 1, 0)], cells[np.minimum(states + 1, 59)]], 1)
    reward = np.random.default_rng(355).random((60, 2))
    assert solve(
        MDP(transition, reward, 0.9999, terminal=states == 59), max_iterations=600
    ).converged


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="200,000 tiny sweeps")
def test_value_iteration_converges_on_a_periodic_model():
    transition = np.stack([np.roll(np.eye(8), step, axis=1) for step in (1, 3, 5)], axis=1)
    mdp = MDP(transition, [-1] * 6 + [1000, 0], 0.9999, terminal=np.arange(8) == 7)
    solution = solve(mdp, method="value_iteration")
    assert solution.converged
    assert_allclose(solution.values[6], (1000 - 0.9999) / (1 - 0.9999**2), rtol=1e-5)


def test_terminal_states_are_worth_exactly_zero(model):
    transition, reward = model
    terminal = np.arange(20) < 2
    expected = reference.optimum(
        transition * ~terminal[:, None, None], reward * ~terminal[:, None], 0.99
    )
    transition[terminal], reward[terminal] = np.nan, np.nan
    solution = solve(MDP(transition, reward, 0.99, terminal=terminal))
    assert relative_error(solution.values, expected) <= 1e-5
    assert_array_equal(solution.q_values[:2], 0)


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1e30])
def test_rewards_of_any_size(model, scale):
    solution = solve(MDP(model[0], scale * model[1], 0.99))
    assert solution.converged
    assert_allclose(solution.values, scale * reference.optimum(*model, 0.99), rtol=1e-5)


@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_rewards_that_underflow_are_not_called_converged(model, discount):
    terminal = np.arange(len(model[0])) < 2
    solution = solve(MDP(model[0], 1e-37 * model[1], discount, terminal=terminal))
    assert (solution.status, solution.error_bound) == (Status.PRECISION_LIMIT, np.inf)
    assert solve(MDP(model[0], 1e-27 * model[1], discount, terminal=terminal)).converged


def test_values_that_overflow_are_not_called_converged(model):
    assert solve(MDP(model[0], 1e38 * model[1], 0.99)).status == Status.PRECISION_LIMIT


def test_rtol(model):
    mdp, best = MDP(*model, 0.99), reference.optimum(*model, 0.99)
    loose, impossible = solve(mdp, rtol=1e-2), solve(mdp, rtol=1e-9)
    assert loose.converged
    assert loose.iterations < impossible.iterations
    assert relative_error(loose.values, best) <= 1e-2
    assert impossible.status == Status.PRECISION_LIMIT
    assert relative_error(impossible.values, best) <= 1e-6


def test_warm_start(rng):
    model = models.slow_mixing(rng, 20, 3)
    mdp, best = MDP(*model, 0.99), reference.optimum(*model, 0.99)
    cold = solve(mdp)
    warm = solve(mdp, warm_start=cold)
    assert warm.iterations < cold.iterations
    for start in (cold, 1e30 * rng.normal(size=20), np.zeros(20)):
        solution = solve(mdp, warm_start=start)
        assert solution.converged
        assert relative_error(solution.values, best) <= 1e-5


def test_the_policy_is_the_actions(model):
    solution = solve(MDP(*model, 0.9))
    assert_array_equal(solution.policy, np.eye(3)[solution.actions])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "newton"}, "method is 'newton'"),
        ({"rtol": -1.0}, "rtol is -1"),
        ({"rtol": np.nan}, "rtol is nan"),
        ({"max_iterations": 0}, "max_iterations is 0"),
        ({"warm_start": np.zeros(3)}, r"warm_start has shape \(3,\)"),
        ({"warm_start": np.full(20, np.nan)}, r"warm_start\[0\] is nan"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(ValueError, match=message):
        solve(MDP(*model, 0.9), **options)
