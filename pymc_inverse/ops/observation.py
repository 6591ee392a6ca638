"""Observation of a field at points."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.operands import (
    Grid,
    as_axes,
    as_operand,
    as_points,
    flatten_core,
    reshape_core,
)


def observe(field: Any, grid: Grid, points: ArrayLike) -> TensorVariable:
    """Read a field at points, by linear interpolation along each axis of its grid.

    Parameters
    ----------
    field : tensor_like, shape (..., nx) or (..., nx, ny), and so on
        Values at the nodes of the grid.
    grid : array or tuple of arrays
        The increasing coordinates ``x``, or ``(x, y, ...)``.
    points : array_like, shape (m,) in 1-D, otherwise (m, ndim)
        Fixed positions within the grid. More leading dimensions are kept in the result.

    Returns
    -------
    TensorVariable, shape (..., m)

    Examples
    --------
    >>> observe([0.0, 10.0, 30.0], grid=[0.0, 1.0, 2.0], points=[0.5, 1.5]).eval()
    array([ 5., 20.])
    """
    axes = as_axes(grid)
    shape = tuple(len(axis) for axis in axes)
    points = as_points(points, len(axes), "`points`")
    field = flatten_core(as_operand(field, shape, "`field`"), shape)
    return reshape_core(matvec(interpolation_matrix(axes, points), field), 1, points.shape[:-1])


def interpolation_matrix(grid: Grid, points: ArrayLike) -> sparse.csr_array:
    """Return the matrix that `observe` applies to the flattened field.

    Parameters
    ----------
    grid, points
        As in `observe`.

    Returns
    -------
    scipy.sparse.csr_array, shape (points, nodes)

    Examples
    --------
    >>> interpolation_matrix([0.0, 1.0, 2.0], [0.25]).toarray()
    array([[0.75, 0.25, 0.  ]])
    """
    axes = as_axes(grid)
    shape = tuple(len(axis) for axis in axes)
    points = as_points(points, len(axes), "`points`").reshape(-1, len(axes))
    cells, fractions = [], []
    for dim, (axis, coordinate) in enumerate(zip(axes, points.T, strict=True)):
        clipped = coordinate.clip(axis[0], axis[-1])
        is_outside = abs(coordinate - clipped) > 1e-9 * (axis[-1] - axis[0])
        if is_outside[index := is_outside.argmax()]:
            raise ValueError(
                f"Point {index} of `points`, {points[index].tolist()}, lies "
                f"outside the grid, whose axis {dim} runs from {axis[0]:g} to {axis[-1]:g}."
            )
        cell = np.searchsorted(axis[1:-1], clipped, side="right")
        cells.append(cell)
        fractions.append((clipped - axis[cell]) / np.diff(axis)[cell])

    corners = np.array(list(itertools.product([0, 1], repeat=len(axes)))).T[:, :, None]
    fraction = np.array(fractions)[:, None]
    weights = np.where(corners, fraction, 1 - fraction).prod(axis=0)
    columns = np.ravel_multi_index(tuple(np.array(cells)[:, None] + corners), shape)
    rows = np.tile(np.arange(len(points)), len(weights))
    entries = weights.ravel(), (rows, np.ravel(columns))
    return sparse.csr_array(entries, shape=(len(points), math.prod(shape)))
