from functools import partial

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy.stats import truncnorm

import pymc_inverse as pmi
from pymc_inverse.diagnostics import approximation_error, swap_prior
from pymc_inverse.diagnostics.approximation import pooling
from pymc_inverse.exploration.stage import ExplorationOptions
from pymc_inverse.gaussian.reference import unwhiten
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.model.stored_reference import read_reference
from tests.diagnostics import cases
from tests.support import compute_linear_posterior, mark_slow_except


def assert_distance(error, expected, atol=0.0):
    assert error["reliable"], error.attrs["note"]
    assert error["mcse"] < 0.02
    assert abs(error["hellinger"] - expected) < 5 * error["mcse"] + atol


def get_laplace_moments(fit, model):
    reference = read_reference(fit, FullModel(model).layout)
    factor = unwhiten(reference, np.eye(2))
    return reference.mean, factor.T @ factor


def test_exact_fit_has_zero_distance(tmp_path):
    case = cases.LinearCase()
    with case.model:
        error = approximation_error(pmi.laplace(10, random_seed=0))
    assert error["hellinger"] < 1e-5 and error["reliable"] and error["pareto_k"] < 0.7
    np.testing.assert_allclose(error["mean_shift"]["u"], 0, atol=1e-4)
    np.testing.assert_allclose(error["sd_ratio"]["u"], 1, atol=1e-4)
    np.testing.assert_array_equal(error["sd_ratio"]["x"], case.x)
    error.to_netcdf(tmp_path / "error.nc")
    assert xr.load_datatree(tmp_path / "error.nc")["hellinger"] == error["hellinger"]


@pytest.mark.parametrize(
    "change", [{"width": 1.05}, {"noise": 0.2}, {"noise": 0.01}, {"noise": 1.0}]
)
@pytest.mark.parametrize("by_laplace", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_coarse_linear_model_matches_closed_form(change, by_laplace):
    true, coarse = cases.LinearCase(), cases.LinearCase(**change)
    idata = (
        pmi.laplace(4000, model=coarse.model, random_seed=0) if by_laplace else coarse.draw_result()
    )
    error = approximation_error(idata, approximate_model=coarse.model, model=true.model)
    assert_distance(
        error,
        cases.compute_gaussian_hellinger((true.mean, true.cov), (coarse.mean, coarse.cov)),
        1e-3,
    )
    sd, coarse_sd = np.sqrt(np.diag(true.cov)), np.sqrt(np.diag(coarse.cov))
    noise = 5 * np.sqrt(1 / float(error["ess"]) + (coarse_sd / sd) ** 2 / 4000)
    assert np.all(
        abs(error["mean_shift"]["u"] - (coarse.mean - true.mean) / sd)
        < noise * (1 + abs(error["mean_shift"]["u"]))
    )
    assert np.all(abs(error["sd_ratio"]["u"] * sd / coarse_sd - 1) < noise)
    assert np.all(abs(error.posterior["u"].mean(["chain", "draw"]) - true.mean) < 1.5 * noise * sd)


@pytest.mark.parametrize(
    "make",
    mark_slow_except(
        [cases.make_banana_case, cases.make_saturating_case, cases.make_bimodal_case],
        quick=[cases.make_banana_case],
    ),
)
@pytest.mark.parametrize("with_posterior", [False, True])
def test_laplace_fit_matches_quadrature(make, with_posterior):
    case = make()
    fit = pmi.laplace(10, model=case.model, random_seed=0)
    mean, cov = get_laplace_moments(fit, case.model)
    case.solve_count, posterior = 0, case.draw_result() if with_posterior else "auto"
    error = approximation_error(fit, posterior=posterior, model=case.model)
    assert_distance(error, case.compute_distance(case.discretize_gaussian(mean, cov)))
    assert error.attrs["solves"] == case.solve_count <= 50_000
    sd = np.sqrt(np.diag(case.cov))
    noise = 5 * np.sqrt(2 / float(error["ess"]))
    np.testing.assert_allclose(error["mean_shift"]["u"], (mean - case.mean) / sd, atol=noise)
    np.testing.assert_allclose(error["sd_ratio"]["u"], np.sqrt(np.diag(cov)) / sd, rtol=noise)


def test_failed_solves_have_zero_weight():
    case = cases.QuadratureCase(lambda u: np.where(u[0] < 0.5, u, np.nan), [0.0, 0.0], 1.0)
    error = approximation_error(pmi.laplace(10, model=case.model, random_seed=0), model=case.model)
    assert_distance(
        error,
        case.compute_distance(case.discretize_gaussian(np.zeros(2), np.eye(2) / 2)),
        atol=0.003,
    )
    assert error.posterior["u"][..., 0].max() < 0.5


@pytest.mark.parametrize("shrink", [0.7, 0.3, 1e-3, 0.0])
def test_underdispersed_ensemble_distance(shrink):
    case = cases.make_saturating_case()
    rows = case.mean + shrink * (case.draw_rows(200) - case.mean)
    error = approximation_error(cases.make_result(u=rows), model=case.model)
    if shrink < 0.1:
        assert error["hellinger"] > 0.99
    else:
        assert_distance(
            error,
            case.compute_distance(case.discretize_gaussian(rows.mean(axis=0), np.cov(rows.T))),
        )
    np.testing.assert_allclose(error["sd_ratio"]["u"], shrink, rtol=0.3, atol=1e-9)


def test_field_ensemble_distance_is_robust_to_sampling_error():
    case = cases.LinearCase()
    distances = [
        approximation_error(case.draw_result(count, shrink=shrink), model=case.model)["hellinger"]
        for count, shrink in [(1000, 1.0), (1000, 0.8), (4, 1.0)]
    ]
    narrow = cases.compute_gaussian_hellinger((case.mean, case.cov), (case.mean, 0.64 * case.cov))
    assert distances[0] < 0.1 and abs(distances[1] - narrow) < 0.05 and distances[2] > 0.99


def test_incomplete_mode_search_gives_nan_distance():
    case = cases.make_bimodal_case()
    fit = pmi.laplace(10, model=case.model, random_seed=0)
    case.solve_count = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "_EXPLORATION_FRACTION", 5e-4)
        error = approximation_error(fit, model=case.model)
    assert np.isnan(error["hellinger"]) and not error["reliable"]
    assert "posterior" not in error.children and "max_solves" in error.attrs["note"]
    assert error["mean_shift"]["u"].isnull().all()


