import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP
from tests import models, reference


@pytest.fixture
def model(rng):
    return models.fast_mixing(rng, 3, 2)


def test_the_three_reward_shapes_agree(model):
    transition, reward = model
    per_state = reward[:, 0]
    shapes = [
        per_state,
        np.repeat(per_state[:, None], 2, 1),
        per_state[:, None, None] + 0 * transition,
    ]
    for shaped in shapes:
        assert_allclose(
            jaxmdp.backup(MDP(transition, shaped, 0.9), np.zeros(3)), shapes[1], rtol=1e-6
        )


def test_rewards_of_impossible_transitions_are_ignored():
    reward = [[[1, np.nan]], [[np.inf, 2]]]
    mdp = MDP([[[1, 0]], [[0, 1]]], reward, 0.5)
    assert_allclose(jaxmdp.evaluate(mdp), [2, 4], rtol=1e-6)


def test_a_possible_reward_of_minus_infinity_forbids_the_action(model):
    reward = np.zeros((3, 2, 3))
    reward[1, 0, 2] = -np.inf
    assert_array_equal(~MDP(model[0], reward, 0.9).available, np.isinf(reward).any(-1))


def test_rounding_in_a_row_is_not_a_discount(model):
    mdp = MDP(model[0] * (1 - 9e-6), model[1], 0.9999)
    assert_allclose(jaxmdp.solve(mdp).values, reference.optimum(*model, 0.9999), rtol=1e-5)


def test_a_probability_just_below_zero_is_zero():
    assert jaxmdp.reward_process([[1, 1 - 0.9 - 0.1], [0, 1]], [0, 0], 0.9).transition.min() == 0


def test_float_types(float64, model):
    single = [np.float32(part) for part in model]
    assert MDP(*single, 0.9).dtype == np.float32
    assert jaxmdp.solve(MDP(*single, np.float64(0.9))).values.dtype == np.float32
    assert MDP(single[0], model[1], 0.9).dtype == np.float64
    assert MDP([[[1]]], [1], 0).dtype == np.float64
    assert MDP(np.ones((1, 1, 1), np.float16), np.ones(1, np.float16), 0.9).dtype == np.float32


def test_replace_keeps_the_other_fields_and_the_exact_discount(model):
    mdp = MDP(*model, 0.9999, initial=[1, 0, 0])
    changed = mdp.replace(reward=np.ones((3, 2)))
    assert_array_equal(changed.initial, [1, 0, 0])
    assert_allclose(jaxmdp.solve(changed).values, 1e4, rtol=1e-6)
    assert_allclose(mdp.reward, model[1], rtol=1e-6)


def test_unmasking_brings_back_good_rows_and_refuses_bad_ones(model):
    transition, reward = model
    transition[1, 1] = np.nan
    masked = MDP(transition, reward, 0.9, action_mask=[[1, 0], [1, 0], [1, 1]])
    unmasked = masked.replace(action_mask=[[1, 1], [1, 0], [1, 1]])
    assert_allclose(unmasked.transition[0], transition[0], rtol=1e-6)
    with pytest.raises(ValueError, match=r"transition\[1, 1\]"):
        masked.replace(action_mask=None)


def test_a_model_is_immutable(model):
    mdp = MDP(*model, 0.9)
    with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
        mdp.discount = 0.5
    with pytest.raises(TypeError, match="gamma"):
        mdp.replace(gamma=0.5)


def test_later_changes_to_an_input_do_not_reach_the_model():
    reward = np.ones(4096, np.float32)[:, None, None]
    mdp = MDP(np.ones((4096, 1, 1, 1)), reward, 0.9)
    reward[:] = np.nan
    assert_array_equal(mdp.reward, 1)


def test_stack_and_index(model):
    transition, reward = model
    members = [
        MDP(transition, reward, 0.9),
        MDP(transition, reward[:, 0] * [0, 1, 1], 0.9999, terminal=[1, 0, 0]),
    ]
    mdps = jaxmdp.stack(members)
    assert (mdps.batch_shape, mdps.num_states, mdps.num_actions, len(mdps)) == ((2,), 3, 2, 2)
    for member, taken in zip(members, mdps, strict=True):
        assert_allclose(jaxmdp.backup(taken, np.ones(3)), jaxmdp.backup(member, np.ones(3)))
    assert mdps[::-1].discount[0] == mdps[-1].discount == np.float32(0.9999)
    assert mdps[None, ...].batch_shape == (1, 2)
    assert jax.jit(lambda index: mdps[index].discount)(1) == np.float32(0.9999)
    for index in (2, (0, 0)):
        with pytest.raises(IndexError):
            mdps[index]
    with pytest.raises(ValueError, match="Model 1"):
        jaxmdp.stack([members[0], members[0].replace(minimize=True)])


def test_shared_fields_are_broadcast_over_the_batch(rng):
    transition, reward = models.assorted(rng, 3, 2, np.float32, each=1)
    mdps = MDP(transition, reward, 0.9, initial=[0, 1, 0], terminal=[True, False, False])
    assert all(len(leaf) == 9 for leaf in jax.tree.leaves(mdps))
    assert repr(mdps) == "MDP(batch (9,), 3 states, 2 actions, discount 0.9, float32)"


def test_pickle(model):
    mdp = MDP(*model, 0.9, minimize=True)
    copy = pickle.loads(pickle.dumps(mdp))
    assert copy.minimize
    assert jax.tree.all(jax.tree.map(jnp.array_equal, copy, mdp))


def test_a_traced_float64_discount_keeps_its_digits_in_a_float32_model(float64):
    mdp = MDP(np.ones((1, 1, 1), np.float32), np.ones(1, np.float32), 0.5)
    values = jax.jit(lambda discount: jaxmdp.evaluate(mdp.replace(discount=discount)))(0.9999)
    assert_allclose(values, 1e4, rtol=1e-6)


def test_replacing_the_discount_by_itself_keeps_its_digits():
    mdp = jaxmdp.problems.forest(discount=0.9999)
    same = mdp.replace(discount=mdp.discount)
    assert (jaxmdp.solve(same).values == jaxmdp.solve(mdp).values).all()
