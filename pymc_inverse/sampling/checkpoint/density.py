"""Compares a model's density with saved values of it, to within its solver's noise.

Code cannot be compared, but a changed prior, noise level or solver changes the density.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import find_starting_point
from pymc_inverse.model.variables import Point
from pymc_inverse.runtime.target import evaluate_state

# The noise is measured beside this many points, and by at least this many repeated solves.
_NOISE_POINT_COUNT, _MIN_REPEAT_COUNT = 4, 16
# In sds of the difference of two evaluations. The sd is an estimate, and the noise is skewed.
_MAX_SCORE = 8.0
# Newton's method usually stops far below its tolerance, so its errors have rare outliers. These
# are accepted between two limits, in nats, that are too small to affect a posterior.
_MAX_OUTLIER_SCORE, _OUTLIER_LIMITS = 1000.0, (1e-4, 1e-2)
# Two measurements of one solver's precision can differ by this factor.
_MAX_NOISE_RATIO = 100.0
_MIN_RELATIVE_NOISE = 1e-10


class Density:
    """A model's log density, evaluated by PyMC.

    Parameters
    ----------
    terms
        The variables and potentials whose log densities are summed; by default all.
    """

    def __init__(self, model: pm.Model, terms: Sequence[Variable] | None = None) -> None:
        self.model, self._terms = model, terms

    def choose_start_points(self) -> list[Point]:
        """Return the points at which a new checkpoint records the density."""
        return [self.model.initial_point(0)]

    def evaluate(self, points: Sequence[Point]) -> np.ndarray:
        """Return a row for each point, whose first entry is the log density or -inf."""
        # The points may come from another model, in which a variable has another transform.
        defaults = self.model.initial_point(0)
        values = [self._function({k: x.get(k, v) for k, v in defaults.items()}) for x in points]
        return np.where(np.isnan(values), -np.inf, values)[:, None]

    def get_relative_noise(self) -> float | None:
        """Return the solver's `Precision.relative_noise`, if it can be measured."""
        return None

    def find_difference(
        self,
        points: Sequence[Point],
        expected: np.ndarray,
        saved_relative_noise: float | None = None,
        tolerance: float = 1e-9,
    ) -> str | None:
        """Describe the largest difference from `expected`, or return None if noise explains it.

        Parameters
        ----------
        expected
            An earlier result of `evaluate`. Only its finite values are compared.
        saved_relative_noise
            The result of `get_relative_noise` at that time. It limits the noise that is allowed
            for, since a solver that has become noisier has changed.
        tolerance
            The relative and absolute rounding error of a precise solver.
        """
        is_unknown = ~np.isfinite(expected)
        if is_unknown.all():
            return None
        actual = self.evaluate(points)
        expected, is_unknown = expected.reshape(actual.shape), is_unknown.reshape(actual.shape)
        is_equal = np.isclose(actual, expected, rtol=tolerance, atol=tolerance) | is_unknown
        if is_equal.all():
            return None
        differences = np.subtract(actual, expected, out=np.zeros_like(actual), where=~is_equal)
        order = np.argsort(-np.abs(differences).max(axis=1))
        repeat_count = max(2, math.ceil(_MIN_REPEAT_COUNT / len(points)))
        repeats = np.vstack([actual[:, 0], self._evaluate_repeats(points, repeat_count)])
        # A point at which the solver fails intermittently cannot be compared.
        is_usable = np.isfinite(repeats).all(axis=0) | (repeats == actual[:, 0]).all(axis=0)
        if is_usable.any():
            order = order[is_usable[order]]
        ordered_points = [points[index] for index in order]
        noise = self._estimate_noise(ordered_points, repeats[:, order])
        if saved_relative_noise is not None and (current := self.get_relative_noise()):
            allowed = _MAX_NOISE_RATIO * (saved_relative_noise + _MIN_RELATIVE_NOISE)
            noise *= min(1, allowed / current)
        if _is_within_noise(np.abs(differences[order]).max(axis=1), noise):
            return self._find_mean_shift(ordered_points, expected[order, 0])
        row, column = order[0], np.abs(differences[order[0]]).argmax()
        return (
            f"a log density of {expected[row, column]:.10g} is now {actual[row, column]:.10g}, and "
            f"the solver's noise in it has an sd of {noise:.2g}"
        )

    @cached_property
    def _function(self) -> Callable[[Point], float]:
        return self.model.compile_logp(self._terms, mode="FAST_COMPILE")  # type: ignore[no-any-return]

    def _find_mean_shift(self, points: Sequence[Point], expected: np.ndarray) -> str | None:
        """Describe a change that only the mean of many solves shows, or return None."""
        return None

    def _evaluate_repeats(self, points: Sequence[Point], count: int) -> np.ndarray:
        """Return `count` rows of log densities in which each point follows another one, or itself.

        The error of a warm-started solver depends on how far away the previous solve was.
        """
        rows, indices = [], list(range(len(points)))
        for _ in range(count):
            indices = indices[::-1]
            rows.append(self.evaluate([points[index] for index in indices])[indices, 0])
        return np.array(rows)

    def _estimate_noise(self, points: Sequence[Point], repeats: np.ndarray) -> float:
        """Return the noise sd of the log density at `points`, of which the first matter most."""
        finite = repeats[:, np.isfinite(repeats).all(axis=0)]
        return float(np.sqrt(finite.var(axis=0, ddof=1).mean())) if finite.size else 0.0


