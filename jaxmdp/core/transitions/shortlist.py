"""Listing the next states of dense rows that have few, as gridworlds' and queues' do."""

import functools
from collections.abc import Callable
from typing import TypeGuard

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmdp.core import lanes
from jaxmdp.core.successors import IN_RANGE, Successors
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.listed import Listed

LENGTH = 8
# From this size a CPU gains by listing dense rows, which takes as long as reading them four times.
_MIN_STATES = 256
_SAMPLED_ROWS = 16
_WORD_BITS = 32


def suits(transitions: Transitions) -> TypeGuard[Stacked]:
    return isinstance(transitions, Stacked) and transitions.num_terms >= _MIN_STATES


def if_rows_fit[T](
    transitions: Stacked,
    reward: Float[Array, "S A L"],
    terminal: Bool[Array, "S L"],
    wanted: Bool[Array, "L"],
    update: Callable[[Listed, T], T],
    state: T,
) -> T:
    """On a CPU, applies `update` if every row that can be used fits in a list."""
    used = lax.collapse(~jnp.isneginf(reward) & ~terminal[:, None], 0, 2).T

    def with_lists(state: T) -> T:
        listed, too_long = _lists(transitions.rows)
        return lanes.when(~(too_long & used).any(), functools.partial(update, listed), state)

    def if_a_sample_fits(state: T) -> T:
        stride = used.shape[1] // _SAMPLED_ROWS
        too_long = jnp.count_nonzero(transitions.rows[:, ::stride], 2) > LENGTH
        return lanes.when(wanted & ~(too_long & used[:, ::stride]).any(), with_lists, state)

    return lax.platform_dependent(state, cpu=if_a_sample_fits, default=lambda state: state)


def _nonzero_bits(rows: Float[Array, "N S"]) -> UInt32[Array, "N W"]:
    """Bit `b` of word `w` marks column `b * W + w`, so a CPU packs whole vectors at a time."""
    size = rows.shape[1]
    width = -(-size // _WORD_BITS)

    def piece(bit: int) -> Array:
        part = rows[:, bit * width : (bit + 1) * width]
        part = jnp.pad(part, ((0, 0), (0, width - part.shape[1])))
        return (part != 0).astype(jnp.uint32) << bit

    return functools.reduce(lax.bitwise_or, map(piece, range(-(-size // width))))


def _columns(rows: Float[Array, "N S"]) -> tuple[Int[Array, "N K"], Bool[Array, "N"]]:
    """Some nonzero columns of each row, padded with negative numbers, and whether it has more."""
    words = lanes.stored(lanes.from_batch(lanes.stored(_nonzero_bits(rows))))
    # A CPU finds the largest of floats sooner than that of integers.
    places = lax.broadcasted_iota(jnp.float32, (len(words), 1), 0)
    each_row = jnp.arange(len(rows), dtype=jnp.int32)

    def take_one(words: Array, _: None) -> tuple[Array, Array]:
        place = jnp.where(words != 0, places, 0).max(0).astype(jnp.int32)
        word = words.at[place, each_row].get(**IN_RANGE)
        bit = _WORD_BITS - 1 - lax.clz(word).astype(jnp.int32)  # -1 if the word is 0
        rest = word & ~(jnp.uint32(1) << bit.astype(jnp.uint32))
        return words.at[place, each_row].set(rest, **IN_RANGE), bit * len(words) + place

    words, columns = lax.scan(take_one, words, length=LENGTH)
    return columns.T, (words != 0).any(0)


def _lists(rows: Float[Array, "L S*A S"]) -> tuple[Listed, Bool[Array, "L S*A"]]:
    """The rows as lists, and which of them were cut short."""
    num_lanes, _, size = rows.shape
    rows = lax.collapse(rows, 0, 2)
    columns, too_long = _columns(rows)
    next_state = jnp.maximum(columns, 0)
    probability = jnp.where(columns < 0, 0, jnp.take_along_axis(rows, next_state, 1, mode="clip"))
    table = Successors(*(x.reshape(num_lanes, size, -1, LENGTH) for x in (next_state, probability)))
    return Listed.of(lanes.stored(table)), too_long.reshape(num_lanes, -1)
