"""`anchored.Structure` for a chain that is too large for a matrix, over lanes.

Classes come from `propagation`, and each sum up to an anchor is a refined `krylov` solve. Those are
accurate relative to their largest entry, so what must be exactly zero, equal or positive is read
from the graph. A lane in which a solve fails gets NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.factoring import krylov
from jaxmdp.core.process import Discounting
from jaxmdp.core.structure import propagation
from jaxmdp.core.transitions.split import MatrixFree, Split

# Refined solves and exact totals round no worse than a plain sum of this many terms.
_EQUIVALENT_TERMS = 1024
# A solve fails after this many rounds in a row that do not halve its residual.
_MAX_STALLS = 3
# The longest run of sweeps in a solve: for each step across the chain, and at least.
_SWEEPS_PER_DEPTH, _MIN_SWEEPS = 64, 4096
# Anchors are the states visited most in `1 / leak` steps.
_TRAFFIC_LEAK = 1e-4
# Probabilities this far below `eps` are lost in a solve.
_FAINT = 1e-3
# Whole units add up exactly in 32 bits. Each pass leaves at least 8 bits less to add.
_UNIT, _BITS_PER_PASS = 2.0**-29, 8


def _least(dtype: jnp.dtype) -> float:
    """Stands for a probability that is too small to resolve, and leaves room to be scaled."""
    return float(jnp.finfo(dtype).tiny) ** 0.5


def _over_class(
    names: Int[Array, "S L"], vector: Array, reduce: Callable[..., Array] = jax.ops.segment_sum
) -> Array:
    """Reduces `vector` over the states that have the same name, for each of them."""

    def one(names: Array, vector: Array) -> Array:
        return reduce(vector, names, len(names))[names]

    return lanes.each(one, names.T, vector)


@jax.jit
def _class_totals(names: Int[Array, "S L"], mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
    """Totals for each name. Added in a row, a million terms would keep only two digits."""
    info = jnp.finfo(mass.dtype)

    def add_units(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, rest = carry
        power_of_two = lax.reduce_precision(_over_class(names, jnp.abs(rest)), info.nexp, 0)
        unit = jnp.maximum(_UNIT * power_of_two, info.tiny)
        whole = jnp.round(rest / unit)
        units = _over_class(names, whole.astype(jnp.int32)).astype(mass.dtype)
        return total + unit * units, rest - unit * whole

    start = lanes.widen((jnp.zeros_like(mass), mass), lanes.count(names, mass))
    return lax.fori_loop(0, info.nmant // _BITS_PER_PASS + 1, add_units, start)[0]


class _Solver(NamedTuple):
    moves: Split
    patience: Int[Array, "1"]
    horizon: Float[Array, "L"] | None  # the most steps to an anchor, once known

    def change(self, vector: Float[Array, "S L"], transpose: bool) -> Float[Array, "S L"]:
        """`(P - I) @ vector`, with rounding that only amounts to a change in the probabilities."""
        return self.moves.net_inflow(vector) if transpose else self.moves.drift(vector)[0][:, 0]

    @functools.partial(jax.jit, static_argnums=3)
    def until(self, stop: Bool[Array, "S L"], vector: Array, transpose: bool) -> Array:
        """The expected sum of `vector` over the states visited before `stop`."""
        info, one = jnp.finfo(vector.dtype), jnp.ones(1, vector.dtype)
        roughly = MatrixFree(self.moves, Discounting(one, 0 * one, stop), self.patience)

        def size(vector: Array) -> Float[Array, "L"]:
            return jnp.abs(vector).sum(0) if transpose else jnp.abs(vector).max(0)

        def excess(total: Array, residual: Array) -> Float[Array, "L"]:
            """How far the error that the residual may stand for is above rounding."""
            scale = 1 if self.horizon is None else size(total) / self.horizon
            return size(residual) - jnp.maximum(info.eps * scale, info.tiny / info.eps)

        def correct(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            total, residual, going, smallest, stalls = carry
            correction = roughly.solve(jnp.where(going, residual, 0), transpose)
            correction = jnp.where(stop, 0, correction)
            total += correction
            left = jnp.where(stop, 0, residual + self.change(correction, transpose))
            shrank = size(left) < smallest / 2
            stalls = jnp.where(shrank, 0, stalls + 1)
            going &= (excess(total, left) > 0) & (stalls < _MAX_STALLS)
            return total, left, going, jnp.where(shrank, size(left), smallest), stalls

        residual = propagation.widen(self.moves, jnp.where(stop, 0, vector))
        total = jnp.zeros_like(residual)
        going = excess(total, residual) > 0
        start = total, residual, going, size(residual), jnp.zeros(going.shape, jnp.int32)
        total, residual, *_ = lax.while_loop(lambda carry: carry[2].any(), correct, start)
        return jnp.where(excess(total, residual) <= 0, total, jnp.nan)


class SparseStructure(NamedTuple):
    recurrent: Bool[Array, "S L"]
    anchors: Bool[Array, "S L"]
    stationary: Float[Array, "S L"]
    names: Int[Array, "S L"]  # of the class in which each state ends, unless there are several
    several: Bool[Array, "S L"]
    time: Float[Array, "S L"]
    solver: _Solver

    @property
    def num_terms(self) -> int:
        return max(min(len(self.names), _EQUIVALENT_TERMS), self.solver.moves.num_terms)

    def limit(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        if not transpose:
            return self.at_anchor(_class_totals(self.names, self.stationary * vector))
        visits = self.solver.until(~self.several, vector, True)
        arrived = jnp.where(self.several, 0, vector + self.solver.change(visits, True))
        return self.stationary * _class_totals(self.names, arrived)

    def at_anchor(self, vector: Float[Array, "S L"]) -> Float[Array, "S L"]:
        return self._at_anchor(vector)[0]

    @jax.jit
    def _at_anchor(self, vector: Float[Array, "S L"]) -> tuple[Array, Array, Array]:
        """`at_anchor`, and the least and the greatest entry that is possible there."""
        sole = _over_class(self.names, jnp.where(self.anchors, vector, 0))

        def most(labels: Array) -> Array:
            labels = jnp.where(self.several, -jnp.inf, labels)
            return propagation.highest(self.solver.moves, labels)[0]

        def mix(known: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            low, high = lax.map(most, jnp.stack([-sole, sole]))
            low = -low
            mean = lanes.nearest_zero(low, high)
            mean += self.solver.until(low == high, self.solver.change(mean, False), False)
            # What is possible must not be rounded to being impossible.
            least = _least(mean.dtype)
            floor = jnp.where(low == 0, least * high, low)
            return jnp.clip(mean, floor, jnp.where(high == 0, least * low, high)), low, high

        return lanes.when(self.several, mix, (sole, sole, sole))

    def mean_gain(self, gain: Array, error: Array) -> tuple[Array, Array]:
        means, lows, highs = lax.map(self._at_anchor, jnp.stack(jnp.broadcast_arrays(gain, error)))
        (gain, error), low, high = means, lows[0], highs[0]
        opposed = (low < 0) & (high > 0)
        resolution = _FAINT * jnp.finfo(gain.dtype).eps * (high - low)
        unknown = opposed & (jnp.maximum(jnp.abs(gain), error) < resolution)
        error = jnp.where(opposed, error, jnp.minimum(error, jnp.abs(gain) / 2))
        return jnp.where(unknown, jnp.nan, gain), error

    def merge(self, vector: Float[Array, "S L"], error: Float[Array, "S L"]) -> Array:
        def one(anchors: Array, vector: Array, error: Array) -> Array:
            lowest = jnp.where(anchors, vector - error, jnp.inf)
            lowest, entries = lax.sort((lowest, vector), num_keys=1, is_stable=False)
            count = jnp.searchsorted(lowest, vector + error, side="right")
            best = lax.cummax(entries)[jnp.maximum(count - 1, 0)]
            return jnp.where((count > 0) & (best >= vector - 2 * error), best, vector)

        return lanes.each(one, self.anchors.T, vector, error)

    def until_anchor(self, vector: Float[Array, "S L"], transpose: bool = False) -> Array:
        return self.solver.until(self.anchors, vector, transpose)

    def split(self, vector: Float[Array, "S L"], transpose: bool = False) -> tuple[Array, Array]:
        # The long way to an anchor magnifies the rounding in the mean, so a second pass takes that
        # out. A third only centres the result.
        def improve(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            mean, excess, residual = carry
            last = index == 2
            level = self.limit(jnp.where(last, excess, residual), transpose)
            more = self.until_anchor(jnp.where(last, 0, residual - level), transpose)
            residual = (residual - level) + self.solver.change(more, transpose)
            return (
                mean + jnp.where(last, 0, level),
                excess + jnp.where(last, -level, more),
                residual,
            )

        vector = propagation.widen(self.solver.moves, vector)
        zeros = jnp.zeros_like(vector)
        return lax.fori_loop(0, 3, improve, (zeros, zeros, vector))[:2]

    def steps(self) -> Float[Array, "S L"]:
        return self.time

    def out_of_range(self) -> Bool[Array, "S L"]:
        return jnp.isnan(self.time + self.stationary)


def analyse(chain: Split, terminal: Bool[Array, "S L"]) -> SparseStructure:
    moves = lanes.stored(chain.moves(terminal))
    recurrent, names, several, depth = propagation.classes(moves, len(terminal))
    one = jnp.ones(1, moves.dtype)
    patience = _MIN_SWEEPS + _SWEEPS_PER_DEPTH * jnp.minimum(depth, krylov.LAST_ROUND)
    solver = _Solver(moves, jnp.minimum(patience, krylov.LAST_ROUND)[None], None)

    briefly = Discounting(one - _TRAFFIC_LEAK, one * _TRAFFIC_LEAK, ~recurrent)
    traffic = moves.factor(briefly).solve(recurrent.astype(one.dtype), transpose=True)
    traffic = jnp.where(recurrent, jnp.nan_to_num(traffic), -jnp.inf)
    busiest = traffic == _over_class(names, traffic, jax.ops.segment_max)
    states = lax.broadcasted_iota(jnp.int32, names.shape, 0)
    anchors = states == _over_class(names, jnp.where(busiest, states, -1), jax.ops.segment_max)

    time = solver.until(anchors, jnp.ones_like(traffic), False)
    solver = solver._replace(horizon=1 + time.max(0))
    per_return = solver.until(anchors, moves.push(anchors.astype(one.dtype)), True)
    per_return = jnp.where(anchors, 1, jnp.maximum(per_return, _least(one.dtype)))
    per_return = jnp.where(recurrent, per_return, 0)
    stationary = per_return / _class_totals(names, per_return)
    return SparseStructure(recurrent, anchors, stationary, names, several, time, solver)