class CompiledDensity(Density):
    """The log density and the log likelihood of a model that has continuous variables."""

    def __init__(self, model: pm.Model, problem: Problem) -> None:
        super().__init__(model)
        self._problem = problem

    def choose_start_points(self) -> list[Point]:
        """Return a point of positive density and, since a start is often degenerate, one nearby."""
        problem = self._problem
        rng, example = np.random.default_rng(0), dict(problem.block.example_point)
        z = find_starting_point(problem, problem.get_target(problem.has_gradient), example, rng)
        nearby = z + 1e-2 * problem.prior.scale * rng.standard_normal(problem.size)
        return [example | problem.layout.unflatten(problem.to_values(x)[0]) for x in (z, nearby)]

    def evaluate(self, points: Sequence[Point]) -> np.ndarray:
        """Return the log density and the log likelihood at each point."""
        problem = self._problem

        def evaluate_at(z: np.ndarray) -> np.ndarray:
            values = evaluate_state(problem.get_single_solve_target(problem.has_gradient), z).values
            return values - [problem.to_values(z)[1], 0.0]

        return self._map_points(evaluate_at, points)

    def get_relative_noise(self) -> float:
        """Return the solver's `Precision.relative_noise`."""
        return self._problem.precision.relative_noise

    def _find_mean_shift(self, points: Sequence[Point], expected: np.ndarray) -> str | None:
        if not self._problem.precision.is_stochastic:
            return None
        repeats = self._evaluate_repeats(points, _MIN_REPEAT_COUNT)
        is_finite = np.isfinite(repeats).all(axis=0) & np.isfinite(expected)
        repeats, expected = repeats[:, is_finite], expected[is_finite]
        if not is_finite.any() or not np.median(sds := repeats.std(axis=0, ddof=1)):
            return None
        # The noise grows with the misfit. The median keeps a low estimate from raising a score.
        scores = (repeats.mean(axis=0) - expected) / np.maximum(sds, np.median(sds))
        if (rms_score := np.sqrt(np.mean(scores**2))) <= _compute_max_rms_score(len(scores)):
            return None
        return f"the mean log density has changed by {rms_score:.1f} times the solver's noise sd"

    def _estimate_noise(self, points: Sequence[Point], repeats: np.ndarray) -> float:
        noise = super()._estimate_noise(points, repeats)
        if self._problem.precision.is_stochastic:
            return noise
        # Repeats do not show rounding, nor all of a warm-started solver's error.
        local = self._map_points(self._problem.estimate_density_noise, points[:_NOISE_POINT_COUNT])
        return max(float(np.sqrt(np.mean(local**2))), noise)

    def _map_points(
        self, function: Callable[[np.ndarray], ArrayLike], points: Sequence[Point]
    ) -> np.ndarray:
        """Apply a function of z, and restore the context, which a running chain may share."""
        context = self._problem.context
        previous = dict(zip(context.variables, context.values, strict=True))
        results = []
        for point in points:
            context.update(point)
            results.append(function(self._problem.from_point(point)))
        context.update(previous)
        return np.array(results)


def _is_within_noise(differences: np.ndarray, noise: float) -> bool:
    """Return whether two evaluations with the sd `noise` can have these absolute differences."""
    if noise and differences.max() <= np.clip(_MAX_OUTLIER_SCORE * noise, *_OUTLIER_LIMITS):
        return True
    scores = differences / (np.sqrt(2) * noise) if noise else np.array([np.inf])
    rms_score = np.sqrt(np.mean(scores**2))
    return bool(scores.max() <= _MAX_SCORE and rms_score <= _compute_max_rms_score(len(scores)))


def _compute_max_rms_score(point_count: int) -> float:
    """Noise averages out, so a smaller difference suffices if many points have it."""
    return 1 + (_MAX_SCORE - 1) / math.sqrt(point_count)
