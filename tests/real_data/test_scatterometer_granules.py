"""Consecutive real ASCAT granules with no forecast, whose adjoining rows must be consistent."""

import numpy as np
import pytest

from examples.benchmarks import wind_scenes
from pymc_inverse import wind
from tests.support import get_shared_file

OPTIONS = {"cores": 1, "random_seed": 0, "progressbar": False, "quiet": True}


@pytest.fixture(scope="module")
def paths():
    pytest.importorskip("eccodes")
    return sorted(get_shared_file("wind/granules").glob("h101_*"))


def test_trade_wind_granule_is_not_confidently_reversed(paths):
    """With independent errors, this half-swath blows from the west in every draw."""
    swath = wind.read_bufr(paths[3]).sel(cell=slice(1, 21))
    result = wind.retrieve(swath, draws=50, tune=5, **OPTIONS)
    is_easterly = result["posterior"]["u"].mean(("row", "cell")) < 0
    assert (is_easterly.mean("draw") > 0.1).all()


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["forward", "inverse"])
def test_confident_boundary_cells_agree(paths, likelihood):
    retrievals = [
        wind.retrieve(wind.read_bufr(path), likelihood=likelihood, draws=100, tune=20, **OPTIONS)
        for path in paths[:7]  # the last granule holds only land and sea ice
    ]
    counts = wind_scenes.count_boundary_cells([result["retrieval"] for result in retrievals])
    assert counts["opposite"] <= 0.03 * counts["confident"]
    assert counts["confident"] >= counts["total"] / 3


@pytest.mark.slow
def test_joined_trade_winds_blow_from_east(paths):
    retrieval = wind.retrieve(wind.read_bufr(paths), draws=100, tune=20, **OPTIONS)[
        "retrieval"
    ].dataset
    trades = retrieval.where((retrieval["lat"] > 8) & (retrieval["lat"] < 20))
    for cells in (slice(1, 21), slice(22, 42)):
        east = trades["u_mean"].sel(cell=cells).values
        assert (east[np.isfinite(east)] < -3).mean() > 0.95
    assert (retrieval["disagreement"] > 0.5).sum() < 0.01 * retrieval["disagreement"].count()
