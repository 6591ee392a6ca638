"""HMC on an emulator of a black-box solver, made exact by delayed acceptance.

The coarse model of `delayed_acceptance` is the posterior with an `Emulator` for the solver, and its
subchain is `hilbert_hmc`. This module is the adaptation: it fits the emulator to tuning solves.

An emulator fitted to the bulk alone can give a curved tail too little mass, so that it is never
proposed. Active learning prevents that: candidates are drawn from the tempered emulated posterior
and inflated about their mean, and the solver is run at those farthest from the training inputs.

Rasmussen (2003), "Gaussian processes to speed up hybrid Monte Carlo", Bayesian Statistics 7.
"""

from typing import Protocol

import numpy as np
from scipy.spatial.distance import cdist

from pymc_inverse.mcmc.emulator import (
    Emulator,
    build_zero_emulator,
    estimate_jacobian,
    fit_emulator,
)
from pymc_inverse.mcmc.parallel_tempering import TemperedPosterior
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.optimize.finite_differences import LocalDerivative
from pymc_inverse.optimize.precision import Precision
from pymc_inverse.runtime.state import Stateful
from pymc_inverse.runtime.target import Target, evaluate_target

_INITIAL_SOLVES, _INITIAL_JACOBIANS = 200, 3
# Further Jacobians are taken while all of them together cost fewer solves than this.
_MAX_JACOBIAN_SOLVES = 2500
_DIFFERENCE_STEP = 0.01  # of a finite-difference Jacobian, in sds
_ROUNDS, _SOLVES_PER_ROUND = 2, 40
_INVERSE_TEMPERATURES, _CANDIDATES_PER_TEMPERATURE = (0.1, 0.3, 1.0), 60
_INFLATION_FACTORS = (1.0, 1.0, 1.5)
_MAX_SOLVES, _MAX_ENTRIES = 2500, 2**24  # limits on the training set


class EmulatedSolver(Protocol):
    """A model's black-box solvers, and its posterior with an emulator substituted for them."""

    n_inputs: int
    n_outputs: int

    @property
    def emulated(self) -> Posterior:
        """The emulated density."""

    @property
    def precision(self) -> Precision:
        """The solvers' precision."""

    def get_recording_target(self) -> Target:
        """Return the exact target, whose output vector is the solvers' inputs and then outputs."""

    def compute_inputs(self, points: np.ndarray) -> np.ndarray:
        """Return the solvers' inputs for each row of `points`, without a solve."""

    def set_emulator(self, fitted: Emulator) -> None:
        """Substitute the emulator `fitted` for the solvers."""


