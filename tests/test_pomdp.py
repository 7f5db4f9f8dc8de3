import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp
from jaxmdp import MDP, Successors, pomdp, problems
from jaxmdp.pomdp import POMDP, Controller
from tests import models, pomdp_reference, reference


@pytest.fixture
def arrays(rng):
    """Transitions, rewards and observations for 3 states, 2 actions and 4 observations."""
    return *models.sparse(rng, 3, 2, successors=3), rng.dirichlet(np.ones(4), (2, 3))


def listed(transition):
    """Each row backwards, so that a place in it is not its state."""
    states = np.broadcast_to(np.arange(transition.shape[-1]), transition.shape)
    return Successors(states[..., ::-1], transition[..., ::-1])


def random_controller(rng, nodes, actions, observations):
    shapes = (actions, nodes), (nodes, (nodes, observations)), (nodes, ())
    return Controller(*(rng.dirichlet(np.ones(size), shape) for size, shape in shapes))


def tiger_arrays():
    tiger = problems.tiger()
    return tuple(map(np.float64, (tiger.mdp.transition, tiger.mdp.reward, tiger.observation)))


@pytest.mark.parametrize("storage", [np.asarray, listed])
def test_filtering_matches_the_enumeration_of_paths(rng, arrays, storage):
    transition, reward, observation = arrays
    actions, seen = rng.integers(2, size=(5, 4)), rng.integers(4, size=(5, 4))
    model = POMDP(MDP(storage(transition), reward, 0.9), observation)
    filtered = jax.device_get(pomdp.filter_history(model, actions, seen))
    for run, steps in itertools.product(range(5), (1, 4)):
        history = actions[run, :steps], seen[run, :steps]
        belief, chance = pomdp_reference.by_paths(transition, observation, np.ones(3) / 3, *history)
        assert_allclose(filtered.beliefs[run, steps], belief, rtol=1e-5)
        if steps == 4:
            assert_allclose(filtered.log_likelihood[run], np.log(chance), rtol=1e-5)


def test_a_hidden_markov_model_recovers_a_state_too_unlikely_for_a_float():
    seen = np.repeat([0, 1], [100, 101])

    def likelihood(accuracy):
        observation = jnp.array([[[accuracy, 1 - accuracy], [1 - accuracy, accuracy]]])
        model = POMDP(jaxmdp.reward_process(np.eye(2), [0, 0], 0.9), observation)
        return pomdp.filter_history(model, None, seen)[::-1]

    (value, beliefs), slope = jax.jit(jax.value_and_grad(likelihood, has_aux=True))(0.9)
    assert_allclose(beliefs[-1], [0.1, 0.9], rtol=1e-3)
    assert_allclose(value, 100 * np.log(0.09) + np.log(0.5), rtol=1e-5)
    assert_allclose(slope, 100 / 0.9 - 100 / 0.1, rtol=1e-3)


@pytest.mark.parametrize("seen", [[1, 1], [1, 1, 1]])
def test_a_very_unlikely_observation_spoils_no_derivative(seen):
    observation = np.float32([[[0.5, 0.5]] * 3 + [[1, 1e-25]]])
    model = POMDP(jaxmdp.reward_process(np.eye(4)[[1, 2, 3, 3]], np.zeros(4), 0.9), observation)

    def likelihood(observation):
        changed = model.replace(observation=observation)
        return pomdp.filter_history(changed, None, seen, belief=np.eye(4)[0]).log_likelihood

    gradient = jax.jit(jax.grad(likelihood))(observation)[0]
    assert_allclose(gradient[:3], [[0, 0], [-1, 1], [-1, 1]], atol=1e-6)
    assert_allclose(gradient[3, 1], 1e25 * (len(seen) - 2), rtol=1e-5)


def test_many_histories_are_filtered_in_groups(rng):
    transition, _, observation = tiger_arrays()
    actions, seen = rng.integers(3, size=(64, 9)), rng.integers(2, size=(64, 9))
    filtered = jax.device_get(pomdp.filter_history(problems.tiger(), actions, seen))
    for beliefs, total, *history in zip(*filtered, actions, seen, strict=True):
        expected = pomdp_reference.forward(transition, observation, np.full(2, 0.5), *history)
        assert_allclose([*beliefs[-1], total], np.hstack(expected), rtol=1e-5)


