import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import optimize, stats

import pymc_inverse as pmi
from pymc_inverse.gaussian.reference import build_reference, unwhiten
from pymc_inverse.optimize.banded import compute_banded_variances
from tests.real_data.test_nile import SMOOTHER
from tests.support import assert_moments, compute_linear_posterior, sample_step

rng = np.random.default_rng(0)
MATRIX, DATA = rng.normal(size=(7, 80)), rng.normal(size=7)
PRIOR = np.full(80, 0.3), 4 * np.eye(80)


def build_linear_model(forward=lambda u: MATRIX @ u):
    with pm.Model() as model:
        u = pm.Normal("u", 0.3, 2, shape=80)
        pm.Deterministic("total", u.sum())
        pm.Normal("y", forward(u), 0.01, observed=DATA)
    return model


@pytest.mark.parametrize(
    ("form", "black_box"), [("dense", False), ("low_rank", False), ("auto", True)]
)
def test_exact_for_linear_gaussian_model(form, black_box):
    model = (
        build_linear_model(pmi.ForwardModel(MATRIX.dot, 7)) if black_box else build_linear_model()
    )
    fit = pmi.laplace(2000, form=form, model=model, random_seed=0)
    mean, cov = compute_linear_posterior(*PRIOR, MATRIX, 0.01, DATA)
    marginal = stats.multivariate_normal(
        MATRIX @ PRIOR[0], 4 * MATRIX @ MATRIX.T + 1e-4 * np.eye(7)
    )
    np.testing.assert_allclose(fit["mode"]["u"], mean, atol=1e-6)
    np.testing.assert_allclose(fit["sd"]["u"], np.sqrt(np.diag(cov)), rtol=1e-6)
    np.testing.assert_allclose(fit["sd"]["total"], np.sqrt(cov.sum()), rtol=1e-6)
    evidence = fit.sample_stats["log_marginal_likelihood"]
    np.testing.assert_allclose(evidence, marginal.logpdf(DATA), atol=1e-5)
    assert_moments(fit.posterior["u"], mean, np.diag(cov))


@pytest.mark.parametrize("form", ["auto", "banded"])
def test_nile_matches_kalman_smoother_and_likelihood(form):
    fit = pmi.laplace(10, form=form, model=pmi.problems.nile())
    np.testing.assert_allclose(fit["mode"]["level"], SMOOTHER["smoothed_mean"], rtol=1e-7)
    np.testing.assert_allclose(fit["sd"]["level"] ** 2, SMOOTHER["smoothed_var"], rtol=1e-6)
    assert fit.sample_stats["log_marginal_likelihood"].item() == pytest.approx(
        -641.585578, abs=1e-5
    )
    assert fit["reference"].sizes.get("band") == (1 if form == "banded" else None)


@pytest.mark.slow
def test_long_markov_chain_uses_banded_form():
    size = 100_000
    with pm.Model():
        u = pm.GaussianRandomWalk("u", init_dist=pm.Normal.dist(), shape=size)
        pm.Normal("y", u, 1, observed=np.zeros(size))
        fit = pmi.laplace(2)
    assert fit["sd"]["u"][size // 2] ** 2 == pytest.approx(1 / np.sqrt(5), rel=1e-6)


def test_banded_variances_match_the_dense_inverse():
    reference = build_reference(np.zeros(9), rng.lognormal(size=9), rng.normal(size=(9, 3)))
    expected = (unwhiten(reference, np.eye(9)) ** 2).sum(axis=0)
    np.testing.assert_allclose(compute_banded_variances(reference.scale, reference.bands), expected)


@pytest.mark.parametrize("black_box", [False, True])
def test_count_data(black_box):
    with pm.Model():
        u = pm.Normal("u", shape=2)
        scaled = pmi.ForwardModel(lambda u: 2 * u, 2)(u) if black_box else 2 * u
        pm.Poisson("y", pm.math.exp(scaled), observed=[0, 9])
        fit = pmi.laplace(10, random_seed=0)
    mode = optimize.fsolve(lambda u: 2 * (np.array([0, 9]) - np.exp(2 * u)) - u, [0.0, 1.0])
    sd = (1 + 4 * np.exp(2 * mode)) ** -0.5
    np.testing.assert_allclose(fit["mode"]["u"], mode, atol=1e-3 * sd.min())
    np.testing.assert_allclose(fit["sd"]["u"], sd, rtol=1e-3)


def test_saved_fit_is_usable_as_step_reference(tmp_path):
    with build_linear_model():
        pmi.laplace(10).to_zarr(tmp_path / "fit", consolidated=False)
        fit = xr.open_datatree(tmp_path / "fit", engine="zarr", consolidated=False)
        idata = sample_step(pmi.PCN(reference=fit), draws=200, tune=50)
    assert idata.sample_stats["accepted"].mean() > 0.99
    with pmi.problems.nile(), pytest.raises(ValueError, match=r"fitted to the variables.*level"):
        pmi.PCN(reference=fit)


@pytest.mark.slow
def test_unbounded_density_raises():
    with pm.Model(), pytest.raises(ValueError, match="No mode"):
        pm.Normal("y", pm.Normal("u", shape=3), pm.HalfNormal("noise"), observed=[0.1, 0.2, 0.3])
        pmi.laplace(random_seed=0)
