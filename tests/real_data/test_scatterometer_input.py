"""Joining and screening real ASCAT granules."""

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import wind
from pymc_inverse.wind.flags import ScreeningFlag
from pymc_inverse.wind.swath import read_cells
from tests.support import get_shared_file

pytest.importorskip("eccodes")


def list_granules(product):
    return sorted(get_shared_file("wind/granules").glob(f"{product}_*"))


def read_flags(path):
    """Return the flags, latitudes and longitudes of the cells that hold data."""
    swath = wind.read_bufr(path)
    has_data = swath["screening_flag"].values == 0
    flags = read_cells(swath, screen=True).flags
    return flags[has_data], swath["lat"].values[has_data], swath["lon"].values[has_data]


def test_joined_granules_equal_their_concatenation():
    paths = list_granules("h101")
    swath = wind.read_bufr(paths[::-1] + paths[:2])
    expected = xr.concat([wind.read_bufr(path) for path in paths], "row")
    xr.testing.assert_identical(swath.drop_vars("row"), expected.drop_vars("row"))
    assert swath["time"][0] == np.datetime64("2017-02-20T10:24")
    assert set(np.diff(swath["time"]) / np.timedelta64(1, "s")) == {3, 4}


def test_missing_granule_splits_both_half_swaths():
    paths = list_granules("h101")
    assert read_cells(wind.read_bufr(paths[2:4])).layout.segment.max() == 1
    assert read_cells(wind.read_bufr(paths[2:5:2])).layout.segment.max() == 3


def test_two_satellites_raise():
    with pytest.raises(ValueError, match=r"Metop-B in .*h16_.*Metop-A in .*h101_"):
        wind.read_bufr([list_granules("h101")[0], list_granules("h16")[0]])


def test_sea_of_okhotsk_is_ice_and_the_pacific_is_not():
    flags, lat, lon = read_flags(list_granules("h101"))
    assert (flags[(lat > 53) & (lon < 146)] == ScreeningFlag.ICE).all()
    is_pacific = (lat < 43) | ((lat < 54) & (lon > 158))
    assert not (flags[is_pacific] == ScreeningFlag.ICE).any()
    assert 0 < (flags[is_pacific] == ScreeningFlag.RAIN).mean() < 0.01


def test_antarctic_coast_has_no_wind():
    with pytest.raises(ValueError, match=r"Every cell is screened.*land: 1434, ice: 288\."):
        wind.retrieve(wind.read_bufr(get_shared_file("wind/asch_139.bufr")))


@pytest.mark.slow
def test_orbit_is_screened_at_the_poles_only():
    flags, lat, _ = read_flags(get_shared_file("wind/ascat_20170220_041500_metopa_orbit.bufr"))
    assert (flags[lat > 80] == ScreeningFlag.ICE).all()
    assert (flags[np.abs(lat) < 60] != 0).mean() < 0.01
