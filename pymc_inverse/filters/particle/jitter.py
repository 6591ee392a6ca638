"""Redraws the fixed part of resampled particles from a Gaussian mixture that is fitted to them.

As a posterior narrows, it magnifies the fine sampling noise of earlier populations. A redraw
removes that noise and keeps the mixture's shape. With one component it is the kernel of Liu and
West (2001) at full width, which would merge modes and straighten curved ridges.
"""

import numpy as np
from scipy import special
from scipy.spatial import KDTree

from pymc_inverse.filters.particle.persistence import Persistence
from pymc_inverse.smc.kalman_analysis import draw_balanced_noise

_MAX_FIT_SIZE, _MAX_COMPONENTS, _MAX_ITERATIONS = 4000, 16, 40
# In a larger state even the nearest particle is far away.
MAX_MATCHED_SIZE = 6
_BLOCK_SIZE, _NEIGHBOR_COUNT = 2**15, 12


type _Mixture = tuple[np.ndarray, np.ndarray, np.ndarray]  # weights, means, covariances


def redraw_fixed(
    states: np.ndarray, persistence: Persistence, effective_count: float, rng: np.random.Generator
) -> np.ndarray:
    """Return `states` with their fixed directions redrawn conditionally on the other directions.

    Each component keeps its sample moments. `effective_count` is the effective sample size of the
    states, which limits the number of components.
    """
    values, others = _project_states(states, persistence)
    features = _whiten_rows(np.hstack([values, others @ _fit_regression(values, others)]))
    subset = features[rng.choice(len(states), min(len(states), _MAX_FIT_SIZE), replace=False)]
    mixture = _select_mixture(subset, min(effective_count, len(subset)))
    blocks = np.split(features, range(_BLOCK_SIZE, len(states), _BLOCK_SIZE))
    labels = np.concatenate([_draw_labels(_compute_log_terms(x, mixture), rng) for x in blocks])
    changes = np.zeros_like(values)
    for label in np.flatnonzero(np.bincount(labels) > 1):
        rows = np.flatnonzero(labels == label)
        offsets, regressors = (x[rows] - x[rows].mean(axis=0) for x in (values, others))
        offsets -= regressors @ _fit_regression(offsets, regressors)
        factor = np.linalg.qr(offsets, mode="r") / np.sqrt(len(rows) - 1)
        predictors = regressors @ _fit_regression(values[rows], regressors)
        noise = draw_balanced_noise(rng, len(rows), len(factor), predictors)
        changes[rows] = noise @ factor - offsets
    return np.asarray(states + changes @ (persistence.fixed * persistence.scale))


def draw_neighbors(
    states: np.ndarray, queries: np.ndarray, persistence: Persistence, rng: np.random.Generator
) -> np.ndarray:
    """Return the index of a state near each query, primarily in its fixed directions.

    It is one of several nearest, so that copies among resampled `states` keep their weight.
    """
    values, others = _project_states(np.vstack([states, queries]), persistence)
    features = np.hstack([values, others @ _fit_regression(values, others)])
    if states.shape[1] <= MAX_MATCHED_SIZE:
        features = np.hstack([values, others])
    features = _whiten_rows(features)
    # An approximate search keeps the cost near linear when the fixed directions are many.
    ranks = np.arange(1, min(_NEIGHBOR_COUNT, len(states)) + 1)
    nearest = KDTree(features[: len(states)]).query(features[len(states) :], ranks, eps=1)[1]
    return np.asarray(nearest[np.arange(len(queries)), rng.integers(len(ranks), size=len(queries))])


def _project_states(states: np.ndarray, persistence: Persistence) -> tuple[np.ndarray, np.ndarray]:
    centered = states - states.mean(axis=0)
    others = np.vstack([persistence.slow, persistence.noisy])
    return persistence.project(centered, persistence.fixed), persistence.project(centered, others)


