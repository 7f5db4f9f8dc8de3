"""The values that a model's policies can reach."""

import itertools
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmdp import inputs
from jaxmdp.core.memory import require_room
from jaxmdp.evaluation import evaluate
from jaxmdp.interop.named import NamedMDP
from jaxmdp.model import MDP
from jaxmdp.plot.common import COLOURS, PLAIN, axes, legend, named, quantity
from jaxmdp.solvers.discounted import solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DETERMINISTIC_POLICIES = 256
# Below 1, so that random policies reach the edges too.
_CONCENTRATION = 0.5


def value_polytope(
    model: MDP | NamedMDP,
    *,
    states: Any = None,
    samples: int = 10_000,
    path: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Two states' values under random policies, deterministic ones (if few) and the optimum.

    Args:
        model: One model, with or without names.
        states: The two states on the axes. By default the first two that are not terminal.
        samples: The number of random policies, which are the same on every call.
        path: `[steps, S, A]` policies to join with a line, such as those of a search.
        ax: Where to draw.
    """
    model, samples = named(model), inputs.count("samples", samples)
    mdp, terminal = model.mdp, np.asarray(model.mdp.terminal)
    shown = list(
        np.flatnonzero(~terminal)[:2] if states is None else map(model.state_index, states)
    )
    if len(shown) != 2:
        raise ValueError(f"The polytope needs two states for its axes, but has {len(shown)}.")
    available = np.asarray(mdp.available)
    require_room("samples", (samples, *available.shape), np.float64)
    weights = np.random.default_rng(0).gamma(_CONCENTRATION, size=(samples, *available.shape))
    weights *= available
    groups = [weights / weights.sum(-1, keepdims=True), _deterministic(available, terminal)]
    if path is not None:
        groups.append(np.asarray(inputs.numbers("path", path)))
        inputs.require_shape("path", groups[2], (*groups[2].shape[:1], *available.shape))
    values = np.asarray(jax.vmap(evaluate, (None, 0))(mdp, np.concatenate(groups)))[:, shown]
    random, corners, *walked = np.split(values, np.cumsum([len(x) for x in groups[:-1]]))
    if walked and (at := inputs.first(np.isnan(walked[0]))) is not None:
        raise ValueError(f"path[{at[0]}] is not a policy of this model.")
    best = np.asarray(solve(mdp).values)[shown]

    ax, marks = axes(ax), dict[str, Any]()
    cloud: dict[str, Any] = {"color": COLOURS[5], "linewidths": 0, "rasterized": True}
    marks["Random policies"] = ax.scatter(random[:, 0], random[:, 1], s=5, alpha=0.6, **cloud)
    if len(corners):
        marks["Deterministic"] = ax.scatter(
            corners[:, 0], corners[:, 1], color="black", s=24, marker="s"
        )
    if walked:
        (marks["Path"],) = ax.plot(*walked[0].T, color=COLOURS[0], marker="o", markevery=[0])
    marks["Optimal"] = ax.scatter(best[0], best[1], color=COLOURS[1], s=220, marker="*", zorder=3)
    legend(ax, list(marks.values()), list(marks))
    across, up = (f"{quantity(mdp)} of state {model.states[state]}" for state in shown)
    ax.set_xlabel(across, **PLAIN)
    ax.set_ylabel(up, **PLAIN)
    return ax


def _deterministic(available: np.ndarray, terminal: np.ndarray) -> np.ndarray:
    """Every deterministic policy as probabilities, or none if there are too many."""
    options = [np.flatnonzero(row) for row in available]
    options = [row[:1] if ends else row for row, ends in zip(options, terminal, strict=True)]
    if math.prod(map(len, options)) > _MAX_DETERMINISTIC_POLICIES:
        return np.zeros((0, *available.shape))
    return np.eye(available.shape[1])[np.array(list(itertools.product(*options)))]
