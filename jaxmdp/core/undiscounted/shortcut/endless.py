"""The shortcut for a policy whose chain mixes well. It is best if other actions are far worse."""

from collections.abc import Callable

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
    limit: Int[Array, "L"],
    *,
    num_lanes: int,
) -> Trial:
    """Tries `actions` and improvements, up to `limit` policies."""

    def evaluate(actions: Array, *problem: Array) -> tuple[unichain.Evaluation, Array]:
        chain = lanes.stored(transitions.under(actions))
        found = lanes.stored(unichain.evaluate(chain, *problem))
        return found, transitions.expect(found.bias)

    limit = lanes.widen(jnp.where(terminal.any(0), 0, limit), num_lanes)
    return run(evaluate, rewards, actions, limit, transitions.num_terms)


def run(
    evaluate: Callable[..., tuple[unichain.Evaluation, Float[Array, "S A L"]]],
    rewards: Rewards,
    actions: Int[Array, "S L"],
    limit: Int[Array, "L"],
    num_terms: int,
) -> Trial:
    """`evaluate(actions, wanted, reward, level)` also gives the mean bias at the next state.

    It may overstate that for actions that are worse even so.
    """
    level = rewards.level(actions)
    table = lanes.widen(rewards.minus(level), len(limit))
    eps, rtol = jnp.finfo(table.dtype).eps, default_rtol(table.dtype)
    rounding = rounding_factor(num_terms) * eps

    def judge(actions: Int[Array, "S L"], wanted: Bool[Array, "L"]) -> Verdict:
        found, ahead = evaluate(actions, wanted, lanes.stored(lanes.under(actions, table)), level)
        gain, bias, delay, horizon = found
        scale = lanes.peak(bias)
        size = lanes.peak(lanes.under(actions, jnp.abs(table) + rewards.spread))
        advantages = lanes.stored((table - gain) + ahead - bias[:, None])
        chosen = lanes.choices(actions, table.shape[1])
        margin = 4 * eps * horizon * (size + scale) + rtol / 4 * scale + rounding * rewards.spread
        holds = lanes.largest(lanes.best(jnp.where(chosen, -jnp.inf, advantages + margin)), 0) < 0

        residual = lanes.peak(lanes.under(actions, advantages))
        error = unichain.gain_error(found, level, size, residual, num_terms)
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

    return trials.run(judge, table, actions, limit)
