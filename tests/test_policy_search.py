import jax
import numpy as np
import optax
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, optimize_policy
from tests import models, reference


@pytest.fixture(autouse=True)
def promotion_that_optax_needs():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("sign", [1, -1])
def test_search_reaches_the_optimum_of_each_member(rng, sign):
    members = [models.fast_mixing(rng, 4, 3) for _ in range(3)]
    transition, reward = map(np.array, zip(*members, strict=True))
    reward[:, 0, 0] = -np.inf
    result = optimize_policy(
        MDP(transition, sign * reward, 0.9, minimize=sign < 0), optax.adam(0.3), 300
    )
    assert result.history.shape == (3, 300)
    assert_array_equal(result.policy[:, 0, 0], 0)
    for index, model in enumerate(zip(transition, reward, strict=True)):
        start = reference.values(*model, 0.9, np.isfinite(model[1]))
        end = reference.values(*model, 0.9, np.asarray(result.policy[index]))
        assert_allclose(sign * float(result.history[index, 0]), start.mean(), rtol=1e-5)
        assert_allclose(end, reference.optimum(*model, 0.9), rtol=1e-3)


def test_an_entropy_bonus_leads_to_the_soft_optimum(rng):
    model = models.fast_mixing(rng, 4, 3)
    values = np.zeros(4)
    for _ in range(300):
        q_values = reference.q_values(*model, 0.9, values)
        values = 0.5 * scipy.special.logsumexp(q_values / 0.5, axis=1)
    result = optimize_policy(MDP(*model, 0.9), optax.lbfgs(), 30, temperature=0.5)
    assert_allclose(result.history[-1], values.mean(), rtol=1e-5)
    assert_allclose(result.policy, scipy.special.softmax(q_values / 0.5, 1), atol=5e-3)


def test_members_do_not_share_an_optimiser(rng):
    mdps = MDP(*models.assorted(rng, 4, 3, np.float32, each=1), 0.9)
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(10.0))
    logits = rng.normal(size=(9, 4, 3))
    together = optimize_policy(mdps, optimizer, 5, logits=logits)
    alone = optimize_policy(mdps[1], optimizer, 5, logits=logits[1])
    assert_allclose(together.logits[1], alone.logits, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps is -1"),
        ({"logits": np.zeros(3)}, "logits has shape"),
        ({"logits": np.full((3, 2), np.nan)}, r"logits\[0, 0\] is nan"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        optimize_policy(jaxmdp.problems.forest(), optax.sgd(1.0), **options)


def test_the_learning_rate_has_a_gradient_despite_terminal_states():
    mdp = jaxmdp.problems.gridworld("SG")

    @jax.jit
    @jax.value_and_grad
    def final_return(rate):
        return optimize_policy(mdp, optax.adam(rate), 3).history[-1]

    (below, _), (_, slope), (above, _) = (final_return(rate) for rate in (0.09, 0.1, 0.11))
    assert_allclose(slope, (above - below) / 0.02, rtol=1e-2)
