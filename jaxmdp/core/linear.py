"""The linear system `(I - discount * P) x = b` of a policy, with its derivative rules."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.batching import scheduled
from jaxmdp.core.iteration import iterate
from jaxmdp.core.process import Discounting, Rewards, default_rtol
from jaxmdp.core.products import matmul
from jaxmdp.core.transitions import Interleaved, Transitions, mixture
from jaxmdp.core.visits import discounted_visits


class Centred(NamedTuple):
    """Values `gain / leak + deviation`, NaN if they could not be found."""

    gain: Float[Array, "..."]
    deviation: Float[Array, "S ..."]


def chain_values(
    chain: Transitions, rewards: Rewards, discounting: Discounting, num_lanes: int
) -> Centred:
    """The values of a one-action model, over lanes."""
    rtol = jnp.asarray(default_rtol(rewards.mean.dtype), rewards.mean.dtype)
    bank, estimate, *_ = iterate(chain, rewards, discounting, num_lanes=num_lanes, rtol=rtol)
    gain, deviation = bank.total(estimate)
    return Centred(gain, jnp.where(estimate.accurate, deviation, jnp.nan))


def _solve_lanes(
    transitions: Transitions,
    policy: Array,
    discounting: Discounting,
    vector: Float[Array, "S L"],
    *,
    num_lanes: int,
    transpose: bool,
) -> Float[Array, "S L"]:
    chain = transitions.under(policy)
    if isinstance(chain, Interleaved):
        factors = chain.factor(discounting.state_discount, discounting.state_leak)
        return factors.solve(vector, transpose)
    vector = lanes.widen(vector, num_lanes)
    if transpose:
        return discounted_visits(chain, discounting, vector)
    gain, deviation = chain_values(chain, Rewards.exact(vector[:, None]), discounting, num_lanes)
    return gain / discounting.leak + deviation


_solve = scheduled(functools.partial(_solve_lanes, transpose=False))
_solve_transposed = scheduled(functools.partial(_solve_lanes, transpose=True))


class System(NamedTuple):
    """`I - discount * P` for one model, on the states that are not terminal."""

    transition: Float[Array, "S A S"]
    policy: Array
    discounting: Discounting

    def flow(self) -> Float[Array, "S S"]:
        return self.discounting.state_discount[:, None] * mixture(self.transition, self.policy)

    def solve(self, vector: Float[Array, "S"], transpose: bool = False) -> Float[Array, "S"]:
        terminal = self.discounting.terminal
        held = lax.stop_gradient(self)

        def multiply(x: Array) -> Array:
            return x - matmul(self.flow().T if transpose else self.flow(), x)

        def forward(_: object, b: Array) -> Array:
            return _solve(*held, jnp.where(held.discounting.terminal, 0, b))

        def backward(_: object, b: Array) -> Array:
            return jnp.where(held.discounting.terminal, 0, _solve_transposed(*held, b))

        solvers = (backward, forward) if transpose else (forward, backward)
        solution = lax.custom_linear_solve(multiply, jnp.where(terminal, 0, vector), *solvers)
        return jnp.where(terminal, 0, solution)


@scheduled
def _invert(
    transitions: Transitions, policy: Array, discounting: Discounting, *, num_lanes: int
) -> Float[Array, "S S L"]:
    return transitions.under(policy).invert(discounting.state_discount, discounting.state_leak)


@jax.custom_jvp
def inverse(system: System) -> Float[Array, "S S"]:
    """The whole inverse, with zero rows and columns for terminal states."""
    terminal = system.discounting.terminal
    return jnp.where(terminal[None] | terminal[:, None], 0, _invert(*system))


@inverse.defjvp
def _inverse_jvp(primals: tuple[System], tangents: tuple[System]) -> tuple[Array, Array]:
    matrix = inverse(*primals)
    _, flow_change = jax.jvp(System.flow, primals, tangents)
    return matrix, matmul(matrix, matmul(flow_change, matrix))
