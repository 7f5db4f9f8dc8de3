"""Everything that reads transition probabilities. No other module knows how they are stored.

Kernels get one of the two classes, chosen by `batching`. Code for a single model, which JAX
differentiates and maps as usual, calls the functions at the end.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.core import factors, lanes
from jaxmdp.core.products import dot


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """One contiguous matrix per lane, or a single one that all lanes share."""

    probability: Float[Array, "L S A S"]

    @property
    def shared(self) -> bool:
        return len(self.probability) == 1

    def _times(self, vector: Float[Array, "S L"], axis: int) -> Array:
        """Sums the products with `vector` along one axis of each lane's `[S, A, S]` array."""
        if not self.shared:
            vector = lanes.widen(vector, len(self.probability)).T
            return jnp.moveaxis(dot(self.probability, vector, (axis + 1, 1), (0,)), 0, -1)
        if vector.shape[1] == 1:
            return dot(self.probability[0], vector[:, 0], (axis, 0))[..., None]
        return dot(self.probability[0], vector, (axis, 0))

    def _each_state(self, vectors: Float[Array, "L S N"], axis: int) -> Float[Array, "L S M"]:
        """Sums along one axis of each state's `[A, S]` table, with a vector for each state."""
        if self.shared and len(vectors) > 1:
            product = dot(vectors.swapaxes(0, 1), self.probability[0], (2, axis + 1), (0,))
            return product.swapaxes(0, 1)
        vectors = jnp.broadcast_to(vectors, (len(self.probability), *vectors.shape[1:]))
        return dot(self.probability, vectors, (axis + 2, 2), (0, 1))

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        """The mean of `values` at the next state."""
        return self._times(values, 2)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        """The mean change of `values` over one step, and the mean size of that change.

        Differences are taken first, so rounding is relative to the second result.
        """
        change = values.T[:, None] - values.T[..., None]
        mean, size = self._each_state(change, 1), self._each_state(jnp.abs(change), 1)
        return jnp.moveaxis(mean, 0, -1), jnp.moveaxis(size, 0, -1)

    def under(self, policy: Array) -> Self:
        """The one-action chain that actions `[S, L]` or probabilities `[S, A, L]` induce."""
        if self.probability.shape[2] == 1:
            return self
        if policy.ndim == 2:
            rows = policy.T[:, :, None, None]
            return type(self)(jnp.take_along_axis(self.probability, rows, 2, mode="clip"))
        return type(self)(self._each_state(jnp.moveaxis(policy, -1, 0), 0)[:, :, None])

    def push(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """Where a chain moves `mass` in one step."""
        return self._times(mass, 0)[0]

    def net_inflow(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """`push(mass) - mass`, with rounding that neither creates nor destroys mass.

        Each flow is split into a whole number of tiny units, which add up exactly, and a rest
        too small for its rounding to matter.
        """
        info = jnp.finfo(mass.dtype)
        _, exponent = jnp.frexp(jnp.abs(mass).max(0))
        exponent = jnp.maximum(exponent + 2 - info.nmant, info.minexp)
        unit = jnp.ldexp(jnp.ones((), mass.dtype), exponent)
        flow = (mass / unit).T[..., None] * self.probability[:, :, 0]
        # Fixes each product's rounding, which a fused multiply-add would otherwise skip.
        flow = lax.reduce_precision(flow, info.nexp, info.nmant - 1)
        whole = jnp.round(flow)
        net_whole, net_rest = (part.sum(1) - part.sum(2) for part in (whole, flow - whole))
        return (net_whole + net_rest).T * unit

    def _flow(self, discount: Float[Array, "S L"]) -> Float[Array, "L S S"]:
        return discount.T[..., None] * self.probability[:, :, 0]

    def factor(self, discount: Float[Array, "S L"], leak: Float[Array, "S L"]) -> factors.LU:
        """Factors a chain's `I - discount * P`."""
        return factors.decompose(self._flow(discount), leak.T)

    def invert(self, discount: Array, leak: Array) -> Float[Array, "S S L"]:
        """Inverts a chain's `I - discount * P`."""
        return jnp.moveaxis(factors.invert(self._flow(discount), leak.T), 0, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interleaved:
    """Small models with the lane last, so that each CPU vector instruction serves many.

    Their systems are always solved directly, so they need no `push` or `net_inflow`.
    """

    probability: Float[Array, "S A S L"]

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        return lanes.total(self.probability * values, 2)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        change = self.probability * (values - values[:, None, None])
        return lanes.total(change, 2), lanes.total(jnp.abs(change), 2)

    def under(self, policy: Array) -> Self:
        num_actions = self.probability.shape[1]
        if num_actions == 1:
            return self
        weights = lanes.choices(policy, num_actions) if policy.ndim == 2 else policy
        weights = weights.astype(self.probability.dtype)
        return type(self)(lanes.total(self.probability * weights[:, :, None], 1)[:, None])

    def factor(self, discount: Float[Array, "S L"], leak: Float[Array, "S L"]) -> factors.Inverse:
        return factors.eliminate(discount[:, None] * self.probability[:, 0], leak)

    def invert(self, discount: Array, leak: Array) -> Float[Array, "S S L"]:
        return self.factor(discount, leak).matrix


Transitions = Stacked | Interleaved


def expectation(transition: Float[Array, "S A S"], values: Float[Array, "S"]) -> Array:
    """The mean of `values` at the next state, `[S, A]`."""
    return Stacked(transition[None]).expect(values[:, None])[..., 0]


def mixture(transition: Float[Array, "S A S"], policy: Array) -> Float[Array, "S S"]:
    """The chain that actions `[S]` or probabilities `[S, A]` induce."""
    return Stacked(transition[None]).under(policy[..., None]).probability[0, :, 0]