@pytest.mark.slow
def test_swap_prior_finds_mass_outside_old_support():
    def build_model(upper):
        with pm.Model() as model:
            pm.Normal("y", pm.Uniform("u", 0, upper), 1, observed=2.0)
        return model

    old, new = (truncnorm(-2, upper - 2, 2) for upper in (1.0, 6.0))
    distance = np.sqrt(1 - np.sqrt(new.cdf(1)))
    for (first, upper), (second, other) in [((old, 1.0), (new, 6.0)), ((new, 6.0), (old, 1.0))]:
        idata = cases.make_result(u=first.rvs(4000, random_state=0))
        swapped = swap_prior(idata, build_model(other), model=build_model(upper))
        assert_distance(swapped, distance)
        assert abs(swapped.posterior["u"].mean() - second.mean()) < 5 * second.std() / 500**0.5


def test_bad_input():
    case, plane = cases.LinearCase(), cases.make_banana_case()
    with case.model:
        fit = pmi.laplace(100)
        for call, message in [
            (lambda: approximation_error(fit, draws=10), "draws must be"),
            (lambda: approximation_error(fit, posterior="yes"), "posterior must be"),
            (lambda: approximation_error(plane.draw_result()), "has shape"),
            (
                lambda: approximation_error(plane.draw_result(), approximate_model=plane.model),
                "same names",
            ),
            (
                lambda: approximation_error(fit, posterior=pmi.laplace(100, model=plane.model)),
                "other values|shape",
            ),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        with pytest.raises(TypeError, match="DataTree"):
            approximation_error(fit.posterior["u"])


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1600, 50_000])
def test_degenerate_weights_sample_black_box_within_max_solves(limit, monkeypatch):
    # Without tempering, the mixture is the Gaussian at the mode, which misses the curved ridge.
    monkeypatch.setattr(
        pooling, "ExplorationOptions", partial(ExplorationOptions, use_tempering=False)
    )
    case = cases.QuadratureCase(lambda u: np.array([u[1] + u[0] ** 2, 0 * u[0]]), [0.4, 0.0], 0.15)
    fit = pmi.laplace(10, model=case.model, random_seed=0)
    distance = case.compute_distance(
        case.discretize_gaussian(*get_laplace_moments(fit, case.model))
    )
    case.solve_count = 0
    error = approximation_error(fit, draws=400, max_solves=limit, model=case.model)
    assert error.attrs["solves"] == case.solve_count <= limit
    assert error["lower_bound"] < distance
    if limit < 50_000:
        assert np.isnan(error["hellinger"]) and not error["reliable"]
    else:
        assert error.attrs["pooled_with"] == "the posterior"
        assert abs(error["hellinger"] - distance) < 5 * error["mcse"] < 0.15


