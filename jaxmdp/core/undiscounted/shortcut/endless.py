"""The shortcut for a policy whose chain mixes well. It is best if other actions are far worse."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.process import Rewards, default_rtol, rounding_factor
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.undiscounted import unichain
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
    """Tries `actions` and improvements, up to `limit` policies. `guess` is roughly the bias."""
    level = rewards.level(actions)
    table, guess = lanes.widen((rewards.minus(level), guess), num_lanes)
    eps, rtol = jnp.finfo(table.dtype).eps, default_rtol(table.dtype)
    rounding = rounding_factor(transitions.num_terms) * eps

    def judge(actions: Int[Array, "S L"], wanted: Bool[Array, "L"]) -> Verdict:
        chain, reward = lanes.stored((transitions.under(actions), lanes.under(actions, table)))
        found = lanes.stored(unichain.evaluate(chain, wanted, reward, guess))
        gain, bias, delay, horizon = found
        scale = lanes.peak(bias)
        size = lanes.peak(lanes.under(actions, jnp.abs(table) + rewards.spread))
        advantages = lanes.stored((table - gain) + transitions.expect(bias) - bias[:, None])
        chosen = lanes.choices(actions, table.shape[1])
        margin = 4 * eps * horizon * (size + scale) + rtol / 4 * scale + rounding * rewards.spread
        holds = lanes.largest(lanes.best(jnp.where(chosen, -jnp.inf, advantages + margin)), 0) < 0

        residual = lanes.peak(lanes.under(actions, advantages))
        error = unichain.gain_error(found, level, size, residual, transitions.num_terms)
        return Verdict(
            gain=level + gain,
            bias=bias,
            delay=delay,
            advantages=advantages,
            better=~chosen & (advantages > margin),
            tied=chosen,
            gain_error=error,
            bias_error=jnp.zeros_like(error),
            holds=holds & (error < jnp.inf),
        )

    return trials.run(judge, table, actions, jnp.where(terminal.any(0), 0, limit))
