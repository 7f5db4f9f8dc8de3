"""The linear system `(I - discount * P) x = b` of one model and policy, with its derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear.chain_solver import solve_chain
from jaxmdp.core.process import Discounting
from jaxmdp.core.products import matmul
from jaxmdp.core.rules import jvp_of_perturbed, keeping_rule
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.successors import Transition
from jaxmdp.core.transitions import Transitions, as_dense
from jaxmdp.core.transitions.one_model import action_weights, arrivals, expectation, mixture


class System(NamedTuple):
    """`I - discount * P` on the states that are not terminal. Solutions are 0 on the others."""

    transition: Transition
    policy: Array
    discounting: Discounting

    def flow(self) -> Float[Array, "S S"]:
        return self.discounting.state_discount[:, None] * mixture(self.transition, self.policy)

    def weights(self) -> Float[Array, "S A"]:
        return action_weights(self.transition, self.policy)

    def step(self, vector: Float[Array, "S"], transpose: bool = False) -> Float[Array, "S"]:
        """`flow() @ vector`, without a matrix for each member that shares the transitions."""
        weights = self.discounting.state_discount[:, None] * self.weights()
        if transpose:
            return arrivals(self.transition, weights * vector[:, None])
        return lanes.weighted_total(expectation(self.transition, vector), weights, 1)

    def live(self, vector: Float[Array, "S"]) -> Float[Array, "S"]:
        return jnp.where(self.discounting.terminal, 0, vector)

    def solve(self, vector: Float[Array, "S"], transpose: bool = False) -> Float[Array, "S"]:
        held = lax.stop_gradient(self)

        def multiply(x: Array) -> Array:
            return x - self.step(x, transpose)

        def forward(_: object, b: Array) -> Array:
            return _solve(*held, held.live(b), None)

        def backward(_: object, b: Array) -> Array:
            return held.live(_solve(*held, None, b))

        solvers = (backward, forward) if transpose else (forward, backward)
        vector = varying_like(self.live(vector), self)
        return self.live(lax.custom_linear_solve(multiply, vector, *solvers))

    def known_visits(self, source: Float[Array, "S"], visits: Float[Array, "S"]) -> Array:
        """`solve(source, transpose=True)`, derivatives included, when its value is at hand."""
        return keeping_rule(_known_visits)(self, source, lax.stop_gradient(self.live(visits)))

    def inverse(self) -> Float[Array, "S S"]:
        return keeping_rule(_inverse)(self)


@functools.partial(scheduled, by_state=True)
def _solve(
    transitions: Transitions,
    policy: Array,
    discounting: Discounting,
    reward: Float[Array, "S L"] | None,
    source: Float[Array, "S L"] | None,
    *,
    num_lanes: int,
) -> Float[Array, "S L"] | None:
    values, visits = solve_chain(transitions.under(policy), discounting, reward, source, num_lanes)
    return visits if values is None else values.gain / discounting.leak + values.deviation


@jax.custom_jvp
def _known_visits(system: System, source: Array, visits: Array) -> Array:
    return visits


def _known_visits_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    system, source, _ = primals
    visits = keeping_rule(_known_visits)(*primals)

    def inflow(system: System, source: Array) -> Array:
        return source + system.step(visits, transpose=True)

    return visits, system.solve(jvp_of_perturbed(inflow, (system, source), tangents[:2]), True)


_known_visits.defjvp(_known_visits_jvp, symbolic_zeros=True)


@scheduled
def _invert(
    transitions: Transitions, policy: Array, discounting: Discounting, *, num_lanes: int
) -> Float[Array, "S S L"]:
    return as_dense(transitions.under(policy)).invert(discounting)


@jax.custom_jvp
def _inverse(system: System) -> Float[Array, "S S"]:
    terminal = system.discounting.terminal
    return jnp.where(terminal[None] | terminal[:, None], 0, _invert(*system))


def _inverse_jvp(primals: tuple[System], tangents: tuple[System]) -> tuple[Array, Array]:
    matrix = primals[0].inverse()
    flow_change = jvp_of_perturbed(System.flow, primals, tangents)
    return matrix, matmul(matrix, matmul(flow_change, matrix))


_inverse.defjvp(_inverse_jvp, symbolic_zeros=True)