class EmulatorTrainer(Stateful):
    """The `Correction` of delayed acceptance whose coarse model is `emulated`."""

    state_keys = ["emulator", "solves", "jacobians", "jacobian_inputs", "difference_steps"]

    def __init__(self, solver: EmulatedSolver) -> None:
        self.solver = solver
        self.emulated = TemperedPosterior(solver.emulated, 1.0)
        self.emulator = build_zero_emulator(solver.n_inputs, solver.n_outputs)
        self.end_tuning()

    def evaluate_fine(self, position: np.ndarray) -> np.ndarray:
        """Return the log density and log likelihood at a point, and keep its solve."""
        row = self._run_solver(position)
        if row[0] > -np.inf:
            self.solves.append(row)
            del self.solves[: -min(_MAX_SOLVES, _MAX_ENTRIES // len(row))]
        return row[:2]

    def refit(self, position: np.ndarray, transition: Transition, rng: np.random.Generator) -> None:
        """Add solves at candidates that `transition` generates, add a Jacobian, and refit."""
        if not self.jacobians:
            self._fit_initial(position, transition, rng)
            return
        for _ in range(_ROUNDS):
            points = self._select_farthest(self._draw_candidates(position, transition, rng))
            log_likelihoods = np.array([self.evaluate_fine(point)[1] for point in points])
            self._fit_emulator(rng)
        if len(self.jacobians) * len(position) < _MAX_JACOBIAN_SOLVES:
            median = np.sort(log_likelihoods)[len(log_likelihoods) // 2]
            is_plausible = (log_likelihoods > -np.inf) & (log_likelihoods >= median)
            self._add_jacobian(points[is_plausible][0] if is_plausible.any() else position)

    def update_coarse_model(self) -> None:
        """Pass the latest emulator to the emulated posterior."""
        self.solver.set_emulator(self.emulator)

    def end_tuning(self) -> None:
        """Free the training data."""
        self.solves: list[np.ndarray] = []
        self.jacobians: list[np.ndarray] = []
        self.jacobian_inputs: list[np.ndarray] = []  # where each Jacobian was computed

    def _fit_initial(
        self, position: np.ndarray, transition: Transition, rng: np.random.Generator
    ) -> None:
        factors = rng.uniform(0.7, 2, _INITIAL_SOLVES)
        points = np.vstack([position, transition.draw_dispersed(factors, rng)])
        log_densities = np.array([self.evaluate_fine(point)[0] for point in points])
        self.difference_steps = _DIFFERENCE_STEP * points.std(axis=0)
        for k in np.argsort(-log_densities)[: 8 * _INITIAL_JACOBIANS : 8]:
            self._add_jacobian(points[k] if log_densities[k] > -np.inf else position)
        self._fit_emulator(rng)

    def _draw_candidates(
        self, start: np.ndarray, transition: Transition, rng: np.random.Generator
    ) -> np.ndarray:
        self.update_coarse_model()
        points = []
        for self.emulated.inverse_temperature in _INVERSE_TEMPERATURES:  # the last is 1
            state = transition.build_state(start)
            for _ in range(_CANDIDATES_PER_TEMPERATURE):
                transition.advance(state, 2, rng)
                points.append(state.position.copy())
        center, factors = np.mean(points, axis=0), rng.choice(_INFLATION_FACTORS, (len(points), 1))
        return np.asarray(center + (points - center) * factors)

    def _select_farthest(self, points: np.ndarray) -> np.ndarray:
        """Greedily select the points farthest from the training inputs and from each other."""
        candidates = self.emulator.project_inputs(self.solver.compute_inputs(points))
        solved, chosen = self.emulator.project_inputs(self._table[1]), []
        distances = np.nan_to_num(cdist(candidates, solved).min(axis=1), posinf=0)
        for _ in range(_SOLVES_PER_ROUND):
            chosen.append(np.argmax(distances))
            distances = np.fmin(distances, cdist(candidates, candidates[chosen[-1:]])[:, 0])
        return points[chosen]

    @property
    def _table(self) -> list[np.ndarray]:
        """The solves' log likelihoods, inputs and outputs."""
        table = np.array(self.solves)
        return [table[:, 1], *np.hsplit(table[:, 2:], [self.solver.n_inputs])]

    def _fit_emulator(self, rng: np.random.Generator) -> None:
        log_likelihoods, inputs, outputs = self._table
        # Solves with a low likelihood get a low weight, since larger errors are tolerable there.
        weights = 1 / (1 + np.maximum(np.quantile(log_likelihoods, 0.75) - log_likelihoods, 0) / 10)
        jacobians, jacobian_inputs = np.array(self.jacobians), np.array(self.jacobian_inputs)
        self.emulator = fit_emulator(inputs, outputs, weights, jacobians, jacobian_inputs, rng)

    def _run_solver(self, position: np.ndarray) -> np.ndarray:
        """Return the log density, log likelihood, inputs and outputs, concatenated."""
        row = np.empty(2 + self.solver.n_inputs + self.solver.n_outputs)
        row[:2] = evaluate_target(self.solver.get_recording_target(), position, row[2:])
        # A finite density does not depend on the non-finite values.
        row[2:][~np.isfinite(row[2:])] = 0
        return row

    def _add_jacobian(self, point: np.ndarray) -> None:
        def evaluate(points: np.ndarray) -> np.ndarray:
            rows = np.array([self._run_solver(position) for position in points])
            return np.where(rows[:, :1] > -np.inf, rows[:, 2:], np.nan)

        center = self._run_solver(point)[2:]
        derivative = LocalDerivative(evaluate, point, self.solver.precision, center)
        directions = np.diag(self.difference_steps / _DIFFERENCE_STEP)
        changes = np.nan_to_num(derivative.evaluate(directions, _DIFFERENCE_STEP))
        self.jacobian_inputs.append(center[: self.solver.n_inputs])
        self.jacobians.append(estimate_jacobian(*np.hsplit(changes, [self.solver.n_inputs])))
