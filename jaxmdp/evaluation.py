"""What a given policy earns, and where it goes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp import inputs, policies, policy_checks
from jaxmdp.core.linear.implicit import Equation
from jaxmdp.core.scheduling.batching import over_batch
from jaxmdp.core.scheduling.gate import if_needed
from jaxmdp.core.successors import Transition
from jaxmdp.core.transitions.one_model import expectation, mixture
from jaxmdp.core.undiscounted import limit
from jaxmdp.inputs import nan_unless
from jaxmdp.model import MDP, as_process, may_be_undiscounted, require_model, signed


def evaluate(mdp: MDP, policy: Any = None, *, temperature: Any = 0.0) -> Float[Array, "*batch S"]:
    """The expected discounted return from each state.

    Args:
        mdp: A model or a batch of them.
        policy: `[S]` actions or `[S, A]` probabilities. A model with one action needs none.
        temperature: Each step also earns this times the policy's entropy, or costs that less.

    >>> import jaxmdp
    >>> chain = jaxmdp.reward_process([[0, 1], [0, 1]], reward=[0, 1], discount=0.5)
    >>> print(evaluate(chain))
    [1. 2.]
    """
    return _call(_values, mdp, policy, temperature)


def q_values(mdp: MDP, policy: Any = None, *, temperature: Any = 0.0) -> Float[Array, "*batch S A"]:
    """The return from taking each action and then following `policy`.

    Unavailable actions get `-inf`, or `+inf` for costs.
    """
    return _call(_q_values, mdp, policy, temperature)


def advantages(
    mdp: MDP, policy: Any = None, *, temperature: Any = 0.0
) -> Float[Array, "*batch S A"]:
    """Q-values minus values, computed without the rounding that the subtraction would add."""
    return _call(_advantages, mdp, policy, temperature)


def values_and_advantages(mdp: MDP, policy: Any, temperature: Any) -> tuple[Array, Array]:
    """`evaluate` and `advantages`, from one solve."""
    return _call(_values_and_advantages, mdp, policy, temperature)


def expected_return(
    mdp: MDP, policy: Any = None, *, temperature: Any = 0.0
) -> Float[Array, "*batch"]:
    """The expected discounted return from `mdp.initial`."""
    return _call(_expected_return, mdp, policy, temperature)


def occupancy(mdp: MDP, policy: Any = None) -> Float[Array, "*batch S A"]:
    """Discounted visits to each state and action from `mdp.initial`; 0 in terminal states."""
    return _call(_occupancy, mdp, policy)


def successor_representation(mdp: MDP, policy: Any = None) -> Float[Array, "*batch S S"]:
    """Discounted visits to each state (column) from each start (row); 0 for terminal states."""
    return _call(_successor_representation, mdp, policy)


def policy_transition(mdp: MDP, policy: Any = None) -> Float[Array, "*batch S S"]:
    """The Markov chain that `policy` induces. Terminal states are absorbing."""
    return for_policy(_policy_transition, mdp, policy)


def backup(mdp: MDP, values: Any) -> Float[Array, "*batch S A"]:
    """One Bellman step: the reward, plus the discounted mean of `values` at the next state.

    Terminal states count as worth 0, whatever `values` holds for them. An infinite value affects
    only the actions that can reach it.
    """
    values = inputs.numbers("values", values)
    inputs.require_shape("values", values, mdp.terminal.shape)
    return _backup_batch(mdp, inputs.on_device("values", values, mdp.dtype))


@jax.jit
def _backup_batch(mdp: MDP, values: Array) -> Array:
    def one(mdp: MDP, values: Array) -> Array:
        process = as_process(mdp)
        future = _extended_expectation(process.transition, jnp.where(mdp.terminal, 0, values))
        counts = mdp._used & (jnp.isfinite(future) | (mdp.discount > 0))
        future = mdp.discount * jnp.where(counts, future, 0)
        return signed(mdp, process.rewards.minus(0)) + future

    result = over_batch(one, len(mdp.batch_shape))(mdp, values)
    return result * nan_unless(mdp._valid)[..., None, None]


def _extended_expectation(transition: Transition, values: Float[Array, "S"]) -> Array:
    """`expectation` of values that may be infinite or NaN, which count only where possible."""
    finite = jnp.isfinite(values)
    mean = expectation(transition, jnp.where(finite, values, 0))
    transition, values, zeros = lax.stop_gradient((transition, values, jnp.zeros_like(mean)))

    def infinite_part(sign: int) -> Array:
        counted = (~finite & ~(sign * values < 0)).astype(values.dtype)
        return jnp.where(expectation(transition, counted) > 0, sign * jnp.inf, zeros)

    return mean + if_needed(~finite.all(), lambda: infinite_part(1) + infinite_part(-1), zeros)


def as_temperature(mdp: MDP, temperature: Any) -> Array | None:
    """A temperature for each member, or None for a plain zero, which needs no entropy."""
    if isinstance(temperature, int | float) and temperature == 0:
        return None
    temperature = inputs.bounded("temperature", temperature, 0)
    temperature = inputs.with_batch("temperature", temperature, mdp.batch_shape, ())
    return inputs.on_device("temperature", temperature, mdp.dtype)


def for_policy[T](
    function: Callable[[MDP, Equation], T], mdp: MDP, policy: Any, temperature: Any = 0.0
) -> T:
    """Checks a policy, and applies `function` to each member and the policy's equation in it."""
    require_model(mdp)
    policy = policy_checks.as_policy(mdp, policy)
    temperature = as_temperature(mdp, temperature)
    result, all_good = _run_batch(function, mdp, policy, temperature)
    if not inputs.is_traced(policy) and inputs.in_doubt(all_good):
        policy_checks.require_valid(mdp, policy)
    return result


