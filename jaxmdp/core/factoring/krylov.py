"""Approximate solutions of one chain's `(I - discount * P) x = b`, with no matrix.

BiCGSTAB is quick on the slow modes of a chain, but can fail outright on one that drifts. Sweeps
never fail. So the two take turns, in rounds that double in length, and a Krylov step is kept only
if it helps. That costs at most a few times what the better of the two would.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float

from jaxmdp.core.process import Discounting
from jaxmdp.core.successors import Successors, gathered, mean_of

# Callers refine, so a solve only has to shrink the residual by this much.
_REDUCTION = 1e-3
_FIRST_ROUND = 32
# A Krylov step takes about as long as this many sweeps.
_SWEEPS_PER_STEP = 4
# Below discount 1, sweeps alone finish in time. At 1, a chain may take for ever to end.
LAST_ROUND = 2**18


class Jumps(Protocol):
    """The system with each row divided by its diagonal, which takes out the self-loops."""

    @property
    def diagonal(self) -> Float[Array, "S"]: ...

    def step(self, vector: Array, transpose: bool) -> Array: ...

    def multiply(self, vector: Array, transpose: bool) -> Array: ...


class _Jumps(NamedTuple):
    moves: Successors
    leak: Float[Array, "S"]
    diagonal: Float[Array, "S"]

    @classmethod
    def of(cls, chain: Successors, discounting: Discounting) -> "_Jumps":
        stays = chain.next_state == lax.broadcasted_iota(jnp.int32, chain.next_state.shape, 0)
        flow = jnp.where(stays, 0, discounting.state_discount[:, None, None] * chain.probability)
        diagonal = discounting.state_leak + flow.sum((1, 2))
        moves = Successors(chain.next_state, flow / diagonal[:, None, None])
        return cls(moves, discounting.state_leak / diagonal, diagonal)

    def step(self, vector: Array, transpose: bool) -> Array:
        if transpose:
            return gathered(self.moves, self.moves.probability * vector[:, None, None])
        return mean_of(self.moves, vector)[:, 0]

    def multiply(self, vector: Array, transpose: bool) -> Array:
        if transpose:
            return vector - self.step(vector, transpose)
        # Differences first, so that a level that neighbours share adds no rounding.
        return self.leak * vector + mean_of(self.moves, vector, lambda x, y: y - x)[:, 0]


def solve(
    chain: Successors,
    discounting: Discounting,
    vector: Float[Array, "S"],
    transpose: bool,
    patience: Array | None = None,
) -> Float[Array, "S"]:
    return iterate(_Jumps.of(chain, discounting), vector, transpose, patience)


def iterate(
    jumps: Jumps, vector: Float[Array, "S"], transpose: bool, patience: Array | None = None
) -> Float[Array, "S"]:
    """Given the `patience` for rounds up to some length, it is NaN if those gain too little."""
    last_round = LAST_ROUND if patience is None else patience
    source = vector if transpose else vector / jumps.diagonal

    def size(residual: Array) -> Array:
        """The norm in which no sweep makes a residual larger."""
        return jnp.abs(residual).sum() if transpose else jnp.abs(residual).max()

    def excess(solution: Array, residual: Array) -> Array:
        """How many times too large the residual is, or too far above its rounding."""
        unscaled = residual if transpose else residual * jumps.diagonal
        floor = 2 * jnp.finfo(vector.dtype).eps * size(solution)
        return jnp.minimum(size(unscaled) / (_REDUCTION * size(vector)), size(residual) / floor)

    def sweep(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        solution, residual = carry
        return solution + residual, jumps.step(residual, transpose)

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        solution, residual, length = carry
        solution, residual = lax.fori_loop(0, length, sweep, (solution, residual))
        scale, left = size(residual), excess(solution, residual)
        correction, _ = bicgstab(
            lambda x: jumps.multiply(x, transpose),
            residual / scale,
            tol=0.25 / left,
            maxiter=jnp.where(left > 1, length // _SWEEPS_PER_STEP, 0),
        )
        corrected = residual - scale * jumps.multiply(correction, transpose)
        helped = size(corrected) < scale
        solution = jnp.where(helped, solution + scale * correction, solution)
        return solution, jnp.where(helped, corrected, residual), 2 * length

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        solution, residual, length = carry
        return (excess(solution, residual) > 1) & (length <= last_round)

    start = jnp.zeros_like(source), source, jnp.int32(_FIRST_ROUND)
    solution, residual, _ = lax.while_loop(unfinished, one_round, start)
    if patience is not None:
        stuck = (excess(solution, residual) > 1) & (size(residual) > size(source) / 2)
        solution = jnp.where(stuck, jnp.nan, solution)
    solution += residual
    return solution / jumps.diagonal if transpose else solution
