"""Stationary distributions."""

from collections.abc import Callable

import jax
import numpy as np

from benchmarks import peers, plain
from benchmarks.timing import Contender
from benchmarks.workloads import SAMPLE, Row, Settings, halved, keys
from jaxmdp import chains, problems
from tests import reference


def stationary(settings: Settings, size: int, states: int, slow: bool = False) -> Row:
    """Rows are full. A `slow` chain is two halves that are seldom left."""
    size *= settings.scale if size > 1 else 1
    states = round(states * settings.scale**0.5) if size == 1 else states
    rows = problems.dirichlet(keys(size), states, 1).transition
    matrices = (halved(rows, 1e-3) if slow else rows).reshape(size, states, states)
    sample = reference.distribution(np.float64(matrices[:SAMPLE]))
    by_hand = jax.jit(jax.vmap(plain.stationary))
    others = [Contender("plain JAX", lambda: by_hand(matrices))]
    if peers.installed("quantecon"):
        from quantecon import MarkovChain

        # A chain caches its answer, so each run needs new ones. Making them is not timed.
        fresh: list[MarkovChain] = []

        def prepare() -> None:
            fresh[:] = map(MarkovChain, sample)

        def run() -> list[np.ndarray]:
            return [chain.stationary_distributions[0] for chain in fresh]

        others.append(Contender("quantecon", run, scale=size / len(sample), prepare=prepare))
    ours = Contender("stationary_distribution", lambda: chains.stationary_distribution(matrices))
    title = f"stationary: {size:,} x {states:,}{', slow mixing' * slow}"
    return Row(title, [ours], others, [plain.stationary(matrix, np) for matrix in sample])


ROWS: dict[str, Callable[[Settings], Row]] = {
    "stationary/8": lambda settings: stationary(settings, 65_536, 8),
    "stationary/32": lambda settings: stationary(settings, 4096, 32),
    "stationary/large": lambda settings: stationary(settings, 1, 2000),
    "stationary/slow": lambda settings: stationary(settings, 1, 2000, slow=True),
}
