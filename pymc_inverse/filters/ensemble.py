"""The ensemble transform Kalman filter (Bishop, Etherton and Majumdar 2001), and its smoother."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pymc_inverse.filters import ensemble_size
from pymc_inverse.filters.angles import raise_if_diffuse, unwrap_angles
from pymc_inverse.filters.base import (
    FilterMethod,
    FilterState,
    InputHistory,
    MethodConfig,
    WeightedSample,
)
from pymc_inverse.filters.ensemble_size import MAX_VARIANCE_LOSS, MAX_VARIANCE_LOSS_IF_NONLINEAR
from pymc_inverse.filters.localization import Localization
from pymc_inverse.smc.kalman_analysis import (
    compute_analysis,
    compute_local_analysis,
    compute_mean_and_factor,
    draw_balanced_noise,
    replace_failed_members,
)


class EnsembleMethod(FilterMethod):
    """A member whose evaluation fails is replaced by a draw from a Gaussian fit to the others."""

    name = "ensemble"
    is_exact = False

    def __init__(self, config: MethodConfig, inflation: float | None, localization: Any) -> None:
        super().__init__(config)
        residuals, constant = self.space.build_residuals()
        self._residual_fn = self.compile_rows(self.space.x, (constant, 0.0), residuals)
        self.inflation = inflation
        self.localization = None if localization is None else Localization(self.space, localization)
        self.spanning_size = ensemble_size.get_spanning_size(self.space)

    def initialize(self, rng: np.random.Generator) -> FilterState:
        """Return draws from the prior."""
        return {"members": self.draw_members(rng, self.draws)}

    def draw_members(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` draws from the prior, matching its moments exactly where possible."""
        problem = self.space.problem
        if problem.has_gaussian_prior:
            z = draw_balanced_noise(rng, count, problem.size)
        else:
            z = self.draw_prior(rng, count)
        return self._replace_failures(z, self.compute_initial_states(z), rng)

    def update(
        self, state: FilterState, history: InputHistory, n_observed: int, rng: np.random.Generator
    ) -> tuple[FilterState, dict[str, float]]:
        """Forecast, inflate and analyze."""
        members, inflation = state["members"], self.inflation
        if history and self.space.dynamics:
            noise = draw_balanced_noise(rng, self.draws, self.space.noise_size, members)
            rows = np.hstack([members, noise])
            members = self._replace_failures(rows, self.apply_transition(rows), rng)
        elif not history or inflation is None:  # prior draws need no inflation
            inflation = 1.0
        if inflation is None and self._has_exact_moments:
            inflation = 1.0
        constant, residuals, is_ok = self.evaluate_residuals(members, n_observed)
        mean, anomalies = compute_mean_and_factor(members[is_ok])
        innovation, predicted = compute_mean_and_factor(residuals)
        analysis = compute_analysis(-predicted, innovation, inflation)
        increment, updated = analysis.apply(anomalies)
        factors = np.full(len(mean), analysis.inflation.item())
        if self.localization is not None and n_observed:
            indices, taper = self.localization.get_weights(self.context.values, n_observed)
            increment[indices], updated[:, indices], factors[indices] = compute_local_analysis(
                anomalies[:, indices], -predicted, innovation, taper, inflation
            )
        degrees_of_freedom = analysis.degrees_of_freedom
        variance_fraction = state.get("variance_fraction", 1.0)
        if self.space.dynamics is None and self.inflation is None:
            # Nothing restores the variance that earlier updates removed, so the losses accumulate.
            ratios = np.vecdot(updated.T, updated.T) / np.vecdot(anomalies.T, anomalies.T)
            variance_fraction *= np.mean(ratios)
            rank = min(self.draws - 1, len(mean))
            degrees_of_freedom = max(degrees_of_freedom, (1 - variance_fraction) * rank)
        self._raise_if_collapsed(degrees_of_freedom)
        scale = np.sqrt(len(anomalies) - 1)
        state = {
            "members": replace_failed_members(mean + increment + scale * updated, is_ok, rng),
            "variance_fraction": float(variance_fraction),
            "forecast": mean + factors * (members - mean),
        }
        log_likelihood = float(analysis.log_likelihood + constant)
        return state, {"log_likelihood": log_likelihood, "inflation": float(factors.mean())}

    def evaluate_residuals(
        self, members: np.ndarray, width: int
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log constant, the successful members' whitened residuals, and their mask."""
        constant, residuals = self.whiten_residuals(self._residual_fn, members, width)
        is_ok = self._find_successful_members(members, residuals)
        return constant, residuals[is_ok], is_ok

    def get_weighted_sample(self, state: FilterState) -> WeightedSample:
        """Return the members."""
        return state["members"], None

    def smooth(
        self, filter_states: Sequence[FilterState], history: InputHistory, rng: np.random.Generator
    ) -> Iterator[WeightedSample]:
        """Regress each analysis on the next forecast, backward (Raanes 2016)."""
        smoothed = filter_states[-1]["members"]
        yield smoothed, None
        for earlier, later in zip(filter_states[-2::-1], filter_states[:0:-1], strict=True):
            members, forecast = earlier["members"], later["forecast"]
            anomalies = compute_mean_and_factor(forecast)[1]
            sds = np.linalg.norm(anomalies, axis=0) + 1e-300
            inverse = np.linalg.pinv(anomalies / sds, rtol=1e-6)
            factors = [(smoothed - forecast) / sds, inverse, compute_mean_and_factor(members)[1]]
            smoothed = members + np.linalg.multi_dot(factors)
            yield smoothed, None

    def _raise_if_collapsed(self, degrees_of_freedom: float) -> None:
        if self.localization is not None or self.draws >= self.spanning_size:
            return
        limit = MAX_VARIANCE_LOSS if self._has_linear_dynamics else MAX_VARIANCE_LOSS_IF_NONLINEAR
        if degrees_of_freedom > limit * (self.draws - 1):
            advice = "give a localisation"
            raise ensemble_size.make_size_error(self.space, self.draws, degrees_of_freedom, advice)

    @cached_property
    def _has_linear_dynamics(self) -> bool:
        space = self.space
        graphs = list(space.dynamics.next_values.values()) if space.dynamics else []
        return all(space.is_linear(space.rewrite_in_state([graph])[0]) for graph in graphs)

    @cached_property
    def _has_exact_moments(self) -> bool:
        """Whether the ensemble has no sampling error for inflation to compensate for."""
        return self.draws >= self.spanning_size and self._has_linear_dynamics

    def _find_successful_members(self, points: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return self.find_successful_rows(points, outputs, max(2, len(points) // 4))

    def _replace_failures(
        self, points: np.ndarray, states: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        is_ok = self._find_successful_members(points, states)
        states = unwrap_angles(self.angle_indices, states[is_ok])
        if self.space.periodic:
            raise_if_diffuse(self.space.periodic, compute_mean_and_factor(states)[1])
        return replace_failed_members(states, is_ok, rng)
