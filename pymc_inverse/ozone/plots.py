"""Plots of a retrieval's profiles and spectra."""

from __future__ import annotations  # so that `inspect.signature` needs no `PlotCollection`

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from arviz_plots import PlotCollection


def plot_profiles(
    result: xr.DataTree,
    var_names: str | Sequence[str] = ("O3", "NO2", "NO3", "aerosol"),
    *,
    truth: xr.Dataset | None = None,
    **options: Any,
) -> PlotCollection:
    """Plot each profile's median with its 50% and 90% bands, on a log scale.

    Parameters
    ----------
    result : DataTree
        From `retrieve`, or a file that `retrieve_many` wrote with ``keep_draws=True``.
    var_names : str or list of str
    truth : Dataset, optional
        Profiles to compare with, on any `altitude`; or a result of `simulate`.
    **options
        Passed to `pmi.plots.plot_field`.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> occultation = ozone.simulate(altitude=[20, 30, 40, 50], random_seed=0)
    >>> result = ozone.retrieve(occultation, cores=1, random_seed=0, quiet=True)
    >>> plots = ozone.plot_profiles(result, truth=occultation)
    >>> plots = ozone.plot_spectra(result, altitude=[20, 40])
    """
    from pymc_inverse.plots import plot_field  # Matplotlib is slow to import, and workers need none

    if not isinstance(result, xr.DataTree) or "posterior" not in result.children:
        raise ValueError(
            "`result` has no `posterior` group. Pass a result of `ozone.retrieve`; or call "
            "`retrieve_many` with keep_draws=True, and open one of its files with "
            "`xr.load_datatree`."
        )
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if truth is not None:
        keys = {name: f"true_{name}" if f"true_{name}" in truth else name for name in names}
        options["truth"] = {name: truth[key] for name, key in keys.items() if key in truth}
    defaults: dict[str, Any] = {
        "vertical": True,
        "log": True,
        "ci_prob": (0.9, 0.5),
        "num_samples": 0,
    }
    return plot_field(result, names, dim="altitude", **defaults | options)


def plot_spectra(
    result: xr.DataTree, altitude: float | Sequence[float] | None = None, **options: Any
) -> PlotCollection:
    """Plot measured and fitted spectra, and below them the residuals in units of the noise.

    Parameters
    ----------
    result : DataTree
        From `retrieve`.
    altitude : float or list of float, optional
        In km; the nearest rays are shown. By default, three from the lower part of the scan.
    **options
        Passed to `pmi.plots.plot_fit`.
    """
    from pymc_inverse.plots import plot_fit

    is_tree = isinstance(result, xr.DataTree)
    if not (is_tree and "occultation" in result.children and "predicted" in result["occultation"]):
        raise ValueError("`result` has no fitted spectra; it must come from `ozone.retrieve`.")
    spectra = result["occultation"].to_dataset().reset_coords(drop=True)
    if altitude is None:
        altitude = np.quantile(spectra["altitude"], [0.1, 0.3, 0.55]).tolist()
    spectra = spectra.sel(altitude=np.atleast_1d(altitude), method="nearest")
    spectra = spectra.drop_duplicates(...)
    spectra["transmission"].attrs.pop("units", None)
    return plot_fit(
        xr.DataTree.from_dict({"observed_data": spectra[["transmission"]]}),
        dim="wavelength",
        predicted=spectra["predicted"].expand_dims(["chain", "draw"]),
        noise=spectra["transmission_sd"],
        **options | {"visuals": {"band": False} | options.get("visuals", {})},
    )
