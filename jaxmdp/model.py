"""The model: an immutable, validated pytree of arrays."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs, validation
from jaxmdp.core import lanes
from jaxmdp.core.memory import require_room
from jaxmdp.core.process import Discounting, Process, Rewards
from jaxmdp.core.scheduling import sharding
from jaxmdp.core.successors import Successors, Transition, probabilities
from jaxmdp.inputs import eagerly, on_host
from jaxmdp.probabilities import blank, normalize

_FIELDS = ("transition", "reward", "discount", "initial", "terminal", "action_mask")
_LEAVES = (*_FIELDS, "_discount_rounding", "_below_one", "_good_rows", "_expected_reward", "_valid")


@jax.tree_util.register_pytree_with_keys_class
class MDP:
    """A finite Markov decision process with `S` states and `A` actions, or a batch of them.

    Axes of `transition` before the last three are batch axes. `reward` has them too. The other
    arrays may leave them out.

    Args:
        transition: `[S, A, S]`. `transition[s, a, t]` is the probability of moving to `t`. Rows
            must sum to within 1e-5 of 1, and are stored divided by their sums. A large model with
            few next states gives `Successors` instead.
        reward: `[S]`, `[S, A]`, or one for each entry of `transition`, paid on leaving `s`. `-inf`
            forbids an action.
        discount: In `[0, 1]`.
        initial: `[S]`, the start distribution. Uniform by default.
        terminal: `[S]` booleans. These states are worth 0, and their rows are ignored.
        action_mask: `[S, A]` booleans, true where available. Other rows are ignored.
        minimize: Whether `reward` holds costs. Results are then costs, and `+inf` forbids.

    Raises:
        ValueError: A shape is wrong, or a concrete value is. A traced bad value instead makes the
            results of its own batch member NaN.

    >>> mdp = MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], reward=[0, 1], discount=0.9)
    >>> mdp.replace(discount=0.5)
    MDP(2 states, 2 actions, discount 0.5, float32)
    """

    transition: Any  # `[*batch, S, A, S]` or `Successors`
    reward: Float[Array, "..."]
    discount: Float[Array, "*batch"]
    initial: Float[Array, "*batch S"]
    terminal: Bool[Array, "*batch S"]
    action_mask: Bool[Array, "*batch S A"]
    minimize: bool
    _discount_rounding: Float[Array, "*batch"]  # the stored discount minus the given one
    _below_one: Array  # weakly typed if every discount is known to be below 1
    _good_rows: Bool[Array, "*batch S A"]
    _expected_reward: Rewards | None  # for rewards that depend on the next state
    _valid: Bool[Array, "*batch"]

    def __init__(
        self,
        transition: Any,
        reward: Any,
        discount: Any,
        *,
        initial: Any = None,
        terminal: Any = None,
        action_mask: Any = None,
        minimize: bool = False,
    ) -> None:
        fields = (transition, reward, discount, initial, terminal, action_mask)
        self._assign(dict(zip(_FIELDS, fields, strict=True), minimize=minimize))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new model."""
        if unknown := changes.keys() - {*_FIELDS, "minimize"}:
            raise TypeError(f"MDP has no field {min(unknown)!r}. It has {', '.join(_FIELDS)}.")
        model = self.tree_unflatten(self.minimize, self.tree_flatten()[0])
        model._assign(changes)
        return model

    def _assign(self, given: dict[str, Any]) -> None:
        # Concrete fields stay concrete under `jit`, so that they can still be refused.
        vars(self).update(_convert(vars(self), given), _valid=None)
        with jax.ensure_compile_time_eval():
            vars(self).update(_valid=validation.valid_members(self, given))
        vars(self).update(vars(sharding.alike(self, len(self.batch_shape))))

    @property
    def num_states(self) -> int:
        return self.action_mask.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.action_mask.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.action_mask.shape[:-2]

    @property
    def dtype(self) -> np.dtype:
        """The float type of the arrays, and of every result."""
        return self.transition.dtype

    @property
    def available(self) -> Bool[Array, "*batch S A"]:
        """The actions that neither the mask nor an infinite reward forbids.

        A terminal state has the actions that its mask allows, or all if it allows none.
        """
        return _available(self._action_reward, self.action_mask, self.terminal, self.minimize)

    @property
    def _used(self) -> Bool[Array, "*batch S A"]:
        """The rows that affect results: available actions in states that are not terminal."""
        return self.available & ~self.terminal[..., None]

    @functools.cached_property
    def _reaches_one(self) -> bool:
        """Whether any concrete discount is 1. Reading them takes longer than some solves."""
        return not _known_below_one(self.discount, self._discount_rounding)

    @property
    def _action_reward(self) -> Float[Array, "*batch S #A"]:
        if self._expected_reward is not None:
            return self._expected_reward.mean
        return self.reward[..., None] if self.reward.ndim == self.terminal.ndim else self.reward

    def __getitem__(self, index: Any) -> Self:
        """Selects from the batch axes, as NumPy would."""
        if not self.batch_shape:
            raise IndexError("This model has no batch axes to index.")
        members = np.arange(self._valid.size).reshape(self.batch_shape)
        # NumPy raises where JAX would clamp an index that is out of range.
        chosen = jnp.asarray(members)[index] if inputs.is_traced(index) else members[index]
        return _take_members(self, chosen)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This model has no batch axes, so it has no length.")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"An MDP is immutable. Use replace({name}=...).")

    def __repr__(self) -> str:
        if not isinstance(self.action_mask, jax.Array):
            return object.__repr__(self)
        parts = [f"{self.num_states} states", f"{self.num_actions} actions"]
        if isinstance(self.transition, Successors):
            parts.append(f"{self.transition.probability.shape[-1]} successors")
        if self.batch_shape:
            parts.insert(0, f"batch {self.batch_shape}")
        at_hand = not inputs.is_traced(self.discount) and self.discount.is_fully_addressable
        if at_hand and len(np.unique(self.discount)) == 1:
            parts.append(f"discount {np.unique(self.discount)[0]:.7g}")
        return f"MDP({', '.join([*parts, *['costs'] * self.minimize, self.dtype.name])})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], bool]:
        return operator.attrgetter(*_LEAVES)(self), self.minimize

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], bool]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, self.minimize

    @classmethod
    def tree_unflatten(cls, minimize: bool, leaves: Iterable[Any]) -> Self:
        model = object.__new__(cls)
        vars(model).update(zip(_LEAVES, leaves, strict=True), minimize=minimize)
        return model


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _available(reward: Array, mask: Array, terminal: Array, minimize: bool) -> Array:
    forbidden = reward == (jnp.inf if minimize else -jnp.inf)
    in_terminal = mask | ~lanes.largest(mask, -1)[..., None]
    return jnp.where(terminal[..., None], in_terminal, mask & ~forbidden)


