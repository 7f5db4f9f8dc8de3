"""The shortcut for a policy that always reaches a terminal state.

Add to its values a few times the errors that are still to come. If that makes every advantage
negative, then no policy that ends earns more than the sum, and any other loses for ever. Each state
has its own errors, so a huge penalty blurs nothing in the states that avoid it.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import Discounting, Rewards, default_rtol, rounding_factor
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.undiscounted.shortcut import trials
from jaxmdp.core.undiscounted.shortcut.trials import Trial, Verdict

# A larger multiple would let an action that is clearly better pass.
_MAX_MULTIPLE = 8


def confirm(
    transitions: Transitions,
    rewards: Rewards,
    terminal: Bool[Array, "S L"],
    actions: Int[Array, "S L"],
    guess: Float[Array, "S L"],
    limit: Int[Array, "L"],
    *,
    num_lanes: int,
) -> Trial:
    """Tries `actions` and improvements, up to `limit` policies. It has no use for a `guess`."""
    table = lanes.widen(rewards.minus(0), num_lanes)
    one, zero = jnp.ones(1, table.dtype), jnp.zeros(num_lanes, table.dtype)
    eps, rtol = jnp.finfo(table.dtype).eps, default_rtol(table.dtype)
    rounding = rounding_factor(transitions.num_terms) * eps
    live = ~terminal[:, None] & ~jnp.isneginf(table)

    def judge(actions: Int[Array, "S L"], _: Array) -> Verdict:
        chain = lanes.stored(transitions.under(actions))
        factors = chain.factor(Discounting(one, 0 * one, terminal))

        def until_the_end(vector: Array) -> Array:
            total = factors.solve(jnp.where(terminal, 0, vector))
            return lanes.stored(jnp.where(terminal, 0, total))

        values = until_the_end(lanes.under(actions, table))
        change, size = transitions.drift(values)
        # The digits that the values have no room for.
        low = until_the_end(lanes.under(actions, table + change))
        slight = transitions.expect(low) - low[:, None]
        advantages = lanes.stored(jnp.where(live, (table + change) + slight, table))
        size += jnp.abs(table) + rewards.spread + jnp.abs(low)[:, None] + jnp.abs(slight)
        noise = lanes.stored(rounding * jnp.where(live, size, 0))

        step_error = lanes.under(actions, jnp.abs(advantages) + noise)
        to_come = until_the_end(step_error)
        saved = lanes.stored((1 - 2 * rounding) * to_come[:, None] - transitions.expect(to_come))
        most, scale = lanes.peak(to_come), lanes.peak(values)
        multiple = jnp.minimum((rtol - 2 * eps) * scale / most, _MAX_MULTIPLE)
        # Errors of random sign add up as a root. Those of one sign differ between the next states.
        carried = jnp.sqrt(to_come) * jnp.sqrt(step_error)
        tied = advantages >= -(noise + carried[:, None] + jnp.abs(saved - step_error[:, None]))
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

    # Without a matrix, it would take too long to find that a policy never ends.
    possible = terminal.any(0) & (not matrix_free(transitions))
    return trials.run(judge, actions, jnp.where(possible, limit, 0), num_lanes)
