"""Discount 1, against exact fractions and discounts just below it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp
from jaxmdp import MDP, Status
from jaxmdp.model import may_be_undiscounted
from tests import exact, reference

# A tenth cannot be held exactly, so loops that cancel only do so within rounding.
UNIT = 0.1


def limit(gain, finite):
    return np.where(gain == 0, finite, np.where(gain > 0, np.inf, -np.inf)).astype(float)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5 * UNIT, equal_nan=False)


@pytest.fixture(scope="module")
def tangled():
    counts, reward, *_ = exact.solved()
    return MDP(counts / exact.PARTS, UNIT * reward, 1)


@pytest.mark.parametrize("flagged", [False, True])
def test_optimum_of_all_policies(tangled, flagged):
    counts, reward, gain, bias, policies = exact.solved()
    absorbing = ((np.einsum("bsas->bsa", counts) == exact.PARTS) & (reward == 0)).all(2)
    solution = jax.device_get(jaxmdp.solve(tangled.replace(terminal=absorbing & flagged)))
    assert_close(solution.values, limit(gain, UNIT * bias))
    errors = np.where(gain == 0, np.abs(solution.values - UNIT * bias), 0)
    assert (errors.max(1) <= solution.error_bound).all()
    assert (solution.error_bound < 1e-3).all()
    assert (solution.status == np.where(gain.any(1), Status.UNBOUNDED, Status.CONVERGED)).all()
    exact.assert_optimal(solution, policies)

    ahead = np.einsum("bsat,kbt->kbsa", counts / exact.PARTS, [gain, bias]).round(9)
    assert_close(solution.q_values, limit(ahead[0], UNIT * (reward + ahead[1])))
    excess = reward + ahead[1] - (gain + bias)[..., None]
    assert_close(solution.advantages, limit((ahead[0] - gain[..., None]).round(6), UNIT * excess))


def test_other_discounts_and_bad_members_in_the_same_batch(tangled):
    counts, reward, gain, bias, _ = exact.solved()
    discounts = np.resize([1, 0.9, 1.5, 1, 0], len(counts))
    solution = jaxmdp.solve(jax.jit(lambda x: tangled.replace(discount=x))(discounts))
    solution, undiscounted = jax.device_get(solution), discounts == 1
    assert_close(solution.values[undiscounted], limit(gain, UNIT * bias)[undiscounted])
    assert ((solution.status == Status.INVALID) == (discounts > 1)).all()
    assert np.isnan(solution.values[discounts > 1]).all()
    for i in np.flatnonzero(discounts < 1):
        best = reference.best_of_all_policies(counts[i], UNIT * reward[i], discounts[i])
        assert_close(solution.values[i], best)
        assert solution.converged[i]


def rare_exit(rarity, loop, step_reward, prize, quitting):
    """States loop until they win `prize`, unless they quit. The last state is the end."""
    transition, reward = np.zeros((5, 2, 5)), np.zeros((5, 2))
    transition[..., 4] = 1
    for state in range(loop):
        transition[state, 1, [(state + 1) % loop, 3, 4]] = 1 - rarity, rarity, 0
        reward[state] = quitting, step_reward
    reward[3] = prize
    return transition, reward, max(quitting, step_reward / rarity + prize)


def test_rare_exits(tangled):
    cases = [
        rare_exit(rarity, loop, *rewards)
        for rarity in (1e-2, 1e-4, 1e-6, 1e-9, 1e-12)
        for loop in (1, 2, 3)
        for rewards in ((0, 1, 0.5), (0, 0.5, 1), (1, 0, 3), (rarity, 0, 0.9), (-1, 0, -7))
    ]
    transition, reward, best = (
        np.resize(part, (len(tangled), *np.shape(part[0]))) for part in zip(*cases, strict=True)
    )
    solution = jaxmdp.solve(MDP(transition, reward, 1))
    np.testing.assert_allclose(solution.values[:, 0], best, 1e-5)
    assert solution.converged.all()


def grid(**options):
    layout = ["S.......#.", ".#......#.", "........##", *[".........."] * 6, "#........G"]
    mdp = jaxmdp.problems.gridworld(layout, discount=1, slip=0.2, **options)
    transition = np.where(np.asarray(mdp.terminal)[:, None, None], 0, mdp.transition)
    reward = (transition * np.asarray(mdp.reward).reshape(100, 4, -1)).sum(2)
    return mdp.replace(reward=reward), transition, reward


@pytest.mark.slow
def test_maze_with_cells_cut_off():
    mdp, *model = grid()
    solution, expected = jaxmdp.solve(mdp), reference.optimum(*model, 1 - 1e-9)
    assert solution.status == Status.UNBOUNDED
    np.testing.assert_allclose(solution.values, np.where(expected < -1e6, -np.inf, expected), 1e-5)


@pytest.mark.slow
def test_ties_in_a_maze_whose_cells_all_reach_the_goal():
    mdp, transition, reward = grid()
    cut_off = reference.optimum(transition, reward, 1 - 1e-9) < -1e6
    transition[cut_off], reward[cut_off] = 0, 0
    solution = jaxmdp.solve(mdp.replace(terminal=mdp.terminal | cut_off))
    expected = reference.optimum(transition, reward, 1 - 1e-14)
    assert solution.converged
    assert (
        np.abs(solution.values - expected).max() <= solution.error_bound <= 1e-5 * -expected.min()
    )
    gaps = expected[:, None] - reference.q_values(transition, reward, 1, expected)
    assert np.asarray(solution.optimal_actions)[gaps < 1e-10].all()
    assert not np.asarray(solution.optimal_actions)[gaps > 1e-4].any()


def test_a_penalty_that_is_avoided_changes_nothing(tangled):
    """State 0 can end at once, walk a corridor that costs a little more, or enter a trap."""
    transition, reward = np.zeros((len(tangled), 5, 2, 5)), np.zeros((len(tangled), 5, 2))
    transition[:, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4], [0, 1] * 5, [4, 1, 2, 3, 4, 4, 4, 4, 4, 4]] = 1
    reward[:, 0, 0], reward[:, 2] = -1, -1.0001
    reward[:, 3] = -np.geomspace(10, 1e9, len(tangled))[:, None]
    solution = jaxmdp.solve(MDP(transition, reward, 1, terminal=np.arange(5) == 4))
    assert solution.converged.all()
    assert (solution.optimal_actions[:, :2] == np.array([[[True, False]]])).all()
    np.testing.assert_allclose(solution.values[:, 0], -1, 1e-6)


def test_a_better_policy_than_the_one_just_below_discount_one(tangled):
    """A prize that is one step later is worth a little more, but not at discount 0.9999."""
    transition, reward = np.zeros((len(tangled), 5, 2, 5)), np.zeros((len(tangled), 5, 2))
    transition[:, 1:, :, 4] = transition[:, 0, 0, 4] = transition[:, 0, 1, 1] = 1
    reward[:, 0, 0], reward[:, 1] = 1, 1 + 5e-5
    solution = jaxmdp.solve(MDP(transition, reward, 1, terminal=np.arange(5) == 4))
    assert solution.converged.all()
    assert (solution.optimal_actions[:, 0] == np.array([[False, True]])).all()
    np.testing.assert_allclose(solution.values[:, 0], 1 + 5e-5, 1e-6)


@pytest.mark.slow
def test_flat_values_lead_to_the_goal():
    mdp, *model = grid(step_reward=0, exits={"G": 1})
    solution, expected = jaxmdp.solve(mdp), reference.optimum(*model, 1 - 1e-9)
    assert solution.converged
    assert_close(solution.values, expected)
    assert_close(reference.values(*model, 1 - 1e-9, np.asarray(solution.actions)), expected)


@pytest.mark.slow
def test_random_policies(tangled, rng):
    counts, reward, *_ = exact.solved()
    weights = rng.choice([0, 2, 3, exact.PARTS], reward.shape[:2])
    weights = np.stack([weights, exact.PARTS - weights], 2)
    policy, start = weights / exact.PARTS, np.array([0.5, 0.5, 0, 0, 0])
    mdps = tangled.replace(initial=start)
    gain, bias = exact.earned(counts, reward, weights)
    gain_ahead, bias_ahead = np.einsum("bsat,kbt->kbsa", counts, [gain, bias]) / exact.PARTS
    excess = reward + bias_ahead - (gain + bias)[..., None]
    assert_close(
        jaxmdp.advantages(mdps, policy), limit(gain_ahead - gain[..., None], UNIT * excess)
    )
    expected = limit(gain[:, :2].sum(1), UNIT * bias @ start)
    assert_close(jaxmdp.expected_return(mdps, policy), expected)

    visits = np.array(
        [reference.visits(*x, 1 - 1e-10, y) for *x, y in zip(counts, policy, strict=True)]
    )
    visits[visits > 1e5] = np.inf
    visits[np.abs(visits) < 1e-3] = 0
    assert_close(jaxmdp.successor_representation(mdps, policy), visits)
    expected = np.where(policy > 0, visits[:, :2].mean(1)[..., None], 0) * policy
    assert_close(jaxmdp.occupancy(mdps, policy), expected)


def moving_model(t, numpy):
    """Three passing states, an idle one, a pair whose rewards cancel, and a trap apart."""
    rng = np.random.default_rng(1)
    weights, reward = np.zeros((7, 2, 7)), np.zeros((2, 7, 2))
    weights[:3, :, :6], reward[:, :3] = rng.random((3, 2, 6)), rng.normal(size=(2, 3, 2))
    weights[[3, 4, 5, 6], :, [3, 5, 4, 6]], reward[0, 4:] = 1, [[1], [-1], [-1]]
    weights = weights * numpy.exp(t * rng.normal(size=weights.shape))
    policy = numpy.exp(rng.normal(size=(7, 2)) * (1 + t))
    transition = weights / weights.sum(2, keepdims=True)
    return transition, reward[0] + t * reward[1], 1 + t, policy / policy.sum(1, keepdims=True)


def reference_values(transition, reward, discount, policy):
    """With the closed classes' values worked out by hand."""
    chain, policy = reference.chain(transition, policy)
    ends = np.array([0, 1, -1]) / (1 + discount)
    paid = (policy * reward).sum(1)[:3] + discount * chain[:3, 3:6] @ ends
    visits = np.linalg.inv(np.eye(3) - discount * chain[:3, :3])
    return np.concatenate([visits @ paid, ends]), visits


