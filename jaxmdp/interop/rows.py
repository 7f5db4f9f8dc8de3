"""A model from a table with a row for each move."""

import contextlib
import fractions
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmdp import inputs
from jaxmdp.interop.entries import Entries, tabulated, with_ends
from jaxmdp.interop.named import NamedMDP
from jaxmdp.interop.names import Names, is_blank, tidy
from jaxmdp.model import MDP
from jaxmdp.probabilities import sum_tolerance

_COLUMNS = Entries._fields
_ROUNDING = float(np.finfo(np.float32).eps)
_MOST = 1 + sum_tolerance(1)


def from_rows(
    rows: Any,
    discount: Any,
    *,
    terminal: Any = (),
    initial: Any = None,
    states: Any = None,
    actions: Any = None,
    minimize: bool = False,
    sparse: bool = False,
) -> NamedMDP:
    """A model and its names, from rows of `(state, action, next_state, probability, reward)`.

    An action is available where it has rows. Rows for the same move add up, and pay their mean
    reward. Stray spaces are ignored, and `1`, `1.0` and `"1"` are one name. Names that differ
    only in case, or in how a number is written, are refused unless `states` or `actions` lists
    them.

    Args:
        rows: Tuples in that order, or dictionaries or a DataFrame with those column names.
        discount: The model's discount.
        terminal: The states that end an episode, which need no rows. States that are never left
            and never pay are terminal too.
        initial: A state, or `{state: probability}`. By default any state that is not terminal.
        states: Every state, in the order to number them. By default, as they first appear.
        actions: The same for the actions.
        minimize: Whether the last column holds costs.
        sparse: Whether to store the transitions as `Successors`.

    >>> import jaxmdp
    >>> game = from_rows(
    ...     [("in", "quit", "out", 1, 10), ("in", "stay", "in", "2/3", 4),
    ...      ("in", "stay", "out", "1/3", 4)], discount=0.99, terminal=["out"])
    >>> game.choices(jaxmdp.solve(game.mdp).actions)
    {'in': 'stay'}
    """
    read = [(label, *_read(label, cells)) for label, cells in _labelled(rows)]
    if not read:
        raise ValueError("rows is empty.")
    labels, sources, chosen, targets, chances, rewards = zip(*read, strict=True)
    state_names = _names("state", states, sources + targets)
    action_names = _names("action", actions, chosen)
    entries = Entries(
        state_names.numbers(sources, labels),
        action_names.numbers(chosen, labels),
        state_names.numbers(targets, labels),
        np.array(chances),
        np.array(rewards),
    )
    ruinous = (entries.reward == (-np.inf if minimize else np.inf)) & (entries.probability > 0)
    if (at := inputs.first(ruinous)) is not None:
        raise ValueError(f"Row {labels[at[0]]}: reward is {rewards[at[0]]}, but must be finite.")
    ends = _terminal(terminal, state_names)
    mask = _offered(entries, ends, state_names, action_names)
    transition, reward = tabulated(entries, mask.shape, sparse)
    mdp = MDP(transition, reward, discount, terminal=ends, action_mask=mask, minimize=minimize)
    mdp = with_ends(mdp, _start(initial, state_names))
    return NamedMDP(mdp, state_names.names, action_names.names)


