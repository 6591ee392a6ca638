"""The locations of a field's values: a grid of axes, or scattered points."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorVariable

from pymc_inverse.ops.operands import fill_masked
from pymc_inverse.priors.factor import MAX_MATRIX_SIZE


class Axis:
    """The coordinates along one direction, in the user's order and sorted.

    Attributes
    ----------
    values : ndarray
        As given.
    nodes : ndarray
        Distinct and ascending.
    spacing : float or None
        The distance between nodes, if there are several and they are equally spaced up to rounding.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(float)
        self.nodes, self._node_of_value = np.unique(self.values, return_inverse=True)
        self.extent = float(self.nodes[-1] - self.nodes[0])
        self.has_repeats = len(self.nodes) < len(values)
        self.spacing: float | None = None
        if len(self.nodes) > 1:
            step = self.extent / (len(self.nodes) - 1)
            even = np.linspace(self.nodes[0], self.nodes[-1], len(self.nodes))
            precision = np.finfo(np.float32 if values.dtype == np.float32 else float).eps
            rounding = min(4 * precision * np.abs(self.nodes).max(), 1e-3 * step)
            if np.abs(self.nodes - even).max() <= rounding + 1e-10 * self.extent:
                self.spacing = step

    def __len__(self) -> int:
        """Count the values."""
        return len(self.values)

    def reorder_nodes(self, at_nodes: TensorVariable) -> TensorVariable:
        """Reorder the last axis from sorted nodes to the user's values."""
        if np.array_equal(self.values, self.nodes):
            return at_nodes
        return at_nodes[..., self._node_of_value]


@dataclass(frozen=True)
class Points:
    """A grid, if there are `axes`, or else the rows of `scattered`."""

    axes: tuple[Axis, ...] = ()
    scattered: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a field on these points."""
        return tuple(map(len, self.axes)) if self.scattered is None else self.scattered.shape[:1]

    @property
    def size(self) -> int:
        """The number of points."""
        return prod(self.shape)

    @property
    def ndim(self) -> int:
        """The number of coordinates of a point."""
        return len(self.axes) if self.scattered is None else self.scattered.shape[1]

    @property
    def spacings(self) -> list[float]:
        """The spacing of each axis if this is a regular grid; empty otherwise."""
        spacings = [axis.spacing for axis in self.axes if axis.spacing and not axis.has_repeats]
        return spacings if len(spacings) == self.ndim else []

    @cached_property
    def coordinates(self) -> np.ndarray:
        """One row per point, with the last axis of a grid varying fastest."""
        if self.scattered is not None:
            return self.scattered
        return list_grid_points([axis.values for axis in self.axes])

    @cached_property
    def enclosing_grid(self) -> tuple[Points, np.ndarray] | None:
        """A grid that contains the points, and their flat indices, if they fill 1/8 of it."""
        if self.scattered is None:
            return None
        columns = [np.unique(column, return_inverse=True) for column in self.scattered.T]
        grid = Points(tuple(Axis(nodes) for nodes, _ in columns))
        if grid.size > 8 * self.size:
            return None
        index = np.ravel_multi_index([inverse for _, inverse in columns], grid.shape)
        return (grid, index) if len(np.unique(index)) == len(index) else None


def list_grid_points(axes: list[np.ndarray]) -> np.ndarray:
    """List the points of a grid, one per row."""
    return np.stack(np.meshgrid(*axes, indexing="ij", copy=False), -1).reshape(-1, len(axes))


def read_points(points: Any) -> Points:
    """Check the user's `points`: a vector, an (n, d) array, or a tuple of axes."""
    if isinstance(points, tuple) and any(np.ndim(axis) > 0 for axis in points):
        axes = [_read_array(axis) for axis in points]
        if any(axis.ndim != 1 for axis in axes):
            raise ValueError(
                f"each axis of a grid must be a vector, but the shapes are "
                f"{[axis.shape for axis in axes]}. Pass (x, y), not the output of np.meshgrid."
            )
        if (size := prod(map(len, axes))) > MAX_MATRIX_SIZE:
            raise ValueError(f"the grid has {size:,} points, and the limit is {MAX_MATRIX_SIZE:,}.")
        return Points(tuple(map(Axis, axes)))
    array = _read_array(points)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"`points` has shape {array.shape}. Pass a vector, an (n, d) array or a tuple of axes."
        )
    if array.size == len(array):
        return Points((Axis(array.ravel()),))
    return Points(scattered=array.astype(float))


def read_grid(points: Any) -> Points:
    """Check `points` for a prior on differences, which needs a grid of distinct neighbors."""
    grid = read_points(points)
    if not grid.axes:
        raise ValueError(
            "this prior needs a grid: pass a vector or a tuple of axes. "
            "For scattered points use GaussianField."
        )
    if any(axis.has_repeats or len(axis) < 2 for axis in grid.axes):
        raise ValueError("each axis needs at least two coordinates, all different.")
    return grid


def _read_array(values: Any) -> np.ndarray:
    if isinstance(values, Constant):
        values = values.data
    elif isinstance(values, Variable):
        raise TypeError(
            "`points` must be a NumPy array, not pm.Data or another tensor: "
            "the representation is built for fixed points."
        )
    try:
        array = np.asarray(fill_masked(values))
    except ValueError:
        raise ValueError("`points` is ragged. Pass the axes of a grid as a tuple.") from None
    if array.dtype.kind not in "iuf":
        raise TypeError(f"`points` must be real numbers, not {array.dtype}.")
    if array.size == 0:
        raise ValueError("`points` is empty.")
    if not np.isfinite(array).all():
        raise ValueError("`points` contains NaN or infinity.")
    return array
