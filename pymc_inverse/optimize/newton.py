"""Trust-region Newton maximization of a log density, and the Laplace fit at its mode.

All steps are in the whitened coordinates of `reference`, the latest Gaussian approximation. This
preconditions the optimizer, and puts steps and tolerances in units of posterior sds.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import optimize

from pymc_inverse.gaussian.eigen import Operator, find_leading_eigenpairs
from pymc_inverse.gaussian.reference import (
    Reference,
    compute_log_determinant,
    compute_max_rank,
    replace_mean,
    rescale_directions,
    unwhiten,
)

type ArrayPair = tuple[np.ndarray, np.ndarray]
type Expansion = tuple[np.ndarray, Operator]  # a gradient, and products with the curvature

_MAX_PRODUCT_COUNT = 5000  # in one trust-region step


class Objective(Protocol):
    """A log density with exact or approximate first and second derivatives."""

    @property
    def has_cheap_curvature(self) -> bool:
        """Whether products with the curvature cost far less than a new gradient."""

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row; -inf where it fails."""

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the gradient, and the negative Hessian as an operator on unit rows, whitened."""

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log densities (k,) at `points` (k, n), and their derivatives (k, r).

        Each row of `directions` (r, n) is about one prior sd long; None gives the gradients. A
        point where the model fails gets -inf and zeros.
        """

    def estimate_noise(self, point: np.ndarray) -> float:
        """Return the noise sd of the log density at `point`; zero for a precise solver."""


class Mode(NamedTuple):
    """A mode and its Gaussian approximation."""

    reference: Reference
    log_density: float
    converged: bool
    stalled: bool = False  # no step increases the density despite a nonzero gradient, as at a kink

    @property
    def log_mass(self) -> float:
        """The Laplace approximation to the log of the density's integral."""
        size = len(self.reference.mean)
        volume = compute_log_determinant(self.reference) + size * np.log(2 * np.pi) / 2
        return float(self.log_density + volume)


class _SubproblemError(ArithmeticError):
    """The conjugate gradient solver of one trust-region step has broken down."""


def evaluate_point(objective: Objective, point: np.ndarray) -> float:
    """Return the log density at one point."""
    return float(objective.evaluate_log_densities(point[None])[0])


def maximize_log_density(
    objective: Objective,
    reference: Reference,
    tolerance: float = 0.01,
    should_stop: Callable[[np.ndarray], bool] | None = None,
) -> tuple[np.ndarray, float]:
    """Maximize from `reference.mean` by trust-region Newton steps; return the point and value.

    It stops after two consecutive steps that together gain less than `tolerance`, after two that
    are rejected by no more than the solver's noise, or once `should_stop` returns true.
    """
    # SciPy's relative tolerance for a step is the square root of the gradient norm. Scaling the
    # objective down tightens it, which saves solves when each gradient costs a Jacobian.
    unit, size = 1e-10 if objective.has_cheap_curvature else 1e-3, len(reference.mean)
    accepted = [evaluate_point(objective, reference.mean)]
    best, proposed, product_count, noisy_rejection_count = np.zeros(size), accepted[0], 0, 0

    def to_point(white: np.ndarray) -> np.ndarray:
        return reference.mean + unwhiten(reference, white)

    def evaluate_cost(white: np.ndarray) -> float:
        nonlocal proposed
        proposed = evaluate_point(objective, to_point(white)) if white.any() else accepted[0]
        return -unit * proposed

    @lru_cache(maxsize=1)
    def expand_at(white: bytes) -> Expansion:
        return objective.expand_quadratic(reference, to_point(np.frombuffer(white)))

    @lru_cache(maxsize=1)
    def estimate_noise(white: bytes) -> float:
        return objective.estimate_noise(to_point(np.frombuffer(white)))

    def multiply_hessian(white: np.ndarray, vector: np.ndarray) -> np.ndarray:
        # SciPy's conjugate gradients have no iteration limit, and can stall on inexact products.
        nonlocal product_count
        product_count += 1
        length = np.sqrt(vector @ vector) or 1.0
        if product_count > min(10 * size + 50, _MAX_PRODUCT_COUNT) or not np.isfinite(length):
            raise _SubproblemError
        return unit * length * expand_at(white.tobytes())[1](vector[None] / length)[0]

    def check_progress(intermediate_result: Any) -> None:
        nonlocal best, product_count, noisy_rejection_count
        product_count = 0
        if np.array_equal(intermediate_result.x, best):
            is_noise = abs(proposed - accepted[-1]) < 3 * estimate_noise(best.tobytes())
            noisy_rejection_count = noisy_rejection_count + 1 if is_noise else 0
            if noisy_rejection_count == 2:
                raise StopIteration
            return
        best, noisy_rejection_count = intermediate_result.x.copy(), 0
        accepted.append(proposed)
        is_flat = len(accepted) > 2 and accepted[-1] - accepted[-3] < tolerance
        if is_flat or (should_stop and should_stop(to_point(best))):
            raise StopIteration

    if not np.isfinite(accepted[0]):
        return reference.mean, -np.inf
    with np.errstate(all="ignore"), suppress(_SubproblemError):
        optimize.minimize(
            evaluate_cost,
            best,
            jac=lambda white: -unit * expand_at(white.tobytes())[0],
            hessp=multiply_hessian,
            method="trust-ncg",
            callback=check_progress,
            options={"maxiter": 100, "gtol": unit * tolerance * 1e-2, "max_trust_radius": 1e15},
        )
    return to_point(best), accepted[-1]


