import runpy
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

from jaxmdp import problems
from tests.soft_reference import soft_optimum


def test_the_estimate_maximises_the_likelihood_and_its_errors_are_the_curvature(float64):
    path = Path(__file__).parent.parent / "examples" / "bus_engine.py"
    example = runpy.run_path(str(path), run_name="__main__")
    costs, errors, counts = example["costs"], example["errors"], np.asarray(example["counts"])
    assert (np.abs(costs - list(example["TRUE_COSTS"].values())) < 3 * errors).all()

    transition = np.asarray(problems.bus_engine().transition)

    def loss(shift):
        replacement, maintenance = costs + shift
        cost = np.stack([maintenance * np.arange(90) / 1000, np.full(90, replacement)], 1)
        return -(counts * soft_optimum(transition, -cost, 0.9999, 1)[1]).sum()

    steps = 1e-3 * np.eye(2)
    gradient = [(loss(x) - loss(-x)) / 2e-3 for x in steps]
    hessian = [
        [loss(x + y) - loss(x - y) - loss(y - x) + loss(-x - y) for x in steps] for y in steps
    ]
    covariance = np.linalg.inv(np.array(hessian) / 4e-6)
    assert_allclose(example["loss"], loss(0), rtol=1e-5)
    assert (np.abs(covariance @ gradient) < 1e-3 * errors).all()
    assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=1e-4)
