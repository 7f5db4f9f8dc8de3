"""The shortcut for a policy that always reaches a terminal state.

Add to its values a few times the errors that are still to come. If that makes every advantage
negative, then no policy that ends earns more than the sum, and any other loses for ever. Each state
has its own errors, so a huge penalty blurs nothing in the states that avoid it.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import Discounting, Rewards, default_rtol, rounding_factor
from jaxmdp.core.structure import propagation
from jaxmdp.core.transitions import Transitions, as_dense, matrix_free, shortlist
from jaxmdp.core.transitions.split import Split
from jaxmdp.core.undiscounted.shortcut import trials
from jaxmdp.core.undiscounted.shortcut.trials import Trial, Verdict

# A larger multiple would let an action that is clearly better pass.
_MAX_MULTIPLE = 8
# The terms that a step rounds are seldom more than this many times its reward.
_USUAL_SIZE = 4
# Sweeps allowed for each step of the longest way to the end, and at least. Mazes need about two.
_SWEEPS_PER_DEPTH, _MIN_SWEEPS = 16, 256
_SWEEPS_PER_CHECK = 8
# Smaller dense chains are eliminated in about the time that listing and sweeping them takes.
_MIN_LISTED_STATES = 512

# Takes a vector that is 0 in terminal states, and gives its expected sum up to them.
_Total = Callable[[Float[Array, "S L"]], Float[Array, "S L"]]


def confirm(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    actions: Int[Array, "S L"],
    limit: Int[Array, "L"],
    *,
    num_lanes: int,
) -> Trial:
    """Tries `actions` and improvements, up to `limit` policies."""
    table = lanes.widen(rewards.minus(0), num_lanes)
    applies = terminal.any(0) & ~rewards.too_faint(transitions.num_terms)
    limit = lanes.widen(jnp.where(applies, limit, 0), num_lanes)

    def attempt(transitions: Transitions, method: Callable[..., _Total], limit: Array) -> Trial:
        judge = _judge(transitions, table, rewards.spread, terminal, method)
        return trials.run(judge, table, actions, limit)

    if matrix_free(transitions):
        return attempt(transitions, _by_sweeps, limit)
    if not shortlist.suits(transitions) or len(table) < _MIN_LISTED_STATES:
        return attempt(transitions, _by_elimination, limit)
    blank = trials.untried(table, actions, jnp.zeros(num_lanes, bool))
    swept = shortlist.if_rows_fit(
        transitions, table, terminal, limit > 0, lambda x, _: attempt(x, _by_sweeps, limit), blank
    )
    failed = ~swept.verdict.holds
    return lanes.replace(failed, lambda: attempt(transitions, _by_elimination, limit), swept)


def _by_elimination(chain: Transitions, terminal: Bool[Array, "S L"]) -> _Total:
    one = jnp.ones(1, chain.dtype)
    return as_dense(chain).eliminate(Discounting(one, 0 * one, terminal)).solve


def _by_sweeps(chain: Split, terminal: Bool[Array, "S L"]) -> _Total:
    """Gives NaN if the chain takes much longer to end than it could.

    `stopped.total` would need the chain to mix first, which one that heads for its end never does.
    """
    ends, depth = propagation.highest(chain.moves(terminal), terminal.astype(jnp.int32))
    limit = jnp.where(ends.all(0), _MIN_SWEEPS + _SWEEPS_PER_DEPTH * depth, 0)

    def total(vector: Array) -> Array:
        negligible = jnp.finfo(vector.dtype).eps * lanes.peak(vector)

        def sweep(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, term = carry
            return total + term, jnp.where(terminal, 0, chain.expect(term)[:, 0])

        def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, term = lax.fori_loop(0, _SWEEPS_PER_CHECK, sweep, carry[:2])
            return total, term, carry[2] + _SWEEPS_PER_CHECK

        def going(carry: tuple[Array, ...]) -> Array:
            return ((lanes.peak(carry[1]) > negligible) & (carry[2] < limit)).any()

        start = jnp.zeros_like(vector), vector, jnp.int32(0)
        found, rest, _ = lax.while_loop(going, advance, start)
        return jnp.where(lanes.peak(rest) <= negligible, found, jnp.nan)

    return total


def _judge(
    transitions: Transitions,
    table: Float[Array, "S A L"],
    spread: Float[Array, "#S #A L"],
    terminal: Bool[Array, "S L"],
    method: Callable[..., _Total],
) -> trials.Judge:
    """The proof checks what `method` finds, so that need not be trusted."""
    zero = jnp.zeros_like(table[0, 0])
    eps, rtol = jnp.finfo(table.dtype).eps, default_rtol(table.dtype)
    rounding = rounding_factor(transitions.num_terms) * eps
    live = ~terminal[:, None] & ~jnp.isneginf(table)

    def judge(actions: Int[Array, "S L"], _: Array) -> Verdict:
        total = method(lanes.stored(transitions.under(actions)), terminal)

        def until_the_end(vector: Array) -> Array:
            return lanes.stored(jnp.where(terminal, 0, total(jnp.where(terminal, 0, vector))))

        reward = lanes.under(actions, table)
        values = until_the_end(reward)
        change, size = transitions.drift(values)
        # The digits that the values have no room for.
        low = until_the_end(lanes.under(actions, table + change))
        slight = transitions.expect(low) - low[:, None]
        advantages = lanes.stored(jnp.where(live, (table + change) + slight, table))
        size += jnp.abs(table) + spread + jnp.abs(low)[:, None] + jnp.abs(slight)
        noise = lanes.stored(rounding * jnp.where(live, size, 0))

        step_error = lanes.under(actions, jnp.abs(advantages) + noise)
        # Charged in proportion to the rewards, routes that tie have the same errors to come.
        charge = jnp.maximum(step_error, _USUAL_SIZE * rounding * jnp.abs(reward))
        to_come = until_the_end(charge)
        saved = lanes.stored((1 - 2 * rounding) * to_come[:, None] - transitions.expect(to_come))
        most, scale = lanes.peak(to_come), lanes.peak(values)
        multiple = jnp.minimum((rtol - 3 * eps) * scale / most, _MAX_MULTIPLE)
        # Errors of random sign add up as a root. Those of one sign differ between the next states.
        carried = jnp.sqrt(to_come) * jnp.sqrt(step_error)
        tied = advantages >= -(noise + carried[:, None] + jnp.abs(saved - charge[:, None]))
        # A tied action that gets no nearer to the end may only postpone it.
        doubtful = live & ~((advantages + noise < multiple * saved) & (~tied | (saved > 0)))
        sound = terminal | (step_error < multiple * lanes.under(actions, saved))
        return Verdict(
            gain=zero,
            bias=values + low,
            delay=jnp.zeros_like(low),
            advantages=advantages,
            better=doubtful & (advantages > step_error[:, None] / 2),
            tied=tied,
            gain_error=zero,
            bias_error=multiple * most + 2 * eps * scale,
            holds=~lanes.largest(lanes.best(doubtful) | ~sound, 0),
        )

    return judge
