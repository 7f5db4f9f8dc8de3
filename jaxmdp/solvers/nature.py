"""Policy iteration for nature, which picks the rows of one model, against an agent that responds.

The agent's problem is solved in full before nature changes its rows, so values move one way and
the iteration ends (Hoffman and Karp, 1966). Changing both at once can cycle. Once nature has no
regret, the agent's residuals are those of the robust equation, and its error bound carries over.

Nature may need differences of values that their rounding hides. The values so far are then banked,
as in `core/iteration/estimate`, and the rounds that follow find only their small errors.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes, successors
from jaxmdp.core.linear.implicit import FixedPoint
from jaxmdp.core.process import Process, Rewards, rounding_factor
from jaxmdp.core.scheduling.gate import for_any_member, if_needed, only_if_needed
from jaxmdp.core.successors import Successors, probabilities
from jaxmdp.core.transitions.ball import Shift, ranks
from jaxmdp.core.transitions.one_model import expectation
from jaxmdp.inputs import is_amount
from jaxmdp.model import MDP, as_process, signed

# Good news may travel one state a round. This many more rounds mean that rounding is in the way.
_SPARE_ROUNDS = 50
_MAX_DEPOSITS = 3
_FIRST_SWEEPS = 3


class Response(NamedTuple):
    """What the agent makes of one choice of rows."""

    point: FixedPoint
    iterations: Int[Array, ""]
    can_go_on: Bool[Array, ""]
    details: Any


class Ending(NamedTuple):
    shift: Shift  # nature's best reply to the values
    point: FixedPoint
    response: Response
    iterations: Int[Array, ""]
    settled: Bool[Array, ""]
    error_bound: Float[Array, ""]  # on top of the agent's own


class _Round(NamedTuple):
    rows: Float[Array, "S A N"]
    bank: Float[Array, "S"]
    guess: Float[Array, "S"]
    active: Bool[Array, ""]
    rounds: Int[Array, ""]
    deposits: Int[Array, ""]
    iterations: Int[Array, ""]
    ending: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nature:
    mdp: MDP
    budget: Float[Array, "S A"]  # the probability that may move
    valid: Bool[Array, ""]
    sign: int = dataclasses.field(metadata={"static": True})  # 1 against the agent, -1 for it

    @classmethod
    def of(cls, mdp: MDP, radius: Float[Array, "#S #A"], optimistic: bool) -> Self:
        valid = mdp._valid & is_amount(radius).all()
        budget = jnp.where(mdp._used, jnp.where(radius >= 2, 1, radius / 2), 0)
        valid &= as_process(mdp).discounting.leak > 0
        return cls(mdp, budget, valid, -1 if optimistic else 1)

    def process(self, shift: Shift) -> Process:
        """The model after `shift`, with derivatives."""
        return self._with_rows(shift.apply(probabilities(self.mdp.transition), self.budget))

    def play(self, respond: Partial, rtol: Any, guess: Array | None) -> Ending:
        """Alternates with `respond(process, guess, iterations so far, needed)` until settled."""
        self, respond, rtol, guess = lax.stop_gradient((self, respond, rtol, guess))
        zeros, count = jnp.zeros_like(self.mdp.initial), jnp.zeros_like(self.valid, jnp.int32)
        guess = self._rough_values() if guess is None else guess
        _, rows, _ = self._reply(zeros, guess)
        start = _Round(rows, zeros, guess, self.valid, count, count, count, None)

        def unfinished(state: _Round) -> Array:
            return state.active | (state.rounds == 0)

        def step(state: _Round) -> _Round:
            arguments = self, respond, rtol, state._replace(ending=None)
            return only_if_needed(Nature._round)(unfinished(state), arguments, state)

        shapes = Nature._round.eval_shape(self, respond, rtol, start).ending
        start = start._replace(ending=jax.tree.map(jnp.zeros_like, shapes))
        end = lax.while_loop(lambda state: for_any_member(unfinished(state)), step, start).ending
        return end._replace(error_bound=end.error_bound + self._rounding_of_rows(end))

    @jax.jit
    def _round(self, respond: Partial, rtol: Any, state: _Round) -> _Round:
        mdp, bank, process = self.mdp, state.bank, self._with_rows(state.rows)
        response = respond(
            self._less_bank(process, bank, state.deposits > 0),
            state.guess,
            state.iterations,
            state.active,
        )
        gain, rest, advantages = response.point
        leak, eps = process.discounting.leak, jnp.finfo(mdp.dtype).eps
        tolerance = rtol * lanes.peak(gain + leak * (bank + rest))

        shift, reply, worth = self._reply(bank, rest)
        terms = (state.rows - reply) * worth
        regret = self.sign * lanes.total(terms, 2)
        noise = rounding_factor(reply.shape[2]) * eps * lanes.total(jnp.abs(terms), 2)
        # Outcomes that differ by less than the rounding of `rest` may be in the wrong order.
        blur = 4 * eps * lanes.peak(rest) * self.budget.max()

        improves = lanes.stored(regret - noise > jnp.maximum(tolerance / 2, blur))
        settled = ~improves.any() & (blur <= tolerance / 2)
        deposit = ~improves.any() & ~settled
        point = FixedPoint(gain, bank + rest, advantages)
        iterations = state.iterations + response.iterations
        per_step = jnp.maximum((regret + noise + advantages).max(), 0) + blur
        error_bound = per_step / leak + eps * lanes.peak(bank)
        patient = state.rounds < _SPARE_ROUNDS + 2 * mdp.num_states
        patient &= ~deposit | (state.deposits < _MAX_DEPOSITS)
        return _Round(
            rows=jnp.where(improves[..., None], reply, state.rows),
            bank=jnp.where(deposit, bank + rest, bank),
            guess=gain / leak + jnp.where(deposit, 0, rest),
            active=state.active & ~settled & response.can_go_on & patient & jnp.isfinite(blur),
            rounds=state.rounds + 1,
            deposits=state.deposits + deposit.astype(jnp.int32),
            iterations=iterations,
            ending=Ending(shift, point, response, iterations, settled, error_bound),
        )

    def _reply(self, bank: Array, rest: Array) -> tuple[Shift, Array, Array]:
        """The best shift against values `bank + rest`, its rows, and each outcome's worth."""
        nominal, worth = probabilities(self.mdp.transition), self._worth(bank, rest)
        shift = Shift.of(nominal, self.budget, self._ranks(bank, rest, worth))
        return shift, lanes.stored(shift.apply(nominal, self.budget)), worth

    def _rough_values(self) -> Float[Array, "S"]:
        """A few sweeps of the model as given, which put most states in the right order."""
        transition, rewards, discounting = as_process(self.mdp)

        def sweep(_: Array, values: Array) -> Array:
            future = discounting.state_discount[:, None] * expectation(transition, values)
            return lanes.best(rewards.mean + future)

        return lax.fori_loop(0, _FIRST_SWEEPS, sweep, lanes.best(rewards.mean))

    def _rounding_of_rows(self, end: Ending) -> Float[Array, ""]:
        """How far the values can move through rounding in the probability that is shifted."""
        nominal, deviation = probabilities(self.mdp.transition), end.point.deviation
        size = jnp.abs(self._worth(jnp.zeros_like(deviation), deviation))
        shifted = self.budget * lanes.largest(size, 2) + lanes.total(nominal * size, 2)
        noise = rounding_factor(nominal.shape[2]) * jnp.finfo(size.dtype).eps * shifted
        per_step = (jnp.where(self.budget > 0, noise, 0) + end.point.advantages).max()
        return jnp.maximum(per_step, 0) / as_process(self.mdp).discounting.leak

    def _with_rows(self, rows: Float[Array, "S A N"]) -> Process:
        mdp = self.mdp
        transition = successors.reweighted(mdp.transition, rows)
        if mdp.reward.ndim < 3:
            return as_process(mdp)._replace(transition=transition)
        return as_process(mdp.replace(transition=transition, action_mask=mdp.available))

    def _change(self, values: Float[Array, "S"]) -> Float[Array, "S #A N"]:
        """How much each outcome adds to `values`."""
        return successors.of_outcomes(self.mdp.transition, values) - values[:, None, None]

    def _less_bank(self, process: Process, bank: Float[Array, "S"], banked: Array) -> Process:
        """The model with the same advantages, whose values are lower by `bank`."""
        transition, (mean, remainder, spread), discounting = process

        def drift() -> tuple[Array, Array]:
            flow = probabilities(transition) * self._change(bank)
            return lanes.total(flow, 2), lanes.total(jnp.abs(flow), 2)

        change, size = if_needed(banked, drift, (jnp.zeros_like(mean),) * 2)
        discount, leaked = discounting.state_discount[:, None], discounting.leak * bank[:, None]
        remainder += discount * change - leaked
        spread += discount * size + jnp.abs(leaked)
        return process._replace(rewards=Rewards(mean, remainder, spread))

    def _worth(self, bank: Array, rest: Array) -> Float[Array, "S #A N"]:
        """What each outcome is worth to the agent, less a constant for each row."""
        mdp = self.mdp
        worth = mdp.discount * (self._change(bank) + self._change(rest))
        if mdp.reward.ndim < 3:
            return worth
        excess = signed(mdp, mdp.reward - mdp._action_reward[..., None])
        return worth + jnp.where(jnp.isfinite(excess) & mdp._used[..., None], excess, 0)

    def _ranks(self, bank: Array, rest: Array, worth: Array) -> Int[Array, "#S #A N"]:
        mdp = self.mdp
        if mdp.reward.ndim == 3:
            # An outcome without a finite reward gets no probability.
            return ranks(jnp.where(jnp.isfinite(mdp.reward), self.sign * worth, jnp.inf))
        if isinstance(mdp.transition, Successors):
            return ranks(self.sign * worth)
        # One order serves all rows. The second key is what rounding takes from the first.
        values = lanes.stored(bank + rest)
        return ranks(self.sign * values, self.sign * ((bank - values) + rest))[None, None]
