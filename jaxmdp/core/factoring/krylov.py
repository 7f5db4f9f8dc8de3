"""Approximate solutions of one chain's `(I - discount * P) x = b`, with no matrix.

BiCGSTAB is quick on the slow modes of a chain, but can fail outright on one that drifts. Sweeps
never fail. So the two take turns, in rounds that double in length, and a Krylov step is kept only
if it helps. That costs at most a few times what the better of the two would.
"""

from typing import Protocol

import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Array, Float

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

    def multiply(vector: Array) -> Array:
        # `bicgstab` transposes its matrix, and this tells JAX how.
        sides = (
            lambda _, x, side=side: jumps.multiply(x, side) for side in (transpose, not transpose)
        )
        return lax.custom_linear_solve(lambda x: x, vector, *sides)

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        solution, residual, length = carry
        solution, residual = lax.fori_loop(0, length, sweep, (solution, residual))
        scale, left = size(residual), excess(solution, residual)
        correction, _ = bicgstab(
            multiply,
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
