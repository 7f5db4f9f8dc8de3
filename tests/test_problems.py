import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import problems
from tests.test_cases import CASES

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("forest_discounted", problems.forest),
        ("three_state_gamma09", problems.three_state),
        ("student_mrp_gamma0", problems.student_reward_process),
    ],
)
def test_textbook_models(name, make):
    case, mdp = next(case for case in CASES if case["name"] == name), make()
    assert_allclose(mdp.transition, case["transition"], rtol=1e-6)
    assert_allclose(np.ravel(mdp.reward), np.ravel(case["reward"]))


def test_garnet_picks_every_set_of_successors_equally_often():
    mdps = problems.garnet(jax.random.split(KEY, 400), 5, 2, 3)
    support = np.asarray(mdps.transition > 0)
    assert_array_equal(support.sum(-1), 3)
    _, counts = np.unique(support.reshape(-1, 5), axis=0, return_counts=True)
    assert len(counts) == 10
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("concentration", [0.05, 1.0, 5.0])
def test_dirichlet_rows_have_the_right_variance(concentration):
    mdps = problems.dirichlet(jax.random.split(KEY, 400), 5, 2, concentration)
    assert_allclose(mdps.transition.var(), 0.16 / (5 * concentration + 1), rtol=0.05)


@pytest.mark.parametrize(
    "generate",
    [
        lambda key: problems.garnet(key, 5, 2, 3),
        lambda key: problems.dirichlet(key, 5, 2),
        lambda key: problems.maze(key, 3, 4),
    ],
)
def test_generators_work_under_jit_and_vmap(generate):
    keys = jax.random.split(jax.random.PRNGKey(0), 3)
    mapped, direct = jax.jit(jax.vmap(generate))(keys), generate(keys)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), mapped, direct)
    assert not np.array_equal(direct.transition[0], direct.transition[1])


def test_gridworld_matches_russell_and_norvig():
    exits = {"+": 1, "-": -1}
    mdp = problems.gridworld("...+\n.#.-\nS...", 0.999999, slip=0.2, step_reward=-0.04, exits=exits)
    published = [[0.812, 0.868, 0.918, 0], [0.762, 0, 0.660, 0], [0.705, 0.655, 0.611, 0.388]]
    assert_allclose(jaxmdp.solve(mdp).values.reshape(3, 4), published, atol=6e-4)
    assert mdp.initial[8] == 1


@pytest.mark.parametrize(
    "layout", ["S#G\r\n...\r\n", "\n   S # G\n\t. . . \n", [list("S#G"), "..."]]
)
def test_a_map_reads_the_same_however_it_is_typed(layout):
    clean = problems.gridworld(["S#G", "..."])
    jax.tree.map(assert_array_equal, problems.gridworld(layout), clean)


def test_a_maze_is_the_gridworld_with_its_walls():
    maze = problems.maze(KEY, 3, 4, wall_probability=0.4)
    cells = np.where(maze.terminal, "#", ".")
    cells[0], cells[-1] = "S", "G"
    assert "#" in cells
    jax.tree.map(assert_array_equal, maze, problems.gridworld(cells.reshape(3, 4), slip=0.2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: problems.gridworld("S.\n..G"), "row 1 has 3 cells"),
        (lambda: problems.gridworld("S.x"), "'x' at row 0, column 2"),
        (lambda: problems.gridworld(" "), "empty"),
        (lambda: problems.gridworld("#G"), "no cell to start"),
        (lambda: problems.gridworld("SG", slip=2), "slip is 2"),
        (lambda: problems.garnet(KEY, 3, 2, 4), "branching is 4"),
        (lambda: problems.garnet(0, 3, 2, 2), "must be a JAX key"),
        (lambda: problems.dirichlet(KEY, 0, 2), "num_states is 0"),
        (lambda: problems.dirichlet(KEY, 3, 2, 0), "concentration is 0"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
