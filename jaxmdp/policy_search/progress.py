"""A progress bar that a compiled loop can drive."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

_MAX_REPORTS = 100
# Work is counted in transition probabilities read. A report costs under 1% of this much on a CPU.
_WORK_PER_REPORT = 2e7
# The work that a step costs however small the model is.
_WORK_PER_STEP = 5e3


def reporter(steps: int, work: int) -> Callable[[Int[Array, ""], Float[Array, "..."]], None]:
    """A function for a loop to call after each step, with the steps done and the objective."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install 'jaxmdp[progress]'.") from None
    interval = math.ceil(max(steps / _MAX_REPORTS, _WORK_PER_REPORT / (work + _WORK_PER_STEP)))
    bar: Any = None

    def show(done: Array, objective: Array) -> None:
        nonlocal bar
        # Every run of the compiled loop calls this same function.
        if done == 1 or bar is None:
            bar = tqdm(total=steps, unit="step")
        bar.set_postfix(objective=float(objective), refresh=False)
        bar.update(int(done) - bar.n)
        if done == steps:
            bar.close()

    def report(done: Array, objective: Array) -> None:
        due = (done == 1) | (done % interval == 0) | (done == steps)
        objective = lax.stop_gradient(objective)
        lax.cond(due, lambda: jax.debug.callback(show, done, _mean(objective)), lambda: None)

    return report


@custom_vmap
def _mean(values: Array) -> Array:
    """The mean, also over mapped axes, for each of whose entries a callback would be made."""
    return values.mean()


@_mean.def_vmap
def _mean_mapped(size: int, mapped: Any, values: Array) -> tuple[Array, bool]:
    return _mean(values), False
