"""Convergence of the posterior under mesh refinement."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from scipy import stats

from pymc_inverse.diagnostics import inputs
from pymc_inverse.runtime.validation import check_positive

_SIGNIFICANCE = 0.01
type _Moments = tuple[np.ndarray, np.ndarray, float]  # means, sds and ESS


def mesh_convergence(
    results: Mapping[Any, xr.DataTree] | Sequence[xr.DataTree],
    var_names: str | Sequence[str] | None = None,
    *,
    tolerance: float = 0.1,
) -> xr.Dataset:
    """Compare the posteriors on successive meshes. It needs no model and no solves.

    Each mean and sd is interpolated to the points of the coarsest mesh. That needs fields on a line
    or a grid, with their positions as coords. For other meshes, record the field at fixed probes.

    Parameters
    ----------
    results : dict or list of DataTree
        The results from coarsest to finest; a dict's keys label the meshes.
    var_names : str or list of str, optional
        The variables to compare; by default all that the results share.
    tolerance : float
        The change that counts as negligible, in posterior sds.

    Returns
    -------
    Dataset
        By ``variable`` and ``mesh``, the largest change from the previous mesh in the mean
        (``mean_change``, in sds) and in the log of the sd (``sd_change``), and the largest that
        Monte Carlo ``noise`` would give in 99 runs out of 100. ``settled`` is true where both
        changes are within the tolerance plus the noise, and the noise is under half an sd.

    Examples
    --------
    >>> import pymc_inverse as pmi
    >>> build = pmi.problems.deconvolution
    >>> results = {n: pmi.laplace(4000, model=build(n), random_seed=n) for n in (9, 129, 257)}
    >>> pmi.diagnostics.mesh_convergence(results)["settled"].values
    array([[False,  True]])
    """
    check_positive("tolerance", tolerance)
    results_by_mesh = dict(results) if isinstance(results, Mapping) else dict(enumerate(results))
    if isinstance(results, xr.DataTree) or len(results_by_mesh) < 2:
        raise ValueError("Pass the results on at least two meshes, in a list or a dict.")
    draws = [inputs.get_posterior(result, min_draws=4) for result in results_by_mesh.values()]
    names = inputs.to_name_list(var_names)
    names = names or [x for x in inputs.list_user_variables(draws[0]) if all(x in d for d in draws)]
    if not names or any(name not in d for d in draws for name in names):
        raise ValueError(f"Every result must have {list(names) or 'some variable in common'}.")
    rows = []
    for name in names:
        levels = [_interpolate_moments(d[name], draws[0][name]) for d in draws]
        rows.append([_compare_moments(coarse, fine) for coarse, fine in pairwise(levels)])
    mean_change, sd_change, noise = np.moveaxis(np.array(rows), -1, 0)
    is_settled = (np.maximum(mean_change, sd_change) < tolerance + noise) & (noise < 0.5)
    table = {
        "mean_change": mean_change,
        "sd_change": sd_change,
        "noise": noise,
        "settled": is_settled,
    }
    coords = {"variable": list(names), "mesh": list(results_by_mesh)[1:]}
    return xr.Dataset({key: (("variable", "mesh"), x) for key, x in table.items()}, coords)


def _interpolate_moments(array: xr.DataArray, coarsest: xr.DataArray) -> _Moments:
    """Return the mean and sd at the coarsest mesh's points, and an estimate of the minimum ESS."""
    if set(array.dims) != set(coarsest.dims):
        raise ValueError(f"The dims of {array.name!r} differ: {array.dims} and {coarsest.dims}.")
    array = array.transpose(*coarsest.dims)
    flat = array.values.reshape(*array.shape[:2], -1)
    mean = flat.mean(axis=(0, 1), dtype=float)
    if np.isfinite(flat[..., ~np.isfinite(mean)]).any():  # an all-NaN value is missing
        raise ValueError(f"Some draws of {array.name!r} contain NaN or infinity.")
    blocks = (chain[k : k + 64] - mean for chain in flat for k in range(0, len(chain), 64))
    variance = sum(np.einsum("ij,ij->j", x, x) for x in blocks) / max(flat[..., 0].size - 1, 1)
    moments = array[0, :1].drop_vars(["chain", "draw"], errors="ignore").isel(draw=[0, 0])
    moments = moments.copy(data=np.reshape([mean, np.sqrt(variance)], moments.shape))
    for dim in array.dims[2:]:
        positions, coarse_positions = array[dim].values, coarsest[dim].values
        if np.array_equal(positions, coarse_positions):
            continue
        is_index = positions.dtype.kind in "iu" and all(
            np.array_equal(x, np.arange(len(x))) for x in (positions, coarse_positions)
        )
        if is_index or positions.dtype.kind not in "fiuM":
            raise ValueError(
                f"The dim {dim!r} of {array.name!r} differs between the meshes, and its labels are "
                "not positions. Give it coords, or compare a pm.Deterministic at fixed probes."
            )
        moments = moments.interp({dim: coarse_positions})
        if moments.isnull().all():
            raise ValueError(f"The meshes of {array.name!r} do not overlap along {dim!r}.")
    probes = flat[..., inputs.get_spaced_indices(flat.shape[-1], 16)].astype(float)
    ess = min(np.nanmin(array_stats.ess(probes, 0, 1, method=method)) for method in ("mean", "sd"))
    return moments.values[0].ravel(), moments.values[1].ravel(), float(ess)


def _compare_moments(coarse: _Moments, fine: _Moments) -> tuple[float, float, float]:
    (mean, sd, ess), (fine_mean, fine_sd, fine_ess) = coarse, fine
    # Exclude constants, such as boundary values, and points outside the finer mesh.
    is_varying = (sd > 1e-12 * np.abs(mean)) & (fine_sd > 1e-12 * np.abs(fine_mean))
    if not is_varying.any():
        return np.nan, np.nan, np.nan
    shift = np.abs(fine_mean - mean)[is_varying] / fine_sd[is_varying]
    ratio = np.abs(np.log(fine_sd[is_varying] / sd[is_varying]))
    noise = stats.norm.isf(_SIGNIFICANCE / (4 * is_varying.sum())) * np.sqrt(1 / ess + 1 / fine_ess)
    return shift.max(), ratio.max(), noise
