"""The iteration in rounds, with a progress bar drawn between them.

A kernel cannot report for itself, as it sees only a group of the batch, on one of the devices.
"""

import functools
import typing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core.bars import bar_class
from jaxmdp.core.iteration import choice, methods
from jaxmdp.core.iteration.choice import Method
from jaxmdp.core.iteration.greedy import Greedy
from jaxmdp.core.iteration.methods import Progress
from jaxmdp.core.process import Discounting, Process, Rewards
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.gate import largest_of_members
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.transitions import Transitions

# A round ends a step early and starts with cheap sweeps, so they have to grow longer.
_GROWTH = 3


def run(
    process: Process,
    greedy: Greedy,
    rtol: Float[Array, ""],
    limit: Int[Array, ""],
    warm_start: Float[Array, "S"] | None,
    method: Method,
) -> Progress:
    """Iterates on one model as `choice.run` would. Not for differentiating."""
    advance = functools.partial(_KERNELS[method], *process, greedy, rtol)
    start, show = advance(limit, warm_start), _bar()

    def one_round(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        state, reached, _ = carry
        reached += jnp.minimum(1 + reached // _GROWTH, largest_of_members(limit) - reached)
        state = advance(jnp.minimum(reached, limit), state)
        error, tolerance = state.estimate.error, state.estimate.tolerance
        going = (error > tolerance) & (state.iterations >= reached) & (reached < limit)
        # The error shrinks about geometrically, so digits measure the work that is left.
        left = jnp.log(error / tolerance) / jnp.log(start.estimate.error / tolerance)
        left = jnp.where(going, jnp.nan_to_num(left, nan=1).clip(0, 1), 0)
        news = jax.tree.map(largest_of_members, (going, left, state.iterations))
        _once(lambda: jax.debug.callback(show, *news))
        return state, reached, news[0]

    carry = start, jnp.int32(1), jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[2], one_round, varying_like(carry))[0]


def _advance(
    transitions: Transitions,
    rewards: Rewards,
    discounting: Discounting,
    greedy: Greedy,
    rtol: Array,
    limit: Array,
    start: Progress | Array | None,
    *,
    num_lanes: int,
    method: Method,
) -> Progress:
    """Carries on from a `Progress`, or makes the first one."""
    problem = transitions, rewards, discounting, num_lanes, rtol, limit
    if not isinstance(start, Progress):
        return methods.begin(*problem, start, greedy)[1]
    loop, _ = methods.begin(*problem, None, greedy)
    active = loop.unfinished(start.estimate, start.iterations)
    return choice.run(loop, start._replace(active=active), method)


_KERNELS = {
    method: scheduled(functools.partial(_advance, method=method), sweeps=True, by_state=True)
    for method in typing.get_args(Method)
}


def _once(report: Callable[[], None]) -> None:
    """Inside `shard_map`, only the first device reports."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes:
        lax.cond(lax.axis_index(axes) == 0, report, lambda: None)
    else:
        report()


def _bar() -> Callable[..., None]:
    tqdm = bar_class()
    bar: Any = None

    def show(going: Array, left: Array, iterations: Array) -> None:
        nonlocal bar
        # Every run of the compiled loop calls this same function.
        if bar is None:
            bar = tqdm(total=100, bar_format="{l_bar}{bar}| [{elapsed}{postfix}]")
        bar.n = max(bar.n, int(100 * (1 - float(left))))
        bar.set_postfix(iterations=str(int(iterations)))
        if not going:
            bar.close()
            bar = None

    return show
