"""The Kalman filter and smoother, against the dense covariance."""

import numpy as np
import pytest
from scipy import stats

from pymc_inverse.ozone.fitting.correlated_noise import TURBULENCE, CorrelatedNoise
from pymc_inverse.ozone.fitting.dilution import Dilution
from tests.ozone.cases import build_dense_covariances

RNG = np.random.default_rng(0)
# Uneven, and with one wavelength twice.
WAVELENGTH = np.sort(np.append(RNG.uniform(250, 690, 38), [500.0, 500.0]))
NOISE = CorrelatedNoise(
    np.array([[0.1, 0.2, 0.05, 0.02, 0.01], [0.003, 0.0, 0.01, 0.0, 0.001]]),
    np.array([8.0, 0.5]),
    WAVELENGTH,
)
WEIGHTS = RNG.uniform(20, 200, (2, 40)) * (RNG.random((2, 40)) > 0.1)
SNR = WEIGHTS * RNG.random((2, 40))


@pytest.mark.parametrize("ray", [0, 1])
def test_filter_and_smoother_match_dense_algebra(ray):
    vectors = np.random.default_rng(1).normal(size=(2, 40, 3))
    blocks = build_dense_covariances(NOISE, ray)
    loadings = np.array([SNR[ray]] * 3 + [WEIGHTS[ray]])
    covariance = np.eye(40) + (loadings[:, None] * blocks * loadings[..., None]).sum(axis=0)
    expected = np.linalg.solve(np.linalg.cholesky(covariance), vectors[ray])
    np.testing.assert_allclose(NOISE.whiten(SNR, WEIGHTS, vectors)[0][ray], expected, atol=1e-10)

    residuals, regressors = vectors[ray, :, -1], vectors[ray, :, :-1]
    expected = np.matvec(blocks, loadings * np.linalg.solve(covariance, residuals))
    means = NOISE.condition(SNR, WEIGHTS, vectors[..., -1])
    np.testing.assert_allclose(means[:, ray], expected, atol=1e-10)

    expected = stats.multivariate_normal.logpdf(
        residuals, cov=covariance + regressors @ regressors.T
    )
    constant = 0.5 - 20 * np.log(2 * np.pi)
    assert NOISE.compute_log_evidence(SNR, WEIGHTS, vectors)[ray] + constant == pytest.approx(
        expected
    )


@pytest.mark.parametrize("ray", [0, 1])
def test_deleted_residuals_match_dense_conditioning(ray):
    rng = np.random.default_rng(4)
    vectors, is_masked = rng.normal(0, 5, (2, 40, 3)), rng.random((2, 40)) < 0.2
    loadings, regressors = np.array([SNR[ray]] * 3 + [WEIGHTS[ray]]), vectors[ray, :, :-1]
    blocks = loadings[:, None] * build_dense_covariances(NOISE, ray) * loadings[..., None]
    covariance, expected = np.eye(40) + blocks.sum(axis=0) + regressors @ regressors.T, []
    for pixel in range(40):
        is_predictor = ~is_masked[ray] & (np.arange(40) != pixel)
        cross = covariance[pixel, is_predictor]
        coefficients = np.linalg.solve(covariance[np.ix_(is_predictor, is_predictor)], cross)
        error = vectors[ray, pixel, -1] - coefficients @ vectors[ray, is_predictor, -1]
        expected.append(error / np.sqrt(covariance[pixel, pixel] - coefficients @ cross))
    actual = NOISE.compute_deleted_residuals(SNR, WEIGHTS, vectors, is_masked)[ray]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_draws_have_dense_covariance():
    count = 4000
    noise = CorrelatedNoise(NOISE.parameters[[0] * count], np.full(count, 8.0), WAVELENGTH)
    draws = noise.draw(np.random.default_rng(2))
    for values, expected in zip(draws, build_dense_covariances(NOISE, 0), strict=True):
        tolerance = 5 * np.sqrt(2 / count) * expected.max()
        np.testing.assert_allclose(values.T @ values / count, expected, atol=tolerance)


@pytest.mark.parametrize("factor", [0.3, 4.0])
def test_estimate_recovers_turbulence_sd(factor):
    rng, wavelength, ray_count = np.random.default_rng(3), np.linspace(250, 690, 500), 10
    dilution = Dilution(np.full(ray_count, 0.8), np.full(ray_count, 1.5), None, None)
    typical = CorrelatedNoise.build_typical(dilution, wavelength, [TURBULENCE])
    truth, snr = typical.scale(np.array([1, 1, factor, 1, 1])), np.full((ray_count, 500), 1000.0)
    residuals = rng.normal(snr * truth.draw(rng).sum(axis=0))
    estimate = typical.estimate(np.full(ray_count, 30.0), snr, snr, residuals[..., None])
    # Each ray spans 140 correlation lengths, so the sd has a relative error of about 2%.
    np.testing.assert_allclose(estimate.parameters[:, 2], truth.parameters[:, 2], rtol=0.1)
