"""The forward algorithm for many histories of one model, in the order that suits its size."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.products import dot
from jaxmdp.core.rules import keeping_rule
from jaxmdp.core.scheduling.gate import for_any_member
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.successors import Successors
from jaxmdp.core.transitions.prediction import MAX_GATHERED_STATES, safe_log
from jaxmdp.core.transitions.sampling import entry
from jaxmdp.inputs import nan_unless
from jaxmdp.pomdp.bayes import Sensor, row_totals
from jaxmdp.pomdp.model import POMDP

# A group whose width does not divide the histories would cost a copy of all the beliefs.
_GROUP_WIDTHS = range(250, 31, -1)
# Queues pay from this many states, and are served in multiples of this many histories.
_MIN_QUEUED_STATES, _QUEUE_WIDTH = 256, 16


class Histories(NamedTuple):
    start: Float[Array, "N S"]
    actions: Int[Array, "N T"]
    observations: Int[Array, "N T"]
    valid: Array


Steps = tuple[Array, Array]  # beliefs and a term for each, with the time first or second
Result = tuple[Float[Array, "N T+1 S"], Float[Array, "N"]]


def run(pomdp: POMDP, histories: Histories) -> Result:
    """The beliefs and log-likelihoods. A CPU takes a small model's in groups that stay in cache."""
    (count, size), num_actions = histories.start.shape, pomdp.num_actions
    sensor = Sensor.of(pomdp).for_updates(histories.actions.size)
    together = functools.partial(_filter, _in_step, 0, pomdp, sensor)
    widths = [width for width in _GROUP_WIDTHS if count % width == 0 and count > width]

    def in_groups(histories: Histories) -> Result:
        groups = jax.tree.map(
            lambda x: x.reshape(count // widths[0], widths[0], *x.shape[1:]), histories
        )
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), lax.map(together, groups))

    if size <= MAX_GATHERED_STATES and widths:
        return lax.platform_dependent(histories, cpu=in_groups, default=together)
    dense = not isinstance(sensor.transition, Successors) and size >= _MIN_QUEUED_STATES
    if dense and 1 < num_actions <= lanes.SHORT_AXIS and count >= 2 * _QUEUE_WIDTH:
        return _filter(keeping_rule(_queued_on_a_cpu), 1, pomdp, sensor, histories)
    return together(histories)


def _filter(
    method: Callable[..., Steps], time_axis: int, pomdp: POMDP, sensor: Sensor, histories: Histories
) -> Result:
    def by_logarithms(_: Steps) -> Steps:
        update = Sensor.of(pomdp).update_logarithms  # made here, it costs nothing unless this runs
        log_beliefs, terms = _scan(update, histories._replace(start=safe_log(histories.start)), 0)
        beliefs = lanes.row_major(jnp.exp(log_beliefs).swapaxes(0, time_axis))
        return beliefs, terms.swapaxes(0, time_axis)

    beliefs, chances = method(sensor, histories)
    lost = for_any_member(chances.min(initial=0) < 0)
    beliefs, terms = lanes.when(lost, by_logarithms, (beliefs, safe_log(chances)))
    spoiled, impossible = nan_unless(histories.valid), jnp.isneginf(terms)
    beliefs += lanes.stored(jnp.where(impossible, jnp.nan, jnp.zeros_like(terms)))[..., None]
    return beliefs.swapaxes(time_axis, 1) * spoiled[:, None, None], terms.sum(time_axis) * spoiled


def _flagged(chance: Float[Array, "N"], belief: Float[Array, "N S"]) -> Float[Array, "N"]:
    """The chance of a step from `belief`, or -1 if that step may have lost a state to underflow.

    Later evidence can bring back a state whose probability is too small for a float.
    """
    faint = (belief > 0) & (belief < float(jnp.finfo(belief.dtype).tiny) ** 0.5)
    return jnp.where(row_totals(faint.astype(belief.dtype)) > 0, -1, chance)


def _scan(update: Callable[..., Any], histories: Histories, first: float) -> Steps:
    """The start and the belief after each step, and the term that each came with."""
    start, actions, observations, _ = histories
    steps = actions.shape[1]

    def step(last: tuple[Array, Array], time: Array | int) -> tuple[Any, Any]:
        now = (lax.dynamic_index_in_dim(x, time, 1, False) for x in (actions, observations))
        return update(last[0], *now), last

    begun = varying_like((start, jnp.full_like(start[:, 0], first)), histories)
    if steps <= 1:
        stages = [begun, step(begun, 0)[0]] if steps else [begun]
        return jax.tree.map(lambda *x: jnp.stack(x), *stages)
    # One step too many, which repeats the last, costs less than joining the start to the rest.
    return lax.scan(step, begun, jnp.arange(steps + 1))[1]


def _in_step(sensor: Sensor, histories: Histories) -> Steps:
    def update(belief: Array, action: Array, seen: Array) -> tuple[Array, Array]:
        new, chance = sensor.update(belief, action, seen)
        return new, _flagged(chance, belief)

    return _scan(update, histories, 1)


def _queued(sensor: Sensor, histories: Histories) -> Steps:
    """Histories wait for their action's turn, so no product is thrown away. Time comes second."""
    start, actions, observations, _ = histories
    (count, steps), num_actions = actions.shape, len(sensor.likelihood)
    width = _QUEUE_WIDTH * max(1, count // (num_actions * _QUEUE_WIDTH))
    assert not isinstance(sensor.transition, Successors)
    matrices = lanes.stored([sensor.transition[:, action].T for action in range(num_actions)])
    products = [functools.partial(dot, matrix, axes=(1, 1)) for matrix in matrices]
    everyone = jnp.arange(count, dtype=jnp.int32)
    actions, observations = (jnp.pad(x, ((0, 0), (0, 1))) for x in (actions, observations))

    def serve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        beliefs, chances, done = carry
        wanted = entry(actions, everyone, done)[None] == everyone[:num_actions, None]
        # Serving those that are furthest behind keeps the queues full to the end.
        behind = jnp.where(wanted, steps - done[None], 0).astype(jnp.float32)
        action = lax.argmax(behind.sum(1), 0, jnp.int32)
        behind, chosen = lax.top_k(entry(behind, action), width)
        time = entry(done, chosen)
        old, seen = entry(beliefs, chosen, time), entry(observations, chosen, time)
        expected = lax.switch(action, products, old).T
        belief, chance = lanes.stored(sensor.observe(expected, jnp.full_like(seen, action), seen))
        chosen = jnp.where(behind > 0, chosen, count)
        return (
            beliefs.at[chosen, time + 1].set(belief, mode="drop"),
            chances.at[chosen, time + 1].set(_flagged(chance, old), mode="drop"),
            done.at[chosen].add(1, mode="drop"),
        )

    beliefs = jnp.broadcast_to(start[:, None], (count, steps + 1, start.shape[1]))
    carry = varying_like((beliefs, jnp.ones_like(beliefs[..., 0]), 0 * everyone), sensor, histories)
    beliefs, chances, _ = lax.while_loop(lambda carry: (carry[2] < steps).any(), serve, carry)
    return lanes.row_major(beliefs), chances


def _unqueued(sensor: Sensor, histories: Histories) -> Steps:
    """The results of `_queued`, in a way that suits a GPU and can be differentiated."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), _in_step(sensor, histories))


@jax.custom_jvp
def _queued_on_a_cpu(sensor: Sensor, histories: Histories) -> Steps:
    return lax.platform_dependent(sensor, histories, cpu=_queued, default=_unqueued)


_queued_on_a_cpu.defjvp(functools.partial(jax.jvp, _unqueued))
