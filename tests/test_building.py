import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import Grid, build, building
from tests import reference

WEALTH, SPENDING = np.array([0.0, 0.3, 1.0, 2.5, 4.0]), np.array([0.1, 0.45, 1.3])
EMPLOYED = 1


def savings(parameters, state, spent, next_job, xp=jnp):
    interest, stay, taste = parameters
    wealth, job = state
    income = xp.where(job == EMPLOYED, 0.9, 0.2)
    left = wealth + income - spent
    reward = taste * xp.log(spent) + xp.sqrt(left) * xp.where(next_job == EMPLOYED, 1.0, 0.5)
    next_state = xp.minimum(interest * left, WEALTH[-1]), next_job
    return next_state, xp.where(next_job == job, stay, 1 - stay), reward


def affordable(state, spent):
    return spent < state[0] + jnp.where(state[1] == EMPLOYED, 0.9, 0.2)


def built(parameters, **options):
    def step(*arguments):
        return savings(parameters, *arguments)

    return build(step, Grid(WEALTH, 2), SPENDING, 2, 0.9, action_mask=affordable, **options)


def by_loops(parameters):
    transition, reward = np.zeros((10, 3, 5, 2)), np.zeros((10, 3))
    for s, state in enumerate(itertools.product(WEALTH, range(2))):
        for (a, spent), job in itertools.product(enumerate(SPENDING), range(2)):
            if spent >= state[0] + (0.2, 0.9)[state[1]]:
                reward[s, a] = -np.inf
                continue
            (wealth, _), chance, paid = savings(parameters, state, spent, job, np)
            transition[s, a, :, job] = [chance * np.interp(wealth, WEALTH, x) for x in np.eye(5)]
            reward[s, a] += chance * paid
    return transition.reshape(10, 3, 10), reward


@pytest.mark.slow
def test_chunks_give_the_values_and_derivatives_of_plain_loops(monkeypatch, float64):
    monkeypatch.setattr(building, "_CPU_CHUNK_ENTRIES", 40)
    monkeypatch.setattr(building, "_ACCELERATOR_CHUNK_ENTRIES", 40)
    parameters = np.array([1.07, 0.8, 1.5])

    def found(parameters):
        return jaxmdp.solve(built(parameters)).values.sum()

    def expected(shift):
        return reference.optimum(*by_loops(parameters + shift), 0.9).sum()

    differentiate = jax.jit(jax.value_and_grad(found))
    value, gradient = differentiate(parameters)
    assert_allclose(value, expected(0), rtol=1e-10)
    slopes = [(expected(h) - expected(-h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(gradient, slopes, rtol=1e-6)
    off_the_grid = parameters * [-1, 1, 1]
    assert np.isnan(np.hstack(differentiate(off_the_grid))).all()


def test_outcome_rewards_and_a_bad_member_of_a_batch():
    batch = np.array([[1.07, 0.8, 1.5], [-1, 0.8, 1.5], [1.07, 1.2, 1.5]], np.float32)
    mdps = jax.device_get(jax.jit(jax.vmap(lambda x: built(x, outcome_rewards=True)))(batch))
    assert mdps._valid.tolist() == [True, False, False]
    assert mdps.reward.shape == (3, 10, 3, 4)
    mean = (mdps.reward * mdps.transition.probability).sum(-1)[0]
    assert_allclose(np.where(mdps.action_mask[0], mean, -np.inf), by_loops(batch[0])[1], atol=1e-5)


def test_what_cannot_happen_may_be_anything():
    def step(state, action, outcome):
        cost = jnp.where(state + action > 2, jnp.inf, jnp.where(outcome == 0, 1.0, jnp.nan))
        return state + action + 7 * outcome, outcome == 0, cost

    mdp = build(step, 3, [2, 1], 2, 0.5, minimize=True, terminal=lambda state: state == 2)
    assert np.asarray(mdp.action_mask)[:2].tolist() == [[True, True], [False, True]]
    assert np.asarray(mdp.reward).tolist() == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, a, o: ((s[0] + a, o), 0.5, 0), r"step\(\(2, 0\), 1, 0\) leads to \(3, 0\)"),
        (lambda s, a, o: (s, 0.4, 0), r"step\(\(0, 0\), 0, outcome\) sum to 0.8,"),
        (lambda s, a, o: (s, 2 - 3 * o, 0), r"0, 1\) gives -1, which is not a probability"),
        (lambda s, a, o: (s, 0.5, 1 / (1.0 - o.astype(float))), r"0, 1\) gives a reward of inf"),
        (lambda s, a, o: (s[0], 0.5, 0), "has 2 coordinates, but this has 1"),
        (lambda s, a, o: (s, jnp.ones(2), 0), "probability has shape"),
        (lambda s, a, o: (s, 0.5), "must return"),
    ],
)
def test_faults_are_told_in_the_terms_of_the_function(step, message):
    with pytest.raises(ValueError, match=message):
        build(step, Grid(3, 2), 2, 2, 0.9)


def test_a_table_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="Successors"):
        build(lambda s, a, o: (s, 0.001, 0), Grid(1000, 1000, 1000), 1000, 1000, 0.9)


def test_a_grid_numbers_and_interpolates_as_numpy_and_scipy_do(rng):
    axes = [-2, 0, 5], np.sort(rng.normal(size=20)), range(-1, 1), [0.0, 1.0, 3.0]
    grid = Grid(*axes)
    values = rng.normal(size=grid.shape)
    inner = rng.choice(axes[0], 9), rng.uniform(*axes[1][[0, -1]], 9), 0, rng.uniform(0, 3, 9)
    off = np.array([[1, 0, 0, 1], [0, 0, -0.5, 1], [0, 0, 1, 1], [0, 0, 0, 3.1], [0, np.nan, 0, 1]])

    @jax.jit
    def read(inner, off):
        there = grid.points, grid.index(grid.points), grid.interpolate(values, inner)
        return *there, grid.index(off), grid.interpolate(values, off)

    points, numbers, between, off_index, off_values = read(inner, off.T)
    assert_allclose(np.transpose(points), list(itertools.product(*axes)), rtol=1e-6)
    assert_array_equal(numbers, np.arange(grid.size))
    assert_allclose(between, scipy.interpolate.interpn(axes, values, inner), atol=1e-4)
    assert (np.asarray(off_index) == -1).all() and np.isnan(off_values).all()


def test_slopes_at_the_points_of_a_grid_are_one_sided():
    line = Grid([0.0, 1.0, 3.0])
    slope = jax.jit(jax.vmap(jax.grad(lambda x: line.interpolate([0, 5, 7], x))))
    assert_allclose(slope(np.array([0.0, 1.0, 3.0])), [5, 1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Grid([0.0, 2.0, 1.0]), "2.0 before 1.0"),
        (lambda: Grid([1.0, 1 + 1e-12]), "in float32"),
        (lambda: Grid(3, 0), "axis 1 is 0"),
        (lambda: Grid(*[100] * 5), "too many"),
        (jax.jit(lambda: Grid(3, 2).index((1, 2))), r"\(1, 2\) is not on Grid\(0..2 x 0..1\)"),
        (lambda: Grid(3, 2).point(6), "index is 6"),
    ],
)
def test_bad_grids_and_points(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_wide_grid_still_refuses_a_state_below_its_first_cell():
    with pytest.raises(ValueError, match="which is not on"):
        jaxmdp.build(lambda s, a, o: (s - 0.3, 1.0, 1.0), np.geomspace(0.01, 1e6, 9), 1, 1, 0.9)
