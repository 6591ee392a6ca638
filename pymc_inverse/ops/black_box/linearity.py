"""Verifies ``linear=True`` while the function is in use.

The checks follow the function's own inputs, so they cover the prior and the posterior of any method
without knowing either. A constant offset is allowed: samplers need only an affine function.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pymc_inverse.ops.black_box.solver import Solver
from pymc_inverse.runtime.arrays import flatten_arrays, split_vector

# Deviations below these fractions of the outputs' range and magnitude count as solver error.
_RANGE_RTOL, _MAGNITUDE_RTOL = 1e-2, 1e-3
# At large inputs each output has its own range, down to this fraction of the largest output.
_LARGE_MAGNITUDE_RTOL = 1e-7
# Large inputs, as multiples of the actual ones. Offsets and absolute rounding are negligible there.
_LARGE_FACTORS = (2.0**10, 2.0**20)
# The check at large inputs is repeated when the actual ones have grown by this factor.
_RADIUS_FACTOR = 16
_DERIVATIVE_RTOL = 1e-2
# Relative differences below this are floating-point error, and get no further solves.
_ROUNDING_RTOL = 1e-6
_MIN_SIGNAL_TO_NOISE = 10
_BISECTION_COUNT = 7
# Golden-section spacing, so that no odd function or rounding grid looks linear by symmetry.
_GOLDEN = (3 - math.sqrt(5)) / 2


class LinearityError(ValueError):
    """A function that was declared linear is not, or its derivative does not match it."""


class _Point(NamedTuple):
    """A value of the first input, and all outputs there as one vector."""

    input: np.ndarray
    output: np.ndarray


class LinearityMonitor:
    """Calls a solver, and checks it at each new scale of the inputs and of their increments."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self._call_count = self._check_count = 0
        self._checked_scales: set[tuple[int, int]] = set()
        self._checked_radius = self._gain = 0.0
        self._previous_input = np.empty(0)

    def compute_value(self, *arrays: np.ndarray) -> None:
        """Fill the outputs like `Solver.compute_value`, or raise `LinearityError`."""
        self.solver.compute_value(*arrays)
        x, previous = arrays[0], self._previous_input
        if x.dtype.kind != "f" or not x.size:
            return
        self._previous_input = x.copy()
        magnitude = float(abs(x).max())
        step = float(abs(x - previous).max()) if x.shape == previous.shape else magnitude
        if not math.isfinite(magnitude + step):
            return
        scales = (math.frexp(magnitude)[1] // 3, math.frexp(step)[1] // 3)  # powers of eight
        has_step = step > _ROUNDING_RTOL * magnitude
        self._call_count += has_step
        is_due = self._call_count >= 16 and self._call_count.bit_count() == 1
        needs_local_check = has_step and (is_due or scales not in self._checked_scales)
        needs_large_check = max(magnitude, 1.0) > self._checked_radius
        if not (needs_local_check or needs_large_check):
            return
        split = -len(self.solver.shapes)
        point = _Point(x, flatten_arrays(arrays[split:]))
        probe = _Probe(self.solver, arrays[:split], np.random.default_rng(self._check_count))
        with np.errstate(all="ignore"):
            if needs_large_check and np.isfinite(point.output).any():
                self._gain = probe.check_large_inputs(max(magnitude, 1.0))
                self._checked_radius = _RADIUS_FACTOR * max(magnitude, 1.0)
            if needs_local_check:
                probe.check_neighborhood(point, step, self._gain)
                self._checked_scales.add(scales)
        self._check_count += 1

    def compute_gradient(self, *arrays: np.ndarray) -> None:
        """Fill the gradients like `Solver.pull_back`. A graph may use them without the value."""
        shapes = self.solver.shapes
        inputs = arrays[: (len(arrays) - len(shapes)) // 2]
        if not self._checked_radius:
            self.compute_value(*inputs, *map(np.empty, shapes))
        self.solver.pull_back(*arrays)


class _Probe:
    """Varies a solver's first input. A failed solve gives NaN, which passes every comparison."""

    def __init__(
        self, solver: Solver, inputs: Sequence[np.ndarray], rng: np.random.Generator
    ) -> None:
        self.solver, self.inputs, self.rng = solver, inputs, rng
        self.output_size = sum(map(math.prod, solver.shapes))

    def check_neighborhood(self, center: _Point, step: float, gain: float) -> None:
        """Test a random line through an actual input, a few increments long.

        `gain` is the output for inputs of order one. It allows for a solver's absolute tolerance,
        which would otherwise look like a threshold at tiny inputs.
        """
        direction = 8 * step * self.rng.standard_normal(center.input.shape)
        points = [
            self._evaluate(center.input - _GOLDEN * direction),
            center,
            self._evaluate(center.input + (1 - _GOLDEN) * direction),
        ]
        outputs = np.array([point.output for point in points])
        deviations = _compute_deviations(points)
        tolerance = _RANGE_RTOL * _max_abs(np.ptp(outputs, axis=0))
        tolerance += _MAGNITUDE_RTOL * max(_max_abs(outputs), gain)
        error = _max_abs(deviations)
        if error > tolerance and error > _MIN_SIGNAL_TO_NOISE * self._measure_noise(points):
            raise self._make_nonlinearity_error(points, int(np.nanargmax(deviations)))

    def check_large_inputs(self, radius: float) -> float:
        """Test a line through the origin, where caps and powers dominate, and the derivatives.

        Return the gain: the largest change of an output for a unit change of the inputs.
        """
        shape = self.inputs[0].shape
        direction = radius * self.rng.choice([-1, 1], shape) * self.rng.uniform(0.5, 1.5, shape)
        origin = self._evaluate(np.zeros_like(direction))
        is_nonlinear, mismatch = np.ones(self.output_size, dtype=bool), None
        for factor in _LARGE_FACTORS:  # an error must appear at both factors
            end = self._evaluate(factor * direction)
            points = [self._evaluate(-0.5 * factor * direction), origin, end]
            atol = _LARGE_MAGNITUDE_RTOL * _max_abs(end.output) * _LARGE_FACTORS[0] / factor
            is_nonlinear &= self._find_nonlinear_outputs(points, atol)
            if factor == _LARGE_FACTORS[0] or mismatch:
                mismatch = self._compare_jvp(origin, end) or self._compare_vjp(origin, end)
            if not (is_nonlinear.any() or mismatch):
                return _max_abs(end.output - origin.output) / (factor * radius)
        if is_nonlinear.any():
            raise self._make_nonlinearity_error(points, int(is_nonlinear.argmax()))
        raise LinearityError(f"{self.solver.name} is declared linear, but its {mismatch}.")

    def _evaluate(self, x: np.ndarray) -> _Point:
        x = np.asarray(x, dtype=self.inputs[0].dtype)
        output = np.full(self.output_size, np.nan)
        with suppress(Exception):  # the solver may reject an input that no sampler would pass
            output = self.solver.compute_flat_value([x, *self.inputs[1:]])
        return _Point(x, np.where(np.isfinite(output), output, np.nan))

    def _evaluate_between(self, start: _Point, end: _Point, fraction: float) -> _Point:
        return self._evaluate(start.input + fraction * (end.input - start.input))

    def _measure_noise(self, points: list[_Point]) -> float:
        """Return the deviation left after bisection, which removes nonlinearity but not noise."""
        noise = _max_abs(self._evaluate(points[1].input).output - points[1].output)
        for _ in range(_BISECTION_COUNT):
            left, middle, right = points
            refined = [left, self._evaluate_between(left, middle, _GOLDEN), middle]
            refined += [self._evaluate_between(middle, right, _GOLDEN), right]
            triples = [refined[start : start + 3] for start in range(3)]
            points = max(triples, key=lambda triple: _max_abs(_compute_deviations(triple)))
        return max(noise, _max_abs(_compute_deviations(points)))

    def _find_nonlinear_outputs(self, points: list[_Point], atol: float) -> np.ndarray:
        ranges = np.ptp([point.output for point in points], axis=0)
        excess = _compute_deviations(points) - _RANGE_RTOL * ranges - atol
        if not (excess > 0).any():
            return excess > 0
        nearby = [self._evaluate_between(points[2], points[1], 0.01 * t) for t in (1, _GOLDEN)]
        return excess > _MIN_SIGNAL_TO_NOISE * _max_abs(_compute_deviations([*nearby, points[2]]))

    def _compare_jvp(self, origin: _Point, end: _Point) -> str | None:
        if not self.solver.jvp:
            return None
        outputs = [np.empty(shape) for shape in self.solver.shapes]
        tangents = [end.input, *(np.zeros(x.shape) for x in self.inputs[1:])]
        self.solver.push_forward(*self.inputs, *tangents, *outputs)
        expected = end.output - origin.output
        error, scale = _max_abs(flatten_arrays(outputs) - expected), _max_abs(expected)
        if not error > _DERIVATIVE_RTOL * scale + _MAGNITUDE_RTOL * _max_abs(end.output):
            return None
        return (
            f"jvp does not match it: for a random u, jvp(u) differs from G(u) - G(0) by "
            f"{error:.4g}, in values up to {scale:.4g}"
        )

    def _compare_vjp(self, origin: _Point, end: _Point) -> str | None:
        """Test the adjoint identity, and then again for the input value where it is worst."""
        if not self.solver.vjp:
            return None
        cotangent, gradient = self._pull_back(end.output - origin.output)

        def compute_products(point: _Point) -> tuple[float, float]:
            forward = np.nansum(cotangent * (point.output - origin.output))
            return float(forward), float(np.vdot(gradient, point.input))

        forward, adjoint = compute_products(end)
        error, typical, label = adjoint - forward, abs(forward) / end.input.size, "a random u"
        if _ROUNDING_RTOL * abs(forward) < abs(error) <= _DERIVATIVE_RTOL * abs(forward):
            indices, direction = np.arange(end.input.size), end.input
            while len(indices) > 1:
                first, second = np.array_split(indices, 2)
                forward, adjoint = compute_products(self._evaluate(_keep_entries(direction, first)))
                part = adjoint - forward
                is_in_first = abs(part) > abs(error - part)
                indices, error = (first, part) if is_in_first else (second, error - part)
            end = self._evaluate(_keep_entries(direction, indices))
            cotangent, gradient = self._pull_back(end.output - origin.output)
            forward, adjoint = compute_products(end)
            label = f"a u that is zero except at flat index {indices[0]}"
        rounding = _MAGNITUDE_RTOL * np.nansum(abs(cotangent * origin.output))
        if not abs(adjoint - forward) > _DERIVATIVE_RTOL * max(abs(forward), typical) + rounding:
            return None
        return (
            f"vjp is not its adjoint: for {label} and a cotangent w, vjp(w)·u is "
            f"{adjoint / forward:.4g} times w·(G(u) - G(0)), and the two must be equal. Look for a "
            "missing factor or transpose"
        )

    def _pull_back(self, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a random cotangent with the signs of `change`, so nothing cancels, and its vjp."""
        cotangent = np.nan_to_num(change) * self.rng.uniform(0.5, 1.5, len(change))
        gradients = [np.full(x.shape, np.nan) for x in self.inputs]
        if cotangent.any():
            cotangents = split_vector(cotangent, self.solver.shapes)
            self.solver.pull_back(*self.inputs, *cotangents, *gradients)
        return cotangent, gradients[0]

    def _make_nonlinearity_error(self, points: list[_Point], index: int) -> LinearityError:
        inputs = [np.array2string(p.input, precision=6, threshold=8) for p in points]
        return LinearityError(
            f"{self.solver.name} is declared linear, but is not linear in its first input. Output "
            f"value {index} is {points[0].output[index]:.6g} at {inputs[0]} and "
            f"{points[2].output[index]:.6g} at {inputs[2]}, so it should be "
            f"{_interpolate_middle(points)[index]:.6g} at {inputs[1]}, but is "
            f"{points[1].output[index]:.6g}. Remove linear=True, or any cap or threshold in the "
            "function; for an iterative solver, lower its tolerance."
        )


def _interpolate_middle(points: Sequence[_Point]) -> np.ndarray:
    """Return the outputs that an affine function would have at the second of three inputs."""
    left, middle, right = points
    fraction = np.divide(_max_abs(middle.input - left.input), _max_abs(right.input - left.input))
    return np.asarray(left.output + fraction * (right.output - left.output))


def _compute_deviations(points: Sequence[_Point]) -> np.ndarray:
    return np.abs(points[1].output - _interpolate_middle(points))


def _max_abs(values: Any) -> float:
    """Return the largest absolute value, ignoring NaN."""
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0.0))


def _keep_entries(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `x` with zeros at all other flat indices."""
    selected = np.zeros_like(x)
    selected.flat[indices] = x.flat[indices]
    return selected
