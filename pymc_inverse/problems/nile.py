"""The flow of the Nile at Aswan, 1871 to 1970."""

from importlib.resources import files

import numpy as np
import pymc as pm
import xarray as xr


def nile_record() -> xr.DataArray:
    """Return the measured annual volume, in 10⁸ m³, by `year`.

    The record (Cobb 1978) is in the public domain; this copy comes from statsmodels.

    Examples
    --------
    >>> int(nile_record().sel(year=1871))
    1120
    """
    with (files(__package__) / "data" / "nile.csv").open() as table:
        year, volume = np.loadtxt(table, delimiter=",", skiprows=1, unpack=True)
    return xr.DataArray(volume, {"year": year.astype(int)}, name="volume")


def nile() -> pm.Model:
    """Build the local-level model of the Nile record, with the unknown ``level``.

    The level is a random walk with variance 1469.1 a year, and is observed with variance 15099.
    """
    record = nile_record()
    with pm.Model(coords={"year": record["year"].values}) as model:
        first = pm.Normal.dist(0, np.sqrt(1e7))
        level = pm.GaussianRandomWalk("level", 0, np.sqrt(1469.1), init_dist=first, dims="year")
        pm.Normal("volume", level, np.sqrt(15099), observed=record.values, dims="year")
    return model
