"""Jacobians of black boxes by finite differences."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from pymc_inverse.optimize.finite_differences import LocalDerivative, differentiate
from pymc_inverse.optimize.precision import (
    UNRESOLVED_RELATIVE_NOISE,
    Precision,
    measure_precision,
)
from pymc_inverse.runtime.arrays import flatten_arrays, split_vector
from pymc_inverse.runtime.evaluation import RowEvaluator
from pymc_inverse.runtime.validation import check_allocation

# A relative change of the outputs that has about four digits left after rounding.
_MIN_RELATIVE_CHANGE = 1e-12
_DEFAULT_STEP = 1e-6
# Noise above this relative level shows that the inputs' magnitudes understate their scale.
_MAX_RELATIVE_NOISE = 1e-3


class FiniteDifferences:
    """Finite differences, evaluated on `executor` if it is given.

    With a relative `step` they are forward differences. With None, the solver's precision is
    measured at the first Jacobian, and a low-precision solver gets central differences with
    larger steps.
    """

    def __init__(self, step: float | None, executor: Executor | None) -> None:
        if step is not None and not 0 < step < 1:
            raise ValueError(f"The finite-difference step must be between 0 and 1, not {step}.")
        self.step, self.executor = step or _DEFAULT_STEP, executor
        self._owner_pid = os.getpid()
        self._is_adaptive = step is None
        self._precisions: dict[int, Precision] = {}  # by the number of input values

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"executor": None}

    def compute_jacobian(
        self, function: Callable[[Sequence[np.ndarray]], np.ndarray], inputs: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Differentiate a vector function of several arrays; integer arrays get zero columns."""
        flat = flatten_arrays(inputs).astype(float)
        is_float = np.concatenate([np.full(x.size, x.dtype.kind == "f") for x in inputs])
        steps = flatten_arrays(map(self.compute_steps, inputs))[is_float]
        check_allocation(f"Finite differences in {len(flat):,} values", len(flat) ** 2)
        # An executor's threads and pipes do not survive a fork, so a worker solves serially.
        map_rows = self.executor.map if self.executor and os.getpid() == self._owner_pid else map

        def unflatten(row: np.ndarray) -> list[np.ndarray]:
            values = flat.copy()
            values[is_float] = row
            parts = zip(split_vector(values, [x.shape for x in inputs]), inputs, strict=True)
            return [part if x.dtype.kind == "f" else x for part, x in parts]

        def evaluate(rows: np.ndarray) -> np.ndarray:
            return np.array(list(map_rows(function, map(unflatten, rows))))

        point = flat[is_float]
        precision = self._get_precision(evaluate, point, steps / self.step)
        if precision.is_low_precision:
            precision = precision._replace(scale=np.maximum(precision.scale, np.abs(point)))
            derivative = LocalDerivative(evaluate, point, precision)
            derivatives = derivative.evaluate(np.eye(len(point)), 0.0)
        else:
            derivatives = self._differentiate_forward(evaluate, point, steps)
        jacobian = np.zeros((derivatives.shape[1], len(flat)))
        jacobian[:, is_float] = derivatives.T
        return jacobian

    def _differentiate_forward(
        self, evaluate: RowEvaluator, point: np.ndarray, steps: np.ndarray
    ) -> np.ndarray:
        axes, steps = np.eye(len(point)), (point + steps) - point
        centers, [derivatives] = differentiate(evaluate, point[None], axes, steps)
        # Retry with an absolute step where an input near zero had its step lost to rounding.
        changes = abs(derivatives) * steps[:, None]
        is_unresolved = (changes <= _MIN_RELATIVE_CHANGE * abs(centers)).all(axis=1)
        if (retry := is_unresolved & (steps < 1e-3 * self.step)).any():
            _, [retried] = differentiate(
                evaluate, point[None], axes[retry], self.step, centers=centers
            )
            derivatives[retry] = np.where(np.isnan(retried), derivatives[retry], retried)
        return np.asarray(derivatives)

    def _get_precision(
        self, evaluate: RowEvaluator, point: np.ndarray, scale: np.ndarray
    ) -> Precision:
        """Return the solver's precision, which is measured at the first point that it solves."""
        if self._is_adaptive and len(point) and len(point) not in self._precisions:
            precision = measure_precision(evaluate, point, scale)
            if precision and precision.relative_noise == UNRESOLVED_RELATIVE_NOISE:
                precision = measure_precision(evaluate, point, np.maximum(scale, 1.0))
            if precision:
                excess = max(precision.relative_noise / _MAX_RELATIVE_NOISE, 1.0)
                noise = precision.relative_noise / excess
                self._precisions[len(point)] = Precision(noise, precision.scale * excess)
        return self._precisions.get(len(point), Precision())

    def compute_steps(self, x: np.ndarray) -> np.ndarray:
        """Return each entry's step: relative to it, or to its array's typical size near zero."""
        size = np.abs(x.astype(float))
        typical = np.median(size[size > 0]) if size.any() else 1.0
        return np.asarray(self.step * np.maximum(size, 0.01 * typical))