@jax.jit
def _take_members(model: MDP, members: Array) -> Any:
    rank = len(model.batch_shape)

    def take(model: MDP, members: Array) -> Any:
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, rank)[members], model)

    return sharding.mapped(take, 0, model, members)


def _convert(old: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The leaves of a model in which the `given` fields replace the `old` ones."""
    new = old | given
    transition = validation.as_transition(new["transition"])
    rows, reward = probabilities(transition), inputs.numbers("reward", new["reward"])
    validation.check_reward_shape(reward, rows.shape)
    batch, table = rows.shape[:-3], rows.shape[-3:-1]
    dtype = inputs.float_type(rows, reward)
    if old and (old["action_mask"].shape, old["transition"].dtype) != (batch + table, dtype):
        return _convert({}, _as_given(old, rows.shape, given) | given)

    new["minimize"] = bool(new["minimize"])
    if "terminal" in given:
        new["terminal"] = eagerly(
            inputs.flags, "terminal", new["terminal"], False, batch, table[:1]
        )
    if "action_mask" in given:
        new["action_mask"] = eagerly(
            inputs.flags, "action_mask", new["action_mask"], True, batch, table
        )
    if "discount" in given:
        # The model's own array keeps the digits that were rounded off it.
        if not old or given["discount"] is not old["discount"]:
            split = eagerly(_split, new["discount"], batch, dtype)
            new["discount"], new["_discount_rounding"] = split
        known = _known_below_one(new["discount"], new["_discount_rounding"])
        new["_below_one"] = eagerly(_mark, known, batch)
    if "initial" in given:
        new["initial"] = eagerly(_start_distribution, new["initial"], batch, table[0], dtype)
    if "transition" in given:
        masks = new["action_mask"], new["terminal"]
        transition = _on_device(transition, dtype)
        new["transition"], new["_good_rows"] = eagerly(_normalized, transition, *masks)
    if given.keys() & {"transition", "reward"}:
        new["reward"] = reward = inputs.on_device("reward", reward, dtype)
        rows = probabilities(new["transition"])
        new["_expected_reward"] = (
            eagerly(mean_rewards, rows, reward) if reward.ndim == rows.ndim else None
        )
    return new


def _as_given(old: dict[str, Any], shape: inputs.Shape, given: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments that rebuild a model, for use with transitions of this `shape`."""
    fields = {name: old[name] for name in (*_FIELDS, "minimize")}
    fits = old["action_mask"].shape in (shape[:-1], shape[-3:-1])
    if not fits and not given.keys() >= set(_FIELDS):
        raise ValueError(
            f"transition has shape {shape}, which does not fit the other fields of a model whose "
            f"transition has shape {probabilities(old['transition']).shape}. Build a new MDP."
        )
    if not inputs.is_traced(old["discount"]):
        discount, rounding = on_host(old["discount"]), on_host(old["_discount_rounding"])
        fields["discount"] = np.float64(discount) - np.float64(rounding)
    return fields


def _split(value: Any, batch: inputs.Shape, dtype: np.dtype) -> tuple[Array, Array]:
    """A discount rounded to `dtype`, and what rounding added."""
    hint = "To try many discounts on one model, use jax.vmap."
    discount = inputs.with_batch("discount", inputs.numbers("discount", value), batch, (), hint)
    rounded = discount.astype(dtype)
    rounding: Any = np.zeros(batch)
    if discount.dtype == np.float64 and dtype == np.float32:
        if isinstance(discount, jax.Array):
            # On a GPU, XLA would drop a conversion to float32 and back.
            exact = lax.stop_gradient(discount)
            rounding = lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=23) - exact
        else:
            rounding = np.nan_to_num(rounded) - discount
    rounding = inputs.on_device("discount", rounding, dtype)
    return inputs.on_device("discount", rounded, dtype), rounding


