import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxmdp import problems
from jaxmdp.core.successors import densified

KEY = jax.random.key(0)


def test_a_sparse_gridworld_is_the_dense_one():
    options = {"slip": 0.2, "step_reward": -0.04, "exits": {"+": 1, "-": -1}}
    dense = problems.gridworld("...+\n.#.-\nS...", **options)
    sparse = problems.gridworld("...+\n.#.-\nS...", sparse=True, **options)
    assert_allclose(densified(sparse.transition), dense.transition, rtol=1e-6)
    entered = np.asarray(sparse.transition.next_state)
    assert_array_equal(sparse.reward, np.take_along_axis(np.asarray(dense.reward), entered, -1))
    assert_array_equal(sparse.terminal, dense.terminal)


def test_sparse_mazes_are_the_dense_ones():
    keys = jax.random.split(KEY, 2)
    dense, sparse = problems.maze(keys, 3, 4), problems.maze(keys, 3, 4, sparse=True)
    assert_allclose(densified(sparse.transition), dense.transition, rtol=1e-6)


def test_a_maze_too_large_to_be_dense():
    maze = jax.eval_shape(lambda key: problems.maze(key, 1000, 1000, sparse=True), KEY)
    assert maze.transition.next_state.shape == (1_000_000, 4, 3)
