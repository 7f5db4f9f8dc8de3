"""Which states a listed chain can reach, by passing labels along its edges, over lanes.

Each pass costs a sweep, and there are as many as the longest shortest path has steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxmdp.core import lanes
from jaxmdp.core.successors import Successors, ahead
from jaxmdp.core.transitions.listed import Listed


def fixed_point(update: Callable[[Array], Array], start: Array) -> tuple[Array, Int[Array, ""]]:
    """Applies a monotone `update` until nothing changes, and counts the passes."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, passes, _ = carry
        new = update(old)
        return new, passes + 1, ((new > old) | (new < old)).any()

    return lax.while_loop(lambda carry: carry[2], step, (start, jnp.int32(0), jnp.bool_(True)))[:2]


def moves(chain: Listed, terminal: Bool[Array, "S L"]) -> Listed:
    """The chain without its self-loops, and with nothing leaving a terminal state."""

    def others(table: Successors, terminal: Array) -> Array:
        stays = table.next_state == lax.broadcasted_iota(jnp.int32, table.next_state.shape, 0)
        return jnp.where(stays | terminal[:, None, None], 0, table.probability)

    return Listed(
        Successors(chain.tables.next_state, chain.each_lane(others, terminal, out_axes=0))
    )


def widen(chain: Listed, vector: Array) -> Array:
    """Gives `vector` a lane for each of the chain's."""
    return lanes.widen(vector, max(vector.shape[-1], len(chain.tables.probability)))


def highest(chain: Listed, labels: Array) -> tuple[Array, Int[Array, ""]]:
    """The highest of the `labels` that each state can reach, its own included, and the passes."""

    def step(table: Successors, labels: Array) -> Array:
        seen = jnp.where(table.probability > 0, ahead(table, labels), labels[:, None, None])
        return jnp.maximum(labels, lanes.largest(seen[:, 0], 1))

    return fixed_point(lambda labels: chain.each_lane(step, labels), widen(chain, labels))


def reached(chain: Listed, start: Bool[Array, "S L"]) -> tuple[Array, Int[Array, ""]]:
    """The states that can be reached from `start`, and the passes."""
    dtype = chain.tables.dtype
    return fixed_point(lambda x: x | (chain.push(x.astype(dtype)) > 0), widen(chain, start))


class Classes(NamedTuple):
    """A chain's closed classes, each named by its last state."""

    recurrent: Bool[Array, "S L"]
    first: Int[Array, "S L"]  # of the classes in which a state can end
    several: Bool[Array, "S L"]  # whether there are others
    depth: Int[Array, ""]  # about the most steps that one state is from another


def classes(chain: Listed) -> Classes:
    states = lax.broadcasted_iota(jnp.int32, (chain.tables.probability.shape[1], 1), 0)
    last, inward = highest(chain, states)
    # `last` never rises along a path, and is constant just where there is a way back.
    first = -highest(chain, -last)[0]
    recurrent, outward = reached(chain, first == states)
    other, down = highest(chain, jnp.where(recurrent, last, -1))
    return Classes(recurrent, first, other != first, inward + outward + down)
