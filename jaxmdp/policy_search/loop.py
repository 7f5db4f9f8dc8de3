"""The search as users see it: a start, a step, and the loop over that step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.successors import probabilities
from jaxmdp.evaluation import as_temperature
from jaxmdp.model import MDP, require_model
from jaxmdp.policy_search.method import Method, anywhere
from jaxmdp.policy_search.progress import scan_with_bar
from jaxmdp.summary import summary


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The end of a policy search. If the policy is `shared`, only `policy` has batch axes.

    Attributes:
        params: What the optimiser moved: the logits, unless they are a function or `projected`.
        logits: The logits after the last step.
        policy: Their softmax.
        history: The objective before each step, entropy included.
    """

    params: Any
    logits: Float[Array, "*batch S A"]
    policy: Float[Array, "*batch S A"]
    history: Float[Array, "*batch steps"]

    def __repr__(self) -> str:
        return summary(self, ("policy", "history"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchState:
    """A policy search between steps. It remembers the options that it was started with.

    Attributes:
        params: What the optimiser moves.
        policy: The policy that they give.
        optimizer_state: The optimiser's own state.
    """

    params: Any
    policy: Float[Array, "*batch S A"]
    optimizer_state: optax.OptState
    _method: Method = dataclasses.field(metadata={"static": True}, repr=False)


def optimize_policy(
    mdp: MDP,
    optimizer: optax.GradientTransformation,
    steps: int = 500,
    *,
    logits: Any = None,
    params: Any = None,
    temperature: Any = 0.0,
    natural: bool = False,
    projected: bool = False,
    average: bool = False,
    shared: bool = False,
    progress: bool = False,
) -> SearchResult:
    """Raises a policy's `expected_return`, or lowers its cost, with exact gradients.

    The loop is compiled once for each optimiser object, and is differentiable as a whole.

    Args:
        mdp: A model or a batch of them.
        optimizer: Any optax optimiser.
        steps: The number of updates.
        logits: `[S, A]` starting logits, by default uniform, or a function of `params` to logits.
        params: That function's starting parameters, after the model's batch axes unless `shared`.
        temperature: The weight of an entropy bonus at every step.
        natural: Follows the advantages, unscaled. With `optax.sgd` this is policy mirror descent.
        projected: Moves the probabilities themselves, and projects them back after each step.
        average: Raises the long-run reward per step from `mdp.initial`, whatever the discount.
        shared: Trains one policy on the batch's mean objective. Otherwise every member has its own
            policy and optimiser state.
        progress: Shows a progress bar, which needs tqdm.
    """
    method, params = _prepare(mdp, optimizer, logits, params, natural, projected, average, shared)
    steps = inputs.count("steps", steps, minimum=0)
    require_room("history", (*_learners(method, mdp), steps), mdp.dtype)
    temperature = _as_temperature(method, mdp, temperature)
    return _search(method, optimizer, steps, bool(progress), mdp, params, temperature)


def start_search(
    mdp: MDP,
    optimizer: optax.GradientTransformation,
    *,
    logits: Any = None,
    params: Any = None,
    natural: bool = False,
    projected: bool = False,
    average: bool = False,
    shared: bool = False,
) -> SearchState:
    """The state before the first `search_step`. The options are those of `optimize_policy`."""
    method, params = _prepare(mdp, optimizer, logits, params, natural, projected, average, shared)
    return _start(method, optimizer, mdp, params)


def search_step(
    mdp: MDP, optimizer: optax.GradientTransformation, state: SearchState, *, temperature: Any = 0.0
) -> tuple[SearchState, Float[Array, "*batch"]]:
    """One step of `optimize_policy`: the next state, and the objective before the step.

    The model's values and the temperature may change from step to step.
    """
    require_model(mdp)
    _require_optimizer(optimizer)
    if not isinstance(state, SearchState):
        raise TypeError(f"state is a {type(state).__name__}, but must come from start_search.")
    shape = (*_learners(state._method, mdp), mdp.num_states, mdp.num_actions)
    if state.policy.shape[-2 if state._method.shared else 0 :] != shape:
        raise ValueError(f"state has a policy of shape {state.policy.shape}, but mdp is {mdp}.")
    return _step(optimizer, mdp, state, _as_temperature(state._method, mdp, temperature))


def _learners(method: Method, mdp: MDP) -> inputs.Shape:
    """The batch axes along which the parameters differ."""
    return () if method.shared else mdp.batch_shape


def _each(method: Method, mdp: MDP, function: Callable[..., Any]) -> Callable[..., Any]:
    return over_batch(function, len(_learners(method, mdp)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(
    method: Method, optimizer: optax.GradientTransformation, mdp: MDP, params: Any
) -> SearchState:
    def one(mdp: MDP, params: Any) -> SearchState:
        if method.network is None:
            # Ignored entries must not reach optimisers that look at the parameters' norm.
            params = jnp.where(anywhere(mdp, mdp._used) | jnp.isfinite(params), params, 0)
        if method.projected:
            params = jax.nn.softmax(jnp.where(anywhere(mdp, mdp.available), params, -jnp.inf))
        return SearchState(params, method.policy(mdp, params), optimizer.init(params), method)

    return _each(method, mdp, one)(mdp, params)


@functools.partial(jax.jit, static_argnums=0)
def _step(
    optimizer: optax.GradientTransformation, mdp: MDP, state: SearchState, temperature: Array | None
) -> tuple[SearchState, Array]:
    method = state._method
    update = _each(method, mdp, functools.partial(method.update, optimizer))
    params, optimizer_state, value = update(mdp, state.params, state.optimizer_state, temperature)
    policy = _each(method, mdp, method.policy)(mdp, params)
    return SearchState(params, policy, optimizer_state, method), value


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _search(
    method: Method,
    optimizer: optax.GradientTransformation,
    steps: int,
    progress: bool,
    mdp: MDP,
    params: Any,
    temperature: Array | None,
) -> SearchResult:
    update = _each(method, mdp, functools.partial(method.update, optimizer))

    # This is `_step` without the policy, which only the end needs.
    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Array]:
        params, optimizer_state, value = update(mdp, *carry, temperature)
        return (params, optimizer_state), value

    start = _start(method, optimizer, mdp, params)
    carry = varying_like((start.params, start.optimizer_state), mdp, temperature)
    if progress and steps:
        work = probabilities(mdp.transition).size
        (params, _), history = scan_with_bar(step, carry, steps, work)
    else:
        (params, _), history = lax.scan(step, carry, length=steps)
    logits = _each(method, mdp, method.logits)(params)
    policy = _each(method, mdp, method.policy)(mdp, params)
    return SearchResult(params, logits, policy, jnp.moveaxis(history, 0, -1))


def _require_optimizer(optimizer: object) -> None:
    if not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer is {optimizer!r}, but must be built, as in optax.adam(0.1).")


def _prepare(
    mdp: MDP, optimizer: object, logits: Any, params: Any, *flags: bool
) -> tuple[Method, Any]:
    """Checks the options, and gives the method and its starting logits or parameters."""
    require_model(mdp)
    _require_optimizer(optimizer)
    method = Method(logits if callable(logits) else None, *map(bool, flags))
    if callable(logits) == (params is None):
        raise ValueError("Pass params if, and only if, logits is a function of them.")
    if not callable(logits):
        return method, _as_logits(method, mdp, logits)
    if method.natural or method.projected:
        raise ValueError("natural and projected need a table of logits, not a function.")
    return method, _as_params(_learners(method, mdp), params)


def _as_logits(method: Method, mdp: MDP, logits: Any) -> Array:
    shape = mdp.num_states, mdp.num_actions
    logits = inputs.numbers("logits", np.zeros(shape) if logits is None else logits)
    logits = inputs.with_batch("logits", logits, _learners(method, mdp), shape)
    logits = inputs.on_device("logits", logits, mdp.dtype)
    with jax.ensure_compile_time_eval():
        used = anywhere(mdp, mdp._used) if method.shared else mdp._used
        if method.projected:  # may start with probabilities of 0
            used &= ~jnp.isneginf(logits) | ~(used & jnp.isfinite(logits)).any(-1, keepdims=True)
        inputs.bounded("logits", jnp.where(used, logits, 0))
    return logits


def _as_params(batch: inputs.Shape, params: Any) -> Any:
    def checked(path: Any, leaf: Any) -> Array:
        name = f"params{jax.tree_util.keystr(path)}"
        leaf = inputs.bounded(name, leaf)
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"{name} has shape {leaf.shape}, but must start with the model's batch axes, "
                f"{batch}. To train one policy on all the models, pass shared=True."
            )
        return inputs.on_device(name, leaf, inputs.float_type(leaf))

    return jax.tree.map_with_path(checked, params)


def _as_temperature(method: Method, mdp: MDP, temperature: Any) -> Array | None:
    temperature = as_temperature(mdp, temperature)
    if method.projected and temperature is not None:
        raise ValueError(
            "projected takes no temperature, as entropy has no gradient at a probability of 0."
        )
    return temperature
