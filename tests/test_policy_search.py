import sys

import jax
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, optimize_policy, search_step, start_search
from tests import models, reference


@pytest.fixture(autouse=True)
def promotion_that_optax_needs():
    with jax.numpy_dtype_promotion("standard"):
        yield


def several(rng, count, family=models.fast_mixing):
    return map(np.array, zip(*(family(rng, 4, 3) for _ in range(count)), strict=True))


def visits_and_advantages(transition, reward, policy):
    values = reference.values(transition, reward, 0.9, policy)
    advantages = reference.q_values(transition, reward, 0.9, values) - values[:, None]
    return reference.visits(transition, 0.9, policy).mean(0)[:, None], advantages


@pytest.mark.parametrize(
    ("sign", "optimizer", "natural", "rtol"),
    [(1, optax.adam(0.3), False, 1e-3), (-1, optax.sgd(10.0), True, 1e-4)],
)
def test_search_reaches_the_optimum_of_each_member(rng, sign, optimizer, natural, rtol):
    transition, reward = several(rng, 3)
    reward[:, 0, 0] = -np.inf
    mdps = MDP(transition, sign * reward, 0.9, minimize=sign < 0)
    result = optimize_policy(mdps, optimizer, 300, natural=natural)
    assert result.history.shape == (3, 300)
    assert_array_equal(result.policy[:, 0, 0], 0)
    for index, model in enumerate(zip(transition, reward, strict=True)):
        start = reference.values(*model, 0.9, np.isfinite(model[1]))
        end = reference.values(*model, 0.9, np.asarray(result.policy[index]))
        assert_allclose(sign * float(result.history[index, 0]), start.mean(), rtol=1e-5)
        assert_allclose(end, reference.optimum(*model, 0.9), rtol=rtol)


@pytest.mark.parametrize(("optimizer", "natural"), [(optax.lbfgs(), False), (optax.sgd(2.0), True)])
def test_an_entropy_bonus_leads_to_the_soft_optimum(rng, optimizer, natural):
    model = models.fast_mixing(rng, 4, 3)
    values = np.zeros(4)
    for _ in range(300):
        q_values = reference.q_values(*model, 0.9, values)
        values = 0.5 * scipy.special.logsumexp(q_values / 0.5, axis=1)
    result = optimize_policy(MDP(*model, 0.9), optimizer, 30, temperature=0.5, natural=natural)
    assert_allclose(result.history[-1], values.mean(), rtol=1e-5)
    assert_allclose(result.policy, scipy.special.softmax(q_values / 0.5, 1), atol=5e-3)


def test_members_do_not_share_an_optimiser(rng):
    mdps = MDP(*models.assorted(rng, 4, 3, np.float32, each=1), 0.9)
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(10.0))
    logits = rng.normal(size=(9, 4, 3))
    together = optimize_policy(mdps, optimizer, 5, logits=logits)
    alone = optimize_policy(mdps[1], optimizer, 5, logits=logits[1])
    assert_allclose(together.logits[1], alone.logits, atol=1e-4)


def nearest_distribution(row):
    threshold = scipy.optimize.brentq(lambda t: np.maximum(row - t, 0).sum() - 1, -1e3, 1e3)
    return np.maximum(row - threshold, 0)


@pytest.mark.parametrize("natural", [False, True])
def test_projected_steps(rng, natural):
    transition, reward = models.sparse(rng, 4, 3)
    reward[0, 0] = -np.inf
    mdp, optimizer = MDP(transition, reward, 0.9), optax.sgd(0.5)
    state = start_search(mdp, optimizer, projected=True, natural=natural)
    policy = reference.distribution(np.isfinite(reward))
    for _ in range(5):
        state, value = search_step(mdp, optimizer, state)
        assert_allclose(value, reference.values(transition, reward, 0.9, policy).mean(), rtol=1e-5)
        visits, advantages = visits_and_advantages(transition, reward, policy)
        moved = policy + 0.5 * advantages * (1 if natural else visits)
        policy = np.array([nearest_distribution(row) for row in moved])
        assert_allclose(state.policy, policy, atol=1e-5)
        assert_array_equal(state.policy == 0, policy == 0)


def test_a_shared_natural_step_weights_the_advantages_by_visits(rng):
    transition, reward = several(rng, 3, models.sparse)
    logits = rng.normal(size=(4, 3))
    policy = scipy.special.softmax(logits, 1)
    parts = [
        visits_and_advantages(*model, policy) for model in zip(transition, reward, strict=True)
    ]
    visits, advantages = map(np.array, zip(*parts, strict=True))
    mdps = MDP(transition, reward, 0.9)
    result = optimize_policy(mdps, optax.sgd(1.0), 1, logits=logits, natural=True, shared=True)
    assert_allclose(result.logits - logits, (visits * advantages).sum(0) / visits.sum(0), atol=1e-5)
    assert result.policy.shape == (3, 4, 3)


