from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import wind
from pymc_inverse.wind.swath import read_cells

PRIOR = wind.Prior(sd=2.0, length=70, divergent=0.3, nugget=0.6)


def compute_covariance(swath, prior):
    whitener = prior.on(read_cells(swath).layout, None).whitener.toarray()
    return np.linalg.inv(whitener.T @ whitener)


def test_covariances_along_and_across_the_separation():
    swath = wind.simulate(rows=2, cells=[1], random_seed=0)
    swath["lat"].values[:, 0], swath["lon"].values[:, 0] = [0, 0.5], 20
    q = 6371 * np.radians(0.5) / 70
    f, g = (1 + q) * np.exp(-q), (1 + q - q**2) * np.exp(-q)
    covariance = compute_covariance(swath, PRIOR)
    np.testing.assert_allclose(covariance[:2, :2], 4.36 * np.eye(2), atol=1e-12)
    across, along = 4 * (0.7 * g + 0.3 * f), 4 * (0.7 * f + 0.3 * g)
    np.testing.assert_allclose(covariance[:2, 2:], np.diag([across, along]), atol=1e-3)


def test_vecchia_approximation_has_small_kl_divergence():
    swath = wind.simulate(rows=6, cells=range(1, 9), random_seed=0)
    exact, markov = (compute_covariance(swath, replace(PRIOR, neighbours=m)) for m in (48, 12))
    ratios = np.linalg.eigvals(np.linalg.solve(markov, exact)).real
    assert (ratios - 1 - np.log(ratios)).sum() / 2 < 0.05 * 48  # nats of KL divergence a cell


@pytest.mark.parametrize("start", [(0, 178.0), (87.5, 0.0), (-89, -179)])
def test_covariance_independent_of_location(start):
    full, layout = replace(PRIOR, neighbours=30), {"rows": 6, "cells": range(1, 6), "heading": 300}
    expected, actual = (
        compute_covariance(wind.simulate(start=s, **layout), full) for s in ((10, 0), start)
    )
    np.testing.assert_allclose(np.linalg.eigvalsh(actual), np.linalg.eigvalsh(expected), rtol=1e-6)


def test_precision_bandwidth_independent_of_row_count():
    whitener = PRIOR.on(
        read_cells(wind.simulate(instrument="ascat", rows=30)).layout, None
    ).whitener
    row, column = whitener.tocoo().coords
    assert (row - column).max() <= 2 * 21 * 6 + 1
    assert whitener.nnz <= 30 * 42 * 13 * 4


@pytest.mark.slow
def test_fit_recovers_scales():
    truth = replace(PRIOR, mean=(6.0, -3.0))
    scenes = [wind.simulate(rows=16, prior=truth, forecast=False, random_seed=s) for s in range(4)]
    fitted = wind.Prior.fit(xr.concat(scenes, "time"))
    # The sds of the estimates' logarithms over ten other seeds.
    for name, sd in {"sd": 0.05, "length": 0.06, "divergent": 0.09, "nugget": 0.02}.items():
        assert abs(np.log(getattr(fitted, name) / getattr(truth, name))) < 4 * sd
    np.testing.assert_allclose(fitted.mean, truth.mean, atol=4 * 0.5)


def test_fit_uses_departure_from_forecast():
    swath = wind.simulate(rows=10, prior=PRIOR, forecast=False, random_seed=0)
    trend = 10 * swath["row"] + 0 * swath["u"] - 50
    shifted = swath.assign(u=swath["u"] + trend, u_background=trend, v_background=0 * trend)
    unshifted = swath.assign(u_background=0 * trend, v_background=0 * trend)
    assert wind.Prior.fit(shifted).sd == pytest.approx(wind.Prior.fit([unshifted]).sd, rel=1e-2)
    with pytest.raises(ValueError, match="all with a forecast or all without"):
        wind.Prior.fit([swath, shifted])
