import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_inverse as pmi
from pymc_inverse import diagnostics
from tests.diagnostics import cases
from tests.support import compute_linear_posterior

assert_allclose = np.testing.assert_allclose


@pytest.mark.parametrize("black_box", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_linear_closed_forms(black_box):
    """The black box uses method="draws", whose Monte Carlo error must not change the result."""
    case = cases.LinearCase(black_box=black_box)
    with case.model:
        kernel = diagnostics.averaging_kernel(case.draw_result(), "u")
        result = diagnostics.information(case.draw_result())
        gain = diagnostics.information_gain(case.draw_result())
    assert result.attrs["method"] == ("draws" if black_box else "linear")
    assert kernel["kernel"].dims == ("x", "x_true")
    assert_allclose(kernel["kernel"], case.kernel, atol=1e-7)
    assert_allclose(kernel["response"], case.kernel.sum(axis=1), atol=1e-7)
    assert_allclose(
        [kernel["degrees_of_freedom"], result["degrees_of_freedom"]], np.trace(case.kernel), 1e-7
    )
    reduction = 1 - np.diag(case.cov) / np.diag(case.prior_cov)
    assert_allclose(
        [kernel["variance_reduction"], result["variance_reduction"]["u"]],
        [reduction] * 2,
        atol=1e-7,
    )
    cells, informed = np.gradient(case.x), np.diag(case.kernel) > 1e-4
    assert_allclose(kernel["resolution"][informed], (cells / np.diag(case.kernel))[informed], 1e-4)
    spread = 12 * ((case.x[:, None] - case.x) ** 2 * case.kernel**2 / cells).sum(axis=1)
    assert_allclose(kernel["spread"], spread / case.kernel.sum(axis=1) ** 2, 1e-5)
    ratio, offset = np.linalg.solve(case.prior_cov, case.cov), case.mean - case.prior_mean
    content = -0.5 * np.linalg.slogdet(ratio)[1]
    assert_allclose(result["information_content"], content, 1e-7)
    divergence = (
        content + (np.trace(ratio) - 20 + offset @ np.linalg.solve(case.prior_cov, offset)) / 2
    )
    assert gain["mcse"] < 0.06
    assert abs(gain["information_gain"] - divergence) < 5 * gain["mcse"] + 1e-6


def test_selected_rows_of_reordered_result():
    case = cases.LinearCase()
    fit = pmi.laplace(100, model=case.model).isel(x=slice(None, None, -1))
    kernel = diagnostics.averaging_kernel(fit, "u", rows={"x": [2.0, 6.5]}, model=case.model)
    nearest = [abs(case.x - x).argmin() for x in (2.0, 6.5)]
    assert_allclose(kernel["x_row"], case.x[nearest])
    assert_allclose(kernel["kernel"], case.kernel[nearest], atol=1e-7)
    assert kernel["diagonal"].notnull().all() and kernel.sizes["x"] == 20


@pytest.mark.parametrize("make", [cases.make_banana_case, cases.make_saturating_case])
def test_skewed_posteriors_match_quadrature(make):
    case, count = make(), 40_000
    with case.model:
        kernel = diagnostics.averaging_kernel(case.draw_result(count), "u")
        linear = diagnostics.averaging_kernel(case.draw_result(count), "u", method="linear")
        case.solve_count = 0
        gain = diagnostics.information_gain(case.draw_result(count))
    # An entry is corrected when it is off by four standard errors, so that is the tolerance.
    offsets = case.grid - case.mean[:, None]
    error = np.sqrt((offsets**2 * case.mass) @ (offsets**2).T / count).max()
    assert_allclose(kernel["kernel"], np.eye(2) - case.cov, atol=5 * error)
    assert abs(linear["kernel"] - (np.eye(2) - case.cov)).max() > 5 * error
    has_mass = case.mass > 0
    divergence = case.mass[has_mass] @ np.log(case.mass[has_mass] / case.prior[has_mass])
    assert abs(gain["information_gain"] - divergence) < 5 * gain["mcse"] < 0.15
    assert gain.attrs["solves"] == case.solve_count == 4000


def test_linear_well_posedness():
    case, sizes = cases.LinearCase(), np.array([0.1, 1.0, 5.0])
    result = diagnostics.well_posedness(case.draw_result(), sizes=sizes, model=case.model)
    patterns, values, _ = np.linalg.svd(
        case.matrix @ np.linalg.cholesky(case.prior_cov) / case.noise
    )
    stability, uniqueness = result["stability"], result["uniqueness"]
    for size, distance in zip(sizes, stability["hellinger"], strict=True):
        data = case.data + size * case.noise * patterns[:, 0]
        perturbed = compute_linear_posterior(
            case.prior_mean, case.prior_cov, case.matrix, case.noise, data
        )
        assert_allclose(
            distance, cases.compute_gaussian_hellinger((case.mean, case.cov), perturbed), 1e-6
        )
    assert_allclose(stability["lipschitz"], stability["hellinger"][0] / 0.1, 1e-3)
    assert_allclose(stability["least_squares"], sizes / values[-1], 1e-6)
    assert_allclose(stability["posterior_mean"], sizes * (values / (1 + values**2)).max(), 1e-6)
    assert (uniqueness["n_unknowns"], uniqueness["rank"]) == (20, 6)
    assert uniqueness["n_determined"] == (values > 1).sum() and result["existence"]["fits"]
    undetermined = result["undetermined"]["u"].values
    assert np.linalg.norm(undetermined, axis=1).min() > 0.1
    assert_allclose(undetermined @ case.matrix.T, 0, atol=1e-9)


@pytest.mark.slow
def test_nonlinear_stability_matches_quadrature():
    forward = lambda u: np.array([np.exp(u[0]), 0.01 * u[1]])
    case = cases.QuadratureCase(forward, [1.0, 0.0], 0.5)
    result = diagnostics.well_posedness(
        case.draw_result(), sizes=[0.1, 1.0, 50.0], model=case.model
    )
    for size in (0.1, 1.0):
        perturbed = [
            cases.QuadratureCase(forward, [1 + sign * size * 0.5, 0.0], 0.5).mass
            for sign in (-1, 1)
        ]
        assert_allclose(
            result["stability"]["hellinger"].sel(size=size),
            max(map(case.compute_distance, perturbed)),
            5 / 2000**0.5,
        )
    assert np.isnan(result["stability"]["hellinger"].sel(size=50.0))


def test_chi_square_equals_minimum_cost():
    case = cases.LinearCase(noise=0.05)
    test = diagnostics.chi_square(case.draw_result(), draws=4000, model=case.model)
    innovation = case.data - case.matrix @ case.prior_mean
    covariance = case.matrix @ case.prior_cov @ case.matrix.T + case.noise**2 * np.eye(6)
    exact = innovation @ np.linalg.solve(covariance, innovation)
    assert abs(test["chi_square"] - exact) < 5 * 2 * np.sqrt(exact / 4000)
    assert_allclose(test["p_value"], stats.chi2.sf(test["chi_square"], 6))


def test_power_scaling_matches_arviz():
    case = cases.make_saturating_case()
    idata = case.draw_result()
    result = diagnostics.prior_sensitivity(idata, model=case.model)
    idata["log_prior"] = xr.Dataset({"u": -0.5 * idata.posterior["u"] ** 2})
    assert_allclose(result["prior"]["u"], az.psense(idata)["u"], 1e-6)
    assert result["sensitive"]["u"].any() and result["noise"]["u"] < 0.02


def test_mesh_convergence():
    def make_mesh_result(size, offset=0.0, sd=1.0):
        x = np.linspace(0, 1, size) ** 1.2
        idata = cases.make_result(
            u=np.random.default_rng(size).normal(x + offset, sd, (4000, size))
        )
        return (
            idata["posterior"]
            .to_dataset()
            .rename(u_dim_0="x")
            .assign_coords(x=x)
            .pipe(lambda data: xr.DataTree.from_dict({"posterior": data}))
        )

    runs = {
        8: make_mesh_result(8, 1.0),
        16: make_mesh_result(16, sd=2.0),
        32: make_mesh_result(32),
        64: make_mesh_result(64),
    }
    result = diagnostics.mesh_convergence(runs).sel(variable="u")
    assert result["settled"].values.tolist() == [False, False, True]
    assert np.all(abs(result["mean_change"] - [0.5, 0, 0]) < 2 * result["noise"])
    assert np.all(abs(result["sd_change"] - np.log([2, 2, 1])) < result["noise"])
    with pytest.raises(ValueError, match="not positions"):
        diagnostics.mesh_convergence([cases.make_result(u=np.ones((40, n))) for n in (3, 5)])


def test_result_of_other_data_raises():
    case = cases.LinearCase()
    fit = pmi.laplace(100, model=case.model)
    fit["observed_data"]["y"] = fit["observed_data"]["y"] + 1
    with pytest.raises(ValueError, match="'y' has other values"):
        diagnostics.information(fit, model=case.model)
    with pytest.raises(ValueError, match="no draws of the free variable 'u'"):
        diagnostics.information(cases.make_result(v=np.ones(40)), model=case.model)


@pytest.mark.slow
def test_kernel_of_one_of_two_fields_with_correlated_noise_and_a_rectangular_root():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 30)
    matrix, noise = rng.normal(size=(40, 32)), 0.5 ** abs(np.arange(40)[:, None] - np.arange(40))
    kernel = pm.gp.cov.Matern32(1, 0.2)
    with pm.Model():
        u = pmi.GaussianField("u", x, kernel, dims="x", method="fft")
        unknowns = pm.math.concatenate([u, pm.Normal("offset", 1, 2, shape=2)])
        pm.MvNormal("y", matrix @ unknowns, noise, observed=rng.normal(size=40))
        fit = pmi.laplace(10)
        result = diagnostics.averaging_kernel(fit, "u")
    assert fit.posterior["u_white_"].shape[-1] > 30
    prior = np.diag(np.full(32, 4.0))
    prior[:30, :30] = kernel(x[:, None]).eval()
    exact = prior @ matrix.T @ np.linalg.solve(matrix @ prior @ matrix.T + noise, matrix)
    assert_allclose(result["kernel"], exact[:30, :30], atol=1e-5)


