"""The shortcut for a policy that always reaches a terminal state.

Add a small multiple of the time that is left to its values. If that makes every advantage negative,
then no policy that ends earns more than the sum, and any other loses for ever.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.iteration.estimate import rounding_factor
from jaxmdp.core.process import Discounting, Rewards, default_rtol
from jaxmdp.core.transitions import Transitions, matrix_free
from jaxmdp.core.undiscounted.shortcut import trials
from jaxmdp.core.undiscounted.shortcut.trials import Trial, Verdict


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
        factors = lanes.stored(transitions.under(actions)).factor(
            Discounting(one, 0 * one, terminal)
        )

        def until_the_end(vector: Array) -> Array:
            return lanes.stored(
                jnp.where(terminal, 0, factors.solve(jnp.where(terminal, 0, vector)))
            )

        time = until_the_end(jnp.ones_like(table[:, 0]))
        values = until_the_end(lanes.under(actions, table))
        change, size = transitions.drift(values)
        # The digits that the values have no room for.
        low = until_the_end(lanes.under(actions, table + change))
        slight = transitions.expect(low) - low[:, None]
        advantages = lanes.stored(jnp.where(live, (table + change) + slight, table))
        size += jnp.abs(table) + rewards.spread + lanes.peak(low)
        noise = lanes.stored(rounding * jnp.where(live, size, 0))

        horizon, scale = lanes.peak(time), lanes.peak(values)
        saved = lanes.stored((1 - 2 * rounding) * time[:, None] - transitions.expect(time))
        allowance = (rtol - 2 * eps) * scale / horizon * saved
        step_error = lanes.under(actions, jnp.abs(advantages) + noise)
        tied = advantages >= -noise - lanes.peak(step_error) * (
            jnp.sqrt(horizon) + jnp.abs(saved - 1)
        )
        # A tied action that gets no nearer to the end may only postpone it.
        doubtful = live & ~((advantages + noise < allowance) & (~tied | (saved > 0)))
        sound = terminal | ((step_error < lanes.under(actions, allowance)) & (time > 0))
        holds = ~lanes.largest(lanes.best(doubtful) | ~sound, 0)
        better = doubtful & (advantages > step_error[:, None] / 2)
        return Verdict(zero, values + low, 0 * low, advantages, better, tied, rtol * scale, holds)

    # Without a matrix, it would take too long to find that a policy never ends.
    possible = terminal.any(0) & (not matrix_free(transitions))
    return trials.run(judge, actions, jnp.where(possible, limit, 0), num_lanes)
