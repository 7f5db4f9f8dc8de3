"""Small models with answers computed in exact fractions."""

import json
from pathlib import Path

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


def build(case):
    options = {name: case[name] for name in ("action_mask", "terminal") if name in case}
    return jaxmdp.MDP(case["transition"], case["reward"], case["discount"], **options)


@pytest.mark.parametrize("case", cases("discounted"))
def test_optimum(case, dtype):
    solution = jaxmdp.solve(build(case))
    expected = case["expected"]
    assert solution.converged
    assert solution.values.dtype == dtype
    assert relative_error(solution.values, expected["values"]) <= RTOL[dtype]
    assert np.abs(np.float64(solution.values) - expected["values"]).max() <= solution.error_bound
    found = [np.flatnonzero(row).tolist() for row in solution.optimal_actions]
    assert found == expected["optimal_actions"]
    assert all(action in best for action, best in zip(solution.actions, found, strict=True))


@pytest.mark.parametrize("case", cases("evaluation"))
def test_evaluation(case, dtype):
    values = jaxmdp.evaluate(build(case), case["policy"])
    assert relative_error(values, case["expected"]["values"]) <= RTOL[dtype]


@pytest.mark.parametrize("case", cases("discounted", invalid=True))
def test_refusal(case, dtype):
    with pytest.raises(ValueError, match=r"sums to 0.99|no available action"):
        build(case)