def test_one_network_follows_the_mean_gradient_of_a_batch(rng):
    transition, reward = several(rng, 3)
    features, start = rng.normal(size=(3, 4, 3, 2)), rng.normal(size=2)
    weights, history = start, []
    for _ in range(4):
        members = list(zip(transition, reward, features @ weights, strict=True))
        policies = scipy.special.softmax(features @ weights, -1)
        values = map(reference.values, transition, reward, [0.9] * 3, policies, strict=True)
        history.append(np.mean(list(values)))
        slopes = [reference.policy_gradient(p, r, 0.9, np.full(4, 0.25), x) for p, r, x in members]
        weights = weights + np.einsum("msa,msaf->f", slopes, features) / 3

    def network(params):
        return (features * params["weights"][None, None, None]).sum(-1)

    options = {"logits": network, "params": {"weights": start}, "shared": True}
    result = optimize_policy(MDP(transition, reward, 0.9), optax.sgd(1.0), 4, **options)
    assert_allclose(result.params["weights"], weights, atol=1e-5)
    assert_allclose(result.history, history, rtol=1e-5)


@pytest.mark.parametrize("natural", [False, True])
def test_average_reward_with_two_closed_classes(natural):
    # From state 0, a prize of 9 leads to at most 1 a step, and no prize to at most 2.
    transition = np.eye(3)[[[1, 2], [1, 1], [2, 2]]]
    mdp = MDP(transition, [[9, 0], [0, 1], [2, 0.5]], 0.5, initial=[1, 0, 0])
    result = optimize_policy(mdp, optax.sgd(10.0), 200, average=True, natural=natural)
    assert_allclose(result.history[0], (0.5 + 1.25) / 2, rtol=1e-6)
    assert_allclose(result.history[-1], 2, rtol=1e-3)


@pytest.mark.slow
def test_meta_gradients_through_adam_up_to_discount_one():
    # State 2 ends the episode, and nothing leads to state 3.
    transition = np.eye(4)[[[0, 1], [0, 2], [2, 2], [3, 2]]]
    masks = {"initial": [1, 0, 0, 0], "terminal": [0, 0, 1, 0]}

    @jax.jit
    @jax.value_and_grad
    def final_return(settings):
        discount, step_cost, rate = settings
        mdp = MDP(transition, -step_cost * np.ones((4, 2)), discount, **masks)
        return optimize_policy(mdp, optax.adam(rate), 8).history[-1]

    settings = np.float32([0.9, 1, 0.1])
    ends = [[final_return(settings + x)[0] for x in sign * np.eye(3)] for sign in (-2e-3, 2e-3)]
    assert_allclose(final_return(settings)[1], np.diff(ends, axis=0)[0] / 4e-3, rtol=2e-3)
    assert_allclose(final_return(np.float32([1, 1, 2]))[0], -2, rtol=1e-4)


def test_a_progress_bar_changes_no_result(monkeypatch, capsys):
    pytest.importorskip("tqdm")
    monkeypatch.setattr("jaxmdp.policy_search.progress._WORK_PER_REPORT", 0)
    mdp, optimizer = jaxmdp.problems.three_state(), optax.sgd(0.1)
    # No interval between reports divides a prime.
    shown, plain = (optimize_policy(mdp, optimizer, 211, progress=flag) for flag in (True, False))
    assert_allclose(shown.history, plain.history, rtol=1e-5)
    jax.effects_barrier()
    assert "211/211" in capsys.readouterr().err


def test_progress_names_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        optimize_policy(jaxmdp.problems.three_state(), optax.sgd(1.0), progress=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps is -1"),
        ({"logits": np.zeros(3)}, "logits has shape"),
        ({"logits": np.full((3, 2), np.nan)}, r"logits\[0, 0, 0\] is nan"),
        ({"logits": np.full((3, 2), -np.inf), "projected": True}, "is -inf"),
        ({"logits": np.zeros((2, 3, 2)), "shared": True}, "logits has shape"),
        ({"logits": abs}, "Pass params"),
        ({"params": np.zeros(2)}, "Pass params"),
        ({"logits": abs, "params": [np.zeros((3, 2))]}, r"params\[0\].*shared=True"),
        ({"logits": abs, "params": np.zeros((2, 3))}, "logits has shape"),
        ({"logits": abs, "params": np.zeros(2), "natural": True}, "need a table"),
        ({"projected": True, "temperature": 0.1}, "no temperature"),
    ],
)
def test_bad_input(options, message):
    mdps = jaxmdp.stack([jaxmdp.problems.three_state()] * 2)
    with pytest.raises(ValueError, match=message):
        optimize_policy(mdps, optax.sgd(1.0), **options)


def test_average_reward_survives_an_exit_that_vanishes():
    transition = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    mdp = jaxmdp.MDP(transition, [[1, 0], [0, 0]], 0.9, terminal=[False, True], initial=[1, 0])
    result = jaxmdp.optimize_policy(mdp, optax.sgd(1.7), 50, natural=True, average=True)
    assert result.history[-1] == 1


def test_a_line_search_never_throws_the_optimum_away(rng):
    members = zip(*(models.sparse(rng, 5, 3) for _ in range(60)), strict=True)
    mdps = jaxmdp.MDP(*map(np.array, members), 0.9, terminal=rng.random((60, 5)) < 0.2)
    history = np.asarray(jaxmdp.optimize_policy(mdps, optax.lbfgs(), 80, temperature=0.5).history)
    assert (np.diff(history) >= -2e-5 * history[:, 1:]).all()
