"""The accuracy promise, on hard models, through every schedule."""

import jax
import numpy as np
import pytest

import jaxmdp
from jaxmdp.core.factoring import factors, on_chip
from jaxmdp.core.iteration import choice
from jaxmdp.core.scheduling import batching, stragglers
from jaxmdp.core.transitions import shortlist
from tests import models, reference
from tests.marks import slow
from tests.reference import RTOL, relative_error

DISCOUNTS = [0.0, 0.5, 0.9, 0.99, 0.9999]
# Systems are inverted side by side, inverted one by one, and factored by LAPACK.
SIZES, LARGE = [6, 22], 90


def check_optimal(solution, transition, reward, discount, rtol):
    solution = jax.device_get(solution)
    assert solution.converged.all()
    for index, model in enumerate(zip(transition, np.float64(reward), strict=True)):
        best = reference.optimum(*model, discount)
        actions = solution.actions[index]
        scale = reference.values(model[0], np.abs(model[1]), discount, actions).max()
        error = np.abs(solution.values[index] - best).max()
        assert error <= rtol * scale
        # The reference has rounding of its own.
        assert error <= solution.error_bound[index] + 1e-15 * scale / (1 - discount)
        assert (best - reference.values(*model, discount, actions)).max() <= rtol * scale
        q_values = reference.q_values(*model, discount, best)
        assert np.abs(solution.q_values[index] - q_values).max() <= 2 * rtol * scale


def check_evaluation(transition, reward, discount, policy):
    mdp = jaxmdp.MDP(transition, reward, discount)
    rtol = RTOL[mdp.dtype]
    values, occupancy = (np.asarray(f(mdp, policy)) for f in (jaxmdp.evaluate, jaxmdp.occupancy))
    for index, (rows, paid) in enumerate(zip(transition, np.float64(reward), strict=True)):
        visits = reference.visits(rows, discount, policy[index])
        scale = reference.values(rows, np.abs(paid), discount, policy[index]).max()
        expected = reference.values(rows, paid, discount, policy[index])
        assert np.abs(values[index] - expected).max() <= rtol * scale
        assert relative_error(occupancy[index].sum(1), visits.mean(0)) <= rtol


@pytest.mark.parametrize("size", [*SIZES, LARGE])
def test_solve(rng, size, dtype):
    transition, reward = models.assorted(rng, size, 3, dtype, each=3)
    for discount in DISCOUNTS:
        solution = jaxmdp.solve(jaxmdp.MDP(transition, reward, discount))
        check_optimal(solution, transition, reward, discount, RTOL[dtype])


@pytest.mark.parametrize("size", [6, 150])
@pytest.mark.slow
def test_solve_one_model_at_a_time(rng, size):
    # Alone, a fast-mixing model cannot lean on the exact steps that others in its group need.
    for transition, reward in zip(*models.assorted(rng, size, 3, np.float32, each=1), strict=True):
        for discount in DISCOUNTS[2:]:
            solution = jaxmdp.solve(jaxmdp.MDP(transition[None], reward[None], discount))
            check_optimal(solution, [transition], [reward], discount, 1e-5)
            policy = rng.dirichlet(np.ones(3), (1, size))
            check_evaluation(transition[None], reward[None], discount, policy)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "method", ["value_iteration", "policy_iteration", "modified_policy_iteration"]
)
def test_methods(rng, size, method):
    transition, reward = models.assorted(rng, size, 3, np.float32, each=1)
    # A GPU spends tens of microseconds on a sweep of any size, and 0.9999 needs 100,000 of them.
    for discount in (0.9, 0.9999 if jax.default_backend() == "cpu" else 0.99):
        solution = jaxmdp.solve(jaxmdp.MDP(transition, reward, discount), method=method)
        check_optimal(solution, transition, reward, discount, 1e-5)


@pytest.mark.parametrize("size", [*SIZES, slow(LARGE)])
def test_evaluate_and_occupancy(rng, size, dtype):
    transition, reward = models.assorted(rng, size, 3, dtype)
    policy = rng.dirichlet(np.ones(3), reward.shape[:2])
    for discount in DISCOUNTS:
        check_evaluation(transition, reward, discount, policy)


@pytest.mark.slow
def test_large_chains_that_look_as_if_they_mix_at_once():
    """In one, many equal terms round the same way. The other has clusters, with rare restarts."""
    size, restart = 1000, 0.003
    half = np.arange(size) < size // 2
    even = reference.distribution(np.where(half, 1.3, 1.0) * np.ones((size, 1)))
    clusters = (half[:, None] == half) * 1.0
    clusters[0], clusters[:, 0] = 1, 0
    clusters = (1 - restart) * reference.distribution(clusters) + restart * np.eye(size)[0]
    reward = np.pad([0.5, 1, -1], (0, size - 3)) + 2.0**-21 * ~half
    for chain in (even, clusters):
        mdp, resolvent = jaxmdp.reward_process(chain, reward, 0.999), np.eye(size) - 0.999 * chain
        visits = np.linalg.solve(resolvent.T, np.full(size, 1 / size))
        assert relative_error(jaxmdp.occupancy(mdp)[:, 0], visits) <= 3e-6
        shares = np.linalg.solve(np.eye(size) - chain.T + 1, np.ones(size))
        assert relative_error(jaxmdp.chains.stationary_distribution(chain), shares) <= 1e-5
        bias = np.linalg.solve(np.eye(size) - chain + shares, reward - shares @ reward)
        assert relative_error(jaxmdp.evaluate_average(mdp).bias, bias) <= 1e-5


