import runpy
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_allclose

from tests import reference


def run(name):
    """The variables that an example ends with."""
    path = Path(__file__).parent.parent / "examples" / f"{name}.py"
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return runpy.run_path(str(path))


def test_natural_gradient():
    missing = run("natural_gradient")["missing"]
    assert missing["natural"][:, -1].max() < np.median(missing["plain"][:, -1])


def test_inverse_rl():
    example = run("inverse_rl")
    assert_allclose(example["learner"], example["expert"], atol=1e-2)


def test_reward_design():
    example = run("reward_design")
    assert example["history"][-1] < 0.1 < 2 < example["history"][0]
    assert (np.asarray(example["tolls"])[example["lawn"]] > 0).all()


def test_discount_sensitivity():
    example = run("discount_sensitivity")
    model = np.asarray(example["forest"].transition), np.asarray(example["forest"].reward)
    for age, threshold in zip(example["ages"], example["thresholds"], strict=True):
        wait, cut = reference.q_values(*model, threshold, reference.optimum(*model, threshold))[age]
        assert_allclose(wait, cut, rtol=1e-5)
