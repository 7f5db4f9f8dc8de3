"""Policies with a finite memory, whose values are those of a product with the hidden model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from jaxmdp import evaluation, inputs
from jaxmdp.core import lanes, successors
from jaxmdp.core.memory import require_room
from jaxmdp.core.products import dot
from jaxmdp.core.rules import from_reverse_rule
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.successors import Successors
from jaxmdp.model import MDP
from jaxmdp.pomdp.model import (
    POMDP,
    derived,
    distributions,
    known_available,
    require_pomdp,
    rewards,
)
from jaxmdp.probabilities import normalize, softmax


class Controller(NamedTuple):
    """A finite-state controller with `M` nodes. Its arrays may have the model's batch axes.

    Attributes:
        action: The probability of each action in each node.
        memory: The probability of each next node, given the node and what is seen after acting.
        start: The probability of each first node.
    """

    action: Float[Array, "*batch M A"]
    memory: Float[Array, "*batch M O M"]
    start: Float[Array, "*batch M"]


def memoryless(policy: Any) -> Controller:
    """The controller that acts on the last observation alone.

    `policy` is `[O + 1, A]` probabilities. The last row is for the first step, before anything is
    seen. Every function that takes a controller takes such a table too.
    """
    policy = inputs.numbers("policy", policy)
    if policy.ndim < 2 or policy.shape[-2] < 2:
        raise ValueError(f"policy has shape {policy.shape}, but must be [O + 1, A] probabilities.")
    *batch, size, _ = policy.shape
    nodes = np.eye(size, dtype=inputs.float_type(policy))
    memory = np.broadcast_to(nodes[:-1], (*batch, size, size - 1, size))
    return Controller(policy, memory, np.broadcast_to(nodes[-1], (*batch, size)))  # type: ignore[arg-type]


def evaluate(pomdp: POMDP, controller: Any = None) -> Float[Array, "*batch M S"]:
    """The expected discounted return from each node and state: an alpha vector for each node.

    `controller` is a `Controller` or a `memoryless` table. A model with one action needs none.
    """
    return _evaluate_batch(pomdp, as_controller(pomdp, controller))


def expected_return(pomdp: POMDP, controller: Any = None) -> Float[Array, "*batch"]:
    """The expected discounted return from the start belief and the controller's start."""
    return _return_batch(pomdp, as_controller(pomdp, controller))


@jax.jit
def _evaluate_batch(pomdp: POMDP, controller: Controller) -> Array:
    values = evaluation.evaluate(over_batch(_chain, len(pomdp.batch_shape))(pomdp, controller))
    return values.reshape(*controller.start.shape, pomdp.num_states)


@jax.jit
def _return_batch(pomdp: POMDP, controller: Controller) -> Array:
    return evaluation.expected_return(over_batch(_chain, len(pomdp.batch_shape))(pomdp, controller))


def _chain(pomdp: POMDP, controller: Controller) -> MDP:
    """The reward process whose states are the pairs of a node and a hidden state."""
    (action, memory, start), valid = clean(pomdp, controller)
    mdp, num_nodes, size = pomdp.mdp, len(start), len(start) * pomdp.num_states
    outcomes: inputs.Shape = (mdp.num_states,) * 2
    if isinstance(mdp.transition, Successors):
        outcomes = (2, *mdp.transition.probability.shape)
    require_room("The controller's chain", (num_nodes, num_nodes, *outcomes), mdp.dtype)
    # The chance of each action and next node, given the next state: `[M, A, M, S]`.
    switch = dot(memory, pomdp.observation, (1, 2)).swapaxes(1, 2) * action[:, :, None, None]
    transition: Any
    if isinstance(mdp.transition, Successors):
        next_state, probability = mdp.transition.next_state, mdp.transition.probability
        each_action = jax.vmap(lambda switch, state: switch[..., state], 1, 3)
        flow = each_action(switch, next_state) * probability[None, None]  # `[M, M, S, A, K]`
        first = pomdp.num_states * jnp.arange(num_nodes, dtype=jnp.int32)
        target = jnp.broadcast_to(
            first[None, :, None, None, None] + next_state[None, None], flow.shape
        )
        table = Successors(target, flow)
        transition = jax.tree.map(lambda x: x.swapaxes(1, 2).reshape(size, 1, -1), table)
    else:
        flow = _mixed(mdp.transition, switch)
        transition = flow.reshape(size, 1, size)
    return derived(
        pomdp,
        transition,
        dot(action, rewards(pomdp), (1, 1)).reshape(size),
        valid,
        initial=jnp.outer(start, mdp.initial).reshape(size),
        terminal=jnp.tile(mdp.terminal, num_nodes),
    )


