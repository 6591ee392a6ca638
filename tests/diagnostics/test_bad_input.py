"""Bad input to the diagnostics and the plots gets an error that names the cause."""

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import diagnostics, plots
from tests.diagnostics.cases import LinearCase

CASE = LinearCase()
DRAWS = CASE.draw_result(400).posterior.to_dataset().rename(u_dim_0="x").assign_coords(x=CASE.x)
PREDICTED = DRAWS["u"].isel(x=slice(6)).rename(x="datum").drop_vars("datum")
FIELD_2D = xr.DataArray(np.ones((2, 5, 3, 4)), dims=("chain", "draw", "a", "b"), name="v")
KERNEL = xr.Dataset({"left": (("direction", "x"), np.ones((1, 20)))}, {"x": CASE.x})


def make_tree(draws=DRAWS):
    data = xr.Dataset({"y": ("datum", CASE.data)})
    return xr.DataTree.from_dict({"posterior": draws, "observed_data": data})


VALID = make_tree()


@pytest.mark.parametrize(
    "call",
    [
        diagnostics.diagnose,
        diagnostics.approximation_error,
        diagnostics.information,
        diagnostics.well_posedness,
        diagnostics.chi_square,
        diagnostics.residuals,
        diagnostics.prior_sensitivity,
    ],
    ids=lambda call: call.__name__,
)
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (make_tree(DRAWS.where(DRAWS.u < DRAWS.u.max())), "'u' contain NaN"),
        (make_tree(DRAWS.isel(draw=slice(0))), "draws in each chain"),
        (make_tree(DRAWS.isel(x=slice(5))), r"'u' has shape \(5,\)"),
        (DRAWS, "Pass the DataTree"),
    ],
    ids=["nan", "empty", "shape", "no tree"],
)
def test_bad_draws(call, result, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(result, model=CASE.model)


@pytest.mark.parametrize(
    ("call", "arguments", "keywords", "message"),
    [
        ("approximation_error", [VALID], {"draws": 10**13, "max_solves": 10**14}, "would take"),
        ("approximation_error", [VALID], {"posterior": None}, "posterior must be"),
        ("approximation_error", [VALID], {"approximate_model": VALID}, "A PyMC model is needed"),
        ("diagnose", [VALID], {"model": VALID}, "A PyMC model is needed"),
        ("diagnose", [VALID], {"max_solves": -1}, "max_solves"),
        ("swap_prior", [VALID, None], {}, "new_model must be"),
        ("information", [VALID, []], {}, "var_names is empty"),
        ("information", [VALID, "v"], {}, "var_names has"),
        ("information_gain", [VALID], {"draws": 0}, "draws"),
        ("averaging_kernel", [VALID, ["u"]], {}, "one variable"),
        ("kernel_rows", [VALID, {}], {}, "Pass a result"),
        ("kernel_rows", [KERNEL, [1, 2]], {}, "must be a dict"),
        ("kernel_rows", [KERNEL, {"x": np.nan}], {}, "contains NaN"),
        ("kernel_rows", [KERNEL, {"x": []}], {}, "no label"),
        ("well_posedness", [VALID], {"sizes": [np.nan]}, "sizes must be"),
        ("well_posedness", [VALID], {"sizes": np.array([1 + 1j])}, "sizes is complex"),
        ("prior_sensitivity", [make_tree(DRAWS.isel(draw=[0]))], {}, "at least 20 draws"),
        ("mesh_convergence", [[VALID, make_tree(DRAWS.where(DRAWS.u < 4))]], {}, "contain NaN"),
        (
            "mesh_convergence",
            [[VALID, make_tree(DRAWS.assign_coords(x=CASE.x + 99))]],
            {},
            "overlap",
        ),
        ("plot_field", [np.ones((4, 5))], {}, "Pass a DataTree"),
        ("plot_field", [VALID], {"coords": {"x": []}}, "'u' has no values"),
        ("plot_field", [VALID], {"num_samples": 2.5}, "num_samples"),
        ("plot_field", [np.nan * DRAWS], {}, "No value of 'u' is finite"),
        ("plot_field", [-abs(DRAWS)], {"log": True}, "log=True"),
        ("plot_map", [FIELD_2D.isel(a=slice(0))], {}, "'v' has no values"),
        ("plot_map", [np.inf * FIELD_2D], {"statistics": ["mean"]}, "No value of 'v' is finite"),
        ("plot_fit", [VALID], {"predicted": PREDICTED, "draws": 0}, "draws"),
        ("plot_fit", [VALID], {"predicted": PREDICTED.values}, "dims chain and draw"),
        ("plot_fit", [VALID], {"predicted": PREDICTED, "noise": 0}, "positive sds"),
        ("plot_fit", [VALID], {"predicted": PREDICTED, "noise": np.ones(3)}, "fit shape"),
        ("plot_fit", [VALID], {"predicted": PREDICTED, "noise": {"z": 1}}, "must give 'y'"),
        ("plot_modes", [VALID], {"modes": np.ones((4, 100))}, "must be a DataArray"),
        ("plot_prior_posterior", [DRAWS], {}, "with 'prior'"),
        ("plot_l_curve", [DRAWS], {}, "least_squares"),
        ("plot_stability", [DRAWS], {}, "well_posedness"),
        ("plot_spectrum", [None], {}, "diagnostics.information"),
        ("plot_filter", [VALID], {}, "no group 'filtered'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments(call, arguments, keywords, message):
    function = getattr(plots if call.startswith("plot") else diagnostics, call)
    with CASE.model, pytest.raises((ValueError, TypeError), match=message):
        function(*arguments, **keywords)
