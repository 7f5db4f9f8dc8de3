"""Models from toolboxes, matrices and named rows, and models as environments."""

import io
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import Successors, interop
from jaxmdp.interop import from_mdptoolbox, from_quantecon, from_rows

P = np.array([[[0.5, 0.5, 0], [0, 0.25, 0.75], [0, 0, 1]], [[0, 1, 0], [1, 0, 0], [0, 0, 1]]])
R = np.array([[[1.0, 3, 9], [9, 4, 0], [9, 9, 0]], [[9, 5, 9], [0, 9, 9], [9, 9, 0]]])
TRANSITION, MEAN = P.swapaxes(0, 1), (P * R).sum(-1).T
NAMES = "low", 1, "end"
ROWS = [
    (NAMES[s], ("wait", "go on")[a], NAMES[t], P[a, s, t], R[a, s, t])
    for s, a, t in np.argwhere(TRANSITION[:2])
]


def sparse(matrices):
    return [scipy.sparse.csr_matrix(matrix) for matrix in matrices]


def assert_is_the_model(mdp, reward=MEAN, used=((1, 1), (1, 1), (0, 0))):
    transition, used = mdp.transition, np.array(used, bool)
    if isinstance(transition, Successors):
        transition = interop.successors_to_dense(transition)
    assert_array_equal(mdp._used, used)
    assert_allclose(np.asarray(transition)[used], TRANSITION[used], rtol=1e-6)
    assert_allclose(np.broadcast_to(mdp._action_reward, (3, 2))[used], reward[used], rtol=1e-6)
    assert_array_equal(mdp.initial, [0.5, 0.5, 0])


def test_every_form_of_the_mdp_toolbox():
    boxed = np.empty(2, object)
    boxed[:] = sparse(P)
    for transitions in (P, P.tolist(), boxed, (P[0], scipy.sparse.coo_array(P[1]))):
        for reward in (R, tuple(R), sparse(R), MEAN, scipy.sparse.csr_array(MEAN)):
            assert_is_the_model(from_mdptoolbox(transitions, reward, 0.9))
    assert_is_the_model(from_mdptoolbox(P, (2, 1, 0), 0.9), MEAN[:, [0, 0]])
    for arguments, message in [
        ((TRANSITION, MEAN), r"must be \[A, S, S\]"),
        ((P, MEAN.T), "R has shape"),
        ((sparse(P), sparse(R)[:1]), "R has 1 matrices"),
        ((sparse(P / 2), MEAN), r"sums to 0.5.*P\[action\]\[state\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_mdptoolbox(*arguments, 0.9)


def test_both_forms_of_quantecon():
    state, action = np.array([2, 0, 1, 0]), np.array([1, 1, 0, 0])
    rows, reward = TRANSITION[state, action], np.full((3, 2), -np.inf)
    reward[state, action] = MEAN[state, action]
    for fields in [
        (reward, TRANSITION * np.isfinite(reward)[..., None], None, None),
        (MEAN[state, action], rows, state, action),
        (MEAN[state, action], scipy.sparse.csr_matrix(rows), state, action),
    ]:
        ddp = dict(zip(("R", "Q", "s_indices", "a_indices"), fields, strict=True))
        mdp = from_quantecon(SimpleNamespace(beta=0.9, **ddp))
        assert_is_the_model(mdp, used=[[1, 1], [1, 0], [0, 0]])


def test_storage_forms_round_trip():
    table = interop.successors_from_dense(TRANSITION)
    assert table.next_state.shape == (3, 2, 2)
    matrix = interop.successors_to_scipy(table)
    assert_array_equal(matrix.toarray(), TRANSITION.reshape(6, 3))
    for given in (matrix, sparse(P)):
        back = interop.successors_from_scipy(given)
        assert_array_equal(interop.successors_to_dense(back), TRANSITION)
    short = jax.jit(lambda x: interop.successors_from_dense(x, 1))(TRANSITION)
    assert_array_equal(np.isnan(short.probability)[..., 0], (TRANSITION > 0).sum(-1) > 1)
    with pytest.raises(ValueError, match=r"transition\[0, 0\] has 2 next states"):
        interop.successors_from_dense(TRANSITION, 1)
    with pytest.raises(ValueError, match=r"next_state\[0, 0, 0\] is -1"):
        interop.successors_to_dense(Successors([[[-1]]], [[[1.0]]]))


@pytest.mark.parametrize("as_table", [False, True])
def test_untidy_rows_give_the_model_of_clean_ones(as_table):
    untidy = [
        (" low", "wait\xa0", "low", "1/8", 4),
        ("low", "wait", "low ", " 0.375", "0"),
        ("low", "wait", "1", 0.5, 3),
        (None, "", np.nan, None, None),
        {"Reward": 5, "State": "low", "Action": "go  on", "Next state": 1.0, "probability": 1},
        *[(np.float32(1), *row[1:]) for row in ROWS[3:]],
    ]
    for rows in (ROWS, untidy):
        named = from_rows(rows, 0.9, terminal="end", sparse=as_table)
        assert (named.states, named.actions) == (NAMES, ("wait", "go on"))
        assert_is_the_model(named.mdp)


def test_a_result_or_a_named_model_in_place_of_its_field():
    named = from_rows(ROWS, 0.9, terminal="end")
    with pytest.raises(TypeError, match=r"Pass its \.mdp"):
        jaxmdp.solve(named)
    with pytest.raises(ValueError, match=r"not Solution\. Pass one of its fields: .*actions"):
        named.choices(jaxmdp.solve(named.mdp))


def test_rows_from_a_data_frame():
    pandas = pytest.importorskip("pandas")
    lines = [", ".join(map(str, row)) + ", a note" for row in ROWS]
    text = "\n".join(["State, Action, Next State, Probability, Reward, Note", *lines, ",,,,,"])
    frame = pandas.read_csv(io.StringIO(text))
    for rows in (frame.iloc[:, ::-1], frame.convert_dtypes(), pandas.DataFrame(ROWS)):
        assert_is_the_model(from_rows(rows, 0.9, terminal=["end"]).mdp)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("low", "jump", "lwo", 1, 0), "'lwo' has no rows.*Did you mean 'low'"),
        (("low", "wait", "low", 0.5, 1), "'wait' in state 'low' sum to 1.5"),
        (("Low", "jump", "low", 1, 0), "'low' and 'Low' may be one state or two"),
        (("1.0", "jump", "low", 1, 0), "1 and '1.0' may be one state or two"),
        (("low", "jump", np.nan, 1, 0), "Row 6.*has no next_state"),
        ((("low", np.nan), "jump", "low", 1, 0), "Row 6.*has no state"),
        (("low", "jump", "low", 1, np.nan), "Row 6.*has no reward"),
        (("low", "jump", "low", "0,5", 0), "probability is '0,5'"),
        (("low", "jump", "low", -0.5, 0), "probability is -0.5"),
        (("low", "jump", "low", 1, np.inf), "Row 6: reward is inf"),
        (("low", "jump", "low", 1), "has 4 cells"),
    ],
)
def test_a_bad_row_is_reported_by_name(row, message):
    with pytest.raises(ValueError, match=message):
        from_rows([*ROWS, row], 0.9, terminal=["end"])


