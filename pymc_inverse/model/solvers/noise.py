"""A stochastic solver's covariance, as an addition to that of the data."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.gaussian.estimation import estimate_moments
from pymc_inverse.optimize.stochastic import MAX_PREDICTION_COUNT
from pymc_inverse.runtime.evaluation import RowEvaluator

_MIN_SOLVE_COUNT, _SOLVES_PER_DATUM = 1024, 16


class SolverNoise(NamedTuple):
    """Describes S, the solver's covariance in units in which the data's noise is N(0, I)."""

    whitening: np.ndarray  # the symmetric inverse square root of I + S
    whitened_variance: float  # the trace of S after `whitening`


def count_noise_solves(data_count: int) -> int:
    """Return the number of solves that `measure_solver_noise` takes."""
    return max(_MIN_SOLVE_COUNT, _SOLVES_PER_DATUM * data_count)


def measure_solver_noise(function: RowEvaluator, point: np.ndarray, data_count: int) -> SolverNoise:
    """Estimate the covariance of `function` (predictions or residuals in noise sds) at `point`."""
    if data_count > MAX_PREDICTION_COUNT:
        raise ValueError(
            "The solver is stochastic. Its variance can be added to that of at most "
            f"{MAX_PREDICTION_COUNT:,} data, but the model has {data_count:,}. Fix the solver's "
            "random seed, and add its variance to the data's."
        )
    samples = function(np.tile(point, (count_noise_solves(data_count), 1)))
    samples = samples[np.isfinite(samples).all(axis=1)]
    if len(samples) <= data_count:
        raise ValueError(
            f"Only {len(samples)} of {count_noise_solves(data_count):,} solves succeeded at a "
            "draw of the posterior, which is too few to estimate the solver's covariance."
        )
    _, variances, axes = estimate_moments(samples)
    whitening = (axes / np.sqrt(1 + variances)) @ axes.T
    return SolverNoise(whitening, float(np.sum(variances / (1 + variances))))
