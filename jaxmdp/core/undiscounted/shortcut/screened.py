"""The shortcut for one large dense model that mixes quickly, which reads few of its rows.

When values change, no action's mean of them rises by more than the largest change. That gives each
row a *ceiling*, and a row is read only if its ceiling could beat the action that is being taken
(MacQueen, 1967).
"""

from typing import NamedTuple, Self, TypeGuard

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes
from jaxmdp.core.linear import mixing
from jaxmdp.core.process import Rewards
from jaxmdp.core.transitions import Transitions
from jaxmdp.core.transitions.dense import Stacked
from jaxmdp.core.transitions.picking import PickedChain, expect_where
from jaxmdp.core.undiscounted import unichain
from jaxmdp.core.undiscounted.shortcut import endless
from jaxmdp.core.undiscounted.shortcut.trials import Trial, untried

# Smaller models stay in the cache, where reading every row costs little.
_MIN_ENTRIES = 2**23
# With fewer, the chain alone is too large a share of the rows.
_MIN_ACTIONS = 4
# Sweeps are given up when the change in values keeps more than this share of its span.
_SLOW = 0.7
# They have found the policy when the next is expected to change under this many actions.
_FEW_CHANGES = 0.25


def suits(transitions: Transitions, num_lanes: int) -> TypeGuard[Stacked]:
    if not isinstance(transitions, Stacked) or num_lanes > 1:
        return False
    _, num_rows, num_states = transitions.rows.shape
    return num_rows * num_states >= _MIN_ENTRIES and num_rows >= _MIN_ACTIONS * num_states


class _Ceiling(NamedTuple):
    """At least the mean of `values` at the next state, and just that for the best actions."""

    values: Float[Array, "S 1"]
    ahead: Float[Array, "S A 1"]

    def at(self, values: Array, chain: PickedChain, means: Array, table: Array) -> Self:
        """The ceiling for other `values`, given their `means` on a chain that is about the best."""
        transitions, actions = chain
        chosen = lanes.choices(actions, table.shape[1])
        ahead = jnp.where(chosen, means, self.ahead + (values - self.values).max())
        q_values = table + ahead
        # Far more than rounding, or than the margin that `endless` asks for.
        slack = jnp.finfo(values.dtype).eps ** 0.5 * (lanes.peak(values) + lanes.peak(self.values))
        rivals = ~chosen & (q_values >= (lanes.under(actions, q_values) - slack)[:, None])
        return type(self)(values, expect_where(transitions, values, rivals, ahead))


class _Search(NamedTuple):
    ceiling: _Ceiling
    actions: Int[Array, "S 1"]
    changes: Float[Array, "1"]  # of action, in the last sweep
    span: Float[Array, "1"]  # of its change in values
    sweeps: Int[Array, "1"]
    slow: Bool[Array, "1"]
    going: Bool[Array, "1"]


def _search(transitions: Stacked, table: Float[Array, "S A 1"], limit: Int[Array, "1"]) -> _Search:
    """Relative value iteration, until the policy seems to have settled."""

    def sweep(last: _Search) -> _Search:
        values, _ = lanes.centre(lanes.best(table + last.ceiling.ahead))
        chain = PickedChain(transitions, last.actions)
        ceiling = last.ceiling.at(values, chain, chain.expect(values), table)
        actions = lanes.best_actions(table + ceiling.ahead)
        _, span = lanes.centre(lanes.best(table + ceiling.ahead) - values)
        changes, slow = (actions != last.actions).sum(0, table.dtype), ~(span <= _SLOW * last.span)
        going = (changes**2 > _FEW_CHANGES * last.changes) & ~slow & (last.sweeps + 1 < limit)
        return _Search(ceiling, actions, changes, span, last.sweeps + 1, slow, going)

    best = lanes.best(table)
    start = _Search(
        ceiling=_Ceiling(jnp.zeros_like(best), jnp.zeros_like(table)),
        actions=lanes.best_actions(table),
        changes=jnp.full(1, len(table), table.dtype),
        span=lanes.centre(best)[1],
        sweeps=jnp.ones(1, jnp.int32),
        slow=jnp.zeros(1, bool),
        going=limit > 1,
    )
    return lax.while_loop(lambda search: search.going[0], sweep, start)


def solve(
    transitions: Stacked, rewards: Rewards, terminal: Bool[Array, "S 1"], limit: Int[Array, "1"]
) -> Trial:
    """Finds a policy and tries to confirm it. The trial's steps count the sweeps too.

    Only a CPU tries. A GPU would launch kernels for every chunk of rows.
    """
    actions = jnp.zeros(terminal.shape, jnp.int32)
    return lax.platform_dependent(
        cpu=lambda: _solve(transitions, rewards, jnp.where(terminal.any(0), 0, limit)),
        default=lambda: untried(rewards.mean, actions, jnp.zeros(1, bool)),
    )


def _solve(transitions: Stacked, rewards: Rewards, limit: Int[Array, "1"]) -> Trial:
    table = rewards.minus(rewards.level(lanes.best_actions(rewards.mean)))
    search = _search(transitions, table, limit)

    def evaluate(
        actions: Array, wanted: Array, reward: Array, level: Array
    ) -> tuple[unichain.Evaluation, Array]:
        chain = PickedChain(transitions, actions)
        sums, horizon = mixing.summed(chain, wanted, reward, level)
        # A step shifts the sum by one term, so its mean needs no further reading.
        means = (sums.total - (reward - sums.level) + sums.rest)[:, None]
        ceiling = search.ceiling.at(sums.total, chain, means, table)
        return unichain.Evaluation.of(sums, horizon), ceiling.ahead

    tries = jnp.where(search.slow, 0, limit - search.sweeps + 1)
    trial = endless.run(evaluate, rewards, search.actions, tries, transitions.num_terms)
    return trial._replace(steps=trial.steps + search.sweeps - 1)
