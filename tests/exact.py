"""Gains and biases in exact fractions, and small models full of ties to try them on."""

import functools
import itertools
from fractions import Fraction

import jax
import numpy as np

# Probabilities are whole numbers of these parts, so that float32 cannot hold them all.
PARTS = 6


def tangled(rng, size, actions):
    """Counts `[S, A, S]` and rewards, with many ties, zero rewards and closed classes."""
    shape = (size, actions)
    counts = np.zeros((*shape, size), int)
    states, choices = np.indices(shape)
    first = np.where(rng.random(shape) < 0.25, states, rng.integers(size, size=shape))
    share = rng.choice([0, 0, 0, 2, 3], shape)
    counts[states, choices, first] += PARTS - share
    counts[states, choices, rng.integers(size, size=shape)] += share
    absorbing = np.flatnonzero(rng.random(size) < 0.2)
    counts[absorbing] = PARTS * np.eye(size, dtype=int)[absorbing, None]
    menu = [[0, 0, 0, -1], [0, 0, 0, 0, 1, -1], [0, 0, 1, -1, -2], [1, 1, 2]][rng.integers(4)]
    reward = rng.choice(menu, shape)
    reward[absorbing] *= rng.integers(2)
    if rng.random() < 0.5:
        potential = rng.integers(2, size=size)
        reward = reward + counts @ potential - PARTS * potential[:, None]
    return counts, reward


def _solve(rows):
    """One solution of a consistent integer system, given with its right side."""
    rows, pivots = [[int(entry) for entry in row] for row in rows], []
    scale = 1
    for column in range(len(rows[0]) - 1):
        top = len(pivots)
        found = next((i for i in range(top, len(rows)) if rows[i][column]), None)
        if found is None:
            continue
        rows[top], rows[found] = rows[found], rows[top]
        lead = rows[top]
        for i, row in enumerate(rows):
            if i != top:
                pairs = zip(row, lead, strict=True)
                rows[i] = [(x * lead[column] - y * row[column]) // scale for x, y in pairs]
        scale = lead[column]
        pivots.append(column)
    solution = [Fraction(0)] * (len(rows[0]) - 1)
    for row, column in zip(rows, pivots, strict=False):
        solution[column] = Fraction(row[-1], row[column])
    return solution


def gain_and_bias(counts, reward):
    """For a chain's counts `[S, S]` and integer rewards, from the evaluation equations."""
    size = len(reward)
    totals, zero = np.diag(counts.sum(1)), np.zeros((size, size), int)
    moves = totals - counts
    matrix = np.block([[moves, zero, zero], [totals, moves, zero], [zero, totals, moves]])
    right = np.concatenate([0 * reward, totals @ reward, 0 * reward])
    solution = _solve(np.column_stack([matrix, right]))
    return solution[:size], solution[size : 2 * size]


def optimum(counts, reward):
    """The best gain, the best bias with that gain, and every policy that earns both."""
    size, actions = reward.shape
    states = np.arange(size)
    earned = {
        policy: gain_and_bias(counts[states, policy], reward[states, policy])
        for policy in itertools.product(range(actions), repeat=size)
    }
    gain, bias = max(earned.values(), key=lambda pair: (sum(pair[0]), sum(pair[1])))
    policies = [policy for policy, pair in earned.items() if pair == (gain, bias)]
    return np.array(gain, float), np.array(bias, float), policies


@functools.cache
def solved(count=120, size=5, actions=2):
    """Counts, rewards, optimal gains and biases, and optimal policies of `count` tangled models."""
    rng = np.random.default_rng(0)
    models = [tangled(rng, size, actions) for _ in range(count)]
    gain, bias, policies = zip(*(optimum(*model) for model in models), strict=True)
    return *map(np.array, zip(*models, strict=True)), np.array(gain), np.array(bias), policies


def earned(counts, reward, weights):
    """Gains and biases of a batch of policies, given as whole weights that sum to `PARTS`."""
    chains = np.einsum("bsa,bsat->bst", weights, counts)
    pairs = map(gain_and_bias, chains, (weights * reward).sum(2), strict=True)
    return np.array(list(pairs)).swapaxes(0, 1) / PARTS


def assert_optimal(solution, policies):
    """The solution's policies are optimal, and it lists the actions of all that are."""
    taken = np.eye(solution.optimal_actions.shape[-1], dtype=bool)
    expected = [taken[np.array(best)].any(0) for best in policies]
    np.testing.assert_array_equal(solution.optimal_actions, expected)
    for actions, best in zip(np.asarray(solution.actions), policies, strict=True):
        assert tuple(actions) in best


def assert_derivatives(function, reference, step=1e-4):
    """Compares two derivatives of `function` at 0 with differences of `reference` from below."""
    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(function), (t,), (1.0,)))(0.0)
    samples = np.array([reference(-step * k) for k in range(4)])
    np.testing.assert_allclose(slope, samples @ [11, -18, 9, -2] / (6 * step), 1e-6)
    np.testing.assert_allclose(curvature, samples @ [2, -5, 4, -1] / step**2, 1e-4)