@pytest.mark.slow
def test_histories_of_a_large_model_wait_for_their_actions(rng):
    """The actions are far from equally common, and the last history is impossible."""
    (transition, reward), start = models.fast_mixing(rng, 257, 3), np.full(257, 1 / 257)
    observation = np.pad(rng.dirichlet([1, 1], (3, 257)), ((0, 0), (0, 0), (0, 1)))
    actions, seen = rng.choice(3, (37, 6), p=[0.8, 0.15, 0.05]), rng.integers(2, size=(37, 6))
    seen[-1, 3] = 2
    model = POMDP(MDP(transition, reward, 0.9), observation)
    filtered = jax.device_get(pomdp.filter_history(model, actions, seen))
    for run, steps in itertools.product(range(36), (2, 6)):
        history = actions[run, :steps], seen[run, :steps]
        belief, total = pomdp_reference.forward(transition, observation, start, *history)
        assert_allclose(filtered.beliefs[run, steps], belief, rtol=1e-5)
        assert steps < 6 or np.isclose(filtered.log_likelihood[run], total, rtol=1e-5)
    assert filtered.log_likelihood[-1] == -np.inf
    assert_array_equal(np.isnan(filtered.beliefs[-1]).all(1), np.arange(7) > 3)

    def likelihood(start):
        return pomdp.filter_history(model, actions, seen, belief=start).log_likelihood[0]

    # The likelihood is linear in the start.
    known = [
        pomdp_reference.forward(transition, observation, state, actions[0], seen[0])[1]
        for state in np.eye(257)
    ]
    expected = np.exp(known) / np.exp(known).mean() - 1
    assert_allclose(jax.grad(likelihood)(start), expected, atol=1e-5)


def test_an_impossible_observation_is_reported():
    tiger = problems.tiger(accuracy=1.0)
    beliefs, chances = pomdp.update_belief(tiger, [[0.25, 0.75], [1, 0]], 0, 1)
    assert_allclose(chances, [0.75, 0], rtol=1e-6)
    assert_array_equal(beliefs, [[0, 1], [np.nan, np.nan]])


@pytest.mark.usefixtures("float64")
def test_a_controller_is_worth_its_linear_system_and_has_its_derivatives(rng, arrays):
    """The chain of dense rows, that of tables, and the model for policy search all agree."""
    transition, cost, observation = arrays
    mask = np.broadcast_to([True, True, False], (3, 3))
    transition, cost = (np.concatenate([x, x[:, :1]], 1) for x in (transition, cost))
    transition[2], cost[2] = [0, 0, 1], 0
    observation = np.concatenate([observation, observation[:1]])
    options = {"terminal": [0, 0, 1], "action_mask": mask, "minimize": True}
    dense, table = (
        POMDP(MDP(rows, cost, 0.9, **options), observation)
        for rows in (transition, listed(transition))
    )
    params, direction = (random_controller(rng, 2, 3, 4) for _ in range(2))

    def expected(step):
        action, memory, start = (
            np.exp(x + step * d) for x, d in zip(params, direction, strict=True)
        )
        share = action[:, :2].sum(1) / action.sum(1)
        rows = map(reference.distribution, (action * mask[0], memory * share, start * share))
        action, memory, start = rows
        values = pomdp_reference.controller_values(
            transition, cost, observation, 0.9, action, memory
        )
        return start @ values.mean(1)

    def ours(params):
        return pomdp.expected_return(table, pomdp.softmax_controller(table, params))

    value, gradient = jax.jit(jax.value_and_grad(ours))(params)
    assert_allclose(value, expected(0), rtol=1e-10)
    slope = sum(map(np.vdot, gradient, direction, strict=True))
    assert_allclose(slope, (expected(1e-5) - expected(-1e-5)) / 2e-5, rtol=1e-6)

    product, logits = pomdp.product_model(dense, params)
    policy, (next_state, probability) = np.exp(logits(params)), jax.tree.leaves(product.transition)
    rows = np.einsum("sak,sakt->sat", probability, np.eye(product.num_states)[next_state])
    rows *= ~np.asarray(product.terminal)[:, None, None]
    values = reference.values(
        rows, np.asarray(product.reward), 0.9, policy * product.action_mask.astype(float)
    )
    assert_allclose(np.asarray(product.initial) @ values, expected(0), rtol=1e-10)


