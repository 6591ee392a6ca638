import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.gaussian.eigen import find_leading_eigenpairs
from pymc_inverse.gaussian.estimation import estimate_moments, refit_from_draws, refit_from_scores


def draw_orthonormal(rng, rank, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0][:rank]


@st.composite
def draw_reference(draw):
    size = draw(st.integers(1, 12))
    rank, width = draw(st.integers(0, size)), draw(st.integers(0, size - 1))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    return gaussian.build_reference(
        rng.normal(size=size),
        rng.lognormal(size=size),
        0.3 * rng.normal(size=(size, width)),
        draw_orthonormal(rng, rank, size),
        rng.lognormal(size=rank),
    )


def build_dense_factor(reference):
    size, width = reference.bands.shape
    upper = np.eye(size) + sum(np.diag(reference.bands[: -k - 1, k], k + 1) for k in range(width))
    update = (
        np.eye(size)
        + reference.directions.T * (reference.direction_scales - 1) @ reference.directions
    )
    return np.linalg.solve(upper, reference.scale[:, None] * update)


def compute_covariance(reference):
    return build_dense_factor(reference) @ build_dense_factor(reference).T


@given(draw_reference())
def test_operators_match_the_dense_matrix(reference):
    root, x = (
        build_dense_factor(reference),
        np.random.default_rng(0).normal(size=(3, len(reference.mean))),
    )
    np.testing.assert_allclose(gaussian.unwhiten(reference, x), x @ root.T, atol=1e-9)
    np.testing.assert_allclose(gaussian.unwhiten(reference, x[0]), root @ x[0], atol=1e-9)
    np.testing.assert_allclose(gaussian.pull_back(reference, x), x @ root, atol=1e-9)
    np.testing.assert_allclose(gaussian.whiten(reference, x @ root.T), x, atol=1e-9)
    expected = stats.multivariate_normal.logpdf(x, reference.mean, root @ root.T)
    np.testing.assert_allclose(gaussian.compute_log_density(reference, x), expected, rtol=1e-7)


@given(draw_reference(), st.integers(1, 12))
def test_rescale_directions_matches_dense_product(reference, rank):
    rng = np.random.default_rng(0)
    axes = draw_orthonormal(rng, rank, len(reference.mean))
    factors = rng.lognormal(size=len(axes))
    root = build_dense_factor(reference) @ (np.eye(axes.shape[1]) + axes.T * (factors - 1) @ axes)
    new = gaussian.rescale_directions(reference, axes, factors, tolerance=0)
    np.testing.assert_allclose(compute_covariance(new), root @ root.T, rtol=1e-8, atol=1e-9)


def test_banded_precision():
    lower = np.array([[2.0, 2.5, 3.0, 2.0], [-1.0, 0.5, -0.7, 0.0]])
    precision = np.diag(lower[0]) + np.diag(lower[1, :3], 1) + np.diag(lower[1, :3], -1)
    reference = gaussian.build_from_banded_precision(np.zeros(4), lower)
    np.testing.assert_allclose(compute_covariance(reference), np.linalg.inv(precision))


def test_eigenpair_product_count_scales_with_rank():
    rng, products = np.random.default_rng(0), []
    values, axes = np.geomspace(1e5, 1, 20), draw_orthonormal(rng, 20, 500)

    def multiply(rows):
        products.append(len(rows))
        return (rows @ axes.T * values) @ axes

    eigenvalues, _ = find_leading_eigenpairs(multiply, 500, rng, 0.1, 500)
    np.testing.assert_allclose(np.sort(eigenvalues)[::-1][:20], values, rtol=1e-8)
    assert sum(products) < 100


def test_refit_from_scores_is_exact_for_gaussian():
    rng = np.random.default_rng(0)
    start = gaussian.build_reference(np.zeros(200), np.ones(200))
    truth = gaussian.rescale_directions(
        start, draw_orthonormal(rng, 3, 200), np.array([0.1, 0.5, 3.0])
    )
    truth = gaussian.replace_mean(truth, rng.normal(size=200))
    points = gaussian.draw_samples(truth, rng, 30)
    scores = -np.linalg.solve(compute_covariance(truth), (points - truth.mean).T).T
    fit = refit_from_scores(start, points, scores)
    np.testing.assert_allclose(fit.mean, truth.mean, atol=1e-6)
    np.testing.assert_allclose(compute_covariance(fit), compute_covariance(truth), atol=1e-6)


def test_refit_from_draws_beats_sample_covariance():
    rng = np.random.default_rng(0)
    start = gaussian.build_reference(np.zeros(30), np.ones(30))
    sds = np.array([5.0, 0.1] + [1.0] * 28)
    fit = refit_from_draws(start, rng.normal(size=(600, 30)) * sds)
    errors = np.log(np.linalg.eigvalsh(compute_covariance(fit) / np.outer(sds, sds)))
    sample_errors = np.log(np.linalg.eigvalsh(np.cov(rng.normal(size=(600, 30)).T)))
    assert errors @ errors < sample_errors @ sample_errors
    assert np.sqrt(compute_covariance(fit)[0, 0]) == pytest.approx(5, rel=5 / np.sqrt(1200))


@given(st.integers(1, 6), st.integers(0, 4), st.booleans())
def test_estimated_moments_match_their_definition(count, size, is_weighted):
    rng = np.random.default_rng(count)
    points = rng.normal(3, size=(count, size))
    weights = rng.dirichlet(np.ones(count)) if is_weighted else np.full(count, 1 / count)
    mean, variances, axes = estimate_moments(points, weights if is_weighted else None)
    np.testing.assert_allclose(mean, weights @ points)
    expected = np.einsum("k,ki,kj->ij", weights, points - mean, points - mean)
    expected *= 1 if is_weighted else count / max(count - 1, 1)
    np.testing.assert_allclose((axes * variances) @ axes.T, expected, atol=1e-12)
