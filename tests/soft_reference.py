"""Independent soft and finite-horizon answers for one model, in NumPy at extended precision."""

import numpy as np

from tests.reference import distribution


def _wide(transition):
    transition = np.longdouble(distribution(transition))
    return transition / np.maximum(transition.sum(-1, keepdims=True), 0.5)


def soft_maximum(q_values, temperature, prior=1.0):
    """Values and log probabilities."""
    with np.errstate(divide="ignore"):
        logits = q_values / temperature + np.log(np.longdouble(prior))
    peak = logits.max(1, keepdims=True)
    log_total = np.log(np.exp(logits - peak).sum(1, keepdims=True))
    return temperature * (peak + log_total)[:, 0], (logits - peak) - log_total


def soft_optimum(transition, reward, discount, temperature, prior=1.0, terminal=False):
    """Values and log probabilities, by Newton's method."""
    transition, size = _wide(transition), len(reward)
    live = ~np.broadcast_to(terminal, size)
    values = np.zeros(size, np.longdouble)
    for _ in range(300):
        q_values = reward + discount * (transition @ values)
        backed_up, log_policy = soft_maximum(q_values, temperature, prior)
        chain = np.einsum("sa,sat->st", np.float64(np.exp(log_policy)), np.float64(transition))
        matrix = np.eye(size) - discount * live[:, None] * chain
        step = np.linalg.solve(matrix, np.float64(live * backed_up - values))
        values += step
        if np.abs(step).max() <= 1e-13 * np.abs(values).max():
            q_values = reward + discount * (transition @ values)
            return np.float64(values), np.float64(soft_maximum(q_values, temperature, prior)[1])
    raise AssertionError("The reference did not converge.")


def backward_induction(transition, reward, discount, final, temperature=0, terminal=False):
    """Values and log probabilities. `transition` and `reward` are lists, one for each step."""
    live = ~np.broadcast_to(terminal, len(final))
    values, log_policy = [live * np.longdouble(final)], []
    for rows, paid in zip(transition[::-1], reward[::-1], strict=True):
        q_values = paid + discount * (_wide(rows) @ values[-1])
        best, logs = soft_maximum(q_values, temperature) if temperature else (q_values.max(1), 0)
        values.append(live * best)
        log_policy.append(logs)
    return np.float64(values[::-1]), np.float64(log_policy[::-1])
