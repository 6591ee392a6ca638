"""Gaussians fitted to a population."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_inverse.gaussian.estimation import (
    DRAWS_PER_AXIS,
    match_moments,
    refit_from_draws,
    refit_from_scores,
)
from pymc_inverse.gaussian.mixture import GaussianMixture
from pymc_inverse.gaussian.reference import (
    Reference,
    build_reference,
    pull_back,
    replace_mean,
    unwhiten,
    whiten,
)
from pymc_inverse.optimize.newton import Objective, fit_curvature
from pymc_inverse.smc.clusters import split_points

# The total mixture weight of the known modes that contain no particles.
_MISSING_MODE_WEIGHT = 0.3


class FitContext(NamedTuple):
    """Information on the tempered posterior that does not come from the particles."""

    prior: Reference
    objective: Callable[[float], Objective | None]
    modes: Sequence[Reference]  # at inverse temperature 1


def fit_population(
    halves: list[GaussianMixture],
    points: np.ndarray,
    gradients: np.ndarray,
    context: FitContext | None,
    inverse_temperature: float,
    rng: np.random.Generator,
) -> list[GaussianMixture]:
    """Return the clusters of each half of the rows, refitted to the other half."""
    middle, size = len(points) // 2, points.shape[1]
    is_small = size * DRAWS_PER_AXIS <= middle
    # Draws alone cannot find the few informed directions among many; a Jacobian can.
    needs_jacobian = not is_small and not gradients.size
    objective = context.objective(inverse_temperature) if context and needs_jacobian else None

    def fit_cluster(reference: Reference, rows: np.ndarray) -> Reference:
        if gradients.size:
            return _fit_scores(reference, points[rows], gradients[rows])
        if context and objective and objective.has_cheap_curvature:
            reference = _fit_at_mean(objective, context.prior, points[rows], rng)
        return (match_moments if is_small else refit_from_draws)(reference, points[rows])

    fitted, other_halves = [], np.split(np.arange(len(points)), [middle])[::-1]
    for clusters, other in zip(halves, other_halves, strict=True):
        groups = split_points(clusters, points[other])
        references = [fit_cluster(reference, other[rows]) for reference, rows in groups]
        weights = np.array([len(rows) / len(other) for _, rows in groups])
        fitted.append(GaussianMixture(references, weights))
    if context is None:
        return fitted
    return [_add_missing_modes(clusters, context, inverse_temperature) for clusters in fitted]


def _add_missing_modes(
    clusters: GaussianMixture, context: FitContext, inverse_temperature: float
) -> GaussianMixture:
    """Add the known modes that no cluster covers.

    A narrow mode can have negligible mass at a low inverse temperature and dominate at 1. Only
    jumps can then repopulate it.
    """
    size = len(context.prior.mean)
    occupied = [r for r, weight in zip(*clusters, strict=True) if weight > 0.05]
    missing = [
        _temper_mode(mode, context.prior, inverse_temperature)
        for mode in context.modes
        if all(np.sum(whiten(r, mode.mean - r.mean) ** 2) > size + 4 for r in occupied)
    ]
    weights = np.append(clusters.weights, [_MISSING_MODE_WEIGHT / len(missing) for _ in missing])
    return GaussianMixture([*clusters.references, *missing], weights / weights.sum())


def _temper_mode(mode: Reference, prior: Reference, inverse_temperature: float) -> Reference:
    """Return mode^t * prior^(1 - t) at inverse temperature t, for a low-rank update of `prior`."""
    precision = 1 + inverse_temperature * (mode.direction_scales**-2 - 1)
    offset = (mode.mean - prior.mean) / mode.scale
    correction = (mode.directions @ offset) * (mode.direction_scales**-2 / precision - 1)
    shift = inverse_temperature * (offset + correction @ mode.directions)
    mean = prior.mean + mode.scale * shift
    return build_reference(mean, mode.scale, None, mode.directions, precision**-0.5)


def _fit_scores(reference: Reference, points: np.ndarray, scores: np.ndarray) -> Reference:
    stride = max(1, len(points) // (100 + 3 * len(reference.direction_scales)))
    usable = np.flatnonzero(np.isfinite(scores.sum(axis=1)))[::stride]
    if len(usable) < 2:
        return reference
    points, scores = points[usable], scores[usable]
    fit = refit_from_scores(reference, points, scores)
    # If the data inform all coordinates equally, a diagonal fit is better than a low-rank one.
    with np.errstate(all="ignore"):
        scale = np.sqrt(points.std(axis=0) / scores.std(axis=0))
    if not np.all((scale > 0) & (scale < np.inf)):
        return fit
    diagonal = build_reference(points.mean(axis=0) + scale**2 * scores.mean(axis=0), scale)
    forces = [whiten(r, points - r.mean) + pull_back(r, scores) for r in (diagonal, fit)]
    return diagonal if np.sum(forces[0] ** 2) < 0.5 * np.sum(forces[1] ** 2) else fit


def _fit_at_mean(
    objective: Objective, prior: Reference, points: np.ndarray, rng: np.random.Generator
) -> Reference:
    center = points.mean(axis=0)
    fit, _ = fit_curvature(objective, replace_mean(prior, center), rng, 0.1)
    # Outside the informed directions the sample's mean is mostly noise, so it is shrunk.
    remainder = whiten(prior, center - prior.mean)
    remainder -= (fit.directions @ remainder) @ fit.directions
    noise = 2 * len(center) / len(points)
    correction = unwhiten(prior, remainder) * noise / max(remainder @ remainder, noise)
    return replace_mean(fit, center - correction)
