"""Fits a reference to draws, keeping only the statistically significant changes."""

import numpy as np
from scipy import linalg

from pymc_inverse.gaussian.autocorrelation import estimate_ess
from pymc_inverse.gaussian.mixture import get_leading_axes
from pymc_inverse.gaussian.reference import (
    Reference,
    build_reference,
    compute_log_density,
    compute_max_rank,
    pull_back,
    replace_mean,
    rescale_directions,
    unwhiten,
    whiten,
)

MIN_DRAWS, DRAWS_PER_AXIS = 20, 10


def estimate_moments(
    points: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of the rows, and their covariance's eigenvalues and eigenvectors (columns).

    `weights` sum to one. Without them, the covariance has Bessel's correction.
    """
    if weights is None:
        mean, covariance = points.mean(axis=0), np.cov(points.T, ddof=min(len(points) - 1, 1))
    else:
        mean = weights @ points
        covariance = ((points - mean).T * weights) @ (points - mean)
    variances, axes = linalg.eigh(np.atleast_2d(covariance))
    return mean, variances, axes


def match_moments(
    reference: Reference, points: np.ndarray, weights: np.ndarray | None = None, max_rank: int = 0
) -> Reference:
    """Return `reference` updated toward the moments of independent `points`, with shrinkage.

    With too few points to fit every direction, only the `max_rank` most informed are updated.
    """
    weights = np.full(len(points), 1 / len(points)) if weights is None else weights
    count = 1 / (weights @ weights)
    axes = get_leading_axes(reference, max(max_rank or int(count / DRAWS_PER_AXIS), 8))
    if not len(axes):
        return reference
    projected = whiten(reference, points - reference.mean) @ axes.T
    shift, variances, rotation = estimate_moments(projected, weights)
    size, max_factor = len(axes), count / (count + len(axes) + 2)
    # James-Stein factors: a change no larger than its noise is discarded.
    scatter = (variances.sum() ** 2 + variances @ variances) / count
    factor = min(max_factor, 1 - scatter / max(np.sum((variances - 1) ** 2), scatter, 1e-300))
    shift *= max_factor * (1 - min(size / count / max(shift @ shift, 1e-300), 1))
    factors = np.sqrt(1 + factor * (variances - 1))
    fit = rescale_directions(reference, rotation.T @ axes, factors, tolerance=1e-3)
    return replace_mean(fit, reference.mean + unwhiten(reference, shift @ axes))


def refit_from_draws(
    reference: Reference, positions: np.ndarray, log_densities: np.ndarray | None = None
) -> Reference:
    """Set the reference's mean and sds to those of the draws, where they differ significantly.

    A sample's own principal axes exaggerate its extreme variances, so each half of the draws
    selects axes and the other half estimates their variances. `log_densities` give a less noisy
    criterion: a change is rejected if it raises the variance of log(target / reference).
    """
    if len(positions) < MIN_DRAWS:
        return reference
    white = whiten(reference, positions - reference.mean)
    # The data rarely inform directions outside the fit's, which would only add noise.
    is_low_rank = 0 < len(reference.direction_scales) < len(reference.mean) > len(positions) / 10
    basis = reference.directions if is_low_rank else None
    draws = white if basis is None else white @ basis.T
    halves = np.array_split(draws, 2)
    axes, log_variances = [], []
    for training, validation in (halves, halves[::-1]):
        axes.append(compute_principal_axes(training - training.mean(axis=0))[1])
        log_variances.append(_estimate_log_variances(validation @ axes[-1].T) / 2)
    exponents, directions = _sum_rank_one_terms(np.vstack(axes), np.concatenate(log_variances))

    projected = draws @ directions.T
    shift = _estimate_mean(projected) @ directions
    remainder = draws - projected @ directions
    if len(directions) < draws.shape[1]:
        shift += _estimate_mean(remainder) - (directions @ _estimate_mean(remainder)) @ directions
    if basis is not None:
        shift, directions = shift @ basis, directions @ basis
    new = _apply_correction(reference, shift, directions, np.exp(exponents / 2))
    if log_densities is None:
        return new
    fits = [new, replace_mean(reference, new.mean), replace_mean(new, reference.mean), reference]
    errors = [np.var(log_densities - compute_log_density(fit, positions)) for fit in fits]
    # With few unknowns the moments are accurate, and matching them matters more than the shape.
    return new if len(new.mean) <= 4 and errors[-1] > 0.1 else fits[np.argmin(errors)]


def refit_from_scores(reference: Reference, positions: np.ndarray, scores: np.ndarray) -> Reference:
    """Fit the reference to draws and the log density's gradients at them.

    Within the directions where the gradients depart from the reference's, the covariance is the
    geometric mean of the draws' covariance and the inverse of the gradients'. That minimizes the
    Fisher divergence (Seyboldt, Carlson and Carpenter 2026), and is exact for a Gaussian from
    however few draws.
    """
    if len(positions) < MIN_DRAWS:
        return reference
    white, scores = whiten(reference, positions - reference.mean), pull_back(reference, scores)
    shift, mean_score = white.mean(axis=0), scores.mean(axis=0)
    white, scores = white - shift, scores - mean_score
    n_moves = int(np.any(np.diff(positions, axis=0), axis=1).sum())
    variances, basis = compute_principal_axes(white + scores)
    basis = basis[variances > 0.02][: n_moves // 3]
    if not n_moves:
        return reference
    if not len(basis):
        return _apply_correction(reference, shift + mean_score, basis, np.empty(0))
    covariance, score_covariance = (
        (x.T @ x + 1e-8 * np.eye(len(basis))) / len(x) for x in (white @ basis.T, scores @ basis.T)
    )
    root = _compute_matrix_power(score_covariance, 0.5)
    inverse = _compute_matrix_power(score_covariance, -0.5)
    variances, rotation = linalg.eigh(
        inverse @ _compute_matrix_power(root @ covariance @ root, 0.5) @ inverse
    )
    variances, directions = np.clip(variances, 1e-6, 1e4), rotation.T @ basis
    # The mean gradient under the posterior is zero, which makes it a control variate for the mean.
    shift += mean_score + ((directions @ mean_score) * (variances - 1)) @ directions
    return _apply_correction(reference, shift, directions, np.sqrt(variances))


def refit_diagonal_from_scores(
    reference: Reference, positions: np.ndarray, scores: np.ndarray
) -> Reference:
    """Return the diagonal Gaussian of least Fisher divergence, or `reference` for too few moves."""
    sds, score_sds = positions.std(axis=0), scores.std(axis=0)
    if len(positions) < MIN_DRAWS or not sds.all():
        return reference
    # The gradient is constant in a coordinate whose log density is linear over the draws.
    scale = np.sqrt(sds / np.maximum(score_sds, 1e-4 / sds))
    return build_reference(positions.mean(axis=0), scale)


def _apply_correction(
    reference: Reference, shift: np.ndarray, directions: np.ndarray, factors: np.ndarray
) -> Reference:
    size, max_rank = len(shift), compute_max_rank(len(shift))
    limit = size if max_rank == size else max(max_rank - len(reference.direction_scales), 16)
    indices = np.argsort(-np.abs(np.log(factors)))[: limit if limit < size // 4 else None]
    indices = indices[np.abs(np.log(factors[indices])) > 0.02]
    new = rescale_directions(reference, directions[indices], factors[indices], tolerance=0.01)
    return replace_mean(new, reference.mean + unwhiten(reference, shift))


def compute_principal_axes(centered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances of the rows of `centered`, descending, and their axes as rows."""
    is_wide = centered.shape[1] > len(centered)
    gram = centered @ centered.T if is_wide else centered.T @ centered
    squares, vectors = linalg.eigh(gram, driver="evd")
    indices = np.flatnonzero(squares > 1e-10 * squares[-1])[::-1]
    axes = vectors.T[indices]
    if is_wide:
        axes = axes @ centered / np.sqrt(squares[indices, None])
    return squares[indices] / len(centered), axes


def _sum_rank_one_terms(axes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenpairs of the sum of ``value * axis axis'``."""
    axes, values = axes[values != 0], values[values != 0]
    if not len(values):
        return values, axes
    basis, triangle = linalg.qr(axes.T, mode="economic")
    values, vectors = linalg.eigh((triangle * values) @ triangle.T)
    return values, (basis @ vectors).T


def _estimate_log_variances(series: np.ndarray) -> np.ndarray:
    n_effective = estimate_ess(series)
    log_variances = np.log(np.maximum(series.var(axis=0), 1e-300))
    # A chain with a low ESS shows a small variance regardless of the true one.
    log_variances[(log_variances < 0) & (n_effective < 8)] = 0
    return _shrink_estimates(log_variances, 2 / np.maximum(n_effective, 1))


def _estimate_mean(series: np.ndarray) -> np.ndarray:
    variances = np.maximum(series.var(axis=0), 1e-300)
    return _shrink_estimates(series.mean(axis=0), variances / np.maximum(estimate_ess(series), 1))


def _shrink_estimates(estimates: np.ndarray, error_variances: np.ndarray) -> np.ndarray:
    """Shrink `estimates` toward zero, with a threshold that grows with their number."""
    threshold = (1 + np.log(1 + len(estimates))) * error_variances
    return np.asarray(estimates * np.maximum(1 - threshold / np.maximum(estimates**2, 1e-300), 0))


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = linalg.eigh(matrix)
    return np.asarray((vectors * np.maximum(values, 1e-14 * values[-1]) ** exponent) @ vectors.T)
