"""Objectives: a log density with derivatives from a gradient, a Jacobian or differences."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_inverse.gaussian.reference import Reference, pull_back, unwhiten
from pymc_inverse.optimize.finite_differences import LocalDerivative, differentiate
from pymc_inverse.optimize.newton import ArrayPair, Expansion, Objective
from pymc_inverse.optimize.precision import Precision, estimate_density_noise
from pymc_inverse.runtime.evaluation import Evaluator, RowEvaluator
from pymc_inverse.runtime.target import CompiledFunction, Target, evaluate_rows

_BLOCK_ENTRIES, _CHUNK_ENTRIES = 2**20, 2**23
_BATCH_STEP = 1e-7  # the smallest step of `evaluate_derivatives`, in prior sds
# The limits of the Hessian's difference step near rounding level: in sds, and as a fraction.
_MAX_ROUNDING_STEP, _MIN_HESSIAN_STEP = 0.1, 1e-13


def evaluate_gradients(target: Target, points: np.ndarray) -> np.ndarray:
    """Return the gradient at each row; NaN where the density is zero."""
    result = np.empty(points.shape)
    result[evaluate_rows(target, np.ascontiguousarray(points), result) == -np.inf] = np.nan
    return result


def _zero_nonfinite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0.0)


def _iterate_axes(reference: Reference) -> Iterator[np.ndarray]:
    """Yield the columns of the covariance factor as blocks of rows, to bound memory."""
    n = len(reference.mean)
    rows = max(1, _BLOCK_ENTRIES // n)
    for start in range(0, n, rows):
        yield unwhiten(reference, np.eye(min(rows, n - start), n, start))


def _project_gradients(gradients: np.ndarray, directions: np.ndarray | None) -> np.ndarray:
    return gradients if directions is None else gradients @ directions.T


def _differentiate_in_chunks(
    function: RowEvaluator,
    output_count: int,
    points: np.ndarray,
    directions: np.ndarray | None,
    precision: Precision,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield chunks of `points` that fit in memory, with their values and derivatives."""
    size = points.shape[1]
    units = np.broadcast_to(np.where(precision.scale, precision.scale, 1.0), size)
    rows = np.diag(units) if directions is None else directions
    steps = precision.choose_steps(rows, _BATCH_STEP)
    chunk_size = max(1, _CHUNK_ENTRIES // ((1 + len(rows)) * (size + output_count)))
    for chunk in np.split(points, range(chunk_size, len(points), chunk_size)):
        centers, derivatives = differentiate(
            function, chunk, rows, steps, central=precision.is_low_precision
        )
        derivatives = _zero_nonfinite(derivatives)
        yield chunk, centers, derivatives / (units[:, None] if directions is None else 1)


@dataclass(frozen=True)
class _TargetObjective:
    """The base class of the objectives of a compiled density."""

    evaluator: Evaluator
    target: Target
    get_precision: Callable[[], Precision]  # a callable, because the first call costs solves

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        return self.evaluator.evaluate_log_densities(self.target, points)

    def estimate_noise(self, point: np.ndarray) -> float:
        """Return the noise sd of the log density at `point`."""
        return estimate_density_noise(self.evaluate_log_densities, point, self.get_precision())


@dataclass(frozen=True)
class NewtonObjective(_TargetObjective):
    """For a model with a gradient: the full Hessian, from differences of gradients."""

    step: float = 1e-5  # in sds; differences of a quadratic are exact at any step
    has_cheap_curvature = False

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log density of each row, and its derivative along each direction."""
        log_densities, gradients = self.evaluator.evaluate_gradients(self.target, points)
        return log_densities, _project_gradients(_zero_nonfinite(gradients), directions)

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature."""
        center = _zero_nonfinite(self._evaluate_gradients(point[None])[0])
        hessian = LocalDerivative(self._evaluate_gradients, point, self.get_precision(), center)
        # The optimal step is the square root of the point's rounding error in sds, which is not
        # negligible if the data determine over ten digits of an unknown.
        min_sds = reference.scale * reference.direction_scales.min(initial=1.0)
        rounding_error = np.max(np.spacing(np.abs(point)) / np.where(min_sds > 0, min_sds, np.inf))
        step = max(self.step, min(np.sqrt(rounding_error), _MAX_ROUNDING_STEP))

        def apply_curvature(rows: np.ndarray) -> np.ndarray:
            offsets = unwhiten(reference, rows)
            products = -hessian.evaluate(offsets, step, min_relative_step=_MIN_HESSIAN_STEP)
            failed = np.isnan(products).any(axis=1, keepdims=True)
            return np.where(failed, rows, pull_back(reference, _zero_nonfinite(products)))

        return pull_back(reference, center), apply_curvature

    def _evaluate_gradients(self, points: np.ndarray) -> np.ndarray:
        return self.evaluator.evaluate_gradients(self.target, points)[1]


@dataclass(frozen=True)
class DifferencedObjective(_TargetObjective):
    """For a black box that returns a log density: both derivatives from differences of values."""

    has_cheap_curvature = False

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log density of each row, and its derivative along each direction."""
        precision = self.get_precision()
        chunks = _differentiate_in_chunks(self._evaluate, 1, points, directions, precision)
        _, centers, derivatives = zip(*chunks, strict=True)
        return np.concatenate(centers)[:, 0], np.concatenate(derivatives)[..., 0]

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature."""
        precision, noise = self.get_precision(), self.estimate_noise(point)
        axes, origin = unwhiten(reference, np.eye(len(point))), point[None]

        def choose_steps(directions: np.ndarray, order: int, precise_step: float) -> np.ndarray:
            if not precision.is_low_precision:
                return precision.choose_steps(directions, precise_step)
            # The first bound applies to a prior-scale reference, the second to a posterior one.
            lengths, exponent = precision.measure_lengths(directions), 1 / (order + 2)
            steps = np.minimum(precision.step ** (3 * exponent) / lengths, (10 * noise) ** exponent)
            return np.maximum(steps, min(10 * precision.relative_noise, precision.step) / lengths)

        def estimate_gradients(points: np.ndarray, order: int = 2) -> np.ndarray:
            steps = choose_steps(axes, order, 1e-3)
            return differentiate(self._evaluate, points, axes, steps, central=True)[1][..., 0]

        center = _zero_nonfinite(estimate_gradients(origin, 1))

        def apply_curvature(rows: np.ndarray) -> np.ndarray:
            offsets = unwhiten(reference, rows)
            products = -differentiate(
                lambda points: np.vstack([estimate_gradients(x[None]) for x in points]),
                origin,
                offsets,
                choose_steps(offsets, 2, 1e-2),
                central=precision.is_low_precision,
                centers=center,
            )[1][0]
            return np.where(np.isnan(products), rows, products)

        return center[0], apply_curvature

    def _evaluate(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate_log_densities(points)[:, None]


@dataclass(frozen=True)
class GaussNewtonObjective(_TargetObjective):
    """For a density ``outer(z, predict(z))``: the Hessian with `predict` taken as linear.

    Without an adjoint, the Jacobian of `predict` costs one solve per unknown.
    """

    predict: CompiledFunction
    n_predictions: int
    outer: Target  # with its gradient; takes z and the predictions, concatenated
    adjoint: CompiledFunction | None  # takes z and a cotangent, concatenated

    @property
    def has_cheap_curvature(self) -> bool:
        """Whether products reuse a stored Jacobian."""
        return self.adjoint is None

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log density of each row, and its derivative along each direction."""
        n = points.shape[1]
        if self.adjoint is not None:
            predictions = self.evaluate_predictions(points)
            log_densities, gradients = self.evaluate_outer(points, predictions)
            gradients = gradients[:, :n] + self._apply_adjoint(points, gradients[:, n:])
            return log_densities, _project_gradients(gradients, directions)
        results = []
        for chunk, predictions, jacobians in _differentiate_in_chunks(
            self.evaluate_predictions, self.n_predictions, points, directions, self.get_precision()
        ):
            log_densities, gradients = self.evaluate_outer(chunk, predictions)
            chained = np.einsum("krm,km->kr", jacobians, gradients[:, n:])
            direct = _project_gradients(gradients[:, :n], directions)
            results.append((log_densities, direct + chained))
        log_densities, derivatives = map(np.concatenate, zip(*results, strict=True))
        return log_densities, derivatives

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature."""
        n, step = len(point), 1e-5
        derivative = LocalDerivative(self.evaluate_predictions, point, self.get_precision())
        joint = np.concatenate([point, derivative.value])
        center = _zero_nonfinite(evaluate_gradients(self.outer, joint[None]))
        if self.adjoint is None:
            blocks = [derivative.evaluate(axes, step) for axes in _iterate_axes(reference)]
            jacobian = _zero_nonfinite(np.vstack(blocks))

        def whiten_gradients(gradients: np.ndarray) -> np.ndarray:
            if self.adjoint is None:
                return pull_back(reference, gradients[:, :n]) + gradients[:, n:] @ jacobian.T
            vjp = self._apply_adjoint(np.tile(point, (len(gradients), 1)), gradients[:, n:])
            return pull_back(reference, gradients[:, :n] + vjp)

        def apply_curvature(rows: np.ndarray) -> np.ndarray:
            offsets = unwhiten(reference, rows)
            if self.adjoint is None:
                changes = rows @ jacobian
            else:
                changes = _zero_nonfinite(derivative.evaluate(offsets, step))
            function = partial(evaluate_gradients, self.outer)
            directions = np.hstack([offsets, changes])
            products = -differentiate(function, joint[None], directions, step, centers=center)[1][0]
            failed = np.isnan(products).any(axis=1, keepdims=True)
            return np.where(failed, rows, whiten_gradients(_zero_nonfinite(products)))

        return whiten_gradients(center)[0], apply_curvature

    def evaluate_predictions(self, points: np.ndarray) -> np.ndarray:
        """Return the predictions for each row."""
        return self.evaluator.evaluate_outputs(self.predict, points, self.n_predictions)

    def evaluate_outer(self, points: np.ndarray, predictions: np.ndarray) -> ArrayPair:
        """Return the log densities and the gradients of `outer`, which are zero at a failure."""
        joint = np.hstack([points, predictions])
        log_densities = evaluate_rows(self.outer, joint, gradients := np.empty_like(joint))
        log_densities[np.isnan(predictions).all(axis=1)] = -np.inf
        is_valid = log_densities[:, None] > -np.inf
        return log_densities, np.where(is_valid, _zero_nonfinite(gradients), 0.0)

    def _apply_adjoint(self, points: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        assert self.adjoint is not None
        arguments, size = np.hstack([points, cotangents]), points.shape[1]
        return _zero_nonfinite(self.evaluator.evaluate_outputs(self.adjoint, arguments, size))


class SmoothedObjective(NamedTuple):
    """A posterior with some priors replaced by diagonal Gaussians of the same variance.

    The curvature of a sparsity prior at the mode is infinite or zero, so it does not indicate the
    posterior's width.
    """

    posterior: Objective
    prior: Objective  # the priors that are replaced
    mean: np.ndarray
    precision: np.ndarray  # zero for the variables that keep their priors

    @property
    def has_cheap_curvature(self) -> bool:
        """Whether products with the curvature cost far less than a new gradient."""
        return self.posterior.has_cheap_curvature

    def evaluate_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row."""
        log_densities = self.posterior.evaluate_log_densities(points)
        prior = np.where(log_densities > -np.inf, self.prior.evaluate_log_densities(points), 0)
        return np.asarray(log_densities - prior - 0.5 * (points - self.mean) ** 2 @ self.precision)

    def estimate_noise(self, point: np.ndarray) -> float:
        """Return the noise sd of the log density at `point`."""
        return self.posterior.estimate_noise(point)

    def evaluate_derivatives(self, points: np.ndarray, directions: np.ndarray | None) -> ArrayPair:
        """Return the log density of each row, and its derivative along each direction."""
        log_densities, derivatives = self.posterior.evaluate_derivatives(points, directions)
        is_valid = log_densities > -np.inf
        log_priors, prior_derivatives = self.prior.evaluate_derivatives(points, directions)
        offsets = points - self.mean
        log_densities -= np.where(is_valid, log_priors, 0) + 0.5 * offsets**2 @ self.precision
        derivatives -= prior_derivatives + _project_gradients(offsets * self.precision, directions)
        return log_densities, np.where(is_valid[:, None], derivatives, 0.0)

    def expand_quadratic(self, reference: Reference, point: np.ndarray) -> Expansion:
        """Return the whitened gradient and curvature."""
        gradient, posterior_curvature = self.posterior.expand_quadratic(reference, point)
        prior_gradient, prior_curvature = self.prior.expand_quadratic(reference, point)

        def apply_precision(offsets: np.ndarray) -> np.ndarray:
            return pull_back(reference, offsets * self.precision)

        def apply_curvature(rows: np.ndarray) -> np.ndarray:
            gaussian_term = apply_precision(unwhiten(reference, rows))
            return posterior_curvature(rows) - prior_curvature(rows) + gaussian_term

        return gradient - prior_gradient - apply_precision(point - self.mean), apply_curvature
