"""Numerics for a stochastic solver, whose noise is integrated out of the likelihood.

References
----------
Andrieu and Roberts (2009), "The pseudo-marginal approach for efficient Monte Carlo computations",
Annals of Statistics 37.
Doucet, Pitt, Deligiannidis and Kohn (2015), "Efficient implementation of Markov chain Monte Carlo
when using an unbiased likelihood estimator", Biometrika 102.
"""

import math
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy import linalg
from scipy.special import logsumexp

from pymc_inverse.gaussian.estimation import estimate_moments
from pymc_inverse.gaussian.reference import Reference, replace_mean, unwhiten
from pymc_inverse.optimize.finite_differences import differentiate
from pymc_inverse.optimize.newton import Mode, Objective, find_mode, maximize_log_density
from pymc_inverse.optimize.objective import (
    DifferencedObjective,
    GaussNewtonObjective,
    NewtonObjective,
    evaluate_gradients,
)
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.runtime.evaluation import RowEvaluator

type CompiledObjective = NewtonObjective | DifferencedObjective | GaussNewtonObjective

MAX_REPEAT_COUNT = 1024
MAX_PREDICTION_COUNT = 1024
# Noise of this sd in the log density near the mode widens a posterior by about 0.1%.
SIGNIFICANT_NOISE = 0.1

# The variance of the log estimate at a typical point. It is below the optimal 1 because it grows
# in the posterior's tails, where a chain would then stick.
_TARGET_VARIANCE = 0.5
# The solves in each average. A covariance takes 16 times as many.
_SEARCH_REPEAT_COUNT, _FIT_REPEAT_COUNT = 16, 128


