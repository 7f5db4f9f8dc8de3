"""The ways in which large models are solved differently, on models just large enough for them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, chains
from jaxmdp.core.factoring import tiles
from jaxmdp.core.scheduling import batching
from jaxmdp.core.transitions import dense, patching
from tests import models, reference
from tests.reference import relative_error
from tests.test_successors import shortened


def walk(size, up):
    """A walk along a line, which stays put at the ends."""
    matrix = up * np.eye(size, k=1) + (1 - up) * np.eye(size, k=-1)
    return matrix + np.diag(1 - matrix.sum(1))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("num_matrices", "num_vectors"), [(1, 1), (1, 2), (2, 2)])
def test_tiles_solve_every_entry_accurately(rng, num_matrices, num_vectors, transpose):
    size, leak = 57, 1e-7
    rows = models.nearly_decomposable(rng, size, num_matrices)[0].swapaxes(0, 1)
    vectors = rng.random((size, num_vectors))

    @jax.jit
    def solve(rows, vectors):
        factors = tiles.decompose((1 - leak) * rows, np.full((1, size), leak, np.float32))
        return factors.solve(vectors, transpose)

    matrices = np.eye(size) - (1 - leak) * (rows.mT if transpose else rows)
    expected = np.linalg.solve(matrices, vectors.T[..., None])[..., 0].T
    assert_allclose(solve(np.float32(rows), np.float32(vectors)), expected, rtol=3e-6)


@pytest.mark.slow
def test_hard_models_factored_in_tiles(rng, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_STATES", 81)
    monkeypatch.setattr(dense, "_MIN_CHUNKED_STATES", 81)
    monkeypatch.setattr(dense, "_CHUNK_ENTRIES", 3000)
    monkeypatch.setattr(batching, "MIN_STATES_FOR_SPEED", 81)
    transition, reward = models.assorted(rng, 83, 2, np.float32, each=1)
    mdps = MDP(transition, reward, 0.9999)
    solution = jax.device_get(jaxmdp.solve(mdps))
    visits = np.asarray(jaxmdp.occupancy(mdps, solution.actions)).sum(2)
    earned = np.asarray(jaxmdp.evaluate(mdps, solution.actions))
    assert solution.converged.all()
    for index, model in enumerate(zip(transition, reward, strict=True)):
        scale = reference.optimum(model[0], np.abs(model[1]), 0.9999).max()
        for values in (solution.values, earned):
            assert_allclose(values[index], reference.optimum(*model, 0.9999), 0, 1e-5 * scale)
        expected = reference.visits(model[0], 0.9999, solution.actions[index]).mean(0)
        assert relative_error(visits[index], expected) <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("store", [np.asarray, lambda rows: shortened(rows, 4)])
def test_a_patched_chain_takes_the_steps_of_a_fresh_one(rng, monkeypatch, store):
    transition, reward = models.sparse(rng, 131, 3, successors=4)
    mdp = MDP(store(transition), reward, 0.9)
    fresh = jaxmdp.solve(mdp, method="modified_policy_iteration")
    monkeypatch.setattr(patching, "_MIN_ENTRIES", 0)
    jax.clear_caches()
    patched = jaxmdp.solve(mdp, method="modified_policy_iteration")
    assert patched.iterations == fresh.iterations > 3
    assert relative_error(patched.values, reference.optimum(transition, reward, 0.9)) <= 1e-5


@pytest.mark.slow
def test_long_walks(rng):
    """Their paths are too long for a search, and they mix too slowly for sweeps."""
    size, states = 300, np.arange(300)
    drifting, ruin = walk(size, 0.52), walk(size, 0.5)
    ruin[[0, -1]] = np.eye(size)[[0, -1]]
    matrices = np.stack([drifting, ruin])

    settled, ruined = chains.stationary_distribution(matrices)
    assert_allclose(settled, reference.distribution((0.52 / 0.48) ** states), rtol=5e-5)
    assert_allclose(ruined, np.isin(states, [0, size - 1]) / 2, rtol=1e-5)
    certain, chances = chains.hitting_probabilities(matrices, states == size - 1)
    assert_array_equal(certain, 1)
    assert_allclose(chances, states / (size - 1), rtol=1e-5)
    never, times = chains.absorption_times(matrices)
    assert_array_equal(never, 0)
    assert_allclose(times, states * states[::-1], rtol=1e-5)


@pytest.mark.slow
def test_rounding_does_not_add_up_round_a_cycle():
    size = 300
    cycle, half = ((1 - 1e-4) * np.roll(np.eye(n), 1, 1) + 1e-4 / n for n in (size, size // 2))
    for matrix in (cycle, np.kron(np.eye(2), half)):
        assert_allclose(chains.stationary_distribution(matrix), 1 / size, rtol=3e-6)
    times = chains.hitting_times(cycle, np.arange(size) == 0)[1:]
    assert_allclose(times, np.linalg.inv(np.eye(size - 1) - cycle[1:, 1:]).sum(1), rtol=3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("wait", [1e2, 1e4, 1e8])
def test_a_block_that_is_rarely_entered_and_slowly_left(rng, wait):
    rare = np.arange(300) >= 200
    weights = rng.exponential(size=(300, 300))
    weights = (weights + weights.T) * np.where(rare[:, None] & rare, 1e-12, 1)
    weights *= np.where(rare[:, None] != rare, 1e-12 / wait, 1)
    # Symmetric weights are in detailed balance.
    shares = chains.stationary_distribution(reference.distribution(weights))
    assert_allclose(shares, reference.distribution(weights.sum(1)), rtol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("num_ends", [2, 5])
def test_chains_that_mix_long_before_they_end(rng, num_ends):
    size = 260
    weights = np.stack([models.sparse(rng, size, 1, k)[0][:, 0] + 1e-9 for k in (3, 30, 2000)])
    weights[..., :num_ends] *= np.geomspace(1e-5, 1e-2, num_ends)
    weights[:, :num_ends] = np.eye(size)[:num_ends]
    matrices = reference.distribution(weights)
    passing, ending = matrices[:, num_ends:, num_ends:], matrices[:, num_ends:, :num_ends]
    visits = np.linalg.inv(np.eye(size - num_ends) - passing)
    assert_allclose(chains.absorption_times(matrices)[:, num_ends:], visits.sum(2), rtol=5e-6)

    def rarest(matrices):
        chances = chains.absorption_probabilities(matrices)
        return chances[1, -1, 0], chances

    slope, chances = jax.grad(rarest, has_aux=True)(np.float32(matrices))
    expected = visits @ ending
    assert_allclose(chances[:, num_ends:, :num_ends], expected, rtol=5e-6)
    assert_array_equal(chances[..., num_ends:], 0)
    assert_allclose(slope[1, num_ends:, 0], visits[1, -1] * (1 - expected[1, :, 0]), rtol=1e-4)


@pytest.mark.slow
def test_chances_near_underflow_are_right_or_nan():
    matrices = np.full((3, 260, 260), 1 / 258)
    exits = np.array([[1e-36, 3e-36], [1e-25, 1e-3], [1e-15, 3e-15]])
    matrices[..., :2], matrices[:, :2] = exits[:, None], np.eye(260)[:2]
    matrices = reference.distribution(matrices)
    too_long, *others = chains.hitting_probabilities(matrices, np.arange(260) == 0)[:, -1]
    assert np.isnan(too_long)
    assert_allclose(others, [1e-22, 0.25], rtol=1e-5)
