"""The models that are timed, and what a row of the table is made of."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Contender
from jaxmdp import MDP, problems
from tests import reference

# Answers are checked on the first members, and peers without batching are timed on them.
SAMPLE = 256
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
        count = max(1, min(self.size, SAMPLE, _SAMPLE_ENTRIES // entries))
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


def peak_memory(function: Any, *args: Any) -> Callable[[], float]:
    """Measures peak memory as a multiple of the inputs and outputs, from XLA's allocation plan."""

    def measure() -> float:
        plan = function.lower(*args).compile().memory_analysis()
        return 1 + plan.temp_size_in_bytes / (
            plan.argument_size_in_bytes + plan.output_size_in_bytes
        )

    return measure


def keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count) if count > 1 else jax.random.key(0)


def garnets(settings: Settings, size: int, states: int, actions: int, branching: int) -> Workload:
    size *= settings.scale if size > 1 else 1
    mdp = problems.garnet(keys(size), states, actions, branching, settings.discount)
    return Workload(f"{size:,} x {states} x {actions}, {branching} successors", mdp, size, {})


def full_rows(settings: Settings) -> Workload:
    states = round(2000 * settings.scale**0.5)
    mdp = problems.dirichlet(keys(1), states, 10, discount=settings.discount)
    return Workload(f"1 x {states:,} x 10, full rows", mdp, 1, {})


def episodes(settings: Settings, *sizes: int) -> Workload:
    """Random costs, paid until the first state is reached, which each step may do."""
    work = garnets(settings, *sizes)
    end = np.arange(work.mdp.num_states) == 0
    changes = {"transition": 0.98 * work.mdp.transition + 0.02 * end, "reward": -work.mdp.reward}
    return work._replace(
        title=f"{work.title}, episodic", mdp=work.mdp.replace(terminal=end, **changes)
    )


def halved(transition: jax.Array, crossing: float) -> jax.Array:
    """Makes each half of the states seldom left."""
    half = jnp.arange(transition.shape[-1]) < transition.shape[-1] // 2
    rows = transition * jnp.where(half[:, None, None] == half, 1, crossing)
    return rows / rows.sum(-1, keepdims=True)


def two_halves(settings: Settings) -> Workload:
    work = full_rows(settings)
    mdp = work.mdp.replace(transition=halved(work.mdp.transition, 1e-2))
    return work._replace(title=f"{work.title}, slow mixing", mdp=mdp)


def mazes(settings: Settings, size: int, side: int) -> Workload:
    size *= settings.scale if size > 1 else 1
    mdp = problems.maze(keys(size), side, side, settings.discount)
    return Workload(f"{size:,} x maze of {side} x {side}", mdp, size, {})


def one_model(settings: Settings, field: str) -> Workload:
    size = 1024 * settings.scale
    mdp = problems.garnet(keys(1), 200, 5, 10, settings.discount)
    varied = {
        "discount": jnp.linspace(0.5, settings.discount, size)[::-1],
        "reward": jax.random.uniform(jax.random.key(1), (size, 200, 5)),
    }
    return Workload(f"200 x 5 under {size:,} {field}s", mdp, size, {field: varied[field]})


def many_policies(settings: Settings) -> Workload:
    size = 50_000 * settings.scale
    mdp = problems.garnet(keys(1), 32, 4, 5, settings.discount)
    return Workload(f"32 x 4 under {size:,} policies", mdp, size, {})


def on(task: Callable[..., Row], work: Callable[..., Workload], *args: Any) -> Callable[..., Row]:
    return lambda settings: task(work(settings, *args), settings)


MAIN: dict[str, tuple[Any, ...]] = {
    "8": (garnets, 65_536, 8, 4, 3),
    "32": (garnets, 4096, 32, 4, 5),
    "128": (garnets, 256, 128, 8, 10),
    "large": (full_rows,),
    "mazes": (mazes, 1024, 8),
}
