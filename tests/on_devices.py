"""Checks that need several devices, and so a process of their own. `test_devices` runs them."""

import math
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxmdp
from jaxmdp import MDP, Successors
from jaxmdp.inputs import on_host
from tests import models, reference
from tests.reference import relative_error

DISCOUNT = 0.99
EXCHANGE = re.compile(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(")


def make_mesh(kind, shape=(4,), names=("x",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def run(function, *args):
    """The result, and the size of the largest array that the devices exchange for it."""
    compiled = jax.jit(function).lower(*args).compile()
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(EXCHANGE.findall(compiled.as_text())))
    sizes = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
    return compiled(*args), max(sizes, default=0)


def require_sharded(tree, sharding):
    for leaf in jax.tree.leaves(tree):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim), leaf.sharding


def batch_of(count, size):
    transition, reward = models.assorted(np.random.default_rng(0), size, 2, np.float32, each=1)
    return transition[:count], reward[:count]


def listed(transition, count):
    next_state = np.argsort(-transition, -1)[..., :count].astype(np.int32)
    return Successors(next_state, np.take_along_axis(transition, next_state, -1))


def require_optimal(values, transition, reward):
    values = on_host(values)
    for member in np.ndindex(values.shape[:-1]):
        expected = reference.optimum(transition[member], reward[member], DISCOUNT)
        assert relative_error(values[member], expected) <= 1e-5


def policy_gradient(mdp, logits):
    return jax.grad(lambda x: jaxmdp.expected_return(mdp, jaxmdp.softmax_policy(mdp, x)).sum())(
        logits
    )


def require_policy_gradient(found, transition, reward, logits):
    initial = np.full(len(reward), 1 / len(reward))
    expected = reference.policy_gradient(transition, reward, DISCOUNT, initial, logits)
    assert relative_error(found, expected) <= 1e-4


def a_nested_batch_on_automatic_axes():
    sharding = NamedSharding(make_mesh(AxisType.Auto, (2, 2), ("x", "y")), P("x", "y"))
    transition, reward = (x.reshape(2, 4, *x.shape[1:]) for x in batch_of(8, 4))
    mdps = MDP(jax.device_put(transition, sharding), reward, DISCOUNT)
    require_sharded(mdps, sharding)
    solution, exchanged = run(jax.vmap(jaxmdp.solve), mdps)
    require_sharded(solution, sharding)
    require_optimal(solution.values, transition, reward)
    assert exchanged == 0


def a_batch_on_explicit_axes():
    sharding = NamedSharding(make_mesh(AxisType.Explicit), P("x"))
    transition, reward = batch_of(8, 4)
    mdps = MDP(jax.device_put(transition, sharding), 0 * reward, DISCOUNT).replace(reward=reward)
    require_sharded(mdps, sharding)
    gradient, exchanged = run(policy_gradient, mdps, reward)
    require_sharded(gradient, sharding)
    assert exchanged == 0
    # The last two have near ties, and so gradients that float32 cannot resolve.
    for member in zip(np.asarray(gradient)[:6], transition, reward, reward, strict=False):
        require_policy_gradient(*member)
    assert_allclose(mdps[5].reward, reward[5])


def one_model_and_many_policies_inside_shard_map():
    mesh = make_mesh(AxisType.Auto)
    (transition,), (reward,) = batch_of(1, 4)
    logits = np.random.default_rng(1).normal(size=(8, 4, 2)).astype(np.float32)

    def sharded(function):
        each = jax.vmap(function, (None, 0))
        return jax.shard_map(each, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))

    mdp = MDP(transition, reward, DISCOUNT)
    gradient, exchanged = run(sharded(policy_gradient), mdp, logits)
    assert exchanged == 0
    require_policy_gradient(np.asarray(gradient)[7], transition, reward, logits[7])

    def with_loops_outside_kernels(mdp, logits):
        def plan(reward):
            return jaxmdp.solve_finite_horizon(mdp.replace(reward=reward), 3).values.sum()

        policy = jaxmdp.softmax_policy(mdp, logits)
        visits = jaxmdp.occupancy_finite_horizon(mdp, policy, 3)[0]
        mixing_time = jaxmdp.chains.mixing_time(jaxmdp.policy_transition(mdp, policy))
        return jax.grad(plan)(logits) + mixing_time * visits + jaxmdp.backup(mdp, logits[:, 0])

    # Mismatched types show while tracing.
    assert jax.eval_shape(sharded(with_loops_outside_kernels), mdp, logits).shape == logits.shape


def long_rows_and_histories_on_explicit_axes():
    sharding, rng = NamedSharding(make_mesh(AxisType.Explicit), P("x")), np.random.default_rng(0)
    transition, reward = batch_of(8, 20)
    mdps = MDP(jax.device_put(transition, sharding), reward, DISCOUNT)
    assert_allclose(mdps.transition, transition, rtol=1e-6)

    tiger, seen = jaxmdp.problems.tiger(), rng.integers(2, size=(8, 5), dtype=np.int32)
    beliefs, _ = jaxmdp.pomdp.filter_history(tiger, 0, jax.device_put(seen, sharding))
    odds = (0.85 / 0.15) ** (2 * seen - 1).sum(1)
    assert_allclose(np.asarray(beliefs)[:, -1, 1], odds / (1 + odds), rtol=1e-5)


def a_dense_model_by_state():
    sharding = NamedSharding(make_mesh(AxisType.Explicit), P("x"))
    transition, reward = map(np.float32, models.slow_mixing(np.random.default_rng(0), 40, 2))

    def mean_value(transition):
        solution = jaxmdp.solve(MDP(transition, reward, DISCOUNT))
        return solution.values.mean(), solution

    gradient_of = jax.grad(mean_value, has_aux=True)
    (gradient, solution), exchanged = run(gradient_of, jax.device_put(transition, sharding))
    require_sharded(gradient, sharding)
    require_optimal(solution.values, transition, reward)
    assert 0 < exchanged <= reward.size

    actions, values = np.asarray(solution.actions), reference.optimum(transition, reward, DISCOUNT)
    visits = reference.visits(transition, DISCOUNT, actions).mean(0)[:, None] * np.eye(2)[actions]
    change = values - (reference.distribution(transition) @ values)[..., None]
    assert relative_error(gradient, DISCOUNT * visits[..., None] * change) <= 1e-4


def successors_by_state():
    sharding = NamedSharding(make_mesh(AxisType.Auto), P("x"))
    transition, reward = map(np.float32, models.sparse(np.random.default_rng(0), 40, 2, 3))
    mdp = MDP(jax.device_put(listed(transition, 3), sharding), reward, DISCOUNT)
    gradient, exchanged = run(policy_gradient, mdp, reward)
    require_policy_gradient(gradient, transition, reward, reward)
    assert 0 < exchanged <= reward.size


def average_reward_by_state():
    sharding = NamedSharding(make_mesh(AxisType.Auto), P("x"))
    transition, reward = map(np.float32, models.reducible(np.random.default_rng(0), 40, 2))
    mdp = MDP(jax.device_put(transition, sharding), reward, DISCOUNT)
    solution, exchanged = run(jaxmdp.solve_average, mdp)
    assert solution.converged
    assert 0 < exchanged <= 2 * reward.size
    best = 2.0**-24 * reference.optimum(transition, reward, 1 - 2.0**-24)
    assert relative_error(solution.gain, best) <= 1e-5


def a_traced_discount_of_one_by_state():
    sharding = NamedSharding(make_mesh(AxisType.Explicit), P("x"))
    transition, cost = map(np.float32, models.sparse(np.random.default_rng(0), 40, 2, 4))
    terminal = np.arange(40) % 3 == 0
    mdp = MDP(jax.device_put(listed(transition, 4), sharding), -cost, DISCOUNT, terminal=terminal)

    def total(mdp, discount):
        return jaxmdp.solve(mdp.replace(discount=discount)).values.sum()

    (value, slope), exchanged = run(jax.value_and_grad(total, 1), mdp, 1.0)
    assert 0 < exchanged <= 2 * cost.size
    ended = transition * ~terminal[:, None, None], -cost * ~terminal[:, None]
    at_one, nearby = (reference.optimum(*ended, discount).sum() for discount in (1, 1 - 1e-7))
    assert_allclose([value, slope], [at_one, (at_one - nearby) / 1e-7], rtol=1e-5)


def a_gradient_outside_jit_on_explicit_axes():
    (transition,), (reward,) = batch_of(1, 4)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        mdp = MDP(jax.device_put(transition, P("x")), reward, DISCOUNT)
        actions = np.zeros(4, int)
        found = jax.grad(lambda x: jaxmdp.evaluate(mdp.replace(discount=x), actions).sum())(
            DISCOUNT
        )
    visits = reference.visits(transition, DISCOUNT, actions)
    assert_allclose(found, (visits @ transition[:, 0] @ visits @ reward[:, 0]).sum(), rtol=1e-4)


def two_processes():
    """Runs the first script of the manual's page."""
    page = (Path(__file__).parent.parent / "docs" / "devices.md").read_text(encoding="utf-8")
    script = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], script)
    mdps, values = script["mdps"], script["solution"].values
    transition, reward = on_host(script["transition"]).copy(), on_host(script["reward"])
    assert "batch (64,)" in repr(mdps)
    assert not values.is_fully_addressable
    require_optimal(values, transition, reward)

    # Every process hears of a fault, whichever holds it.
    transition[60, 1, 0] *= 2
    with pytest.raises(ValueError, match=r"transition\[60, 1, 0\] sums to 2"):
        mdps.replace(transition=jax.device_put(transition, script["sharding"]))


if __name__ == "__main__":
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    if sys.argv[1:]:
        address, process = sys.argv[1:]
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
        two_processes()
    else:
        a_nested_batch_on_automatic_axes()
        a_batch_on_explicit_axes()
        one_model_and_many_policies_inside_shard_map()
        long_rows_and_histories_on_explicit_axes()
        a_dense_model_by_state()
        successors_by_state()
        average_reward_by_state()
        a_traced_discount_of_one_by_state()
        a_gradient_outside_jit_on_explicit_axes()