@pytest.mark.slow
def test_kernel_is_in_the_users_coordinates():
    matrix, data = np.array([[1.0, 0.5], [0.2, 2.0], [1.0, 1.0]]), np.array([30, 70, 50])
    with pm.Model():
        u = pm.LogNormal("u", 3, 0.5, shape=2)
        pm.Deterministic("total", u.sum())
        pm.Poisson("y", matrix @ u, observed=data)
        fit = pmi.laplace(10)
        result = diagnostics.averaging_kernel(fit, "u")
        with pytest.raises(ValueError, match="not computed from 'total'"):
            diagnostics.averaging_kernel(fit, "total")
        stability = diagnostics.well_posedness(pmi.sample(quiet=True, cores=1, random_seed=0))[
            "stability"
        ]
    mode = fit["mode"]["u"].values
    fisher = matrix.T / (matrix @ mode) @ matrix
    assert_allclose(
        result["kernel"], np.linalg.solve(fisher + np.diag((0.5 * mode) ** -2), fisher), 1e-6
    )
    assert_allclose(stability["lipschitz"], 8**-0.5, 0.1)


@pytest.mark.slow
def test_kernel_with_potential_as_prior():
    case, differences = cases.LinearCase(), np.diff(np.eye(20), axis=0)
    with pm.Model() as model:
        u = pm.Flat("u", shape=20)
        pm.Potential("roughness", -0.5 * ((differences @ u) ** 2).sum())
        pm.Normal("y", case.matrix @ u, case.noise, observed=case.data)
        fit = pmi.laplace(random_seed=0)
    with pytest.raises(ValueError, match="roughness"):
        diagnostics.averaging_kernel(fit, "u", model=model)
    result = diagnostics.averaging_kernel(fit, "u", potentials="prior", model=model)
    fisher = case.matrix.T @ case.matrix / case.noise**2
    assert_allclose(
        result["kernel"], np.linalg.solve(fisher + differences.T @ differences, fisher), atol=1e-3
    )


@pytest.mark.slow
def test_residuals_of_other_families_are_standard_normal():
    rng, size = np.random.default_rng(0), 2000
    with pm.Model():
        u = pm.Normal("u", 1, 1e-6)
        pm.Poisson("count", 2 * u, observed=rng.poisson(2, size))
        pm.Binomial("hits", 5, u / 4, observed=rng.binomial(5, 0.25, size))
        pm.Gamma("time", 2, u, observed=rng.gamma(2, 1, size))
        pm.LogNormal("mass", u, 0.5, observed=rng.lognormal(1, 0.5, size))
        result = diagnostics.residuals(cases.make_result(u=np.ones(4)))
    for name, center in {"count": 2, "hits": 1.25, "time": 2, "mass": np.e}.items():
        assert stats.kstest(result["residual"][name][0, 0], "norm").pvalue > 1e-3
        assert_allclose(result["predicted"][name], center)
