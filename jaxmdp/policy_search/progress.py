"""A progress bar that a compiled loop can drive."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxmdp.core.bars import bar_class

_MAX_REPORTS = 100
# Work is counted in transition probabilities read. On a CPU a report costs about 1% of this much.
_WORK_PER_REPORT = 4e7
# The work that a step costs however small the model is.
_WORK_PER_STEP = 5e3


def scan_with_bar[T](
    step: Callable[[T, None], tuple[T, Array]], start: T, steps: int, work: int
) -> tuple[T, Float[Array, "steps ..."]]:
    """`lax.scan` of a step that does `work` and gives an objective, which the bar shows.

    Reports come between inner loops, so each step is compiled as it would be without them.
    """
    show = _bar(steps)
    least = math.ceil(max(steps / _MAX_REPORTS, _WORK_PER_REPORT / (work + _WORK_PER_STEP)))
    # Steps left over need a loop of their own, which doubles the time to compile.
    interval = min(range(least, 2 * least + 1), key=lambda interval: steps % interval)
    count, left_over = divmod(steps, interval)

    def run(length: int, carry: T, done: Array | int) -> tuple[T, Array]:
        carry, history = lax.scan(step, carry, length=length)
        jax.debug.callback(show, done, _mean(lax.stop_gradient(history[-1])))
        return carry, history

    carry, parts = start, []
    if count:
        ends = interval * jnp.arange(1, count + 1)
        carry, history = lax.scan(functools.partial(run, interval), carry, ends)
        parts.append(lax.collapse(history, 0, 2))
    if left_over:
        carry, history = run(left_over, carry, steps)
        parts.append(history)
    return carry, jnp.concatenate(parts)


def _bar(steps: int) -> Callable[[Array, Array], None]:
    tqdm = bar_class()
    bar: Any = None

    def show(done: Array, objective: Array) -> None:
        nonlocal bar
        # Every run of the compiled loop calls this same function.
        if bar is None or int(done) <= bar.n:
            bar = tqdm(total=steps, initial=int(done), unit="step")
        bar.set_postfix(objective=float(objective), refresh=False)
        bar.update(int(done) - bar.n)
        if bar.n == steps:
            bar.close()

    return show


@custom_vmap
def _mean(values: Array) -> Array:
    """The mean, also over mapped axes, for each of whose entries a callback would be made."""
    return values.mean()


@_mean.def_vmap
def _mean_mapped(size: int, mapped: Any, values: Array) -> tuple[Array, bool]:
    return _mean(values), False
