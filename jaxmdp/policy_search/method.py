"""What a search follows, and one update of its parameters.

Everything here is for one set of parameters, and for the model or batch of models that it serves.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.process import default_rtol
from jaxmdp.core.rules import keeping_rule
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.transitions.one_model import expectation
from jaxmdp.evaluation import expected_return, values_and_advantages
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, as_process, signed
from jaxmdp.policies import softmax_policy
from jaxmdp.solvers.average import evaluate_average


@dataclasses.dataclass(frozen=True)
class Method:
    """The options of `optimize_policy` that shape its loop."""

    network: Callable[[Any], Any] | None  # from the parameters to logits
    natural: bool
    projected: bool
    average: bool
    shared: bool

    def logits(self, params: Any) -> Array:
        if self.projected:
            return jnp.where(params == 0, -jnp.inf, jnp.log(jnp.where(params == 0, 1, params)))
        return params if self.network is None else inputs.numbers("logits", self.network(params))

    def policy(self, mdp: MDP, params: Any) -> Float[Array, "*batch S A"]:
        table = params if self.projected else self.logits(params)
        shape = mdp.num_states, mdp.num_actions
        table = inputs.with_batch("logits", table, mdp.batch_shape, shape)
        if not self.projected:
            policy = softmax_policy(mdp, table)
            # The gain hangs on any exit, however rare, and is NaN once one is too rare to count.
            negligible = jnp.finfo(mdp.dtype).eps ** 2
            return jnp.where(policy < negligible, 0, policy) if self.average else policy
        # Shared probabilities may favour an action that this member lacks.
        stray = jnp.where(mdp.available, 0, table).sum(-1, keepdims=True)
        share = stray / mdp.available.sum(-1, keepdims=True, dtype=mdp.dtype)
        return jnp.where(mdp.available, table + share, 0) * nan_unless(mdp._valid)[..., None, None]

    def objective(self, mdp: MDP, policy: Array, temperature: Any) -> Float[Array, ""]:
        if self.average:
            gain = evaluate_average(mdp, policy, temperature=temperature).gain
            return (mdp.initial * gain).sum(-1).mean()
        return expected_return(mdp, policy, temperature=temperature).mean()

    def update(
        self,
        optimizer: optax.GradientTransformation,
        mdp: MDP,
        params: Any,
        optimizer_state: optax.OptState,
        temperature: Array | None,
    ) -> tuple[Any, optax.OptState, Float[Array, ""]]:
        """The next parameters and optimiser state, and the objective before the step."""

        def loss(params: Any) -> Array:
            bonus = 0.0 if temperature is None else temperature
            return -signed(mdp, self.objective(mdp, self.policy(mdp, params), bonus))

        def feasible(params: Any) -> Any:
            return project(params, anywhere(mdp, mdp.available)) if self.projected else params

        value, grad = jax.value_and_grad(loss)(params)
        direction = grad
        if self.natural:
            # Only a line search reads `grad` now. Without one, the solve above is never run.
            value, direction = (-x for x in self._natural_gradient(mdp, params, temperature))
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            keeping_rule(_off_zero)(direction),
            optimizer_state,
            params,
            value=value,
            grad=grad,
            value_fn=lambda params: loss(feasible(params)),
        )
        moved = feasible(optax.apply_updates(params, updates))
        # At an optimum, a line search sees only rounding. It then fails, and may land anywhere.
        for found in _line_search_values(optimizer_state):
            worse = ~(found <= value + default_rtol(mdp.dtype) * jnp.abs(value))
            moved = lanes.select(worse, params, moved)
        return moved, optimizer_state, -signed(mdp, value)

    def _natural_gradient(
        self, mdp: MDP, params: Array, temperature: Array | None
    ) -> tuple[Array, Array]:
        """The objective and the advantages (Kakade, 2001), both as rewards."""
        policy, bonus = self.policy(mdp, params), 0.0 if temperature is None else temperature
        surprise = jnp.zeros_like(policy)
        if temperature is not None:
            logits = jnp.where(mdp.available, jnp.broadcast_to(params, policy.shape), -jnp.inf)
            log_policy = jnp.where(mdp.available, jax.nn.log_softmax(logits), 0)
            surprise = -temperature[..., None, None] * log_policy

        if self.average:
            earned = evaluate_average(mdp, policy, temperature=bonus)
            values = signed(mdp, earned.gain)
            arguments = mdp, values, signed(mdp, earned.bias), surprise
            table = over_batch(_average_advantages, len(mdp.batch_shape))(*arguments)
        else:
            values, table = (signed(mdp, x) for x in values_and_advantages(mdp, policy, bonus))
            table += surprise
        # At discount 1, states that the start never reaches may have infinite values.
        values = jnp.where(jnp.isinf(values) & (mdp.initial == 0), 0, values)
        value = (mdp.initial * values).sum(-1).mean()
        table = jnp.where(mdp._used & jnp.isfinite(table), table, 0)
        table = self._mean_by_visits(mdp, policy, table) if mdp.batch_shape else table
        return value, table * nan_unless(jnp.isfinite(value))

    def _mean_by_visits(self, mdp: MDP, policy: Array, table: Array) -> Float[Array, "S A"]:
        # The floors keep the mean defined in states and actions that no member visits.
        eps, axes = jnp.finfo(mdp.dtype).eps, tuple(range(len(mdp.batch_shape)))
        weights = jnp.where(mdp._used, (self._visits(mdp, policy) + eps) * (policy + eps), 0)
        return (weights * table).sum(axes) / jnp.where(weights.any(axes), weights.sum(axes), 1)

    def _visits(self, mdp: MDP, policy: Array) -> Float[Array, "*batch S 1"]:
        """How much a reward in each state counts towards the objective."""

        def objective(reward: Array) -> Array:
            return self.objective(mdp.replace(reward=reward, action_mask=mdp.available), policy, 0)

        visits = jax.grad(objective)(jnp.zeros_like(policy)).sum(-1, keepdims=True)
        return jnp.maximum(visits, 0) * mdp._valid.size


def _line_search_values(state: optax.OptState) -> list[Array]:
    """The loss after the step, from each line search that the optimiser contains."""
    searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, searches))
    return [node.value for node in nodes if isinstance(node, searches)]


def anywhere(mdp: MDP, flags: Bool[Array, "*batch S A"]) -> Bool[Array, "S A"]:
    return flags.any(tuple(range(len(mdp.batch_shape))))


def _average_advantages(mdp: MDP, gain: Array, bias: Array, bonus: Array) -> Float[Array, "S A"]:
    """Advantages in gain, in states where actions differ in that, and otherwise in bias."""
    transition, rewards, _ = as_process(mdp)
    in_gain = jnp.where(mdp._used, expectation(transition, gain) - gain[:, None], 0)
    in_bias = rewards.minus(gain[:, None]) + expectation(transition, bias) - bias[:, None] + bonus
    differ = jnp.abs(in_gain).max(1, keepdims=True) > default_rtol(mdp.dtype) * jnp.abs(gain).max()
    return jnp.where(differ, in_gain, in_bias)


def project(rows: Float[Array, "S A"], available: Bool[Array, "S A"]) -> Float[Array, "S A"]:
    """The nearest probabilities: the rows less a threshold, wherever that is positive."""
    rows = jnp.where(available, rows, -jnp.inf)
    # Entries 1 below the largest get nothing, so it does not matter how far below they are.
    rows = jnp.maximum(rows - lax.stop_gradient(lanes.largest(rows, 1))[:, None], -2)
    counts = jnp.arange(1, rows.shape[1] + 1, dtype=rows.dtype)[None]
    threshold = ((jnp.sort(rows, descending=True).cumsum(1) - 1) / counts).max(1, keepdims=True)
    kept = jax.nn.relu(rows - threshold)
    return kept / kept.sum(1, keepdims=True)


@jax.custom_jvp
def _off_zero(direction: Any) -> Any:
    """The identity, but one whose derivatives are taken a hair's breadth from 0.

    Adam and its relatives take the root of a squared gradient, which has no derivative at 0. That
    is the gradient in every state that is terminal, unreachable or without a choice.
    """
    return direction


@_off_zero.defjvp
def _off_zero_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    def nudged(leaf: Array) -> Array:
        least = jnp.finfo(jnp.promote_types(leaf.dtype, jnp.float32)).tiny ** 0.4
        return leaf + jnp.where(jnp.abs(leaf) < least, jnp.where(leaf < 0, -1, 1), 0) * least

    return jax.tree.map(nudged, *primals), *tangents
