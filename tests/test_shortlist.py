"""Dense rows with few next states, which a CPU solves as lists."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, Status
from jaxmdp.core.process import Rewards
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.successors import densified
from jaxmdp.core.transitions import shortlist
from jaxmdp.core.undiscounted.shortcut import ending
from tests import models, reference

SIDE = 7

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU lists rows")


@pytest.fixture
def as_if_large(monkeypatch):
    """No other test may use models of `SIDE` squared states."""
    monkeypatch.setattr(shortlist, "_MIN_STATES", 0)
    monkeypatch.setattr(ending, "_MIN_LISTED_STATES", 0)


def room():
    """Many routes to the last cell tie. Its rows are zero, as the references need at discount 1."""
    mdp = jaxmdp.problems.maze(jax.random.key(0), SIDE, SIDE, wall_probability=0)
    terminal = np.asarray(mdp.terminal)
    transition = np.where(terminal[:, None, None], 0, np.float64(mdp.transition))
    return transition, np.where(terminal[:, None], 0, np.float64(mdp.reward)), terminal


@pytest.mark.parametrize("size", [9, 64, 101])
def test_lists_hold_every_entry_or_say_so(rng, size):
    rows = np.float32([models.sparse(rng, size, 1, count)[0][:, 0] for count in (1, 8, 12)])
    rows[0, 0], rows[0, 1] = 0, 1e-37 * np.eye(size)[-1]
    listed, too_long = jax.jit(shortlist._lists)(rows)
    assert_array_equal(too_long, np.count_nonzero(rows, 2) > shortlist.LENGTH)
    whole = ~np.asarray(too_long)
    assert_array_equal(np.asarray(densified(listed.parts.table))[:, :, 0][whole], rows[whole])


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "penalty", "trap", "long row", "unused long row"])
def test_a_room_is_solved_whatever_is_in_it(as_if_large, dtype, change):
    transition, reward, terminal = room()
    if change == "penalty":
        reward[10] = -1e9
    if change == "trap":
        transition[0] = np.eye(SIDE**2)[0]
    if "long row" in change:
        # The sample of rows leaves this one out.
        transition[1, 1], reward[1, 1] = 1 / SIDE**2, -np.inf if "unused" in change else -1
    mdp = MDP(transition.astype(dtype), reward.astype(dtype), 1, terminal=terminal)
    for discount in (0.999, 1):
        solution = jax.device_get(jaxmdp.solve(mdp.replace(discount=discount)))
        model = [transition.copy(), np.maximum(reward, -1e12), min(discount, 1 - 1e-14)]
        finite = (np.arange(SIDE**2) > 0) | (change != "trap") | (discount < 1)
        # The reference loses its digits beside an endless loss, so it gets a large one.
        model[0][~finite], model[1][~finite] = 0, -1e4
        expected = reference.optimum(*model)
        assert solution.status == (Status.CONVERGED if finite.all() else Status.UNBOUNDED)
        assert_array_equal(np.isneginf(solution.values), ~finite)
        tolerance = reference.RTOL[dtype] * np.abs(expected[finite]).max()
        assert_allclose(solution.values[finite], expected[finite], 0, tolerance)
        earned = reference.values(*model, solution.actions)
        assert_allclose(earned[finite], expected[finite], 0, tolerance)


@pytest.mark.slow
def test_sweeps_alone_confirm_the_optimum_and_its_ties(as_if_large, monkeypatch):
    monkeypatch.setattr(ending, "_by_elimination", lambda *_: lambda x: jnp.nan * x)
    transition, reward, terminal = room()
    expected = reference.optimum(transition, reward, 1 - 1e-14)
    gaps = expected[:, None] - reference.q_values(transition, reward, 1, expected)
    confirm = functools.partial(
        jax.jit(scheduled(ending.confirm)),
        np.float32(transition),
        Rewards.exact(jnp.float32(reward)),
        terminal,
    )
    verdict = jax.device_get(confirm(np.int32(gaps.argmin(1)), 1).verdict)
    assert verdict.holds
    assert np.abs(verdict.bias - expected).max() <= verdict.bias_error <= 1e-5 * -expected.min()
    assert_array_equal(verdict.tied[gaps < 1e-10], True)
    assert_array_equal(verdict.tied[gaps > 1e-4], False)
    assert not confirm(np.int32(gaps.argmax(1)), 1).verdict.holds
