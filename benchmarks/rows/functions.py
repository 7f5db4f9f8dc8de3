"""The functions that no other row times, on sizes that nothing was tuned to."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp
from benchmarks import obvious
from benchmarks.obvious import (
    EPSILON,
    LAMBDA,
    OPTIMIZER,
    RADIUS,
    RATE,
    STEPS,
    WINDOW,
    Given,
    learning_steps,
)
from benchmarks.timing import Contender
from benchmarks.workloads import Row, Settings, garnets, keys
from jaxmdp import chains, learning, pomdp

_SIZES = {"small": (3001, 11, 3, 5), "large": (2, 700, 6, 30)}
_CHECKED = 2


def _under_policy(function: Callable[..., Any], *args: Any) -> Callable[[Given], Any]:
    return lambda g: function(g.mdp, g.policy, *args)


_EXACT: dict[str, Callable[[Given], Any]] = {
    "evaluate": _under_policy(jaxmdp.evaluate),
    "q_values": _under_policy(jaxmdp.q_values),
    "advantages": _under_policy(jaxmdp.advantages),
    "expected_return": _under_policy(jaxmdp.expected_return),
    "occupancy": _under_policy(jaxmdp.occupancy),
    "successor_representation": _under_policy(jaxmdp.successor_representation),
    "policy_transition": _under_policy(jaxmdp.policy_transition),
    "backup": lambda g: jaxmdp.backup(g.mdp, g.values),
    "softmax_policy": lambda g: jaxmdp.softmax_policy(g.mdp, g.table),
    "uniform_policy": lambda g: jaxmdp.uniform_policy(g.mdp),
    "greedy_policy": lambda g: jaxmdp.greedy_policy(g.mdp, g.table),
    "epsilon_greedy_policy": lambda g: jaxmdp.epsilon_greedy_policy(g.mdp, g.table, EPSILON),
    "evaluate_average": lambda g: jaxmdp.evaluate_average(g.mdp, g.policy).bias,
    "evaluate_finite_horizon": _under_policy(jaxmdp.evaluate_finite_horizon, STEPS),
    "occupancy_finite_horizon": _under_policy(jaxmdp.occupancy_finite_horizon, STEPS),
    "evaluate_robust": _under_policy(jaxmdp.evaluate_robust, RADIUS),
    "n_step_returns": lambda g: jaxmdp.n_step_returns(
        g.run.rewards, g.run.discounts, g.estimates, WINDOW
    ),
    "generalized_advantages": lambda g: jaxmdp.generalized_advantages(
        g.run.rewards, g.run.discounts, g.earlier_estimates, g.estimates, LAMBDA
    ),
    "estimate_model": lambda g: learning.estimate_model(g.counts, g.table, 0.9, prior=1).transition,
    "distribution_after": lambda g: chains.distribution_after(g.chain, STEPS),
    "stationary_distributions": lambda g: chains.stationary_distributions(g.chain),
    "hitting_times": lambda g: chains.hitting_times(g.chain, g.targets),
    "hitting_probabilities": lambda g: chains.hitting_probabilities(
        g.absorbing, np.arange(g.chain.shape[-1]) == 0
    ),
    "absorption_times": lambda g: chains.absorption_times(g.absorbing),
    "absorption_probabilities": lambda g: chains.absorption_probabilities(g.absorbing),
    "communicating_classes": lambda g: chains.communicating_classes(g.absorbing),
    "recurrent_classes": lambda g: chains.recurrent_classes(g.absorbing),
    "period": lambda g: chains.period(g.chain),
    "mixing_time": lambda g: chains.mixing_time(g.chain),
    "update_belief": lambda g: pomdp.update_belief(g.hidden, g.mdp.initial, g.action, 0)[0],
    "hidden_evaluate": lambda g: pomdp.evaluate(g.hidden, g.reactive),
    "softmax_controller": lambda g: pomdp.softmax_controller(g.hidden, g.reactive).action,
    "search_step": lambda g: (
        jaxmdp.search_step(g.mdp, OPTIMIZER, jaxmdp.start_search(g.mdp, OPTIMIZER, logits=g.table))[
            0
        ].policy
    ),
}
# A direct call would pool the members.
_ONLY_MAPPED: dict[str, Callable[[Given], Any]] = {
    "summarize": lambda g: learning.summarize(g.run, *g.table.shape),
    "estimate": lambda g: chains.estimate(g.run.states, len(g.chain), prior=1),
}
_SAMPLED: dict[str, Callable[[Given], Any]] = {
    "reset": lambda g: jaxmdp.reset(g.key, g.mdp),
    "step": lambda g: jaxmdp.step(g.key, g.mdp, g.state, g.action),
    "monte_carlo": lambda g: learning.monte_carlo(g.key, g.mdp, g.policy, 2, STEPS),
    "reinforce": lambda g: learning.reinforce(
        g.key, g.mdp, g.table, learning_steps(g) // STEPS, STEPS
    ),
    "td_lambda": lambda g: learning.td_lambda(
        g.key, g.mdp, g.policy, learning_steps(g), lambda_=LAMBDA, learning_rate=RATE
    ),
    "sarsa": lambda g: learning.sarsa(
        g.key, g.mdp, learning_steps(g), epsilon=EPSILON, learning_rate=RATE
    ),
    "sample_model": lambda g: learning.sample_model(g.key, g.counts, g.table, 0.9).transition,
}


@functools.cache
def _given(settings: Settings, size: str) -> tuple[str, Given]:
    work, rng = garnets(settings, *_SIZES[size]), np.random.default_rng(0)
    mdp, (count, states, actions) = work.mdp, work.mdp.action_mask.shape
    policy = jnp.asarray(rng.dirichlet(np.ones(actions), (count, states)))
    # A little of a cycle through all the states makes one class of them.
    chain = 0.99 * jaxmdp.policy_transition(mdp, policy) + 0.01 * np.roll(np.eye(states), 1, 1)
    targets = jnp.broadcast_to(np.arange(states) < 2, (count, states))
    run = jaxmdp.simulate(keys(count), mdp, policy, max(STEPS, 300_000 // count))
    return work.title, Given(
        key=keys(count),
        mdp=mdp,
        policy=policy,
        table=jnp.asarray(rng.normal(size=policy.shape)),
        values=jnp.asarray(rng.normal(size=(count, states))),
        chain=chain,
        absorbing=jnp.where(targets[..., None], np.eye(states), chain),
        targets=targets,
        counts=jnp.round(50 * mdp.transition),
        state=run.states[:, 0],
        action=run.actions[:, 0],
        run=run,
        estimates=run.rewards[::-1],
        earlier_estimates=run.rewards[:, ::-1],
        hidden=pomdp.POMDP(mdp, rng.dirichlet(np.ones(2), (actions, states))),
        reactive=jnp.asarray(rng.dirichlet(np.ones(actions), (count, 3))),
    )


def _first(result: Any) -> Any:
    return jax.tree.leaves(result)[0]


def _in_float64(function: Callable[[Given], Any], given: Given) -> list[np.ndarray]:
    def wide(leaf: jax.Array) -> jax.Array:
        return leaf[:_CHECKED].astype(float) if leaf.dtype == np.float32 else leaf[:_CHECKED]

    with jax.enable_x64():
        return list(np.asarray(_first(jax.jit(jax.vmap(function))(jax.tree.map(wide, given)))))


def _row(name: str, function: Callable[[Given], Any], size: str, settings: Settings) -> Row:
    title, given = _given(settings, size)
    mapped, plain = (jax.jit(jax.vmap(f)) for f in (function, getattr(obvious, name)))
    ours = [Contender("jit(vmap)", lambda: mapped(given), _first)]
    if name not in _ONLY_MAPPED:
        ours.append(Contender("direct", lambda: function(given), _first))
    expected = [] if name in _SAMPLED else _in_float64(getattr(obvious, name), given)
    peer = Contender("plain JAX", lambda: plain(given), _first)
    return Row(f"{name}: {title}", ours, [peer], expected)


ROWS = {
    f"functions/{name}/{size}": functools.partial(_row, name, function, size)
    for name, function in (_EXACT | _ONLY_MAPPED | _SAMPLED).items()
    for size in _SIZES
}
