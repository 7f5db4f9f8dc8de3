"""Which states a chain can reach, over lanes. Nothing here is rounded."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes

_WORD_BITS = 32


def closure(edges: Bool[Array, "S S L"]) -> Bool[Array, "S S L"]:
    """Whether a path of zero or more edges leads from the row's state to the column's.

    Warshall's algorithm (1962), with each row packed into words.
    """
    size, _, num_lanes = edges.shape
    width = min(size, _WORD_BITS)
    num_words = -(-size // width)
    bits = lax.broadcasted_iota(jnp.uint32, (width, 1), 0)
    edges = edges | jnp.eye(size, dtype=bool)[..., None]
    edges = jnp.pad(edges, ((0, 0), (0, num_words * width - size), (0, 0)))
    words = edges.reshape(size, num_words, width, num_lanes).astype(jnp.uint32) << bits

    def through(state: Array, words: Array) -> Array:
        column = lax.dynamic_index_in_dim(words, lax.div(state, jnp.uint32(width)), 0)
        arrives = (column >> lax.rem(state, jnp.uint32(width))) & 1
        return words | arrives * lax.dynamic_index_in_dim(words, state, 1)

    words = words.sum(2, dtype=jnp.uint32).swapaxes(0, 1)
    words = lax.fori_loop(jnp.uint32(0), jnp.uint32(size), through, words).swapaxes(0, 1)
    return ((words[:, :, None] >> bits) & 1 == 1).reshape(size, -1, num_lanes)[:, :size]


def recurrent(reach: Bool[Array, "S S L"]) -> Bool[Array, "S L"]:
    """The states of closed classes: every state that they reach leads back."""
    return ~lanes.largest(reach.swapaxes(0, 1) & ~reach, 0)


def leaders(
    reach: Bool[Array, "S S L"], closed: Bool[Array, "S L"], score: Float[Array, "S L"]
) -> Bool[Array, "S L"]:
    """In each closed class, the first state with the highest score."""
    earlier = jnp.tri(len(reach), k=-1, dtype=bool).T[..., None]
    beats = jnp.where(earlier, score[:, None] >= score, score[:, None] > score)
    return closed & ~lanes.largest(reach & closed[:, None] & beats, 0)
