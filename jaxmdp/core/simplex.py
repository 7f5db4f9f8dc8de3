"""The best mixture of a few options under a few limits, by the revised simplex method.

Each option has a *score* `[1 + K]`: its objective, and its surplus over each of `K` limits. None
of a mixture's surpluses may be negative. Until such a mixture is known, a *loan* makes up what is
missing, and the objective is to repay it.

The variables are the `K` surpluses, the loan, and then the options' weights. The first equation
sums the weights, and the others define the surpluses.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.scheduling.sharding import varying_like

# A step may take a variable this many roundings below 0, if that allows a larger pivot.
_OVERSHOOT = 2
# Only cycling needs more.
_PIVOTS_PER_ROW = 4


class Vertex(NamedTuple):
    """The variables that may be nonzero, and their values."""

    basis: Int[Array, "1+K"]
    values: Float[Array, "1+K"]

    @classmethod
    def only(cls, option: Array | int, surplus: Float[Array, "K"], credit: Array) -> Vertex:
        """All the weight on one option, which has this surplus, with the loan that it needs."""
        places = jnp.arange(len(surplus), dtype=jnp.int32)
        loan = jnp.maximum((-surplus / credit).max(), 0)
        binding = (places == lax.argmax(-surplus / credit, 0, jnp.int32)) & (loan > 0)
        basis = jnp.where(binding, len(surplus), places)
        values = jnp.where(binding, loan, jnp.maximum(surplus + loan * credit, 0))
        return cls(jnp.append(basis, jnp.int32(option + len(surplus) + 1)), jnp.append(values, 1))

    @property
    def options(self) -> Int[Array, "1+K"]:
        """The option in each place of the basis. -1 for the loan, and less for a surplus."""
        return self.basis - len(self.basis)

    @property
    def loan(self) -> Float[Array, ""]:
        return jnp.where(self.options == -1, self.values, 0).sum()

    def members(self, num_options: int) -> Bool[Array, "1+K N"]:
        return self.options[:, None] == jnp.arange(num_options, dtype=jnp.int32)[None]

    def weights(self, num_options: int) -> Float[Array, "N"]:
        return jnp.where(self.members(num_options), self.values[:, None], 0).sum(0)


class Programme(NamedTuple):
    scores: Float[Array, "N 1+K"]
    scale: Float[Array, "1+K"]  # the size of the terms in the mixture's score
    credit: Float[Array, "K"]  # what a loan of 1 adds to each surplus
    repaying: Bool[Array, ""]

    def maximize(self, start: Vertex, rtol: float) -> tuple[Vertex, Float[Array, "K"]]:
        """The best vertex, and the price of each limit there.

        Gains of less than `rtol` of the scale are taken for noise.
        """
        objective, terms = self._variables()
        units = jnp.abs(terms).max(1)
        objective, terms = objective / units, terms / units[:, None]
        weight_per_unit = jnp.where(terms[:, 0] > 0, terms[:, 0], 1)

        def step(carry: tuple[Vertex, Array, Array, Array]) -> tuple[Vertex, Array, Array, Array]:
            (basis, values), _, _, count = carry
            equations = _Basis.of(terms[basis])
            vertex, duals = (
                Vertex(basis, equations.refine(values)),
                equations.duals(objective[basis]),
            )

            charges = terms * duals[None]
            mixture_size = (1 + jnp.abs(duals[1:]).sum()) * weight_per_unit
            noise = rtol * jnp.maximum(mixture_size, lanes.total(jnp.abs(charges), 1))
            gains = (objective - lanes.total(charges, 1) - noise).at[basis].set(0)
            entering = lax.argmax(gains, 0, jnp.int32)
            going = (gains[entering] > 0) & (count < _PIVOTS_PER_ROW * len(basis))
            pivoted = _pivot(vertex, entering, equations.combination(terms[entering]))
            return lanes.select(going, pivoted, vertex), duals, going, count + 1

        start = start._replace(values=start.values * units[start.basis])
        carry = varying_like(
            (start, jnp.zeros_like(self.scale), jnp.bool_(True), jnp.int32(0)), self
        )
        (basis, values), duals, *_ = lax.while_loop(lambda carry: carry[2], step, carry)
        return Vertex(basis, values / units[basis]), self._prices(duals)

    def follow(self, vertex: Vertex, change: Float[Array, "1+K 1+K"]) -> tuple[Array, Array]:
        """A vertex's weights and prices, with derivatives from those of `change`, which is 0.

        `change` adds to the score of the option in each place of the basis. Weights are in that
        order too, and 0 in the other places.
        """
        is_option = vertex.options >= 0
        change = jnp.where(is_option[:, None], change / self.scale[None], 0)
        objective, terms = (part[vertex.basis] for part in self._variables())
        values, duals = vertex.values, _Basis.of(terms).duals(objective)
        extra, change = change[:, 0], change.at[:, 0].set(0)
        values -= jnp.linalg.solve((terms + change).T, (change * values[:, None]).sum(0))
        duals += jnp.linalg.solve(terms + change, extra - (change * duals[None]).sum(1))
        return jnp.where(is_option, values, 0), self._prices(duals)

    def _variables(self) -> tuple[Float[Array, "V"], Float[Array, "V 1+K"]]:
        """Each variable's objective, and its term in each equation."""
        surpluses = -jnp.eye(len(self.credit), len(self.scale), 1, self.scale.dtype)
        loan = jnp.pad(self.credit, (1, 0)).at[0].set(jnp.where(self.repaying, -1, -jnp.inf))
        options = self.scores.at[:, 0].set(jnp.where(self.repaying, 0, self.scores[:, 0]))
        table = jnp.concatenate([surpluses, loan[None], options]) / self.scale[None]
        is_option = jnp.arange(len(table)) >= len(self.scale)
        return table[:, 0], table.at[:, 0].set(is_option.astype(table.dtype))

    def _prices(self, duals: Float[Array, "1+K"]) -> Float[Array, "K"]:
        return jnp.where(duals[1:] > 0, 0, 0 - duals[1:]) * (self.scale[0] / self.scale[1:])


