"""Transitions whose states are shared out among devices, with the methods of the other layouts.

Each device holds the rows of its own states, and the whole of every vector and `[S, A]` table. So
the devices take the same steps, and exchange only the results of products. No chain is ever whole,
so its systems are solved matrix-free.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes, successors
from jaxmdp.core.factoring import krylov
from jaxmdp.core.factoring.factors import Factors
from jaxmdp.core.process import Discounting
from jaxmdp.core.products import dot, row_sums
from jaxmdp.core.successors import Successors, Transition, probabilities
from jaxmdp.core.transitions import flows
from jaxmdp.core.transitions.lane_first import LaneFirst


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Part:
    """The rows of one model for the `R` states that this device holds, along some mesh `axes`.

    With no axes, it holds them all.
    """

    table: Transition
    axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def rows(self) -> Float[Array, "R A N"]:
        return probabilities(self.table)

    def with_rows(self, rows: Float[Array, "R A N"]) -> Part:
        return Part(successors.reweighted(self.table, rows), self.axes)

    def own(self, table: Float[Array, "S ..."]) -> Float[Array, "R ..."]:
        if not self.axes:
            return table
        size = len(self.rows)
        return lax.dynamic_slice_in_dim(table, lax.axis_index(self.axes) * size, size)

    def whole(self, table: Float[Array, "R ..."]) -> Float[Array, "S ..."]:
        return lax.all_gather(table, self.axes, tiled=True) if self.axes else table

    def expect(self, values: Float[Array, "S"]) -> Float[Array, "S A"]:
        if isinstance(self.table, Successors):
            return self.whole(successors.mean_of(self.table, values))
        return self.whole(dot(self.table, values, (2, 0)))

    def drift(self, values: Float[Array, "S"]) -> tuple[Array, Array]:
        """The mean change of `values` over one step, and the mean size of that change."""
        if isinstance(self.table, Successors):
            mean, size = successors.drift_of(self.table, values, self.own(values))
        else:
            flow = self.table * (values - self.own(values)[:, None, None])
            mean, size = row_sums(flow), row_sums(jnp.abs(flow))
        return self.whole(mean), self.whole(size)

    def under(self, policy: Array) -> Part:
        policy = self.own(policy)
        if isinstance(self.table, Successors):
            return Part(successors.induced(self.table, policy), self.axes)
        if policy.ndim == 1:
            return self.with_rows(
                jnp.take_along_axis(self.table, policy[:, None, None], 1, mode="clip")
            )
        return self.with_rows(lanes.weighted_total(self.table, policy[..., None], 1)[:, None])

    def flows(self, mass: Float[Array, "S"]) -> Float[Array, "R 1 N"]:
        return self.rows * self.own(mass)[:, None, None]

    def arriving(self, flow: Float[Array, "R 1 N"]) -> Float[Array, "S"]:
        if not isinstance(self.table, Successors):
            return lax.psum(flow.sum((0, 1)), self.axes)
        if not self.axes:
            return successors.gathered(self.table, flow)
        num_states = len(flow) * lax.axis_size(self.axes)
        return lax.psum(successors.gathered(self.table, flow, num_states), self.axes)

    def balance(self, flow: Float[Array, "R 1 N"]) -> Float[Array, "S"]:
        return self.arriving(flow) - self.whole(flow.sum((1, 2)))

    def push(self, mass: Float[Array, "S"]) -> Float[Array, "S"]:
        if isinstance(self.table, Successors):
            return self.arriving(self.flows(mass))
        return lax.psum(dot(self.table[:, 0], self.own(mass), (0, 0)), self.axes)

    def moves(self, weights: Float[Array, "S"]) -> Part:
        """A chain without its self-loops, and with each row multiplied by its weight."""
        states = jnp.arange(len(weights), dtype=jnp.int32)
        stays = successors.targets(self.table) == self.own(states)[:, None, None]
        weights = self.own(weights)[:, None, None]
        return self.with_rows(jnp.where(stays | (weights == 0), 0, self.rows * weights))

    def highest(self, labels: Array) -> Array:
        """The highest of the `labels` of each state and those that a chain can move it to."""
        here, there = self.own(labels), successors.of_outcomes(self.table, labels)
        seen = jnp.where(self.rows > 0, there, here[:, None, None])
        return self.whole(jnp.maximum(here, lanes.largest(seen[:, 0], 1)))

    def solve(
        self, discounting: Discounting, vector: Array, patience: Array | None, transpose: bool
    ) -> Float[Array, "S"]:
        flow = self.moves(discounting.state_discount).rows
        diagonal = discounting.state_leak + self.whole(flow.sum((1, 2)))
        moves = self.with_rows(flow / self.own(diagonal)[:, None, None])
        jumps = _Jumps(moves, discounting.state_leak / diagonal, diagonal)
        return krylov.iterate(jumps, vector, transpose, patience)


class _Jumps(NamedTuple):
    moves: Part
    leak: Float[Array, "S"]
    diagonal: Float[Array, "S"]

    def step(self, vector: Array, transpose: bool) -> Array:
        return self.moves.push(vector) if transpose else self.moves.expect(vector)[:, 0]

    def multiply(self, vector: Array, transpose: bool) -> Array:
        if transpose:
            return vector - self.moves.push(vector)
        # Differences first, so that a level that neighbours share adds no rounding.
        return self.leak * vector - self.moves.drift(vector)[0][:, 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split(LaneFirst):
    """A `Part` for each lane, with the lane first. `Listed` is the case of a single device."""

    parts: Part

    @property
    def num_terms(self) -> int:
        return self.parts.rows.shape[3]

    @property
    def matrix_free(self) -> bool:
        return True

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        return lanes.each(Part.expect, self.parts, values)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        return lanes.each(Part.drift, self.parts, values)

    def under(self, policy: Array) -> Self:
        if self.parts.rows.shape[2] == 1:
            return self
        return type(self)(lanes.each(Part.under, self.parts, policy, out_axes=0))

    def push(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        return lanes.each(Part.push, self.parts, mass)

    def net_inflow(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        return flows.exact_balance(
            mass,
            functools.partial(lanes.each, Part.flows, self.parts),
            functools.partial(lanes.each, Part.balance, self.parts),
        )

    def moves(self, terminal: Bool[Array, "S L"]) -> Self:
        """A chain without its self-loops, and with nothing leaving a terminal state."""

        def rows(part: Part, terminal: Array) -> Array:
            return part.moves((~terminal).astype(self.dtype)).rows

        return type(self)(self.parts.with_rows(lanes.each(rows, self.parts, terminal, out_axes=0)))

    def highest(self, labels: Array) -> Array:
        return lanes.each(Part.highest, self.parts, labels)

    def factor(self, discounting: Discounting) -> Factors:
        return MatrixFree(self, discounting)


class MatrixFree(NamedTuple):
    """Stands in for a chain's factors. `patience` is as for `krylov.iterate`."""

    chain: Split
    discounting: Discounting
    patience: Int[Array, "1"] | None = None

    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        solve = functools.partial(Part.solve, transpose=transpose)
        return lanes.each(solve, self.chain.parts, self.discounting, vector, self.patience)
