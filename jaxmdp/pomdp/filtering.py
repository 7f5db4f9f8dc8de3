"""Beliefs: the distribution of the state, given what was done and seen."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.scheduling.gate import for_any_member
from jaxmdp.core.transitions.prediction import Predictor, safe_log
from jaxmdp.core.transitions.sampling import entry
from jaxmdp.inputs import in_range, indices, nan_unless
from jaxmdp.pomdp.model import POMDP, as_beliefs, known_available, moves, require_pomdp
from jaxmdp.probabilities import normalize

# A group whose width does not divide the histories would cost a copy of all the beliefs.
_GROUP_WIDTHS = range(250, 31, -1)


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
    action = None if action is None else inputs.numbers("action", action)[..., None]
    observation = inputs.numbers("observation", observation)[..., None]
    return _last(filter_history(pomdp, action, observation, belief=belief))


@jax.jit
def _last(filtered: Filtered) -> tuple[Array, Array]:
    return filtered.beliefs[..., -1, :], jnp.exp(filtered.log_likelihood)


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
    require_pomdp(pomdp)
    if actions is None and pomdp.num_actions > 1:
        raise ValueError(f"This model has {pomdp.num_actions} actions, so it needs those taken.")
    actions = inputs.numbers("actions", 0 if actions is None else actions)
    observations = inputs.numbers("observations", observations)
    if not observations.ndim:
        raise ValueError("observations is a single number, but must have a time axis.")
    size, batch, steps = pomdp.num_states, pomdp.batch_shape, observations.shape[-1]
    belief = pomdp.mdp.initial if belief is None else as_beliefs(belief, size, pomdp.dtype)
    leading = {"actions": actions.shape[:-1], "observations": observations.shape[:-1]}
    runs = _runs(batch, belief=belief.shape[:-1], **leading)
    require_room("beliefs", (*runs, steps + 1, size), pomdp.dtype)
    actions = indices("actions", actions, pomdp.num_actions, (*runs, steps))
    observations = indices("observations", observations, pomdp.num_observations, (*runs, steps))
    _require_available(pomdp, actions)
    return _filter_batch(pomdp, belief, actions, observations)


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


def _require_available(pomdp: POMDP, actions: Array) -> None:
    available = known_available(pomdp.mdp, True)
    if available.all() or inputs.is_traced(actions):
        return
    members = np.indices((*pomdp.batch_shape, 1), sparse=True)[:-1]
    if (index := inputs.first(~available[(*members, np.asarray(actions))])) is not None:
        name = inputs.subscript("actions", index)
        raise ValueError(f"{name} is {np.asarray(actions)[index]}, which is not available.")


@jax.jit
def _filter_batch(pomdp: POMDP, belief: Array, actions: Array, observations: Array) -> Filtered:
    runs, rank = actions.shape[:-1], len(pomdp.batch_shape)
    outer = runs[: len(runs) - rank]

    def flat(array: Array) -> Array:
        return lax.collapse(array[None], 0, len(outer) + 1)

    function = _in_groups
    for _ in range(rank):
        function = jax.vmap(function, (0, 1, 1, 1), 1)
    belief = jnp.broadcast_to(belief, (*runs, pomdp.num_states))
    filtered = function(pomdp, *map(flat, (belief, actions, observations)))
    return jax.tree.map(lambda array: array.reshape(outer + array.shape[1:]), filtered)


def _in_groups(pomdp: POMDP, *histories: Array) -> Filtered:
    """Filters one model's histories. On a CPU, a small model's go in groups that stay in cache."""
    count = len(histories[0])
    whole = functools.partial(_filter, pomdp, Sensor.of(pomdp))
    widths = [width for width in _GROUP_WIDTHS if count % width == 0 and count > width]
    if not widths or pomdp.num_states > lanes.SHORT_AXIS:
        return whole(*histories)

    def grouped(*histories: Array) -> Filtered:
        groups = [array.reshape(-1, widths[0], array.shape[1]) for array in histories]
        filtered = lax.map(lambda group: whole(*group), groups)
        return jax.tree.map(lambda array: lax.collapse(array, 0, 2), filtered)

    return lax.platform_dependent(*histories, cpu=grouped, default=whole)


def _filter(
    pomdp: POMDP,
    sensor: "Sensor",
    start: Float[Array, "L S"],
    actions: Int[Array, "L T"],
    observations: Int[Array, "L T"],
) -> Filtered:
    start, good = normalize(start)
    actions, known_actions = in_range(actions, pomdp.num_actions)
    observations, known = in_range(observations, pomdp.num_observations)
    known &= known_actions & entry(pomdp.available, actions)
    spoiled = nan_unless(pomdp._valid & good & known.all(1))
    steps = actions.T, observations.T

    def scaled(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[Any, Any]:
        belief, faint = carry
        new, probability = sensor.update(belief, *step)
        return (new, faint | _faint(belief)), (new, safe_log(probability))

    def logarithmic(_: object) -> tuple[Array, Array]:
        sensor = Sensor.of(pomdp)  # made here, its tables cost nothing unless this runs

        def update(log_belief: Array, step: tuple[Array, Array]) -> tuple[Array, Any]:
            log_belief, log_probability = sensor.update_logarithms(log_belief, *step)
            return log_belief, (jnp.exp(log_belief), log_probability)

        return lax.scan(update, safe_log(start.T), steps)[1]

    # Later evidence can bring back a state whose probability was too small for a float.
    (_, faint), results = lax.scan(scaled, (start.T, jnp.zeros_like(good)), steps)
    beliefs, terms = lax.cond(
        for_any_member(faint.any()),
        logarithmic,
        lambda results: results,
        results,
    )
    beliefs = jnp.where(jnp.isneginf(terms)[:, None], jnp.nan, beliefs)
    beliefs = jnp.concatenate([start.T[None], beliefs]) * spoiled[None, None]
    return Filtered(lanes.to_batch(beliefs), terms.sum(0) * spoiled)


def _faint(belief: Float[Array, "S L"]) -> Bool[Array, "L"]:
    """Whether a probability could underflow in one step, short of the model's own being tiny."""
    return lanes.largest((belief > 0) & (belief < float(jnp.finfo(belief.dtype).tiny) ** 0.5), 0)


