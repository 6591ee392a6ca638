"""Maps of large scenes."""

import numpy as np
import xarray as xr
from matplotlib.quiver import Quiver

from pymc_inverse import wind


def build_result(lat, lon):
    """Return a retrieval of a wind toward the north-east, with its reverse equally probable."""
    ones = xr.DataArray(np.ones(lat.shape), dims=("row", "cell"))
    signs = xr.DataArray([1.0, -1.0], dims="ambiguity")
    variables = {name: ones for name in ("u_mean", "v_mean", "u_sd", "v_sd")}
    variables |= {"u_ambiguity": ones * signs, "v_ambiguity": ones * signs}
    variables |= {"probability": ones * abs(signs) / 2}
    coords = {"lat": (ones.dims, lat), "lon": (ones.dims, lon)}
    return xr.DataTree.from_dict({"retrieval": xr.Dataset(variables, coords)})


def test_ambiguous_cells_of_a_regional_map_are_subsampled():
    lat, lon = np.meshgrid(np.linspace(-20, 40, 270), np.linspace(-32, -28, 20), indexing="ij")
    figure = wind.plot_winds(build_result(lat, lon)).get_viz("figure")
    mean, ambiguities = (x for ax in figure.axes for x in ax.collections if isinstance(x, Quiver))
    assert mean.axes.get_xlabel() == "km east of 10.0°N 30.0°W"
    assert len(ambiguities.X) == 2 * len(mean.X) < lat.size / 10


def test_orbit_is_drawn_against_longitude_and_latitude():
    lat, lon = np.meshgrid(np.linspace(-75, 75, 700), np.linspace(-32, -28, 20), indexing="ij")
    figure = wind.plot_winds(build_result(lat, lon)).get_viz("figure")
    mean, ambiguities = (x for ax in figure.axes for x in ax.collections if isinstance(x, Quiver))
    assert mean.axes.get_xlabel() == "longitude (degrees east)"
    np.testing.assert_allclose([mean.X.min(), mean.Y.min()], [-32, -75])
    np.testing.assert_allclose(mean.U, mean.V)
    assert (mean.U > 0).all()
    assert len(ambiguities.X) == 2 * len(mean.X) < lat.size / 10
