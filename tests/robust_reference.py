"""Robust values in NumPy, for one dense model with a reward for each transition."""

import numpy as np
import scipy.optimize

from tests import reference


def least_mean(row, worth, radius):
    """A linear programme over what is added to each entry of a row, and what is taken from it."""
    ones = np.ones(len(row))
    result = scipy.optimize.linprog(
        np.r_[worth, -worth],
        A_ub=[np.r_[ones, ones]],
        b_ub=[radius],
        A_eq=[np.r_[ones, -ones]],
        b_eq=[0],
        bounds=[(0, None)] * len(row) + [(0, entry) for entry in row],
    )
    assert result.success
    return row @ worth + result.fun


def worst_rows(rows, worth, radius):
    """Outcomes worth `inf` get no probability."""
    order = np.argsort(-np.broadcast_to(worth, rows.shape), -1, kind="stable")
    ordered = np.take_along_axis(rows, order, -1)
    before = np.cumsum(ordered, -1) - ordered
    taken = np.clip(np.asarray(radius)[..., None] / 2 - before, 0, ordered)
    ordered = ordered - taken
    ordered[..., -1] += taken.sum(-1)
    return np.take_along_axis(ordered, np.argsort(order, -1), -1)


def values(transition, reward, discount, radius, policy=None, optimistic=False, allowed=True):
    """Of `policy`, or else of the best. Nature's reply converges before any action changes."""
    transition, reward = reference.distribution(transition), np.asarray(reward, np.float64)
    reward = reward if reward.ndim == 3 else reward[..., None]
    radius, sign = np.asarray(radius, np.float64), -1 if optimistic else 1

    def backup(current):
        worth = reward + discount * current
        rows = worst_rows(transition, np.where(allowed, sign * worth, np.inf), radius)
        return rows, (rows * worth).sum(-1)

    def evaluate(policy, rows):
        current = reference.values(rows, (rows * reward).sum(-1), discount, policy)
        while True:
            rows, _ = backup(current)
            moved = reference.values(rows, (rows * reward).sum(-1), discount, policy)
            if sign * moved.sum() >= sign * current.sum():
                return current
            current = moved

    if policy is not None:
        return evaluate(policy, transition)
    current = evaluate(np.zeros(len(transition), int), transition)
    while True:
        rows, q_values = backup(current)
        improved = evaluate(q_values.argmax(1), rows)
        if improved.sum() <= current.sum():
            return current
        current = improved
