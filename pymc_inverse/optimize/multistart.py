"""Batched limited-memory BFGS: each iteration evaluates all starts at once.

SciPy's optimizers take one start at a time. Their overhead would exceed the cost of most models,
and their evaluations could not be distributed among workers.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.gaussian.eigen import Operator
from pymc_inverse.runtime.vectors import axpby, copy_vector, dot

type Derivatives = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

HISTORY_LENGTH = 8
# Short first steps, in prior sds, keep a start in the basin that it was drawn in.
_INITIAL_RADIUS = 0.2
# Convergence requires this many consecutive steps with a predicted gain under `_SMALL_GAIN`.
_SMALL_STEP_COUNT, _SMALL_GAIN = 3, 2e-3
_SUFFICIENT_GAIN = 1e-4


class _Rows(NamedTuple):
    """The state of each start."""

    points: np.ndarray
    log_densities: np.ndarray
    gradients: np.ndarray
    radii: np.ndarray
    scales: np.ndarray  # the factor of the initial inverse Hessian
    small_step_counts: np.ndarray
    # Ring buffers of the latest steps, the gradient's decrease over each, and 1 / their product.
    steps: np.ndarray  # [row, slot, coordinate]
    changes: np.ndarray
    reciprocals: np.ndarray  # 0 for a slot that is not used


class BatchOptimizer:
    """Maximizes a log density from each row of `points`, with a trust radius for each row.

    Parameters
    ----------
    evaluate
        Returns the log density of each point, and its gradient in the coordinates of a step.
    displace
        Maps steps to offsets of the points.
    normals
        Unit vectors, one for each row, that its steps are orthogonal to. By default steps are free.
    """

    def __init__(
        self,
        evaluate: Derivatives,
        displace: Operator,
        points: np.ndarray,
        normals: np.ndarray | None = None,
    ) -> None:
        self._evaluate, self._displace, self._normals = evaluate, displace, normals
        self.indices, count = np.arange(len(points)), len(points)  # of the rows among the starts
        log_densities, gradients = self._evaluate_projected(points)
        history_shape = count, HISTORY_LENGTH, gradients.shape[1]
        self._rows = _Rows(
            points.copy(),
            log_densities,
            gradients,
            radii=np.full(count, _INITIAL_RADIUS),
            scales=np.ones(count),
            small_step_counts=np.zeros(count, dtype=int),
            steps=np.empty(history_shape),
            changes=np.empty(history_shape),
            reciprocals=np.zeros((count, HISTORY_LENGTH)),
        )
        self._step_count = 0
        self._precondition: Operator = np.copy
        self.keep_rows(log_densities > -np.inf)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def points(self) -> np.ndarray:
        """The current point of each row."""
        return self._rows.points

    @property
    def log_densities(self) -> np.ndarray:
        """The log density at `points`."""
        return self._rows.log_densities

    @property
    def has_converged(self) -> np.ndarray:
        """Whether each row's predicted gains have fallen below `_SMALL_GAIN`."""
        return self._rows.small_step_counts >= _SMALL_STEP_COUNT

    def set_preconditioner(self, multiply: Operator) -> None:
        """Use `multiply` as the initial inverse Hessian, and clear the L-BFGS history."""
        self._precondition = multiply
        self._rows.scales[:] = 1
        self._rows.small_step_counts[:] = self._rows.reciprocals[:] = 0

    def keep_rows(self, rows: np.ndarray) -> None:
        """Discard all starts except `rows`."""
        self.indices, self._rows = self.indices[rows], _Rows._make(x[rows] for x in self._rows)
        self._normals = None if self._normals is None else self._normals[rows]

    @np.errstate(all="ignore")
    def take_step(self) -> None:
        """Take one trust-region step from every row, and keep it where the density increases."""
        rows, slot = self._rows, self._step_count % HISTORY_LENGTH  # it holds the oldest pair
        directions, coefficients = _run_first_loop(rows, slot)
        steps = np.ascontiguousarray(self._project(self._precondition(directions)))
        _run_second_loop(rows, slot, coefficients, steps)
        trials = rows.points + self._displace(steps)
        log_densities, gradients = self._evaluate_projected(trials)
        changes = rows.gradients - gradients
        scales = np.vecdot(steps, changes) / np.vecdot(changes, self._precondition(changes))
        _update_rows(rows, slot, steps, trials, log_densities, gradients, scales)
        self._step_count += 1

    def _evaluate_projected(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_densities, gradients = self._evaluate(points)
        with np.errstate(over="ignore", invalid="ignore"):
            has_gradient = np.isfinite(np.vecdot(gradients, gradients))
        gradients = self._project(np.where(has_gradient[:, None], gradients, 0.0))
        return np.where(has_gradient, log_densities, -np.inf), np.ascontiguousarray(gradients)

    def _project(self, rows: np.ndarray) -> np.ndarray:
        if self._normals is None:
            return rows
        return np.asarray(rows - np.vecdot(rows, self._normals)[:, None] * self._normals)


@njit(cache=True)
def _run_first_loop(rows: _Rows, oldest: int) -> tuple[np.ndarray, np.ndarray]:
    """Begin to apply the inverse Hessian to the gradients, by the recursion of Nocedal (1980)."""
    directions, coefficients = rows.gradients.copy(), np.empty_like(rows.reciprocals)
    for row in range(len(directions)):
        direction = directions[row]
        for age in range(1, HISTORY_LENGTH + 1):
            slot = (oldest - age) % HISTORY_LENGTH
            reciprocal = rows.reciprocals[row, slot]
            if reciprocal != 0:
                coefficient = reciprocal * dot(rows.steps[row, slot], direction)
                axpby(direction, 1.0, direction, -coefficient, rows.changes[row, slot])
                coefficients[row, slot] = coefficient
    return directions, coefficients


@njit(cache=True, error_model="numpy")
def _run_second_loop(rows: _Rows, oldest: int, coefficients: np.ndarray, steps: np.ndarray) -> None:
    """Turn preconditioned directions into steps within the trust radii, in place."""
    for row in range(len(steps)):
        step = steps[row]
        for i in range(len(step)):
            step[i] *= rows.scales[row]
        for index in range(HISTORY_LENGTH):
            slot = (oldest + index) % HISTORY_LENGTH
            reciprocal = rows.reciprocals[row, slot]
            if reciprocal != 0:
                product = reciprocal * dot(rows.changes[row, slot], step)
                axpby(step, 1.0, step, coefficients[row, slot] - product, rows.steps[row, slot])
        for i in range(len(step)):
            step[i] = step[i] if np.isfinite(step[i]) else 0.0
        factor = rows.radii[row] / np.sqrt(dot(step, step))
        if factor < 1:
            for i in range(len(step)):
                step[i] *= factor


@njit(cache=True, error_model="numpy")
def _update_rows(
    rows: _Rows,
    slot: int,
    steps: np.ndarray,
    trials: np.ndarray,
    log_densities: np.ndarray,
    gradients: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Accept or reject each row's trial point, and update its radius and its history."""
    for row in range(len(steps)):
        step, gradient = steps[row], rows.gradients[row]
        length, predicted = np.sqrt(dot(step, step)), dot(step, gradient)
        gain = log_densities[row] - rows.log_densities[row]
        count = rows.small_step_counts[row]
        rows.small_step_counts[row] = 0 if predicted > _SMALL_GAIN else count + 1
        rows.reciprocals[row, slot] = 0
        if not gain > _SUFFICIENT_GAIN * abs(predicted):
            # The radius shrinks to the maximum of the interpolating parabola.
            shrinkage = predicted / (2 * (predicted - gain))
            rows.radii[row] = length * (min(shrinkage, 0.5) if shrinkage > 0.1 else 0.1)
            continue
        if 0 < scales[row] < np.inf:
            change = rows.changes[row, slot]
            axpby(change, 1.0, gradient, -1.0, gradients[row])
            copy_vector(rows.steps[row, slot], step)
            rows.reciprocals[row, slot], rows.scales[row] = 1 / dot(step, change), scales[row]
        else:  # the log density is convex here: clear the history, so the radius limits the step
            for other_slot in range(HISTORY_LENGTH):
                rows.reciprocals[row, other_slot] = 0
            rows.scales[row] *= 10
        rows.radii[row] = max(rows.radii[row], 2 * length)
        rows.log_densities[row] = log_densities[row]
        copy_vector(rows.points[row], trials[row])
        copy_vector(gradient, gradients[row])
