"""Models in the formats of pymdptoolbox and quantecon. Neither has to be installed."""

from typing import Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.interop.entries import Entries, possible, tabulated, with_ends
from jaxmdp.interop.storage import from_matrices
from jaxmdp.model import MDP


def from_mdptoolbox(P: Any, R: Any, discount: Any) -> MDP:
    """The model that `mdptoolbox.mdp.ValueIteration(P, R, discount)` and its kin solve.

    States that are never left and never pay are marked terminal, and the rest share the start.

    Args:
        P: `[A, S, S]`, or a list of `[S, S]` matrices. Sparse ones give `Successors`.
        R: `[S]`, `[S, A]`, `[A, S, S]` or a list of `[S, S]` matrices, dense or sparse.
        discount: The model's discount.

    >>> from_mdptoolbox([np.eye(3), np.eye(3)[::-1]], [0, 1, 2], 0.9)
    MDP(3 states, 2 actions, discount 0.9, float32)
    """
    if _is_sparse(P):
        raise ValueError("P is one sparse matrix, but must be a list with one for each action.")
    P, R = _unpacked("P", P), _unpacked("R", R)
    if not isinstance(P, list) and (P.ndim != 3 or P.shape[1] != P.shape[2]):
        raise ValueError(f"P has shape {P.shape}, but must be [A, S, S].")
    num_actions, size = len(P), np.shape(P[0])[0]
    if not isinstance(R, list):
        hint = "That is [S], [S, A] or [A, S, S]."
        shapes = (size,), (size, num_actions), (num_actions, size, size)
        inputs.require_shape("R", R, *shapes, hint=hint)
    elif len(R) != num_actions:
        raise ValueError(f"R has {len(R)} matrices, but P has {num_actions}.")
    for_each_move = isinstance(R, list) or R.ndim == 3
    if isinstance(P, list):
        transition, paid = from_matrices("P", P, R if for_each_move else None)
        reward = paid if for_each_move else R
    else:
        if isinstance(R, list):
            R = inputs.numbers("R", [_dense(matrix) for matrix in R])
            inputs.require_shape("R", R, P.shape)
        transition, reward = P.swapaxes(0, 1), R.swapaxes(0, 1) if for_each_move else R
    try:
        return with_ends(MDP(transition, reward, discount))
    except ValueError as error:
        raise ValueError(
            f"{error} Indices here are [state, action], for P[action][state]."
        ) from None


def _is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocoo")


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if _is_sparse(matrix) else matrix


def _unpacked(name: str, given: Any) -> Any:
    """A list if `given` holds sparse matrices, and otherwise one array."""
    if isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.dtype(object):
        given = list(given)
        if any(map(_is_sparse, given)):
            return given
    return inputs.numbers(name, _dense(given))


def from_quantecon(ddp: Any) -> MDP:
    """The model of a `quantecon.markov.DiscreteDP`, in product or state-action pair form.

    Pairs that are left out, or that pay `-inf`, are masked, and a sparse `Q` gives `Successors`.
    States that are never left and never pay are marked terminal, and the rest share the start.
    """
    if not all(hasattr(ddp, field) for field in ("R", "Q", "beta", "s_indices", "a_indices")):
        raise TypeError(f"Expected a DiscreteDP, but got {type(ddp).__name__}.")
    transition, reward = ddp.Q, inputs.numbers("R", ddp.R)
    if ddp.s_indices is not None:
        state, action = np.asarray(ddp.s_indices), np.asarray(ddp.a_indices)
        shape = ddp.Q.shape[1], int(action.max()) + 1
        paid, reward = reward, np.full(shape, -np.inf, inputs.float_type(reward))
        reward[state, action] = paid
        if _is_sparse(ddp.Q):
            moves = ddp.Q.tocoo()
            entries = Entries(
                state[moves.row], action[moves.row], moves.col, moves.data, np.zeros(moves.nnz)
            )
            transition = tabulated(possible(entries), shape, sparse=True)[0]
        else:
            require_room("transition", (*shape, shape[0]), ddp.Q.dtype)
            transition = np.zeros((*shape, shape[0]), ddp.Q.dtype)
            transition[state, action] = ddp.Q
    available = reward != -np.inf
    return with_ends(
        MDP(transition, np.where(available, reward, 0), ddp.beta, action_mask=available)
    )
