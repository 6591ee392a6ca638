"""Information content, degrees of freedom for signal, and averaging kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from pymc import Model

from pymc_inverse.diagnostics.spectrum import InformationMethod, PotentialRole, Spectrum
from pymc_inverse.ops.operands import as_fixed

_MAX_FULL_KERNEL_SIZE = 512
_MAX_ROW_ENTRIES = 2**25


def information(
    idata: xr.DataTree,
    var_names: str | Sequence[str] | None = None,
    *,
    method: InformationMethod = "auto",
    potentials: PotentialRole = None,
    max_rank: int | None = None,
    model: Model | None = None,
) -> xr.DataTree:
    """Find the directions that the data inform, and how much they narrow the prior.

    Parameters
    ----------
    idata : DataTree
        A result with draws of every free variable.
    var_names : str or list of str, optional
        The variables to report on; by default all that need no solve.
    method : {"auto", "linear", "draws"}
        ``"linear"`` linearizes the model at the mode of a Laplace fit, or else at the posterior
        mean. ``"draws"`` averages the linearizations at four draws, and then uses the sample
        covariance wherever it differs by more than its Monte Carlo error. ``"auto"`` is the latter
        for draws of a posterior that is not Gaussian.
    potentials : {"data", "prior"}, optional
        Whether the model's potentials are likelihood terms or prior terms. It is required if the
        model also has observed variables.
    max_rank : int, optional
        The maximum number of directions; by default up to 1,024.
    model : Model, optional
        By default, the model in context.

    Returns
    -------
    DataTree
        With ``degrees_of_freedom`` for signal; Shannon's ``information_content`` in nats; and by
        ``direction``, the ``signal_to_noise`` ratio and the fraction that is ``resolved``. The
        group ``directions`` has each as a change of one prior sd in your variables, and
        ``variance_reduction`` the fraction of each value's prior variance that the data
        remove.

    References
    ----------
    Rodgers (2000), "Inverse Methods for Atmospheric Sounding", World Scientific, chapter 2.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("u", 0, 2), 1, observed=1)
    ...     result = pmi.diagnostics.information(pmi.laplace())
    >>> round(float(result["degrees_of_freedom"]), 6)
    0.8
    """
    spectrum = Spectrum(idata, model, var_names, method, potentials, max_rank)
    entropy_reduction = -0.5 * np.linalg.slogdet(spectrum.covariance)[1]
    groups = {
        "directions": spectrum.to_dataset(spectrum.directions, "direction"),
        "variance_reduction": spectrum.to_dataset(spectrum.compute_variance_reduction()),
    }
    summary = {
        "degrees_of_freedom": np.trace(spectrum.resolution_matrix),
        "information_content": np.inf if spectrum.is_improper else entropy_reduction,
        "signal_to_noise": ("direction", np.sqrt(spectrum.eigenvalues)),
        "resolved": ("direction", np.diag(spectrum.resolution_matrix)),
    }
    root = xr.Dataset(summary, {"direction": np.arange(len(spectrum.eigenvalues))}, spectrum.attrs)
    return xr.DataTree.from_dict({"/": root} | groups)


def averaging_kernel(
    idata: xr.DataTree,
    var_name: str,
    *,
    rows: Mapping[str, Any] | None = None,
    method: InformationMethod = "auto",
    potentials: PotentialRole = None,
    max_rank: int | None = None,
    model: Model | None = None,
) -> xr.Dataset:
    """Return how the estimate of a variable responds to its true values.

    Entry (i, j) is the change in the estimate at i for a unit change in the truth at j, with all
    other unknowns estimated too. For a posterior that is not Gaussian it is, equivalently in the
    linear case, the identity minus the posterior covariance times the prior's precision.

    Parameters
    ----------
    idata, method, potentials, max_rank, model
        As in `information`.
    var_name : str
        A free variable or a deterministic that the forward model takes, such as a field.
    rows : dict, optional
        Labels by dim, for the rows of ``kernel`` (on ``<dim>_row``); numeric labels select the
        nearest row. By default it has every row for up to 512 values, and is omitted for more.

    Returns
    -------
    Dataset
        ``kernel``, on the variable's dims and their copies ``<dim>_true``; and its factors ``left``
        and ``right``, whose product over ``direction`` it is. On the variable's dims are its
        ``diagonal``; its row sums ``response``; the ``variance_reduction``; the ``resolution``,
        which is the grid spacing over the diagonal, or on a grid of d axes the d-th root of the
        cell's size over it; and on one axis the Backus-Gilbert ``spread``. The trace is
        ``degrees_of_freedom``.

    References
    ----------
    Rodgers (2000), "Inverse Methods for Atmospheric Sounding", World Scientific, chapter 3.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     result = pmi.diagnostics.averaging_kernel(pmi.laplace(), "u", rows={"x": [0.2, 0.5]})
    >>> dict(result["kernel"].sizes)
    {'x_row': 2, 'x_true': 32}
    """
    if not isinstance(var_name, str):
        raise TypeError(f"var_name must be the name of one variable, not {var_name!r}.")
    spectrum = Spectrum(idata, model, var_name, method, potentials, max_rank, var_name)
    duals = spectrum.apply_information(spectrum.eigenvectors)[:, spectrum.problem.size :]
    factors = (
        spectrum.directions,
        spectrum.resolution_matrix @ (duals / spectrum.eigenvalues[:, None]),
    )
    left, right = (spectrum.to_dataset(x, "direction")[var_name].drop_attrs() for x in factors)
    dims = left.dims[1:]
    coords = {k: c.variable for k, c in idata["posterior"].coords.items() if _matches_dims(c, left)}
    left, right = left.assign_coords(coords), right.assign_coords(coords)
    diagonal = (left * right).sum("direction")
    variance_reduction = spectrum.compute_variance_reduction().reshape(diagonal.shape)
    true_names = {name: f"{name}_true" for name in right.coords if name != "direction"}
    result = xr.Dataset(
        {
            "degrees_of_freedom": diagonal.sum(),
            "diagonal": diagonal,
            "response": xr.dot(left, right.sum(dims), dim="direction"),
            "variance_reduction": (dims, variance_reduction),
            "left": left,
            "right": right.rename(true_names),
        },
        attrs=spectrum.attrs | {"variable": var_name},
    )
    cell_sizes = [_compute_cell_sizes(left[dim]) for dim in dims if _is_numeric_axis(left[dim])]
    if cell_sizes:
        volume = xr.dot(*cell_sizes, dim=())
        result["resolution"] = (1 / diagonal.where(diagonal > 0) * volume) ** (1 / len(cell_sizes))
    if len(cell_sizes) == len(dims) == 1:
        x, sizes = left[dims[0]].values, cell_sizes[0].values
        result["spread"] = dims, _compute_spread(left.values, right.values, x, sizes)
    if rows is not None or diagonal.size <= _MAX_FULL_KERNEL_SIZE:
        # Rename the selected rows' coords, or xarray would align the other variables to them.
        kernel = kernel_rows(result, rows or {})
        if rows:
            names = [name for name, c in left.coords.items() if set(c.dims) & set(rows)]
            kernel = kernel.rename({name: f"{name}_row" for name in names})
        result["kernel"] = kernel
    return result


def kernel_rows(kernel: xr.Dataset, rows: Mapping[str, Any]) -> xr.DataArray:
    """Compute the rows of an `averaging_kernel` that are at, or nearest to, some labels.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> with pmi.problems.deconvolution(size=32):
    ...     kernel = pmi.diagnostics.averaging_kernel(pmi.laplace(), "u")
    >>> pmi.diagnostics.kernel_rows(kernel, {"x": 0.5}).shape
    (1, 32)
    """
    left = require_kernel(kernel)["left"]
    if not isinstance(rows, Mapping):
        raise TypeError(f"rows must be a dict of labels by dim, not {rows!r}.")
    for dim, labels in rows.items():
        if dim not in left.dims[1:]:
            raise ValueError(f"rows has {dim!r}, but the variable's dims are {left.dims[1:]}.")
        labels = np.atleast_1d(labels)
        if not labels.size:
            raise ValueError(f"rows has no label for {dim!r}.")
        if _is_numeric_axis(left[dim]):
            labels = as_fixed(labels, f"rows[{dim!r}]")
            left = left.isel({dim: np.abs(left[dim].values - labels[:, None]).argmin(axis=1)})
        else:
            left = left.sel({dim: labels})
    row_count, row_size = (int(np.prod(factor.shape[1:])) for factor in (left, kernel["right"]))
    if row_count * row_size > _MAX_ROW_ENTRIES:
        raise ValueError(
            f"{row_count:,} rows of {row_size:,} values exceed the limit; select fewer."
        )
    return xr.dot(left, kernel["right"], dim="direction", optimize=True).rename("kernel")


def require_kernel(kernel: object) -> xr.Dataset:
    """Return `kernel`; raise ValueError unless it is a result of `averaging_kernel`."""
    if not isinstance(kernel, xr.Dataset) or "left" not in kernel:
        raise ValueError("Pass a result of pmi.diagnostics.averaging_kernel.")
    return kernel


def _matches_dims(coordinate: xr.DataArray, array: xr.DataArray) -> bool:
    """Return whether each dim of `coordinate` is a dim of `array`, with equal labels."""
    return bool(coordinate.ndim) and all(
        dim in array.dims and np.array_equal(coordinate[dim], array[dim]) for dim in coordinate.dims
    )


def _is_numeric_axis(coordinate: xr.DataArray) -> bool:
    return coordinate.dtype.kind in "fiu" and len(np.unique(coordinate)) == coordinate.size > 1


def _compute_cell_sizes(axis: xr.DataArray) -> xr.DataArray:
    sizes, order = np.empty(axis.size), np.argsort(axis.values)
    sizes[order] = np.gradient(axis.values[order].astype(float))
    return axis.copy(data=sizes)


def _compute_spread(
    left: np.ndarray, right: np.ndarray, x: np.ndarray, dx: np.ndarray
) -> np.ndarray:
    """Return the Backus-Gilbert spread 12 ∫(x' - x)² a(x')² dx' / (∫a)² of each row a."""
    x = x - x.mean()
    m0, m1, m2 = ((left * ((right * x**k / dx) @ right.T @ left)).sum(axis=0) for k in range(3))
    with np.errstate(divide="ignore", invalid="ignore"):
        return 12 * np.maximum(m2 - 2 * x * m1 + x**2 * m0, 0) / (right.sum(axis=1) @ left) ** 2
