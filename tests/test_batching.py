"""A batch gives the answers of its members alone, however it is mapped."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, solve
from tests import models, reference
from tests.marks import slow
from tests.reference import relative_error


@pytest.mark.parametrize(("size", "batch"), [(4, 601), slow(40, 53)])
def test_members_match_themselves_alone(size, batch):
    # The odd batch sizes leave a short last group.
    mdps = jaxmdp.problems.garnet(jax.random.split(jax.random.key(0), batch), size, 3, 2)
    together, mapped = solve(mdps), jax.vmap(solve)(mdps)
    assert_array_equal(together.values, mapped.values)
    for index in (0, batch // 2, batch - 1):
        alone = solve(mdps[index])
        assert_allclose(together.values[index], alone.values, rtol=1e-5)
        assert_array_equal(together.actions[index], alone.actions)


@pytest.mark.slow
def test_two_batch_axes(rng):
    transition, reward = models.assorted(rng, 4, 3, np.float32)
    flat = solve(MDP(transition, reward, 0.95))
    nested = solve(MDP(transition.reshape(2, 9, 4, 3, 4), reward.reshape(2, 9, 4, 3), 0.95))
    assert nested.status.shape == (2, 9)
    assert_allclose(nested.values.reshape(18, 4), flat.values, rtol=1e-5, atol=1e-5)


def test_an_empty_batch():
    assert solve(MDP(np.zeros((0, 3, 2, 3)), np.zeros((0, 3)), 0.9)).values.shape == (0, 3)


@pytest.mark.parametrize(("family", "size"), [(models.sparse, 5), (models.slow_mixing, 24)])
@pytest.mark.slow
def test_one_model_under_many_discounts_and_policies(rng, family, size):
    model = family(rng, size, 3)
    mdp = MDP(*model, 0.5)
    discounts = np.linspace(0, 0.999, 70, dtype=np.float32)
    policies = rng.dirichlet(np.ones(3), (70, size))

    def both(discount, policy):
        changed = mdp.replace(discount=discount)
        return solve(changed).values, jaxmdp.evaluate(changed, policy)

    best, earned = jax.device_get(jax.vmap(both)(discounts, policies))
    for index, discount in enumerate(np.float64(discounts)):
        assert relative_error(best[index], reference.optimum(*model, discount)) <= 1e-5
        expected = reference.values(*model, discount, policies[index])
        assert relative_error(earned[index], expected) <= 1e-5


@pytest.mark.parametrize("num_discounts", [2, 5])
@pytest.mark.slow
def test_many_models_under_many_discounts(rng, num_discounts):
    members = [models.sparse(rng, 4, 2) for _ in range(3)]
    mdps = jaxmdp.stack(MDP(*member, 0.5) for member in members)
    discounts = np.linspace(0.25, 0.75, num_discounts)
    values = jax.vmap(lambda discount: solve(mdps.replace(discount=discount)).values)(discounts)
    expected = [[reference.optimum(*member, d) for member in members] for d in discounts]
    assert_allclose(values, expected, rtol=1e-5)


def lowered_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_shared_transitions_are_not_copied_for_each_member(rng):
    mdp = MDP(*models.sparse(rng, 23, 7), 0.9)

    def gradients(mdp, discount, reward):
        def start_value(discount, reward):
            return solve(mdp.replace(discount=discount, reward=reward)).values[0]

        return jax.grad(start_value, (0, 1))(discount, reward)

    mapped = jax.vmap(gradients, (None, 0, 0))
    args = mdp, jnp.full(101, 0.9), jnp.zeros((101, 23, 7))
    for text in (jax.jit(mapped).lower(*args).as_text(), lowered_for_cuda(mapped, *args)):
        shapes = {tuple(map(int, s.split("x"))) for s in re.findall(r"<([\dx]+)xf32>", text)}
        assert (23, 7, 23) in shapes
        assert max(map(np.prod, shapes)) < 101 * 23 * 7 * 23


@pytest.mark.slow
def test_no_product_allows_tf32(rng):
    transition, reward = models.assorted(rng, 20, 2, np.float32, each=1)

    def everything(transition, reward, discount, logits):
        mdp = MDP(transition, reward[..., None] * transition, discount)
        policy = jaxmdp.softmax_policy(mdp, logits)
        results = [
            solve(mdp).q_values,
            jaxmdp.q_values(mdp, policy, temperature=0.1),
            jaxmdp.expected_return(mdp, policy),
            jaxmdp.occupancy(mdp, policy),
            jaxmdp.successor_representation(mdp, policy),
            jaxmdp.policy_transition(mdp, policy),
            jaxmdp.backup(mdp, reward[..., 0]),
            jaxmdp.discounted_returns(transition.ravel(), discount),
        ]
        return sum(jnp.sum(result**2) for result in results)

    function = jax.value_and_grad(everything, (0, 1, 2, 3))
    text = lowered_for_cuda(function, transition, reward, 0.9, reward)
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_new_values_do_not_recompile(rng, caplog):
    def run(discount, rtol):
        mdp = MDP(*models.sparse(rng, 4, 3), discount)
        return solve(mdp.replace(discount=discount / 2), rtol=rtol).converged

    assert run(0.9, 1e-4)
    with jax.log_compiles():
        assert run(0.5, 1e-3)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("size", [5, slow(24)])
def test_extreme_and_invalid_members_do_not_disturb_the_others(rng, size):
    model, policy = models.sparse(rng, size, 3, successors=4), np.zeros(size, int)
    mdp = MDP(*model, 0.5)
    discounts = np.float32([0.9999, 1 - 6e-8, 1.01, 1.5, -2, np.nan])

    @jax.jit
    @jax.vmap
    def results(discount):
        changed = mdp.replace(discount=discount)
        return jaxmdp.advantages(changed, policy), jaxmdp.occupancy(changed, policy)

    advantages, occupancy = results(discounts)
    discount = float(discounts[0])
    values = reference.values(*model, discount, policy)
    expected = reference.q_values(*model, discount, values) - values[:, None]
    assert relative_error(advantages[0], expected) <= 2e-5
    assert np.isnan(advantages[2:]).all()
    assert np.isnan(occupancy[2:]).all()