class _Basis(NamedTuple):
    """The terms of the variables in a basis, factored."""

    terms: Float[Array, "1+K 1+K"]
    factors: tuple[Array, Array]

    @classmethod
    def of(cls, terms: Array) -> _Basis:
        return cls(terms, lu_factor(terms.T))

    def combination(self, sums: Float[Array, "1+K"]) -> Float[Array, "1+K"]:
        """The values that give these sums."""
        return lu_solve(self.factors, sums)

    def refine(self, values: Float[Array, "1+K"]) -> Float[Array, "1+K"]:
        """Removes the rounding that pivots have left, unless a near-singular basis adds more."""

        def residual(values: Array) -> Array:
            return lanes.weighted_total(self.terms, values[:, None], 0).at[0].add(-1)

        refined = jnp.maximum(values - self.combination(residual(values)), 0)
        better = jnp.abs(residual(refined)).max() < jnp.abs(residual(values)).max()
        return jnp.where(better, refined, values)

    def duals(self, objective: Float[Array, "1+K"]) -> Float[Array, "1+K"]:
        """The mixture's objective, and minus the price of each limit."""
        duals = lu_solve(self.factors, objective, trans=1)
        # A price far below the rounding of the others still counts against a prohibitive cost.
        residual = objective - lanes.weighted_total(self.terms, duals[None], 1)
        return duals + lu_solve(self.factors, residual, trans=1)


def _pivot(vertex: Vertex, entering: Int[Array, ""], rates: Float[Array, "1+K"]) -> Vertex:
    """Raises a variable, which lowers those in the basis at these rates, until one reaches 0."""
    basis, values = vertex
    # Harris's ratio test (1973): of the variables that reach 0 about first, the fastest leaves.
    overshoot = _OVERSHOOT * jnp.finfo(rates.dtype).eps
    furthest = jnp.where(rates > 0, (values + overshoot) / rates, jnp.inf).min()
    leaving = lax.argmax(jnp.where(values / rates <= furthest, rates, 0), 0, jnp.int32)
    step = values[leaving] / rates[leaving]
    # Updated values keep to the equations however close to singular the basis is.
    values = jnp.maximum(values - step * rates, 0).at[leaving].set(step)
    return Vertex(basis.at[leaving].set(entering), values)