@functools.partial(jax.jit, static_argnums=0)
def _run_batch(function: Callable[[MDP, Equation], Any], mdp: MDP, *args: Any) -> tuple[Any, Array]:
    """Applies `function` to each member, and says whether every policy was valid."""

    def one(mdp: MDP, policy: Array, temperature: Array | None) -> tuple[Any, Array]:
        policy, good = policy_checks.clean(policy, mdp.terminal, mdp.available)
        valid, bonus = mdp._valid & good.all(), None
        if temperature is not None:
            valid &= inputs.is_amount(temperature)
            bonus = temperature * policies.entropy(policy) if policy.ndim == 2 else None
        result = function(mdp, Equation(as_process(mdp), policy, bonus))
        return _spoiled_unless(valid, result), good.all()

    result, good = over_batch(one, len(mdp.batch_shape))(mdp, *args)
    return result, good.all()


def _spoiled_unless[T](valid: Array, result: T) -> T:
    return jax.tree.map(lambda leaf: leaf * nan_unless(valid), result)


@dataclasses.dataclass(frozen=True)
class _Discounted:
    """A quantity that depends on the discount. The code for discount 1 is compiled if needed."""

    quantity: Callable[[MDP, Equation, bool], Any]
    up_to_one: bool

    def __call__(self, mdp: MDP, equation: Equation) -> Any:
        covered = self.up_to_one | (equation.process.discounting.leak > 0)
        return _spoiled_unless(covered, self.quantity(mdp, equation, self.up_to_one))


def _call[T](quantity: Callable[..., T], mdp: MDP, policy: Any, temperature: Any = 0.0) -> T:
    require_model(mdp)
    return for_policy(_Discounted(quantity, may_be_undiscounted(mdp)), mdp, policy, temperature)


def _tables(equation: Equation, up_to_one: bool) -> tuple[Array, Array, Array]:
    return limit.tables(equation) if up_to_one else equation.solve()


def _values(mdp: MDP, equation: Equation, up_to_one: bool) -> Array:
    return signed(mdp, _tables(equation, up_to_one)[0])


def _q_values(mdp: MDP, equation: Equation, up_to_one: bool) -> Array:
    return signed(mdp, _tables(equation, up_to_one)[1])


def _advantages(mdp: MDP, equation: Equation, up_to_one: bool) -> Array:
    return signed(mdp, _tables(equation, up_to_one)[2])


def _values_and_advantages(mdp: MDP, equation: Equation, up_to_one: bool) -> tuple[Array, Array]:
    values, _, advantages = _tables(equation, up_to_one)
    return signed(mdp, values), signed(mdp, advantages)


def _expected_return(mdp: MDP, equation: Equation, up_to_one: bool) -> Array:
    mean_value = limit.mean_value if up_to_one else Equation.mean_value
    return signed(mdp, mean_value(equation, mdp.initial))


def _occupancy(mdp: MDP, equation: Equation, up_to_one: bool) -> Array:
    system = equation.system
    if up_to_one:
        return limit.occupancy(system, mdp.initial)
    return system.solve(mdp.initial, transpose=True)[:, None] * system.weights()


def _successor_representation(mdp: MDP, equation: Equation, up_to_one: bool) -> Array:
    return limit.successors(equation.system) if up_to_one else equation.system.inverse()


def _policy_transition(mdp: MDP, equation: Equation) -> Array:
    chain = mixture(mdp.transition, equation.policy)
    return jnp.where(mdp.terminal[:, None], jnp.eye(mdp.num_states, dtype=mdp.dtype), chain)
