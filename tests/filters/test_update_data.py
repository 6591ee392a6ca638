"""Labeled data, invalid input and failed updates."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from tests.filters.cases import QUIET, assert_results_equal, build_level_model, parametrize_methods

DATA = np.array([[1.0, 2.0, 3.0], [0.0, np.nan, 1.0], [2.0, 2.0, -1.0]])
DAYS = pd.date_range("2020-01-01", periods=3)


def build_site_filter():
    with pm.Model(coords={"site": list("abc")}):
        u = pm.Normal("u", dims="site")
        pm.Normal("y", u, pm.Data("sd", 1.0), observed=pm.Data("d", np.zeros(3), dims="site"))
        return pmi.Filter(transition=lambda state: 0.5 * state["u"], **QUIET)


@pytest.mark.slow
def test_labeled_data_are_order_independent():
    table, reference = pd.DataFrame(DATA, DAYS, list("abc")), build_site_filter()
    reference.update_series({"d": DATA}, time=DAYS)
    cube = xr.DataArray(DATA, {"day": DAYS, "site": list("abc")})
    for data in ({"d": table.iloc[::-1, ::-1]}, cube.T[[2, 0, 1], [1, 0, 2]].to_dataset(name="d")):
        tracker = build_site_filter()
        tracker.update_series(data)
        assert_results_equal(reference.result(), tracker.result())
    tracker = build_site_filter()
    for day, row in table.iterrows():
        tracker.update({"d": row.dropna()[::-1]}, time=day)
    assert_results_equal(reference.result(), tracker.result())


def test_table_without_site_names_is_read_by_position():
    reference, tracker = build_site_filter(), build_site_filter()
    reference.update_series({"d": DATA}, time=DAYS)
    tracker.update_series({"d": pd.DataFrame(DATA, DAYS)})
    assert_results_equal(reference.result(), tracker.result())


@pytest.mark.slow
def test_data_with_new_sites_are_aligned_by_label():
    with pm.Model(coords={"site": list("abc")}):
        fit = pm.Data("gain", np.ones(3), dims="site") * pm.Normal("u")
        pm.Normal("y", fit, 1, observed=pm.Data("d", np.zeros(3), dims="site"), dims="site")
        tracker = pmi.Filter(**QUIET)
    tracker.update({"gain": pd.Series({"z": 2.0, "a": 0.0}), "d": pd.Series({"a": 9.0, "z": 5.0})})
    assert tracker.result().filtered["u"][0, 0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [0, np.nan]}, "`points` contains NaN"),
        ({"sites": [[0, 1]]}, "the same axes"),
        ({"radius": -1}, "radius must"),
        ({"period": -2}, "`period` must"),
        ({"period": [1, 2]}, "`period` must"),
    ],
)
def test_bad_tapers(arguments, message):
    valid = {"points": [-1e-20, 1], "sites": [0], "radius": 1, "period": 2}
    assert pmi.filters.taper(**valid).toarray().tolist() == [[1], [0]]
    with pytest.raises(ValueError, match=message):
        pmi.filters.taper(**valid | arguments)


def test_invalid_data_raise_and_leave_filter_unmodified():
    tracker = build_site_filter()
    tracker.update({"d": DATA[0]})
    before = tracker.result()
    for data, message in [
        ({"y": DATA[0]}, "'y' is not a pm.Data"),
        ({"d": DATA}, "'d' must have 1 axes"),
        ({"d": [1.0, 2.0]}, "'d' has 2 values along 'site'"),
        ({"d": [1.0, np.inf, 0.0]}, "'d' is not finite"),
        ({"d": DATA[0], "sd": np.nan}, "'sd' is not finite"),
        ({"d": DATA[0] * 1j}, "it is complex"),
        ({"d": pd.Series(DATA[0], list("CBA"))}, r"labels \['C', 'B', 'A'\] along 'site'"),
        ({"d": pd.Series(DATA[0], list("cbz"))}, "do not match"),
        ({"d": pd.Series(DATA[0], list("aab"))}, "do not match"),
        ({"d": ["1,5", "2", "3"]}, "'d' must be an array of numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            tracker.update(data)
    for sd in (0.0, -1.0):
        with pytest.raises(ValueError, match="sd is not positive"):
            tracker.update({"d": DATA[0], "sd": sd})
    with pytest.raises(ValueError, match="one entry for each time"):
        tracker.update_series({"d": DATA, "sd": [1.0, 2.0]})
    assert_results_equal(before, tracker.result())


@pytest.mark.slow
def test_shape_mismatch_with_prediction_raises():
    with pm.Model():
        fit = pm.Data("A", np.ones((2, 3))) @ pm.Normal("u", shape=3)
        pm.Normal("y", fit, 1, observed=pm.Data("d", np.zeros(2)))
        tracker = pmi.Filter(**QUIET)
    for data in ({"d": np.ones(4)}, {"d": np.ones(1)}, {"d": np.ones(2), "A": np.ones((2, 4))}):
        with pytest.raises(ValueError, match="shape"):
            tracker.update(data)


@pytest.mark.slow
@parametrize_methods
@pytest.mark.parametrize("exception", [KeyboardInterrupt, None])
def test_failed_update_leaves_filter_unmodified(method, exception):
    def solver(u, broken):
        if broken and exception:
            raise exception
        return np.nan if broken else u

    with pm.Model() as model:
        fit = pmi.ForwardModel(solver, shape=())(pm.Normal("u"), pm.Data("broken", 0.0))
        pm.Normal("y", fit, 1, observed=pm.Data("d", 0.0))
    walk = lambda state: pm.Normal.dist(state["u"], 1)
    options = {"linearise": method == "kalman", "smooth": True} | QUIET
    first, second = (pmi.Filter(model, method, 100, walk, **options) for _ in range(2))
    for tracker in (first, second):
        tracker.update({"d": 1.0})
    with pytest.raises(exception or pm.exceptions.SamplingError, match="time 2"):
        first.update_series({"d": [5.0, 6.0], "broken": [0.0, 1.0]})
    for tracker in (first, second):
        tracker.update({"d": 2.0})
    assert_results_equal(first.result(), second.result())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "unscented"}, "method must"),
        ({"method": "kalman", "inflation": 1.1}, "require method='ensemble'"),
        ({"method": "ensemble", "inflation": -1}, "inflation must"),
        ({"draws": 10**10}, "limit"),
        ({"transition": lambda state: {}}, "returns nothing"),
        ({"transition": lambda state: None}, "returns nothing"),
        ({"transition": lambda state: {"v": 0}}, r"returns \['v'\]"),
        ({"transition": lambda state: state["u"] + np.ones(2)}, r"shape \(2,\)"),
        ({"transition": lambda state: pm.Poisson.dist(3.0)}, "inverse CDF"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pmi.Filter(build_level_model(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ensemble", "particle"])
def test_failed_transition_without_observations(method):
    dynamics = pmi.ForwardModel(lambda u: u if u < 1 else np.nan, shape=())
    walk = lambda state: pm.Normal.dist(dynamics(state["u"]), 0.01)
    tracker = pmi.Filter(build_level_model(), method, 4000, walk, **QUIET)
    with pytest.warns(UserWarning, match="evaluations failed"):
        tracker.update_series({"d": [np.nan, np.nan]})
    assert tracker.result().filtered["u"][0, 1] == pytest.approx(-0.2876, abs=5 * 0.8 / 3000**0.5)
