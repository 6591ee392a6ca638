"""What the package assumes of ArviZ's array interface and plotting helpers."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from arviz_plots.plot_collection import process_facet_dims
from arviz_plots.plots.utils import get_group, process_group_variables_coords
from arviz_stats.base import array_stats, dataarray_stats
from scipy.special import softmax

DRAWS = np.random.default_rng(0).standard_normal((2, 200, 3))
DATA = xr.Dataset({"u": (("chain", "draw", "x"), DRAWS)})


def test_psislw_negates_its_input_and_normalizes():
    """smc/weights.py passes the negated log weights."""
    log = DRAWS.ravel() / 2
    smoothed, shape = array_stats.psislw(-log)
    assert np.exp(smoothed).sum() == pytest.approx(1) and shape < 0.7
    np.testing.assert_allclose(np.exp(smoothed[log < 0]), softmax(log)[log < 0], rtol=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [("rhat", {}), ("ess", {}), ("mcse", {})]
    + [("ess", {"method": method}) for method in ("mean", "sd", "identity")],
)
def test_chain_and_draw_axes_are_positional(name, options):
    """diagnostics/ and plots/ skip xarray, and must get the same numbers."""
    actual = getattr(array_stats, name)(DRAWS, 0, 1, **options)
    np.testing.assert_allclose(actual, getattr(az, name)(DATA, **options)["u"])


def test_array_power_scaling_matches_psense():
    """diagnostics/prior_influence.py computes the weights once for many variables."""
    density, powers = -(DRAWS[..., 0] ** 2) / 2, (0.99, 1.01)
    prior = xr.Dataset({"u": (("chain", "draw"), density)})
    weights = [np.exp(dataarray_stats.power_scale_lw(prior["u"], x)[0].values) for x in powers]
    tree = xr.DataTree.from_dict({"posterior": DATA.isel(x=0), "log_prior": prior})
    actual = array_stats.power_scale_sense(DRAWS[..., 0], *weights, *powers)
    assert actual == pytest.approx(az.psense(tree, alphas=powers)["u"].item())


def test_plotting_helpers_select_variables_and_count_facets():
    """plots/selection.py and canvas.py choose variables and count panels as ArviZ does."""
    data = DATA.assign(v=DATA["u"])
    assert (
        get_group(xr.DataTree.from_dict({"posterior": data}), "prior", allow_missing=True) is None
    )
    assert list(process_group_variables_coords(data, "posterior", ["~u"], None, None)) == ["v"]
    assert process_facet_dims(data, ["__variable__", "x"])[0] == 6
