"""The models and the checks that the filter tests share."""

from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}
parametrize_methods = pytest.mark.parametrize("method", ["kalman", "ensemble", "particle"])
NILE = np.genfromtxt(
    Path(__file__).parents[1] / "real_data" / "nile_kalman_statsmodels.csv",
    delimiter=",",
    names=True,
)
slow = pytest.mark.slow


def build_level_model(sd=1.0, noise=1.0):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 0, sd), noise, observed=pm.Data("d", 0.0))
    return model


def build_nile_filter(method, draws=1000, **options):
    walk = lambda state: pm.Normal.dist(state["u"], np.sqrt(1469.1))
    return pmi.Filter(
        build_level_model(np.sqrt(1e7), np.sqrt(15099)), method, draws, walk, **QUIET | options
    )


def get_log_evidence(result):
    return result.sample_stats["log_marginal_likelihood"].item()


def assert_close(method, moments, mean, sd, ess=1000 / 4):
    """Exact methods must match. For particles, allow five standard errors at the given `ess`."""
    tolerance = 5 / np.sqrt(ess) if method == "particle" else 1e-7
    assert np.max(np.abs(np.asarray(moments[0]) - mean) / sd) < tolerance
    assert np.max(np.abs(np.asarray(moments[1]) / sd - 1)) < tolerance


def assert_evidence(method, result, expected, variance):
    """`variance` bounds that of a particle filter's log likelihood, times its particles."""
    error = np.sqrt(variance / result.posterior.sizes["draw"])
    assert get_log_evidence(result) == pytest.approx(
        expected, abs=5 * error if method == "particle" else 1e-6
    )


def assert_results_equal(first, second):
    for group in first.children:
        xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())
