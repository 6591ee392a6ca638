"""Gaussian priors that penalize the first or second derivative."""

from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy.linalg
from pytensor.tensor import TensorVariable

from pymc_inverse.ops.fourier import hartley
from pymc_inverse.priors.factor import MAX_MATRIX_SIZE, LinearMap, apply_kronecker
from pymc_inverse.priors.points import Axis, Points, read_grid
from pymc_inverse.priors.registration import Dims, prefix_errors, read_scale, register_field

#: Up to this length, a product with a matrix of cosines is faster than an FFT.
_MAX_DENSE_LENGTH = 128


def SmoothnessPrior(
    name: str,
    points: Any,
    sigma: Any,
    mean: Any = 0.0,
    *,
    order: int = 1,
    level_sigma: Any = None,
    slope_sigma: Any = None,
    dims: Dims = None,
    model: pm.Model | None = None,
) -> TensorVariable:
    """Add a field whose first or second derivative is white noise, on any grid.

    The penalty is the integral of ``|grad u|**2`` (order 1) or ``(laplacian u)**2`` (order 2),
    over ``2 * sigma**2``, so refining the grid does not change the prior. On a line the values
    are distributed exactly as Brownian motion or its integral. Normal priors on the level and
    slope, which the penalty leaves free, make the prior proper.

    On a 2-D or 3-D grid, order 1 gives averages over regions that converge as the grid is refined,
    but values at points whose variance keeps growing. Use order 2 there unless the data are
    linear averages.

    Parameters
    ----------
    name : str
        The name of the field. Its standard normal latent is ``f"{name}_white_"``.
    points : array_like or tuple of array_like
        A vector of coordinates or a tuple of axes. They may be uneven and unsorted.
    sigma : float or tensor
        On a line, the value (order 1) or the slope (order 2) changes over a distance h by an
        amount with standard deviation ``sigma * sqrt(h)``.
    mean : float, array_like, tensor or pm.gp.mean.Mean, default 0
        The penalty applies to the difference from this.
    order : {1, 2}, default 1
        Which derivative is penalized.
    level_sigma : float or tensor, optional
        The standard deviation of the level: the average of the two ends of a line, or the average
        over a 2-D or 3-D domain. By default ten times ``sigma * L**(order - d / 2)``, the size of
        the variation over a domain in d dimensions whose longest side is L.
    slope_sigma : float or tensor, optional
        For order 2, the standard deviation of a linear trend along each axis. By default ten
        times ``sigma * L**(1 - d / 2)``.
    dims : str or sequence of str, optional
        The field's dimensions. Those that the model lacks are added, labeled by the axes.
    model : pm.Model, optional
        By default, the model in context.

    Returns
    -------
    TensorVariable
        The field, with the shape of the grid.

    References
    ----------
    Rue and Held (2005). Gaussian Markov Random Fields, chapter 3. Chapman & Hall.

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> from pymc_inverse.priors import SmoothnessPrior
    >>> altitude = np.geomspace(10, 100, 40)
    >>> with pm.Model():
    ...     u = SmoothnessPrior("u", altitude, sigma=0.01, order=2, level_sigma=5.0)
    >>> u.type.shape
    (40,)
    """
    with prefix_errors("SmoothnessPrior", name):
        grid = read_grid(points)
        if order not in (1, 2):
            raise ValueError(f"`order` must be 1 or 2, not {order!r}.")
        if order == 1 and slope_sigma is not None:
            raise ValueError("`slope_sigma` applies only to order=2.")
        sigma = read_scale(sigma, "sigma")
        longest = max(axis.extent for axis in grid.axes)
        wide_sd = 10 * sigma * longest ** (order - grid.ndim / 2)
        level = wide_sd if level_sigma is None else read_scale(level_sigma, "level_sigma")
        slope = wide_sd / longest if slope_sigma is None else read_scale(slope_sigma, "slope_sigma")
        if grid.ndim == 1:
            n_rough, rough = grid.size - order, _build_line_map(grid.axes[0], order)
        else:
            n_rough, rough = grid.size - 1, _build_grid_map(grid, order)
        n_trend = 1 if order == 1 else 1 + grid.ndim

        def apply(white: TensorVariable) -> TensorVariable:
            field = level * white[0] + sigma * rough(white[n_trend:])
            if order == 1:
                return field
            center = [axis.nodes[0] + axis.extent / 2 for axis in grid.axes]
            return field + (grid.coordinates - center) @ (slope * white[1:n_trend])

        return register_field(name, grid, n_trend + n_rough, apply, mean, dims, model)


