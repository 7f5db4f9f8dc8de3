"""Returns of reward sequences."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import lax

import jaxmdp
from benchmarks import peers
from benchmarks.timing import Contender
from benchmarks.workloads import SAMPLE, Row, Settings


def returns(settings: Settings, size: int, length: int) -> Row:
    size *= settings.scale if size > 1 else 1
    rewards, discount = jax.random.uniform(jax.random.key(0), (size, length)), settings.discount
    reversed_sample = np.float64(rewards[:SAMPLE, ::-1])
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


ROWS: dict[str, Callable[[Settings], Row]] = {
    "returns/square": lambda settings: returns(settings, 4096, 1000),
    "returns/short": lambda settings: returns(settings, 65_536, 32),
    "returns/long": lambda settings: returns(settings, 1, 1_000_000),
}