def _known_below_one(discount: Array, rounding: Array) -> bool:
    if inputs.is_traced(discount, rounding):
        # Outside `jit`, a discount that is being differentiated still has a value.
        discount, rounding = lax.stop_gradient((discount, rounding))
    if inputs.is_traced(discount, rounding):
        return False
    return not (on_host(discount) - 1 == on_host(rounding)).any()


def _mark(known: bool, batch: inputs.Shape) -> Array:
    """Zeros whose type tells traced code that it can leave out discount 1, and compile sooner.

    A static flag would change the tree's structure, which `scan` and `tree.map` refuse. A weak
    type is seen by `jit` and by little else. Where it outlives its model, as in a loop's carry, a
    discount of 1 counts as a bad traced value.
    """
    return jnp.full(batch, 0) if known else jax.device_put(np.zeros(batch, int))


def _start_distribution(value: Any, batch: inputs.Shape, size: int, dtype: np.dtype) -> Array:
    if value is None:
        return inputs.on_device("initial", np.full((*batch, size), 1 / size), dtype)
    hint = "It is a distribution over states: for one start state use jax.nn.one_hot."
    initial = inputs.with_batch("initial", inputs.numbers("initial", value), batch, (size,), hint)
    return normalize(inputs.on_device("initial", initial, dtype))[0]


def _on_device(transition: Transition, dtype: np.dtype) -> Transition:
    rows = inputs.on_device("transition", probabilities(transition), dtype)
    if isinstance(transition, Successors):
        return Successors(eagerly(inputs.int32, "next_state", transition.next_state), rows)
    return rows


def _normalized(transition: Transition, mask: Array, terminal: Array) -> tuple[Transition, Array]:
    """The transitions as they are stored, and which of their rows were valid."""
    rows, good = _normalize_rows(probabilities(transition), mask, terminal)
    if not isinstance(transition, Successors):
        return rows, good
    next_state, in_range = eagerly(_safe_states, transition.next_state)
    return Successors(next_state, rows), good & in_range


@jax.jit
def _normalize_rows(rows: Array, mask: Array, terminal: Array) -> tuple[Array, Array]:
    return normalize(rows, mask & ~terminal[..., None])


@jax.jit
def _safe_states(next_state: Array) -> tuple[Array, Array]:
    """Puts state 0 in place of any that is out of range, whose row is then ignored or refused."""
    outside = (next_state < 0) | (next_state >= next_state.shape[-3])
    return jnp.where(outside, 0, next_state), ~lanes.largest(outside, -1)


