"""Integrals of an image along straight rays."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_inverse.ops.matrix import matvec
from pymc_inverse.ops.operands import (
    Grid,
    as_axes,
    as_fixed,
    as_operand,
    as_points,
    flatten_core,
    reshape_core,
)
from pymc_inverse.runtime.validation import check_allocation, check_count

# Rays are traced in batches of this size, to bound the memory use.
_RAY_BATCH_SIZE = 2048


def ray_transform(image: Any, grid: Grid, starts: ArrayLike, ends: ArrayLike) -> TensorVariable:
    """Integrate an image along straight rays.

    The image is constant within each pixel and zero outside the grid, and the integrals are exact
    for such an image.

    Parameters
    ----------
    image : tensor_like, shape (..., nx, ny) or (..., nx, ny, nz)
    grid : tuple of arrays
        The coordinates ``(x, y, ...)`` of the pixel centers. Pixels meet halfway between centers,
        and the outer ones extend as far outwards as inwards.
    starts, ends : array_like, shape (rays, ndim)
        The end points of the rays. They broadcast, so ``sources[:, None]`` and ``receivers``
        give every pair, with a result of shape (..., sources, receivers).

    Returns
    -------
    TensorVariable, shape (..., rays)

    Examples
    --------
    >>> grid = [0.5, 1.5], [0.5, 1.5]
    >>> ray_transform([[1.0, 2.0], [3.0, 4.0]], grid, [[0, 0.5]], [[2, 0.5]]).eval()
    array([4.])
    """
    axes = as_axes(grid)
    shape = tuple(len(axis) for axis in axes)
    starts, ends = _as_rays(starts, ends, len(axes))
    image = flatten_core(as_operand(image, shape, "`image`"), shape)
    return reshape_core(matvec(ray_matrix(axes, starts, ends), image), 1, starts.shape[:-1])


def ray_matrix(grid: Grid, starts: ArrayLike, ends: ArrayLike) -> sparse.csr_array:
    """Return the length of each ray in each pixel: the matrix that `ray_transform` applies.

    Parameters
    ----------
    grid, starts, ends
        As in `ray_transform`.

    Returns
    -------
    scipy.sparse.csr_array, shape (rays, pixels)

    Examples
    --------
    >>> ray_matrix(([0.5, 1.5], [0.5, 1.5]), [[0, 0.5]], [[1.5, 0.5]]).toarray()
    array([[1. , 0. , 0.5, 0. ]])
    """
    edges = [_compute_pixel_edges(axis) for axis in as_axes(grid)]
    starts, ends = (rays.reshape(-1, len(edges)) for rays in _as_rays(starts, ends, len(edges)))
    batches = [slice(i, i + _RAY_BATCH_SIZE) for i in range(0, len(starts), _RAY_BATCH_SIZE)]
    matrix = sparse.vstack([_trace_rays(edges, starts[g], ends[g]) for g in batches], format="csr")
    if matrix.nnz == 0:
        raise ValueError("No ray crosses the grid. Give `starts` and `ends` in the grid's units.")
    return matrix


def parallel_beams(grid: Grid, angles: ArrayLike, detectors: int) -> tuple[NDArray, NDArray]:
    """Return the rays of a parallel-beam scan that covers a 2-D grid from every angle.

    Parameters
    ----------
    grid : tuple of two arrays
        The coordinates of the pixel centers.
    angles : array_like, shape (n,)
        The direction of the row of detectors, in radians from the x axis and within two turns of
        it. Rays are perpendicular to it.
    detectors : int
        The number of rays at each angle. They pass through the midpoints of equal parts of a row
        that is centered on the image and as long as its diagonal.

    Returns
    -------
    starts, ends : ndarray, shape (n, detectors, 2)

    Examples
    --------
    >>> grid = np.arange(8.0), np.arange(8.0)
    >>> rays = parallel_beams(grid, np.linspace(0, np.pi, 6, endpoint=False), detectors=12)
    >>> ray_transform(np.ones((8, 8)), grid, *rays).type.shape
    (6, 12)
    """
    axes = as_axes(grid)
    if len(axes) != 2:
        raise ValueError(f"Parallel beams need a grid with two axes, but `grid` has {len(axes)}.")
    check_count("`detectors`", detectors, required=True)
    angle = as_fixed(angles, "`angles`")[..., None]
    if not angle.size or abs(angle).max() > 4 * np.pi:
        raise ValueError(
            "`angles` must be one or more angles in radians, within two turns of zero. Convert "
            "degrees with np.radians, and reduce further turns with % (2 * np.pi)."
        )
    check_allocation("The rays of these `angles` and `detectors`", 8 * angle.size * int(detectors))
    low, high = np.array([_compute_pixel_edges(axis)[[0, -1]] for axis in axes]).T
    radius = np.linalg.norm(high - low) / 2
    across = radius * np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    along = across[..., ::-1] * [-1, 1]
    offsets = (2 * np.arange(detectors)[:, None] + 1) / detectors - 1
    midpoints = (low + high) / 2 + offsets * across
    return midpoints - along, midpoints + along


def _as_rays(starts: ArrayLike, ends: ArrayLike, ndim: int) -> tuple[NDArray, ...]:
    starts, ends = as_points(starts, ndim, "`starts`"), as_points(ends, ndim, "`ends`")
    try:
        shape = np.broadcast_shapes(starts.shape, ends.shape)
    except ValueError:
        raise ValueError(
            f"`starts` has shape {starts.shape} and `ends` {ends.shape}, which do not broadcast. "
            "To pair every start with every end, pass `starts[:, None]`."
        ) from None
    check_allocation("The rays from `starts` to `ends`", 2 * math.prod(shape))
    return np.broadcast_arrays(starts, ends)


def _compute_pixel_edges(centers: NDArray) -> NDArray:
    inner = (centers[1:] + centers[:-1]) / 2
    return np.concatenate([[2 * centers[0] - inner[0]], inner, [2 * centers[-1] - inner[-1]]])


def _trace_rays(edges: list[NDArray], starts: NDArray, ends: NDArray) -> sparse.csr_array:
    """Split the rays at every pixel edge, and assign each segment to its midpoint's pixel."""
    steps = ends - starts
    crossings = [np.tile([0.0, 1.0], (len(starts), 1))]
    for axis, edge in enumerate(edges):
        step = steps[:, [axis]]
        crossings.append((edge - starts[:, [axis]]) / np.where(step == 0, np.inf, step))
    fractions = np.sort(np.hstack(crossings).clip(0, 1), axis=1)
    midpoints = (fractions[:, 1:] + fractions[:, :-1]) / 2
    lengths = np.diff(fractions, axis=1) * np.linalg.norm(steps, axis=1, keepdims=True)

    keep, pixels = lengths > 0, np.zeros(lengths.shape, dtype=np.int64)
    for axis, edge in enumerate(edges):
        position = starts[:, [axis]] + midpoints * steps[:, [axis]]
        keep &= (edge[0] <= position) & (position <= edge[-1])
        pixels = pixels * (len(edge) - 1) + np.searchsorted(edge[1:-1], position, side="right")
    shape = len(starts), math.prod(len(edge) - 1 for edge in edges)
    return sparse.csr_array((lengths[keep], (np.nonzero(keep)[0], pixels[keep])), shape=shape)
