"""Seeded families of models that are hard in different ways. Each gives `(transition, reward)`."""

import numpy as np


def _normalized(weights):
    return weights / weights.sum(-1, keepdims=True)


def fast_mixing(rng, size, actions):
    return _normalized(rng.exponential(size=(size, actions, size))), rng.random((size, actions))


def sparse(rng, size, actions, successors=2):
    weights = np.zeros((size, actions, size))
    targets = rng.integers(size, size=(size, actions, successors))
    np.put_along_axis(weights, targets, rng.exponential(size=targets.shape), -1)
    return _normalized(weights), rng.random((size, actions))


def deterministic(rng, size, actions):
    return sparse(rng, size, actions, successors=1)


def slow_mixing(rng, size, actions):
    """A lazy walk along a line, with rewards that rise along it."""
    states = np.arange(size)
    weights = np.zeros((size, actions, size))
    for step, weight in ((-1, 1), (0, 30), (1, 1)):
        targets = np.clip(states + step, 0, size - 1)
        weights[states, :, targets] += weight * rng.uniform(0.9, 1.1, (size, actions))
    return _normalized(weights), states[:, None] / size + 0.01 * rng.random((size, actions))


def reducible(rng, size, actions, coupling=0.0):
    """Two closed classes that earn different rates, and transient states that feed both."""
    group = np.arange(size) % 3
    linked = (group[:, None] == group) | (group[:, None] == 2)
    weights = rng.exponential(size=(size, actions, size)) * np.where(linked, 1, coupling)[:, None]
    return _normalized(weights), rng.random((size, actions)) + group[:, None]


def nearly_decomposable(rng, size, actions):
    return reducible(rng, size, actions, coupling=1e-4)


def nearly_tied(rng, size, actions):
    """Different actions whose Q-values are within 1e-4 of a reward of each other."""
    transition, _ = sparse(rng, size, actions, successors=3)
    potential = rng.random(size)
    reward = 1 + potential[:, None] - transition @ potential
    return transition, reward + 1e-4 * rng.random((size, actions))


def nearly_tied_reducible(rng, size, actions):
    transition, reward = reducible(rng, size, 1)
    transition = _normalized(transition * (1 + 1e-4 * rng.random((size, actions, size))))
    return transition, reward + 1e-4 * rng.random((size, actions))


def mixed_signs(rng, size, actions):
    transition, reward = sparse(rng, size, actions, successors=4)
    return transition, reward - 0.7


FAMILIES = [
    fast_mixing,
    sparse,
    deterministic,
    slow_mixing,
    reducible,
    nearly_decomposable,
    nearly_tied,
    nearly_tied_reducible,
    mixed_signs,
]


def assorted(rng, size, actions, dtype, each=2):
    """A batch with `each` members of every family."""
    members = [family(rng, size, actions) for family in FAMILIES for _ in range(each)]
    return tuple(np.array(part, dtype) for part in zip(*members, strict=True))
