"""Directional derivatives of a row-wise function, by batched finite differences."""

from functools import cached_property

import numpy as np

from pymc_inverse.optimize.precision import Precision, estimate_local_noise
from pymc_inverse.runtime.evaluation import RowEvaluator

# The step search for a low-precision solver. An irrational ratio decorrelates the rounding errors.
_STEP_RATIO = 6**0.5
_MAX_STEP_CHANGES = 16
_TARGET_RELATIVE_ERROR, _POOR_RELATIVE_ERROR = 1e-3, 0.05
_MAX_STEP = 3.0  # in units of `Precision.scale`
# A step must change some coordinate by this fraction, or rounding of the point would corrupt it.
_MIN_RELATIVE_STEP = 1e-11


def differentiate(
    function: RowEvaluator,
    points: np.ndarray,
    directions: np.ndarray,
    steps: np.ndarray | float,
    *,
    central: bool = False,
    centers: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values (k, m) at `points` (k, n) and derivatives (k, r, m) along `directions`.

    Row j of `directions` (r, n) is multiplied by ``steps[j]``. `centers` are the values at
    `points`, if known. After a failed solve the opposite side is used, which costs forward
    differences a second batch. A derivative is NaN if both sides fail.
    """
    (point_count, size), direction_count = points.shape, len(directions)
    steps = np.broadcast_to(steps, direction_count)[:, None]
    offsets = steps * directions
    sides = np.stack([offsets, -offsets] if central else [offsets])
    neighbors = (points[None, :, None] + sides[:, None]).reshape(-1, size)
    if centers is None:
        centers, values = np.split(function(np.vstack([points, neighbors])), [point_count])
    else:
        values = function(neighbors)
    values = values.reshape(len(sides), point_count, direction_count, centers.shape[1])
    is_defined = np.isfinite(centers)[:, None]
    failed = (is_defined & ~np.isfinite(values)).any(axis=-1)
    with np.errstate(invalid="ignore", over="ignore"):
        changes = values[0] - centers[:, None]
        if central:
            backward = centers[:, None] - values[1]
            changes[failed[0]] = backward[failed[0]]
            backward[failed[1]] = changes[failed[1]]
            changes = (changes + backward) / 2
        elif failed.any():
            rows, columns = np.nonzero(failed[0])
            changes[rows, columns] = centers[rows] - function(points[rows] - offsets[columns])
        derivatives = changes / steps
    derivatives[~np.isfinite(derivatives)] = np.nan
    return centers, derivatives


class LocalDerivative:
    """The derivative of a function at one point, with steps adapted to the solver's precision.

    For a low-precision solver each direction's step is searched for, by comparing the central
    differences at consecutive steps with each other and with the noise at the point.

    References
    ----------
    Shi, Xie, Xuan and Nocedal (2022), "Adaptive finite-difference interval estimation for noisy
    derivative-free optimization", SIAM Journal on Scientific Computing 44.
    """

    def __init__(
        self,
        function: RowEvaluator,
        point: np.ndarray,
        precision: Precision,
        center: np.ndarray | None = None,
    ) -> None:
        self.function, self.point, self.precision = function, point, precision
        self.value = function(point[None])[0] if center is None else center

    def evaluate(
        self,
        directions: np.ndarray,
        step: float,
        central: bool = False,
        min_relative_step: float = _MIN_RELATIVE_STEP,
    ) -> np.ndarray:
        """Return the derivative along each row; NaN where the solver fails on both sides.

        The other arguments apply to a precise solver. A `step` of 1 declares the function linear.
        """
        steps = self.precision.choose_steps(directions, step)
        if self.precision.is_low_precision and step < 1:
            return self._search_steps(directions, steps)
        with np.errstate(over="ignore"):
            changes = np.max(np.abs(directions) / (np.abs(self.point) + 1e-300), axis=1)
        steps = np.maximum(steps, min_relative_step / np.where(changes > 0, changes, np.inf))
        return self._differentiate(directions, steps, central)

    def _differentiate(
        self, directions: np.ndarray, steps: np.ndarray, central: bool = True
    ) -> np.ndarray:
        arguments = self.function, self.point[None], directions, steps
        return differentiate(*arguments, central=central, centers=self.value[None])[1][0]

    def _search_steps(self, directions: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Scale each step up if noise dominates its error, and down if truncation does."""
        small = self._differentiate(directions, steps)
        large = self._differentiate(directions, steps * _STEP_RATIO)
        errors, is_noise = self._estimate_errors(small, large, steps, large != 0)
        best = np.where(np.isnan(large), small, (small + large) / 2)
        # If the error is still large, the step was scaled the wrong way, so try the other.
        passes = (is_noise, _TARGET_RELATIVE_ERROR), (~is_noise, _POOR_RELATIVE_ERROR)
        for grows, threshold in passes:
            for upward in (True, False):
                rows = np.flatnonzero((grows == upward) & (errors > threshold))
                if len(rows):
                    pair = small[rows], large[rows]
                    best[rows], errors[rows] = self._scale_steps(
                        directions[rows], steps[rows], pair, best[rows], errors[rows], upward
                    )
        return best

    def _scale_steps(
        self,
        directions: np.ndarray,
        steps: np.ndarray,
        pair: tuple[np.ndarray, np.ndarray],
        best: np.ndarray,
        best_errors: np.ndarray,
        upward: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scale the steps up or down while the errors fall; return the best estimates and errors.

        `pair` holds the estimates at `steps` and at the next larger steps.
        """
        precision, (small, large) = self.precision, pair
        local_lengths = precision.localize(self.point).measure_lengths(directions)
        wide = precision._replace(scale=np.maximum(precision.scale, np.abs(self.point)))
        min_steps = 3 * precision.relative_noise / local_lengths
        max_steps = _MAX_STEP / wide.measure_lengths(directions)
        is_affected, active = large != 0, np.arange(len(steps))
        for _ in range(_MAX_STEP_CHANGES):
            steps = steps * _STEP_RATIO if upward else steps / _STEP_RATIO
            trial = steps * _STEP_RATIO if upward else steps
            active = active[(trial <= max_steps if upward else trial >= min_steps)[active]]
            if not len(active):
                break
            new = self._differentiate(directions[active], trial[active])
            small[active], large[active] = (large[active], new) if upward else (new, small[active])
            is_affected[active] |= new != 0
            errors, _ = self._estimate_errors(
                small[active], large[active], steps[active], is_affected[active]
            )
            is_better = errors < best_errors[active]
            improved = active[is_better]
            best[improved] = (small[improved] + large[improved]) / 2
            best_errors[improved] = errors[is_better]
            # Far from the optimal step the error is near 1, and need not fall at every change.
            is_far = best_errors[active] > 0.3
            active = active[(is_better | is_far) & (errors > _TARGET_RELATIVE_ERROR)]
        return best, best_errors

    def _estimate_errors(
        self, small: np.ndarray, large: np.ndarray, steps: np.ndarray, is_affected: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the relative error of each pair of estimates, and whether noise explains it."""
        noise, units = self._noise_and_units
        is_defined = np.isfinite(self.value)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            small, large = (np.where(is_defined, x, 0) / units for x in (small, large))
            noise_errors = np.linalg.norm(is_affected * noise / units, axis=1) / steps / 2**0.5
            discrepancies = np.linalg.norm(small - large, axis=1)
            # Exact outputs must not mask the errors of the noisy outputs.
            signals = np.linalg.norm(large * (noise > 0.01 * units), axis=1)
            signals = np.where(signals > 0, signals, np.linalg.norm(large, axis=1))
            errors = np.maximum(discrepancies, noise_errors) / signals
        is_noise = (discrepancies <= 3 * noise_errors) | ~small.any(axis=1)
        return np.where(np.isnan(errors), np.inf, errors), is_noise

    @cached_property
    def _noise_and_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Each output's noise sd, and a positive unit in which the outputs are comparable."""
        precision = self.precision
        noise, slopes = estimate_local_noise(self.function, self.point, self.value, precision)
        units = np.maximum(noise, precision.relative_noise * slopes)
        return noise, np.where(units > 0, units, np.median(units[units > 0]) if units.any() else 1)
