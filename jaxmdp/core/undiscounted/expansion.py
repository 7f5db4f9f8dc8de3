"""A policy's values near discount 1, term by term, over lanes.

They expand as `gain / leak + bias + leak * delay + ...` (Miller and Veinott, 1969). Each term has
its own table of advantages, and comparing actions means comparing those in order. That is delicate:
an idle loop ties exactly with the exit that it postpones, while a gap of 1e-9 matters if the loop
is left once in 1e9 steps. So each table is built from differences of values and refined, and comes
with the size of what was summed to find each entry, which bounds its rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.core import lanes
from jaxmdp.core.process import Rewards, rounding_factor
from jaxmdp.core.structure.anchored import Structure, analyse
from jaxmdp.core.structure.sparse import SparseStructure
from jaxmdp.core.transitions import Transitions

# Each round gains the digits that the time to reach an anchor leaves.
_MAX_ROUNDS = 12
# Errors with equal signs, and three sets with random ones, which are rarely all small by chance.
_NUM_PROBES = 4
# Multiplying by any of these changes how every entry rounds.
_OTHER_UNITS = (0.587, 0.713, 0.839, 0.941)


class Term(NamedTuple):
    values: Float[Array, "S L"]
    advantages: Float[Array, "S A L"]
    size: Float[Array, "S A L"]


class Gain(NamedTuple):
    """The gain, and the rewards that are left without it."""

    values: Float[Array, "S L"]  # 0 where rounding could explain it
    error: Float[Array, "S L"]  # bounds the rounding in `values`; 0 where all classes have gain 0
    centred: Float[Array, "S L"]  # less the level, and equal where rounding could explain it
    centred_error: Float[Array, "S L"]
    possible: Bool[Array, "S L"]  # false on the way to classes that all have gain 0
    excess: Term  # the start of the bias

    def as_term(self) -> Term:
        zeros = jnp.zeros_like(self.excess.advantages)
        return Term(self.centred, zeros, zeros)


def _gain(
    chain: Transitions,
    structure: Structure | SparseStructure,
    policy: Array,
    rewards: Rewards,
    level: Array,
    bonus: Array | None,
) -> Gain:
    rounding = rounding_factor(structure.num_terms) * jnp.finfo(level.dtype).eps
    reward = jnp.where(jnp.isneginf(rewards.mean), 0, rewards.minus(level))
    size = jnp.abs(reward) + rewards.spread
    if bonus is not None:
        reward, size = reward + bonus[:, None], size + bonus[:, None]
    centred, scale = (structure.limit(lanes.under(policy, table)) for table in (reward, size))
    # A second pass gives a class with one reward exactly that as its gain.
    offset = jnp.where(structure.recurrent, lanes.under(policy, reward) - centred, 0)
    centred += structure.limit(offset)

    # Classes are cleared first, so that one that cancels cannot hide a rarely reached other.
    earning = jnp.abs(level + centred) > rounding * scale
    values, error = structure.mean_gain(
        jnp.where(earning, level + centred, 0),
        jnp.where(earning, rounding * (jnp.abs(level) + scale), 0),
    )
    values = jnp.where(jnp.abs(values) <= error, 0, values)
    merged = structure.merge(centred, rounding * scale)

    # A long wait for a class that cancels must not add up that class's rounding.
    possible = structure.recurrent | (error > 0)
    reward -= jnp.where(possible, merged, -level)[:, None]
    # Nor may one between classes add up the rounding in their mean.
    between = possible & ~structure.recurrent
    drift = jnp.where(between, chain.drift(merged)[0][:, 0], 0)
    reward -= lanes.when(drift != 0, structure.until_anchor, drift)[:, None]
    # Nor may one for a class that pays the very same.
    same = (reward == 0) & (structure.limit(jnp.abs(offset)) <= rounding * scale)[:, None]
    size = jnp.where(same, rewards.spread, size + jnp.where(possible, scale, 0)[:, None])
    excess = Term(jnp.zeros_like(centred), reward, size)
    return Gain(values, error, merged, rounding * scale, possible, excess)


class Expansion(NamedTuple):
    transitions: Transitions
    terminal: Bool[Array, "S L"]
    policy: Array
    structure: Structure | SparseStructure
    gain: Gain

    @classmethod
    def of(
        cls,
        transitions: Transitions,
        rewards: Rewards,
        terminal: Bool[Array, "S L"],
        policy: Array,
        level: Float[Array, "L"],
        bonus: Float[Array, "S L"] | None = None,
    ) -> Expansion:
        """`level` is taken out of the rewards first, so that it costs no digits."""
        chain = transitions.under(policy)
        structure = analyse(chain, terminal)
        gain = _gain(chain, structure, policy, rewards, level, bonus)
        return cls(transitions, terminal, policy, structure, lanes.widen(gain, lanes.count(gain)))

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.structure.stationary.dtype).eps)

    @property
    def rounding(self) -> float:
        return rounding_factor(self.structure.num_terms) * self.eps

    def mean(self, table: Float[Array, "S A L"]) -> Float[Array, "S L"]:
        return lanes.under(self.policy, table)

    def gaps(self, table: Float[Array, "S A L"]) -> Float[Array, "S A L"]:
        return table - self.mean(table)[:, None]

    def drift(self, values: Float[Array, "S L"]) -> tuple[Array, Array]:
        change, size = self.transitions.drift(values)
        ended = self.terminal[:, None]
        return jnp.where(ended, 0, change), jnp.where(ended, 0, size)

    def split(self, vector: Float[Array, "S L"]) -> tuple[Array, Array]:
        """`P* @ vector` and `H @ vector`, for a vector with no gain where the policy has none."""
        mean = jnp.where(self.gain.possible, self.structure.limit(vector), 0)
        excess = self.structure.until_anchor(vector - mean)
        return mean, excess - self.structure.limit(excess)

    def refine(self, start: Term) -> Term:
        """Solves for a term, given a guess of its values and its rewards in place of advantages.

        Each round turns the table into the advantages of a correction, as `estimate` banks values.
        """

        def correct(carry: tuple[Term, Array, Array, Array]) -> tuple[Term, Array, Array, Array]:
            term, guess, going, rounds = carry
            residual = self.mean(term.advantages)
            mean, correction = self.split(residual)
            correction += guess
            change, size = self.drift(correction)
            better = Term(
                term.values + correction,
                (term.advantages - mean[:, None]) + change,
                term.size + size,
            )
            shrank = lanes.peak(self.mean(better.advantages)) < lanes.peak(residual) / 2
            going &= shrank | (rounds == 0)
            term = lanes.select(going, better, term)
            going &= ~self.settled(term) & (rounds < _MAX_ROUNDS)
            return term, jnp.zeros_like(guess), going, rounds + 1

        term = start._replace(values=jnp.zeros_like(start.values))
        carry = term, start.values, jnp.ones(lanes.count(start), bool), jnp.int32(0)
        return lax.while_loop(lambda carry: carry[2].any(), correct, carry)[0]

    def settled(self, term: Term) -> Bool[Array, "L"]:
        """Whether the residuals are down to rounding. Exits rarer than `eps` can prevent that."""
        floor = self.eps * self.mean(term.size) + self.eps**2 * lanes.peak(term.values)
        return ~lanes.largest(jnp.abs(self.mean(term.advantages)) > 2 * floor, 0)

    def leads(self, term: Term) -> Float[Array, "S A L"]:
        """How far each action is ahead of the policy.

        A settled residual is left out: the policy's rounding would swamp a smaller action's.
        """
        return jnp.where(self.settled(term), term.advantages, self.gaps(term.advantages))

    def step_error(self, term: Term) -> Float[Array, "S L"]:
        """A change in each state's reward that would make `term` exact."""
        return self.rounding * self.mean(term.size) + jnp.abs(self.mean(term.advantages))

    def error_bound(self, step_error: Float[Array, "S L"]) -> Float[Array, "S L"]:
        """The most that errors of this size in the rewards can move the bias."""
        gain_error = jnp.where(self.gain.possible, self.structure.limit(step_error), 0)
        total = self.structure.until_anchor(step_error + gain_error)
        return total + self.structure.limit(total)

    def noise(
        self, term: Term, wanted: Bool[Array, "S A L"], tolerance: Array | float = jnp.inf
    ) -> tuple[Float[Array, "S A L"], Float[Array, "S L"]]:
        """How far rounding may have moved the `wanted` leads, and the values.

        Errors in one state reach the others along the chain. Where that could decide a comparison,
        or exceed the values' `tolerance`, it is measured on *probes*: errors of the right size
        with fixed signs.
        """
        step_error = self.step_error(term)
        unresolved = step_error + self.rounding * jnp.abs(term.values)
        local = self.rounding * term.size + jnp.where(self.settled(term), 0, unresolved)[:, None]
        signs = lanes.scrambled(_NUM_PROBES * len(local), local.dtype).reshape(_NUM_PROBES, -1, 1)

        def probe(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            sign = jnp.where(index == 0, 1, 2 * signs[index])
            mean, values = self.split(sign * step_error)
            moved = jnp.abs(self.drift(values)[0]) + jnp.abs(mean)[:, None]
            return jnp.maximum(found[0], moved), jnp.maximum(found[1], jnp.abs(values))

        most = 4 * lanes.peak(self.error_bound(step_error) + step_error)
        close = wanted & (jnp.abs(self.leads(term)) <= local + most)
        count = jnp.where(close.any() | (most > tolerance).any(), _NUM_PROBES, 0).astype(jnp.int32)
        nothing = jnp.zeros_like(local), jnp.zeros_like(step_error)
        carried, value_noise = lax.fori_loop(jnp.int32(0), count, probe, nothing)
        return local + carried, value_noise

    def scatter(self, bias: Term, wanted: Bool[Array, "L"]) -> Float[Array, "L"]:
        """How far the bias moves when its residual is found again in other units.

        Equal entries round alike. Within a block of states that is seldom left their errors add
        up, which probes with fixed signs would miss.
        """
        reward = self.mean(self.gain.excess.advantages)

        def in_other_units(index: Array, most: Array) -> Array:
            unit = jnp.array(_OTHER_UNITS, reward.dtype)[index]
            scaled = lanes.stored((unit * reward, unit * bias.values))
            residual = scaled[0] + self.mean(self.drift(scaled[1])[0])
            return jnp.fmax(most, lanes.peak(self.split(residual)[1]) / unit)

        count = jnp.where(wanted.any(), len(_OTHER_UNITS), 0).astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), count, in_other_units, jnp.zeros_like(bias.values[0]))

    def gain_gaps(self) -> Float[Array, "S A L"]:
        """The gain after each action less the policy's, or 0 where rounding could explain that."""
        term = self.refine(self.gain.as_term())
        leads = self.leads(term)
        return jnp.where(jnp.abs(leads) <= self.noise(term, leads != 0)[0], 0, leads)


