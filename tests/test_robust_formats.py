"""Nature can use moves of probability 0, so converters must list only those that the user meant."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import interop

TRANSITION = np.array([[[1, 0, 0]], [[0, 0.5, 0.5]], [[0, 0, 1]]])


def test_padding_repeats_a_real_next_state():
    from_scipy = interop.successors_from_scipy(scipy.sparse.csr_array(TRANSITION[:, 0]))
    for table in (interop.successors_from_dense(TRANSITION), from_scipy):
        assert_array_equal(table.next_state[:, 0], [[0, 0], [1, 2], [2, 2]])
        assert_array_equal(interop.successors_to_dense(table), TRANSITION)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_named_row_of_probability_zero_is_a_risk(sparse):
    rows = [("a", "go", "a", 1, 1), ("a", "go", "crash", 0, -1000)]
    mdp = interop.from_rows(rows, 0.9, terminal=["crash"], sparse=sparse).mdp
    assert_allclose(jaxmdp.solve_robust(mdp, 0.2).values[0], (0.9 - 100) / (1 - 0.81), rtol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_unlisted_moves_pay_what_their_row_does(sparse):
    rows = [("a", "go", "a", 0.5, 1), ("a", "go", "b", 0.5, 2), ("b", "go", "b", 1, 5)]
    assert_array_equal(interop.from_rows(rows, 0.9, sparse=sparse).mdp.reward[1, 0], [5, 5])


def test_an_impossible_outcome_off_the_grid_lists_no_new_state():
    def step(state, action, outcome):
        return jnp.where(outcome == 0, state, 99), outcome == 0, 1.0

    table = jaxmdp.build(step, 3, 1, 2, 0.9).transition
    assert_array_equal(table.next_state[:, 0], [[0, 0], [1, 1], [2, 2]])
