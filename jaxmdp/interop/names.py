"""Numbering names as people type them: with stray spaces, and `1`, `1.0` or `"1"` for one thing."""

import contextlib
import decimal
import difflib
import enum
import functools
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
# Numbers that agree to this many digits may be one number, rounded in two ways.
_TELLING_DIGITS = 12


def tidy(name: Any) -> Any:
    """A name in plain Python types, without stray spaces. Whole numbers become integers."""
    if type(name) is float:  # the commonest cells come first, as tables have millions
        return int(name) if name.is_integer() else name
    if type(name) is str:
        return _tidy_text(name)
    if isinstance(name, enum.Enum) or type(name) is int:
        return name
    if isinstance(name, str):
        return _tidy_text(name)
    if isinstance(name, jax.Array | np.ndarray):
        name = np.asarray(name)[()]
    if isinstance(name, tuple | list | np.ndarray):
        return tuple(map(tidy, name))
    if isinstance(name, float | np.floating | decimal.Decimal):
        return int(name) if float(name).is_integer() else float(str(name))
    return name.item() if isinstance(name, np.integer | np.bool_) else name


@functools.lru_cache(maxsize=2**16)
def _tidy_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def is_blank(cell: Any) -> bool:
    """Whether a `tidy` cell is empty. `str` makes a NaN into "nan"."""
    if isinstance(cell, tuple):
        return any(isinstance(part, float) and part != part for part in cell)
    try:
        return cell is None or bool(cell != cell) or cell in ("", "nan")
    except TypeError:  # pandas' NA has no truth value
        return True


def _key(name: Any) -> Hashable:
    """The same for `tidy` names that print the same."""
    if type(name) is str:
        return name
    if isinstance(name, tuple):
        return tuple(map(_key, name))
    return str(name) if isinstance(name, int | float) and not isinstance(name, enum.Enum) else name


def _likeness(name: Any) -> Hashable:
    """The same for `tidy` names that may or may not have been meant to differ."""
    if isinstance(name, tuple):
        return tuple(map(_likeness, name))
    if not isinstance(name, str | int | float):
        return name
    with contextlib.suppress(ValueError):
        return int(str(name))
    with contextlib.suppress(ValueError):
        return float(f"{float(name):.{_TELLING_DIGITS}g}")
    return str(name).casefold()


class Names:
    """The names of states or of actions, numbered as they first appear."""

    def __init__(self, kind: str, names: Iterable[Any]) -> None:
        self.kind = kind
        spellings: dict[Hashable, Any] = {}
        for name in map(tidy, names):
            if isinstance(spellings.get(key := _key(name), ""), str):  # a number outranks its text
                spellings[key] = name
        self.names = tuple(spellings.values())
        self._numbers = {key: number for number, key in enumerate(spellings)}

    def __contains__(self, name: Any) -> bool:
        return _key(tidy(name)) in self._numbers

    def number(self, name: Any, where: str = "") -> int:
        if (number := self._numbers.get(_key(tidy(name)))) is None:
            raise ValueError(f"{where}There is no {self.kind} {name!r}.{self.suggestion(name)}")
        return number

    def numbers(self, names: Sequence[Any], rows: Sequence[Any]) -> np.ndarray:
        """The numbers of `tidy` names, which stand in these rows."""
        found = list(map(self._numbers.get, map(_key, names)))
        if None in found:
            self.number(names[found.index(None)], f"Row {rows[found.index(None)]}: ")
        return np.array(found)

    def suggestion(self, name: Any) -> str:
        known = {str(known).casefold(): known for known in self.names}
        close = difflib.get_close_matches(str(tidy(name)).casefold(), known, 1)
        return f" Did you mean {known[close[0]]!r}?" if close else ""

    def require_distinct(self) -> None:
        seen: dict[Hashable, Any] = {}
        for name in self.names:
            if (other := seen.setdefault(_likeness(name), name)) is not name:
                raise ValueError(
                    f"{other!r} and {name!r} may be one {self.kind} or two. Spell them alike, or "
                    f"list every {self.kind} in {self.kind}s to keep them apart."
                )
