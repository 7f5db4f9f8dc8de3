import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, Status
from tests import models, reference

TRANSITION, REWARD = models.fast_mixing(np.random.default_rng(0), 3, 2)
GOOD = {"transition": TRANSITION, "reward": REWARD, "discount": 0.9}


def edited(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": TRANSITION.swapaxes(0, 1)}, r"\(2, 3, 3\).*\[A, S, S\] order"),
        ({"transition": TRANSITION.swapaxes(0, 2)}, r"transition\[0, 0\] sums.*transposed"),
        ({"transition": np.eye(3)}, "reward_process"),
        ({"transition": np.log(TRANSITION)}, r"transition\[0, 0, 0\] is -.*logits"),
        ({"transition": edited(TRANSITION, (1, 1, 2), np.nan)}, r"transition\[1, 1, 2\] is nan"),
        (
            {"transition": edited(TRANSITION, (2, 0), 0)},
            r"transition\[2, 0\] sums to 0.*action_mask",
        ),
        ({"transition": TRANSITION * 1.0001}, r"sums to 1.0001"),
        ({"transition": [[[1]], [[0.5, 0.5]]]}, "transition is not a rectangular array"),
        ({"transition": np.zeros((0, 1, 0))}, "at least one state"),
        ({"reward": REWARD.T}, r"reward has shape \(2, 3\).*\[A, S\] order"),
        ({"reward": edited(REWARD, (2, 1), np.nan)}, r"reward\[2, 1\] is nan"),
        ({"reward": edited(TRANSITION, (2, 1, 1), np.inf)}, r"reward\[2, 1, 1\] is inf"),
        ({"reward": edited(REWARD, 1, -np.inf)}, "state 1 with no available action"),
        ({"reward": edited(REWARD, (0, 1), -np.inf), "minimize": True}, r"reward\[0, 1\] is -inf"),
        ({"reward": [0, 5, 0], "terminal": [0, 1, 0]}, r"reward\[1\] is 5.*terminal.*on entry"),
        ({"reward": ["a", "b", "c"]}, "reward must hold real numbers"),
        (
            {
                "reward": edited(REWARD, (2, 0), -np.inf),
                "transition": edited(TRANSITION, (2, 0), 0),
            },
            r"transition\[2, 0\]",
        ),
        ({"discount": 1.5}, "discount is 1.5"),
        ({"discount": np.nan}, "discount is nan"),
        ({"discount": [0.5, 0.9]}, "discount has shape.*vmap"),
        ({"initial": [1, 1, 0]}, "initial sums to 2"),
        ({"initial": 0}, "initial has shape.*one_hot"),
        ({"terminal": [2]}, "terminal.*not a list of indices"),
        ({"terminal": [0, 1, 2]}, "terminal holds 2"),
        ({"action_mask": np.ones((2, 3), bool)}, "action_mask has shape"),
    ],
)
def test_a_bad_model_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        MDP(**GOOD | change)
    with pytest.raises(ValueError, match=message):
        MDP(**GOOD).replace(**change)


def test_concrete_faults_raise_under_jit():
    with pytest.raises(ValueError, match="sums to 2"):
        jax.jit(lambda discount: MDP(2 * TRANSITION, REWARD, discount))(0.9)
    mdp = MDP(**GOOD)
    with pytest.raises(ValueError, match=r"policy\[2\] is 5"):
        jax.jit(lambda discount: jaxmdp.evaluate(mdp.replace(discount=discount), [0, 0, 5]))(0.9)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (None, "needs a policy"),
        ([0, 1], r"policy has shape \(2,\)"),
        ([0.0, 1.0, 0.0], "must hold integers"),
        ([0, 2, 0], r"policy\[1\] is 2.*out of range"),
        ([0, -1, 0], r"policy\[1\] is -1"),
        ([0, 2**32, 0], "out of range"),
        ([1, 0, 0], r"policy\[0\] is 1.*not available"),
        (np.full((3, 2), 0.5), r"policy\[0, 1\] is 0.5.*not available"),
        ([[1, 0], [1, 1], [1, 0]], r"policy\[1\] sums to 2"),
        ([[1, 0], [-1, 2], [1, 0]], r"policy\[1, 0\] is -1.*logits"),
    ],
)
def test_a_bad_policy_names_the_cause(policy, message):
    with pytest.raises(ValueError, match=message):
        jaxmdp.evaluate(MDP(**GOOD, action_mask=[[1, 0], [1, 1], [1, 1]]), policy)


