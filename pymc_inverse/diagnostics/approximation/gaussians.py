"""Moment-matched Gaussians, and a defensive mixture for importance sampling."""

from itertools import compress

import numpy as np

from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.gaussian.estimation import estimate_moments
from pymc_inverse.gaussian.mixture import GaussianMixture, Mixture
from pymc_inverse.gaussian.reference import Reference, build_reference, draw_samples

_MAX_DENSE_SIZE = 16
_MIN_SD = 1e-7


def fit_moment_gaussian(
    points: np.ndarray, budget: SolveBudget, rng: np.random.Generator, correlated: bool = True
) -> Reference:
    """Return the Gaussian with the points' mean and covariance.

    With many unknowns a sample covariance is singular or mostly noise. It is then used only along
    the directions that the data inform, and elsewhere the prior is scaled to the points' mean
    variance.
    """
    prior, (count, size) = budget.problem.prior, points.shape
    mean = points.mean(axis=0)
    if size <= _MAX_DENSE_SIZE:
        sds = np.maximum(points.std(axis=0), _MIN_SD * prior.scale)
        return _build_gaussian(mean, sds, np.eye(size), (points - mean) / sds, 1.0, True)
    eigenpairs = budget.find_informed_axes(points[-1], rng)
    if eigenpairs is None:
        raise ValueError(
            f"max_solves is too low to find the informed directions of {size:,} unknowns. Raise "
            "it, or give the ForwardModel a vjp."
        )
    axes = eigenpairs[1][np.abs(eigenpairs[0]) > 0.05]
    whitened = (points - mean) / prior.scale
    projections, complement_size = whitened @ axes.T, size - len(axes)
    square_sum = (whitened**2).sum() - (projections**2).sum()
    variance = square_sum / (max(count - 1, 1) * complement_size) if complement_size else 1.0
    # Off the axes, shrink the mean toward the prior's by the fraction that is Monte Carlo error.
    offset = (mean - prior.mean) / prior.scale
    offset -= (axes @ offset) @ axes
    shrinkage = min(1, complement_size * variance / count / max(offset @ offset, 1e-300))
    mean -= prior.scale * offset * shrinkage
    sd = max(variance, _MIN_SD**2) ** 0.5
    return _build_gaussian(mean, prior.scale, axes, projections, sd, correlated)


def _build_gaussian(
    mean: np.ndarray,
    scale: np.ndarray,
    axes: np.ndarray,
    projections: np.ndarray,
    base_sd: float,
    correlated: bool,
) -> Reference:
    _, variances, rotation = estimate_moments(projections)
    if not correlated:
        variances, rotation = rotation**2 @ variances, np.eye(len(axes))
    sds = np.sqrt(np.maximum(variances, _MIN_SD**2))
    return build_reference(mean, scale * base_sd, None, rotation.T @ axes, sds / base_sd)


def draw_defensive_sample(
    fits: Mixture, prior: Reference | None, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, GaussianMixture]:
    """Return `count` stratified draws in random order, and the mixture that they follow.

    It has the Gaussians of `fits`, inflated copies of each, and `prior` (Hesterberg 1995).
    """
    # Blend with uniform weights, since a Laplace estimate of a mass can be inaccurate.
    references, weights = fits.references, fits.masses / 2 + 0.5 / len(fits.masses)
    if prior is not None:
        references = [*(x for fit in references for x in _inflate_component(fit)), prior]
        weights = np.append(0.225 * weights.repeat(4), 0.1)
    counts = np.diff(np.round(count * np.cumsum(weights)).astype(int), prepend=0)
    references, counts = list(compress(references, counts)), counts[counts > 0]
    points = np.vstack([draw_samples(x, rng, n) for x, n in zip(references, counts, strict=True)])
    rng.shuffle(points)
    return points, GaussianMixture(references, counts / count)


def _inflate_component(base: Reference) -> list[Reference]:
    """Return `base`, two isotropically inflated copies, and one inflated on its narrowest axes."""
    # In n dimensions, a factor of 1 + 2/√n moves the typical radius by about three of its sds.
    factor = 1 + 2 / np.sqrt(len(base.mean))
    scales, widened = base.direction_scales, base.direction_scales.copy()
    widened[np.argsort(widened)[:4]] *= 2.5
    variants = [(factor, scales), (factor**2, scales), (1.0, widened)]
    return [base] + [
        build_reference(base.mean, k * base.scale, base.bands, base.directions, s)
        for k, s in variants
    ]
