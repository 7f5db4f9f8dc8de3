"""Answers in NumPy for one dense POMDP with `[S, A]` rewards."""

import itertools

import numpy as np


def by_paths(transition, observation, start, actions, observations):
    """The last belief and the likelihood, summed over every path of states."""
    joint = np.zeros(len(start))
    for path in itertools.product(range(len(start)), repeat=len(actions) + 1):
        moves = transition[path[:-1], actions, path[1:]]
        joint[path[-1]] += (
            start[path[0]] * (moves * observation[actions, path[1:], observations]).prod()
        )
    return joint / joint.sum(), joint.sum()


def forward(transition, observation, belief, actions, observations):
    """The last belief and the log-likelihood, one step at a time."""
    total = 0.0
    for action, seen in zip(actions, observations, strict=True):
        belief = belief @ transition[:, action] * observation[action, :, seen]
        belief, total = belief / belief.sum(), total + np.log(belief.sum())
    return belief, total


def controller_values(transition, reward, observation, discount, action, memory):
    """`[M, S]`."""
    chain = np.einsum(
        "ma,sat,ato,mon->msnt", action, transition, observation, memory, optimize=True
    )
    paid = action @ reward.T
    matrix = np.eye(paid.size) - discount * chain.reshape(paid.size, -1)
    return np.linalg.solve(matrix, paid.ravel()).reshape(paid.shape)


def two_state_optimum(transition, reward, observation, discount, points=2001):
    """Optimal values on a fine line of beliefs, from certainty of state 0 to that of state 1."""
    line = np.linspace(0, 1, points)
    beliefs, values = np.stack([1 - line, line], 1), np.zeros(points)
    joint = np.einsum("ns,sat,ato->naot", beliefs, transition, observation)
    chance = joint.sum(-1)
    following = joint[..., 1] / np.where(chance > 0, chance, 1)
    for _ in range(int(np.log(1e-9) / np.log(discount))):
        future = (chance * np.interp(following, line, values)).sum(-1)
        values = (beliefs @ reward + discount * future).max(1)
    return beliefs, values