@pytest.mark.slow
def test_dense_rows_with_few_next_states(rng, monkeypatch):
    monkeypatch.setattr(shortlist, "_MIN_STATES", 0)
    monkeypatch.setattr(choice, "_LISTED_ENTRY_COST", 1)
    # A size that no other test uses. Some rows of the last maze are too long to list.
    mazes = jaxmdp.problems.maze(jax.random.split(jax.random.key(0), 4), 11, 13)
    transition = np.where(np.asarray(mazes.terminal)[..., None, None], 0, mazes.transition)
    reward = np.where(mazes.terminal[..., None], 0, mazes.reward)
    transition[3, 1, 1] = 1 / 143
    rows = transition + ~transition.any(3, keepdims=True) / np.float32(143)
    for discount in DISCOUNTS[3:]:
        solution = jaxmdp.solve(jaxmdp.MDP(rows, reward, discount, terminal=mazes.terminal))
        check_optimal(solution, transition, reward, discount, 1e-5)
        for model in zip(transition, reward, np.asarray(solution.optimal_actions), strict=True):
            best = reference.optimum(*model[:2], discount)
            assert model[2][
                reference.q_values(*model[:2], discount, best) > best[:, None] - 1e-11
            ].all()


@pytest.mark.parametrize("size", [6, 41, 300])
def test_successor_representation(rng, size):
    transition, reward = models.assorted(rng, size, 2, np.float32, each=1)
    actions = rng.integers(2, size=reward.shape[:2])
    found = jaxmdp.successor_representation(jaxmdp.MDP(transition, reward, 0.9999), actions)
    for rows, policy, matrix in zip(transition, actions, np.asarray(found), strict=True):
        assert relative_error(matrix, reference.visits(rows, 0.9999, policy)) <= 1e-5


@pytest.mark.parametrize(("size", "in_registers"), [(7, False), (19, False), (21, True)])
@pytest.mark.slow
def test_accelerator_schedule(rng, monkeypatch, size, in_registers):
    monkeypatch.setattr(
        batching, "cpu_plan", lambda *args: batching.accelerator_plan(*args, size > 7)
    )
    monkeypatch.setattr(batching, "_runs_on_chip", lambda: in_registers)
    # The kernel itself needs a card, and has tests of its own.
    monkeypatch.setattr(
        on_chip, "invert", lambda rows, scale, leak: factors.invert(scale[..., None] * rows, leak)
    )
    monkeypatch.setattr(stragglers, "_MIN_LANES", 100)
    # Shapes that no other test uses, so that no compiled schedule is reused. The hard members are
    # few enough to be finished apart.
    easy = zip(*(models.fast_mixing(rng, size, 5) for _ in range(91)), strict=True)
    hard = models.assorted(rng, size, 5, np.float32, each=1)
    transition, reward = (np.float32([*a, *b]) for a, b in zip(easy, hard, strict=True))
    for discount in DISCOUNTS[2:]:
        solution = jaxmdp.solve(jaxmdp.MDP(transition, reward, discount))
        check_optimal(solution, transition, reward, discount, 1e-5)
        check_evaluation(transition, reward, discount, rng.dirichlet(np.ones(5), reward.shape[:2]))


@pytest.mark.parametrize("size", SIZES)
def test_error_bound_holds_when_stopped_early(rng, size):
    transition, reward = models.assorted(rng, size, 3, np.float32, each=1)
    mdp = jaxmdp.MDP(transition, reward, 0.999)
    best = [reference.optimum(*model, 0.999) for model in zip(transition, reward, strict=True)]
    for limit in (1, 2, 7):
        solution = jaxmdp.solve(mdp, max_iterations=limit)
        assert (np.abs(solution.values - np.array(best)).max(1) <= solution.error_bound).all()
        assert (solution.iterations <= limit).all()
        assert (solution.status[~solution.converged] == jaxmdp.Status.MAX_ITERATIONS).all()
    assert not jaxmdp.solve(mdp, max_iterations=1).converged.any()


@pytest.mark.parametrize("size", [*SIZES, slow(LARGE)])
@pytest.mark.parametrize("discount", [1 - 1e-6, 1 - 1e-8])
def test_status_is_honest_beyond_the_promised_discounts(rng, size, discount):
    transition, reward = models.assorted(rng, size, 3, np.float32, each=3)
    solution = jax.device_get(jaxmdp.solve(jaxmdp.MDP(transition, reward, discount)))
    for index, model in enumerate(zip(transition, np.float64(reward), strict=True)):
        best = reference.optimum(*model, discount)
        error = np.abs(solution.values[index] - best).max()
        assert not error > solution.error_bound[index]
        if solution.status[index] != jaxmdp.Status.PRECISION_LIMIT:
            assert solution.converged[index]
            assert error <= 1e-5 * np.abs(best).max()


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, 78])
def test_visits_round_a_cycle_with_many_rare_jumps(size):
    """Each row is one large entry and many equal small ones, which all round the same way."""
    for jump in (1e-3, 1e-4, 1e-5):
        rows = (1 - jump) * np.roll(np.eye(size), 1, 1) + jump / size
        mdp = jaxmdp.reward_process(rows, np.zeros(size), 0.9999, initial=np.eye(size)[0])
        expected = np.linalg.inv(np.eye(size) - 0.9999 * rows)
        assert relative_error(jaxmdp.occupancy(mdp, None)[:, 0], expected[0]) <= 1e-5
        assert relative_error(jaxmdp.successor_representation(mdp, None), expected) <= 1e-5