@jax.custom_jvp
def _mixed(transition: Float[Array, "S A S"], switch: Float[Array, "M A M S"]) -> Array:
    """The `[M, S, M, S]` chain. Reverse mode would be slow on a sum that is written out."""
    return lanes.stored(lanes.weighted_total(transition[None, :, :, None], switch[:, None], 2))


def _mixed_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (transition, switch), chain = primals, _mixed(*primals)

    def to_switch(weights: Float[Array, "M S M S"]) -> Float[Array, "M A M S"]:
        return lanes.weighted_total(transition[None, :, :, None], weights[:, :, None], 1)

    changes = []
    if not isinstance(tangents[0], SymbolicZero):
        changes.append((tangents[0][None, :, :, None] * switch[:, None]).sum(2))
    if not isinstance(tangents[1], SymbolicZero):
        changes.append(from_reverse_rule(to_switch, tangents[1], chain))
    return chain, sum(changes[1:], changes[0])


_mixed.defjvp(_mixed_jvp, symbolic_zeros=True)


def clean(pomdp: POMDP, controller: Controller) -> tuple[Controller, Bool[Array, ""]]:
    """One controller with each row divided by its sum, and whether it is valid."""
    rows, good = zip(*map(normalize, controller), strict=True)
    allowed = (pomdp.available[None] | (rows[0] == 0)).all()
    return Controller(*rows), allowed & good[0].all() & good[1].all() & good[2]


def as_controller(pomdp: POMDP, controller: Any) -> Controller:
    """Converts a controller or a memoryless table, and raises if it is concrete and bad."""
    require_pomdp(pomdp)
    if controller is None:
        if pomdp.num_actions > 1:
            raise ValueError(f"This model has {pomdp.num_actions} actions, so it needs a policy.")
        controller = Controller([[1]], np.ones((1, pomdp.num_observations, 1)), [1])  # type: ignore[arg-type]
    controller = _shaped(pomdp, controller)
    if not isinstance(controller, Controller):
        controller = memoryless(controller)
    named = controller._asdict().items()
    controller = Controller(*(distributions(name, rows, pomdp.dtype) for name, rows in named))
    if not inputs.is_traced(controller.action):
        forbidden = ~known_available(pomdp.mdp, True)[..., None, :]
        if (index := inputs.first(forbidden & (np.asarray(controller.action) > 0))) is not None:
            name = inputs.subscript("action", index)
            raise ValueError(f"{name} is not 0, but that action is not available.")
    return controller


def _shaped(pomdp: POMDP, given: Any) -> Any:
    """A controller or a memoryless table with checked shapes, and the model's batch axes."""
    batch, num_actions, seen = pomdp.batch_shape, pomdp.num_actions, pomdp.num_observations
    if not isinstance(given, Controller):
        hint = "That is a row for each observation, and a last one for the first step."
        table = inputs.numbers("policy", given)
        return inputs.with_batch("policy", table, batch, (seen + 1, num_actions), hint)
    arrays = {name: inputs.numbers(name, array) for name, array in given._asdict().items()}
    size = max((*arrays["start"].shape[-1:], 1))
    shapes = (size, num_actions), (size, seen, size), (size,)
    checked = zip(arrays.items(), shapes, strict=True)
    return Controller(*(inputs.with_batch(*named, batch, shape) for named, shape in checked))


