"""The Kalman filter and smoother in square-root form, and their linearized versions."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_inverse.filters.angles import raise_if_diffuse, unwrap_angles
from pymc_inverse.filters.base import (
    FilterMethod,
    FilterState,
    InputHistory,
    MethodConfig,
    WeightedSample,
)
from pymc_inverse.graph.dependencies import find_python_outputs
from pymc_inverse.graph.tensors import concatenate_flat
from pymc_inverse.optimize.precision import measure_precision
from pymc_inverse.smc.kalman_analysis import compute_analysis, draw_balanced_noise

type _Function = Callable[[np.ndarray], np.ndarray]
MAX_SIZE = 4096
_ANGLE_DRAW_COUNT = 4000
_DIFFERENCE_STEP, _COARSE_DIFFERENCE_STEP = 1e-6, 1.0  # in sds


class KalmanMethod(FilterMethod):
    """The state is ``mean + a @ covariance_factor``, for standard normal a.

    A function's Jacobian is found by differences along each row of the factor, so it needs no
    derivative. The ``backward_map`` from each a to the previous one gives a smoother with no matrix
    inversion.
    """

    name = "kalman"

    def __init__(self, config: MethodConfig, linearize: bool) -> None:
        super().__init__(config)
        space = self.space
        if (size := max(space.size, space.problem.size, space.noise_size)) > MAX_SIZE:
            raise ValueError(
                f"method='kalman' stores a dense covariance, so it takes at most {MAX_SIZE} "
                f"unknowns, not {size}. Use method='ensemble'."
            )
        residuals, constant = space.build_residuals()
        if not linearize:
            space.check_linear_gaussian()
        self._residual_fn = self.compile_rows(space.x, (constant, 0.0), residuals)
        self.is_exact = not linearize
        self.step_size = _DIFFERENCE_STEP if linearize else 1.0
        self._graphs = {
            "first state": ([space.initial_state], space.problem.block.z),
            "observation": ([residuals], space.x),
        }
        if space.dynamics:
            self._graphs["transition"] = (space.transition.graphs, space.transition.x)

    def initialize(self, rng: np.random.Generator) -> FilterState:
        """Return the prior, or a Gaussian with its location and scale."""
        prior, block = self.space.problem.prior, self.space.problem.block
        mean, sds = prior.mean.copy(), prior.scale.copy()
        if len(indices := block.find_indices(block.is_periodic)):
            angles = unwrap_angles(indices, self.draw_prior(rng, _ANGLE_DRAW_COUNT))[:, indices]
            mean[indices], sds[indices] = angles.mean(axis=0), angles.std(axis=0)
        mean, factor = self._propagate(
            self._unwrap_outputs(self.compute_initial_states), mean, np.diag(sds), "first state", {}
        )
        raise_if_diffuse(self.space.periodic, factor)
        return {"mean": mean, "covariance_factor": factor}

    def update(
        self, state: FilterState, history: InputHistory, n_observed: int, rng: np.random.Generator
    ) -> tuple[FilterState, dict[str, float]]:
        """Forecast and analyze."""
        mean, factor = state["mean"], state["covariance_factor"]
        evolves, rank = bool(history and self.space.dynamics), len(factor)
        is_coarse = dict(state.get("is_coarse", {}))
        if evolves:
            joint_mean = np.pad(mean, (0, self.space.noise_size))
            joint_factor = linalg.block_diag(factor, np.eye(self.space.noise_size))
            transition = self._unwrap_outputs(self.apply_transition)
            mean, forecast_factor = self._propagate(
                transition, joint_mean, joint_factor, "transition", is_coarse
            )
            raise_if_diffuse(self.space.periodic, forecast_factor)
            rotation, triangle = np.linalg.qr(forecast_factor, mode="complete")
            factor = triangle[: len(mean)]
        constants = []

        def evaluate_rows(points: np.ndarray) -> np.ndarray:
            constant, residuals = self.whiten_residuals(self._residual_fn, points, n_observed)
            constants.append(constant)
            return residuals

        innovation, predicted = self._propagate(
            evaluate_rows, mean, factor, "observation", is_coarse
        )
        analysis = compute_analysis(-predicted, innovation)
        increment, factor = analysis.apply(factor)
        updated = {"mean": mean + increment, "covariance_factor": factor, "is_coarse": is_coarse}
        if evolves:
            shift, gain = analysis.apply(rotation[:rank, : len(factor)].T)
            updated["backward_map"] = (shift, gain, rotation[:rank, len(factor) :].T)
        return updated, {"log_likelihood": float(analysis.log_likelihood + constants[0])}

    def get_weighted_sample(self, state: FilterState) -> WeightedSample:
        """Return states with exactly the mean and covariance of `state`."""
        factor = state["covariance_factor"]
        return state["mean"] + self._standardized_draws[:, : len(factor)] @ factor, None

    def draw_posterior(self, state: FilterState, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws."""
        factor = state["covariance_factor"]
        return np.asarray(state["mean"] + rng.standard_normal((self.draws, len(factor))) @ factor)

    def smooth(
        self, filter_states: Sequence[FilterState], history: InputHistory, rng: np.random.Generator
    ) -> Iterator[WeightedSample]:
        """Propagate the moments of ``a`` backward in time (Rauch, Tung and Striebel 1965)."""
        smoothed_factor = np.eye(len(filter_states[-1]["covariance_factor"]))
        smoothed_mean = np.zeros(len(smoothed_factor))
        for state in reversed(filter_states):
            factor = state["covariance_factor"]
            mean, factor = state["mean"] + smoothed_mean @ factor, smoothed_factor @ factor
            yield self.get_weighted_sample({"mean": mean, "covariance_factor": factor})
            if "backward_map" in state:
                shift, gain, complement = state["backward_map"]
                smoothed_mean = shift + smoothed_mean @ gain
                stacked = np.vstack([smoothed_factor @ gain, complement])
                smoothed_factor = np.linalg.qr(stacked, mode="r")

    def _unwrap_outputs(self, function: _Function) -> _Function:
        return lambda rows: unwrap_angles(self.angle_indices, function(rows))

    def _propagate(
        self,
        function: _Function,
        mean: np.ndarray,
        factor: np.ndarray,
        name: str,
        is_coarse: dict[str, bool],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a function's value at the mean, and its change along each row.

        A solver's precision is measured once, and recorded in `is_coarse` under `name`.
        """
        if not self.is_exact and name not in is_coarse:
            is_coarse[name] = self._has_coarse_solver(name, mean, factor)
        if is_coarse.get(name):
            offsets = _COARSE_DIFFERENCE_STEP * factor
            points = mean + np.vstack([0 * mean, offsets, -offsets])
            values = function(points)
            self.find_successful_rows(points, values, len(points))
            forward, backward = np.split(values[1:], 2)
            return values[0], (forward - backward) / (2 * _COARSE_DIFFERENCE_STEP)
        # A step far smaller than the mean would be lost to rounding.
        sizes = np.max(abs(factor) / (abs(mean) + abs(factor).max(axis=0) + 1e-300), axis=1)
        steps = self.step_size / np.where(sizes > 0, sizes if self.is_exact else np.sqrt(sizes), 1)
        points = np.vstack([mean, mean + steps[:, None] * factor])
        values = function(points)
        self.find_successful_rows(points, values, len(points))
        return values[0], (values[1:] - values[0]) / steps[:, None]

    def _has_coarse_solver(self, name: str, mean: np.ndarray, factor: np.ndarray) -> bool:
        """Test the solvers' direct outputs, since added smooth terms would mask their rounding."""
        graphs, x = self._graphs[name]
        if not (outputs := find_python_outputs(graphs, x)):
            return False
        function = self.compile_rows(x, vector=concatenate_flat(outputs))
        width = sum(math.prod(output.type.shape) for output in outputs)

        def evaluate_solvers(whitened: np.ndarray) -> np.ndarray:
            return self.workers(function, mean + whitened @ factor, 1.0, width)[1]

        precision = measure_precision(evaluate_solvers, np.zeros(len(factor)), np.ones(len(factor)))
        return precision is not None and precision.is_low_precision

    @cached_property
    def _standardized_draws(self) -> np.ndarray:
        rank = max(self.space.size, self.space.problem.size)
        return draw_balanced_noise(np.random.default_rng(0), max(self.draws, rank + 2), rank)
