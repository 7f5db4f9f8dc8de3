"""One chain's long-run behaviour without discounting, with derivatives. See `anchored`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.linear import mixing
from jaxmdp.core.linear.implicit import Equation
from jaxmdp.core.linear.system import System
from jaxmdp.core.process import Discounting
from jaxmdp.core.rules import jvp_of_perturbed, keeping_rule
from jaxmdp.core.scheduling.batching import scheduled
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.structure import graph, propagation, reduction, stopped
from jaxmdp.core.structure.anchored import analyse, dense
from jaxmdp.core.successors import Transition
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.transitions.dense import Stacked

# A closure takes about as long as this many passes, and is not slowed by long paths.
_MAX_PASSES = 64


class Chain(NamedTuple):
    """The chain `P` that a policy induces. Terminal states absorb, whatever their rows hold.

    Derivatives hold for changes that keep the number of closed classes, as no others have any.
    Results are NaN where they depend on more steps than the float type can count.
    """

    transition: Transition
    policy: Array
    terminal: Bool[Array, "S"]

    def classes(self) -> tuple[Bool[Array, "S S"], Bool[Array, "S"]]:
        """Which states (columns) each state can reach, itself included, and which recur."""
        return _classes(*lax.stop_gradient(self))

    def reached(self, start: Bool[Array, "S"]) -> tuple[Bool[Array, "S"], Bool[Array, "S"]]:
        """Which states can be reached from those in `start`, and which recur."""
        return _reached(*lax.stop_gradient(self), start)

    def reaching(self, goal: Bool[Array, "S"]) -> Bool[Array, "S"]:
        """Which states can reach one in `goal`, or are in it."""
        return _reaching(*lax.stop_gradient(self), goal)

    def step(self, vector: Float[Array, "S"], transpose: bool = False) -> Float[Array, "S"]:
        """`P @ vector`."""
        one = jnp.ones((), vector.dtype)
        system = System(self.transition, self.policy, Discounting(one, 0 * one, self.terminal))
        return system.step(vector, transpose) + jnp.where(self.terminal, vector, 0)

    def distribution(self, start: Float[Array, "S"]) -> Float[Array, "S"]:
        """`start @ P*`: the long-run share of time in each state."""
        return keeping_rule(_distribution)(self, start)

    def total(self, vector: Float[Array, "S"]) -> Float[Array, "S"]:
        """`(I - P)^-1 @ vector` on the states that are not terminal, and 0 on the others.

        Every state must be able to reach a terminal one.
        """
        held = lax.stop_gradient(self)

        def live(vector: Array) -> Array:
            return jnp.where(self.terminal, 0, vector)

        total = lax.custom_linear_solve(
            lambda x: x - live(self.step(x)),
            varying_like(live(vector), self),
            lambda _, b: _TOTALS[False](*held, b),
            lambda _, b: _TOTALS[True](*held, b),
        )
        return live(total)

    def expand(self, sources: Float[Array, "N S"], transpose: bool = False) -> Float[Array, "N S"]:
        """Solves `x[n - 1] + (I - P) @ x[n] = sources[n]`, where `x[-1] = 0 = P* @ x[N - 1]`.

        Sources `[0, r, 0]` give the gain and bias of `r`, and a third term that only their
        derivatives need: those of the last term leave out changes in `P*`.
        """
        held = lax.stop_gradient(self)

        def multiply(terms: Array) -> Array:
            ahead = jax.vmap(lambda term: self.step(term, transpose))(terms)
            return terms - ahead + jnp.pad(terms[:-1], ((1, 0), (0, 0)))

        return lax.custom_linear_solve(
            multiply,
            varying_like(sources, self),
            lambda _, b: EXPANSIONS[transpose](*held, b),
            lambda _, b: EXPANSIONS[not transpose](*held, b[::-1])[::-1],
        )


@scheduled
def _classes(
    transitions: Transitions, policy: Array, terminal: Array, *, num_lanes: int
) -> tuple[Array, Array]:
    reach = graph.closure(dense(transitions.under(policy), terminal) > 0)
    return reach, graph.recurrent(reach)


@functools.partial(scheduled, by_state=True)
def _reached(
    transitions: Transitions, policy: Array, terminal: Array, start: Array, *, num_lanes: int
) -> tuple[Array, Array]:
    chain = transitions.under(policy)
    if matrix_free(chain):
        moves = chain.moves(terminal)
        recurrent = propagation.classes(moves, len(start)).recurrent
        return propagation.reached(moves, start)[0], recurrent
    reach = graph.closure(dense(chain, terminal) > 0)
    return lanes.largest(reach & start[:, None], 0), graph.recurrent(reach)


@scheduled
def _reaching(
    transitions: Transitions, policy: Array, terminal: Array, goal: Array, *, num_lanes: int
) -> Bool[Array, "S L"]:
    chain = transitions.under(policy)

    def grow(found: Array) -> Array:
        return found | (~terminal & (chain.expect(found.astype(chain.dtype))[:, 0] > 0))

    def by_closure(_: Array) -> Array:
        return lanes.largest(graph.closure(dense(chain, terminal) > 0) & found[None], 1)

    found, passes = propagation.fixed_point(grow, lanes.widen(goal, num_lanes), _MAX_PASSES)
    if len(goal) < _MAX_PASSES:
        return found
    return lanes.when(passes == _MAX_PASSES, by_closure, found)


def _total(
    transitions: Transitions,
    policy: Array,
    terminal: Bool[Array, "S L"],
    vector: Float[Array, "S L"],
    *,
    num_lanes: int,
    transpose: bool,
) -> Float[Array, "S L"]:
    vector = lanes.widen(vector, num_lanes)
    return stopped.total(transitions.under(policy), terminal, vector, transpose)


_TOTALS = [scheduled(functools.partial(_total, transpose=flag)) for flag in (False, True)]


def _expand(
    transitions: Transitions,
    policy: Array,
    terminal: Bool[Array, "S L"],
    sources: Float[Array, "N S L"],
    *,
    num_lanes: int,
    transpose: bool,
) -> Float[Array, "N S L"]:
    structure = analyse(transitions.under(policy), terminal)

    def next_term(excess: Array, source: Array) -> tuple[Array, Array]:
        mean, next_excess = structure.split(source - excess, transpose)
        return next_excess, jnp.stack([mean, next_excess])

    sources = lanes.widen(sources, num_lanes)
    means, excesses = lax.scan(next_term, jnp.zeros_like(sources[0]), sources)[1].swapaxes(0, 1)
    terms = excesses + jnp.pad(means[1:], ((0, 1), (0, 0), (0, 0)))
    return jnp.where(structure.out_of_range().any(0), jnp.nan, terms)


EXPANSIONS = [
    scheduled(functools.partial(_expand, transpose=flag), by_state=True) for flag in (False, True)
]


@scheduled
def _limit_from(
    transitions: Transitions, policy: Array, terminal: Array, start: Array, *, num_lanes: int
) -> Float[Array, "S L"]:
    chain, start = lanes.stored(transitions.under(policy)), lanes.widen(start, num_lanes)

    def directly(_: Array) -> Array:
        structure = analyse(chain, terminal)
        # However long it takes, all mass ends in the closed class if there is only one.
        matters = structure.recurrent | (structure.anchors.sum(0) > 1)
        lost = (structure.out_of_range() & matters).any(0)
        return jnp.where(lost, jnp.nan, structure.limit(start, transpose=True))

    def exactly(_: Array) -> Array:
        if reduction.pays(chain, len(start)):
            shares, holds = reduction.settle(dense(chain, terminal), start)
        else:
            shares, holds = stopped.stationary(chain, start)
            shares, holds = shares * lanes.total(start, 0), holds & ~terminal.any(0)
        return lanes.when(~holds, directly, shares)

    if not (mixing.pays(chain) and isinstance(chain, Stacked)):
        return exactly(start)
    shares, found = mixing.stationary(chain, lanes.widen(~terminal.any(0), num_lanes))
    return lanes.when(~found, exactly, shares * lanes.total(start, 0))


@jax.custom_jvp
def _distribution(chain: Chain, start: Array) -> Array:
    return _limit_from(*chain, start)


@_distribution.defjvp
def _distribution_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    def by_expansion(chain: Chain, start: Array) -> Array:
        return chain.expand(jnp.stack([jnp.zeros_like(start), start]), transpose=True)[0]

    return jax.jvp(by_expansion, primals, tangents)


def gain_and_bias(equation: Equation, terms: Float[Array, "3 S"]) -> tuple[Array, Array]:
    """Adds derivatives to the gain and bias, given the `terms` that `Chain.expand` would find."""
    # Stacked, they may have a batch axis second, which jax 0.10 confuses with the tangent's.
    gain, bias, _ = keeping_rule(_known_terms)(equation, tuple(lax.stop_gradient(terms)))
    return gain, bias


def _chain(equation: Equation) -> Chain:
    process = equation.process
    return Chain(process.transition, equation.policy, process.discounting.terminal)


@jax.custom_jvp
def _known_terms(equation: Equation, terms: tuple[Array, ...]) -> tuple[Array, ...]:
    return terms


def _known_terms_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    terms = keeping_rule(_known_terms)(*primals)
    # Probabilities sum to 1, so constants have no derivative. Left in, they would cost digits.
    gain = lax.stop_gradient(terms[0])
    centred = jnp.stack(terms).at[0].add(-lanes.nearest_zero(gain.min(), gain.max()))

    def sources(equation: Equation) -> Array:
        rewards = equation.process.rewards
        reward = jnp.where(jnp.isneginf(rewards.mean), 0, rewards.minus(gain[:, None]))
        earned = (equation.system.weights() * reward).sum(1)
        earned += 0 if equation.bonus is None else equation.bonus
        earned = jnp.where(equation.process.discounting.terminal, 0, earned)
        return jax.vmap(_chain(equation).step)(centred).at[1].add(earned)

    changes = _chain(primals[0]).expand(jvp_of_perturbed(sources, primals[:1], tangents[:1]))
    return terms, tuple(changes)


_known_terms.defjvp(_known_terms_jvp, symbolic_zeros=True)
