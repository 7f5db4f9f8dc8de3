"""Classic problems of operations research. Their costs and probabilities may be traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.products import matmul
from jaxmdp.model import MDP
from jaxmdp.probabilities import explain_row, normalize


def inventory(
    capacity: int = 3,
    discount: Any = 0.9,
    *,
    demand: Any = (0.25, 0.5, 0.25),
    price: Any = 8.0,
    order_cost: Any = 4.0,
    unit_cost: Any = 2.0,
    holding_cost: Any = 1.0,
) -> MDP:
    """Inventory control, by default as in section 3.2 of Puterman's Markov Decision Processes.

    The state is the stock, which starts at 0. The action is the number of units ordered, which
    arrive at once and have to fit. Demand beyond the stock is lost.

    Args:
        capacity: The most stock that can be held.
        discount: The model's discount.
        demand: The probabilities that 0, 1, 2, ... units are wanted in a period.
        price: Earned for each unit sold.
        order_cost: Paid for any order, whatever its size.
        unit_cost: Paid for each unit ordered.
        holding_cost: Paid for each unit in stock once the order has arrived.
    """
    size = inputs.count("capacity", capacity) + 1
    demand = _distribution("demand", demand)
    prices = _scalars(
        price=price, order_cost=order_cost, unit_cost=unit_cost, holding_cost=holding_cost
    )
    require_room("transition", (size, size, size), jnp.result_type(float))
    stock = np.arange(size)
    fits = stock[:, None] + stock < size
    transition, reward = _inventory(size, demand, *prices)
    return MDP(transition, reward, discount, initial=stock == 0, action_mask=fits)


@functools.partial(jax.jit, static_argnums=0)
def _inventory(size: int, demand: Array, *prices: Array) -> tuple[Array, Array]:
    price, order_cost, unit_cost, holding_cost = prices
    units = np.arange(size)
    left = _shifted(demand, -1, size)
    sold = lanes.total(left * (units[:, None] - units).astype(demand.dtype), 1)
    stocked, ordered = np.minimum(units[:, None] + units, size - 1), units.astype(demand.dtype)
    paid = jnp.where(units > 0, order_cost, 0) + unit_cost * ordered
    return left[stocked], (price * sold - holding_cost * ordered)[stocked] - paid[None]


def bus_engine(
    num_states: int = 90,
    discount: Any = 0.9999,
    *,
    replacement_cost: Any = 10.075,
    maintenance_cost: Any = 2.293,
    increments: Any = (1682 / 4292, 2555 / 4292, 55 / 4292),
) -> MDP:
    """Bus-engine replacement (Rust, 1987), a model of costs. The state is the mileage bin.

    Keeping the engine (action 0) costs `maintenance_cost / 1000` for each bin. Replacing it
    (action 1) costs `replacement_cost`, and the bus moves on as from bin 0, where it also starts.
    `increments` are the probabilities of rising by 0, 1, 2, ... bins, up to the last bin. The
    defaults are the estimates for Rust's bus group 4, whose choices are those of `solve_soft` at
    temperature 1.
    """
    size = inputs.count("num_states", num_states)
    increments = _distribution("increments", increments)
    costs = _scalars(replacement_cost=replacement_cost, maintenance_cost=maintenance_cost)
    require_room("transition", (size, 2, size), jnp.result_type(float))
    transition, cost = _bus_engine(size, increments, *costs)
    return MDP(transition, cost, discount, initial=np.arange(size) == 0, minimize=True)


@functools.partial(jax.jit, static_argnums=0)
def _bus_engine(
    size: int, increments: Array, replacement_cost: Array, maintenance_cost: Array
) -> tuple[Array, Array]:
    kept = _shifted(increments, 1, size)
    upkeep = maintenance_cost / 1000 * jnp.arange(size, dtype=kept.dtype)
    transition = jnp.stack([kept, jnp.broadcast_to(kept[0], kept.shape)], 1)
    return transition, jnp.stack([upkeep, jnp.full_like(upkeep, replacement_cost)], 1)


def car_rental(
    capacity: int = 20,
    discount: Any = 0.9,
    *,
    max_move: int = 5,
    request_rates: Any = (3.0, 4.0),
    return_rates: Any = (3.0, 2.0),
    price: Any = 10.0,
    move_cost: Any = 2.0,
) -> MDP:
    """Jack's car rental, by default as in example 4.2 of Sutton and Barto.

    State `first * (capacity + 1) + second` counts the cars at two sites at the end of a day.
    Action `a` moves `a - max_move` of them overnight from the first site to the second, if they
    are there to move. Requests and then returns are Poisson, with a rate for each site and no tail
    cut off. Cars beyond a site's capacity leave the problem.
    """
    size = inputs.count("capacity", capacity) + 1
    moves = np.arange(-inputs.count("max_move", max_move, minimum=0), max_move + 1)
    rates = [
        inputs.on_device(name, inputs.bounded(name, rate, 0, shapes=[(2,)]), jnp.result_type(float))
        for name, rate in (("request_rates", request_rates), ("return_rates", return_rates))
    ]
    prices = _scalars(price=price, move_cost=move_cost)
    require_room("transition", (size**2, len(moves), size**2), jnp.result_type(float))
    first, second = np.divmod(np.arange(size**2), size)
    mornings = np.stack([first[:, None] - moves, second[:, None] + moves])
    transition, reward = _car_rental(
        size, mornings.clip(0, size - 1), np.abs(moves), *rates, *prices
    )
    return MDP(transition, reward, discount, action_mask=(mornings >= 0).all(0))


@functools.partial(jax.jit, static_argnums=0)
def _car_rental(
    size: int, mornings: Array, moved: Array, *parameters: Array
) -> tuple[Array, Array]:
    request_rates, return_rates, price, move_cost = parameters
    cars = np.arange(size)

    def day(mornings: Array, request_rate: Array, return_rate: Array) -> tuple[Array, Array]:
        left = _shifted(_poisson(request_rate, size), -1, size)
        rented = lanes.total(left * (cars[:, None] - cars).astype(left.dtype), 1)
        evening = matmul(left, _shifted(_poisson(return_rate, size), 1, size))
        return evening[mornings], rented[mornings]

    (first, second), rented = jax.vmap(day)(mornings, request_rates, return_rates)
    transition = lax.collapse(first[..., None] * second[..., None, :], 2)
    return transition, price * rented.sum(0) - move_cost * moved.astype(price.dtype)[None]


def _poisson(rate: Array, size: int) -> Float[Array, "size"]:
    """Poisson probabilities, the last of which holds the whole tail."""
    ratios = rate / jnp.arange(1, size - 1, dtype=rate.dtype)
    logs = jnp.cumsum(jnp.log(jnp.maximum(ratios, jnp.finfo(rate.dtype).tiny)))
    head = jnp.exp(jnp.pad(logs, (1, 0)) - rate) * inputs.nan_unless(rate >= 0)
    probabilities = jnp.append(head, lax.igamma(jnp.asarray(size - 1, rate.dtype), rate))
    return probabilities / probabilities.sum()


def _shifted(probabilities: Float[Array, "N"], sign: int, size: int) -> Float[Array, "size size"]:
    """The chain that moves by `sign * n` with `probabilities[n]`, and stops at either end."""
    states = np.arange(size)[:, None]
    targets = (states + sign * np.arange(len(probabilities))).clip(0, size - 1)
    return jnp.zeros((size, size), probabilities.dtype).at[states, targets].add(probabilities[None])


def _scalars(**given: Any) -> list[Array]:
    dtype = jnp.result_type(float)
    return [inputs.on_device(name, inputs.scalar(name, x), dtype) for name, x in given.items()]


def _distribution(name: str, value: Any) -> Float[Array, "N"]:
    given = inputs.numbers(name, value)
    if given.ndim != 1 or not given.size:
        raise ValueError(f"{name} has shape {given.shape}, but must be a list of probabilities.")
    with jax.ensure_compile_time_eval():
        probabilities, good = normalize(inputs.on_device(name, given, jnp.result_type(float)))
    if not inputs.is_traced(good) and not good:
        raise ValueError(explain_row(name, np.asarray(given), ()))
    return probabilities
