"""Timing contenders side by side."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# A contender this many times slower than the fastest peer is timed once.
_HOPELESS = 3
_SAMPLE_SECONDS = 0.05


@dataclasses.dataclass
class Contender:
    """One way of doing a row's work.

    `run` does the work, and `answers` picks from its result the arrays to check, one for each of
    the first members. A peer without batching does a sample, and its time is multiplied by `scale`.
    `prepare` runs untimed before each `run`.
    """

    name: str
    run: Callable[[], Any]
    answers: Callable[[Any], Any] = lambda result: result
    scale: float = 1.0
    prepare: Callable[[], None] = lambda: None


@dataclasses.dataclass
class Timing:
    name: str
    first_call: float
    error: float
    samples: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def _time(contender: Contender) -> tuple[float, Any]:
    contender.prepare()
    start = time.perf_counter()
    result = jax.block_until_ready(contender.run())
    return time.perf_counter() - start, result


def _sample(contender: Contender) -> float:
    """The median of enough calls to wake the cores and fill the caches."""
    # BLAS threads spin for a while after a call, and would slow the next contender.
    time.sleep(0.15 if jax.default_backend() == "cpu" else 0)
    deadline, seconds = time.perf_counter() + _SAMPLE_SECONDS, [_time(contender)[0]]
    while time.perf_counter() < deadline:
        seconds.append(_time(contender)[0])
    return statistics.median(seconds) * contender.scale


def _error(answers: Any, expected: Sequence[np.ndarray | None]) -> float:
    """The largest error relative to a member's largest entry. NaN counts as the largest."""
    found = np.asarray(answers[: len(expected)], np.float64)
    errors = [
        np.abs(ours - answer).max() / np.abs(answer).max()
        for ours, answer in zip(found, expected, strict=True)
        if answer is not None
    ]
    return float(np.max(errors, initial=0))


def race(
    ours: Sequence[Contender],
    peers: Sequence[Contender],
    expected: Sequence[np.ndarray],
    rounds: int,
) -> list[Timing]:
    """Times the contenders in turn, round after round, so that they share the machine's noise."""
    contenders, timings = [*ours, *peers], []
    for contender in contenders:
        first_call, result = _time(contender)
        error = _error(contender.answers(result), expected)
        timings.append(Timing(contender.name, first_call, error, []))
    for _ in range(rounds):
        fastest = min((min(t.samples) for t in timings[len(ours) :] if t.samples), default=np.inf)
        for index, (contender, timing) in enumerate(zip(contenders, timings, strict=True)):
            if index < len(ours) or min(timing.samples, default=0) < _HOPELESS * fastest:
                timing.samples.append(_sample(contender))
    return timings
