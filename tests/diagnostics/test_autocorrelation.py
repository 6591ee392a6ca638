import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import signal, stats

import pymc_inverse as pmi
from pymc_inverse.diagnostics.autocorrelation import AutocorrelationTest
from tests.diagnostics import cases
from tests.support import compute_linear_posterior


def simulate_ar1(rng, rho, shape):
    noise = rng.standard_normal(shape)
    noise[1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=0)


def draw_level(data, variance_factor=1.0):
    """Return posterior draws of a Normal(0, 1) level under unit noise."""
    precision = 1 + np.isfinite(data).sum() / variance_factor
    mean = np.nansum(data) / variance_factor / precision
    return np.random.default_rng(1).normal(mean, precision**-0.5, 2000)


def get_check(report, name="autocorrelation"):
    return {key: value.item() for key, value in report.sel(check=name).items()}


def run_autocorrelation_test(residuals, **coords):
    with pm.Model(coords=coords) as model:
        pm.Normal("y", observed=np.zeros(residuals.shape), dims=list(coords) or None)
    test = AutocorrelationTest(model, {"y": np.isnan(residuals)})
    test.add_draws({"y": residuals[None]})
    return test.get_most_significant()


@pytest.mark.parametrize(("rho", "expected"), [(0.0, "ok"), (0.7, "problem")])
def test_correlated_noise_of_the_stated_sd_is_reported(rho, expected):
    data = simulate_ar1(np.random.default_rng(0), rho, 100)
    with pm.Model():
        pm.Normal("y", pm.Normal("u"), 1, observed=data)
        report = pmi.diagnose(cases.make_result(u=draw_level(data)))
    assert get_check(report)["status"] == expected
    assert get_check(report, "fit")["status"] == "ok"
    assert abs(get_check(report)["value"] - rho) < 0.3


def test_each_axis_is_tested_in_the_order_of_its_coords():
    rng = np.random.default_rng(0)
    residuals, order = simulate_ar1(rng, 0.6, (80, 5)), rng.permutation(80)
    times = pd.date_range("2020", periods=80, tz="UTC")
    worst = run_autocorrelation_test(residuals[order].T, site=range(5), time=times[order])
    assert (worst.axis, worst.lag) == ("'time'", 1) and worst.p_value < 1e-10
    assert run_autocorrelation_test(residuals[:, 0], site=[f"site {k}" for k in range(80)]) is None


def test_missing_values_are_skipped():
    residuals = simulate_ar1(np.random.default_rng(0), 0.95, 500)
    residuals[np.arange(500) % 5 > 0] = np.nan
    worst = run_autocorrelation_test(residuals)
    assert worst.value == pytest.approx(0.95**5, abs=0.25) and worst.p_value < 1e-6


def test_period_four_is_detected_at_lag_two():
    worst = run_autocorrelation_test(np.cos(np.pi / 2 * np.arange(60)))
    assert worst.lag == 2 and worst.p_value < 1e-6


@pytest.mark.parametrize("shape", [(12,), (200,), (30, 4, 2)])
def test_p_values_are_conservative_under_independence(shape):
    rng, count, level = np.random.default_rng(0), 2000, 0.02
    model, rejection_count = pm.Model(), 0
    for residuals in rng.standard_normal((count, 1, *shape)):
        test = AutocorrelationTest(model, {"y": np.zeros(shape, bool)})
        test.add_draws({"y": residuals})
        rejection_count += test.get_most_significant().p_value < level
    assert rejection_count <= stats.binom.ppf(0.999, count, level)


@pytest.mark.slow
@pytest.mark.parametrize(("modeled_rho", "expected"), [(0.8, "ok"), (0.2, "problem")])
def test_likelihood_with_true_correlation_passes(modeled_rho, expected):
    data = simulate_ar1(np.random.default_rng(0), 0.8, 150)
    covariance = modeled_rho ** abs(np.arange(150)[:, None] - np.arange(150))
    with pm.Model():
        pm.MvNormal("y", pm.Normal("u") * np.ones(150), covariance, observed=data)
        report = pmi.diagnose(pmi.sample(random_seed=0, quiet=True))
    assert get_check(report)["status"] == expected


@pytest.mark.slow
def test_flexible_field_does_not_anticorrelate_residuals():
    rng, size = np.random.default_rng(0), 400
    prior = 0.7 ** abs(np.arange(size)[:, None] - np.arange(size))
    data = simulate_ar1(rng, 0.7, size) + 0.3 * rng.standard_normal(size)
    mean, covariance = compute_linear_posterior(np.zeros(size), prior, np.eye(size), 0.3, data)
    assert (
        run_autocorrelation_test(data - mean).p_value < 1e-6
    )  # as a test at the posterior mean would find
    with pm.Model():
        pm.Normal("y", pm.MvNormal("u", np.zeros(size), prior), 0.3, observed=data)
        report = pmi.diagnose(cases.make_result(u=rng.multivariate_normal(mean, covariance, 1000)))
    assert report["trusted"]


@pytest.mark.slow
def test_imputed_data_are_tested_on_their_original_axes():
    rng = np.random.default_rng(0)
    data = simulate_ar1(rng, 0.7, (60, 7))
    data[rng.random(data.shape) < 0.1] = np.nan
    with pm.Model(coords={"time": range(60), "site": range(7)}), pytest.warns(match="missing"):
        pm.Normal("y", pm.Normal("u"), 1, observed=data, dims=("time", "site"))
        report = pmi.diagnose(pmi.sample(random_seed=0, quiet=True))
    assert get_check(report)["status"] == "problem" and "'time'" in get_check(report)["finding"]


@pytest.mark.slow
def test_missing_term_is_reported_with_unknown_noise_level():
    x = np.linspace(0, 1, 80)
    data = x + 0.3 * np.sin(12 * x) + 0.1 * np.random.default_rng(0).standard_normal(80)
    with pm.Model():
        pm.Normal("y", pm.Normal("slope") * x, pm.HalfNormal("sd"), observed=data)
        report = pmi.diagnose(pmi.sample(random_seed=0, quiet=True, cores=1))
    assert report["check"].values[report["status"] == "problem"].tolist() == ["autocorrelation"]
