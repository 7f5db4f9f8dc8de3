"""Beliefs: the distribution of the state, given what was done and seen."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling import sharding
from jaxmdp.core.scheduling.gate import if_needed
from jaxmdp.core.transitions.sampling import entry
from jaxmdp.inputs import in_range
from jaxmdp.pomdp import forward
from jaxmdp.pomdp.model import POMDP, as_beliefs, known_available, require_pomdp, shaped_beliefs
from jaxmdp.probabilities import normalize


class Filtered(NamedTuple):
    """What a history says about the state.

    Attributes:
        beliefs: The start belief, and the belief after each step. NaN from the first observation
            that is impossible.
        log_likelihood: The log probability of the observations given the actions, or `-inf`.
    """

    beliefs: Float[Array, "*runs T+1 S"]
    log_likelihood: Float[Array, "*runs"]

    @property
    def possible(self) -> Bool[Array, "*runs"]:
        """Whether the model can give these observations."""
        return self.log_likelihood > -jnp.inf


def update_belief(
    pomdp: POMDP, belief: Any, action: Any, observation: Any
) -> tuple[Float[Array, "*runs S"], Float[Array, "*runs"]]:
    """The belief after taking `action` and seeing `observation`, and the chance of seeing that.

    An impossible observation has probability 0, and gives a belief of NaN. The arguments may have
    leading axes, which broadcast together with the model's batch axes.
    """
    return _checked_run(pomdp, belief, action, observation, one_step=True)


def filter_history(
    pomdp: POMDP, actions: Any, observations: Any, *, belief: Any = None
) -> Filtered:
    """The belief at each step of a history, and its log-likelihood. Both are differentiable.

    Args:
        pomdp: A model or a batch of them.
        actions: `[T]` integers, or None for a model with one action.
        observations: `[T]`, what was seen after each action. Leading axes, of these and of the
            other arguments, broadcast together with the model's batch axes.
        belief: `[S]`, the belief before the first action. By default `pomdp.mdp.initial`.
    """
    return Filtered(*_checked_run(pomdp, belief, actions, observations, one_step=False))


def _checked_run(
    pomdp: POMDP, belief: Any, actions: Any, observations: Any, one_step: bool
) -> tuple[Array, Array]:
    require_pomdp(pomdp)
    if actions is None and pomdp.num_actions > 1:
        raise ValueError(f"This model has {pomdp.num_actions} actions, so it needs those taken.")
    actions = 0 if actions is None else actions
    taken, seen = inputs.integers("actions", actions), inputs.integers("observations", observations)
    if not one_step and not seen.ndim:
        raise ValueError("observations is a single number, but must have a time axis.")
    size, time = pomdp.num_states, () if one_step else seen.shape[-1:]
    start = pomdp.mdp.initial if belief is None else shaped_beliefs(belief, size, pomdp.dtype)
    last = None if one_step else -1
    leading = {"actions": taken.shape[:last], "observations": seen.shape[:last]}
    runs = _runs(pomdp.batch_shape, belief=start.shape[:-1], **leading)
    inputs.require_broadcasts("actions", taken, runs + time)
    require_room("beliefs", (*runs, sum(time) + 1, size), pomdp.dtype)
    result, good = _filter_batch(pomdp, start, taken, seen, runs, time)
    if 0 in runs + time or inputs.in_doubt(good):
        if belief is not None:
            as_beliefs(start, size, pomdp.dtype)
        inputs.bounded("actions", actions, 0, pomdp.num_actions - 1)
        inputs.bounded("observations", observations, 0, pomdp.num_observations - 1)
        _require_available(pomdp, taken, runs, time)
    return result


def _runs(batch: inputs.Shape, **leading: inputs.Shape) -> inputs.Shape:
    """The leading axes of the results, which end with the batch axes."""
    try:
        runs = np.broadcast_shapes(batch, *leading.values())
        if runs[len(runs) - len(batch) :] == batch:
            return runs
    except ValueError:
        pass
    given = ", ".join(f"{name} {shape}" for name, shape in leading.items())
    raise ValueError(f"The leading axes of {given} must broadcast, and end with the batch {batch}.")


def _require_available(pomdp: POMDP, actions: Any, runs: inputs.Shape, time: inputs.Shape) -> None:
    available = known_available(pomdp.mdp, True)
    if available.all() or inputs.is_traced(actions):
        return
    actions = np.broadcast_to(inputs.on_host(actions), runs + time)
    members = np.indices(pomdp.batch_shape + time, sparse=True)[: len(pomdp.batch_shape)]
    if (index := inputs.first(~available[(*members, actions)])) is not None:
        name = inputs.subscript("actions", index)
        raise ValueError(f"{name} is {actions[index]}, which is not available.")


@functools.partial(jax.jit, static_argnums=(4, 5))
def _filter_batch(
    pomdp: POMDP, belief: Array, actions: Array, seen: Array, runs: inputs.Shape, time: inputs.Shape
) -> tuple[tuple[Array, Array], Bool[Array, ""]]:
    """Also says if all the inputs were good. With no `time` axis, this is `update_belief`."""
    outer = runs[: len(runs) - len(pomdp.batch_shape)]

    def flat(array: Array, last: inputs.Shape) -> Array:
        shape = math.prod(outer), *pomdp.batch_shape, math.prod(last)
        return jnp.broadcast_to(array, runs + last).reshape(shape)

    def run(pomdp: POMDP, *histories: Array) -> list[Array]:
        function = _one_model
        for _ in pomdp.batch_shape:
            function = jax.vmap(function, (0, 1, 1, 1), 1)
        found = function(pomdp, *map(flat, histories, (belief.shape[-1:], time, time), strict=True))
        return [x.reshape(outer + x.shape[1:]) for x in found]

    beliefs, log_likelihood, good = sharding.mapped(run, 0, pomdp, belief, actions, seen)
    if time:
        return (beliefs, log_likelihood), good.all()
    return (beliefs[..., -1, :], jnp.exp(log_likelihood)), good.all()


def _one_model(
    pomdp: POMDP, start: Float[Array, "N S"], actions: Int[Array, "N T"], seen: Int[Array, "N T"]
) -> tuple[Array, Array, Bool[Array, "N"]]:
    start, good = normalize(start)
    taken, known_actions = in_range(actions, pomdp.num_actions)
    safe, known = in_range(seen, pomdp.num_observations)
    known &= known_actions
    good &= if_needed(
        ~(known.all() & pomdp.available.all()),
        lambda: (known & entry(pomdp.available, taken)).all(1),
        jnp.ones_like(good),
    )
    histories = forward.Histories(start, taken, safe, pomdp._valid & good)
    return *forward.run(pomdp, histories), good
