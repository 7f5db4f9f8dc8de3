"""Sampling an agent that sees only observations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.transitions.sampling import Dynamics, Lottery, entry, packed_tickets, tickets
from jaxmdp.inputs import in_range
from jaxmdp.keys import as_keys, over_keys
from jaxmdp.pomdp.bayes import Sensor
from jaxmdp.pomdp.controllers import Controller, as_controller, clean, memoryless
from jaxmdp.pomdp.model import POMDP, require_pomdp
from jaxmdp.pomdp.point_based import BeliefSolution
from jaxmdp.simulation import Trajectory, recorded, require_steps


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History(Trajectory):
    """A `Trajectory` of hidden states, with what the agent saw.

    Attributes:
        observations: What was seen after each action.
    """

    observations: Int[Array, "*runs T"]


def simulate(key: PRNGKeyArray, pomdp: POMDP, policy: Any, steps: int) -> History:
    """Follows `policy` for `steps` steps, from a state drawn from the start belief.

    Args:
        key: As for `jaxmdp.simulate`: one key, or an array with one for each history.
        pomdp: A model or a batch of them.
        policy: The result of `solve`, a function from an `[S]` belief to an action, a `Controller`
            or a `memoryless` table. None will do for a model with one action.
        steps: The number of steps.
    """
    require_pomdp(pomdp)
    key, steps = as_keys(key, pomdp.batch_shape), inputs.count("steps", steps, minimum=0)
    require_steps(key.shape, steps, pomdp.dtype)
    if not callable(policy) and not isinstance(policy, BeliefSolution):
        controller = as_controller(pomdp, policy)
        is_table = policy is not None and not isinstance(policy, Controller)
        return _simulate(key, pomdp, controller.action if is_table else controller, None, steps)
    require_room("beliefs", (*key.shape, pomdp.num_actions, pomdp.num_states), pomdp.dtype)
    if callable(policy):
        return _simulate(key, pomdp, None, policy, steps)
    shape = (*pomdp.batch_shape, policy.alpha_vectors.shape[-2], pomdp.num_states)
    inputs.require_shape("policy.alpha_vectors", policy.alpha_vectors, shape)
    return _simulate(key, pomdp, policy, None, steps)


@dataclasses.dataclass(frozen=True)
class _Agent:
    """Each function is given a step's tickets first. A memory is a node or a belief."""

    begin: Callable[[Any], Array]
    act: Callable[[Any, Array], Array]
    remember: Callable[[Any, Array, Array, Array], Array]  # from a memory, action and observation
    num_tickets: int = 0
    valid: Array | None = None  # None if only its actions can show that


def _controller_agent(pomdp: POMDP, controller: Controller) -> _Agent:
    controller, valid = clean(pomdp, controller)
    action, memory, start = map(Lottery.of, controller)
    return _Agent(
        begin=lambda drawn: start.draw(drawn[0]),
        act=lambda drawn, node: action.draw(drawn[0], node),
        remember=lambda drawn, node, _, seen: memory.draw(drawn[1], node, seen),
        num_tickets=2,
        valid=valid,
    )


def _memoryless_agent(pomdp: POMDP, policy: Float[Array, "O+1 A"]) -> _Agent:
    return dataclasses.replace(
        _controller_agent(pomdp, memoryless(policy)),
        begin=lambda _: jnp.int32(pomdp.num_observations),
        remember=lambda drawn, node, action, seen: seen,
        num_tickets=1,
    )


def _belief_agent(pomdp: POMDP, choose: Callable[[Float[Array, "S"]], Any]) -> _Agent:
    sensor = Sensor.of(pomdp)

    def act(_: Array, belief: Array) -> Array:
        action = inputs.numbers("The policy's action", choose(belief))
        if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
            raise ValueError(f"policy must give one integer action, but gave {jax.typeof(action)}.")
        return jnp.asarray(action, jnp.int32)

    def remember(_: Array, belief: Array, action: Array, seen: Array) -> Array:
        return sensor.update(belief[None], action[None], seen[None])[0][0]

    return _Agent(lambda _: pomdp.mdp.initial, act, remember)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _simulate(
    key: PRNGKeyArray, pomdp: POMDP, policy: Any, function: Callable[..., Any] | None, steps: int
) -> History:
    def one(key: PRNGKeyArray, _: None, model: tuple[POMDP, Any]) -> History:
        pomdp, policy = model
        if function is not None or isinstance(policy, BeliefSolution):
            agent = _belief_agent(pomdp, function or policy.action)
        elif isinstance(policy, Controller):
            agent = _controller_agent(pomdp, policy)
        else:
            agent = _memoryless_agent(pomdp, policy)
        mdp = pomdp.mdp
        dynamics, sights = Dynamics.of(mdp.transition, mdp.terminal), Lottery.of(pomdp.observation)

        def step(carry: tuple[Array, Array, Array], drawn: list[Array]) -> tuple[Any, Any]:
            state, memory, valid = carry
            action = agent.act(drawn[2:], memory)
            if agent.valid is None:
                action, known = in_range(action, mdp.num_actions)
                valid &= known & entry(pomdp.available, action)
            move = dynamics.draw(drawn[0], state, action)
            seen = sights.draw(drawn[1], action, move.state)
            memory = agent.remember(drawn[2:], memory, action, seen)
            return (move.state, memory, valid), (action, move, seen)

        start_key, *step_keys = jax.random.split(key, 3 + agent.num_tickets)
        start_ticket, agent_ticket = tickets(start_key, 2)
        start = Lottery.of(mdp.initial).draw(start_ticket)
        valid = pomdp._valid if agent.valid is None else pomdp._valid & agent.valid
        first = start, agent.begin([agent_ticket]), valid
        last, (actions, moves, seen) = lax.scan(
            step, first, [packed_tickets(k, steps) for k in step_keys]
        )
        hidden = recorded(mdp, start, actions, moves, last[2])
        return History(**vars(hidden), observations=jnp.where(last[2], seen, -1))

    return over_keys(one, len(pomdp.batch_shape), key, None, (pomdp, policy))
