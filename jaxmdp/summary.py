"""Short printed forms of results."""

import enum
from typing import Any

import jax
import numpy as np

from jaxmdp import inputs

# Longer arrays are shown by their shape and range.
_MAX_LISTED = 8


def summary(
    result: Any, fields: tuple[str, ...], statuses: type[enum.IntEnum] | None = None
) -> str:
    """The class of a result and any status, with a line for each of these fields."""
    name, status = type(result).__name__, ("status",) if statuses else ()
    arrays = {field: getattr(result, field) for field in (*fields, *status)}
    concrete = all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in arrays.values())
    if not concrete or inputs.is_traced(arrays) or not all(map(_is_readable, arrays.values())):
        return f"{name}({', '.join(f'{field}={x!r}' for field, x in arrays.items())})"
    if statuses:
        name += f"({_tally(np.asarray(arrays.pop('status')), statuses)})"
    width = max(map(len, fields))
    lines = [f"  {field:{width}}  {_brief(np.asarray(x))}" for field, x in arrays.items()]
    return "\n".join([name, *lines])


def _tally(status: np.ndarray, statuses: type[enum.IntEnum]) -> str:
    names = {member.value: member.name for member in statuses}
    found = [
        f"{count:,} " * bool(status.ndim) + names.get(code, str(code))
        for code, count in zip(*np.unique(status, return_counts=True), strict=True)
    ]
    return ", ".join([f"batch {status.shape}"] * bool(status.ndim) + found)


def _is_readable(array: Any) -> bool:
    """False for an array that other processes hold, or for the derivative of an integer."""
    return array.dtype.kind != "V" and getattr(array, "is_fully_addressable", True)


def _brief(array: np.ndarray) -> str:
    number = "{:.5g}".format if array.dtype.kind == "f" else "{:d}".format
    if array.ndim == 0:
        return number(array.item())
    if array.ndim == 1 and array.size <= _MAX_LISTED:
        return f"[{' '.join(map(number, array.tolist()))}]"
    known = array[~np.isnan(array)]
    parts = [f"shape {array.shape}"]
    if known.size:
        parts.append(f"from {number(known.min().item())} to {number(known.max().item())}")
    if known.size < array.size:
        parts.append(f"{array.size - known.size:,} NaN")
    return ", ".join(parts)