def test_simulated_controllers_earn_their_value(rng, arrays):
    transition, reward, observation = arrays
    model, policy = POMDP(MDP(transition, reward, 0.5), observation), rng.dirichlet([0.3] * 2, 5)
    history = pomdp.simulate(jax.random.split(jax.random.key(0), 20_000), model, policy, 16)
    returns = np.asarray(history.rewards) @ 0.5 ** np.arange(16)
    action, memory, start = pomdp.memoryless(policy)
    values = pomdp_reference.controller_values(transition, reward, observation, 0.5, action, memory)
    assert abs(returns.mean() - start @ values.mean(1)) < 4 * returns.std() / 20_000**0.5

    states, actions, seen = map(np.asarray, (history.states, history.actions, history.observations))
    counts = np.zeros(observation.shape)
    np.add.at(counts, (actions, states[:, 1:], seen), 1)
    expected = counts.sum(-1, keepdims=True) * observation
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_a_hidden_markov_model_is_simulated_without_a_policy():
    ring = np.roll(np.eye(3), 1, 1)
    model = POMDP(MDP(ring[:, None], np.zeros(3), 0.5, initial=[1, 0, 0]), np.eye(3)[None, ::-1])
    history = pomdp.simulate(jax.random.key(0), model, None, 4)
    assert history.states.tolist() == [0, 1, 2, 0, 1]
    assert history.observations.tolist() == [1, 0, 2, 1]


def test_a_grid_interpolates_each_next_belief(arrays):
    transition, reward, observation = arrays
    model = POMDP(MDP(transition, reward, 0.9, initial=[0.1, 0.6, 0.3]), observation)
    grid, mdp = pomdp.belief_grid(3, 4), jax.device_get(pomdp.belief_mdp(model, 4))
    assert len(np.unique(grid, axis=0)) == len(grid) == 15
    joint = np.einsum("ns,sat,ato->naot", grid, transition, observation)
    corners = grid[mdp.transition.next_state].reshape(15, 2, 4, 3, 3)
    weights = mdp.transition.probability.reshape(15, 2, 4, 3, 1)
    assert_allclose((weights * corners).sum(3), joint, atol=1e-6)
    assert np.abs(corners - reference.distribution(joint)[..., None, :]).max() <= 0.25 + 1e-6
    assert_allclose(mdp.initial @ grid, [0.1, 0.6, 0.3], atol=1e-6)
    assert_allclose(mdp.reward, grid @ reward, rtol=1e-6)


def test_the_tigers_likely_beliefs_make_an_mdp_of_the_same_value():
    odds = (0.85 / 0.15) ** np.arange(-3, 4)[:, None]
    mdp = pomdp.belief_mdp(problems.tiger(0.75), np.hstack([odds, odds**0]) / (1 + odds))
    mdp = jax.device_get(mdp)
    rows = np.einsum(
        "sak,sakt->sat", mdp.transition.probability, np.eye(7)[mdp.transition.next_state]
    )
    assert_allclose(mdp.initial @ reference.optimum(rows, mdp.reward, 0.75), 1.9334, atol=5e-5)


def test_the_tiger_is_solved_on_default_settings():
    tiger = problems.tiger(0.75)
    solution = pomdp.solve(tiger)
    assert_allclose(solution.value([0.5, 0.5]), 1.9334, atol=5e-5)
    assert 1.933 < solution.lower_bound < 1.933439 < solution.upper_bound < 1.934
    assert_array_equal(
        solution.action([[0.5, 0.5], [0.85, 0.15], [0.97, 0.03], [0, 1]]), [0, 0, 2, 1]
    )

    history = pomdp.simulate(jax.random.split(jax.random.key(0), 4000), tiger, solution, 30)
    returns = np.asarray(history.rewards) @ 0.75 ** np.arange(30)
    assert abs(returns.mean() - 1.9334) < 4 * returns.std() / 4000**0.5


