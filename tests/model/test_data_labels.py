"""New data whose axes have other names than the model's dims, in compiled models and filters."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi

SITES, YEARS = list("abc"), [2003, 2002, 2001]
VECTOR, TABLE = np.array([1.0, 2.0, 3.0]), np.arange(9.0).reshape(3, 3)


@pytest.fixture(scope="module")
def compiled():
    with pm.Model(coords={"site": SITES, "source": SITES, "year": YEARS}) as model:
        pm.Data("by_site", np.zeros(3), dims="site")
        pm.Data("by_year", np.zeros(3), dims="year")
        pm.Data("table", np.zeros((3, 3)), dims=("site", "year"))
        pm.Data("pairs", np.zeros((3, 3)), dims=("site", "source"))
    return pmi.compile_model(model)


def build_table(row_name=None, column_name=None):
    return pd.DataFrame(TABLE, pd.Index(SITES, name=row_name), pd.Index(YEARS, name=column_name))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("by_site", xr.DataArray(VECTOR, {"station": SITES})[[2, 0, 1]]),
        ("by_site", xr.DataArray(VECTOR, {"site": ("row", SITES)}, "row")[[2, 0, 1]]),
        ("by_site", xr.DataArray(VECTOR, dims="station")),
        ("by_site", xr.DataArray(VECTOR, {"index": range(3)})),
        ("by_site", pd.Series(VECTOR, pd.Index(SITES, name="station")).iloc[[2, 0, 1]]),
        ("by_year", pd.Series(VECTOR[::-1], pd.RangeIndex(2001, 2004))),
        ("by_year", pd.Series(VECTOR[::-1], pd.RangeIndex(2001, 2004, name="date"))),
        ("table", xr.DataArray(TABLE[None])[0]),
        ("table", xr.DataArray(TABLE, {"station": SITES, "date": YEARS})[::-1, [1, 2, 0]].T),
        ("table", xr.DataArray(TABLE, {"site": SITES}, ("site", "date"))[::-1].T),
        ("table", build_table().T),
        ("table", build_table("station", "date").iloc[::-1, [1, 2, 0]].T),
        ("table", pd.DataFrame(TABLE, columns=YEARS).iloc[:, [1, 2, 0]]),
        ("pairs", pd.DataFrame(TABLE, SITES, SITES).iloc[::-1]),
        ("pairs", pd.DataFrame(TABLE, SITES, SITES).rename_axis(index="site").T),
    ],
)
def test_axes_are_matched_by_name_or_labels(compiled, name, value):
    actual = compiled.with_data({name: value})[name].get_value()
    np.testing.assert_array_equal(actual, VECTOR if actual.ndim == 1 else TABLE)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("by_site", xr.DataArray(VECTOR, {"station": list("abz")}), "do not match"),
        ("by_site", xr.DataArray(VECTOR[:2], {"station": list("ab")}), "absent labels"),
        ("by_site", xr.DataArray(VECTOR, dims="year"), r"\('site',\), but .* has \('year',\)"),
        ("by_year", pd.Series(VECTOR, pd.RangeIndex(2002, 2005, name="date")), "do not match"),
        ("table", xr.DataArray(TABLE, dims=("a", "b")), r"has \('a', 'b'\).*Rename them"),
        ("pairs", xr.DataArray(TABLE, {"a": SITES, "b": SITES}), r"has \('a', 'b'\).*Rename them"),
    ],
)
def test_unmatched_axes_raise(compiled, name, value, message):
    with pytest.raises(ValueError, match=f"'{name}' has.*{message}"):
        compiled.with_data({name: value})


def test_filter_matches_axes_by_labels():
    with pm.Model(coords={"site": SITES}):
        pm.Normal("y", pm.Normal("u", dims="site"), observed=pm.Data("d", np.zeros(3), dims="site"))
        tracker = pmi.Filter(method="kalman", progressbar=False)
    table = build_table("station", "date").T.iloc[:, [2, 0, 1]]
    tracker.update({"d": table.iloc[0]}, time=1)
    tracker.update({"d": xr.DataArray(table.iloc[1, :2])}, time=2)  # site "b" is missing
    tracker.update_series({"d": table})
    tracker.update_series({"d": xr.DataArray(table).assign_coords(date=[4, 5, 6])})
    totals = 2 * TABLE.sum(axis=1) + TABLE[:, 0] + TABLE[:, 1] * [1, 0, 1]
    np.testing.assert_allclose(tracker.result()["filtered"]["u"][0, -1], totals / [9, 8, 9])
