"""Selection of optimizer starts that are likely to lead to a new mode."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.newton import Mode, Objective
from pymc_inverse.optimize.subspace import Subspace

_DRAWS_PER_SELECTION, _PROFILE_WINDOW = 96, 41
_MAX_STATE_COUNT = 6000
_SHIFT_FACTORS, _SCALE_FACTORS = (0.3, 1.0, 1.0, 2.0, 3.0), (0.03, 0.1, 0.3, 0.6, 1.0)


def score_novelty(
    domain: Domain, modes: Sequence[Mode], points: np.ndarray, log_densities: np.ndarray
) -> np.ndarray:
    """Return each row's squared distance from the known modes over its log density deficit.

    The score stays near 1 in the basin of a known Gaussian mode, and grows in the basin of another
    mode of similar density.
    """
    scores = [
        domain.compute_squared_distances(mode.reference, points)
        / (2 * np.maximum(mode.log_density - log_densities, 0) + 2)
        for mode in modes
    ]
    return np.asarray(np.min(scores, axis=0))


def screen_starts(
    objective: Objective,
    domain: Domain,
    subspace: Subspace,
    modes: Sequence[Mode],
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Evaluate `count` prior draws on the slice, and return those with the best scores.

    An evaluation costs far less than an optimization, so this samples much smaller basins.
    """
    coordinates, columns = rng.standard_normal((count, subspace.rank)), []
    for rows in domain.split_rows(count):
        points = domain.round_integers(subspace.lift(coordinates[rows]))
        log_densities = objective.evaluate_log_densities(points)
        distances = domain.compute_squared_distances(modes[0].reference, points)
        novelties = score_novelty(domain, modes, points, log_densities)
        columns.append([log_densities, distances, novelties])
    log_densities, distances, novelties = np.hstack(columns)
    scores = _compute_profile_residuals(log_densities, distances), novelties, log_densities
    best = np.argsort(np.negative(scores))[:, : 1 + count // _DRAWS_PER_SELECTION]
    return subspace.lift(coordinates[list(dict.fromkeys(best.T.flat))])


def draw_repelled_starts(
    domain: Domain, modes: Sequence[Mode], prior_draws: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Shift each draw away from a random convex combination of the known modes.

    Far from all modes, the one with the heaviest tails attracts every start, so most draws are also
    contracted toward the prior mean. The integer neighbors of the modes are appended.
    """
    center, count = domain.prior.mean, len(prior_draws)
    means = np.array([mode.reference.mean for mode in modes])
    shifts = rng.dirichlet(np.full(len(means), 0.7), count) @ domain.subtract(means, center)
    shifts *= rng.choice(_SHIFT_FACTORS, (count, 1))
    starts = [center - shifts + rng.choice(_SCALE_FACTORS, (count, 1)) * (prior_draws - center)]
    for index in domain.integers:
        unit = np.arange(domain.size) == index
        starts += [means[:8] + unit, means[:8] - unit]
    return np.vstack(starts)


def mutate_point(point: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return copies of `point` in which one or two coordinates are those of a row of `draws`."""
    indices = rng.integers(len(point), size=(len(draws), 2, 1))
    indices[::2, 1] = indices[::2, 0]
    return np.where((indices == np.arange(len(point))).any(axis=1), draws, point)


def list_integer_states(domain: Domain, rng: np.random.Generator) -> np.ndarray:
    """Return the integers' joint values over the bulk of their prior, in random order.

    Each state needs its own start. Beyond `_MAX_STATE_COUNT` states, a random subset is returned.
    """
    mean, scale = (part[domain.integers] for part in domain.prior[:2])
    lowest, highest = np.floor(mean - 2 * scale), np.ceil(mean + 2 * scale)
    counts = (highest - lowest + 1).astype(int)
    if not len(counts) or np.prod(counts, dtype=float) > _MAX_STATE_COUNT:
        return lowest + rng.integers(counts, size=(_MAX_STATE_COUNT, len(counts)))
    return lowest + rng.permutation(np.indices(counts).reshape(len(counts), -1).T)


def _compute_profile_residuals(log_densities: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return each log density's standardized excess over the median at similar `distances`.

    This removes the radial profile of a known mode, whatever the shape of its tails.
    """
    residuals, rows = np.full(len(distances), -np.inf), np.argsort(distances)
    rows = rows[log_densities[rows] > -np.inf]
    if len(rows):
        medians = median_filter(log_densities[rows], _PROFILE_WINDOW, mode="nearest")
        excess = log_densities[rows] - medians
        residuals[rows] = excess / (median_filter(np.abs(excess), _PROFILE_WINDOW) + 1e-3)
    return residuals