def _accumulate(increments: TensorVariable) -> TensorVariable:
    return pt.concatenate([np.zeros(1), increments]).cumsum()


def _build_line_map(axis: Axis, order: int) -> LinearMap:
    """Return Brownian motion with ends that sum to zero, or its integral with ends at zero."""
    gaps = np.diff(axis.nodes)

    def build_walk(white: TensorVariable) -> TensorVariable:
        path = _accumulate(np.sqrt(gaps) * white)
        return axis.reorder_nodes(path - path[-1] / 2)

    if order == 1:
        return build_walk
    if len(gaps) == 1:
        return lambda white: pt.zeros(2)
    # The changes in slope between chords have the tridiagonal covariance of cubic splines.
    root = scipy.linalg.cholesky_banded([(gaps[:-1] + gaps[1:]) / 3, gaps[1:] / 6], lower=True)

    def build_integrated_walk(white: TensorVariable) -> TensorVariable:
        slope_changes = (root[0] * white)[1:].inc(root[1, :-1] * white[:-1])
        path = _accumulate(gaps * _accumulate(slope_changes))
        return axis.reorder_nodes(path - path[-1] * (axis.nodes - axis.nodes[0]) / axis.extent)

    return build_integrated_walk


def _build_grid_map(grid: Points, order: int) -> LinearMap:
    """Expand in the non-constant modes of the finite-volume Laplacian with closed boundaries."""
    eigenvalues, maps = zip(*map(_compute_laplacian_modes, grid.axes), strict=True)
    amplitudes = reduce(np.add.outer, eigenvalues).ravel()[1:] ** (-order / 2)

    def apply(white: TensorVariable) -> TensorVariable:
        coefficients = pt.concatenate([np.zeros(1), amplitudes * white])
        return apply_kronecker(coefficients, maps, grid.shape, grid.shape)

    return apply


def _compute_laplacian_modes(axis: Axis) -> tuple[np.ndarray, LinearMap]:
    """Return the eigenvalues along an axis, and the sum of modes of unit integrated square."""
    n = len(axis)
    if axis.spacing and n > _MAX_DENSE_LENGTH:
        # The modes are cosines, and a cosine series is the transform of its even extension.
        scale = np.full(n, np.sqrt((n - 1) / axis.extent))
        scale[[0, -1]] *= np.sqrt(2)
        mirror = np.r_[0:n, n - 2 : 0 : -1]
        eigenvalues = (2 / axis.spacing * np.sin(np.linspace(0, np.pi / 2, n))) ** 2
        return eigenvalues, lambda x: axis.reorder_nodes(hartley((scale * x)[:, mirror])[:, :n])
    if n**2 > MAX_MATRIX_SIZE:
        raise ValueError(f"an uneven axis of {n:,} points is too long. Space it evenly.")
    gaps = np.diff(axis.nodes)
    cells = np.convolve(gaps, [0.5, 0.5])
    diagonal = np.convolve(1 / gaps, [1, 1]) / cells
    off_diagonal = -1 / (gaps * np.sqrt(cells[:-1] * cells[1:]))
    eigenvalues, vectors = scipy.linalg.eigh_tridiagonal(diagonal, off_diagonal)
    eigenvalues[0] = 0.0
    modes = vectors.T / np.sqrt(cells)
    return eigenvalues, lambda x: axis.reorder_nodes(x @ modes)