def test_names_translate_results_and_policies():
    rows = [("A", "x", "a", 1, 0), ("A", "y", (0, 1), 1, 0), ("a", "y", [0, 1.0], 1, 0)]
    named = from_rows(rows, 0.9, states=["a", "A", (0, 1)], terminal=(0, 1), initial="A")
    assert named.by_state(named.mdp.initial) == {"a": 0, "A": 1, (0, 1): 0}
    policy = named.policy({"A": {"x": 0.25, "y": 0.75}})
    assert named.by_state(policy) == {"a": {"y": 1}, "A": {"x": 0.25, "y": 0.75}, (0, 1): {}}
    assert named.choices([1, 0, 0]) == {"a": "y", "A": "x"}
    for choices, message in [({}, "no action for state 'A'"), ({"a": "x"}, "not available")]:
        with pytest.raises(ValueError, match=message):
            named.policy(choices)


@pytest.mark.parametrize("as_table", [False, True])
def test_an_environment_passes_the_checker_and_follows_the_model(as_table):
    checker = pytest.importorskip("gymnasium.utils.env_checker")
    mdp = from_rows(ROWS[:-1], 0.9, terminal="end", minimize=True, sparse=as_table).mdp
    env = interop.to_gymnasium(mdp)
    checker.check_env(env, skip_render_check=True)
    counts, (state, _) = np.zeros((3, 2, 3)), env.reset(seed=0)
    for turn in range(6000):
        following, reward, ended, _, info = env.step(turn // 3 % 2)
        assert (reward, ended) == (-R[info["action"], state, following], following == 2)
        counts[state, info["action"], following] += 1
        state = env.reset()[0] if ended else following
    assert not counts[1, 1].any()
    used = np.asarray(mdp._used)
    assert_allclose(counts[used] / counts[used].sum(1, keepdims=True), TRANSITION[used], atol=0.05)
    with pytest.raises(ValueError, match="is a batch"):
        interop.to_gymnasium(jaxmdp.stack([mdp]))
