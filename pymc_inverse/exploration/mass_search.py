"""The search for posterior mass away from the modes, by tempering from the prior."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import logsumexp

from pymc_inverse.gaussian.eigen import Operator
from pymc_inverse.gaussian.estimation import estimate_moments
from pymc_inverse.gaussian.mixture import GaussianMixture
from pymc_inverse.gaussian.reference import (
    Reference,
    build_from_factor,
    build_reference,
    compute_log_density,
)
from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.newton import Mode
from pymc_inverse.optimize.subspace import Subspace
from pymc_inverse.runtime.window import Window
from pymc_inverse.smc.clusters import split_points
from pymc_inverse.smc.density import DensityTerms
from pymc_inverse.smc.mutation import MutationKernel
from pymc_inverse.smc.tempering import run_tempering
from pymc_inverse.smc.weights import Weights

_PARTICLE_COUNT, _MIN_PARTICLE_COUNT = 192, 64
_MOVE_COUNT_RANGE = (3, 8)
_ESS_FRACTION = 0.3
# A particle is unexplained if its log density differs from the modes' mixture by more than this.
_MAX_LOG_RATIO = 1.5
_MIN_GROUP_SIZE = 2


class MarginalSample(NamedTuple):
    """Equally weighted particles of the posterior's marginal in a subspace."""

    subspace: Subspace
    coordinates: np.ndarray
    log_densities: np.ndarray  # on the slice
    log_evidence: float


class Region(NamedTuple):
    """A Gaussian for particles that the modes do not explain."""

    fit: Mode  # its `log_mass` is the estimate from the particles
    deficit: float  # the nearest mode's log density minus its particles' median
    is_wide: bool  # whether its Gaussian has many times the volume of the mode's


def temper_population(
    evaluate: Operator,
    domain: Domain,
    subspace: Subspace,
    means: np.ndarray,
    window: Window,
    solve_count: float,
    rng: np.random.Generator,
) -> MarginalSample:
    """Temper draws from the prior's Gaussian to the posterior, in about `solve_count` solves.

    `evaluate` returns the log density of each row, and `means` holds the known modes.
    """
    # A flat or conflicting prior can put the modes in its tails, and the base must cover them.
    centers = subspace.project(means)
    base = build_reference(np.zeros(subspace.rank), np.maximum(np.abs(centers).max(axis=0) / 3, 1))
    offsets, log_offset_volume = np.zeros((1, domain.size)), 0.0
    if len(domain.hyperparameters):  # include the field's variance, which penalizes a small scale
        offset, squared_length = subspace.draw_complement(rng)
        offsets, log_offset_volume = np.outer([1, -1], offset), squared_length / 2

    def evaluate_terms(coordinates: np.ndarray, *_: object) -> DensityTerms:
        log_base = compute_log_density(base, coordinates)
        log_ratio = np.full(len(coordinates), -np.inf)
        for rows in domain.split_rows(len(coordinates)):
            points = subspace.lift(coordinates[rows])
            inside = window.contains(points)
            log_ratio[rows[inside]] = np.mean([evaluate(points[inside] + x) for x in offsets], 0)
        no_gradient = np.empty((len(coordinates), 0))
        return DensityTerms(log_base, log_ratio + log_offset_volume - log_base, no_gradient)

    stage_count = 3 + max(subspace.log_shrinkage, 0) / np.sqrt(subspace.rank)
    evaluations_per_stage = solve_count / len(offsets) / stage_count
    count = np.clip(evaluations_per_stage / 6, _MIN_PARTICLE_COUNT, _PARTICLE_COUNT).astype(int)
    move_count = int(np.clip(evaluations_per_stage / count, *_MOVE_COUNT_RANGE))
    kernel = MutationKernel(base, move_count=move_count)
    coordinates = base.scale * rng.standard_normal((count, subspace.rank))
    weights, values = Weights(np.zeros(count)), evaluate_terms(coordinates)
    result = run_tempering(evaluate_terms, coordinates, weights, values, kernel, rng, _ESS_FRACTION)
    values = evaluate_terms(result.points)
    log_evidence = result.log_evidence + subspace.log_complement_volume
    return MarginalSample(subspace, result.points, values.log_base + values.log_ratio, log_evidence)


def find_unexplained(sample: MarginalSample, modes: Sequence[Mode]) -> np.ndarray:
    """Return whether the posterior density at each particle differs from the modes' mixture."""
    subspace, coordinates = sample.subspace, sample.coordinates
    fits = [(m.log_mass, build_from_factor(*subspace.project_gaussian(m.reference))) for m in modes]
    terms = [log_mass + compute_log_density(fit, coordinates) for log_mass, fit in fits]
    log_marginal = sample.log_densities + subspace.log_complement_volume
    return np.asarray(np.abs(log_marginal - logsumexp(terms, axis=0)) > _MAX_LOG_RATIO)


def fit_regions(sample: MarginalSample, modes: Sequence[Mode]) -> list[Region]:
    """Group the unexplained particles by their nearest mode and by gaps, and fit each group."""
    subspace, rows = sample.subspace, np.flatnonzero(find_unexplained(sample, modes))
    coordinates = sample.coordinates[rows]
    projections = [subspace.project_gaussian(mode.reference) for mode in modes]
    whites = [linalg.solve(factor, (coordinates - mean).T).T for mean, factor in projections]
    nearest = np.argmin([np.vecdot(white, white) for white in whites], axis=0)
    regions = []
    for index in np.unique(nearest):
        mean, factor = projections[index]
        white = whites[index][nearest == index]
        deficits = modes[index].log_density - sample.log_densities[rows][nearest == index]
        for group in _split_at_gaps(white):
            if len(np.unique(white[group], axis=0)) < _MIN_GROUP_SIZE:
                continue
            # Too few particles cannot show that a direction is narrower than at the mode.
            shift, variances, axes = estimate_moments(white[group])
            center, variances = mean + factor @ shift, np.maximum(variances, 1)
            reference = subspace.lift_gaussian(center, factor @ axes * np.sqrt(variances))
            fit = _build_group_mode(sample, reference, len(group))
            is_wide = np.log(variances).sum() / 2 > 1 + 0.7 * subspace.rank
            regions.append(Region(fit, float(np.median(deficits[group])), is_wide))
    return regions


def fit_clusters(sample: MarginalSample) -> list[Mode]:
    """Return a Gaussian for each group of particles that gaps separate, largest first."""
    fits, coordinates = [], sample.coordinates
    for group in sorted(_split_at_gaps(coordinates), key=len, reverse=True):
        mean, variances, axes = estimate_moments(coordinates[group])
        factor = axes * np.sqrt(np.maximum(variances, 1e-6 * variances.max() + 1e-24))
        reference = sample.subspace.lift_gaussian(mean, factor)
        fits.append(_build_group_mode(sample, reference, len(group)))
    return fits


def _split_at_gaps(points: np.ndarray) -> list[np.ndarray]:
    standard = build_reference(np.zeros(points.shape[1]), np.ones(points.shape[1]))
    return [rows for _, rows in split_points(GaussianMixture([standard], np.ones(1)), points)]


def _build_group_mode(sample: MarginalSample, reference: Reference, particle_count: int) -> Mode:
    log_mass = sample.log_evidence + np.log(particle_count / len(sample.coordinates))
    return replace_log_mass(Mode(reference, 0.0, converged=False), log_mass)


def replace_log_mass(mode: Mode, log_mass: float) -> Mode:
    """Return `mode` with the log density at its mean that gives its Gaussian this mass."""
    return mode._replace(log_density=mode.log_density + log_mass - mode.log_mass)
