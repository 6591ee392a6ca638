import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_inverse as pmi
from tests.filters.cases import (
    NILE,
    QUIET,
    assert_close,
    assert_evidence,
    build_nile_filter,
    get_log_evidence,
    slow,
)


@slow
def test_fixed_unknown_keeps_particle_diversity():
    counts = np.random.default_rng(0).poisson(40, 300).astype(float)
    counts[::7] = np.nan
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 2, 0.02), observed=pm.Data("d", 0))
        with pytest.raises(ValueError, match=r"not Gaussian\. Use method='particle'"):
            pmi.Filter(method="kalman")
        with pytest.raises(ValueError, match="noise of 'y' is poisson"):
            pmi.Filter(method="ensemble")
        tracker = pmi.Filter(**QUIET)
    tracker.update_series({"d": counts})
    result, exact = tracker.result(), stats.gamma(2 + np.nansum(counts), scale=1 / 257.02)
    assert len(np.unique(result.posterior["rate"])) > 500
    assert_close("particle", result.filtered["rate"][:, -1], exact.mean(), exact.std())


@slow
def test_precise_observations_with_large_process_noise():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=8), 0.02, observed=pm.Data("d", np.zeros(8)))
    transition = lambda state: pm.Normal.dist(0.9 * state["u"], 0.5)
    data = 0.5 * np.random.default_rng(0).standard_normal((4, 8))
    results = []
    for method in ("kalman", "particle"):
        tracker = pmi.Filter(model, method, transition=transition, **QUIET)
        tracker.update_series({"d": data})
        results.append(tracker.result())
    assert_close("particle", results[1].filtered["u"], *results[0].filtered["u"].values)
    assert_evidence("particle", results[1], get_log_evidence(results[0]), 100)


@slow
def test_heavy_tailed_noise_matches_quadrature():
    data, grid = [0.3, 0.1, 4.0, 4.2], np.linspace(-15, 15, 3001)
    density, log_evidence = stats.norm.pdf(grid) * 0.01, 0.0
    for time, value in enumerate(data):
        if time:
            density = 0.01 * stats.laplace.pdf(grid[:, None], np.sin(grid) + grid, 0.5) @ density
        density = density * stats.t.pdf(value, 4, grid, 0.5)
        log_evidence, density = log_evidence + np.log(density.sum()), density / density.sum()
    with pm.Model():
        pm.StudentT("y", 4, mu=pm.Normal("u"), sigma=0.5, observed=pm.Data("d", 0.0))
        transition = lambda s: s["u"] + pt.sin(s["u"]) + pm.Laplace.dist(0, 0.5)
        tracker = pmi.Filter(draws=20_000, transition=transition, **QUIET)
    tracker.update_series({"d": data})
    mean = grid @ density
    moments = tracker.result().filtered["u"][:, -1]
    assert_close("particle", moments, mean, np.sqrt((grid - mean) ** 2 @ density), 1000)
    assert_evidence("particle", tracker.result(), log_evidence, 30)


@slow
def test_unknown_noise_level_with_noisy_state():
    sds = np.linspace(60, 200, 281)
    mean, variance, log_masses = 0 * sds, 1e7 + 0 * sds, stats.lognorm.logpdf(sds, 0.5, scale=100)
    for value in NILE["volume"]:
        log_masses += stats.norm.logpdf(value, mean, np.sqrt(variance + sds**2))
        gain = variance / (variance + sds**2)
        mean, variance = mean + gain * (value - mean), variance * (1 - gain) + 1469.1
    weights = np.exp(log_masses - log_masses.max()) / np.exp(log_masses - log_masses.max()).sum()
    expected_mean = weights @ sds
    expected_sd = np.sqrt(weights @ (sds - expected_mean) ** 2)
    with pm.Model():
        u, noise = pm.Normal("u", 0, np.sqrt(1e7)), pm.LogNormal("noise", np.log(100), 0.5)
        pm.Normal("y", u, noise, observed=pm.Data("d", 0.0))
        with pytest.raises(ValueError, match="noise level of 'y' is unknown"):
            pmi.Filter(method="ensemble")
        walk = lambda state: {"u": pm.Normal.dist(state["u"], np.sqrt(1469.1))}
        tracker = pmi.Filter(draws=4000, transition=walk, **QUIET)
    tracker.update_series({"d": NILE["volume"]})
    result = tracker.result()
    assert_close("particle", result.filtered["noise"][:, -1], expected_mean, expected_sd, ess=400)
    assert "approximation" not in result.posterior.attrs


@slow
def test_bimodal_fixed_unknown_with_noisy_state():
    """A single Gaussian jitter would merge the modes, and make the sd five times too large."""
    rng, path = np.random.default_rng(0), [0.0]
    for _ in range(99):
        path.append(0.5 * path[-1] + 0.5 * rng.standard_normal())
    data = np.array(path) + 1.2**2 + 0.5 * rng.standard_normal(100)
    grid = np.linspace(0, 5, 2001)
    mean, variance, log_masses = 0 * grid, 1.0, stats.halfnorm.logpdf(grid) + np.log(grid[1])
    for value in data:
        log_masses += stats.norm.logpdf(value, mean + grid**2, np.sqrt(variance + 0.25))
        gain = variance / (variance + 0.25)
        mean, variance = (
            0.5 * (mean + gain * (value - mean - grid**2)),
            variance * (1 - gain) / 4 + 0.25,
        )
    weights = special.softmax(log_masses)
    expected_mean = weights @ grid
    expected_sd = np.sqrt(weights @ (grid - expected_mean) ** 2)
    with pm.Model():
        root = pm.Normal("root")
        pm.Deterministic("size", abs(root))
        pm.Normal("y", pm.Normal("u") + root**2, 0.5, observed=pm.Data("d", 0.0))
        tracker = pmi.Filter(transition=lambda s: {"u": pm.Normal.dist(s["u"] / 2, 0.5)}, **QUIET)
    tracker.update_series({"d": data})
    result = tracker.result()
    assert_close("particle", result.filtered["size"][:, -1], expected_mean, expected_sd, ess=400)
    assert_evidence("particle", result, special.logsumexp(log_masses), 200)
    assert abs((result.posterior["root"] > 0).mean() - 0.5) < 5 * 0.5 / np.sqrt(400)


@slow
def test_extreme_outlier_raises():
    tracker = build_nile_filter("particle")
    tracker.update({"d": 1000.0})
    with pytest.raises(pm.exceptions.SamplingError, match="far from the forecast"):
        tracker.update({"d": 20_000.0})
    assert tracker.result().filtered.sizes["time"] == 1
