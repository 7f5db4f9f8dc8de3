"""Gradient-based search over softmax policies."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core.batching import over_batch
from jaxmdp.core.memory import require_room
from jaxmdp.evaluation import as_temperature, expected_return
from jaxmdp.model import MDP, require_discounted, signed
from jaxmdp.policies import action_table, softmax_policy


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The end of a policy search.

    Attributes:
        logits: The parameters after the last step.
        policy: Their softmax.
        history: The objective before each step, entropy included.
    """

    logits: Float[Array, "*batch S A"]
    policy: Float[Array, "*batch S A"]
    history: Float[Array, "*batch steps"]


def optimize_policy(
    mdp: MDP,
    optimizer: optax.GradientTransformation,
    steps: int = 500,
    *,
    logits: Any = None,
    temperature: Any = 0.0,
) -> SearchResult:
    """Raises a softmax policy's `expected_return`, or lowers its cost, with exact gradients.

    The loop is compiled once for each optimiser object. Every batch member has its own policy and
    its own optimiser state.

    Args:
        mdp: A model or a batch of them.
        optimizer: Any optax optimiser.
        steps: The number of updates.
        logits: `[S, A]` starting parameters. By default the policy starts uniform.
        temperature: The weight of an entropy bonus at every step.
    """
    require_discounted(mdp)
    if not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer is {optimizer!r}, but must be built, as in optax.adam(0.1).")
    steps = inputs.count("steps", steps, minimum=0)
    require_room("history", (*mdp.batch_shape, steps), mdp.dtype)
    logits = np.zeros(mdp.action_mask.shape) if logits is None else logits
    logits = action_table(mdp, "logits", logits)
    _require_finite(mdp, logits)
    return _search_batch(mdp, optimizer, steps, logits, as_temperature(mdp, temperature))


def _require_finite(mdp: MDP, logits: Array) -> None:
    with jax.ensure_compile_time_eval():
        inputs.bounded("logits", jnp.where(mdp._used, logits, 0))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _search_batch(
    mdp: MDP, optimizer: optax.GradientTransformation, steps: int, *args: Any
) -> SearchResult:
    optimizer = optax.with_extra_args_support(optimizer)

    def search(mdp: MDP, logits: Array, temperature: Array | None) -> SearchResult:
        fixed = ~mdp._used | (mdp.available.sum(1, keepdims=True) == 1)

        def loss(logits: Array) -> Array:
            policy = softmax_policy(mdp, logits)
            bonus = 0.0 if temperature is None else temperature
            return -signed(mdp, expected_return(mdp, policy, temperature=bonus))

        def step(carry: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], Array]:
            logits, state = carry
            value, grad = jax.value_and_grad(loss)(logits)
            # Adam has no derivative where a gradient is 0, as it always is without a choice.
            grad = jnp.where(fixed, lax.stop_gradient(grad), grad)
            updates, state = optimizer.update(
                grad, state, logits, value=value, grad=grad, value_fn=loss
            )
            return (optax.apply_updates(logits, updates), state), -signed(mdp, value)

        # Ignored entries must not reach optimisers that look at the parameters' norm.
        logits = jnp.where(mdp._used | jnp.isfinite(logits), logits, 0)
        (logits, _), history = lax.scan(step, (logits, optimizer.init(logits)), length=steps)
        return SearchResult(logits, softmax_policy(mdp, logits), history)

    return over_batch(search, len(mdp.batch_shape))(mdp, *args)