@pytest.mark.parametrize("limit", [1, 1000])
@pytest.mark.parametrize("discount", [0.95, 0.999])
def test_the_bounds_hold_for_a_patient_tiger(discount, limit):
    # Listening until one side leads by two is optimal.
    action, memory = np.eye(3)[[0, 0, 0, 2, 1]], np.eye(5)[[[1, 2], [3, 0], [0, 4], [0, 0], [0, 0]]]
    best = pomdp_reference.controller_values(*tiger_arrays(), discount, action, memory)[0].mean()
    solution = pomdp.solve(problems.tiger(discount), max_iterations=limit)
    assert solution.lower_bound <= best <= solution.upper_bound
    assert solution.iterations == 1 if limit == 1 else solution.gap < 1e-4 * best


def test_the_bounds_hold_for_random_models(rng):
    for _ in range(6):
        transition, reward = models.mixed_signs(rng, 2, 3)
        observation = rng.dirichlet([0.5, 0.5], (3, 2))
        solution = pomdp.solve(POMDP(MDP(transition, reward, 0.9), observation))
        beliefs, values = pomdp_reference.two_state_optimum(transition, reward, observation, 0.9)
        assert solution.lower_bound <= values[1000] <= solution.upper_bound
        assert values[1000] - solution.lower_bound < 1e-3
        assert solution.gap < 1e-2
        assert (np.max(beliefs @ np.asarray(solution.alpha_vectors).T, 1) <= values + 1e-5).all()


@pytest.mark.slow
def test_a_state_that_is_seen_is_worth_what_it_is_in_the_mdp(rng):
    """For costs, with a masked action, and with one member that is invalid."""
    transition, cost = models.assorted(rng, 5, 3, np.float32, each=1)
    observation = np.tile(np.eye(5), (9, 3, 1, 1))
    observation[8, 1] = 0
    mask = np.broadcast_to([False, True, True], (5, 3))

    @jax.jit
    def solved(mdp, observation):
        return pomdp.solve(POMDP(mdp, observation), 0)

    for discount in (0.9, 0.9999):
        mdp = MDP(transition, cost, discount, action_mask=mask, minimize=True)
        solution = solved(mdp, observation)
        values = np.asarray(solution.value(np.tile(np.eye(5)[:, None], (1, 9, 1)))).T
        for index in range(8):
            model = transition[index, :, 1:], -cost[index, :, 1:], discount
            best = reference.optimum(*model)
            assert reference.relative_error(values[index], -best) <= 1e-5
            start = -reference.q_values(*model, best).mean(0).max()
            assert solution.lower_bound[index] <= start <= solution.upper_bound[index]
        assert np.isnan(values[8]).all()
        assert (solution.actions[8] == -1).all()


def test_bad_input_is_refused():
    tiger = problems.tiger()
    mdp, observation = tiger.mdp, np.asarray(tiger.observation)
    forbidding = mdp.replace(action_mask=[[1, 1, 0], [1, 1, 0]])
    faults = {
        r"must have shape \(3, 2, 2\)": lambda: POMDP(mdp, observation.swapaxes(0, 1)),
        r"observation\[0, 0\] sums to 2": lambda: POMDP(mdp, 2 * observation),
        "not in every state": lambda: tiger.replace(action_mask=[[1, 1, 1], [1, 0, 1]]),
        r"observations\[1\] is 2": lambda: pomdp.filter_history(tiger, [0, 0], [0, 2]),
        "needs those taken": lambda: pomdp.filter_history(tiger, None, [0]),
        "belief sums to 2": lambda: pomdp.update_belief(tiger, [1, 1], 0, 0),
        "is 2, which is not": lambda: pomdp.filter_history(tiger.replace(mdp=forbidding), 2, [0]),
        "for the first step": lambda: pomdp.evaluate(tiger, np.eye(3)[:2]),
        "is not available": lambda: pomdp.evaluate(tiger.replace(mdp=forbidding), np.eye(3)),
        "discount is 1": lambda: pomdp.solve(tiger.replace(discount=1)),
    }
    for message, call in faults.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(MemoryError):
        pomdp.belief_mdp(problems.t_maze(), 1000)