@pytest.mark.slow
def test_black_box_field_with_default_options():
    x = np.linspace(0, 1, 200)
    solve = lambda u: np.cumsum(np.exp(u))[19::20] / 200
    with pm.Model():
        u = pmi.GaussianField("u", x, pm.gp.cov.Matern32(1, 0.2), dims="x")
        pm.Normal("y", pmi.ForwardModel(solve, shape=(10,))(u), 0.02, observed=solve(np.sin(6 * x)))
        fit = pmi.laplace(10, random_seed=0)
        error = approximation_error(fit)
        reference = approximation_error(
            fit, posterior=pmi.sample(quiet=True, cores=1, random_seed=0)
        )
    assert error.attrs["solves"] <= 50_000
    assert_distance(error, reference["hellinger"], atol=5 * reference["mcse"])


@pytest.mark.slow
def test_missed_mode_distance_20d():
    with pmi.problems.two_modes(size=20):
        error = approximation_error(pmi.laplace(10, random_seed=0, initvals={"u": np.ones(20)}))
    assert_distance(error, np.sqrt(1 - 0.7**0.5))


@pytest.mark.slow
def test_degenerate_weights_fall_back_to_posterior_draws():
    with pmi.problems.photon_counts(size=64, brightness=1.0):
        fit = pmi.laplace(10, random_seed=0)
        reference = approximation_error(
            fit, posterior=pmi.sample(quiet=True, cores=1, random_seed=0)
        )
        error = approximation_error(fit)
    assert_distance(error, reference["hellinger"], atol=5 * reference["mcse"])
    with pmi.problems.hierarchical(size=32):
        idata = pmi.sample(quiet=True, cores=1, random_seed=0)
        del idata["observed_data"]
        unreliable = approximation_error(idata, posterior="never")
        error = approximation_error(idata)
    assert not unreliable["reliable"] and not unreliable["hellinger"] < 0.9
    assert error["reliable"] and error.attrs["pooled_with"] == "the posterior"
    assert error["hellinger"] > unreliable["lower_bound"] - 0.1


@pytest.mark.slow
def test_swap_of_field_kernel_gives_moments_and_nan_distance():
    x, matrix, data = np.linspace(0, 1, 8), np.eye(8)[::3], np.array([1.0, 0.0, -1.0])
    kernels = [pm.gp.cov.Matern12(1, length) for length in (0.3, 0.4)]

    def build_model(kernel):
        with pm.Model() as model:
            pm.Normal("y", matrix @ pmi.GaussianField("u", x, kernel, dims="x"), 0.5, observed=data)
        return model

    old, new = map(build_model, kernels)
    swapped = swap_prior(pmi.sample(model=old, quiet=True, random_seed=0), new, model=old)
    mean, cov = compute_linear_posterior(0 * x, kernels[1](x[:, None]).eval(), matrix, 0.5, data)
    assert np.isnan(swapped["hellinger"]) and "'u'" in swapped.attrs["note"]
    errors = (swapped.posterior["u"].mean(["chain", "draw"]) - mean) / np.sqrt(np.diag(cov))
    assert abs(errors).max() < 5 / 1000**0.5
