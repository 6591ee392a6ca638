"""The diagnostics add a stochastic solver's covariance to the data's."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from tests.support import compute_linear_posterior, mark_slow_except

MATRIX = np.random.default_rng(0).normal(0, 0.5, (12, 3))
NOISE_SD = 0.1
SOLVER_FACTOR = 0.2 * np.eye(12) + 0.02
COVARIANCE = NOISE_SD**2 * np.eye(12) + SOLVER_FACTOR @ SOLVER_FACTOR.T
WHITENING = np.linalg.inv(np.linalg.cholesky(COVARIANCE))
DATA = MATRIX @ [0.5, -1, 1] + np.linalg.solve(WHITENING, np.random.default_rng(1).normal(size=12))
EIGENVALUES = np.linalg.svdvals(WHITENING @ MATRIX) ** 2
SEEDS = mark_slow_except(range(10), quick=[0])
# A variance from 1,024 solves has a relative sd of 0.044.
TOLERANCE = 4 * np.sqrt(2 / 1024)


def build_case(seed, family=pm.Normal):
    """Return the model, and exact draws of its posterior for Gaussian noise."""
    rng = np.random.default_rng(seed)
    solver = pmi.ForwardModel(lambda u: MATRIX @ u + SOLVER_FACTOR @ rng.standard_normal(12), 12)
    with pm.Model() as model:
        family("y", solver(pm.Normal("u", shape=3)), NOISE_SD, observed=DATA)
    moments = compute_linear_posterior(
        np.zeros(3), np.eye(3), WHITENING @ MATRIX, 1.0, WHITENING @ DATA
    )
    draws = rng.multivariate_normal(*moments, (2, 1000))
    posterior = xr.Dataset({"u": (("chain", "draw", "u_dim_0"), draws)})
    return model, xr.DataTree.from_dict({"posterior": posterior})


@pytest.mark.parametrize("seed", SEEDS)
def test_information_matches_the_marginal_model(seed):
    model, idata = build_case(seed)
    result = pmi.diagnostics.information(idata, method="linear", model=model)
    np.testing.assert_allclose(result["signal_to_noise"] ** 2, EIGENVALUES, rtol=TOLERANCE)


@pytest.mark.parametrize("seed", SEEDS)
def test_well_posedness_and_fit_match_the_marginal_model(seed):
    model, idata = build_case(seed)
    expected = DATA @ np.linalg.solve(COVARIANCE + MATRIX @ MATRIX.T, DATA)
    result = pmi.diagnostics.well_posedness(idata, sizes=1.0, model=model)
    assert result["uniqueness"]["rank"] == 3
    assert result["stability"]["least_squares"].item() ** -2 == pytest.approx(
        EIGENVALUES[-1], TOLERANCE
    )
    for test in (result["existence"], pmi.diagnostics.chi_square(idata, model=model)):
        assert test["chi_square"].item() == pytest.approx(expected, TOLERANCE)
    report = pmi.diagnose(idata, model=model)
    assert report["status"].sel(check=["fit", "width"]).values.tolist() == ["ok", "skipped"]


@pytest.mark.slow
def test_non_gaussian_noise_raises():
    model, idata = build_case(0, pm.Laplace)
    with pytest.raises(ValueError, match=r"stochastic.*'y' is not an observed Normal"):
        pmi.diagnostics.information(idata, model=model)