def _fit_regression(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.lstsq(regressors.T @ regressors, regressors.T @ values)[0])


def _whiten_rows(centered: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(centered.T @ centered / len(centered))
    is_varying = variances > 1e-12 * variances[-1]
    return np.asarray(centered @ (axes[:, is_varying] / np.sqrt(variances[is_varying])))


def _select_mixture(points: np.ndarray, effective_count: float) -> _Mixture:
    """Split every component in two for as long as the Bayesian information criterion improves."""
    size = points.shape[1]
    penalty = (1 + size + size * (size + 1) / 2) * np.log(effective_count) / (2 * effective_count)
    mixture, log_likelihood = _fit_mixture(points, np.ones((len(points), 1)))
    best, best_score, failure_count = mixture, log_likelihood - penalty, 0
    # A symmetric shape may gain nothing from the first split, so stop only after two failures.
    while 2 * len(mixture[0]) <= _MAX_COMPONENTS and failure_count < 2:
        responsibilities = special.softmax(_compute_log_terms(points, mixture), axis=1)
        is_above = _find_split_sides(points, responsibilities, mixture)
        children = np.hstack([responsibilities * is_above, responsibilities * ~is_above])
        mixture, log_likelihood = _fit_mixture(points, children)
        score = log_likelihood - len(mixture[0]) * penalty
        failure_count = 0 if score > best_score else failure_count + 1
        best, best_score = (mixture, score) if score > best_score else (best, best_score)
    return best


def _find_split_sides(
    points: np.ndarray, responsibilities: np.ndarray, mixture: _Mixture
) -> np.ndarray:
    """Split each component along its direction of minimum kurtosis, along which modes separate."""
    sides = []
    for weights, mean, covariance in zip(responsibilities.T, *mixture[1:], strict=True):
        whitened = (points - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
        fourth_moments = (whitened.T * weights * np.vecdot(whitened, whitened)) @ whitened
        sides.append(whitened @ np.linalg.eigh(fourth_moments)[1][:, 0] > 0)
    return np.transpose(sides)


def _fit_mixture(points: np.ndarray, responsibilities: np.ndarray) -> tuple[_Mixture, float]:
    """Run expectation-maximization; return the mixture and its mean log density."""
    log_likelihood, size = -np.inf, points.shape[1]
    for _ in range(_MAX_ITERATIONS):
        counts = responsibilities.sum(axis=0) + 1e-10
        means = responsibilities.T @ points / counts[:, None]
        offsets = points - means[:, None]
        scatter = (offsets.mT * responsibilities.T[:, None]) @ offsets
        # One pseudo-observation keeps a component from collapsing onto copies of a particle.
        pooled = scatter.sum(axis=0) / len(points) + 1e-12 * np.eye(size)
        mixture = counts / len(points), means, (scatter + pooled) / (counts + 1)[:, None, None]
        log_terms = _compute_log_terms(points, mixture)
        max_terms = log_terms.max(axis=1, keepdims=True)
        totals = (terms := np.exp(log_terms - max_terms)).sum(axis=1, keepdims=True)
        responsibilities = terms / totals
        previous, log_likelihood = log_likelihood, float(np.mean(max_terms + np.log(totals)))
        if log_likelihood - previous < 1e-4:
            break
    return mixture, log_likelihood


def _compute_log_terms(points: np.ndarray, mixture: _Mixture) -> np.ndarray:
    """Return the log of each component's weighted density, as (point, component)."""
    weights, means, covariances = mixture
    factors = np.linalg.cholesky(covariances)
    whitened = (points - means[:, None]) @ np.linalg.inv(factors).mT
    constants = np.log(weights) - np.log(np.linalg.diagonal(factors)).sum(axis=1)
    return np.asarray(constants - 0.5 * np.einsum("kpi,kpi->pk", whitened, whitened))


def _draw_labels(log_terms: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(np.argmax(log_terms + rng.gumbel(size=log_terms.shape), axis=1))