@jax.jit
def mean_rewards(transition: Array, reward: Array) -> Rewards:
    """Mean rewards. All their derivative is in the remainder, where it is centred."""
    possible, finite = transition > 0, jnp.isfinite(reward)
    axis = reward.ndim - 1
    infinite_part = lanes.total(jnp.where(possible & ~finite, lax.stop_gradient(reward), 0), axis)
    reward = blank(reward, finite, possible)
    mean = lax.stop_gradient(lanes.total(transition * reward, axis))
    excess = transition * (reward - mean[..., None])
    spread = lax.stop_gradient(lanes.total(jnp.abs(excess), axis))
    return Rewards(mean + infinite_part, lanes.total(excess, axis), spread)


def signed(mdp: MDP, array: Array) -> Array:
    """Converts between rewards and the model's own units, which may be costs."""
    return 0 - array if mdp.minimize else array


def as_process(mdp: MDP) -> Process:
    """One model in the form that the core solves."""
    used = mdp._used
    ignored = jnp.where(mdp.available, 0, -jnp.inf).astype(mdp.dtype)
    rewards = Rewards.exact(jnp.where(used, signed(mdp, mdp._action_reward), ignored))
    if mdp._expected_reward is not None:
        _, remainder, spread = mdp._expected_reward
        remainder, spread = jnp.where(used, signed(mdp, remainder), 0), jnp.where(used, spread, 0)
        rewards = Rewards(rewards.mean, remainder, spread)
    leak = (1 - mdp.discount) + mdp._discount_rounding
    return Process(mdp.transition, rewards, Discounting(mdp.discount, leak, mdp.terminal))


def require_model(mdp: object) -> None:
    if not isinstance(mdp, MDP):
        fix = "Pass its .mdp." if hasattr(mdp, "mdp") else "Build one with MDP or stack."
        raise TypeError(f"Expected an MDP, but got {type(mdp).__name__}. {fix}")


def may_be_undiscounted(mdp: MDP) -> bool:
    """Whether code has to be compiled for a discount of 1."""
    if inputs.is_traced(mdp.discount, mdp._discount_rounding):
        return not jax.typeof(mdp._below_one).weak_type
    return mdp._reaches_one


def reward_process(
    transition: Any,
    reward: Any,
    discount: Any,
    *,
    initial: Any = None,
    terminal: Any = None,
    minimize: bool = False,
) -> MDP:
    """A Markov reward process, as an `MDP` with one action that needs no policy.

    `transition` is `[S, S]`, and `reward` is `[S]` or `[S, S]`. The rest is as for `MDP`.
    """
    transition, reward = inputs.numbers("transition", transition), inputs.numbers("reward", reward)
    if transition.ndim < 2 or transition.shape[-1] != transition.shape[-2]:
        raise ValueError(f"transition has shape {transition.shape}, but must be [..., S, S].")
    inputs.require_shape("reward", reward, transition.shape[:-1], transition.shape)
    if reward.ndim == transition.ndim:
        reward = reward[..., None, :]
    options = {"initial": initial, "terminal": terminal, "minimize": minimize}
    return MDP(transition[..., None, :], reward, discount, **options)


def stack(models: Iterable[MDP]) -> MDP:
    """Joins models with the same states and actions along a new first batch axis."""
    models = list(models)
    if not models:
        raise ValueError("stack needs at least one model.")
    lead = models[0]
    require_model(lead)
    shapes = jax.tree.map(jnp.shape, lead.transition)
    for index, model in enumerate(models):
        require_model(model)
        if (jax.tree.map(jnp.shape, model.transition), model.minimize) != (shapes, lead.minimize):
            raise ValueError(
                f"Model {index} is {model}, but model 0 is {lead}. Stacked models need the same "
                "shape, and must all hold rewards or all hold costs."
            )
    require_room("transition", (len(models), *probabilities(lead.transition).shape), lead.dtype)
    shape = max((model.reward.shape for model in models), key=len)
    dtype = inputs.float_type(*(model.reward for model in models))

    def like_the_rest(model: MDP) -> MDP:
        if (model.reward.shape, model.dtype) == (shape, dtype):
            return model
        reward = jnp.expand_dims(model.reward, range(model.reward.ndim, len(shape)))
        return model.replace(reward=jnp.broadcast_to(reward, shape).astype(dtype))

    def join(*leaves: Array) -> Array:
        # Compiling a concatenation of thousands of operands takes far longer than copying them.
        if inputs.is_traced(leaves) or not all(leaf.is_fully_replicated for leaf in leaves):
            return jnp.stack(leaves)
        return jax.device_put(np.stack(leaves))

    joined = jax.tree.map(join, *map(like_the_rest, models))
    known = not any(map(may_be_undiscounted, models))
    vars(joined).update(_below_one=_mark(known, joined.batch_shape))
    return joined
