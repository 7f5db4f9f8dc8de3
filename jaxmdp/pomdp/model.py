"""A model whose state is seen only through observations."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp import inputs, model
from jaxmdp.core import lanes
from jaxmdp.core.successors import Transition
from jaxmdp.core.transitions.one_model import absorbing
from jaxmdp.model import MDP, as_process, require_model, signed
from jaxmdp.probabilities import explain_row, first_bad_row, normalize

_LEAVES = ("mdp", "observation", "_valid")


@jax.tree_util.register_pytree_with_keys_class
class POMDP:
    """A partially observable MDP with `O` observations, or a batch of them.

    Args:
        mdp: The hidden model. `mdp.initial` is the start belief. The agent cannot see the state,
            so all states that are not terminal must have the same available actions.
        observation: `[A, S, O]`, with or without the batch axes. `observation[a, t, o]` is the
            probability of seeing `o` when action `a` has led to state `t`.

    Raises:
        ValueError: A shape is wrong, or a concrete value is. A traced bad value instead makes the
            results of its own batch member NaN.
    """

    mdp: MDP
    observation: Float[Array, "*batch A S O"]
    _valid: Bool[Array, "*batch"]

    def __init__(self, mdp: MDP, observation: Any) -> None:
        require_model(mdp)
        observation = inputs.numbers("observation", observation)
        shape = (mdp.num_actions, mdp.num_states, max(1, *observation.shape[-1:], 0))
        hint = "That is [A, S, O]: the action, the state that it led to, and what is seen."
        observation = inputs.with_batch("observation", observation, mdp.batch_shape, shape, hint)
        with jax.ensure_compile_time_eval():
            _require_one_action_set(mdp)
            used = known_available(mdp, False)[..., None]
            observation = distributions("observation", observation, mdp.dtype, used)
            vars(self).update(zip(_LEAVES, (mdp, *_checked(mdp, observation)), strict=True))

    def replace(self, **changes: Any) -> Self:
        """A copy with a new `observation`, `mdp` or field of that, checked like a new model."""
        observation, mdp = (
            changes.pop("observation", self.observation),
            changes.pop("mdp", self.mdp),
        )
        return type(self)(mdp.replace(**changes) if changes else mdp, observation)

    @property
    def num_states(self) -> int:
        return self.mdp.num_states

    @property
    def num_actions(self) -> int:
        return self.mdp.num_actions

    @property
    def num_observations(self) -> int:
        return self.observation.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.mdp.batch_shape

    @property
    def dtype(self) -> np.dtype:
        return self.mdp.dtype

    @property
    def available(self) -> Bool[Array, "*batch A"]:
        """The actions that may be taken."""
        return _available(self.mdp)

    def __getitem__(self, index: Any) -> Self:
        """Selects from the batch axes, as NumPy would."""
        mdp = self.mdp[index]
        members = jnp.arange(self._valid.size).reshape(self.batch_shape)[index]
        observation = self.observation.reshape(-1, *self.observation.shape[-3:])[members]
        return self.tree_unflatten(None, (mdp, observation, self._valid[index]))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"A POMDP is immutable. Use replace({name}=...).")

    def __repr__(self) -> str:
        if not isinstance(self.observation, jax.Array):
            return object.__repr__(self)
        return f"POMDP({self.mdp}, {self.num_observations} observations)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> Self:
        pomdp = object.__new__(cls)
        vars(pomdp).update(zip(_LEAVES, leaves, strict=True))
        return pomdp


@jax.jit
def _available(mdp: MDP) -> Bool[Array, "*batch A"]:
    return (mdp.available | mdp.terminal[..., None]).all(-2)


@jax.jit
def _partly_available(mdp: MDP) -> Bool[Array, "*batch S A"]:
    return mdp._used & ~_available(mdp)[..., None, :]


@jax.jit
def _checked(mdp: MDP, observation: Array) -> tuple[Array, Array]:
    used = _available(mdp)[..., None]
    observation, good = normalize(observation, used)
    valid = (good | ~used).all((-2, -1)) & ~_partly_available(mdp).any((-2, -1))
    return observation, mdp._valid & valid


def known_available(mdp: MDP, otherwise: bool) -> np.ndarray:
    """The `[*batch, A]` available actions, unless the model is traced."""
    if inputs.is_traced(mdp):
        return np.full((*mdp.batch_shape, mdp.num_actions), otherwise)
    with jax.ensure_compile_time_eval():
        return np.asarray(_available(mdp))


def _require_one_action_set(mdp: MDP) -> None:
    if not inputs.is_traced(partly := _partly_available(mdp)) and (index := inputs.first(partly)):
        raise ValueError(
            f"Action {index[-1]} is available in state {index[-2]} but not in every state, and "
            "the agent cannot see which it is in. Allow it everywhere, with a penalty if need be."
        )


def distributions(name: str, rows: Any, dtype: np.dtype, used: Any = True) -> Array:
    """Converts rows of probabilities, and raises if a concrete one that is `used` is bad."""
    rows = inputs.on_device(name, rows, dtype)
    if (index := first_bad_row(rows, used)) is not None:
        raise ValueError(explain_row(name, inputs.on_host(rows), index))
    return rows


def as_beliefs(belief: Any, num_states: int, dtype: np.dtype) -> Float[Array, "... S"]:
    return distributions("belief", shaped_beliefs(belief, num_states, dtype), dtype)


def shaped_beliefs(belief: Any, num_states: int, dtype: np.dtype) -> Float[Array, "... S"]:
    belief = inputs.numbers("belief", belief)
    hint = "It is a distribution over states: for a known state use jax.nn.one_hot."
    inputs.require_shape("belief", belief, (*belief.shape[:-1], num_states), hint=hint)
    return inputs.on_device("belief", belief, dtype)


def require_pomdp(pomdp: object) -> None:
    if not isinstance(pomdp, POMDP):
        raise TypeError(
            f"Expected a POMDP, but got {type(pomdp).__name__}. Use POMDP(mdp, observation)."
        )


def stack(models: Iterable[POMDP]) -> POMDP:
    """Joins models of the same sizes along a new first batch axis."""
    models = list(models)
    for pomdp in models:
        require_pomdp(pomdp)
    mdp = model.stack(pomdp.mdp for pomdp in models)
    if len(counts := {pomdp.num_observations for pomdp in models}) > 1:
        raise ValueError(f"Stacked models need one number of observations, but have {counts}.")
    return POMDP(mdp, jnp.stack([pomdp.observation.astype(mdp.dtype) for pomdp in models]))


def moves(pomdp: POMDP) -> Transition:
    """One model's transitions, in which terminal states stay where they are."""
    return absorbing(pomdp.mdp.transition, pomdp.mdp.terminal)


def rewards(pomdp: POMDP) -> Float[Array, "S A"]:
    """One model's mean rewards in its own units, and 0 in rows that are ignored."""
    mdp = pomdp.mdp
    return jnp.where(mdp._used, signed(mdp, as_process(mdp).rewards.minus(0)), 0)


def ended(pomdp: POMDP, beliefs: Float[Array, "N S"]) -> Bool[Array, "N"]:
    return lanes.largest(jnp.where(pomdp.mdp.terminal[None], 0, beliefs), 1) == 0


def derived(pomdp: POMDP, transition: Any, reward: Array, valid: Any = True, **fields: Any) -> MDP:
    """An MDP made from one model, with every digit of its discount, and invalid if it is.

    The rows of `transition` are distributions already, so no time goes on checking them.
    """
    source = pomdp.mdp
    mdp = MDP(transition, reward, source.discount, minimize=source.minimize, **fields)
    vars(mdp).update(
        _discount_rounding=source._discount_rounding,
        _below_one=source._below_one,
        transition=transition,
        _good_rows=jnp.ones_like(mdp._good_rows),
        _valid=pomdp._valid & valid,
    )
    return mdp
