"""Small models with answers computed in exact fractions."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmdp
from tests.reference import RTOL, relative_error

CASES = [json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("cases/*"))]


def cases(kind, invalid=False):
    return [
        pytest.param(case, id=case["name"])
        for case in CASES
        if case["kind"] == kind
        and case["discount"] < 1
        and (case["expected"].get("status") == "invalid") == invalid
    ]


def undiscounted(kind):
    return [case for case in CASES if case["kind"] == kind and case.get("discount", 1) == 1]


def build(case):
    options = {name: case[name] for name in ("action_mask", "terminal") if name in case}
    return jaxmdp.MDP(case["transition"], case["reward"], case["discount"], **options)


def padded(array, shape):
    return np.pad(
        array, [(0, full - size) for size, full in zip(np.shape(array), shape, strict=True)]
    )


def in_one_batch(chosen):
    """Cases padded with terminal states and masked actions, so that they compile together."""
    shape = np.max([np.shape(case["transition"]) for case in chosen], axis=0)
    fields = {"transition": [], "reward": [], "terminal": [], "action_mask": []}
    for case in chosen:
        own, reward = np.shape(case["transition"]), np.array(case["reward"], float)
        reward = np.broadcast_to(reward.reshape(*own[:2], -1), own)
        fields["transition"].append(padded(case["transition"], shape))
        fields["reward"].append(padded(reward, shape))
        fields["terminal"].append(np.arange(shape[0]) >= own[0])
        fields["terminal"][-1][: own[0]] = case.get("terminal", False)
        fields["action_mask"].append(padded(np.ones(own[:2], bool), shape[:2]))
    return jaxmdp.MDP(discount=1, **fields)


def members(chosen, results):
    for index, case in enumerate(chosen):
        size = len(case["transition"])

        def part(leaf, index=index, size=size):
            return leaf[index] if leaf.ndim == 1 else leaf[index, :size]

        yield case["expected"], jax.tree.map(part, jax.device_get(results))


def assert_actions(solution, expected):
    found = [np.flatnonzero(row).tolist() for row in solution.optimal_actions]
    assert found == expected.get("optimal_actions", found)
    assert all(action in best for action, best in zip(solution.actions, found, strict=True))


@pytest.mark.parametrize("case", cases("discounted"))
def test_optimum(case, dtype):
    solution = jaxmdp.solve(build(case))
    expected = case["expected"]
    assert solution.converged
    assert solution.values.dtype == dtype
    assert relative_error(solution.values, expected["values"]) <= RTOL[dtype]
    assert np.abs(np.float64(solution.values) - expected["values"]).max() <= solution.error_bound
    assert_actions(solution, expected)


@pytest.mark.parametrize("case", cases("evaluation"))
def test_evaluation(case, dtype):
    values = jaxmdp.evaluate(build(case), case["policy"])
    assert relative_error(values, case["expected"]["values"]) <= RTOL[dtype]


@pytest.mark.parametrize("case", cases("discounted", invalid=True))
def test_refusal(case, dtype):
    with pytest.raises(ValueError, match=r"sums to 0.99|no available action"):
        build(case)


def test_total_reward(dtype):
    chosen = undiscounted("total")
    for expected, solution in members(chosen, jaxmdp.solve(in_one_batch(chosen))):
        values = np.array(expected["values"], float)
        finite = np.isfinite(values)
        assert solution.status == jaxmdp.Status[expected.get("status", "converged").upper()]
        assert solution.values.dtype == dtype
        np.testing.assert_allclose(solution.values, values, RTOL[dtype])
        assert (np.abs(solution.values[finite] - values[finite]) <= solution.error_bound).all()
        assert not np.isnan(solution.q_values).any()
        assert_actions(solution, expected)


def test_undiscounted_evaluation(dtype):
    chosen = undiscounted("evaluation")
    mdps = in_one_batch(chosen)
    policy = [padded(case["policy"], mdps.action_mask.shape[1:]) for case in chosen]
    for expected, values in members(chosen, jaxmdp.evaluate(mdps, policy)):
        assert relative_error(values, expected["values"]) <= RTOL[dtype]


def test_average_reward(dtype):
    chosen = undiscounted("average")
    for expected, solution in members(chosen, jaxmdp.solve_average(in_one_batch(chosen))):
        assert solution.converged
        assert solution.gain.dtype == dtype
        assert relative_error(solution.gain, expected["gain"]) <= RTOL[dtype]
        assert np.abs(np.float64(solution.gain) - expected["gain"]).max() <= solution.error_bound
        assert_actions(solution, expected)
