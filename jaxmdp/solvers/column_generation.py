"""The search under `solve_constrained`, for one model (Dantzig and Wolfe, 1960).

Occupancies mix linearly, so the best policy under `K` budgets mixes `K + 1` deterministic ones. A
small linear programme mixes the policies found so far and puts a price on each cost, and the
discounted solver replies with the best policy at those prices. When that reply cannot improve the
mixture, no policy can.

The search starts from the best policy without budgets. Its first phase ignores the rewards and
looks for a mixture within the budgets. The second starts from that, and raises the return.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp.core import lanes, simplex
from jaxmdp.core.iteration.greedy import Maximum
from jaxmdp.core.linear.system import System
from jaxmdp.core.process import Rewards, default_rtol
from jaxmdp.core.products import dot
from jaxmdp.core.scheduling.gate import if_needed
from jaxmdp.core.scheduling.sharding import varying_like
from jaxmdp.core.structure.propagation import fixed_point
from jaxmdp.model import MDP, as_process
from jaxmdp.solvers import newton
from jaxmdp.solvers.solution import Status

# The policies remembered, for each one in the mixture.
_MEMORY = 4
# A gain of less than this fraction of `rtol` is noise.
_NEGLIGIBLE = 1 / 16
# A budget with less room than this fraction of `rtol` is raised, or noise would decide what fits.
_ROOM = 1 / 8
# High prices magnify rounding. This is the most that it may cost the return, by bytes in a float.
_WORST_RTOL = {4: 1e-3, 8: 1e-6}


def pool_size(num_budgets: int) -> int:
    return _MEMORY * (1 + num_budgets)


def total(tables: Float[Array, "... S A"], occupancy: Float[Array, "... S A"]) -> Array:
    return (tables * occupancy).sum((-2, -1))


def policy_of(occupancy: Float[Array, "S A"], actions: Int[Array, "S"]) -> Float[Array, "S A"]:
    """The policy with this occupancy that takes `actions` in the states it never visits."""
    visits = occupancy.sum(1, keepdims=True)
    # Second derivatives would overflow on fewer visits.
    visited = visits > jnp.finfo(visits.dtype).tiny ** 0.5
    fallback = jax.nn.one_hot(actions, occupancy.shape[1], dtype=visits.dtype)
    return jnp.where(visited, occupancy / jnp.where(visited, visits, 1), fallback)


class Problem(NamedTuple):
    """Maximise the total of `gains[0]`, and bring the total of each other gain up to its target.

    The gains are the rewards and the negated costs, less a level that every policy earns.
    """

    mdp: MDP
    gains: Float[Array, "1+K S A"]
    levels: Float[Array, "1+K"]  # the totals of what was taken out
    targets: Float[Array, "1+K"]
    units: Float[Array, "1+K"]  # the size of each target, or a tiny one in place of 0

    @classmethod
    def of(cls, mdp: MDP, costs: Float[Array, "K S A"], budgets: Float[Array, "K"]) -> Problem:
        _, rewards, discounting = as_process(mdp)
        limited = budgets < jnp.inf
        means = jnp.concatenate([rewards.mean[None], jnp.where(limited[:, None, None], -costs, 0)])
        best = lanes.largest(jnp.where(mdp.available[None], means, -jnp.inf), 2)
        level = lax.stop_gradient(lanes.nearest_zero(best.min(1), best.max(1)))
        gains = (means - level[:, None, None]).at[0].add(rewards.remainder)
        levels = level / discounting.leak
        targets = jnp.pad(-jnp.where(limited, budgets, 1) - levels[1:], (1, 0))
        gains = jnp.where(mdp._used[None], gains, 0)
        info = jnp.finfo(mdp.dtype)
        least = info.eps * jnp.where(gains == 0, jnp.inf, jnp.abs(gains)).min((1, 2))
        least = jnp.maximum(jnp.where(least < jnp.inf, least, 0), info.tiny**0.5)
        return cls(mdp, gains, levels, targets, jnp.maximum(jnp.abs(targets), least))

    def system(self, policy: Array) -> System:
        transition, _, discounting = as_process(self.mdp)
        return System(transition, policy, discounting)

    def rounding(self, sizes: Float[Array, "1+K"], rtol: float) -> Float[Array, "1+K"]:
        """How far totals of this size may be from their targets by rounding alone."""
        eps = jnp.finfo(sizes.dtype).eps
        return rtol * jnp.maximum(sizes, jnp.abs(self.targets)) + 2 * eps * jnp.abs(self.levels)


class Column(NamedTuple):
    """A policy, as the linear programme sees it. A leading axis holds several."""

    occupancy: Float[Array, "... S A"]
    totals: Float[Array, "... 1+K"]  # of each gain
    sizes: Float[Array, "... 1+K"]  # the totals of their absolute values

    def mix(self, weights: Float[Array, "N"]) -> Column:
        return jax.tree.map(lambda x: dot(x, weights, (0, 0)), self)

    def put(self, index: Array | int, column: Column) -> Column:
        return jax.tree.map(lambda leaf, new: leaf.at[index].set(new), self, column)


class Reply(NamedTuple):
    """The best policy when the gains are weighted by `prices`."""

    prices: Float[Array, "1+K"]
    actions: Int[Array, "S"]
    values: Float[Array, "S"]
    error: Float[Array, ""]  # bounds what a better policy could gain
    column: Column

    def priced(self, amounts: Float[Array, "1+K"]) -> Float[Array, ""]:
        return (amounts * self.prices).sum()


def _reply(problem: Problem, prices: Array, warm_start: Array, wanted: Array) -> Reply:
    mdp, process = problem.mdp, as_process(problem.mdp)
    reward = lanes.weighted_total(problem.gains, prices[:, None, None], 0)
    priced = process._replace(rewards=Rewards.exact(jnp.where(mdp.available, reward, -jnp.inf)))
    limits, _ = newton.options(mdp, "auto", None, None, None)
    optimum = newton.settle(priced, Maximum(), "auto", limits, warm_start, wanted)
    values = optimum.values(process)
    error = jnp.minimum(2 * optimum.error_bound, optimum.promised(values, limits.rtol))

    system = problem.system(optimum.actions)
    visits = system.solve(mdp.initial, transpose=True)
    # Sweeps leave a trace of visits everywhere, which a budget of 0 would have no room for.
    visits = jnp.where(_reachable(system, mdp.initial > 0), jnp.maximum(visits, 0), 0)
    occupancy = visits[:, None] * system.weights()
    totals, sizes = (total(x, occupancy[None]) for x in (problem.gains, jnp.abs(problem.gains)))
    return Reply(prices, optimum.actions, values, error, Column(occupancy, totals, sizes))


def _reachable(system: System, start: Bool[Array, "S"]) -> Bool[Array, "S"]:
    def grow(reached: Array) -> Array:
        mass = reached.astype(system.discounting.leak.dtype)
        return reached | (system.step(mass, transpose=True) > 0)

    start = varying_like(start, system)
    return if_needed(~start.all(), lambda: fixed_point(grow, start)[0], start)


class Master(NamedTuple):
    """The linear programme over the policies found so far."""

    pool: Column
    idle: Int[Array, "N"]  # the iterations since each policy was in the mixture
    targets: Float[Array, "1+K"]
    units: Float[Array, "1+K"]
    credit: Float[Array, "K"]  # the first phase ends with shortfalls in proportion to these
    first_phase: Bool[Array, ""]
    vertex: simplex.Vertex
    prices: Float[Array, "1+K"]

    @classmethod
    def begin(cls, problem: Problem, column: Column) -> Master:
        """The first phase, which aims for the targets with room to spare."""
        size, rtol = pool_size(len(problem.targets) - 1), default_rtol(problem.mdp.dtype)
        targets = problem.targets + problem.rounding(problem.targets, 2 * _ROOM * rtol).at[0].set(0)
        # Gains of both signs can cancel, which leaves more rounding than the target suggests.
        cancelled = jnp.minimum(column.sizes, column.occupancy.sum() * problem.gains.max((1, 2)))
        credit = problem.rounding(jnp.maximum(problem.units, cancelled), rtol)[1:] / rtol
        return cls(
            pool=jax.tree.map(lambda leaf: lax.broadcast(leaf, (size,)), column),
            idle=jnp.zeros(size, jnp.int32),
            targets=targets,
            units=problem.units,
            credit=credit,
            first_phase=jnp.bool_(True),
            vertex=simplex.Vertex.only(0, (column.totals - targets)[1:], credit),
            prices=jnp.zeros_like(targets).at[0].set(1),
        )

    def second_phase(self, problem: Problem) -> Master:
        """Starts again from the mixture, and lowers any target that leaves it no room."""
        start = self.mixture
        room = problem.rounding(start.sizes, _ROOM * default_rtol(problem.mdp.dtype))
        targets = jnp.minimum(problem.targets, start.totals - room).at[0].set(0)
        return self._replace(
            pool=self.pool.put(0, start),
            targets=targets,
            first_phase=jnp.bool_(False),
            vertex=simplex.Vertex.only(0, (start.totals - targets)[1:], self.credit),
        )

    @property
    def mixture(self) -> Column:
        return self.pool.mix(self.vertex.weights(len(self.idle)))

    @property
    def scale(self) -> Float[Array, "1+K"]:
        """The size of the terms in the objective and in each surplus."""
        loan = jnp.maximum(self.vertex.loan, jnp.finfo(self.units.dtype).eps)
        sizes = jnp.maximum(self.mixture.sizes, self.units)
        return sizes.at[0].set(jnp.where(self.first_phase, loan, sizes[0]))

    @property
    def programme(self) -> simplex.Programme:
        scores = self.pool.totals - self.targets[None]
        return simplex.Programme(scores, self.scale, self.credit, self.first_phase)

    def gain(self, reply: Reply) -> Float[Array, ""]:
        """The most that any policy could add to the objective, as the reply shows."""
        objective = jnp.where(self.first_phase, -self.vertex.loan, self.mixture.totals[0])
        return reply.priced(reply.column.totals - self.targets) - objective

    def add(self, column: Column) -> Master:
        """Forgets the policy that has been idle for longest, to make room for this one."""
        idle = jnp.where(self.vertex.members(len(self.idle)).any(0), 0, self.idle + 1)
        oldest = lax.argmax(idle, 0, jnp.int32)
        # Pivoting down from a far larger loan would leave its rounding behind.
        alone = simplex.Vertex.only(oldest, (column.totals - self.targets)[1:], self.credit)
        vertex = lanes.select(alone.loan < self.vertex.loan, alone, self.vertex)
        pool = self.pool.put(oldest, column)
        return self._replace(pool=pool, idle=idle.at[oldest].set(0), vertex=vertex)

    def optimize(self) -> Master:
        rtol = _NEGLIGIBLE / 2 * default_rtol(self.prices.dtype)
        vertex, prices = self.programme.maximize(self.vertex, rtol)
        prices = jnp.concatenate([(~self.first_phase)[None].astype(prices.dtype), prices])
        return self._replace(vertex=vertex, prices=prices)


class Search(NamedTuple):
    master: Master
    reply: Reply
    peak: Float[Array, ""]  # the largest absolute value without budgets
    iterations: Int[Array, ""]
    status: Int[Array, ""]  # `MAX_ITERATIONS` for as long as there is work to do


def _doubt(problem: Problem, master: Master, reply: Reply, rtol: float) -> Float[Array, ""]:
    """How much of the difference between the reply and the mixture may be rounding."""
    return reply.priced(problem.rounding(jnp.maximum(master.scale, reply.column.sizes), rtol))


def _proves_infeasible(problem: Problem, master: Master, reply: Reply) -> Bool[Array, ""]:
    """Whether even the best policy at these prices falls short of the priced targets."""
    doubt = _doubt(problem, master, reply, default_rtol(problem.mdp.dtype) / 2)
    shortfall = reply.priced(problem.targets - reply.column.totals)
    return (reply.prices[0] == 0) & (shortfall > jnp.maximum(doubt, reply.error))


def _proves_optimal(problem: Problem, master: Master, reply: Reply, peak: Array) -> Bool[Array, ""]:
    """Whether the mixture meets the budgets, and the reply shows that nothing earns much more."""
    dtype, mixture = problem.mdp.dtype, master.mixture
    allowed = problem.rounding(master.scale, default_rtol(dtype))
    within_budgets = (mixture.totals >= problem.targets - allowed)[1:].all()
    best = master.gain(reply) <= _doubt(problem, master, reply, default_rtol(dtype))
    # The reply's error builds up step by step, so an early end to the episodes cuts it short.
    duration = as_process(problem.mdp).discounting.leak * mixture.occupancy.sum()
    size = jnp.abs(problem.levels[0]) + jnp.maximum(master.scale[0], peak)
    error = jnp.maximum(reply.priced(allowed), duration * reply.error)
    return within_budgets & best & (error <= _WORST_RTOL[dtype.itemsize] * size)


def run(problem: Problem, valid: Bool[Array, ""], limit: Float[Array, ""]) -> Search:
    """Searches until the status is known or `limit` replies have been found."""
    rtol = default_rtol(problem.mdp.dtype)

    def unfinished(search: Search) -> Array:
        in_time = search.iterations.astype(limit.dtype) < limit
        return valid & in_time & (search.status == Status.MAX_ITERATIONS.value)

    def step(search: Search) -> Search:
        # Under `vmap` finished members come along, and need no solve.
        reply = _reply(problem, search.master.prices, search.reply.values, unfinished(search))
        first, iterations = search.iterations == 0, search.iterations + 1
        peak = jnp.where(first, jnp.abs(reply.values).max(), search.peak)
        old = lanes.select(first, Master.begin(problem, reply.column), search.master)

        stalled = ~first & ~(old.gain(reply) > _NEGLIGIBLE * rtol * reply.priced(old.scale))
        last = iterations.astype(limit.dtype) >= limit

        def optimize(carry: tuple[Master, Array]) -> tuple[Master, Array]:
            master = carry[0].optimize()
            stuck = ~first & (master.vertex.basis == old.vertex.basis).all()
            switch = master.first_phase & ((master.vertex.loan == 0) | stalled | stuck | last)
            return lanes.select(switch, master.second_phase(problem), master), switch

        start = old.add(reply.column), old.first_phase | ~stalled
        master, _ = lax.while_loop(lambda carry: carry[1], optimize, start)

        # The same prices would only bring the same reply.
        unmoved = ~old.first_phase & (master.vertex.basis == old.vertex.basis).all()
        settled = ~master.first_phase & (unmoved | (master.prices == reply.prices).all())
        outcomes = {
            Status.INFEASIBLE: ~master.first_phase & _proves_infeasible(problem, old, reply),
            Status.CONVERGED: settled & _proves_optimal(problem, master, reply, peak),
            Status.PRECISION_LIMIT: settled,
        }
        status = jnp.select(
            list(outcomes.values()), [jnp.int32(x) for x in outcomes], search.status
        )
        return Search(master, reply, peak, iterations, status)

    zeros = jnp.zeros_like(problem.targets)
    nothing = Column(jnp.zeros_like(problem.gains[0]), zeros, zeros)
    values = jnp.zeros_like(problem.mdp.initial)
    reply = Reply(zeros, values.astype(jnp.int32), values, zeros[0], nothing)
    status = jnp.int32(Status.MAX_ITERATIONS)
    start = Search(Master.begin(problem, nothing), reply, zeros[0], jnp.int32(0), status)
    return lax.while_loop(unfinished, step, varying_like(start, problem))


def differentiable(problem: Problem, search: Search) -> tuple[Array, Float[Array, "K"]]:
    """The mixture's occupancy and prices. A small change of the problem mixes the same policies."""
    master, initial = search.master, problem.mdp.initial
    options = jnp.maximum(master.vertex.options, 0)

    def follow(occupancy: Array) -> Array:
        system = problem.system(policy_of(occupancy, search.reply.actions))
        return system.known_visits(initial, occupancy.sum(1))[:, None] * system.policy

    occupancies = jax.vmap(follow)(master.pool.occupancy[options])
    moving = total(problem.gains[None], occupancies[:, None]) - problem.targets[None]
    weights, prices = master.programme.follow(master.vertex, moving - lax.stop_gradient(moving))
    # Rounding can leave a trace of a policy that a budget of 0 forbids.
    weights -= lax.stop_gradient(jnp.where(weights < jnp.finfo(weights.dtype).eps ** 2, weights, 0))
    return (occupancies * weights[:, None, None]).sum(0), prices
