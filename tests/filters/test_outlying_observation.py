"""An observation in the forecast's tail, against the Kalman filter."""

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from tests.filters.cases import QUIET, assert_close, assert_results_equal, build_level_model, slow
from tests.support import mark_slow_except

TYPICAL_DATA = np.random.default_rng(0).normal(0, 0.3, 10)
FORECAST_SD = 1.16


def advance_state(state):
    return pm.Normal.dist(state["u"], 0.3)


def run_filter(method, data, **options):
    tracker = pmi.Filter(build_level_model(), method, transition=advance_state, **QUIET | options)
    tracker.update_series({"d": data})
    return tracker


@pytest.mark.parametrize("seed", mark_slow_except(range(10), quick=[0]))
@pytest.mark.parametrize("distance", mark_slow_except([5, 6], quick=[6]))
def test_update_matches_the_kalman_filter(distance, seed):
    data = np.append(TYPICAL_DATA, distance * FORECAST_SD)
    expected = run_filter("kalman", data).result()["filtered"]["u"].values[:, -1]
    result = run_filter("particle", data, random_seed=seed).result()
    assert result["updates"]["ess"][-1] < 100
    assert_close("particle", result["filtered"]["u"].values[:, -1], *expected, ess=500)
    assert len(np.unique(result.posterior["u"])) > 900


@slow
def test_smoother_passes_through_a_repeated_update():
    data = np.r_[TYPICAL_DATA, 5 * FORECAST_SD, 1.5, 1.5]
    expected, result = (
        run_filter(method, data, smooth=True).result()["smoothed"]["u"].values
        for method in ("kalman", "particle")
    )
    assert_close("particle", result[:, 10:], *expected[:, 10:])
    assert_close("particle", result[:, :10], *expected[:, :10], ess=64)


def test_loaded_filter_repeats_the_same_updates(tmp_path):
    tracker = run_filter("particle", TYPICAL_DATA)
    tracker.save(tmp_path / "filter.npz")
    loaded = pmi.Filter.load(tmp_path / "filter.npz", build_level_model(), transition=advance_state)
    for instance in (tracker, loaded):
        instance.update({"d": 6 * FORECAST_SD})
    assert_results_equal(loaded.result(), tracker.result())
