"""`Successors` give the answers and derivatives of the dense arrays that they stand for."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, Status, Successors
from jaxmdp.core.scheduling import batching
from jaxmdp.core.transitions import listed
from tests import exact, models, reference
from tests.reference import RTOL, relative_error


@pytest.fixture
def as_if_large(monkeypatch):
    """Sends small models down the path of large ones. Their sizes must be used by no other test."""
    monkeypatch.setattr(batching, "_MAX_DENSIFIED_STATES", 0)
    monkeypatch.setattr(listed, "MAX_FACTORED_STATES", 0)


def random_table(rng, shape, size):
    """Rows with repeated next states and zero probabilities."""
    weights = rng.exponential(size=(*shape, size))
    weights[..., -1] *= rng.random(shape) < 0.5
    return Successors(rng.integers(shape[-2], size=weights.shape), reference.distribution(weights))


def dense(table):
    targets = jax.nn.one_hot(table.next_state, table.next_state.shape[-3])
    return (table.probability[..., None] * targets).sum(-2)


def test_hard_models_without_a_matrix(rng, as_if_large, dtype):
    transition, reward = models.assorted(rng, 11, 3, dtype, each=1)
    table = Successors(np.broadcast_to(np.arange(11), transition.shape), transition)
    policy = rng.dirichlet(np.ones(3), reward.shape[:2])
    for discount in (0.0, 0.9, 0.9999):
        mdp = MDP(table, reward, discount)
        solution, occupancy = jaxmdp.solve(mdp), np.asarray(jaxmdp.occupancy(mdp, policy))
        assert solution.converged.all()
        for index, model in enumerate(zip(transition, reward, strict=True)):
            best = reference.optimum(*model, discount)
            scale = reference.optimum(model[0], np.abs(model[1]), discount).max()
            error = np.abs(np.asarray(solution.values)[index] - best).max()
            assert error <= min(RTOL[dtype] * scale, np.asarray(solution.error_bound)[index])
            visits = reference.visits(model[0], discount, policy[index]).mean(0)
            assert relative_error(occupancy[index].sum(1), visits) <= RTOL[dtype]


QUANTITIES = {
    "solve": lambda mdp, policy: jaxmdp.solve(mdp).q_values,
    "soft": lambda mdp, policy: jaxmdp.solve_soft(mdp, 0.5).log_policy,
    "return": lambda mdp, policy: jaxmdp.expected_return(mdp, policy, temperature=0.1),
    "horizon": lambda mdp, policy: jaxmdp.solve_finite_horizon(mdp, 3).values,
    "matrices": lambda mdp, policy: (
        jaxmdp.policy_transition(mdp, policy) + jaxmdp.successor_representation(mdp, policy)
    ),
    "backup": lambda mdp, policy: jaxmdp.backup(mdp, policy[:, 0]),
}


@pytest.mark.parametrize("name", QUANTITIES)
@pytest.mark.slow
def test_results_and_gradients_match_dense_ones(rng, as_if_large, name):
    table, policy = random_table(rng, (9, 2), 5), rng.dirichlet(np.ones(2), 9)
    reward, terminal = rng.random((9, 2)), np.arange(9) == 4

    def results(store):
        def total(probability, reward, policy):
            transition = store(Successors(table.next_state, probability))
            result = QUANTITIES[name](MDP(transition, reward, 0.9, terminal=terminal), policy)
            return jnp.sin(result).sum(), result

        gradient = jax.grad(total, (0, 1, 2), has_aux=True)
        return jax.tree.leaves(jax.jit(gradient)(table.probability, reward, policy))

    for found, expected in zip(results(lambda table: table), results(dense), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def shortened(transition, size):
    """The table of dense rows with at most `size` possible next states."""
    next_state = np.argsort(-transition, -1)[..., :size]
    return Successors(next_state, np.take_along_axis(transition, next_state, -1))


@pytest.mark.slow
def test_the_undiscounted_optimum_without_a_matrix(as_if_large):
    counts, reward, gain, bias, policies = (part[:64] for part in exact.solved())
    solution = jaxmdp.solve(MDP(shortened(counts / exact.PARTS, 2), reward / 10, 1))
    solution = jax.device_get(solution)
    assert_array_equal(solution.status, np.where(gain.any(1), Status.UNBOUNDED, Status.CONVERGED))
    expected = np.where(gain == 0, bias / 10, np.copysign(np.inf, gain))
    assert_allclose(solution.values, expected, 1e-5, 1e-6)
    exact.assert_optimal(solution, policies)


@pytest.mark.slow
def test_undiscounted_results_and_gradients_match_dense_ones(rng, as_if_large):
    counts, reward, *_ = (part[:64] for part in exact.solved())
    table = shortened(counts / exact.PARTS, 2)
    policy, start = rng.dirichlet([3, 3], reward.shape[:2]), np.array([0.5, 0.5, 0, 0, 0])
    policy[::2] = policy[::2].round()
    terminal = rng.random(reward.shape[:2]) < 0.15

    def results(store):
        def total(scale, reward):
            # Scaling keeps the classes as they are.
            rows = scale * table.probability
            transition = store(Successors(table.next_state, rows / rows.sum(-1, keepdims=True)))
            mdp = MDP(transition, reward, 1, terminal=terminal, initial=start)
            average = jaxmdp.evaluate_average(mdp, policy)
            found = average.gain, average.bias, jaxmdp.occupancy(mdp, policy)
            return sum(jnp.sin(jnp.where(x < np.inf, x, 0)).sum() for x in found), found

        gradient = jax.jit(jax.grad(total, (0, 1), has_aux=True))
        return jax.tree.leaves(gradient(np.ones(table.probability.shape), reward / 10))

    for found, expected in zip(results(lambda table: table), results(dense), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.slow
def test_long_walks_get_the_right_gain_or_none(rng, as_if_large):
    """The trap on the right pays. It may be unlikely, or take too long to reach."""
    size = 100
    states = np.arange(size)
    walk = np.stack([states - 1, states + 1, states], 1)
    walk[[0, -1]] = [[0], [size - 1]]
    right = np.array([np.full(size, 0.5), np.full(size, 0.1), np.where(states < 50, 0.9, 0.1)])
    rows = np.stack([1 - right, right, 0 * right], 2)
    # The last model mixes quickly.
    next_state = np.array([walk, walk, walk, rng.integers(size, size=walk.shape)])
    table = Successors(next_state[:, :, None], np.append(rows, [0 * walk + 1 / 3], 0)[:, :, None])
    reward = np.array([*3 * [states == size - 1], rng.random(size)])
    solution = jaxmdp.solve_average(MDP(table, reward, 1))
    assert_array_equal(solution.converged, [True, True, False, True])
    fair, unlikely, stuck, mixing = np.asarray(solution.gain)
    assert_allclose(fair, states / (size - 1), atol=1e-6)
    assert_allclose(unlikely, 9.0 ** (states + 1 - size), atol=1e-6)
    assert_array_equal(unlikely > 0, states > 0)
    assert np.isnan(stuck).all()
    chain = np.eye(size)[next_state[3]].mean(1)
    assert_allclose(mixing, np.linalg.matrix_power(chain, 1000) @ reward[3], 1e-5)


@pytest.mark.slow
def test_no_criterion_forms_a_matrix():
    size = 3001

    def total(reward, discount, table):
        mdp, policy = MDP(table, reward, discount), jax.nn.softmax(reward)
        results = (
            jaxmdp.solve(mdp).values,
            jaxmdp.solve_soft(mdp, 1.0).values,
            jaxmdp.solve_average(mdp).bias,
            jaxmdp.solve_finite_horizon(mdp, 2).values,
            jaxmdp.evaluate(mdp, policy),
            jaxmdp.occupancy(mdp, policy),
        )
        return sum(result.sum() for result in results)

    table = Successors(np.zeros((size, 2, 3), int), np.zeros((size, 2, 3)))
    program = jax.jit(jax.grad(total, (0, 1))).lower(np.zeros((size, 2)), 0.9, table).as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", program))
    largest = max(np.prod([int(n) for n in shape.split("x")[:-1]]) for shape in shapes)
    assert 6 * size <= largest <= 32 * size


@pytest.mark.slow
def test_a_batch_that_shares_its_next_states(rng):
    table, reward = random_table(rng, (150, 2), 3), rng.random((150, 2, 3))
    rows = rng.dirichlet(np.ones(3), (3, 150, 2))

    def values(probability):
        return jaxmdp.solve(MDP(Successors(table.next_state, probability), reward, 0.999)).values

    for found, probability in zip(jax.jit(jax.vmap(values))(rows), rows, strict=True):
        transition = np.asarray(dense(Successors(table.next_state, probability)))
        best = reference.optimum(transition, (probability * reward).sum(2), 0.999)
        assert relative_error(found, best) <= 1e-5


def test_small_models_stack_and_index(rng):
    members = [MDP(random_table(rng, (4, 2), 3), rng.random((4, 2)), 0.9) for _ in range(3)]
    mdps = jaxmdp.stack(members)
    assert_array_equal(mdps[2].transition.next_state, members[2].transition.next_state)
    assert repr(mdps[0]) == "MDP(4 states, 2 actions, 3 successors, discount 0.9, float32)"
    for found, member in zip(jaxmdp.solve(mdps).values, members, strict=True):
        best = reference.optimum(np.asarray(dense(member.transition)), member.reward, 0.9)
        assert relative_error(found, best) <= 1e-5


def test_each_place_in_a_row_pays_its_own_reward():
    table = Successors([[[1, 1, 0]], [[-1, -1, -1]]], [[[0.25, 0.75, 0]], [[0, 0, 0]]])
    mdp = MDP(table, [[[1, 2, 9]], [[0, 0, 0]]], 0.9, terminal=[False, True])
    keys = jax.random.split(jax.random.key(0), 4000)
    runs = jaxmdp.simulate(keys, mdp, None, 2, state=0)
    assert_array_equal(np.unique(runs.states, axis=0), [[0, 1, 1]])
    for rewards in (runs.rewards[:, 0], jaxmdp.step(keys, mdp, 0, 0).reward):
        assert_array_equal(np.unique(rewards), [1, 2])
        assert abs(rewards.mean() - 1.75) < 4 * np.sqrt(0.25 * 0.75 / 4000)


@pytest.mark.parametrize(
    ("next_state", "probability", "message"),
    [
        ([[[0, 2]], [[0, 1]]], 0.5, r"next_state\[0, 0, 1\] is 2, but states run from 0 to 1"),
        ([[[0, 1]], [[-1, 1]]], 0.5, r"next_state\[1, 0, 0\] is -1"),
        ([[[0, 2**32]], [[0, 1]]], 0.5, "is 4294967296"),
        ([[[0, 1]], [[0, 1]]], 0.4, r"probability\[0, 0\] sums to 0.8"),
        ([[[0.5, 0.5]], [[0.5, 0.5]]], 0.5, "must hold integers"),
        ([[0, 1], [0, 1]], 0.5, r"must be \[..., S, A, K\]"),
    ],
)
def test_bad_tables_are_refused(next_state, probability, message):
    with pytest.raises(ValueError, match=message):
        MDP(Successors(next_state, np.full(np.shape(next_state), probability)), [0, 1], 0.9)


def test_a_traced_state_out_of_range_spoils_its_own_member():
    def backed_up(state):
        table = Successors(jnp.full((2, 1, 1), state), np.ones((2, 1, 1)))
        return jaxmdp.backup(MDP(table, [0, 1], 0.5), [4, 8])[0, 0]

    assert_array_equal(jax.vmap(backed_up)(jnp.array([1, 2, -1])), [4, np.nan, np.nan])


def test_a_matrix_of_a_large_model_is_refused():
    size = 2_000_000
    mdp = MDP(Successors(np.zeros((size, 1, 1), int), np.ones((size, 1, 1))), np.zeros(size), 0.9)
    for function in (jaxmdp.policy_transition, jaxmdp.successor_representation):
        with pytest.raises(MemoryError, match=r"2000000.*2000000"):
            function(mdp)
