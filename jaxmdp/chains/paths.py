"""From a chain to paths, and back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmdp import counts, inputs
from jaxmdp.chains.arguments import as_matrices, as_start, marked, require_rows, start_of
from jaxmdp.core.memory import require_room
from jaxmdp.core.transitions.sampling import Lottery, tickets
from jaxmdp.inputs import in_range, indices
from jaxmdp.keys import as_keys, over_keys
from jaxmdp.probabilities import normalize


def sample_paths(
    key: PRNGKeyArray, transition: Any, steps: int, initial: Any = None, *, state: Any = None
) -> Int[Array, "*runs steps+1"]:
    """A path for each key: the start, and the state after each step.

    The start is `state`, which broadcasts to the keys, or is drawn from `initial`, which is uniform
    by default. Keys are as for `jaxmdp.simulate`.

    >>> print(sample_paths(jax.random.key(0), [[0, 1], [1, 0]], steps=4, state=1))
    [1 0 1 0 1]
    """
    transition, steps = as_matrices(transition), inputs.count("steps", steps, minimum=0)
    key = as_keys(key, transition.shape[:-2])
    require_room("paths", (*key.shape, steps + 1), jnp.int32)
    if state is not None:
        if initial is not None:
            raise ValueError("Give the start as either initial or state, not both.")
        state = indices("state", state, transition.shape[-1], key.shape)
    require_rows("transition", transition)
    return _sample(key, state, transition, as_start(transition, initial), steps)


@functools.partial(jax.jit, static_argnums=4)
def _sample(
    key: PRNGKeyArray, state: Array | None, transition: Array, initial: Array | None, steps: int
) -> Array:
    def one(key: PRNGKeyArray, state: Array | None, chain: tuple[Array, Array | None]) -> Array:
        (matrix, good), (initial, valid) = normalize(chain[0]), start_of(*chain)
        moves, drawn = Lottery.of(matrix), tickets(key, steps + 1)
        state = Lottery.of(initial).draw(drawn[-1]) if state is None else state
        state, known = in_range(state, len(matrix))

        def move(state: Array, ticket: Array) -> tuple[Array, Array]:
            return moves.draw(ticket, state), state

        _, path = lax.scan(move, state, drawn)  # the last move, on the start's ticket, is dropped
        return marked(path, good.all() & valid & known)

    return over_keys(one, transition.ndim - 2, key, state, (transition, initial))


def estimate(paths: Any, num_states: int, *, prior: Any = 0.0) -> Float[Array, "S S"]:
    """The chain under which `paths` are most likely. A state never left gets a uniform row.

    Args:
        paths: `[..., T]` states. All paths are pooled: for a chain from each, use `jax.vmap`.
            -1 marks a gap, or pads a shorter path.
        num_states: The number of states.
        prior: Imagined counts to add, which broadcast to `[S, S]`. The result is then the mean of
            a Dirichlet posterior.

    >>> print(estimate([[0, 0, 1, 0], [1, 0, -1, -1]], num_states=2))
    [[0.5 0.5]
     [1.  0. ]]
    """
    size, paths = inputs.count("num_states", num_states), inputs.numbers("paths", paths)
    if not paths.ndim:
        raise ValueError("paths is a single number, but must have a time axis.")
    require_room("transition", (size, size), jnp.result_type(float))
    paths = indices("paths", inputs.bounded("paths", paths, -1, size - 1), None, paths.shape)
    return counts.mean_rows(*counts.checked(_count_moves(paths, size), prior))


@functools.partial(jax.jit, static_argnums=1)
def _count_moves(paths: Array, size: int) -> Array:
    before, after = paths[..., :-1], paths[..., 1:]
    return counts.count(
        (size, size), (before, after), (before != -1) & (after != -1), inputs.float_type()
    )
