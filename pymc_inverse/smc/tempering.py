"""Adaptive tempering SMC: reweight, resample, move (Del Moral and others 2006)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from pymc_inverse.smc.density import DensityTerms, TemperedDensity
from pymc_inverse.smc.mutation import MutationInfo, MutationKernel, Population
from pymc_inverse.smc.weights import Weights

MAX_STAGES = 2000


class NoParticleError(RuntimeError):
    """Every particle has weight zero."""


class Stage(NamedTuple):
    """One increment of the inverse temperature."""

    inverse_temperature: float
    ess: float
    mutation_info: MutationInfo


class TemperingResult(NamedTuple):
    """A weighted sample at inverse temperature 1."""

    points: np.ndarray
    weights: Weights
    ancestor_indices: np.ndarray  # the index of each point's ancestor in the initial sample
    log_evidence: float  # the log of the mean of the ratio under the base
    error: float
    stages: list[Stage]

    @property
    def effective_size(self) -> float:
        """The approximate effective sample size along the slowest-mixing direction."""
        variance = 1.0
        for stage in self.stages:
            excess = variance + len(self.points) / stage.ess - 2
            variance = 1 + excess * stage.mutation_info.correlation**2
        return len(self.points) / variance


def find_increment(
    log_weights: np.ndarray, log_ratio: np.ndarray, target_ess: float, max_increment: float
) -> float:
    """Return the largest inverse temperature increment that keeps an ESS of `target_ess`."""

    def compute_excess_ess(log_step: float) -> float:
        return Weights(log_weights + np.exp(log_step) * log_ratio).ess - target_ess

    if compute_excess_ess(np.log(max_increment)) >= 0:
        return max_increment
    min_log_step = -np.log1p(np.ptp(log_ratio[log_ratio > -np.inf])) - 20
    if compute_excess_ess(min_log_step) <= 0:
        return min(float(np.exp(min_log_step)), max_increment)
    log_step = optimize.brentq(compute_excess_ess, min_log_step, np.log(max_increment), xtol=1e-6)
    return float(np.exp(log_step))


def run_tempering(
    density: TemperedDensity,
    points: np.ndarray,
    weights: Weights,
    values: DensityTerms,
    kernel: MutationKernel,
    rng: np.random.Generator,
    threshold: float = 0.5,
    report_progress: Callable[[float], None] = lambda _: None,
) -> TemperingResult:
    """Temper a weighted sample of the base density, with terms `values`, to the target.

    Each stage keeps the fraction `threshold` of the ESS. The result has equal weights.
    """
    count = len(points)
    ancestors, influence = np.arange(count), np.zeros(count)
    inverse_temperature = log_evidence = variance = 0.0
    stages: list[Stage] = []
    while inverse_temperature < 1:
        # Failed particles get zero weight at any increment, so the target ESS excludes them.
        valid = Weights(np.where(values.log_ratio > -np.inf, weights.log, -np.inf))
        if not valid.ess:
            raise NoParticleError
        if len(stages) == MAX_STAGES:
            raise RuntimeError(
                f"After {MAX_STAGES} stages the inverse temperature is {inverse_temperature:.3g}. "
                "The posterior may be improper, as when a noise level can go to zero."
            )
        remaining = 1 - inverse_temperature
        step = find_increment(weights.log, values.log_ratio, threshold * valid.ess, remaining)
        inverse_temperature = 1.0 if step == remaining else inverse_temperature + step
        updated = Weights(weights.log + step * values.log_ratio)
        log_evidence += updated.log_mean - weights.log_mean
        change = updated.normalized - weights.normalized
        variance += float(change @ change)
        influence += np.bincount(ancestors, change, count)

        rows = updated.resample(rng)
        points, ancestors, weights = points[rows], ancestors[rows], Weights(np.zeros(count))
        if values.gradient.size:  # it depends on the inverse temperature
            values = density(points, ancestors, inverse_temperature)
        else:
            values = values.select_rows(rows)
        info = kernel(Population(density, inverse_temperature, points, ancestors, values), rng)
        stages.append(Stage(inverse_temperature, updated.ess, info))
        report_progress(inverse_temperature)

    # Particles that share an ancestor have correlated errors unless mixed (Chan and Lai 2013).
    fractions = np.bincount(ancestors) / count
    ancestor_variance = float(influence @ influence) / max(1 - float(fractions @ fractions), 0.1)
    error = float(np.sqrt(max(variance, ancestor_variance)))
    return TemperingResult(points, weights, ancestors, log_evidence, error, stages)
