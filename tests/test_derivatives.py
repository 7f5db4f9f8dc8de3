"""Derivatives against finite differences of the NumPy reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp import MDP
from tests import models, reference
from tests.marks import slow


class Example:
    """A model with costs per transition, a terminal state and an unavailable action."""

    def __init__(self, size):
        rng = np.random.default_rng(size)
        self.terminal = np.arange(size) == 0
        self.mask = np.ones((size, 2), bool)
        self.mask[1, 0] = False
        self.parameters = {
            "transition": models.fast_mixing(rng, size, 2)[0],
            "cost": rng.normal(size=(size, 2, size)),
            "discount": np.float64(0.9),
            "initial": rng.dirichlet(np.ones(size)),
            "logits": rng.normal(size=(size, 2)),
            "temperature": np.float64(0.3),
        }
        self.flat, self.unravel = ravel_pytree(self.parameters)
        self.direction, self.other_direction = rng.normal(size=(2, len(self.flat)))

    def ours(self, flat):
        p = self.unravel(flat)
        rows = jnp.where((self.mask & ~self.terminal[:, None])[..., None], p["transition"], jnp.nan)
        masks = {"terminal": self.terminal, "action_mask": self.mask}
        mdp = MDP(rows, p["cost"], p["discount"], initial=p["initial"], minimize=True, **masks)
        policy = jaxmdp.softmax_policy(mdp, p["logits"])
        outputs = [
            jaxmdp.solve(mdp).q_values[self.mask],
            jaxmdp.q_values(mdp, policy, temperature=p["temperature"])[self.mask],
            jaxmdp.expected_return(mdp, policy),
            jaxmdp.occupancy(mdp, policy),
            jaxmdp.successor_representation(mdp, policy),
        ]
        return ravel_pytree(outputs)[0]

    def theirs(self, flat):
        p = jax.device_get(self.unravel(flat))
        live, discount = ~self.terminal, p["discount"]
        rows = reference.distribution(p["transition"]) * live[:, None, None]
        reward = -(rows * p["cost"]).sum(-1)
        initial = reference.distribution(p["initial"])
        policy = scipy.special.softmax(np.where(self.mask, p["logits"], -np.inf), 1)
        bonus = p["temperature"] * scipy.special.entr(policy).sum(1) * live
        best = reference.optimum(rows, np.where(self.mask, reward, -np.inf), discount)
        soft = reference.values(rows, reward + bonus[:, None], discount, policy)
        visits = reference.visits(rows, discount, policy) * live * live[:, None]
        outputs = [
            -reference.q_values(rows, reward, discount, best)[self.mask],
            -reference.q_values(rows, reward, discount, soft)[self.mask],
            -initial @ reference.values(rows, reward, discount, policy),
            (initial @ visits)[:, None] * policy,
            visits,
        ]
        return np.concatenate([np.ravel(output) for output in outputs])

    def slope(self, flat, direction, step=1e-6):
        return (self.theirs(flat + step * direction) - self.theirs(flat - step * direction)) / (
            2 * step
        )


@pytest.mark.slow
def test_first_and_second_derivatives_of_everything(float64):
    example = Example(4)
    flat, direction, other = example.flat, example.direction, example.other_direction
    weights = np.random.default_rng(1).normal(size=example.theirs(flat).shape)
    gradient = jax.grad(lambda flat: (weights * example.ours(flat)).sum())

    @jax.jit
    def derivatives(flat):
        return jax.jvp(example.ours, (flat,), (direction,)), jax.jvp(
            gradient, (flat,), (direction,)
        )

    (value, forward), (reverse, curvature) = derivatives(flat)
    assert_allclose(value, example.theirs(flat), atol=1e-8)
    assert_allclose(forward, example.slope(flat, direction), rtol=1e-6, atol=1e-6)
    expected = [weights @ example.slope(flat, unit) for unit in np.eye(len(flat))]
    assert_allclose(reverse, expected, rtol=1e-6, atol=1e-6)
    above, below = (example.slope(flat + s * direction, other, 1e-5) for s in (1e-5, -1e-5))
    assert_allclose(curvature @ other, weights @ (above - below) / 2e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [6, 40, slow(90)])
def test_float32_policy_gradients_survive_a_high_discount_and_a_large_constant(rng, size):
    members = [models.sparse(rng, size, 3, successors=5) for _ in range(5)]
    transition, reward = (np.array(part, np.float32) for part in zip(*members, strict=True))
    reward = np.round(8 * reward) / 8
    logits = rng.normal(size=reward.shape).astype(np.float32)

    @jax.jit
    @jax.grad
    def gradient(logits, mdps):
        return jaxmdp.expected_return(mdps, jaxmdp.softmax_policy(mdps, logits)).sum()

    initial = np.full(size, 1 / size)
    for offset in (0, 1e6):
        found = np.asarray(gradient(logits, MDP(transition, reward + offset, 0.9999)))
        for index in range(5):
            expected = reference.policy_gradient(
                transition[index], reward[index], 0.9999, initial, logits[index]
            )
            assert reference.relative_error(found[index], expected) <= 1e-4


def test_float32_derivatives_of_advantages_survive_a_high_discount(rng):
    transition, reward = models.sparse(rng, 6, 3, successors=4)
    policy, (direction, weights) = rng.dirichlet(np.ones(3), 6), rng.random((2, 6, 3))

    def ours(reward):
        return jaxmdp.advantages(MDP(transition, reward, 0.9999), policy)

    def theirs(reward):
        values = reference.values(transition, reward, 0.9999, policy)
        return reference.q_values(transition, reward, 0.9999, values) - values[:, None]

    @jax.jit
    def both(reward, direction, weights):
        return jax.jvp(ours, (reward,), (direction,))[1], jax.vjp(ours, reward)[1](weights)[0]

    # Advantages are linear in the rewards.
    forward, reverse = both(reward, direction, weights)
    expected = [(weights * theirs(unit)).sum() for unit in np.eye(18).reshape(18, 6, 3)]
    assert reference.relative_error(forward, theirs(direction)) <= 1e-5
    assert reference.relative_error(reverse.ravel(), expected) <= 1e-5


def discount_derivatives(model, discount):
    """The first two derivatives of the optimal value of state 0, in closed form."""
    best = reference.optimum(*model, discount)
    actions = reference.q_values(*model, discount, best).argmax(1)
    step = reference.visits(model[0], discount, actions) @ reference.chain(model[0], actions)[0]
    return (step @ best)[0], 2 * (step @ step @ best)[0]


@pytest.mark.parametrize(
    "second",
    [jax.hessian, lambda f: jax.grad(jax.grad(f)), lambda f: jax.jacfwd(jax.jacfwd(f))],
    ids=["forward over reverse", "reverse over reverse", "forward over forward"],
)
@pytest.mark.slow
def test_second_derivatives_through_scan_jit_and_vmap(rng, second):
    model = models.sparse(rng, 5, 2)
    mdp, discounts = MDP(*model, 0.5), np.array([0.0, 0.5, 0.875])

    @jax.jit
    def start_value(discount):
        return jaxmdp.solve(mdp.replace(discount=discount)).values[0]

    def total(shift):
        def add(total, discounts):
            return total + jax.vmap(start_value)(discounts + shift).sum(), None

        return jax.lax.scan(add, 0.0, jnp.stack([discounts, discounts]))[0]

    expected = 2 * sum(discount_derivatives(model, discount)[1] for discount in discounts)
    assert_allclose(jax.jit(second(total))(0.0), expected, rtol=1e-4)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("family", [models.fast_mixing, models.reducible])
def test_the_jacobian_in_the_rewards_is_the_successor_representation(rng, jacobian, family):
    transition, reward = family(rng, 20, 1)
    mdp = MDP(transition, reward, 0.9999)
    found = _reward_jacobian(jacobian, mdp)
    expected = reference.visits(transition, 0.9999, np.zeros(20, int))
    assert reference.relative_error(found, expected) <= 1e-5


@jax.jit(static_argnums=0)
def _reward_jacobian(jacobian, mdp):
    return jacobian(lambda reward: jaxmdp.evaluate(mdp.replace(reward=reward)))(mdp.reward[:, 0])


def test_a_deterministic_policy_has_finite_entropy_gradients():
    mdp = jaxmdp.problems.forest()

    def objective(logits):
        return jaxmdp.expected_return(mdp, jaxmdp.softmax_policy(mdp, logits), temperature=0.1)

    logits = jnp.array([[0.0, -50.0], [0.0, -200.0], [0.0, -jnp.inf]])
    assert_allclose(jax.jit(jax.grad(objective))(logits), 0, atol=1e-12)


def test_plain_grad_as_the_manual_shows_it(rng):
    model = models.sparse(rng, 5, 2)
    mdp = MDP(*model, 0.5)
    slope = jax.grad(lambda discount: jaxmdp.solve(mdp.replace(discount=discount)).values[0])
    assert_allclose(slope(0.875), discount_derivatives(model, 0.875)[0], rtol=1e-5)
    assert jnp.isnan(slope(1.5))