@dataclass(frozen=True)
class _AveragedDifferenced(DifferencedObjective):
    """The mean log density of repeated solves."""

    repeat_count: int

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the mean over the solves that succeed."""
        repeated = super().evaluate_log_densities(np.repeat(points, self.repeat_count, axis=0))
        means = _average_repeats(repeated, self.repeat_count)[:, 0]
        return np.where(np.isnan(means), -np.inf, means)


@dataclass(frozen=True)
class _AveragedGaussNewton(GaussNewtonObjective):
    """The density at the mean prediction of repeated solves, after an optional affine map."""

    repeat_count: int
    offset: np.ndarray | float = 0.0
    matrix: np.ndarray | None = None
    log_normalizer: float = 0.0

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        outer = self.evaluate_outer(points, self.evaluate_predictions(points))[0]
        return outer + self.log_normalizer

    def evaluate_predictions(self, points: np.ndarray) -> np.ndarray:
        """Return the mean over the solves that succeed."""
        solve = super().evaluate_predictions
        means = average_solves(solve, points, self.n_predictions, self.repeat_count)
        return means if self.matrix is None else self.offset + means @ self.matrix.T


def average_solves(
    function: RowEvaluator, points: np.ndarray, output_count: int, repeat_count: int
) -> np.ndarray:
    """Return the mean of `repeat_count` solves at each row, over those that succeed."""
    means = np.empty((len(points), output_count))
    for index, point in enumerate(points):
        repeated = function(np.tile(point, (repeat_count, 1)))
        [means[index]] = _average_repeats(repeated, repeat_count)
    return means


def measure_repeat_noise(log_densities: RowEvaluator, point: np.ndarray, count: int) -> float:
    """Return the sd of the log density over consecutive solves at one point.

    The first solve is discarded, because a warm-started solver converges during it.
    """
    repeated = log_densities(np.tile(point, (count + 1, 1)))[1:]
    repeated = repeated[np.isfinite(repeated)]
    return float(repeated.std(ddof=1)) if len(repeated) > 1 else 0.0


def fit_approximate_mode(objective: CompiledObjective, reference: Reference) -> Mode:
    """Return the mode reached from `reference.mean`, using averages of a few solves."""
    rng = np.random.default_rng(0)
    max_count = MAX_PREDICTION_COUNT
    if isinstance(objective, GaussNewtonObjective) and objective.n_predictions <= max_count:
        return fit_marginal_mode(objective, reference, rng, None, is_approximate=True)
    return find_mode(_average_objective(objective, _SEARCH_REPEAT_COUNT), reference, rng, 0.3)


def find_typical_point(log_densities: RowEvaluator, fit: Reference) -> np.ndarray:
    """Return the point 1 sd from the mean along every axis, or the mean if that point fails."""
    point = fit.mean + unwhiten(fit, np.resize([1.0, -1.0], len(fit.mean)))
    return point if log_densities(point[None])[0] > -np.inf else fit.mean


def choose_repeat_count(log_densities: RowEvaluator, point: np.ndarray) -> int | None:
    """Return how many solves give a usable likelihood estimate at `point`; None if too many."""
    rng, samples = np.random.default_rng(0), np.empty(0)
    for exponent in np.arange(0, np.log2(MAX_REPEAT_COUNT) + 0.1, 0.5):
        count = round(2**exponent)
        if (missing_count := max(256, 16 * count) - len(samples)) > 0:
            samples = np.concatenate([samples, log_densities(np.tile(point, (missing_count, 1)))])
        estimates = logsumexp(rng.choice(samples, (1000, count)), axis=1)
        if np.isfinite(estimates).all() and estimates.var() <= _TARGET_VARIANCE:
            return count
    return None


def fit_marginal_mode(
    objective: GaussNewtonObjective,
    reference: Reference,
    rng: np.random.Generator,
    max_rank: int | None,
    is_approximate: bool = False,
) -> Mode:
    """Fit the mode with the covariance of the solver's noise added to that of the data.

    That integrates the solver's noise out exactly if both are Gaussian.
    """
    search_objective = _average_objective(objective, _SEARCH_REPEAT_COUNT)
    point, log_density = maximize_log_density(search_objective, reference, 0.1)
    if log_density == -np.inf:
        return Mode(reference, log_density, converged=False)
    count, tolerance = (_SEARCH_REPEAT_COUNT, 0.3) if is_approximate else (_FIT_REPEAT_COUNT, 1e-2)
    repeated = objective.evaluate_predictions(np.tile(point, (16 * count, 1)))
    repeated = repeated[np.isfinite(repeated).all(axis=1)]
    size, mean = len(point), repeated.mean(axis=0)
    # The likelihood is a quadratic in the predictions: root' root is its curvature.
    sds = np.maximum(repeated.std(axis=0), 1e-8 * np.abs(mean) + 1e-100)

    def differentiate_likelihood(predictions: np.ndarray) -> np.ndarray:
        joint = np.hstack([np.tile(point, (len(predictions), 1)), predictions])
        return evaluate_gradients(objective.outer, joint)[:, size:]

    [gradient], [changes] = differentiate(
        differentiate_likelihood, mean[None], np.diag(sds), 1e-2, central=True
    )
    weights, axes = linalg.eigh(-np.nan_to_num(changes * sds))
    is_informative = weights > 1e-12 * weights.max()
    root = np.sqrt(weights[is_informative, None]) * axes.T[is_informative]
    inverse = sds[:, None] * np.linalg.pinv(root)
    root = root / sds
    best_fit = mean + inverse @ inverse.T @ gradient
    _, excess, axes = estimate_moments(repeated @ root.T)
    shrinkage = inverse @ (axes * ((1 + excess) ** -0.5 - 1)) @ axes.T @ root
    averaged = _average_objective(objective, count)
    assert isinstance(averaged, _AveragedGaussNewton)
    offset, matrix = -shrinkage @ best_fit, np.eye(len(mean)) + shrinkage
    log_normalizer = -0.5 * float(np.log1p(excess).sum())
    marginal = replace(averaged, offset=offset, matrix=matrix, log_normalizer=log_normalizer)
    return find_mode(marginal, replace_mean(reference, point), rng, tolerance, max_rank=max_rank)


def _average_objective(objective: CompiledObjective, count: int) -> Objective:
    precision = objective.get_precision()

    def get_precision() -> Precision:
        return precision._replace(relative_noise=precision.relative_noise / math.sqrt(count))

    if isinstance(objective, GaussNewtonObjective):
        arguments = {field.name: getattr(objective, field.name) for field in fields(objective)}
        arguments |= {"get_precision": get_precision, "adjoint": None}
        return _AveragedGaussNewton(**arguments, repeat_count=count)
    return _AveragedDifferenced(objective.evaluator, objective.target, get_precision, count)


def _average_repeats(values: np.ndarray, count: int) -> np.ndarray:
    """Return the mean of the finite values in each run of `count` rows; NaN if there is none."""
    runs = values.reshape(-1, count, math.prod(values.shape[1:]))
    is_finite = np.isfinite(runs)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(is_finite, runs, 0).sum(axis=1) / is_finite.sum(axis=1))
