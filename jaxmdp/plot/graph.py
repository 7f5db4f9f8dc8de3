"""A small model as a diagram. Points of the plane are complex numbers."""

import collections
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.core.successors import Successors, probabilities, targets
from jaxmdp.interop.entries import Entries, outcome_rewards, tabulated
from jaxmdp.interop.named import NamedMDP
from jaxmdp.model import MDP
from jaxmdp.plot.common import PLAIN, action_weights, axes, legend, line_style, named

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_STATES, _MAX_ARROWS = 30, 200
# Lengths are in radii of a state's circle.
_SPACING = 6.0
_BEND = 1.3
_LOOP_REACH = 3.6
_LOOP_ANGLE = 1.1


def transition_graph(
    model: MDP | NamedMDP, policy: Any = None, *, positions: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """States as circles, doubled if terminal, and an arrow for each possible move.

    An arrow's colour and dashes give its action, and its label the probability and the reward.

    Args:
        model: One model of at most 30 states, with or without names.
        policy: If given, only the actions that it takes are drawn.
        positions: `[S, 2]` coordinates for the states, on any scale. By default, a circle.
        ax: Where to draw.
    """
    model = named(model)
    mdp = model.mdp
    if mdp.num_states > _MAX_STATES:
        raise ValueError(f"{mdp} is too large to draw: the limit is {_MAX_STATES} states.")
    moves, centres = _moves(mdp, policy), _layout(mdp.num_states, positions)
    ax = axes(ax, (7, 7))
    _draw_states(ax, centres, model.states, np.asarray(mdp.terminal))

    between = collections.defaultdict(list)
    for state, action, target, probability, reward in zip(*moves, strict=True):
        label = f"{probability:.3g} | {reward:.4g}"
        between[state, target].append((line_style(action), label))
    for (state, target), arrows in between.items():
        for number, (style, label) in enumerate(arrows):
            if state == target:
                curve = _loop(centres, state, number - (len(arrows) - 1) / 2)
            else:
                curve = _arc(centres, state, target, number)
            _draw_arrow(ax, curve, label, style, 0.5 if state == target else 0.42 - number % 2 / 8)

    if mdp.num_actions > 1:
        actions = np.unique(moves.action)
        lines = [ax.plot([], [], **line_style(action))[0] for action in actions]
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 4, "frameon": False}
        legend(ax, lines, [model.actions[action] for action in actions], title="Action", **place)
    ax.set_title(f"probability | {'cost' if mdp.minimize else 'reward'}", fontsize=9, **PLAIN)
    ax.set_aspect("equal")
    ax.autoscale_view()
    ax.set_axis_off()
    return ax


def _moves(mdp: MDP, policy: Any) -> Entries:
    """One entry for each arrow."""
    drawn = np.asarray(mdp._used)
    if policy is not None:
        drawn = drawn & (action_weights(mdp, policy) > 0)

    def listed(target: Any, probability: Any, reward: np.ndarray) -> Entries:
        probability = np.asarray(probability)
        where = np.nonzero((probability > 0) & drawn[..., None])
        columns = (
            np.broadcast_to(x, probability.shape)[where] for x in (target, probability, reward)
        )
        return Entries(where[0], where[1], *columns)

    moves = listed(targets(mdp.transition), probabilities(mdp.transition), outcome_rewards(mdp))
    if isinstance(mdp.transition, Successors):  # repeated next states share an arrow
        transition, reward = tabulated(moves, drawn.shape, sparse=False)
        moves = listed(np.arange(mdp.num_states), transition, np.atleast_3d(reward))
    if len(moves.state) > _MAX_ARROWS:
        raise ValueError(
            f"{len(moves.state)} moves are too many to draw: the limit is {_MAX_ARROWS}. Give a "
            "policy, to draw only its actions."
        )
    return moves


def _layout(size: int, positions: Any) -> np.ndarray:
    if positions is None:
        centres = -np.exp(-2j * np.pi * np.arange(size) / size)
    else:
        x, y = np.asarray(inputs.bounded("positions", positions, shapes=[(size, 2)])).T
        centres = x + 1j * y
    gap = np.abs(centres[:, None] - centres)[~np.eye(size, dtype=bool)].min(initial=np.inf)
    if gap == 0:
        raise ValueError("positions puts two states in the same place.")
    return centres * (_SPACING + max(0, 6 - size)) / gap


def _arc(centres: np.ndarray, state: int, target: int, number: int) -> np.ndarray:
    """The control points of a curve between two circles, which keeps to its own left."""
    start, end = centres[state], centres[target]
    heading = np.sign(end - start)
    others = (np.delete(centres, [state, target]) - start) / heading
    blocked = (others.real > 0) & (others.real < abs(end - start)) & (np.abs(others.imag) < 1)
    aside = 1j * heading * _BEND * (number + (3 if blocked.any() else 0.6))
    first, second = (2 * start + end) / 3 + aside, (start + 2 * end) / 3 + aside
    return np.array([start + np.sign(first - start), first, second, end + np.sign(second - end)])


def _loop(centres: np.ndarray, state: int, turn: float) -> np.ndarray:
    """The control points of a curve back to the same circle, on the side away from the others."""
    headings = np.exp(2j * np.pi * (np.arange(24) / 24 + 0.25))
    others = np.sign(np.delete(centres, state) - centres[state])
    clearance = np.abs(headings[:, None] - others).min(1, initial=2)
    heading = headings[clearance.round(6).argmax()] * np.exp(1j * _LOOP_ANGLE * turn)
    sides = np.exp(0.4j * _LOOP_ANGLE * np.array([1, 1, -1, -1]))
    return centres[state] + heading * sides * np.array([1, _LOOP_REACH, _LOOP_REACH, 1])


def _draw_states(ax: "Axes", centres: np.ndarray, names: Any, terminal: np.ndarray) -> None:
    from matplotlib.patches import Circle

    for centre, name, ends in zip(centres, names, terminal, strict=True):
        point = centre.real, centre.imag
        for radius in (1, 0.86) if ends else (1,):
            ax.add_patch(Circle(point, radius, facecolor="0.95", edgecolor="black", zorder=2))
        text = textwrap.fill(str(name), 9, break_long_words=False)
        ax.text(*point, text, ha="center", va="center", color="black", fontsize=9, **PLAIN)


def _draw_arrow(ax: "Axes", curve: np.ndarray, label: str, style: Any, along: float) -> None:
    from matplotlib.patches import FancyArrowPatch, PathPatch
    from matplotlib.path import Path

    points = np.stack([curve.real, curve.imag], 1)
    path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
    ax.add_patch(PathPatch(path, fill=False, linewidth=1.3, **style))
    # A head of its own stays whole when the line is dashed.
    behind = points[3] + 0.05 * (points[2] - points[3])
    head: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 14, "shrinkA": 0, "shrinkB": 0}
    ax.add_patch(FancyArrowPatch(behind, points[3], color=style["color"], **head))
    shares = np.array([1, 3, 3, 1]) * along ** np.arange(4) * (1 - along) ** np.arange(4)[::-1]
    x, y = shares @ points
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": style["color"]}
    ax.text(x, y, label, ha="center", va="center", color="black", fontsize=8, bbox=box, **PLAIN)