class Sensor(NamedTuple):
    """Bayes' rule for one model, over lanes. After an impossible observation, beliefs are 0."""

    predictor: Predictor
    likelihood: Float[Array, "A O S"]

    @classmethod
    def of(cls, pomdp: POMDP) -> "Sensor":
        return cls(Predictor.of(moves(pomdp)), pomdp.observation.swapaxes(1, 2))

    def update(
        self, belief: Float[Array, "S L"], action: Int[Array, "L"], seen: Int[Array, "L"]
    ) -> tuple[Float[Array, "S L"], Float[Array, "L"]]:
        joint = self.predictor.after(belief, action) * self._chances(action, seen)
        return conditioned(lanes.stored(joint))

    def update_logarithms(self, belief: Array, action: Array, seen: Array) -> tuple[Array, Array]:
        joint = self.predictor.log_after(belief, action) + safe_log(self._chances(action, seen))
        peak = lax.stop_gradient(jnp.where(jnp.isneginf(joint).all(0), 0, joint.max(0)))
        total = safe_log(jnp.exp(joint - peak[None]).sum(0)) + peak
        return joint - jnp.where(jnp.isneginf(total), 0, total)[None], total

    def _chances(self, action: Int[Array, "L"], seen: Int[Array, "L"]) -> Float[Array, "S L"]:
        rows, index = lax.collapse(self.likelihood, 0, 2), action * self.likelihood.shape[1] + seen
        if len(rows) <= lanes.SHORT_AXIS:
            return lanes.under(index[None], rows.T[..., None])
        return entry(rows, index).T

    def outcomes(self, beliefs: Float[Array, "N S"]) -> Float[Array, "N A O S"]:
        """The chance of each observation and next state, after each action."""
        return self.predictor.after_each(beliefs)[:, :, None] * self.likelihood[None]


def conditioned(joint: Array, axis: int = 0) -> tuple[Array, Array]:
    """Joint probabilities divided by their sum along `axis`, or 0 if that is 0, and the sum."""
    total = lanes.total(joint, axis)
    return joint / jnp.expand_dims(jnp.where(total > 0, total, 1), axis), total