def product_model(pomdp: POMDP, params: Any) -> tuple[MDP, Callable[[Any], Array]]:
    """The `mdp` and the function `logits` with which `optimize_policy` trains `params`.

    `params` is a `Controller` of logits, or the `[O + 1, A]` logits of a memoryless policy. A state
    of the product is a node, the last observation and a hidden state. An action picks the next node
    and its action. `logits` gives the same rows to all hidden states.
    """
    require_pomdp(pomdp)
    params = _shaped(pomdp, params)
    num_nodes = params.start.shape[-1] if isinstance(params, Controller) else 1
    rows = successors.probabilities(pomdp.mdp.transition)
    seen = pomdp.num_observations
    require_room("product model", (2, num_nodes**2, seen + 1, seen, *rows.shape), pomdp.dtype)
    return _product_batch(pomdp, num_nodes), _Logits(pomdp.num_states)


def softmax_controller(pomdp: POMDP, params: Any) -> Controller:
    """The controller that the `params` of `product_model` stand for."""
    require_pomdp(pomdp)
    params = _shaped(pomdp, params)
    return _softmax_controller(
        pomdp, jax.tree.map(lambda x: inputs.on_device("params", x, pomdp.dtype), params)
    )


@jax.jit
def _softmax_controller(pomdp: POMDP, params: Any) -> Controller:
    available = pomdp.available[..., None, :]
    if not isinstance(params, Controller):
        return memoryless(softmax(jnp.where(available, params, -jnp.inf)))
    action = jnp.where(available, jax.nn.log_softmax(params.action), -jnp.inf)
    # The product's softmax is over pairs, so it weights a node by its share of available actions.
    share = jax.nn.logsumexp(action, -1)
    logits = action, params.memory + share[..., None, None, :], params.start + share
    return Controller(*map(softmax, logits))


@dataclasses.dataclass(frozen=True)
class _Logits:
    """Equal ones share a compiled search."""

    num_states: int

    def __call__(self, params: Any) -> Array:
        if isinstance(params, Controller):
            action, memory, start = params
            first = jnp.broadcast_to(start[..., None, None, :], memory[..., :1, :].shape)
            nodes = jnp.concatenate([memory, first], -2)
            pairs = nodes[..., None] + jax.nn.log_softmax(action)[..., None, None, :, :]
            params = pairs.reshape(*start.shape[:-1], -1, action.shape[-2] * action.shape[-1])
        return jnp.repeat(params, self.num_states, -2)


def _product(pomdp: POMDP, num_nodes: int) -> MDP:
    mdp, size, seen = pomdp.mdp, pomdp.num_states, pomdp.num_observations
    copies, rows = num_nodes * (seen + 1), successors.probabilities(mdp.transition)
    reached = jnp.broadcast_to(successors.targets(mdp.transition), rows.shape)
    # Axes are the state, the next node, the action, the outcome and the observation.
    flow = rows[..., None] * jax.vmap(lambda table, state: table[state], (0, 1), 1)(
        pomdp.observation, reached
    )
    first = size * jnp.arange(copies, dtype=jnp.int32).reshape(1, num_nodes, 1, 1, -1)[..., :-1]
    table = jnp.broadcast_arrays(first + reached[:, None, :, :, None], flow[:, None])
    shape = size, num_nodes * pomdp.num_actions, -1
    return derived(
        pomdp,
        Successors(*(jnp.tile(column.reshape(shape), (copies, 1, 1)) for column in table)),
        jnp.tile(rewards(pomdp), (copies, num_nodes)),
        initial=jnp.zeros((copies, size), pomdp.dtype).at[seen].set(mdp.initial).reshape(-1),
        terminal=jnp.tile(mdp.terminal, copies),
        action_mask=jnp.tile(pomdp.available, (copies * size, num_nodes)),
    )


@functools.partial(jax.jit, static_argnums=1)
def _product_batch(pomdp: POMDP, num_nodes: int) -> MDP:
    return over_batch(lambda pomdp: _product(pomdp, num_nodes), len(pomdp.batch_shape))(pomdp)
