"""Which states a chain can reach, by passing labels along its edges, over lanes.

Each pass costs a sweep, and there are as many as the longest shortest path has steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxmdp.core import lanes
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.transitions.split import Split


def fixed_point(
    update: Callable[[Array], Array], start: Array, limit: int = 2**31 - 1
) -> tuple[Array, Int[Array, ""]]:
    """Applies a monotone `update` until nothing changes or `limit` times, and counts the passes."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, passes, _ = carry
        new = update(old)
        return new, passes + 1, ((new > old) | (new < old)).any() & (passes + 1 < limit)

    first = varying_like((start, jnp.int32(0), jnp.bool_(True)))
    return lax.while_loop(lambda carry: carry[2], step, first)[:2]


def widen(chain: Split, vector: Array) -> Array:
    """Gives `vector` a lane for each of the chain's."""
    return lanes.widen(vector, max(vector.shape[-1], chain.num_lanes))


def highest(chain: Split, labels: Array) -> tuple[Array, Int[Array, ""]]:
    """The highest of the `labels` that each state can reach, its own included, and the passes."""
    return fixed_point(chain.highest, widen(chain, labels))


def reached(chain: Split, start: Bool[Array, "S L"]) -> tuple[Array, Int[Array, ""]]:
    """The states that can be reached from `start`, and the passes."""
    dtype = chain.dtype
    return fixed_point(lambda x: x | (chain.push(x.astype(dtype)) > 0), widen(chain, start))


class Classes(NamedTuple):
    """A chain's closed classes, each named by its last state."""

    recurrent: Bool[Array, "S L"]
    first: Int[Array, "S L"]  # of the classes in which a state can end
    several: Bool[Array, "S L"]  # whether there are others
    depth: Int[Array, ""]  # about the most steps that one state is from another


def classes(chain: Split, num_states: int) -> Classes:
    states = lax.broadcasted_iota(jnp.int32, (num_states, 1), 0)
    last, inward = highest(chain, states)
    # `last` never rises along a path, and is constant just where there is a way back.
    first = -highest(chain, -last)[0]
    recurrent, outward = reached(chain, first == states)
    other, down = highest(chain, jnp.where(recurrent, last, -1))
    return Classes(recurrent, first, other != first, inward + outward + down)
