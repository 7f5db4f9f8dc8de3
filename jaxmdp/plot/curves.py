"""Returns against steps of learning, and values against the discount."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.evaluation import evaluate
from jaxmdp.interop.named import NamedMDP
from jaxmdp.model import MDP
from jaxmdp.plot.common import PLAIN, axes, legend, line_style, named, quantity
from jaxmdp.solvers.discounted import solve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEFAULT_STATES = 10
_DISCOUNTS = np.linspace(0, 0.99, 100)


def learning_curves(
    histories: Any, *, band: float = 0.8, label: str = "Return", ax: "Axes | None" = None
) -> "Axes":
    """The median of a batch of runs at each step, in a band that holds the middle ones.

    Args:
        histories: `[*batch, steps]`, such as `SearchResult.history`, or `{name: history}`. A step
            at which any run is NaN is left blank.
        band: The share of the runs inside the band.
        label: What the histories measure.
        ax: Where to draw.
    """
    inputs.scalar("band", band, 0, 1)
    curves = {}
    for name, history in histories.items() if isinstance(histories, Mapping) else [("", histories)]:
        history = np.asarray(inputs.numbers("history", history), float)
        if not history.ndim or not history.size:
            raise ValueError(f"history has shape {history.shape}, but must be [*batch, steps].")
        curves[name] = history.reshape(-1, history.shape[-1])
    ax, lines = axes(ax), []
    for number, runs in enumerate(curves.values(), len(ax.lines)):
        style, steps = line_style(number), np.arange(runs.shape[1])
        low, median, high = np.quantile(runs, [(1 - band) / 2, 0.5, (1 + band) / 2], axis=0)
        lines += ax.plot(steps, median, **style)
        if len(runs) > 1:
            ax.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=0)
            ax.set_title(f"Median and middle {band:.0%} of runs", **PLAIN)
    ax.set_xlabel("Step")
    ax.set_ylabel(label, **PLAIN)
    if isinstance(histories, Mapping):
        legend(ax, lines, list(curves))
    return ax


def value_against_discount(
    model: MDP | NamedMDP,
    policy: Any = None,
    *,
    discounts: Any = None,
    states: Any = None,
    per_step: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each state's value as the discount varies, marking where the optimal policy changes.

    Args:
        model: One model, with or without names.
        policy: The policy to evaluate. By default, the optimal one for each discount.
        discounts: By default 100 of them, from 0 to 0.99.
        states: A list of the states to show. Needed if there are more than 10.
        per_step: Whether to multiply by `1 - discount`, which keeps the curves on one scale.
        ax: Where to draw.
    """
    model = named(model)
    if states is None and model.mdp.num_states > _MAX_DEFAULT_STATES:
        raise ValueError(f"{model.mdp} has too many states to show. List some in states.")
    shown = [model.state_index(state) for state in (model.states if states is None else states)]
    discounts = inputs.bounded("discounts", _DISCOUNTS if discounts is None else discounts, 0, 1)
    discounts = np.unique(discounts)
    if len(discounts) < 2 or (per_step and discounts[-1] == 1):
        raise ValueError("discounts needs at least two values, all below 1 if per_step is set.")
    values, changes = _sweep(model.mdp, policy, discounts, shown)
    values = values * (1 - discounts[:, None]) if per_step else values

    ax, names = axes(ax), [model.states[state] for state in shown]
    lines = [ax.plot(discounts, curve, **line_style(i))[0] for i, curve in enumerate(values.T)]
    marks = [ax.axvline(change, color="0.6", linewidth=0.8, zorder=0) for change in changes][:1]
    legend(ax, lines + marks, names + ["(policy changes)"] * len(marks), title="State")
    label = f"Optimal {quantity(model.mdp).lower()}" if policy is None else quantity(model.mdp)
    ax.set(xlabel="Discount", ylabel=label + " \N{MULTIPLICATION SIGN} (1 - discount)" * per_step)
    return ax


def _sweep(
    mdp: MDP, policy: Any, discounts: np.ndarray, shown: list[int]
) -> tuple[np.ndarray, list[float]]:
    """`[discounts, shown]` values, and the points at which no one policy stays optimal."""
    values, changes, kept = [], [], np.asarray(mdp.available)
    for number, discount in enumerate(discounts):
        if policy is not None:
            values.append(np.asarray(evaluate(mdp.replace(discount=discount), policy))[shown])
            continue
        solution = solve(mdp.replace(discount=discount))
        values.append(np.asarray(solution.values)[shown])
        optimal = np.asarray(solution.optimal_actions)
        kept = kept & optimal
        if not kept.any(1).all():
            changes.append(discounts[number - 1 : number + 1].mean())
            kept = optimal
    return np.array(values), changes
