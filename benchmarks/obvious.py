"""The obvious JAX version of each smaller function, for one model. None checks its input."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from benchmarks.plain import PRECISION, stationary
from jaxmdp import MDP, Trajectory, pomdp

STEPS, WINDOW, LAMBDA, EPSILON, RATE, RADIUS = 100, 5, 0.9, 0.1, 0.1, 0.2
OPTIMIZER = optax.sgd(RATE)
einsum = functools.partial(jnp.einsum, precision=PRECISION)


class Given(NamedTuple):
    """Arguments for every function."""

    key: Array
    mdp: MDP
    policy: Array
    table: Array  # `[S, A]` logits or Q-values
    values: Array
    chain: Array  # with one class
    absorbing: Array  # the same, but the `targets` absorb
    targets: Array
    counts: Array
    state: Array
    action: Array
    run: Trajectory
    estimates: Array  # of the values of the states that it reached
    earlier_estimates: Array  # and of those that it left
    hidden: pomdp.POMDP
    reactive: Array  # a memoryless policy


def learning_steps(g: Given) -> int:
    """Enough to try each action in each state a few times."""
    return 7 * g.mdp.num_states * g.mdp.num_actions


def policy_transition(g: Given) -> Array:
    return einsum("sa,sat->st", g.policy, g.mdp.transition)


def _system(g: Given) -> Array:
    return jnp.eye(g.mdp.num_states) - g.mdp.discount * policy_transition(g)


def _earned(g: Given) -> Array:
    return (g.policy * g.mdp.reward).sum(1)


def backup(g: Given, values: Array | None = None) -> Array:
    values = g.values if values is None else values
    return g.mdp.reward + g.mdp.discount * einsum("sat,t->sa", g.mdp.transition, values)


def evaluate(g: Given) -> Array:
    return jnp.linalg.solve(_system(g), _earned(g))


def q_values(g: Given) -> Array:
    return backup(g, evaluate(g))


def advantages(g: Given) -> Array:
    return q_values(g) - evaluate(g)[:, None]


def expected_return(g: Given) -> Array:
    return (g.mdp.initial * evaluate(g)).sum()


def occupancy(g: Given) -> Array:
    return jnp.linalg.solve(_system(g).T, g.mdp.initial)[:, None] * g.policy


def successor_representation(g: Given) -> Array:
    return jnp.linalg.inv(_system(g))


def softmax_policy(g: Given) -> Array:
    return jax.nn.softmax(g.table, where=g.mdp.action_mask)


def search_step(g: Given) -> Array:
    def objective(logits: Array) -> Array:
        return expected_return(g._replace(policy=softmax_policy(g._replace(table=logits))))

    return softmax_policy(g._replace(table=g.table + RATE * jax.grad(objective)(g.table)))


def uniform_policy(g: Given) -> Array:
    return g.mdp.action_mask / g.mdp.action_mask.sum(1, keepdims=True)


def greedy_policy(g: Given) -> Array:
    table = jnp.where(g.mdp.action_mask, g.table, -jnp.inf)
    best = table == table.max(1, keepdims=True)
    return best / best.sum(1, keepdims=True)


def epsilon_greedy_policy(g: Given) -> Array:
    return (1 - EPSILON) * greedy_policy(g) + EPSILON * uniform_policy(g)


def evaluate_average(g: Given) -> Array:
    """The bias, which is right only for one closed class."""
    chain = policy_transition(g)
    matrix, shares = jnp.eye(len(chain)) - chain, stationary(chain)
    return jnp.linalg.solve(matrix + shares, _earned(g) - (shares * _earned(g)).sum())


def evaluate_finite_horizon(g: Given) -> Array:
    chain, earned = g.mdp.discount * policy_transition(g), _earned(g)

    def step(later: Array, _: None) -> tuple[Array, Array]:
        return earned + einsum("st,t->s", chain, later), later

    return lax.scan(step, 0 * earned, length=STEPS + 1, reverse=True)[1]


def occupancy_finite_horizon(g: Given) -> Array:
    chain = g.mdp.discount * policy_transition(g)

    def step(mass: Array, _: None) -> tuple[Array, Array]:
        return einsum("s,st->t", mass, chain), mass

    return lax.scan(step, g.mdp.initial, length=STEPS)[1][..., None] * g.policy


def worst_rows(transition: Array, values: Array) -> tuple[Array, Array]:
    """The rows with the best next state first, and that order. One sort serves every row."""
    order = jnp.argsort(-values)
    rows = transition[..., order]
    rows -= jnp.clip(RADIUS / 2 - (rows.cumsum(-1) - rows), 0, rows)
    return rows.at[..., -1].add(RADIUS / 2), order


def evaluate_robust(g: Given) -> Array:
    def reply(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, order = worst_rows(g.mdp.transition, carry[0])
        chain = einsum("sa,sat->st", g.policy, rows)[:, jnp.argsort(order)]
        matrix = jnp.eye(len(chain)) - g.mdp.discount * chain
        return jnp.linalg.solve(matrix, _earned(g)), carry[0], carry[2] + 1

    def moving(carry: tuple[Array, ...]) -> Array:
        return (abs(carry[0] - carry[1]).max() > 1e-5 * abs(carry[0]).max()) & (carry[2] < 30)

    return lax.while_loop(moving, reply, (_earned(g), 0 * _earned(g), 0))[0]


def _move(g: Given, key: Array, state: Array, action: Array) -> Array:
    return jax.random.categorical(key, jnp.log(g.mdp.transition[state, action]))


def reset(g: Given) -> Array:
    return jax.random.categorical(g.key, jnp.log(g.mdp.initial))


def step(g: Given) -> tuple[Array, Array]:
    return _move(g, g.key, g.state, g.action), g.mdp.reward[g.state, g.action]


def n_step_returns(g: Given) -> Array:
    rewards, discounts = g.run.rewards, g.run.discounts
    returns = rewards + discounts * g.estimates
    for _ in range(WINDOW - 1):
        returns = rewards + discounts * jnp.append(returns[1:], g.estimates[-1])
    return returns


def _backwards(terms: Array, factors: Array) -> Array:
    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return (now[0] + now[1] * later,) * 2

    return lax.scan(step, 0 * terms[0], (terms, factors), reverse=True)[1]


def generalized_advantages(g: Given) -> Array:
    errors = g.run.rewards + g.run.discounts * g.estimates - g.earlier_estimates
    return _backwards(errors, LAMBDA * g.run.discounts)


def _episode(g: Given, policy: Array, key: Array, state: Array) -> tuple[Array, Array, Array]:
    def step(state: Array, keys: Array) -> tuple[Array, tuple[Array, ...]]:
        action = jax.random.categorical(keys[0], jnp.log(policy[state]))
        return _move(g, keys[1], state, action), (state, action, g.mdp.reward[state, action])

    return lax.scan(step, state, jax.random.split(key, (STEPS, 2)))[1]


def monte_carlo(g: Given) -> Array:
    size = g.mdp.num_states
    each_state = jax.vmap(functools.partial(_episode, g, g.policy))
    rewards = jax.vmap(each_state, (0, None))(jax.random.split(g.key, (2, size)), jnp.arange(size))[
        2
    ]
    return (rewards * g.mdp.discount ** jnp.arange(STEPS)).sum(2).mean(0)


def reinforce(g: Given) -> Array:
    def one(key: Array) -> Array:
        start = reset(g._replace(key=jax.random.fold_in(key, 1)))
        states, actions, rewards = _episode(g, jax.nn.softmax(g.table), key, start)
        weights = _backwards(rewards * g.mdp.discount ** jnp.arange(STEPS), jnp.ones(STEPS))
        return jax.grad(lambda x: (weights * jax.nn.log_softmax(x)[states, actions]).sum())(g.table)

    return jax.vmap(one)(jax.random.split(g.key, learning_steps(g) // STEPS)).mean(0)


def td_lambda(g: Given) -> Array:
    def learn(carry: tuple[Array, ...], keys: Array) -> tuple[tuple[Array, ...], None]:
        values, traces, state = carry
        action = jax.random.categorical(keys[0], jnp.log(g.policy[state]))
        reached = _move(g, keys[1], state, action)
        error = g.mdp.reward[state, action] + g.mdp.discount * values[reached] - values[state]
        traces = (g.mdp.discount * LAMBDA * traces).at[state].add(1)
        return (values + RATE * error * traces, traces, reached), None

    start = 0 * g.values, 0 * g.values, reset(g)
    return lax.scan(learn, start, jax.random.split(g.key, (learning_steps(g), 2)))[0][0]


def sarsa(g: Given) -> Array:
    def learn(carry: tuple[Array, ...], keys: Array) -> tuple[tuple[Array, ...], None]:
        table, state, action = carry
        reached = _move(g, keys[0], state, action)
        random = jax.random.randint(keys[1], (), 0, g.mdp.num_actions)
        planned = jnp.where(jax.random.bernoulli(keys[2], EPSILON), random, table[reached].argmax())
        target = g.mdp.reward[state, action] + g.mdp.discount * table[reached, planned]
        table = table.at[state, action].add(RATE * (target - table[state, action]))
        return (table, reached, planned), None

    return lax.scan(
        learn, (0 * g.table, reset(g), 0), jax.random.split(g.key, (learning_steps(g), 3))
    )[0][0]


def summarize(g: Given) -> tuple[Array, Array]:
    pairs = g.run.states[:-1], g.run.actions
    counts = jnp.zeros_like(g.counts).at[*pairs, g.run.states[1:]].add(1)
    return counts, jnp.zeros_like(g.table).at[pairs].add(g.run.rewards) / counts.sum(2).clip(1)


def estimate_model(g: Given) -> Array:
    return MDP((g.counts + 1) / (g.counts + 1).sum(2, keepdims=True), g.table, 0.9).transition


def sample_model(g: Given) -> Array:
    return jax.random.dirichlet(g.key, g.counts + 1)


def distribution_after(g: Given) -> Array:
    return lax.fori_loop(0, STEPS, lambda _, x: einsum("s,st->t", x, g.chain), g.mdp.initial)


def _until_targets(g: Given, source: Array) -> Array:
    passing = jnp.where(g.targets[:, None], 0, g.chain)
    return jnp.linalg.solve(jnp.eye(len(passing)) - passing, source)


def hitting_times(g: Given) -> Array:
    return _until_targets(g, 1.0 - g.targets)


absorption_times = hitting_times


def hitting_probabilities(g: Given) -> Array:
    return _until_targets(g, jnp.zeros(len(g.chain)).at[0].set(1))


def absorption_probabilities(g: Given) -> Array:
    return _until_targets(g, jnp.diag(1.0 * g.targets))


def _reach(chain: Array) -> Array:
    def square(_: Array, reach: Array) -> Array:
        return jnp.sign(reach @ reach)

    return (
        lax.fori_loop(0, len(chain).bit_length(), square, jnp.sign(chain + jnp.eye(len(chain)))) > 0
    )


def _numbered(reach: Array, counted: Array) -> Array:
    first = (reach & reach.T).argmax(1)
    return jnp.where(
        counted, jnp.cumsum(counted & (first == jnp.arange(len(reach))))[first] - 1, -1
    )


def communicating_classes(g: Given) -> Array:
    return _numbered(_reach(g.absorbing), jnp.ones_like(g.targets))


def recurrent_classes(g: Given) -> Array:
    reach = _reach(g.absorbing)
    return _numbered(reach, (reach.T | ~reach).all(1))


def period(g: Given) -> Array:
    """Stops once every state has period 1, or every cycle has been seen."""

    def longer(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        walks, divisor, length = carry
        divisor = jnp.where(jnp.diag(walks) > 0, jnp.gcd(divisor, length), divisor)
        return jnp.sign(walks @ g.chain), divisor, length + 1

    start = jnp.sign(g.chain), jnp.zeros(len(g.chain), int), 1
    return lax.while_loop(lambda c: (c[1] != 1).any() & (c[2] < 3 * len(g.chain)), longer, start)[1]


def stationary_distributions(g: Given) -> Array:
    """Finds the classes, but is right only if one of them is closed."""
    reach = _reach(g.chain)
    labels = _numbered(reach, (reach.T | ~reach).all(1))
    return jnp.where(jnp.arange(len(reach))[:, None] == labels, stationary(g.chain), 0)


def mixing_time(g: Given) -> Array:
    def far(carry: tuple[Array, Array]) -> Array:
        return abs(carry[0] - shares).sum(1).max() / 2 > 0.25

    shares = stationary(g.chain)
    return lax.while_loop(
        far, lambda c: (einsum("su,ut->st", c[0], g.chain), c[1] + 1), (g.chain, 1)
    )[1]


def estimate(g: Given) -> Array:
    counts = jnp.ones_like(g.chain).at[g.run.states[:-1], g.run.states[1:]].add(1)
    return counts / counts.sum(1, keepdims=True)


def update_belief(g: Given) -> Array:
    joint = einsum("s,st->t", g.mdp.initial, g.mdp.transition[:, g.action])
    joint *= g.hidden.observation[g.action, :, 0]
    return joint / joint.sum()


def softmax_controller(g: Given) -> Array:
    return jax.nn.softmax(g.reactive)


def hidden_evaluate(g: Given) -> Array:
    nodes = len(g.reactive)
    sights = jnp.pad(g.hidden.observation, ((0, 0), (0, 0), (0, 1)))
    chain = einsum("ma,sat,atn->msnt", g.reactive, g.mdp.transition, sights)
    earned = einsum("ma,sa->ms", g.reactive, g.mdp.reward).ravel()
    matrix = jnp.eye(len(earned)) - g.mdp.discount * chain.reshape(len(earned), -1)
    return jnp.linalg.solve(matrix, earned).reshape(nodes, -1)
