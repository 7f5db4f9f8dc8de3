"""`Successors` that one device holds whole, so that a small chain can be made into a matrix."""

import dataclasses
from typing import Self

import jax

from jaxmdp.core.factoring.factors import Factors
from jaxmdp.core.process import Discounting
from jaxmdp.core.successors import Successors, densified
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.split import MatrixFree, Part, Split

# Up to here a chain is factored as a dense matrix, which takes a CPU 8 ms at most.
MAX_FACTORED_STATES = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listed(Split):
    """Tables with the lane first. Lanes may share the next states, the probabilities, or both."""

    @classmethod
    def of(cls, tables: Successors) -> Self:
        return cls(Part(tables, ()))

    @property
    def num_states(self) -> int:
        return self.parts.rows.shape[1]

    @property
    def matrix_free(self) -> bool:
        return self.num_states > MAX_FACTORED_STATES

    def stacked(self) -> Stacked:
        """A chain as a dense matrix."""
        assert isinstance(self.parts.table, Successors)
        return Stacked(densified(self.parts.table)[:, :, 0])

    def factor(self, discounting: Discounting) -> Factors:
        if self.matrix_free:
            return MatrixFree(self, discounting)
        return self.stacked().factor(discounting)