@pytest.mark.slow
def test_traced_faults_spoil_their_own_member_alone():
    policy = np.full((3, 2), 0.5)
    good = GOOD | {"initial": np.full(3, 1 / 3), "policy": policy}
    faults = [
        {"policy": edited(policy, (0, 0), 0.7)},
        {"transition": TRANSITION * 0.99},
        {"transition": edited(TRANSITION, (0, 0, 0), np.nan)},
        {"transition": edited(TRANSITION, (0, 0), [2, -1, 0])},
        {"reward": edited(REWARD, (0, 0), np.nan)},
        {"reward": edited(REWARD, (0, 0), np.inf)},
        {"discount": 1.5},
        {"discount": -0.5},
        {"discount": np.nan},
        {"initial": np.ones(3)},
    ]
    members = [good] + [good | fault for fault in faults]
    batch = {name: np.array([member[name] for member in members]) for name in good}

    def outputs(fields):
        mdp = MDP(**{name: field for name, field in fields.items() if name != "policy"})
        solution = jaxmdp.solve(mdp)
        value = jaxmdp.expected_return(mdp, fields["policy"])
        return value + solution.values.sum(), (solution, value)

    gradients, (solution, value) = jax.jit(jax.vmap(jax.grad(outputs, has_aux=True)))(batch)
    assert solution.status.tolist() == [Status.CONVERGED] * 2 + [Status.INVALID] * 9
    assert_allclose(solution.values[0], reference.optimum(TRANSITION, REWARD, 0.9), rtol=1e-5)
    assert_array_equal(solution.actions[2:], -1)
    assert not solution.optimal_actions[2:].any()
    for result in (solution.values, solution.q_values, solution.policy, solution.error_bound):
        assert jnp.isnan(result[2:]).all()
    for result in (value, *gradients.values()):
        assert jnp.isfinite(result[0]).all()
        assert jnp.isnan(result[1:]).all()


@pytest.mark.parametrize(
    "request_",
    [
        lambda: jaxmdp.problems.garnet(jax.random.key(0), 10**6, 10, 3),
        lambda: jaxmdp.problems.dirichlet(jax.random.split(jax.random.key(0), 10**4), 10**4, 10),
        lambda: jaxmdp.problems.maze(jax.random.key(0), 2000, 2000),
        lambda: jaxmdp.problems.forest(10**7),
        lambda: MDP(np.broadcast_to(1e-6, (10**6, 4, 10**6)), np.zeros(10**6), 0.9),
    ],
)
def test_a_request_too_large_for_memory_is_refused(request_):
    with pytest.raises(MemoryError, match="GB"):
        request_()


def test_a_bad_transition_under_plain_grad_gives_nan():
    slope = jax.grad(lambda rows: jaxmdp.backup(MDP(rows, TRANSITION, 0.9), np.ones(3)).sum())
    assert jnp.isnan(slope(2 * TRANSITION)).all()


def test_an_invalid_member_does_not_stop_replace():
    mdps = jax.vmap(lambda rows: MDP(rows, REWARD, 0.9))(np.stack([TRANSITION, 2 * TRANSITION]))
    policy = jaxmdp.uniform_policy(mdps.replace(discount=0.5))
    assert_array_equal(policy[:, 0, 0], [0.5, np.nan])


def test_a_concrete_policy_is_checked_when_the_rewards_are_traced():
    mdp = MDP(**GOOD)
    with pytest.raises(ValueError, match="sums to 2"):
        jax.jit(lambda reward: jaxmdp.evaluate(mdp.replace(reward=reward), np.ones((3, 2))))(REWARD)


def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match="Expected an MDP"):
        jaxmdp.solve(TRANSITION)
    with pytest.raises(ValueError, match="Build a new MDP"):
        MDP(**GOOD).replace(transition=np.ones((1, 1, 1)), reward=[0])


def test_a_fault_in_a_large_batch_is_named():
    transition, reward = np.full((9000, 2, 2, 2), 0.5), np.zeros((9000, 2, 2))
    assert MDP(transition, reward, 0.9)._valid.all()
    reward[8999, 1, 0] = np.nan
    with pytest.raises(ValueError, match=r"reward\[8999, 1, 0\] is nan"):
        MDP(transition, reward, 0.9)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("dtype", ["int8", "uint32", "uint64"])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_indices_of_any_integer_type(array, dtype):
    mdp, key = MDP(np.eye(2)[[[0, 1], [1, 0]]], [[0, 3], [1, 0]], 0.5), jax.random.key(0)
    assert jaxmdp.step(key, mdp, array(0, dtype), array(1, dtype)).reward == 3
    largest = np.iinfo(dtype).max
    with pytest.raises(ValueError, match=f"action is {largest}"):
        jaxmdp.step(key, mdp, 0, array(largest, dtype))
