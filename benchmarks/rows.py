"""The work that is timed. Each row gives our contenders, the peers and float64 answers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.signal
from jax import lax

import jaxmdp
from benchmarks import peers, plain
from benchmarks.timing import Contender
from jaxmdp import MDP, problems
from tests import reference

# Answers are checked on the first members, and peers without batching are timed on them.
_SAMPLE = 256
_SAMPLE_ENTRIES = 4_000_000


@dataclasses.dataclass(frozen=True)
class Settings:
    discount: float
    scale: int  # multiplies each batch


class Row(NamedTuple):
    title: str
    ours: list[Contender]
    peers: list[Contender]
    expected: list[np.ndarray]
    floor: Contender | None = None
    memory: Callable[[], float] | None = None


class Workload(NamedTuple):
    """A model whose fields in `varied` take a different value for each member."""

    title: str
    mdp: MDP
    size: int
    varied: dict[str, jax.Array]

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles `function(fields, extra, model)` over the members."""
        if self.size == 1:
            return jax.jit(lambda *args: jax.tree.map(lambda leaf: leaf[None], function(*args)))
        return jax.jit(jax.vmap(function, (0, 0, 0 if self.mdp.batch_shape else None)))

    @property
    def arrays(self) -> dict[str, jax.Array]:
        """The model for code that knows no terminal states: they absorb, and pay nothing."""
        mdp, ended = self.mdp, self.mdp.terminal[..., None]
        stay = jnp.eye(mdp.num_states)[:, None]
        return {
            "transition": jnp.where(ended[..., None], stay, mdp.transition),
            "reward": jnp.where(ended, 0, mdp.reward),
            "discount": mdp.discount,
            "initial": mdp.initial,
        }

    def sample(self, settings: Settings) -> list[dict[str, Any]]:
        entries = self.mdp.num_states**2 * self.mdp.num_actions
        count = max(1, min(self.size, _SAMPLE, _SAMPLE_ENTRIES // entries))
        batched = self.arrays if self.mdp.batch_shape else {}
        shared = {} if batched else jax.device_get(self.arrays)
        own = {name: np.asarray(x[:count]) for name, x in (batched | self.varied).items()}
        members = []
        for index in range(count):
            member = shared | {name: array[index] for name, array in own.items()}
            member = {name: np.asarray(array, np.float64) for name, array in member.items()}
            member["transition"] = reference.distribution(member["transition"])
            member["discount"] = float(
                member["discount"] if "discount" in self.varied else settings.discount
            )
            members.append(member)
        return members

    @property
    def one_read(self) -> Contender:
        rows = self.mdp.transition.reshape(
            -1, 256 if self.mdp.transition.size % 256 == 0 else self.mdp.num_states
        )
        read = jax.jit(lambda rows: rows @ jnp.ones(rows.shape[1]))
        return Contender("one read", lambda: read(rows))


def _memory(function: Any, *args: Any) -> Callable[[], float]:
    """Measures peak memory as a multiple of the inputs and outputs, from XLA's allocation plan."""

    def measure() -> float:
        plan = function.lower(*args).compile().memory_analysis()
        return 1 + plan.temp_size_in_bytes / (
            plan.argument_size_in_bytes + plan.output_size_in_bytes
        )

    return measure


def _keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count) if count > 1 else jax.random.key(0)


def garnets(settings: Settings, size: int, states: int, actions: int, branching: int) -> Workload:
    size *= settings.scale if size > 1 else 1
    mdp = problems.garnet(_keys(size), states, actions, branching, settings.discount)
    return Workload(f"{size:,} x {states} x {actions}, {branching} successors", mdp, size, {})


def full_rows(settings: Settings) -> Workload:
    states = round(2000 * settings.scale**0.5)
    mdp = problems.dirichlet(_keys(1), states, 10, discount=settings.discount)
    return Workload(f"1 x {states:,} x 10, full rows", mdp, 1, {})


def mazes(settings: Settings, size: int, side: int) -> Workload:
    size *= settings.scale if size > 1 else 1
    mdp = problems.maze(_keys(size), side, side, settings.discount)
    return Workload(f"{size:,} x maze of {side} x {side}", mdp, size, {})


def one_model(settings: Settings, field: str) -> Workload:
    size = 1024 * settings.scale
    mdp = problems.garnet(_keys(1), 200, 5, 10, settings.discount)
    varied = {
        "discount": jnp.linspace(0.5, settings.discount, size)[::-1],
        "reward": jax.random.uniform(jax.random.key(1), (size, 200, 5)),
    }
    return Workload(f"200 x 5 under {size:,} {field}s", mdp, size, {field: varied[field]})


def many_policies(settings: Settings) -> Workload:
    size = 50_000 * settings.scale
    mdp = problems.garnet(_keys(1), 32, 4, 5, settings.discount)
    return Workload(f"32 x 4 under {size:,} policies", mdp, size, {})


def solve(work: Workload, settings: Settings) -> Row:
    mdp, arrays, members = work.mdp, work.arrays, work.sample(settings)
    expected = [reference.optimum(m["transition"], m["reward"], m["discount"]) for m in members]
    rtol = reference.RTOL[mdp.dtype]

    def values(solution: jaxmdp.Solution) -> jax.Array:
        assert solution.converged.all()
        return solution.values.reshape(work.size, -1)

    @work.each
    def mapped(fields: Any, _: None, mdp: MDP) -> jaxmdp.Solution:
        return jaxmdp.solve(mdp.replace(**fields) if fields else mdp)

    @work.each
    def by_hand(fields: Any, _: None, arrays: Any) -> jax.Array:
        model = arrays | fields
        return plain.policy_iteration(model["transition"], model["reward"], model["discount"])

    ours = [Contender("jit(vmap(solve))", lambda: mapped(work.varied, None, mdp), values)]
    if not work.varied:
        ours.insert(0, Contender("solve", lambda: jaxmdp.solve(mdp), values))
    sample = [
        peers.Member(m["transition"], m["reward"], m["discount"], rtol * np.abs(best).max())
        for m, best in zip(members, expected, strict=True)
    ]
    others = [Contender("plain JAX", lambda: by_hand(work.varied, None, arrays))]
    others += peers.solvers(sample, work.size / len(sample))
    return Row(
        f"solve: {work.title}",
        ours,
        others,
        expected,
        work.one_read,
        _memory(mapped, work.varied, None, mdp),
    )


def gradient(work: Workload, settings: Settings) -> Row:
    mdp, arrays = work.mdp, work.arrays
    shape = (work.size,) * (work.size > 1) + (mdp.num_states, mdp.num_actions)
    logits = jax.random.normal(jax.random.key(1), shape)
    members = work.sample(settings)
    first_logits = np.asarray(logits.reshape(-1, *shape[-2:])[: len(members)])
    expected = [
        reference.policy_gradient(logits=x, **m) for x, m in zip(first_logits, members, strict=True)
    ]
    # A walled-in start has no gradient to measure an error against.
    expected = [answer if np.abs(answer).max() > 1e-6 else None for answer in expected]

    @work.each
    @functools.partial(jax.value_and_grad, argnums=1)
    def ours(_: None, logits: jax.Array, mdp: MDP) -> jax.Array:
        return jaxmdp.expected_return(mdp, jaxmdp.softmax_policy(mdp, logits))

    @work.each
    @functools.partial(jax.value_and_grad, argnums=1)
    def by_hand(_: None, logits: jax.Array, arrays: Any) -> jax.Array:
        return plain.expected_return(logits, **arrays)

    return Row(
        f"gradient: {work.title}",
        [Contender("value_and_grad", lambda: ours(None, logits, mdp), lambda out: out[1])],
        [Contender("plain JAX", lambda: by_hand(None, logits, arrays), lambda out: out[1])],
        expected,
        work.one_read,
        _memory(ours, None, logits, mdp),
    )


def sensitivity(work: Workload, settings: Settings) -> Row:
    """Differentiating optimal values, beside only solving: the ratio is below 1."""
    mdp, members = work.mdp, work.sample(settings)

    def start_value(fields: Any, _: None, mdp: MDP) -> jax.Array:
        return (mdp.initial * jaxmdp.solve(mdp.replace(**fields)).values).sum()

    fields = {"discount": mdp.discount, "reward": mdp.reward}
    both, alone = work.each(jax.value_and_grad(start_value)), work.each(start_value)
    return Row(
        f"sensitivity: {work.title}",
        [Contender("value_and_grad", lambda: both(fields, None, mdp), lambda out: out[0])],
        [Contender("solve alone", lambda: alone(fields, None, mdp))],
        [
            m["initial"] @ reference.optimum(m["transition"], m["reward"], m["discount"])
            for m in members
        ],
    )


def build(work: Workload, settings: Settings) -> Row:
    """Checking and storing NumPy arrays, beside only copying them: the ratio is below 1."""
    arrays = np.array(work.mdp.transition), np.array(work.mdp.reward)
    return Row(
        f"build: {work.title}",
        [Contender("MDP", lambda: MDP(*arrays, settings.discount), lambda _: [])],
        [Contender("a copy", lambda: [jnp.array(array) for array in arrays], lambda _: [])],
        [],
    )


def returns(settings: Settings, size: int, length: int) -> Row:
    size *= settings.scale if size > 1 else 1
    rewards, discount = jax.random.uniform(jax.random.key(0), (size, length)), settings.discount
    reversed_sample = np.float64(rewards[:_SAMPLE, ::-1])
    expected = list(scipy.signal.lfilter([1], [1, -discount], reversed_sample)[:, ::-1])

    def by_scan(rewards: jax.Array) -> jax.Array:
        return lax.scan(
            lambda g, r: (r + discount * g,) * 2, 0 * rewards[0], rewards, reverse=True
        )[1]

    functions = {"plain JAX": by_scan}
    if peers.installed("rlax"):
        import rlax

        functions["rlax"] = lambda r: rlax.discounted_returns(r, jnp.full_like(r, discount), 0.0)
    others = [
        Contender(name, functools.partial(jax.jit(jax.vmap(function)), rewards))
        for name, function in functions.items()
    ]
    ours = Contender("discounted_returns", lambda: jaxmdp.discounted_returns(rewards, discount))
    return Row(f"returns: {size:,} x {length:,}", [ours], others, expected)


def search(settings: Settings, steps: int = 10_000) -> Row:
    work = garnets(dataclasses.replace(settings, scale=1), 32, 16, 4, 4)
    optimizer, arrays = optax.adam(0.1), work.arrays
    expected = [
        reference.optimum(m["transition"], m["reward"], m["discount"]).mean()
        for m in work.sample(settings)
    ]

    @jax.jit
    @jax.vmap
    def by_hand(arrays: Any) -> jax.Array:
        def step(carry: Any, _: None) -> Any:
            logits, state = carry
            loss, grad = jax.value_and_grad(lambda x: -plain.expected_return(x, **arrays))(logits)
            updates, state = optimizer.update(grad, state)
            return (optax.apply_updates(logits, updates), state), -loss

        logits = jnp.zeros_like(arrays["reward"])
        return lax.scan(step, (logits, optimizer.init(logits)), length=steps)[1]

    def ours() -> jax.Array:
        return jaxmdp.optimize_policy(work.mdp, optimizer, steps).history

    return Row(
        f"search: {steps:,} steps on {work.title}",
        [Contender("optimize_policy", ours, lambda history: history[:, -1])],
        [Contender("plain JAX", lambda: by_hand(arrays), lambda history: history[:, -1])],
        expected,
    )


def _on(task: Callable[..., Row], work: Callable[..., Workload], *args: Any) -> Callable[..., Row]:
    return lambda settings: task(work(settings, *args), settings)


_MAIN: dict[str, tuple[Any, ...]] = {
    "8": (garnets, 65_536, 8, 4, 3),
    "32": (garnets, 4096, 32, 4, 5),
    "128": (garnets, 256, 128, 8, 10),
    "large": (full_rows,),
    "mazes": (mazes, 1024, 8),
}
_BETWEEN: dict[str, tuple[Any, ...]] = {
    "3": (garnets, 100_003, 3, 2, 2),
    "13": (garnets, 10_007, 13, 3, 3),
    "21": (garnets, 5003, 21, 6, 4),
    "400": (garnets, 23, 400, 3, 3),
    "one-maze": (mazes, 1, 40),
    "one-tiny": (garnets, 1, 5, 2, 3),
}

ROWS: dict[str, Callable[[Settings], Row]] = {
    **{f"solve/{name}": _on(solve, *work) for name, work in _MAIN.items()},
    **{f"shared/{name}": _on(solve, one_model, name) for name in ("discount", "reward")},
    **{f"gradient/{name}": _on(gradient, *work) for name, work in _MAIN.items()},
    "gradient/policies": _on(gradient, many_policies),
    **{f"sensitivity/{name}": _on(sensitivity, *work) for name, work in _MAIN.items()},
    "build": _on(build, *_MAIN["32"]),
    "returns/square": lambda settings: returns(settings, 4096, 1000),
    "returns/short": lambda settings: returns(settings, 65_536, 32),
    "returns/long": lambda settings: returns(settings, 1, 1_000_000),
    "search": search,
    **{f"between/{name}": _on(solve, *work) for name, work in _BETWEEN.items()},
}
