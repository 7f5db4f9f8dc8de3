import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp.core.transitions.sampling import Lottery
from jaxmdp.simulation import reset, simulate, step
from tests import models, reference

KEY = jax.random.key(0)
STATES, ACTIONS, STEPS, RUNS = 5, 3, 60, 4000


def episodic(rng, dtype=np.float32):
    """Costs on transitions, a mask and a terminal state, with NaN wherever it is ignored."""
    transition, _ = models.sparse(rng, STATES, ACTIONS, successors=4)
    cost = np.where(transition > 0, rng.random(transition.shape), np.nan)
    mask, terminal = np.arange(STATES * ACTIONS).reshape(STATES, -1) % 4 > 0, np.arange(STATES) == 3
    transition[~mask], transition[terminal], cost[terminal] = np.nan, np.nan, np.nan
    policy = reference.distribution(rng.random(mask.shape) * mask)
    policy[terminal] = np.nan
    options = {"initial": [0.2, 0, 0.5, 0.1, 0.2], "terminal": terminal, "action_mask": mask}
    return jaxmdp.MDP(dtype(transition), dtype(cost), 0.8, minimize=True, **options), policy


def assert_frequencies(counts, probabilities):
    """Counts are 0 for what cannot happen, and elsewhere within 4.5 standard errors."""
    totals = counts.sum(-1, keepdims=True)
    probabilities = np.where(totals > 0, probabilities, 0)
    spread = np.sqrt(totals * probabilities * (1 - probabilities))
    assert (np.abs(counts - totals * probabilities) <= 4.5 * spread).all()


def count(shape, *index):
    return np.bincount(np.ravel_multi_index(index, shape), minlength=np.prod(shape)).reshape(shape)


def test_tickets_are_shared_out_exactly(rng):
    rows = rng.dirichlet(np.full(37, 0.1), 500) * (rng.random((500, 37)) < 0.5)
    rows[:, 20] += 0.01
    rows = np.float32(reference.distribution(rows) * rng.uniform(1 - 2e-7, 1 + 2e-7, (500, 1)))
    ends = np.uint32([0, 2**31 - 1])

    @jax.jit
    @jax.vmap
    def share_out(row):
        lottery = Lottery.of(row)
        boundaries = jnp.concatenate([ends, lottery.edges, lottery.edges - 1]).clip(*ends)
        return lottery.edges, jax.vmap(lottery.draw)(boundaries)

    edges, drawn = share_out(rows)
    shares = np.diff(np.int64(edges), prepend=0) / 2**31
    assert_allclose(shares, reference.distribution(rows), rtol=1e-6, atol=1e-9)
    assert (shares[rows == 0] == 0).all()
    assert (np.take_along_axis(rows, np.asarray(drawn), 1) > 0).all()


def test_trajectories_follow_the_model(rng, float64):
    mdp, policy = episodic(rng, np.float64)
    found = jax.device_get(simulate(jax.random.split(KEY, RUNS), mdp, policy, STEPS))
    before, after, active = found.states[:, :-1], found.states[:, 1:], found.active
    moves = before[active], found.actions[active], after[active]
    counts = count(mdp.transition.shape, *moves)
    assert_frequencies(count((STATES,), found.states[:, 0]), mdp.initial)
    assert_frequencies(counts.sum(-1), policy)
    assert_frequencies(counts, mdp.transition)

    assert found.rewards.dtype == found.discounts.dtype == np.float64
    assert_array_equal(active, before != 3)
    assert_array_equal(found.rewards[active], np.asarray(mdp.reward)[moves])
    assert_array_equal(found.discounts, np.where(after == 3, 0, 0.8))
    assert (found.rewards[~active] == 0).all()
    assert (after[~active] == 3).all()

    live = np.asarray(mdp._used)[..., None] & (np.asarray(mdp.transition) > 0)
    flow = np.where(live, policy[..., None] * np.asarray(mdp.transition), 0)
    cost = (flow * np.nan_to_num(mdp.reward)).sum((1, 2))
    exact = np.asarray(mdp.initial) @ np.linalg.solve(np.eye(STATES) - 0.8 * flow.sum(1), cost)
    totals = found.rewards @ 0.8 ** np.arange(STEPS)
    assert abs(totals.mean() - exact) < 4 * totals.std() / RUNS**0.5


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_a_policy_for_each_step(rng, as_probabilities):
    # With as many steps as states and actions, only the type tells the shapes apart.
    transition = rng.dirichlet(np.ones(3), (2, 3, 3))
    mdps, plan = jaxmdp.MDP(transition, rng.random((2, 3)), 0.9), rng.integers(3, size=(2, 3, 3))
    policy = np.eye(3)[plan] if as_probabilities else plan
    found = jax.device_get(simulate(jax.random.split(KEY, (50, 2)), mdps, policy, 3, state=[2, 1]))
    members, before = np.arange(2)[:, None], found.states[..., :-1]
    assert (found.states[..., 0] == [2, 1]).all()
    assert_array_equal(found.actions, plan[members, np.arange(3), before])
    assert_array_equal(found.rewards, np.asarray(mdps.reward)[members, before])