def find_mode(
    objective: Objective,
    reference: Reference,
    rng: np.random.Generator,
    tolerance: float = 0.1,
    *,
    is_optimized: bool = False,
    max_rank: int | None = None,
) -> Mode:
    """Alternate maximization from `reference.mean` and curvature fits until convergence.

    `tolerance` bounds the curvature that the low-rank fit omits, and the remaining distance to the
    mode in sds unless noise dominates it. With `is_optimized` the first maximization is skipped.
    """
    base, log_density, max_distance = reference, -np.inf, 3 * max(tolerance, 1e-5)
    fit = partial(_fit_newton_step, objective, rng=rng, tolerance=tolerance, max_rank=max_rank)
    min_step_gain = max(tolerance**2, 1e-12)
    for attempt in range(8):
        previous = log_density
        if is_optimized and not attempt:
            point, log_density = reference.mean, evaluate_point(objective, reference.mean)
        else:
            point, log_density = maximize_log_density(objective, reference, min_step_gain)
        if not np.isfinite(log_density):
            break
        # A reference fitted at a distant point has spurious directions, so refit from the initial
        # one, unless its scale is too large for finite differences.
        is_stale = log_density - previous > 1 and not _is_ill_conditioned(reference)
        step = fit(replace_mean(base if is_stale else reference, point))
        reference = step.reference
        if step.distance < max_distance:
            return Mode(reference, log_density, converged=True)
        noise = objective.estimate_noise(point)
        resolution = compute_resolution(noise, len(point))
        min_gain = max(1e-3 * min(1, 100 * tolerance), 3 * noise)
        is_stalled = np.isfinite(step.distance) and log_density - previous < min_gain
        if step.distance < resolution or (is_stalled and (noise or tolerance < 0.1)):
            final, value = _iterate_newton(objective, fit, step, log_density, noise, max_distance)
            if final.distance < max(resolution, max_distance, min(0.1, step.distance / 2)):
                return Mode(final.reference, value, converged=True)
        if is_stalled:
            return Mode(reference, log_density, converged=step.distance < 0.1, stalled=True)
    return Mode(reference, log_density, converged=False)


def compute_resolution(noise: float, size: int) -> float:
    """Return the smallest resolvable distance from a mode, in sds, for log density sd `noise`.

    The first term is the gain that the noise masks, and the second is the gradient's error.
    """
    return float(np.sqrt(6 * noise + 4 * size * noise**2))


def fit_curvature(
    objective: Objective,
    reference: Reference,
    rng: np.random.Generator,
    tolerance: float,
    max_rank: int | None = None,
) -> tuple[Reference, float]:
    """Fit the curvature at `reference.mean`; return the Gaussian and the Newton step in sds.

    The step length is infinite if `reference` was too badly scaled for reliable differences.
    """
    step = _fit_newton_step(objective, reference, rng, tolerance, max_rank)
    return step.reference, step.distance


class _NewtonStep(NamedTuple):
    reference: Reference  # the Gaussian with the curvature at the step's start
    end: np.ndarray
    distance: float


def _fit_newton_step(
    objective: Objective,
    reference: Reference,
    rng: np.random.Generator,
    tolerance: float,
    max_rank: int | None,
) -> _NewtonStep:
    size = len(reference.mean)
    gradient, curvature = objective.expand_quadratic(reference, reference.mean)
    rank, cutoff = max_rank or compute_max_rank(size), 2 * tolerance
    excess, axes = find_leading_eigenpairs(lambda x: curvature(x) - x, size, rng, cutoff, rank)
    precision = np.where(excess > -1, np.maximum(1 + excess, 1e-8), np.maximum(-1 - excess, 1))
    step = gradient + ((axes @ gradient) * (1 / precision - 1)) @ axes
    is_resolved = np.all((1 + excess > 1e-4) & (precision < 1e7))
    distance = float(np.sqrt(max(step @ gradient, 0))) if is_resolved else np.inf
    fitted = rescale_directions(reference, axes, precision**-0.5, tolerance**2)
    return _NewtonStep(fitted, reference.mean + unwhiten(reference, step), distance)


def _iterate_newton(
    objective: Objective,
    fit: Callable[[Reference], _NewtonStep],
    step: _NewtonStep,
    log_density: float,
    noise: float,
    max_distance: float,
) -> tuple[_NewtonStep, float]:
    """Take full Newton steps while they shrink. Gradients can resolve a mode when values cannot."""
    for _ in range(4):
        proposed = evaluate_point(objective, step.end)
        if not proposed > log_density - max(5 * noise, 0.5):
            break
        previous, following = step, fit(replace_mean(step.reference, step.end))
        if following.distance < previous.distance:
            step, log_density = following, proposed
        if not max_distance < following.distance < 0.7 * previous.distance:
            break
    return step, log_density


def _is_ill_conditioned(reference: Reference) -> bool:
    log_scales = np.abs(np.log(reference.direction_scales))
    return bool(reference.dense_factor.size or np.any(log_scales > np.log(1e7) / 2))
