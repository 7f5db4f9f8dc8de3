import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp import plot
from jaxmdp.interop import from_rows

# Matplotlib cannot draw the first name as a formula, and leaves the second out of legends.
HERE, STAY = r"$\oops$", "_stay"


@pytest.fixture
def ax():
    ax = pytest.importorskip("matplotlib.figure").Figure(figsize=(3, 3)).subplots()
    yield ax
    ax.figure.draw_without_rendering()


@pytest.fixture(scope="module")
def model():
    """Moving on is worth `2 * discount / (1 - discount)`, which beats staying above 1/2."""
    rows = [(HERE, STAY, HERE, 1, 1), (HERE, "move", "there", 1, 0), ("there", STAY, "there", 1, 2)]
    return from_rows(rows, 0.9)


def texts(artist):
    return sorted(text.get_text() for text in artist.texts)


def test_a_graph_has_an_arrow_for_each_move(ax, model):
    assert plot.transition_graph(model, ax=ax) is ax
    assert texts(ax) == [HERE, "1 | 0", "1 | 1", "1 | 2", "there"]
    assert texts(ax.get_legend()) == [STAY, "move"]


def test_repeated_successors_share_an_arrow(ax):
    table = jaxmdp.Successors([[[0, 0], [0, 0]]], [[[0.5, 0.5], [0.25, 0.75]]])
    plot.transition_graph(jaxmdp.MDP(table, [[[9, 9], [4, 0]]], 0.9), [1], ax=ax)
    assert texts(ax) == ["0", "1 | 1"]


def test_a_gridworld_shows_ties_and_hides_walls(ax):
    mdp = jaxmdp.problems.gridworld(["S.#", "..G"], 0.5)
    plot.gridworld(mdp, jaxmdp.solve(mdp), shape=(2, 3), ax=ax)
    assert_allclose(ax.images[0].get_array().filled(9), [[-1.75, -1.5, 9], [-1.5, -1, 0]])
    arrows = ax.collections[-1]
    found = zip(arrows.X, arrows.Y, np.sign(arrows.U), np.sign(arrows.V), strict=True)
    assert set(found) == {(0, 0, 1, 0), (0, 0, 0, 1), (1, 0, 0, 1), (0, 1, 1, 0), (1, 1, 1, 0)}


def test_learning_curves_show_the_middle_runs(ax):
    runs = np.arange(11.0)[:, None] + [0, 100]
    plot.learning_curves({STAY: runs, HERE: runs[0]}, label=HERE, ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[5, 105], [0, 100]]
    (band,) = ax.collections
    assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1]), [1, 9, 101, 109])


def test_value_against_discount_marks_the_change_of_policy(ax, model):
    plot.value_against_discount(model, discounts=[0.2, 0.4, 0.6, 0.8], per_step=True, ax=ax)
    here, there, change = ax.lines
    assert_allclose([here.get_ydata(), there.get_ydata()], [[1, 1, 1.2, 1.6], [2] * 4], rtol=1e-5)
    assert_allclose(change.get_xdata(), 0.5)


def test_the_polytope_lies_between_its_corners(ax, model):
    plot.value_polytope(model, samples=50, ax=ax)
    random, corners, best = (np.asarray(points.get_offsets()) for points in ax.collections)
    assert_allclose([*corners, *best], [[10, 20], [18, 20], [18, 20]], rtol=1e-5)
    assert (np.abs(random[:, 0] - 14) < 4.001).all()


def test_what_cannot_be_drawn_is_refused(model):
    for call, message in [
        (lambda: plot.transition_graph(jaxmdp.stack([model.mdp])), "is a batch"),
        (lambda: plot.transition_graph(model, positions=np.zeros((2, 2))), "same place"),
        (lambda: plot.gridworld(model.mdp, [0, 0], shape=(2, 2)), "2 cells"),
        (lambda: plot.value_polytope(model, states=[HERE, "their"]), "Did you mean 'there'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_extras_are_imported_only_where_used():
    code = "import sys, jaxmdp; assert not {'matplotlib', 'gymnasium', 'pandas'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_solutions_print_a_summary(model):
    solution = jaxmdp.solve(model.mdp)
    lines = ["Solution(CONVERGED)", "  values       [18 20]", "  actions      [1 0]"]
    assert repr(solution).splitlines()[:3] == lines
    batch = jax.tree.map(lambda x: np.stack([x] * 3), solution)
    batch.status[2], batch.values[2] = jaxmdp.Status.INVALID, np.nan
    assert repr(batch).splitlines()[:2] == [
        "Solution(batch (3,), 2 CONVERGED, 1 INVALID)",
        "  values       shape (3, 2), from 18 to 20, 2 NaN",
    ]
    assert "values=(2,)" in repr(jax.tree.map(np.shape, solution))