def test_a_batch_is_the_same_as_vmap(rng):
    transition, reward = models.assorted(rng, 6, 2, np.float32, each=1)
    mdps, policy = jaxmdp.MDP(transition, reward, 0.9), rng.integers(2, size=(len(reward), 6))
    mapped = jax.jit(jax.vmap(lambda mdp, policy: simulate(KEY, mdp, policy, 9)))(mdps, policy)
    jax.tree.map(assert_array_equal, simulate(jax.random.PRNGKey(0), mdps, policy, 9), mapped)


def test_reset_and_step_follow_the_model(rng):
    mdp, _ = episodic(rng)
    keys = jax.random.split(KEY, (2, RUNS))
    state = np.asarray(reset(keys[0], mdp))
    action = np.asarray(mdp.action_mask).argmax(1)[state]
    found = jax.device_get(step(keys[1], mdp, state, np.where(state == 3, 99, action)))
    live = state != 3
    moves = state[live], action[live], found.state[live]
    assert_frequencies(count((STATES,), state), mdp.initial)
    assert_frequencies(count(mdp.transition.shape, *moves), mdp.transition)
    assert_array_equal(found.reward[live], np.asarray(mdp.reward)[moves])
    assert_array_equal(found.terminated, found.state == 3)
    assert_array_equal(found.discount, np.float32(0.8) * ~found.terminated)
    assert found.terminated[~live].all()
    assert (found.reward[~live] == 0).all()


def test_traced_faults_spoil_only_their_member():
    mdp = jaxmdp.MDP(np.full((2, 2, 2), 0.5), np.ones((2, 2)), 0.9, action_mask=[[1, 0], [1, 1]])

    @jax.jit
    @jax.vmap
    def run(discount, state, action):
        def sample(reward):
            model = mdp.replace(discount=discount, reward=reward)
            trajectory = simulate(KEY, model, jnp.full(2, action), 4, state=state)
            return trajectory.rewards.sum(), (trajectory, step(KEY, model, state, action))

        return jax.grad(sample, has_aux=True)(mdp.reward)

    discounts, states, actions = [0.9, 2, 0.9, 0.9, 0.9], [0, 0, 2, 0, 0], [0, 0, 0, 1, -1]
    gradient, (trajectory, moved) = jax.device_get(
        run(*map(np.array, (discounts, states, actions)))
    )
    bad = np.arange(5) > 0
    assert gradient[0].sum() == 4
    for marks in (
        np.isnan(gradient).any((1, 2)),
        np.isnan(trajectory.rewards).all(1),
        (trajectory.states == -1).all(1) & (trajectory.actions == -1).all(1),
        ~trajectory.active.any(1),
        np.isnan(moved.reward) & (moved.state == -1),
    ):
        assert_array_equal(marks, bad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: simulate(0, mdp, [0, 0], 3), "must be a JAX key"),
        (lambda mdp: simulate(KEY, mdp, None, 3), "needs a policy"),
        (lambda mdp: simulate(KEY, mdp, [1, 0], 3), r"policy\[0\] is 1"),
        (lambda mdp: simulate(KEY, mdp, [[0, 0], [0, 1], [1, 0]], 3), r"At step 2, policy\[0\]"),
        (lambda mdp: simulate(KEY, mdp, np.zeros((4, 2), int), 3), r"\[steps, S\]"),
        (lambda mdp: simulate(KEY, mdp, [0, 0], -1), "steps is -1"),
        (lambda mdp: simulate(KEY, mdp, [0, 0], 3, state=2), "state is 2"),
        (lambda mdp: simulate(KEY, mdp, [0, 0], 3, state=[0, 1]), "does not broadcast"),
        (lambda mdp: reset(jax.random.split(KEY, 3), jaxmdp.stack([mdp] * 2)), "end with the"),
        (lambda mdp: step(KEY, mdp, 0.0, 0), "must hold integers"),
        (lambda mdp: step(KEY, mdp, 0, 1), "not available in state 0"),
        (lambda mdp: step(KEY, mdp, 1, 2), "action is 2"),
    ],
)
def test_bad_input(call, message):
    mdp = jaxmdp.MDP(np.full((2, 2, 2), 0.5), np.ones((2, 2)), 0.9, action_mask=[[1, 0], [1, 1]])
    with pytest.raises(ValueError, match=message):
        call(mdp)


def test_too_many_steps_are_refused():
    with pytest.raises(MemoryError, match="trajectory"):
        simulate(KEY, jaxmdp.reward_process([[1]], [1], 0.9), None, 10**12)
