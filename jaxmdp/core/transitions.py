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


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` at full precision: by default NVIDIA cards keep only ten bits of a float32."""
    return jnp.einsum(subscripts, *operands, precision="highest")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """One contiguous matrix per lane, or a single one that all lanes share."""

    probability: Float[Array, "L S A S"]

    @property
    def shared(self) -> bool:
        return len(self.probability) == 1

    def expect(self, values: Float[Array, "S L"]) -> Float[Array, "S A L"]:
        """The mean of `values` at the next state."""
        if self.shared:
            return contract("sat,tl->sal", self.probability[0], values)
        values = lanes.widen(values, len(self.probability))
        return contract("lsat,tl->sal", self.probability, values)

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        """The mean change of `values` over one step, and the mean size of that change.

        Differences are taken first, so rounding is relative to the second result.
        """
        change = values.T[:, None] - values.T[..., None]
        subscripts = "sat,lst->sal" if self.shared else "lsat,lst->sal"
        probability = self.probability[0] if self.shared else self.probability
        return (
            contract(subscripts, probability, change),
            contract(subscripts, probability, jnp.abs(change)),
        )

    def under(self, policy: Array) -> Self:
        """The one-action chain that actions `[S, L]` or probabilities `[S, A, L]` induce."""
        if self.probability.shape[2] == 1:
            return self
        if policy.ndim == 2:
            rows = policy.T[:, :, None, None]
            return type(self)(jnp.take_along_axis(self.probability, rows, 2, mode="clip"))
        if self.shared:
            return type(self)(contract("sat,sal->lst", self.probability[0], policy)[:, :, None])
        policy = lanes.widen(policy, len(self.probability))
        return type(self)(contract("lsat,sal->lst", self.probability, policy)[:, :, None])

    def push(self, mass: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """Where a chain moves `mass` in one step."""
        if self.shared:
            return contract("st,sl->tl", self.probability[0, :, 0], mass)
        return contract("lst,sl->tl", self.probability[:, :, 0], mass)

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