@pytest.mark.slow
def test_derivatives_of_the_optimum(float64):
    def ours(t):
        solution = jaxmdp.solve(MDP(*moving_model(t, jnp)[:3]))
        return (solution.values[:6] ** 2).sum() + (solution.advantages[:3] ** 2).sum()

    def by_hand(t):
        transition, reward, discount, _ = moving_model(t, np)
        policies = [np.array([*actions, 0, 0, 0, 0]) for actions in np.ndindex(2, 2, 2)]
        values = np.max([reference_values(transition, reward, discount, p)[0] for p in policies], 0)
        q_values = reward[:3] + discount * transition[:3, :, :6] @ values
        return (values**2).sum() + ((q_values - values[:3, None]) ** 2).sum()

    exact.assert_derivatives(ours, by_hand)


@pytest.mark.slow
def test_derivatives_of_return_and_visits(float64):
    start = np.array([0.2, 0.3, 0.1, 0.1, 0.3, 0, 0])

    def ours(t):
        *model, policy = moving_model(t, jnp)
        mdp = MDP(*model, initial=start)
        return jaxmdp.expected_return(mdp, policy) + jaxmdp.occupancy(mdp, policy)[:3, 0].sum()

    def by_hand(t):
        *model, policy = moving_model(t, np)
        values, visits = reference_values(*model, policy)
        return start[:6] @ values + start[:3] @ visits @ policy[:3, 0]

    slope = jax.jit(jax.grad(ours))(0.0)
    np.testing.assert_allclose(slope, (by_hand(1e-5) - by_hand(-1e-5)) / 2e-5, 1e-7)