class LongRun(NamedTuple):
    """What a policy earns without discounting."""

    gain: Float[Array, "S ..."]
    gain_error: Float[Array, "S ..."]
    bias: Float[Array, "S ..."]
    delay: Float[Array, "S ..."]  # `-H @ bias`, for derivatives
    excess: Float[Array, "S A ..."]  # `reward - gain + P @ bias - bias`
    gain_gaps: Float[Array, "S A ..."]  # the gain after each action less the gain; 0 if a tie
    gain_ahead: Float[Array, "S A ..."]  # the gain after each action; 0 if rounding explains it
    idle: Bool[Array, "S ..."]  # the closed classes that never earn anything

    @classmethod
    def zeros(cls, like: Float[Array, "S A ..."]) -> LongRun:
        table = jnp.zeros(like.shape, like.dtype)
        vector = table[:, 0]
        return cls(vector, vector, vector, vector, table, table, table, vector != 0)

    @property
    def terms(self) -> Float[Array, "3 S ..."]:
        return jnp.stack([self.gain, self.bias, self.delay])


def summarise(expansion: Expansion, bias: Term, gain_gaps: Array) -> LongRun:
    transitions, _, _, structure, gain = expansion
    ahead = transitions.expect(gain.values)
    possible = (jnp.abs(ahead) > transitions.expect(gain.error)) & ~expansion.terminal[:, None]
    lost = (structure.out_of_range() | jnp.isnan(gain.values + bias.values)).any(0)
    return LongRun(
        gain=jnp.where(lost, jnp.nan, gain.values),
        gain_error=gain.error,
        bias=jnp.where(lost, jnp.nan, bias.values),
        delay=-structure.split(bias.values)[1],
        excess=expansion.gaps(bias.advantages),
        gain_gaps=gain_gaps,
        gain_ahead=jnp.where(possible, ahead, 0),
        idle=structure.recurrent & (gain.centred_error == 0) & (gain.values == 0),
    )


def evaluate(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    policy: Array,
    bonus: Float[Array, "S L"] | None,
    *,
    num_lanes: int,
) -> LongRun:
    level = rewards.level(policy)
    expansion = Expansion.of(transitions, rewards, terminal, policy, level, bonus)
    result = summarise(expansion, expansion.refine(expansion.gain.excess), expansion.gain_gaps())
    return result if bonus is None else result._replace(excess=result.excess - bonus[:, None])
