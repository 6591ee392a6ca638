"""A Gaussian approximation that the user computes, as the first reference of a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from pymc_inverse.gaussian.reference import Reference, build_from_factor, build_reference
from pymc_inverse.model.variables import Layout
from pymc_inverse.runtime.validation import as_float_array

# A direction in which the Jacobian adds a smaller fraction to the precision is not stored.
_MIN_INFORMATION = 0.05


@dataclass(frozen=True, eq=False)
class GaussianApproximation:
    """A Gaussian with the precision ``precision + jacobian.T @ jacobian``, for `reference=`.

    It replaces a step's search for the mode, and is then corrected with the tuning draws.

    Parameters
    ----------
    mean : dict
        The mean of each of the step's variables, with the names and on the transformed scale of
        `Model.initial_point`. The matrices are in the order of its flattened values.
    precision : float, vector or matrix
        A number or a vector is the diagonal of the matrix.
    jacobian : matrix, optional
        The derivatives of the whitened residuals, with one column per unknown. With a diagonal
        `precision`, no matrix of the unknowns' squared size is formed.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("u", shape=2).sum(), 0.5, observed=2.25)
    ...     fit = pmi.GaussianApproximation({"u": [1, 1]}, precision=1.0, jacobian=[[2, 2]])
    ...     idata = pm.sample(step=pmi.HilbertHMC(reference=fit), quiet=True)
    """

    mean: Mapping[str, Any]
    precision: Any
    jacobian: Any = None


def convert_approximation(approximation: GaussianApproximation, layout: Layout) -> Reference:
    """Validate `approximation`, and return it in the order of `layout`."""
    values = approximation.mean
    shapes = {k: np.shape(x) for k, x in values.items()} if isinstance(values, Mapping) else None
    if shapes != layout.shapes:
        raise ValueError(f"mean must be a dict with the shapes {layout.shapes}; got {shapes}.")
    size, slices = layout.size, Layout(list(values), values).slices
    order = np.r_[tuple(slices[name] for name in layout.slices)]
    mean = _read_array("mean", np.concatenate([np.ravel(x) for x in values.values()]), [(size,)])
    precision = _read_array("precision", approximation.precision, [(), (size,), (size, size)])
    jacobian = np.zeros((1, size)) if approximation.jacobian is None else approximation.jacobian
    jacobian = _read_array("jacobian", jacobian, [(len(np.atleast_2d(jacobian)), size)])[:, order]
    if precision.ndim == 2:
        if not np.allclose(precision, precision.T, atol=1e-8 * np.abs(precision).max()):
            raise ValueError("precision must be symmetric.")
        try:
            root = linalg.cholesky(precision[np.ix_(order, order)] + jacobian.T @ jacobian)
        except linalg.LinAlgError:
            raise ValueError("precision must be positive definite.") from None
        return build_from_factor(mean[order], linalg.solve_triangular(root, np.eye(size)))
    if precision.min() <= 0:
        raise ValueError(f"precision must be positive, but has the value {precision.min()}.")
    scale = np.broadcast_to(precision, size)[order] ** -0.5
    whitened = (
        np.linalg.qr(jacobian * scale, mode="r") if len(jacobian) > size else jacobian * scale
    )
    squares, axes = linalg.eigh(whitened @ whitened.T, subset_by_value=(_MIN_INFORMATION, np.inf))
    directions = linalg.qr(whitened.T @ axes[:, ::-1], mode="economic")[0].T
    return build_reference(mean[order], scale, None, directions, (1 + squares[::-1]) ** -0.5)


def _read_array(name: str, value: Any, shapes: list[tuple[int, ...]]) -> np.ndarray:
    array = as_float_array(name, value)
    if array.shape not in shapes:
        raise ValueError(f"{name} must have a shape in {shapes}, not {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has NaN or infinity.")
    return array
