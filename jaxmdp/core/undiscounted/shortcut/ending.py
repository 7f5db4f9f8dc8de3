"""The shortcut for a policy that always reaches a terminal state.

Add to its values a few times the errors that are still to come. If that makes every advantage
negative, then no policy that ends earns more than the sum, and any other loses for ever. Each state
has its own errors, so a huge penalty blurs nothing in the states that avoid it.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import Discounting, Rewards, default_rtol, rounding_factor
from jaxmdp.core.transitions import Transitions, as_dense, matrix_free
from jaxmdp.core.undiscounted.shortcut import trials
from jaxmdp.core.undiscounted.shortcut.trials import Trial, Verdict

# A larger multiple would let an action that is clearly better pass.
_MAX_MULTIPLE = 8
# The terms that a step rounds are seldom more than this many times its reward.
_USUAL_SIZE = 4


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
    if matrix_free(transitions):  # it would take too long to find that a policy never ends
        return trials.untried(table, actions, jnp.zeros(num_lanes, bool))
    one, zero = jnp.ones(1, table.dtype), jnp.zeros(num_lanes, table.dtype)
    eps, rtol = jnp.finfo(table.dtype).eps, default_rtol(table.dtype)
    rounding = rounding_factor(transitions.num_terms) * eps
    live = ~terminal[:, None] & ~jnp.isneginf(table)

    def judge(actions: Int[Array, "S L"], _: Array) -> Verdict:
        chain = lanes.stored(transitions.under(actions))
        factors = as_dense(chain).eliminate(Discounting(one, 0 * one, terminal))

        def until_the_end(vector: Array) -> Array:
            total = factors.solve(jnp.where(terminal, 0, vector))
            return lanes.stored(jnp.where(terminal, 0, total))

        reward = lanes.under(actions, table)
        values = until_the_end(reward)
        change, size = transitions.drift(values)
        # The digits that the values have no room for.
        low = until_the_end(lanes.under(actions, table + change))
        slight = transitions.expect(low) - low[:, None]
        advantages = lanes.stored(jnp.where(live, (table + change) + slight, table))
        size += jnp.abs(table) + rewards.spread + jnp.abs(low)[:, None] + jnp.abs(slight)
        noise = lanes.stored(rounding * jnp.where(live, size, 0))

        step_error = lanes.under(actions, jnp.abs(advantages) + noise)
        # Charged in proportion to the rewards, routes that tie have the same errors to come.
        charge = jnp.maximum(step_error, _USUAL_SIZE * rounding * jnp.abs(reward))
        to_come = until_the_end(charge)
        saved = lanes.stored((1 - 2 * rounding) * to_come[:, None] - transitions.expect(to_come))
        most, scale = lanes.peak(to_come), lanes.peak(values)
        multiple = jnp.minimum((rtol - 2 * eps) * scale / most, _MAX_MULTIPLE)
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

    return trials.run(judge, table, actions, jnp.where(terminal.any(0), limit, 0))
