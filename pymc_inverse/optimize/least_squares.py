"""The mode of a density that is a sum of squares, by SciPy's scaled trust-region solver."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from pymc_inverse.gaussian.reference import (
    Reference,
    build_from_factor,
    build_reference,
    rescale_directions,
)
from pymc_inverse.optimize.finite_differences import LocalDerivative
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.runtime.evaluation import RowEvaluator

_MAX_STEP_COUNT = 1500
_RELATIVE_STEP = 1.5e-8  # the square root of float64's epsilon
# The length of the last Gauss-Newton step, in sds. A low-precision solver resolves no less.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 0.3
_STALLED_TOLERANCE = 1e-2  # accepted where rounding stops the solver sooner
# The sd assigned to a flat prior in directions that the data do not inform, in units of `scale`.
_FLAT_WIDTH = 1e3


class SumOfSquares(NamedTuple):
    """The cost ``‖evaluate_residuals(z)‖² + ‖(z - prior_mean) * prior_weights‖²``."""

    evaluate_residuals: RowEvaluator
    data_norm: float  # in the residuals' units; it sets their rounding error
    prior_mean: np.ndarray
    prior_weights: np.ndarray  # zero for a flat prior


def minimize_sum_of_squares(
    cost: SumOfSquares, start: np.ndarray, scale: np.ndarray, precision: Precision
) -> tuple[Reference, bool]:
    """Return the Gauss-Newton Gaussian at the minimum, and whether it met the tolerance.

    `scale` holds a typical change of each unknown. The residuals must be finite at `start`.

    References
    ----------
    Moré (1978), "The Levenberg-Marquardt algorithm: implementation and theory".
    Bates and Watts (1981), "A relative offset orthogonality convergence criterion for nonlinear
    least squares", Technometrics 23.
    """
    tolerance = _LOW_PRECISION_TOLERANCE if precision.is_low_precision else _TOLERANCE
    model = _LinearizedCost(cost, start, scale, precision)
    _run_solver(model, "jac", tolerance)
    # Scaling by the Jacobian lets an unknown of low sensitivity reach a flat region in one step.
    has_moved = not np.array_equal(model.point, start)
    if has_moved and (model.distance > max(tolerance, _STALLED_TOLERANCE) or model.is_singular):
        other = _LinearizedCost(cost, start, scale, precision)
        _run_solver(other, scale, tolerance)
        model = other if other.residual_norm < model.residual_norm else model
    return (
        model.build_gaussian(),
        model.distance < _STALLED_TOLERANCE and not precision.is_low_precision,
    )


def _run_solver(model: _LinearizedCost, x_scale: np.ndarray | str, tolerance: float) -> None:
    """Move `model` from its point to the minimum."""

    def stop_if_converged(intermediate_result: Any) -> None:
        if model.distance < tolerance:
            raise StopIteration

    start = model.point
    with np.errstate(all="ignore"):
        model.evaluate_jacobian(start)
        if model.distance < tolerance:
            return
        # SciPy's first trust radius is the norm of its initial value, so the origin is shifted to
        # give an unknown that starts near zero a radius of its prior sd.
        radii = np.minimum(model.units, model.scale) * (model.cost.prior_weights > 0)
        initial = np.maximum(np.abs(start), radii)
        optimize.least_squares(
            lambda x: model.evaluate_residuals(start + (x - initial)),
            initial,
            lambda x: model.evaluate_jacobian(start + (x - initial)),
            x_scale=x_scale,
            ftol=1e-14,
            xtol=1e-15,
            gtol=None,
            max_nfev=_MAX_STEP_COUNT,
            callback=stop_if_converged,
        )


class _LinearizedCost:
    """The residuals of a cost, with their Jacobian at the latest accepted point."""

    def __init__(
        self, cost: SumOfSquares, start: np.ndarray, scale: np.ndarray, precision: Precision
    ) -> None:
        self.cost, self.scale, self.precision = cost, scale, precision
        # The change of each unknown that changes the predictions by their own magnitude.
        self.units = np.broadcast_to(precision.localize(start).scale, len(start))
        self.point, self.jacobian, self.distance = start, np.empty(0), np.inf
        self.residual_norm, self.is_singular = np.inf, False
        self._latest = start, cost.evaluate_residuals(start[None])[0]

    def evaluate_residuals(self, point: np.ndarray) -> np.ndarray:
        """Return the data's residuals followed by the prior's."""
        cost = self.cost
        if not np.array_equal(point, self._latest[0]):
            self._latest = point, cost.evaluate_residuals(point[None])[0]
        return np.concatenate([self._latest[1], (point - cost.prior_mean) * cost.prior_weights])

    def evaluate_jacobian(self, point: np.ndarray) -> np.ndarray:
        """Return the Jacobian of `evaluate_residuals`, and update what depends on it."""
        if self.jacobian.size and np.array_equal(point, self.point):
            return self.jacobian
        cost, residuals = self.cost, self.evaluate_residuals(point)
        misfits = self._latest[1]
        derivative = LocalDerivative(cost.evaluate_residuals, point, self.precision, misfits)
        jacobian = derivative.evaluate(np.diag(self.units), _RELATIVE_STEP).T / self.units
        jacobian = np.where(np.abs(jacobian) < 1e150, jacobian, 0.0)
        self.point, self.jacobian = point, np.vstack([jacobian, np.diag(cost.prior_weights)])
        norms = np.linalg.norm(jacobian, axis=0)
        max_units = 100 * np.maximum(self.scale, np.abs(point))
        magnitude = max(cost.data_norm + np.linalg.norm(misfits), 1.0)
        self.units = magnitude / np.maximum(norms, magnitude / max_units)
        normalized = self.jacobian / np.maximum(np.hypot(norms, cost.prior_weights), 1e-300)
        step, _, rank, _ = linalg.lstsq(normalized, residuals, 1e-12, lapack_driver="gelsy")
        self.residual_norm = float(np.linalg.norm(residuals))
        has_no_effect = norms * max_units < 1e-4 * magnitude
        self.is_singular = rank < len(point) or bool(np.any(has_no_effect[cost.prior_weights == 0]))
        # If the model overstates the noise sd, the RMS residual is used instead.
        noise_sd = np.clip(self.residual_norm / len(misfits) ** 0.5, 1e-8, 1.0)
        self.distance = float(np.linalg.norm(normalized @ step) / noise_sd)
        return self.jacobian

    def build_gaussian(self) -> Reference:
        """Return the Gaussian whose precision is the Gauss-Newton matrix."""
        point, scale, weights = self.point, self.scale, self.cost.prior_weights
        flat_weights = 1 / (_FLAT_WIDTH * np.maximum(scale, np.abs(point)))
        matrix = np.vstack([self.jacobian, np.diag(flat_weights)[weights == 0]])
        norms = np.linalg.norm(matrix, axis=0)
        _, values, axes = linalg.svd(matrix / norms, full_matrices=False, lapack_driver="gesvd")
        factor = axes.T / np.maximum(values, 1e-14) / norms[:, None]
        axes, factors, _ = linalg.svd(factor / scale[:, None], lapack_driver="gesvd")
        if factors.min() < 1e-8 * max(factors.max(), 1):
            return build_from_factor(point, factor)
        return rescale_directions(build_reference(point, scale), axes.T, factors, 1e-8)
