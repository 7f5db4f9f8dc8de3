"""A chain's closed classes, its limiting matrix `P*` and its deviation matrix `H`, over lanes.

`P*` is the long-run average of the powers of `P`, and `H` the sum of their excesses over it, so
rewards `r` have gain `P* r` and bias `H r`. Both come from one inverse, found without subtraction:
that of the chain stopped at an *anchor* in each closed class. Terminal states absorb.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.factoring.factors import Inverse
from jaxmdp.core.structure import graph, sparse, stopped
from jaxmdp.core.structure.sparse import SparseStructure
from jaxmdp.core.transitions import Transitions, as_dense, matrix_free
from jaxmdp.core.transitions.dense import Interleaved, Stacked

# Rounding in `H` grows with the time between visits to an anchor. One that is this much rarer
# than another state of its class is replaced.
_MAX_ANCHOR_RARITY = 256
# Adding up this many equal terms costs 1e-6 in float32.
_SHORT_SUM = 128

Matrix = Inverse | Stacked


def dense(chain: Transitions, terminal: Bool[Array, "S L"]) -> Float[Array, "S S L"]:
    """A chain's matrix."""
    chain = as_dense(chain)
    entries = (
        chain.tables[:, 0] if isinstance(chain, Interleaved) else jnp.moveaxis(chain.rows, 0, -1)
    )
    stay = jnp.eye(len(terminal), dtype=entries.dtype)[..., None]
    return jnp.where(terminal[:, None], stay, entries)


def _for_products(entries: Float[Array, "S S L"]) -> Matrix:
    if len(entries) <= lanes.SHORT_AXIS:
        return Inverse(lanes.stored(entries))
    return Stacked(jnp.moveaxis(entries, -1, 0))


def _times(matrix: Matrix, vector: Float[Array, "S L"], transpose: bool = False) -> Array:
    if isinstance(matrix, Inverse):
        return matrix.solve(vector, transpose)
    return matrix.push(vector) if transpose else matrix.expect(vector)[:, 0]


class Structure(NamedTuple):
    recurrent: Bool[Array, "S L"]
    anchors: Bool[Array, "S L"]
    visits: Matrix  # to each state, up to the first anchor
    absorption: Matrix  # the probability of each anchor's class, in that anchor's column
    stationary: Float[Array, "S L"]  # sums to 1 over each closed class

    @property
    def num_terms(self) -> int:
        """The length of a sum that rounds as much as these results."""
        return len(self.anchors)

    def limit(self, vector: Float[Array, "S L"], transpose: bool = False) -> Float[Array, "S L"]:
        """`P* @ vector`. States that can end in just one class get exactly the same number."""
        if transpose:
            return self.stationary * _class_totals(self.absorption, vector)
        return _class_totals(self.absorption, self.stationary * vector)

    def at_anchor(self, vector: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """The expected entry of `vector` at the first anchor."""
        return _times(self.absorption, vector)

    def mean_gain(self, gain: Array, error: Array) -> tuple[Array, Array]:
        """`at_anchor` of gains that exceed their errors or are 0, and of those errors."""
        return self.at_anchor(gain), self.at_anchor(error)

    def merge(self, vector: Float[Array, "S L"], error: Float[Array, "S L"]) -> Array:
        """Replaces each entry by the largest at an anchor that agrees with it within the errors."""
        agrees = jnp.abs(vector[:, None] - vector) <= error[:, None] + error
        agrees &= self.anchors[:, None]
        merged = lanes.largest(jnp.where(agrees, vector[:, None], -jnp.inf), 0)
        return jnp.where(jnp.isneginf(merged), vector, merged)

    def until_anchor(self, vector: Float[Array, "S L"], transpose: bool = False) -> Array:
        """The expected sum of `vector` over the states visited before an anchor."""
        total = _times(self.visits, jnp.where(self.anchors, 0, vector), transpose)
        return jnp.where(self.anchors, 0, total)

    def split(self, vector: Float[Array, "S L"], transpose: bool = False) -> tuple[Array, Array]:
        """`P* @ vector` and `H @ vector`."""
        mean = self.limit(vector, transpose)
        excess = self.until_anchor(vector - mean, transpose)
        return mean, excess - self.limit(excess, transpose)

    def steps(self) -> Float[Array, "S L"]:
        """The expected time to reach an anchor."""
        return self.until_anchor(jnp.ones_like(self.stationary))

    def out_of_range(self) -> Bool[Array, "S L"]:
        """The states that take more steps to reach an anchor than the float type can count."""
        return stopped.too_long(self.steps())


def _class_totals(absorption: Matrix, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
    """How much of `mass` ends in the class in which each state ends."""
    if len(mass) <= _SHORT_SUM:
        return _times(absorption, _times(absorption, mass, transpose=True))
    # A product adds its terms in a row. Like terms would all round the same way, but short ones
    # add up exactly.
    short = lax.reduce_precision(mass, jnp.finfo(mass.dtype).nexp, 7)
    totals = _times(absorption, short, True) + _times(absorption, mass - short, True)
    return _times(absorption, totals)


def analyse(chain: Transitions, terminal: Bool[Array, "S L"]) -> Structure | SparseStructure:
    if matrix_free(chain):
        return sparse.analyse(chain, terminal)
    chain = as_dense(chain)
    matrix = dense(chain, terminal)
    reach = lanes.stored(graph.closure(matrix > 0))
    recurrent = lanes.stored(graph.recurrent(reach))
    leak = stopped.safety_leak(matrix.dtype)

    def departures(anchors: Array) -> Array:
        return lanes.weighted_total(matrix, anchors.astype(matrix.dtype)[:, None], 0)

    def anchor_at_busiest(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        *_, traffic, attempts = carry
        anchors = lanes.stored(graph.leaders(reach, recurrent, traffic))
        visits = chain.invert(stopped.at(anchors, matrix.dtype))
        per_return = Inverse(visits).solve(departures(anchors), transpose=True)
        return anchors, visits, per_return, attempts + 1

    def unsettled(carry: tuple[Any, ...]) -> Array:
        *_, per_return, attempts = carry
        return attempts < 1 + (per_return.max() > _MAX_ANCHOR_RARITY).astype(jnp.int32)

    start = recurrent, jnp.zeros_like(matrix), lanes.total(matrix, 0), jnp.int32(0)
    anchors, visits, per_return, _ = lax.while_loop(unsettled, anchor_at_busiest, start)
    solve = functools.partial(Inverse(visits).solve, transpose=True)
    per_return = stopped.refined(chain, anchors, departures(anchors), per_return, solve, True)
    # What is possible must not underflow to being impossible.
    ends = jnp.where(reach & anchors, jnp.maximum(visits, leak), 0)
    total = lanes.total(ends, 1)[:, None]
    # XLA may divide by multiplying with a reciprocal, which would leave a certainty short of 1.
    absorption = _for_products(jnp.where(ends == total, 1, ends / total))
    stationary = per_return / _class_totals(absorption, per_return)
    return Structure(recurrent, anchors, _for_products(visits), absorption, stationary)
