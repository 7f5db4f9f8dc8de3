"""Values and policies on a gridworld."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.core.successors import probabilities, targets
from jaxmdp.interop.entries import require_single
from jaxmdp.model import MDP
from jaxmdp.plot.common import action_weights, axes, quantity
from jaxmdp.problems.grids import MOVES
from jaxmdp.solvers.solution import SoftSolution, Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ARROW_LENGTH = 0.4  # of a cell
_SHORTEST_ARROW = 0.05  # of the longest in its cell
_MAX_NUMBERED_SIDE = 10
_WALL_COLOUR = "0.8"


def gridworld(
    mdp: MDP,
    values: Any,
    policy: Any = None,
    *,
    shape: tuple[int, int],
    moves: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A map coloured by value, with an arrow for each action taken. Tied actions all get one.

    Terminal states are ringed, or hatched as walls if nothing enters them.

    Args:
        mdp: One model whose state `row * width + column` is a cell.
        values: `[S]` values, or a `Solution`, which also gives the arrows.
        policy: `[S]` actions, or `[S, A]` probabilities that set the arrows' relative lengths.
        shape: The height and the width.
        moves: The `(down, right)` step of each action. By default up, right, down and left.
        ax: Where to draw.
    """
    require_single(mdp)
    if len(shape) != 2 or shape[0] * shape[1] != mdp.num_states:
        raise ValueError(
            f"shape is {shape}, but must be (height, width) of {mdp.num_states} cells."
        )
    weights = _arrow_lengths(mdp, values, policy)
    values = np.asarray(values.values if isinstance(values, Solution) else values, float)
    inputs.require_shape("values", values, (mdp.num_states,), tuple(shape))
    moves = np.asarray(MOVES if moves is None else moves, float)
    if weights is not None:
        hint = "Give the (down, right) step of each action."
        inputs.require_shape("moves", moves, (mdp.num_actions, 2), hint=hint)
    terminal, walls = np.asarray(mdp.terminal), _walls(mdp)
    values = np.ma.masked_invalid(np.where(walls, np.nan, values.ravel()))

    ax = axes(ax)
    image = ax.imshow(values.reshape(shape), cmap="viridis", interpolation="nearest")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=quantity(mdp))
    colours = image.to_rgba(values)
    light = (colours[:, :3].mean(1) > 0.47) | (colours[:, 3] == 0)
    ink = np.where(light, "black", "white")
    rows, columns = np.divmod(np.arange(mdp.num_states), shape[1])
    centres = np.stack([columns, rows], 1)
    _mark_terminals(ax, centres[walls], centres[terminal & ~walls], ink[terminal & ~walls])
    if weights is not None:
        states, actions = np.nonzero((weights > _SHORTEST_ARROW) & ~terminal[:, None])
        down, right = _ARROW_LENGTH * weights[states, actions] * moves[actions].T
        in_cells: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "units": "xy", "scale": 1}
        ax.quiver(*centres[states].T, right, down, color=ink[states], width=0.035, **in_cells)
    if max(shape) <= _MAX_NUMBERED_SIDE:
        for state in np.flatnonzero(~terminal):
            x, y = centres[state] - 0.46
            ax.text(x, y, f"{values.data[state]:.3g}", color=ink[state], va="top", fontsize=7)
    ax.locator_params(integer=True, min_n_ticks=1)
    ax.set(xlabel="Column", ylabel="Row")
    return ax


def _arrow_lengths(mdp: MDP, values: Any, policy: Any) -> np.ndarray | None:
    """`[S, A]` lengths of arrows, of which the longest in each state is 1."""
    if policy is None and isinstance(values, SoftSolution):
        policy = values.policy
    if policy is None:
        return np.asarray(values.optimal_actions, float) if isinstance(values, Solution) else None
    policy = action_weights(mdp, policy)
    return policy / policy.max(1, keepdims=True).clip(np.finfo(np.float32).tiny)


def _walls(mdp: MDP) -> np.ndarray:
    possible = (np.asarray(probabilities(mdp.transition)) > 0) & np.asarray(mdp._used)[..., None]
    walls = np.array(mdp.terminal)
    walls[np.broadcast_to(np.asarray(targets(mdp.transition)), possible.shape)[possible]] = False
    return walls


def _mark_terminals(ax: "Axes", walls: np.ndarray, exits: np.ndarray, inks: np.ndarray) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.patches import Circle

    square = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
    style: dict[str, Any] = {"facecolors": _WALL_COLOUR, "edgecolors": "0.55", "linewidths": 0}
    ax.add_collection(PolyCollection(list(walls[:, None] + square), hatch="///", **style), False)
    for centre, ink in zip(exits, inks, strict=True):
        ax.add_patch(Circle(centre, 0.25, fill=False, color=ink, linewidth=2))
