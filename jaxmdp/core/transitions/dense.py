"""Dense transitions over lanes, in the layout that suits their size and platform."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.factoring import factors, tiles
from jaxmdp.core.process import Discounting
from jaxmdp.core.products import dot, times
from jaxmdp.core.transitions import flows
from jaxmdp.core.transitions.lane_first import LaneFirst

# A CPU takes the terms for a large chain in chunks that stay in its cache.
_MIN_CHUNKED_STATES, _CHUNK_ENTRIES = 512, 2**15
# A CPU mixes a group of up to this size a third sooner if it first copies it out of the batch.
_CACHED_ENTRIES = 2**18


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked(LaneFirst):
    """One contiguous matrix per lane, or a single one that all lanes share.

    The matrix has a row for each state and action. XLA would copy it to get that shape.
    """

    rows: Float[Array, "L S*A S"]

    @property
    def num_terms(self) -> int:
        """How many terms a mean over the next states has."""
        return self.rows.shape[2]

    @property
    def _shape(self) -> tuple[int, int]:
        num_rows, num_states = self.rows.shape[1:]
        return num_states, num_rows // num_states

    @property
    def _tables(self) -> Float[Array, "L S A S"]:
        return self.rows.reshape(len(self.rows), *self._shape, -1)

    def _each_state(self, vectors: Float[Array, "L S N"], axis: int) -> Float[Array, "L S M"]:
        """Contracts one axis of each state's `[A, S]` table with a vector for that state."""
        if self.shared and len(vectors) > 1:
            return dot(vectors.swapaxes(0, 1), self._tables[0], (2, axis + 1), (0,)).swapaxes(0, 1)
        vectors = jnp.broadcast_to(vectors, (len(self.rows), *vectors.shape[1:]))
        return dot(self._tables, vectors, (axis + 2, 2), (0, 1))

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        """The mean of `values` at the next state."""
        if self.shared:
            return times(self.rows, values).reshape(*self._shape, -1)
        # Left to itself, XLA would transpose all the rows on a GPU and not just the result.
        vectors = lanes.widen(values, len(self.rows)).T
        return jnp.moveaxis(lanes.row_major(dot(self._tables, vectors, (3, 1), (0,))), 0, -1)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        """The mean change of `values` over one step, and the mean size of that change.

        Differences are taken first, so rounding is relative to the second result.
        """
        if self._shape[1] == 1:
            whole = functools.partial(self._chain_drift, values, self.num_terms)
            chunk = _CHUNK_ENTRIES // (self.num_terms * max(len(self.rows), values.shape[1]))
            if self.num_terms < _MIN_CHUNKED_STATES or not 0 < chunk < self.num_terms:
                return whole()
            return lax.platform_dependent(
                cpu=lambda: self._chain_drift(values, chunk), default=whole
            )
        change = values.T[:, None] - values.T[..., None]
        mean, size = (
            jnp.moveaxis(self._each_state(x, 1), 0, -1) for x in (change, jnp.abs(change))
        )
        return mean, size

    def _chain_drift(self, values: Float[Array, "S L"], chunk: int) -> tuple[Array, Array]:
        """`drift`, `chunk` rows at a time. A product for each row takes ten times as long."""
        size, ones = len(values), jnp.ones_like(values[:, :1])

        def means(start: Array | int) -> tuple[Array, Array]:
            rows, here = (
                lax.dynamic_slice_in_dim(x, start, chunk, 1) for x in (self.rows, values.T)
            )
            flow = rows * (values.T[:, None] - here[..., None])
            return times(flow, ones)[:, None], times(jnp.abs(flow), ones)[:, None]

        def add(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            # Slices are clamped, so a short last chunk overlaps the one before it.
            put = functools.partial(
                lax.dynamic_update_slice_in_dim, start_index=index * chunk, axis=0
            )
            return jax.tree.map(put, found, means(index * chunk))

        if chunk == size:
            return means(0)
        empty = jnp.zeros((size, 1, max(len(self.rows), values.shape[1])), values.dtype)
        return lax.fori_loop(0, -(-size // chunk), add, (empty, empty))

    def under(self, policy: Array) -> Self:
        """The one-action chain that actions `[S, L]` or probabilities `[S, A, L]` induce."""
        num_states, num_actions = self._shape
        if num_actions == 1:
            return self
        if policy.ndim == 2:
            rows = num_actions * lax.broadcasted_iota(policy.dtype, (1, num_states), 1) + policy.T
            return type(self)(
                jnp.take_along_axis(self.rows, lanes.stored(rows)[..., None], 1, mode="clip")
            )
        weights = jnp.moveaxis(policy, -1, 0)
        if num_actions > lanes.SHORT_AXIS:
            return type(self)(self._each_state(weights, 0))
        tables = lanes.stored(self._tables) if self.rows.size <= _CACHED_ENTRIES else self._tables
        return type(self)(lanes.weighted_total(tables, weights[..., None], 2))

    def push(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """Where a chain moves `mass` in one step."""
        return times(self.rows, mass, transpose=True)

    def net_inflow(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """`push(mass) - mass`, with rounding that neither creates nor destroys mass."""
        return flows.exact_balance(
            mass, lambda x: x.T[..., None] * self.rows, lambda x: (x.sum(1) - x.sum(2)).T
        )

    def factor(self, discounting: Discounting) -> factors.Factors:
        """Factors a chain's `I - discount * P`."""
        return factors.decompose(*factors.flow_and_leak(self.rows, discounting))

    def eliminate(self, discounting: Discounting) -> factors.Factors:
        """`factor` without subtraction, for solutions that need neither a leak nor refining."""
        if self.num_terms < tiles.MIN_STATES:
            return _StackedInverse(Stacked(self._inverse(discounting)))
        return tiles.decompose(*factors.flow_and_leak(self.rows, discounting))

    def invert(self, discounting: Discounting) -> Float[Array, "S S L"]:
        """Inverts a chain's `I - discount * P`."""
        return jnp.moveaxis(self._inverse(discounting), 0, -1)

    def _inverse(self, discounting: Discounting) -> Float[Array, "L S S"]:
        return factors.invert(*factors.flow_and_leak(self.rows, discounting))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eliminated(Stacked):
    """Models whose chains are factored soonest without subtraction, and so accurately."""

    def factor(self, discounting: Discounting) -> factors.Factors:
        return self.eliminate(discounting)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inverted(Eliminated):
    """Models whose chains are so small that an inverse takes no longer than sweeps."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnChip(Inverted):
    """Models whose chains a GPU inverts in its registers, for the cost of a few sweeps."""

    def _inverse(self, discounting: Discounting) -> Float[Array, "L S S"]:
        from jaxmdp.core.factoring import on_chip  # slow to import, and of no use without a GPU

        return on_chip.invert(self.rows, discounting.state_discount.T, discounting.state_leak.T)


class _StackedInverse(NamedTuple):
    matrix: Stacked

    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        return self.matrix.push(vector) if transpose else self.matrix.expect(vector)[:, 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interleaved:
    """Small models with the lane last, so that each vector instruction serves many.

    Their systems are always solved directly, so they need no `net_inflow`.
    """

    tables: Float[Array, "S A S L"]

    into_lanes = staticmethod(lanes.from_batch)
    out_of_lanes = staticmethod(lanes.to_batch)

    @classmethod
    def of(cls, rows: Float[Array, "L S*A S"]) -> Self:
        return cls(lanes.stored(lanes.from_batch(Stacked(rows)._tables)))

    @property
    def dtype(self) -> jnp.dtype:
        return self.tables.dtype

    @property
    def num_terms(self) -> int:
        return len(self.tables)

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        return lanes.weighted_total(self.tables, lanes.stored(values)[None, None], 2)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        values = lanes.stored(values)
        change = (values - values[:, None])[:, None]
        return (
            lanes.weighted_total(self.tables, change, 2),
            lanes.weighted_total(self.tables, jnp.abs(change), 2),
        )

    def under(self, policy: Array) -> Self:
        num_actions = self.tables.shape[1]
        if num_actions == 1:
            return self
        weights = lanes.choices(policy, num_actions) if policy.ndim == 2 else policy
        weights = lanes.stored(weights.astype(self.tables.dtype))[:, :, None]
        return type(self)(lanes.stored(lanes.weighted_total(self.tables, weights, 1)[:, None]))

    def push(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        return lanes.weighted_total(self.tables[:, 0], lanes.stored(mass)[:, None], 0)

    def eliminate(self, discounting: Discounting) -> factors.Inverse:
        flow = discounting.state_discount[:, None] * self.tables[:, 0]
        return factors.eliminate(flow, discounting.state_leak)

    factor = eliminate

    def invert(self, discounting: Discounting) -> Float[Array, "S S L"]:
        return self.eliminate(discounting).matrix

    def take(self, chosen: Int[Array, "K"]) -> Self:
        return type(self)(lanes.take(self.tables, chosen))


def as_rows(transition: Float[Array, "*batch S A S"]) -> Float[Array, "*batch S*A S"]:
    return lax.collapse(transition, transition.ndim - 3, transition.ndim - 1)