def _labelled(rows: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The tidy cells of each row that is not blank, after its position or DataFrame label."""
    if isinstance(rows, str | Mapping):
        raise TypeError(f"rows must be a list of rows or a DataFrame, not {type(rows).__name__}.")
    labelled: Any = enumerate(rows)
    if hasattr(rows, "itertuples"):
        if list(rows.columns) != list(range(len(_COLUMNS))):
            rows = rows.iloc[:, _places(list(rows.columns))]
        labelled = zip(rows.index, rows.itertuples(index=False, name=None), strict=True)
    for label, row in labelled:
        cells = tuple(map(tidy, row if type(row) in (tuple, list) else _in_order(label, row)))
        if not all(map(is_blank, cells)):
            yield label, cells


def _in_order(label: Any, row: Any) -> Any:
    if isinstance(row, Mapping):
        values = list(row.values())
        return [values[place] for place in _places(list(row), f"Row {label}: ")]
    if set(getattr(row, "_fields", ())) >= set(_COLUMNS):
        return [getattr(row, column) for column in _COLUMNS]
    return row if np.iterable(row) and not isinstance(row, str) else [row]


def _places(headings: list[Any], where: str = "") -> list[int]:
    known = [str(tidy(x)).lower().replace(" ", "_").replace("-", "_") for x in headings]
    for column in _COLUMNS:
        if known.count(column) != 1:
            fix = " Costs go under that name too, with minimize=True." * (column == "reward")
            raise ValueError(
                f"{where}Exactly one column must be {column!r}, among {headings}.{fix}"
            )
    return [known.index(column) for column in _COLUMNS]


def _read(label: Any, cells: tuple[Any, ...]) -> tuple[Any, ...]:
    try:
        if len(cells) != len(_COLUMNS):
            raise ValueError(f", has {len(cells)} cells, but needs {', '.join(_COLUMNS)}.")
        if any(map(is_blank, cells)):
            column = _COLUMNS[list(map(is_blank, cells)).index(True)]
            fix = "Write 0 for none." if column == "reward" else "Terminal states need no rows."
            raise ValueError(f", has no {column}. {fix if column != 'state' else ''}".strip())
        reward = _number(": reward", cells[4])
        return *cells[:3], _probability(": probability", cells[3]), reward
    except ValueError as error:
        # Writing this out for every row would take longer than reading it.
        raise ValueError(f"Row {label}, {cells}{error}") from None


def _number(name: str, cell: Any) -> float:
    if type(cell) in (int, float) and cell == cell:
        return float(cell)
    cell = cell.replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else cell
    for parse in (float, fractions.Fraction):
        with contextlib.suppress(ValueError, TypeError, ZeroDivisionError):
            if not math.isnan(number := float(parse(cell))):
                return number
    raise ValueError(f"{name} is {cell!r}, but must be a number such as 0.25 or 1/4.")


def _probability(name: str, cell: Any) -> float:
    number = _number(name, cell)
    if not -_ROUNDING <= number <= _MOST:
        raise ValueError(f"{name} is {number:g}, but must be between 0 and 1.")
    return max(number, 0)


def _names(kind: str, listed: Any, found: tuple[Any, ...]) -> Names:
    names = Names(kind, found if listed is None else listed)
    if listed is None:
        names.require_distinct()
    return names


def _terminal(terminal: Any, states: Names) -> np.ndarray:
    single = isinstance(terminal, str) or not np.iterable(terminal)
    single = single or (isinstance(terminal, tuple) and terminal in states)
    ends = np.zeros(len(states.names), bool)
    for name in [terminal] * (terminal is not None) if single else terminal:
        ends[states.number(name, "terminal: ")] = True
    return ends


def _start(initial: Any, states: Names) -> np.ndarray | None:
    if initial is None:
        return None
    start = np.zeros(len(states.names))
    for name, chance in initial.items() if hasattr(initial, "items") else [(initial, 1)]:
        start[states.number(name, "initial: ")] += _probability(f"initial[{name!r}]", chance)
    return start


def _offered(entries: Entries, terminal: np.ndarray, states: Names, actions: Names) -> np.ndarray:
    """The action mask. Raises for a state without rows, or for rows with a bad sum."""
    mask = np.zeros((len(states.names), len(actions.names)), bool)
    mask[entries.state, entries.action] = True
    if (at := inputs.first(~mask.any(1) & ~terminal)) is not None:
        name = states.names[at[0]]
        others = Names("state", (states.names[s] for s in np.flatnonzero(mask.any(1) | terminal)))
        raise ValueError(
            f"State {name!r} has no rows of its own. Add them, or list it in terminal."
            + others.suggestion(name)
        )
    totals = np.zeros(mask.shape)
    np.add.at(totals, (entries.state, entries.action), entries.probability)
    wrong = mask & ~terminal[:, None] & (np.abs(totals - 1) > sum_tolerance(1))
    if (at := inputs.first(wrong)) is not None:
        raise ValueError(
            f"The probabilities of action {actions.names[at[1]]!r} in state "
            f"{states.names[at[0]]!r} sum to {totals[at]:.7g}, not 1. Repeated rows add up, and "
            "a fraction can be written exactly, as in '1/3'."
        )
    return mask
