"""Independent answers in NumPy and SciPy, for one model with `[S, A]` rewards."""

import itertools

import numpy as np
import scipy.optimize
import scipy.special

RTOL = {np.dtype("float32"): 1e-5, np.dtype("float64"): 1e-10}


def distribution(rows):
    rows = np.asarray(rows, np.float64)
    total = rows.sum(-1, keepdims=True)
    return rows / np.where(total > 0, total, 1)


def chain(transition, policy):
    if np.ndim(policy) == 1:
        policy = np.eye(transition.shape[1])[policy]
    policy = distribution(policy)
    return np.einsum("sa,sat->st", policy, distribution(transition)), policy


def visits(transition, discount, policy):
    matrix, _ = chain(transition, policy)
    return np.linalg.inv(np.eye(len(matrix)) - discount * matrix)


def values(transition, reward, discount, policy):
    matrix, policy = chain(transition, policy)
    paid = (policy * np.where(policy > 0, reward, 0)).sum(1)
    return np.linalg.solve(np.eye(len(matrix)) - discount * matrix, paid)


def q_values(transition, reward, discount, state_values):
    return reward + discount * distribution(transition) @ state_values


def policy_gradient(transition, reward, discount, initial, logits):
    """The policy gradient theorem, for a softmax policy."""
    policy = scipy.special.softmax(np.float64(logits), 1)
    matrix = np.eye(len(policy)) - discount * chain(transition, policy)[0]
    current = np.linalg.solve(matrix, (policy * reward).sum(1))
    advantages = q_values(transition, reward, discount, current) - current[:, None]
    return np.linalg.solve(matrix.T, initial)[:, None] * policy * advantages


def optimum(transition, reward, discount):
    """Policy iteration in float64."""
    actions = np.argmax(reward, 1)
    for _ in range(1000):
        current = values(transition, reward, discount, actions)
        q = q_values(transition, reward, discount, current)
        better = q.max(1) > q[np.arange(len(q)), actions] + 2e-15 * np.abs(current).max()
        improved = np.where(better, q.argmax(1), actions)
        if (
            not better.any()
            or values(transition, reward, discount, improved).sum() <= current.sum()
        ):
            return current
        actions = improved
    raise AssertionError("The reference did not converge.")


def best_of_all_policies(transition, reward, discount):
    num_states, num_actions = reward.shape
    policies = itertools.product(range(num_actions), repeat=num_states)
    return np.max([values(transition, reward, discount, np.array(p)) for p in policies], axis=0)


def linear_programme(transition, reward, discount):
    num_states = len(reward)
    rows = discount * distribution(transition) - np.eye(num_states)[:, None]
    result = scipy.optimize.linprog(
        np.ones(num_states), rows.reshape(-1, num_states), -reward.ravel(), bounds=(None, None)
    )
    assert result.success
    return result.x


def relative_error(found, expected):
    return np.abs(np.asarray(found, np.float64) - expected).max() / np.abs(expected).max()
