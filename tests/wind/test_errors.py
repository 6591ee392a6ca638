"""Calibration errors and correlated model errors: their simulation, estimation and effect."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from pymc_inverse import wind
from pymc_inverse.wind import errors
from pymc_inverse.wind.swath import read_cells
from tests.support import assert_mean, mark_slow_except

OPTIONS = {"tune": 10, "chains": 2, "cores": 1, "progressbar": False, "quiet": True}
# The track points north, so this wind blows along the middle beam, where its two ambiguities
# have almost the same residual.
EASTERLY = wind.Prior(0.5, 215, 0.22, 0.1, mean=(-8.0, 0.0))
RIGHT_HALF = {"instrument": "ascat", "cells": range(22, 43), "forecast": False}


def simulate_easterly(seed, rows=12, **options):
    options = RIGHT_HALF | {"cells": range(28, 43), "start": (5, 160), "heading": 0} | options
    return wind.simulate(rows=rows, prior=EASTERLY, random_seed=seed, **options)


def estimate_errors(swath, **options):
    return wind.ErrorModel(**options).estimate(read_cells(swath), wind.ForwardLikelihood())


def simulate_log_errors(seed, **options):
    grid = wind.simulate(instrument="ascat", rows=13, prior=EASTERLY, random_seed=0)
    perturbed, exact = (
        wind.simulate(grid, instrument="ascat", noise=0, random_seed=seed, **each)["sigma0"].values
        for each in (options, {})
    )
    return np.log(perturbed / exact)


def test_simulated_calibration_has_requested_sd_and_is_constant_along_track():
    log_errors = np.array([simulate_log_errors(seed, calibration_error=0.2) for seed in range(30)])
    assert np.ptp(log_errors, axis=1).max() < 1e-12
    decibels = log_errors[:, 0].reshape(30, 2, 21, 3) / errors.LOG_PER_DECIBEL
    assert_mean((decibels**2).mean(axis=2).reshape(1, -1), 0.2**2, min_ess=50)


def test_simulated_correlated_error_has_requested_covariance():
    log_errors = np.array([simulate_log_errors(seed, correlated_error=0.04) for seed in range(30)])
    for lag in (0, 4, 12):  # rows of 25 km
        products = (
            (log_errors[:, lag:] * log_errors[:, : 13 - lag]).mean(axis=(1, 2)).reshape(1, -1)
        )
        assert_mean(products, 0.04**2 * np.exp(-lag / 4), min_ess=30)


def test_weighted_residuals_match_dense_covariance(monkeypatch):
    monkeypatch.setattr(errors, "_OUTLIER_DEGREES", np.inf)
    rng = np.random.default_rng(0)
    residuals, scales, variances = rng.normal(size=7), *rng.uniform(1, 2, (2, 7))
    design, root, other_root = (rng.normal(size=shape) for shape in ((7, 3), (3, 2), (7, 7)))
    gain_covariance, precision = root @ root.T, other_root @ other_root.T + np.eye(7)
    log_gains, weighted = errors._solve_errors(
        residuals,
        scales,
        sparse.csr_array(design),
        gain_covariance,
        sparse.csr_array(precision),
        variances,
    )
    covariance = np.outer(scales, scales) * np.linalg.inv(precision) + np.diag(variances)
    expected = np.linalg.solve(covariance + design @ gain_covariance @ design.T, residuals)
    np.testing.assert_allclose(weighted, expected)
    np.testing.assert_allclose(log_gains, gain_covariance @ design.T @ expected)


@pytest.mark.parametrize("multiple", [0, 1])
def test_incidence_bias_is_estimated(multiple):
    swath = wind.simulate(rows=100, random_seed=1, **RIGHT_HALF)
    bias = errors._INCIDENCE_BIAS(swath["incidence"].values)
    swath["sigma0"] *= 10 ** (multiple * bias / 10)
    estimated = np.log(estimate_errors(swath).gains) / errors.LOG_PER_DECIBEL
    # The bias has an rms of 0.3 dB.
    assert np.sqrt(np.mean((estimated - multiple * bias.reshape(-1, 3)) ** 2)) < 0.1


@pytest.mark.parametrize("likelihood", ["forward", "inverse"])
@pytest.mark.parametrize("tilt", [0, 1])
def test_reversal_changes_model_density_by_log_odds_only(likelihood, tilt):
    swath = simulate_easterly(0, rows=4, cells=range(22, 27))
    estimate = estimate_errors(swath)
    model = wind.model(
        swath, likelihood=likelihood, prior=replace(wind.WITHOUT_FORECAST, tilt=tilt)
    )
    log_density = model.compile_logp(mode="FAST_COMPILE")
    first, second = (log_density({"wind": values}) for values in estimate.pairs.winds)
    # The log odds fade out in a calm, by 1 / (1 + speed²) or under 2% here.
    tolerance = 0.02 * np.abs(estimate.log_odds).sum()
    assert first - second == pytest.approx(estimate.log_odds.sum(), abs=tolerance)


@pytest.mark.parametrize("seed", mark_slow_except(range(10), [0]))
def test_undecidable_reversal_is_uncertain_and_chains_switch(seed):
    swath = simulate_easterly(seed, calibration_error=0.3, correlated_error=0.04)
    result = wind.retrieve(swath, draws=150, random_seed=seed, **OPTIONS)
    is_easterly = result["posterior"]["u"].mean(("row", "cell")).values < 0
    estimate = estimate_errors(swath)
    log_odds = -(estimate.log_odds * np.sign(estimate.pairs.half_differences[:, 0])).sum()
    assert 0.05 < expit(log_odds) < 0.95
    assert_mean(is_easterly, expit(log_odds), min_ess=100)


@pytest.mark.parametrize("likelihood", mark_slow_except(["forward", "inverse"], []))
def test_decisive_data_select_true_direction(likelihood):
    swath = wind.simulate(
        rows=40, calibration_error=0.2, correlated_error=0.04, random_seed=4, **RIGHT_HALF
    )
    result = wind.retrieve(swath, likelihood=likelihood, draws=60, random_seed=0, **OPTIONS)
    retrieval = result["retrieval"].dataset.isel(ambiguity=0)
    is_aligned = retrieval["u_ambiguity"] * swath["u"] + retrieval["v_ambiguity"] * swath["v"] > 0
    is_confident = retrieval["probability"] >= 0.9
    assert is_confident.mean() > 0.5
    assert is_aligned.where(is_confident).mean() >= 0.9


@pytest.mark.parametrize("beams", [[1], [0, 2], [0, 1, 2, 1]])
@pytest.mark.parametrize("rows", [1, 3])
def test_estimate_accepts_any_beam_count(beams, rows):
    swath = simulate_easterly(0, rows=rows, cells=[30]).isel(beam=beams).drop_vars("beam")
    swath["sigma0"][0, 0, 0] *= -0.01  # as noise subtraction leaves it in a calm
    estimate = estimate_errors(swath)
    assert np.isfinite(estimate.compute_symmetry()).all()
    assert np.isfinite(estimate.gains).all()
    assert estimate.log_odds.any() == (len(beams) >= 3)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_direction_across_a_speed_trough_is_uncertain(is_reversed):
    """The speed falls from 10 to 4.5 m/s along a row. Reversing one side leaves little evidence."""
    grid = simulate_easterly(0, rows=20)
    speed = (4.5 + 1.1 * abs(grid["row"] - 9.5)).clip(max=10) + 0 * grid["u"]
    grid = grid.assign(u=-speed.where((grid["row"] < 10) | (not is_reversed), -speed), v=0 * speed)
    swath = wind.simulate(grid, instrument="ascat", forecast=False, random_seed=0)
    u = wind.retrieve(swath, draws=100, random_seed=0, **OPTIONS)["posterior"]["u"].mean("cell")
    assert 0.1 < (u.isel(row=2) * u.isel(row=17) < 0).mean() < 0.9
    assert (u.isel(row=2) * u.isel(row=6) > 0).all()
    assert estimate_errors(swath, min_trough_depth=1).front_variances.max() < 2**2


def test_speed_that_falls_toward_an_edge_is_not_a_trough():
    grid = simulate_easterly(0, rows=40)  # an edge under 600 km long is filled from its corners
    grid = grid.assign(u=0 * grid["u"] + 0.8 * (24 - grid["cell"]), v=0 * grid["v"])
    swath = wind.simulate(grid, instrument="ascat", forecast=False, noise=0.02, random_seed=0)
    assert estimate_errors(swath).front_variances.max() < 2**2


def test_prior_variance_increases_at_front_only():
    grid = simulate_easterly(0)
    is_north = grid["row"] >= 6
    grid = grid.assign(u=grid["u"].where(~is_north, 3), v=grid["v"].where(~is_north, 9))
    swath = wind.simulate(grid, instrument="ascat", forecast=False, noise=0.02, random_seed=0)
    sds = np.sqrt(estimate_errors(swath).front_variances).reshape(12, -1)
    assert sds[5:7].min() > 8
    assert sds[:4].max() < 1
    assert sds[8:].max() < 1
