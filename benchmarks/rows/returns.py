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


def lambda_returns(settings: Settings, episodes: bool, lambda_: float = 0.95) -> Row:
    """With `episodes`, the discount is an array that is 0 at one step in a hundred."""
    shape = (4096 * settings.scale, 1000)
    rewards, values, chance = jax.random.uniform(jax.random.key(0), (3, *shape))
    discount = jnp.where(chance < 0.01, 0, settings.discount) if episodes else settings.discount
    sample = [np.float64(jnp.broadcast_to(x, shape)[:SAMPLE]) for x in (rewards, discount, values)]
    expected, later = np.zeros_like(sample[0]), sample[2][:, -1]
    for t in reversed(range(shape[1])):
        reward, factor, value = (x[:, t] for x in sample)
        expected[:, t] = later = reward + factor * ((1 - lambda_) * value + lambda_ * later)

    def by_scan(rewards: jax.Array, discount: jax.Array, values: jax.Array) -> jax.Array:
        def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            reward, factor, value = step
            return (reward + factor * ((1 - lambda_) * value + lambda_ * later),) * 2

        return lax.scan(back, values[-1], (rewards, discount, values), reverse=True)[1]

    def contender(name: str, function: Callable[..., jax.Array]) -> Contender:
        def one(rewards: jax.Array, discount: jax.Array, values: jax.Array) -> jax.Array:
            return function(rewards, jnp.broadcast_to(discount, rewards.shape), values)

        mapped = jax.jit(jax.vmap(one, (0, 0 if episodes else None, 0)))
        return Contender(name, lambda: mapped(rewards, discount, values))

    others = [contender("plain JAX", by_scan)]
    if peers.installed("rlax"):
        import rlax

        others.append(contender("rlax", functools.partial(rlax.lambda_returns, lambda_=lambda_)))
    compiled = jax.jit(functools.partial(jaxmdp.trajectories.lambda_returns, lambda_=lambda_))
    ours = Contender("lambda_returns", lambda: compiled(rewards, discount, values))
    title = f"lambda returns: {shape[0]:,} x {shape[1]:,}{', episodes' * episodes}"
    return Row(title, [ours], others, list(expected))


ROWS: dict[str, Callable[[Settings], Row]] = {
    "returns/square": lambda settings: returns(settings, 4096, 1000),
    "returns/short": lambda settings: returns(settings, 65_536, 32),
    "returns/long": lambda settings: returns(settings, 1, 1_000_000),
    "returns/lambda": lambda settings: lambda_returns(settings, episodes=False),
    "returns/lambda-episodes": lambda settings: lambda_returns(settings, episodes=True),
}
