"""The adaptation of a mixture by population Monte Carlo (Cappé and others 2008)."""

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_inverse.gaussian.estimation import match_moments
from pymc_inverse.gaussian.mixture import MAX_HEAVY_AXES, Mixture, get_leading_axes
from pymc_inverse.gaussian.reference import replace_mean, rescale_directions
from pymc_inverse.smc.tempering import find_increment
from pymc_inverse.smc.weights import Weights

MAX_COMPONENTS = 40


def adapt_mixture(
    mixture: Mixture, points: np.ndarray, log_prior: np.ndarray, weights: Weights
) -> Mixture:
    """Return the mixture after one step of weighted expectation-maximization.

    Every point informs every component by its responsibility, regardless of which one drew it.
    """
    is_positive = weights.normalized > 0
    count, log_weights = is_positive.sum(), weights.log[is_positive]
    points = points[is_positive]
    terms = mixture.compute_log_terms(points, log_prior[is_positive])[:-1]
    # Degenerate weights are tempered, to target a density between the proposal and the posterior.
    target_ess = max(count / 20, min(count / 2, 10))
    exponent = find_increment(np.zeros(count), log_weights, target_ess, 1.0)
    parts = [Weights(exponent * log_weights + row) for row in terms - logsumexp(terms, axis=0)]
    references = [
        match_moments(reference, points, part.normalized, int(part.ess**0.5 / 2) + 1)
        for reference, part in zip(mixture.references, parts, strict=True)
    ]
    masses = softmax([part.log_mean for part in parts])
    if weights.ess < 0.5 * count and len(references) < MAX_COMPONENTS:
        # Add a component at the point of maximum weight (Raftery and Bao 2010).
        max_index = log_weights.argmax()
        nearest = references[terms[:, max_index].argmax()]
        axes = get_leading_axes(nearest, MAX_HEAVY_AXES)
        narrowed = rescale_directions(nearest, axes, np.full(len(axes), 0.7))
        references.append(replace_mean(narrowed, points[max_index]))
        masses = np.append(masses, max(weights.normalized.max(), 0.1))
    return Mixture(references, masses / masses.sum(), mixture.defensive)