@pytest.mark.slow
def test_only_infinite_values_have_nan_derivatives():
    mdp = jaxmdp.reward_process([[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]], [1, 0, 1], 1)
    jacobian = jax.jit(jax.jacrev(lambda r: jaxmdp.evaluate(mdp.replace(reward=r))))(mdp.reward)
    np.testing.assert_allclose(jacobian[:2], [[2, 0, 0], [0, 0, 0]])
    assert np.isnan(jacobian[2, 2])


def test_traced_code_leaves_out_discount_one_only_where_it_is_known_to_be_absent():
    below = jaxmdp.problems.forest()
    one, seen = below.replace(discount=1), []

    def look(mdp):
        seen.append(may_be_undiscounted(mdp))
        return mdp

    def trace(mdp):
        seen.clear()
        jax.eval_shape(lambda mdp: look(mdp), mdp)
        return seen[0]

    assert not trace(below)
    assert not trace(jaxmdp.stack([below, below])[1])
    assert trace(one)
    assert trace(jaxmdp.stack([below, one]))
    assert trace(jax.tree.map(lambda *leaves: jnp.stack(leaves), below, one))
    last, _ = jax.lax.scan(lambda mdp, x: (mdp.replace(discount=x), None), below, jnp.ones(2))
    assert trace(last)
