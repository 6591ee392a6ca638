"""Mixtures of Gaussians: a plain one, and a proposal with Student t tails and a defensive part."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, log_softmax, logsumexp

from pymc_inverse.gaussian.reference import (
    Reference,
    compute_log_density,
    compute_log_determinant,
    unwhiten,
    whiten,
)

_HEAVY_FRACTION, _DEGREES_OF_FREEDOM = 0.25, 3.0
MAX_HEAVY_AXES = 16
# The defensive component bounds every importance weight (Hesterberg 1995).
_DEFENSIVE_WEIGHT = 0.1
# This fraction of the weight is uniform, so that a low-mass component gets enough draws.
_UNIFORM_FRACTION = 0.25
_BLOCK_ENTRIES = 2**18

type Sampler = Callable[[np.random.Generator, int], np.ndarray]


class GaussianMixture(NamedTuple):
    """A weighted sum of Gaussian densities."""

    references: Sequence[Reference]
    weights: np.ndarray

    def compute_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row, in cache-sized blocks; -inf for rows with NaN."""
        blocks = np.array_split(points, min(len(points), 1 + points.size // _BLOCK_ENTRIES))
        with np.errstate(invalid="ignore", over="ignore"):
            sums = np.concatenate([np.logaddexp.reduce(self._compute_log_terms(x)) for x in blocks])
        return np.where(np.isnan(sums), -np.inf, sums)

    def compute_log_responsibilities(self, points: np.ndarray) -> np.ndarray:
        """Return the log probability of each component given each row, as (component, point)."""
        if len(self.weights) == 1:
            return np.zeros((1, len(points)))
        return np.asarray(log_softmax(self._compute_log_terms(points), axis=0))

    def _compute_log_terms(self, points: np.ndarray) -> np.ndarray:
        log_densities = [compute_log_density(reference, points) for reference in self.references]
        return np.asarray(np.log(self.weights)[:, None] + log_densities)


class Mixture(NamedTuple):
    """Heavy-tailed components with their fractions of the posterior's mass, and a defensive one.

    The defensive component is a Gaussian as wide as the prior, or a sampler of the prior itself.
    """

    references: Sequence[Reference]
    masses: np.ndarray
    defensive: Reference | Sampler | None = None

    @property
    def weights(self) -> np.ndarray:
        """The probability of each component, and last of the defensive one."""
        defensive = 0.0 if self.defensive is None else _DEFENSIVE_WEIGHT
        weights = (1 - _UNIFORM_FRACTION) * self.masses + _UNIFORM_FRACTION / len(self.masses)
        return np.append((1 - defensive) * weights, defensive)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return independent draws as rows."""
        labels = rng.choice(len(self.masses) + 1, count, p=self.weights)
        points = np.empty((count, len(self.references[0].mean)))
        components = [*self.references, self.defensive]
        for label in np.unique(labels):
            component, rows = components[label], np.flatnonzero(labels == label)
            if isinstance(component, Reference):
                points[rows] = _draw_component(component, rng, len(rows))
            else:
                points[rows] = component(rng, len(rows))
        return points

    def compute_log_terms(
        self, points: np.ndarray, log_prior: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the log of each component's weight times its density, as (component, point).

        `log_prior` is the density of the defensive component if that is a sampler.
        """
        with np.errstate(all="ignore"):
            terms = [_compute_heavy_log_density(reference, points) for reference in self.references]
            if isinstance(self.defensive, Reference):
                log_prior = _compute_heavy_log_density(self.defensive, points)
            terms.append(np.zeros(len(points)) if log_prior is None else log_prior)
            return np.nan_to_num(
                np.log(self.weights)[:, None] + terms, False, -np.inf, None, -np.inf
            )

    def compute_log_densities(
        self, points: np.ndarray, log_prior: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the log density of each row."""
        return np.asarray(np.logaddexp.reduce(self.compute_log_terms(points, log_prior)))

    def compute_log_responsibilities(self, points: np.ndarray) -> np.ndarray:
        """Return the log probability of each of `references` given each point, by the masses."""
        with np.errstate(all="ignore"):
            terms = [_compute_heavy_log_density(reference, points) for reference in self.references]
            weighted = np.log(np.maximum(self.masses, 1e-300))[:, None] + terms
            return np.asarray(weighted - logsumexp(weighted, axis=0))


def get_leading_axes(reference: Reference, max_count: int) -> np.ndarray:
    """Return all whitened axes if at most `max_count`, and otherwise the most informed."""
    size = len(reference.mean)
    return np.eye(size) if size <= max_count else reference.directions[:max_count]


def _draw_component(reference: Reference, rng: np.random.Generator, count: int) -> np.ndarray:
    axes = get_leading_axes(reference, MAX_HEAVY_AXES)
    white = rng.standard_normal((count, len(reference.mean)))
    excess_scale = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, count)) - 1
    excess_scale *= rng.random(count) < _HEAVY_FRACTION
    white += excess_scale[:, None] * (white @ axes.T) @ axes
    return reference.mean + unwhiten(reference, white)


def _compute_heavy_log_density(reference: Reference, points: np.ndarray) -> np.ndarray:
    axes, degrees = get_leading_axes(reference, MAX_HEAVY_AXES), _DEGREES_OF_FREEDOM
    white = whiten(reference, points - reference.mean)
    projected = white @ axes.T
    norm_sq, exponent = np.vecdot(projected, projected), (degrees + len(axes)) / 2
    constant = gammaln(exponent) - gammaln(degrees / 2) - len(axes) / 2 * np.log(degrees / 2)
    log_heavy = np.log(_HEAVY_FRACTION) + constant - exponent * np.log1p(norm_sq / degrees)
    log_mixture = np.logaddexp(np.log1p(-_HEAVY_FRACTION) - norm_sq / 2, log_heavy)
    log_volume = compute_log_determinant(reference) + white.shape[1] * np.log(2 * np.pi) / 2
    remainder = np.vecdot(white, white) - norm_sq if len(axes) < white.shape[1] else 0.0
    return np.asarray(log_mixture - remainder / 2 - log_volume)
