"""Results with labels that netCDF cannot store as they are."""

import datetime

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from tests.filters.cases import QUIET, build_level_model
from tests.support import mark_slow_except

LABELS = {
    # These span a change to summer time.
    "time_zone": pd.date_range("2020-03-27", periods=4, tz="Europe/Helsinki"),
    "period": pd.period_range("2020-01", periods=4, freq="M"),
    "multi_index": pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "depth"]),
}
DATA = np.array([0.0, 10.0, 20.0, 30.0])
SHORT_RUN = {"draws": 50, "tune": 50, "chains": 1, "cores": 1, "quiet": True, "random_seed": 0}
METHODS = {
    "exact": lambda path: pmi.sample(**SHORT_RUN),
    "step": lambda path: pmi.sample(step=pmi.PCN(), **SHORT_RUN),
    "nuts": lambda path: pmi.sample(step=pm.NUTS(), **SHORT_RUN),
    "checkpoint": lambda path: pmi.sample(checkpoint=path / "run", **SHORT_RUN),
    "laplace": lambda path: pmi.laplace(random_seed=0),
    "least_squares": lambda path: pmi.least_squares(),
    "smc": lambda path: pmi.sample_smc(200, **QUIET),
    "importance": lambda path: pmi.sample_importance(200, **QUIET),
    "pmc": lambda path: pmi.sample_pmc(**QUIET),
    "ensemble_inversion": lambda path: pmi.ensemble_inversion(**QUIET),
}


def build_model(labels):
    with pm.Model(coords={"x": labels}) as model:
        data = pm.Data("d", DATA, dims="x")
        pm.Normal("y", pm.Normal("u", 0, 30, dims="x"), 0.1, observed=data, dims="x")
    return model


def select_third(array, dim, labels):
    if isinstance(labels, pd.MultiIndex):
        assert array.sel({f"{dim}_level_0": "b"}).sizes[dim] == 2
        return array.sel({dim: "b, 1"})
    is_period = isinstance(labels, pd.PeriodIndex)
    return array.sel({dim: "2020-03-01" if is_period else "2020-03-28 22:00:00"})


def assert_netcdf_round_trip(result, path):
    result.to_netcdf(path / "result.nc")
    xr.testing.assert_equal(xr.load_datatree(path / "result.nc"), result)


@pytest.mark.parametrize("method", mark_slow_except(METHODS, quick=["exact"]))
@pytest.mark.parametrize("kind", LABELS)
def test_model_coords(kind, method, tmp_path):
    with build_model(LABELS[kind]):
        result = METHODS[method](tmp_path)
    assert_netcdf_round_trip(result, tmp_path)
    values = result["u"] if method == "least_squares" else result.posterior["u"]
    assert select_third(values, "x", LABELS[kind]).mean() == pytest.approx(20, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LABELS)
def test_arviz_and_the_diagnostics_read_the_result(kind):
    with build_model(LABELS[kind]):
        result = pmi.sample(random_seed=0, quiet=True)
        assert len(az.summary(result)) == 4
        assert pmi.diagnose(result.isel(x=[2, 0, 3, 1]))["trusted"]
        assert pmi.diagnostics.averaging_kernel(result, "u")["kernel"].shape == (4, 4)


@pytest.mark.parametrize("kind", LABELS)
def test_filter_matches_data_to_model_coords(kind, tmp_path):
    labels, tracker = LABELS[kind], pmi.Filter(build_model(LABELS[kind]), **QUIET)
    tracker.update({"d": pd.Series(DATA, labels).iloc[[2, 0]]})
    tracker.update_series({"d": pd.DataFrame([DATA], [1], labels).iloc[:, ::-1]})
    result = tracker.result()
    assert_netcdf_round_trip(result, tmp_path)
    means = result.filtered["u"].sel(statistic="mean")
    np.testing.assert_allclose(means, [[0, 0, 20, 0], DATA], atol=1e-3)
    np.testing.assert_allclose(select_third(means, "x", labels), 20, atol=1e-3)


@pytest.mark.parametrize("kind", LABELS)
def test_filter_times_round_trip(kind, tmp_path):
    times, tracker = LABELS[kind], pmi.Filter(build_level_model(), smooth=True, **QUIET)
    tracker.update_series({"d": pd.Series(DATA, times)[:2]})
    tracker.update({"d": DATA[2]}, time=times[2])
    tracker.save(tmp_path / "filter")
    loaded = pmi.Filter.load(tmp_path / "filter", build_level_model(), progressbar=False)
    for instance in (tracker, loaded):
        instance.update_series({"d": DATA[3:]}, time=times[3:])
        result = instance.result()
        assert_netcdf_round_trip(result, tmp_path)
        assert select_third(result.filtered["u"], "time", times)[0] == pytest.approx(30 / 4)
    xr.testing.assert_equal(tracker.result(), loaded.result())


@pytest.mark.parametrize("kind", ["time_zone", "period"])
def test_filter_sorts_a_series_by_its_times(kind):
    tracker = pmi.Filter(build_level_model(), **QUIET)
    tracker.update_series({"d": pd.Series(DATA, LABELS[kind])[::-1]})
    np.testing.assert_allclose(tracker.result().filtered["u"][0], [0, 10 / 3, 7.5, 12], atol=1e-9)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (
            [pd.Timestamp("2020-01-01 12:00", tz="Asia/Tokyo"), np.datetime64("2020-01-01T04")],
            np.array(["2020-01-01T03", "2020-01-01T04"], "M8[s]"),
        ),
        ([0, datetime.date(2020, 1, 2)], ["0", "2020-01-02"]),
    ],
)
def test_filter_times_of_mixed_types(times, expected, tmp_path):
    tracker = pmi.Filter(build_level_model(), **QUIET)
    tracker.update_series({"d": DATA[:2]}, time=times)
    assert_netcdf_round_trip(tracker.result(), tmp_path)
    np.testing.assert_array_equal(tracker.result().filtered["time"], expected)
