"""`Successors` over lanes, with the methods of the layouts in `dense`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring import factors, krylov
from jaxmdp.core.process import Discounting
from jaxmdp.core.successors import Successors, densified, gathered, induced, mean_of
from jaxmdp.core.transitions import flows
from jaxmdp.core.transitions.lane_first import LaneFirst

# Up to here a chain is factored as a dense matrix, which takes a CPU 8 ms at most.
MAX_FACTORED_STATES = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listed(LaneFirst):
    """Tables with the lane first. Lanes may share the next states, the probabilities, or both."""

    tables: Successors

    @property
    def num_terms(self) -> int:
        return self.tables.probability.shape[3]

    @property
    def matrix_free(self) -> bool:
        return self.tables.probability.shape[1] > MAX_FACTORED_STATES

    def each_lane(self, function: Callable[..., Any], *args: Any, out_axes: int = -1) -> Any:
        """Maps `function(table, *args)` of one model over the lanes."""
        return lanes.each(function, self.tables, *args, out_axes=out_axes)

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        return self.each_lane(mean_of, values)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        def change_and_size(table: Successors, values: Array) -> tuple[Array, Array]:
            return (
                mean_of(table, values, lambda there, here: there - here),
                mean_of(table, values, lambda there, here: jnp.abs(there - here)),
            )

        return self.each_lane(change_and_size, values)

    def under(self, policy: Array) -> Self:
        if self.tables.probability.shape[2] == 1:
            return self
        return type(self)(self.each_lane(induced, policy, out_axes=0))

    def _flows(self, mass: Float[Array, "S L"]) -> Float[Array, "S 1 K L"]:
        return self.each_lane(lambda table, mass: table.probability * mass[:, None, None], mass)

    def push(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        return self.each_lane(gathered, self._flows(mass))

    def net_inflow(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        return flows.exact_balance(
            mass, self._flows, lambda flow: self.each_lane(gathered, flow) - flow.sum((1, 2))
        )

    def matrix(self) -> Float[Array, "L S S"]:
        """A chain's dense matrix."""
        return densified(self.tables)[:, :, 0]

    def factor(self, discounting: Discounting) -> factors.Factors:
        if self.matrix_free:
            return _MatrixFree(self, discounting)
        return factors.decompose(*factors.flow_and_leak(self.matrix(), discounting))

    def invert(self, discounting: Discounting) -> Float[Array, "S S L"]:
        return jnp.moveaxis(
            factors.invert(*factors.flow_and_leak(self.matrix(), discounting)), 0, -1
        )


class _MatrixFree(NamedTuple):
    chain: Listed
    discounting: Discounting

    def solve(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        solve = functools.partial(krylov.solve, transpose=transpose)
        return self.chain.each_lane(solve, self.discounting, vector)
