import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP
from tests import models, reference

TERMINAL = np.array([True, False, False, False])
MASK = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1], [1, 1, 1]], bool)


@pytest.fixture
def episodic(rng):
    """A model with rubbish in every ignored row, and the clean arrays that it stands for."""
    transition, reward = models.fast_mixing(rng, 4, 3)
    ignored = TERMINAL[:, None] | ~MASK
    dirty = np.where(ignored[..., None], np.nan, transition), np.where(ignored, np.nan, reward)
    mdp = MDP(*dirty, 0.9, terminal=TERMINAL, action_mask=MASK, initial=[0.1, 0.2, 0.3, 0.4])
    transition[0], reward[0] = 0, 0
    return mdp, transition, np.where(MASK, reward, -np.inf)


@pytest.mark.parametrize("stochastic", [False, True])
def test_every_quantity(rng, episodic, stochastic):
    mdp, transition, reward = episodic
    policy = (
        reference.distribution(rng.random((4, 3)) * MASK) if stochastic else np.array([0, 2, 1, 0])
    )
    chain, probabilities = reference.chain(transition, policy)
    values = reference.values(transition, reward, 0.9, policy)
    q_values = reference.q_values(transition, reward, 0.9, values)
    visits = reference.visits(transition, 0.9, policy) * ~TERMINAL * ~TERMINAL[:, None]
    chain[0, 0] = 1
    policy[0] = -7
    expected = {
        jaxmdp.evaluate: values,
        jaxmdp.q_values: q_values,
        jaxmdp.advantages: q_values - values[:, None],
        jaxmdp.expected_return: np.float64(mdp.initial) @ values,
        jaxmdp.occupancy: (np.float64(mdp.initial) @ visits)[:, None] * probabilities,
        jaxmdp.successor_representation: visits,
        jaxmdp.policy_transition: chain,
    }
    for function, answer in expected.items():
        assert_allclose(
            function(mdp, policy), answer, rtol=1e-5, atol=1e-6, err_msg=function.__name__
        )


def test_backup_counts_terminal_states_as_zero(episodic):
    mdp, transition, reward = episodic
    expected = reference.q_values(transition, reward, 0.9, np.arange(4.0))
    assert_allclose(jaxmdp.backup(mdp, [np.nan, 1, 2, 3]), expected, rtol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_entropy_adds_to_rewards_and_lowers_costs(rng, sign):
    transition, reward = models.fast_mixing(rng, 4, 3)
    mdp, policy = MDP(transition, reward, 0.9, minimize=sign < 0), rng.dirichlet(np.ones(3), 4)
    bonus = sign * 0.5 * scipy.special.entr(policy).sum(1, keepdims=True)
    values = reference.values(transition, reward + bonus, 0.9, policy)
    q_values = reference.q_values(transition, reward, 0.9, values)
    assert_allclose(jaxmdp.q_values(mdp, policy, temperature=0.5), q_values, atol=1e-4)
    with pytest.raises(ValueError, match="temperature is -1"):
        jaxmdp.evaluate(mdp, policy, temperature=-1)


def test_a_reward_process_with_rewards_on_transitions():
    chain = jaxmdp.reward_process([[0.5, 0.5], [0, 1]], [[0, 6], [0, 0]], 0.5)
    assert_allclose(jaxmdp.evaluate(chain), [4, 0], atol=1e-6)


def test_policy_helpers_respect_the_mask(episodic):
    mdp = episodic[0]
    scores = np.array([[np.nan] * 3, [1, np.nan, 0], [2, 2, 0], [0, 1, 2]])
    uniform = MASK / MASK.sum(1, keepdims=True)
    greedy = np.array([uniform[0], [1, 0, 0], [0.5, 0.5, 0], [0, 0, 1]])
    softmax = scipy.special.softmax(np.where(MASK, np.nan_to_num(scores), -np.inf), 1)
    assert_allclose(jaxmdp.uniform_policy(mdp), uniform, rtol=1e-6)
    assert_allclose(jaxmdp.softmax_policy(mdp, scores), softmax, rtol=1e-6)
    assert_allclose(jaxmdp.greedy_policy(mdp, scores), greedy, rtol=1e-6)
    assert_allclose(jaxmdp.greedy_policy(mdp.replace(minimize=True), -scores), greedy, rtol=1e-6)
    mixed = jaxmdp.epsilon_greedy_policy(mdp, scores, 0.3)
    assert_allclose(mixed, 0.7 * greedy + 0.3 * uniform, rtol=1e-6)
    with pytest.raises(ValueError, match="epsilon is 2"):
        jaxmdp.epsilon_greedy_policy(mdp, scores, 2)


def test_a_batched_model_and_vmap_agree(rng):
    mdps = MDP(*models.assorted(rng, 4, 3, np.float32, each=1), 0.9)
    policy = jaxmdp.epsilon_greedy_policy(mdps, mdps.reward, np.linspace(0, 1, 9))
    assert_array_equal(jaxmdp.q_values(mdps, policy), jax.vmap(jaxmdp.q_values)(mdps, policy))


def test_an_infinite_value_reaches_only_the_actions_that_lead_to_it():
    corridor = jaxmdp.problems.gridworld("S..G", discount=0.5)
    q_values = jaxmdp.backup(corridor, [-np.inf, 2, np.inf, np.nan])
    assert_array_equal(q_values[1:], [[0, np.inf, 0, -np.inf], [np.inf, -1, np.inf, 0], [0] * 4])
