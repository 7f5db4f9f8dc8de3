import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import problems
from tests import reference
from tests.soft_reference import backward_induction, soft_optimum
from tests.test_cases import CASES

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("forest_discounted", problems.forest),
        ("three_state_gamma09", problems.three_state),
        ("student_mrp_gamma0", problems.student_reward_process),
        ("student_mdp_random", problems.student_decision_process),
    ],
)
def test_textbook_models(name, make):
    case, mdp = next(case for case in CASES if case["name"] == name), make()
    assert_allclose(mdp.transition, case["transition"], rtol=1e-6)
    assert_allclose(np.ravel(mdp.reward), np.ravel(case["reward"]))


def arrays(mdp):
    """Transitions and `[S, A]` rewards for the references, with nothing in terminal states."""
    transition, reward = np.float64(mdp.transition), np.float64(mdp.reward)
    reward = (transition * reward).sum(-1) if reward.ndim == 3 else reward
    reward = np.where(mdp.action_mask, reward, -np.inf)
    live = ~np.asarray(mdp.terminal)[:, None]
    return transition * live[..., None], np.where(live, reward, 0)


def test_bold_play_gives_the_gambler_the_known_chances():
    values = reference.optimum(*arrays(problems.gambler()), 1)
    # From a fifth of the goal, two wins and then two losses bring bold play back to it.
    fifth = (0.4**3 + 0.4**3 * 0.6) / (1 - 0.4**2 * 0.6**2)
    assert_allclose(values[[20, 25, 50, 75]], [fifth, 0.16, 0.4, 0.64], rtol=1e-6)


def test_inventory_matches_puterman():
    transition, reward = arrays(problems.inventory())
    assert_array_equal(reward[:, 0], [0, 5, 6, 5])
    values, _ = backward_induction([transition] * 3, [reward] * 3, 1, np.zeros(4))
    assert_array_equal(16 * values[0], [67, 129, 194, 227])


def test_car_rental_matches_a_count_of_every_outcome():
    mdp = problems.car_rental(3, max_move=2, request_rates=(1, 2.5), return_rates=(2, 0))
    transition, reward = arrays(mdp)

    def day(cars, request_rate, return_rate):
        requests, returns = np.indices((40, 40))
        chance = scipy.stats.poisson.pmf([requests, returns], [[[request_rate]], [[return_rate]]])
        rented, chance = np.minimum(requests, min(cars, 3)), chance.prod(0)
        evening = np.minimum(min(cars, 3) - rented + returns, 3)
        return np.bincount(evening.ravel(), chance.ravel(), 4), (chance * rented).sum()

    for first, second, move in itertools.product(range(4), range(4), range(-2, 3)):
        row = 4 * first + second, move + 2
        assert np.isfinite(reward[row]) == (-second <= move <= first)
        if np.isfinite(reward[row]):
            (here, sold), (there, more) = day(first - move, 1, 2), day(second + move, 2.5, 0)
            assert_allclose(transition[row], np.outer(here, there).ravel(), atol=1e-6)
            assert_allclose(reward[row], 10 * (sold + more) - 2 * abs(move), atol=1e-5)


def test_river_swim():
    transition, reward = arrays(problems.river_swim(4))
    assert_array_equal(transition[:, 0].argmax(1), [0, 0, 1, 2])
    swim = [[0.7, 0.3, 0, 0], [0.1, 0.6, 0.3, 0], [0, 0.1, 0.6, 0.3], [0, 0, 0.7, 0.3]]
    assert_allclose(transition[:, 1], swim, rtol=1e-6)
    assert_allclose(reward, [[5, 0], [0, 0], [0, 0], [0, 3000]], rtol=1e-6)


def test_bus_engine():
    mdp = problems.bus_engine(
        3, replacement_cost=7, maintenance_cost=500, increments=[0.2, 0.3, 0.5]
    )
    assert_allclose(mdp.transition[:, 0], [[0.2, 0.3, 0.5], [0, 0.2, 0.8], [0, 0, 1]], rtol=1e-6)
    assert_allclose(mdp.transition[:, 1], [[0.2, 0.3, 0.5]] * 3, rtol=1e-6)
    assert_allclose(mdp.reward, [[0, 7], [0.5, 7], [1, 7]], rtol=1e-6)
    assert mdp.minimize


def test_each_pull_of_a_bandit_is_a_softmax():
    bandits = problems.bandit([[1, 2, 4], [0, 0, 0]], discount=0.5)
    assert (bandits.batch_shape, bandits.num_states) == ((2,), 1)
    transition, reward = arrays(problems.bandit([1, 2, 4]))
    assert_allclose(
        soft_optimum(transition, reward, 0.5, 1)[0], 2 * np.log(np.exp([1, 2, 4]).sum())
    )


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


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (functools.partial(problems.maze, KEY, 3, 4), "wall_probability slip"),
        (functools.partial(problems.gridworld, "S.G"), "slip step_reward"),
        (problems.forest, "fire_probability wait_reward cut_reward"),
        (problems.gambler, "win_probability"),
        (problems.inventory, "price order_cost unit_cost holding_cost"),
        (problems.bus_engine, "replacement_cost maintenance_cost"),
        (problems.tiger, "accuracy"),
    ],
)
@pytest.mark.parametrize("number", [0, 1])
def test_whole_numbers_stand_for_floats(make, names, number):
    whole, real = (make(**dict.fromkeys(names.split(), kind(number))) for kind in (int, float))
    jax.tree.map(functools.partial(assert_array_equal, strict=True), whole, real)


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
        (lambda: problems.inventory(demand=[0.5, 0.6]), "demand sums to 1.1"),
        (lambda: problems.bus_engine(increments=1), "increments has shape"),
        (lambda: problems.car_rental(return_rates=(1, -1)), r"return_rates\[1\] is -1"),
        (lambda: problems.gambler(win_probability=2), "win_probability is 2"),
        (lambda: problems.bandit([]), "at least one arm"),
        (lambda: problems.garnet(0, 3, 2, 2), "must be a JAX key"),
        (lambda: problems.dirichlet(KEY, 0, 2), "num_states is 0"),
        (lambda: problems.dirichlet(KEY, 3, 2, 0), "concentration is 0"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
