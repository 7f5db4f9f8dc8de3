"""Numbering points that have several coordinates, and interpolating between them."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp import inputs
from jaxmdp.core import lanes
from jaxmdp.probabilities import blank

# A coordinate that was clipped to an end of its axis can pass it by this many roundings.
_END_ROUNDINGS = 4
# On a very uneven axis, rounding at its large end could otherwise span whole cells at the other.
_END_CELL_SHARE = 0.01


class Corners(NamedTuple):
    """The grid points around a point, with the weights of linear interpolation."""

    number: Int[Array, "*points C"]
    weight: Float[Array, "*points C"]
    inside: Bool[Array, "*points"]


class Grid:
    """Every combination of one value from each axis, numbered with the last axis fastest.

    A point is a tuple with a coordinate for each axis, or just the coordinate if there is one
    axis. Coordinates may be arrays. `values.reshape(grid.shape)` lays results out on the grid.

    Args:
        *axes: Each is a count `n`, meaning `range(n)`, or increasing numbers. An axis of integers
            is discrete. An axis of floats is continuous: points may lie between its values.

    >>> grid = Grid(3, [0.0, 0.5, 2.0])
    >>> print(grid.size, grid.index((1, 2.0)), *grid.point(5))
    9 5 1 2.0
    >>> print(grid.interpolate(np.arange(9), (1, 0.25)))
    3.5
    """

    def __init__(self, *axes: Any) -> None:
        if not axes:
            raise ValueError("A Grid needs at least one axis.")
        self.axes = tuple(_as_axis(f"axis {number}", axis) for number, axis in enumerate(axes))
        self.shape = tuple(map(len, self.axes))
        self.size = math.prod(self.shape)
        if self.size > np.iinfo(np.int32).max:
            raise ValueError(f"A Grid of shape {self.shape} has too many points to number.")

    def __repr__(self) -> str:
        return f"Grid({' x '.join(map(_describe, self.axes))})"

    @property
    def points(self) -> Any:
        """All the points in order, with coordinates of shape `[size]`."""
        return self.point(jnp.arange(self.size))

    def point(self, index: Any) -> Any:
        """The point with this number, as a state or an action has. Traced numbers are clipped."""
        index = inputs.bounded("index", index, 0, self.size - 1)
        if not jnp.issubdtype(index.dtype, jnp.integer):
            raise ValueError(f"index must hold integers, but its type is {index.dtype}.")
        places = jnp.unravel_index(jnp.maximum(index, 0), self.shape)
        point = tuple(map(_coordinate, self.axes, places, strict=True))
        return point if len(point) > 1 else point[0]

    def index(self, point: Any) -> Int[Array, "*points"]:
        """The number of a point, or of the nearest along continuous axes.

        A point off the grid raises `ValueError`, or gives -1 if it is traced.
        """
        index, weight, inside = self._checked_corners(point)
        nearest = jnp.take_along_axis(index, weight.argmax(-1)[..., None], -1)[..., 0]
        return jnp.where(inside, nearest, -1)

    def interpolate(self, values: Any, point: Any) -> Float[Array, "*points"]:
        """Reads `[size]` values at a point, linearly along continuous axes.

        A point off the grid raises `ValueError`, or gives NaN if it is traced.
        """
        values = inputs.numbers("values", values)
        inputs.require_shape("values", values, (self.size,), self.shape)
        values = inputs.on_device("values", values, inputs.float_type(values)).ravel()
        index, weight, inside = self._checked_corners(point)
        around = jnp.where((weight == 0) & ~jnp.isfinite(values[index]), 0, values[index])
        return (weight.astype(values.dtype) * around).sum(-1) * inputs.nan_unless(inside)

    def _coordinates(self, point: Any) -> tuple[Array, ...]:
        if not isinstance(point, tuple | list):
            point = [point] if len(self.axes) == 1 else list(jnp.atleast_1d(point))
        elif len(self.axes) == 1 and len(point) != 1:
            point = [point]
        if len(point) != len(self.axes):
            raise ValueError(
                f"A point of {self} has {len(self.axes)} coordinates, but this has {len(point)}."
            )
        return jnp.broadcast_arrays(*(jnp.asarray(inputs.numbers("point", x)) for x in point))

    def _checked_corners(self, point: Any) -> Corners:
        found = inputs.eagerly(functools.partial(corners, self), point)
        if not inputs.is_traced(found.inside) and not np.asarray(found.inside).all():
            at = inputs.first(~np.asarray(found.inside))
            coordinates = [np.asarray(x)[at] for x in inputs.eagerly(self._coordinates, point)]
            raise ValueError(f"{written(coordinates)} is not on {self}.")
        return found


def corners(grid: Grid, point: Any) -> Corners:
    """Two grid points along each continuous axis. A point off the grid gets harmless ones."""
    sides, inside = zip(
        *map(_locate, grid.axes, grid._coordinates(point), strict=True), strict=True
    )
    indices, weights = [], []
    for corner in itertools.product(*sides):
        index, weight = jnp.zeros(inside[0].shape, jnp.int32), jnp.ones(inside[0].shape)
        for size, (place, share) in zip(grid.shape, corner, strict=True):
            index, weight = index * size + place, weight * share
        indices.append(index)
        weights.append(weight)
    everywhere = functools.reduce(jnp.logical_and, inside)
    return Corners(jnp.stack(indices, -1), jnp.stack(weights, -1), everywhere)


def written(point: Any) -> str:
    """A concrete point, as a message shows it."""
    numbers = [f"{x:.7g}" for leaf in jax.tree.leaves(point) for x in np.ravel(leaf).tolist()]
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"


def _as_axis(name: str, axis: Any) -> np.ndarray:
    if inputs.is_traced(axis):
        raise ValueError(f"{name} of a Grid cannot be traced. Make it with NumPy, or outside jit.")
    if np.ndim(axis) == 0:
        return np.arange(inputs.count(name, axis))
    values = np.array(inputs.bounded(name, axis))
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} has shape {values.shape}, but must be a count or a list.")
    values = values.astype(float if jnp.issubdtype(values.dtype, jnp.floating) else int)
    held = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if (at := inputs.first(held[1:] <= held[:-1])) is not None:
        raise ValueError(
            f"{name} has {values[at]} before {values[at[0] + 1]}, but must increase, and in "
            f"{held.dtype} too."
        )
    return values


def _is_continuous(axis: np.ndarray) -> bool:
    return axis.dtype.kind == "f"


def _is_consecutive(axis: np.ndarray) -> bool:
    return not _is_continuous(axis) and axis[-1] - axis[0] == len(axis) - 1


def _describe(axis: np.ndarray) -> str:
    if _is_continuous(axis):
        return f"[{axis[0]:g}, {axis[-1]:g}] in {len(axis)} points"
    ends = f"{axis[0]}..{axis[-1]}"
    return ends if _is_consecutive(axis) else f"{len(axis)} integers of {ends}"


def _coordinate(axis: np.ndarray, place: Array) -> Array:
    return place.astype(int) + int(axis[0]) if _is_consecutive(axis) else jnp.asarray(axis)[place]


def _below(values: Array, x: Array, last: int) -> Array:
    """The place of the last value that is at most `x`, kept between 0 and `last`."""
    method = "compare_all" if len(values) <= lanes.SHORT_AXIS else "scan"
    place = jnp.searchsorted(values, x, "right", method=method) - 1
    return lanes.stored(place.clip(0, last).astype(jnp.int32))


def _locate(axis: np.ndarray, x: Array) -> tuple[list[tuple[Array, Any]], Array]:
    """The places on one axis that stand for `x`, with their shares, and whether it is on it."""
    values = jnp.asarray(axis)
    if not _is_continuous(axis):
        whole = x.astype(int)
        if _is_consecutive(axis):
            place = (whole - int(axis[0])).clip(0, len(axis) - 1).astype(jnp.int32)
        else:
            place = _below(values, whole, len(axis) - 1)
        return [(place, 1)], (_coordinate(axis, place) == whole) & (whole.astype(x.dtype) == x)

    slack = _END_ROUNDINGS * float(jnp.finfo(inputs.float_type(x)).eps * np.abs(axis).max())
    cells = np.diff(axis)[[0, -1]] if len(axis) > 1 else (np.inf, np.inf)
    below, above = (min(slack, _END_CELL_SHARE * float(cell)) for cell in cells)
    x = x.astype(values.dtype)
    inside = (x >= values[0] - below) & (x <= values[-1] + above)
    if len(axis) == 1:
        return [(jnp.zeros(x.shape, jnp.int32), 1)], inside
    x = blank(x, inside, jnp.isfinite(x))
    place = _below(values, x, len(axis) - 2)
    share = (x - values[place]) / (values[place + 1] - values[place])
    # Clipping the share outright would halve its derivative at the grid's own points.
    share = lax.stop_gradient(share).clip(0, 1) + (share - lax.stop_gradient(share))
    return [(place, 1 - share), (place + 1, share)], inside
