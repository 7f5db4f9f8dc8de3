import runpy
from pathlib import Path

import jax
import pytest


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def example(name):
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"{name}.py"))


def test_a_controller_learns_to_read_the_sign():
    _, returns = example("memory_controller")["train"](length=1, restarts=2, steps=100)
    optimal = 4 * 0.95**2 - 0.1
    assert optimal - 0.05 < returns.max() <= optimal


def test_both_agents_learn_to_swim_and_sampling_learns_sooner():
    regrets = example("river_swim_regret")["regrets"](seeds=16, plans=100)
    optimistic, sampling = (regret.mean(0) for regret in regrets.values())
    assert sampling[-1] < optimistic[-1]
    for regret in (optimistic, sampling):
        assert regret[-1] - regret[-26] < regret[24] / 2
