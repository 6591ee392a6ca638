"""Each plot draws the expected values, and renders."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from arviz_plots import PlotCollection

import pymc_inverse as pmi
from pymc_inverse import diagnostics, plots
from tests.diagnostics import cases

assert_allclose = np.testing.assert_allclose
ALTITUDES = np.array([30.0, 10.0, 12.0, 50.0, 20.0])
ORDER = np.argsort(ALTITUDES)
INVALID_MATHTEXT = r"a $\nonsense$ b"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def render_figure(collection):
    assert isinstance(collection, PlotCollection)
    collection.get_viz("figure").savefig(io.BytesIO(), dpi=20)
    return collection


@pytest.fixture
def profiles():
    rng, altitude = (
        np.random.default_rng(0),
        ("z", ALTITUDES, {"units": "km", "long_name": "Altitude"}),
    )
    draws = {
        "n": (
            ("chain", "draw", "z"),
            rng.lognormal(ALTITUDES / 9, 0.2, (2, 50, 5)),
            {"units": INVALID_MATHTEXT},
        ),
        "gases": (("chain", "draw", "gas", "z"), rng.normal(size=(2, 50, 2, 5))),
        "n_white_": (("chain", "draw", "w"), rng.normal(size=(2, 50, 7))),
        "scalar": (("chain", "draw"), rng.normal(size=(2, 50))),
    }
    coords = {
        "z": altitude,
        "gas": ["O3", INVALID_MATHTEXT],
        "pressure": ("z", 1000 * np.exp(-ALTITUDES / 7)),
    }
    posterior = xr.Dataset(draws, coords)
    observed = xr.Dataset({"y": ("z", np.exp(ALTITUDES / 9))}, {"z": altitude})
    groups = {"posterior": posterior, "prior": 3 * posterior, "observed_data": observed}
    return xr.DataTree.from_dict(groups)


@pytest.mark.parametrize("vertical", [False, True])
def test_field(profiles, vertical):
    collection = render_figure(
        plots.plot_field(profiles, truth=ALTITUDES, ci_prob=0.8, vertical=vertical, log=True)
    )
    assert list(collection.viz["plot"].data_vars) == ["n"]
    values, stride = profiles.posterior["n"].values.reshape(100, 5)[:, ORDER], -1 if vertical else 1
    assert_allclose(
        collection.get_viz("median").get_data()[::stride],
        [ALTITUDES[ORDER], np.median(values, axis=0)],
    )
    assert_allclose(collection.get_viz("truth").get_data(), [ALTITUDES[ORDER]] * 2)
    corners = collection.get_viz("band").get_paths()[0].vertices[:, ::stride]
    assert_allclose(
        np.unique(corners[corners[:, 0] == 10, 1]), np.quantile(values[:, 0], [0.1, 0.9])
    )
    axes = collection.get_viz("plot")
    assert (axes.get_xlabel(), axes.get_ylabel())[::stride][0] == "Altitude (km)"
    assert (axes.get_xscale(), axes.get_yscale())[::stride] == ("linear", "log")


def test_field_facets_visuals_and_overlays(profiles):
    visuals = {"draws": False, "median": {"c": "red"}, "xlabel": {"text": "p"}}
    collection = render_figure(plots.plot_field(profiles, "gases", dim="pressure", visuals=visuals))
    assert (
        "draws" not in collection.viz
        and collection.get_viz("plot", gas="O3").get_title() == "gas = O3"
    )
    median = collection.get_viz("median", gas="O3")
    assert median.get_color() == "red" and median.axes.get_xlabel() == "p"
    assert_allclose(median.get_xdata(), np.sort(profiles.posterior["pressure"]))
    overlaid = plots.plot_field(
        profiles, "gases", dim="pressure", group="prior", plot_collection=collection
    )
    assert overlaid is collection and len(collection.get_viz("figure").legends) == 1
    render_figure(plots.plot_field(profiles, "gases", coords={"z": 10.0}))
    coarse_truth = xr.DataArray([1.0, 2.0], {"z": [0.0, 60.0]})
    assert_allclose(
        plots.plot_field(profiles, truth=coarse_truth).get_viz("truth").get_xdata(), [0, 60]
    )


def test_prior_against_posterior(profiles):
    collection = render_figure(plots.plot_prior_posterior(profiles))
    assert_allclose(
        collection.get_viz("prior_median").get_ydata(), 3 * collection.get_viz("median").get_ydata()
    )


def test_fit_from_stored_predictions(profiles):
    noise = np.arange(1.0, 6.0)
    collection = render_figure(plots.plot_fit(profiles, predicted="n", noise=noise))
    errors = (profiles.observed_data["y"] - profiles.posterior["n"].mean(["chain", "draw"])) / noise
    assert_allclose(collection.get_viz("residual").get_ydata(), errors[ORDER])
    assert collection.get_viz("residual").axes is collection.get_viz("plot", panel="residual")


def test_map_of_an_uneven_unsorted_grid():
    rng = np.random.default_rng(0)
    field = xr.DataArray(
        rng.normal(size=(2, 9, 5, 3)),
        {"x": ALTITUDES, "y": [1, 3, 9]},
        ("chain", "draw", "x", "y"),
        "u",
    )
    collection = render_figure(plots.plot_map(field, truth=np.full((5, 3), 7.0)))
    mean, sd = (
        collection.get_viz("plot", statistic="mean").collections[0],
        collection.get_viz("sd_map"),
    )
    assert_allclose(mean.get_array(), field.mean(["chain", "draw"])[ORDER].T)
    assert_allclose(sd.get_array(), field.std(["chain", "draw"])[ORDER].T)
    assert_allclose(mean.get_coordinates()[0, 1:-1, 0], [11, 16, 25, 40])
    assert mean.get_clim()[1] == 7
    transposed = plots.plot_map(field, x="y", statistics=["sd"])
    assert_allclose(transposed.get_viz("sd_map").get_array(), sd.get_array().T)
    curved = field.assign_coords(east=field["x"] + field["y"], north=field["y"] - 0.01 * field["x"])
    render_figure(plots.plot_map(curved.sortby("x"), x="east", y="north"))
    render_figure(
        plots.plot_map(curved.stack(node=["x", "y"], create_index=False), x="east", y="north")
    )


def test_modes():
    labels = xr.DataArray(
        np.repeat([[0, 1, 0, 0], [0, 0, 0, 0]], 25, axis=1), dims=("chain", "draw")
    )
    collection = render_figure(plots.plot_modes(xr.DataTree(), modes=labels))
    assert_allclose(
        [bar.get_height() for bar in collection.get_viz("plot", "weight").patches], [7 / 8, 1 / 8]
    )
    assert collection.get_viz("plot", "mode").get_title() == "2 switches"


def test_filter_history():
    times = np.arange("2020-01-01", "2020-01-05", dtype="datetime64[D]").astype("datetime64[ns]")
    values = np.arange(16.0).reshape(2, 4, 2)
    group = xr.Dataset(
        {"u": (("statistic", "time", "x"), values)},
        {"statistic": ["mean", "sd"], "time": times, "x": [0.5, 1.5]},
    )
    history = xr.DataTree.from_dict({"filtered": group, "smoothed": group / 2})
    collection = render_figure(plots.plot_filter(history, ci_prob=0.6826895, truth=values[0]))
    assert_allclose(collection.get_viz("smoothed", x=1.5).get_ydata(), values[0, :, 1] / 2)
    assert_allclose(
        collection.get_viz("filtered_band", x=1.5).get_paths()[0].vertices[:, 1].max(), 7 + 15, 1e-6
    )
    render_figure(plots.plot_map(history["filtered"].sel(statistic="mean"), group="filtered"))


@pytest.mark.slow
def test_plots_of_model_diagnostics():
    case = cases.LinearCase()
    with case.model:
        collection = render_figure(plots.plot_fit(pmi.laplace(4000, random_seed=0), draws=4000))
        errors = (case.data - case.matrix @ case.mean) / case.noise
        assert_allclose(collection.get_viz("residual").get_ydata(), errors, atol=5 / 4000**0.5)
        kernel = diagnostics.averaging_kernel(case.draw_result(), "u")
        for vertical in (False, True):
            collection = plots.plot_averaging_kernel(
                kernel, rows={"x": case.x[9]}, vertical=vertical
            )
            assert_allclose(
                render_figure(collection).get_viz("rows").get_data()[not vertical],
                case.kernel[9],
                atol=1e-7,
            )
        collection = render_figure(plots.plot_spectrum(diagnostics.information(case.draw_result())))
        assert_allclose(
            collection.get_viz("points", "resolved").get_ydata().sum(), np.trace(case.kernel)
        )
        posedness = diagnostics.well_posedness(case.draw_result())
        collection = render_figure(plots.plot_stability(posedness))
        assert_allclose(
            collection.get_viz("hellinger").get_ydata(), posedness["stability"]["hellinger"]
        )


@pytest.mark.slow
def test_l_curve_and_2d_averaging_kernel():
    solution = pmi.least_squares("l_curve", model=pmi.problems.deconvolution(size=32))
    collection = render_figure(plots.plot_l_curve(solution))
    assert_allclose(
        collection.get_viz("curve").get_data(), [solution["path"][k] for k in ("misfit", "penalty")]
    )
    assert_allclose(collection.get_viz("chosen").get_xdata(), solution.attrs["misfit"])
    with pmi.problems.tomography(size=12):
        kernel = diagnostics.averaging_kernel(pmi.laplace(10), "u")
    collection = render_figure(plots.plot_averaging_kernel(kernel, rows={"x": 0, "y": 1}))
    assert_allclose(collection.get_viz("map").get_array(), kernel["kernel"][0, -1].T, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dt: plots.plot_field(dt, "gases"), "Name it with dim="),
        (lambda dt: plots.plot_field(dt, "scalar"), "draws along one"),
        (lambda dt: plots.plot_field(dt, truth=np.ones(3)), r"shape \(3,\), not \(5,\)"),
        (lambda dt: plots.plot_field(dt, visuals={"mean": False}), "this plot has"),
        (lambda dt: plots.plot_field(dt, ci_prob=90), "between 0 and 1"),
        (lambda dt: plots.plot_field(dt, backend="bokeh"), "matplotlib"),
        (lambda dt: plots.plot_map(dt, "n"), "a map has two"),
        (lambda dt: plots.plot_fit(dt, predicted="gases"), "but its predictions"),
        (lambda dt: plots.plot_modes(dt), "recorded no modes"),
        (lambda dt: plots.plot_filter(dt), "no group 'filtered'"),
        (lambda dt: plots.plot_l_curve(dt), "with 'path'"),
    ],
)
def test_bad_input(profiles, call, message):
    with pytest.raises(ValueError, match=message):
        call(profiles)
