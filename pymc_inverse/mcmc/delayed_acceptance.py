"""Multilevel delayed acceptance: a cheap coarse model generates proposals for the fine model.

Target: the fine posterior π. The coarse posterior π_c may itself be sampled by delayed acceptance.
Proposal: the end x' of a subchain that starts at x and is reversible with respect to π_c.
Acceptance: min(1, π(x') π_c(x) / (π(x) π_c(x'))). With probability `fine_probability` a step runs
a kernel on π instead, so that the chain also reaches regions where π_c is zero or fails.
Adaptation: both kernels, the subchain length, `fine_probability`, and a `Correction` of the coarse
model, such as a Gaussian model of its error (Cui, Fox and O'Sullivan 2011).

Christen and Fox (2005), "Markov chain Monte Carlo using an approximation", JCGS 14.
Lykkegaard and others (2023), "Multilevel delayed acceptance MCMC", SIAM/ASA JUQ 11.
"""

from typing import Any, Protocol, cast

import numpy as np

from pymc_inverse.gaussian.estimation import compute_principal_axes
from pymc_inverse.mcmc.adaptation.history import History, StateBatch
from pymc_inverse.mcmc.chain import Chain
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.runtime.state import Stateful
from pymc_inverse.runtime.target import (
    EVALUATIONS,
    LOG_DENSITY,
    State,
    Target,
    compute_acceptance,
    evaluate_state,
    evaluate_target,
    set_position,
)

MAX_RANK = 16
_MAX_ERROR_COUNT = 200

# `fine_probability` when the coarse proposals are accepted, and when they are mostly rejected.
LOW_FINE_PROBABILITY, _HIGH_FINE_PROBABILITY = 0.1, 0.9
_FINE_STEPS = 3


class DelayedAcceptanceTransition(Transition):
    """Combines a subchain of the transition `coarse` with occasional steps of `fine`.

    With `reuse_fit`, both have the same structure, and `coarse` starts from the fit of `fine`.
    """

    state_keys = [
        *("subchain", "fine", "history", "correction"),
        *("fine_probability", "subchain_totals", "coarse_evaluations"),
    ]
    state_defaults = {"reuse_fit": False}

    def __init__(
        self,
        fine: Transition,
        coarse: Transition,
        correction: Correction,
        subchain: int | None,
        tune: int,
        reuse_fit: bool = False,
        fine_probability: float = LOW_FINE_PROBABILITY,
    ) -> None:
        super().__init__(fine.posterior, "auto")
        self.subchain = Chain(coarse, subchain, tune)
        self.fine = fine
        self.history = History(self.posterior.size, self.fine.needs_gradient)
        self.correction = correction
        self.reuse_fit = reuse_fit
        self.fine_probability = self._min_fine_probability = fine_probability
        self.subchain_totals = np.zeros(2)  # this window's subchain count and acceptance sum
        self.coarse_evaluations = 0

    def compile(self) -> None:
        """Compile every level."""
        self.fine.compile()
        self.subchain.transition.compile()

    @property
    def step_cost(self) -> float:
        """The evaluations of this level per step."""
        return 1 + self.fine_probability * _FINE_STEPS * self.fine.step_cost

    def guess_thin(self, will_tune: bool) -> float:
        """Guess the subchains per stored draw."""
        return 1 if will_tune else 5

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Start the fine transition, fit the correction there, and start the subchain."""
        self.fine.initial_reference = self.initial_reference or self.fine.initial_reference
        state = self.fine.start(position, is_tuning, rng)
        if self.reuse_fit:
            self.subchain.transition.copy_fit(self.fine)
        self.correction.update_coarse_model()
        self.correction.evaluate_fine(state.position)
        self.correction.refit(state.position, self.fine, rng)
        self.correction.update_coarse_model()
        if evaluate_state(self.subchain.transition.target, state.position).log_density > -np.inf:
            self.subchain.start(state.position, rng)
        else:
            self.fine_probability = 1.0
        return state

    def load_kernel_tuning(self, pilot: dict[str, Any]) -> None:
        """Give every level's kernel the tuning of `pilot`, the state dict of a kernel's chain."""
        self.fine.load_state_dict(pilot["transition"])
        subchain, coarse = self.subchain, self.subchain.transition
        subchain.tune = 0
        if type(coarse) is not type(self.fine):
            cast(DelayedAcceptanceTransition, coarse).load_kernel_tuning(pilot)
        else:
            coarse.load_state_dict(pilot["transition"])
            subchain.thin = pilot["thin"] if subchain.is_thin_auto else subchain.thin

    def start_new_chain(self, rng: np.random.Generator) -> State:
        """Return the initial state of a new chain that keeps the tuning."""
        self.subchain.is_reference_frozen = True
        return self.fine.start_new_chain(rng)

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take steps, each by a subchain or by the fine transition."""
        self.correction.update_coarse_model()
        counts = self.subchain.transition.target.counts
        previous_count = int(counts[EVALUATIONS])
        infos = [
            self._take_fine_step(state, rng)
            if rng.random() < self.fine_probability
            else self._take_delayed_step(state, rng, not step)
            for step in range(n_steps)
        ]
        self.coarse_evaluations += int(counts[EVALUATIONS]) - previous_count
        return TransitionInfo.merge(infos)

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Use the fine transition's `min_thin` if it takes most of the steps."""
        is_mostly_fine = self.fine_probability >= _HIGH_FINE_PROBABILITY
        self.min_thin = self.fine.min_thin // _FINE_STEPS if is_mostly_fine else 1

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit the correction and the fine transition, and set `fine_probability`."""
        transition = self.subchain.transition if self.subchain.is_started else self.fine
        self.correction.refit(draws.positions[-1], transition, rng)
        if self.history.count:
            self.fine.end_adaptation_window(self.history.get_after_burn_in(), rng)
        n_subchains, acceptance_sum = self.subchain_totals
        if n_subchains >= 10:
            is_poor = acceptance_sum < 0.1 * n_subchains
            self.fine_probability = max(
                _HIGH_FINE_PROBABILITY * is_poor, self._min_fine_probability
            )
            self.subchain_totals = np.zeros(2)

    def end_tuning(self) -> None:
        """Free the data that only tuning needs."""
        self.history.clear()
        self.subchain.history.clear()
        for part in (self.fine, self.subchain.transition, self.correction):
            part.end_tuning()

    def project_informed(self, positions: np.ndarray) -> np.ndarray:
        """Return the fine transition's projections."""
        return self.fine.project_informed(positions)

    def build_state(self, position: np.ndarray) -> State:
        """Return the state at `position`, and update the fine transition's cached state."""
        return self.fine.build_state(position)

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return the kernel's statistics, the subchain length and the coarse evaluation count."""
        count, self.coarse_evaluations = self.coarse_evaluations, 0
        stats = {"subchain": self.subchain.thin, "n_coarse_evals": count}
        return self.fine.get_stats(info) | stats | {"diverging": info.n_divergences > 0}

    def _take_delayed_step(
        self, state: State, rng: np.random.Generator, is_first: bool
    ) -> TransitionInfo:
        subchain = self.subchain
        subchain.state = subchain.transition.build_state(state.position)
        position, initial_log_density = subchain.state.position.copy(), subchain.state.log_density
        acceptance, divergences = 0.0, 0
        if initial_log_density > -np.inf:
            # Tuning once per call keeps the subchain's schedule aligned with this level's.
            divergences = subchain.draw(rng, self.is_tuning and is_first).n_divergences
        if ((proposal := subchain.state.position) != position).any():
            if self.is_tuning:
                values = self.correction.evaluate_fine(proposal)
            else:
                values = evaluate_state(self.target, proposal).values
            coarse_log_ratio = subchain.state.log_density - initial_log_density
            fine_log_ratio = values[LOG_DENSITY] - state.log_density
            acceptance = compute_acceptance(fine_log_ratio - coarse_log_ratio)
        if self.is_tuning:
            self.subchain_totals += (1, acceptance)
        if is_accepted := rng.random() < acceptance:
            set_position(state, proposal, *values)
        return TransitionInfo(1, is_accepted, is_accepted, n_divergences=divergences)

    def _take_fine_step(self, state: State, rng: np.random.Generator) -> TransitionInfo:
        fine_state = self.fine.build_state(state.position) if self.fine.needs_gradient else state
        info = self.fine.advance(fine_state, _FINE_STEPS, rng)
        if self.is_tuning:
            self.fine.update_adaptation(fine_state, info)
            self.history.append(fine_state)
        set_position(state, fine_state.position, *fine_state.values)
        rate = info.n_accepted / info.n_proposed
        return TransitionInfo(1, rate, rate, n_divergences=info.n_divergences)


class Correction(Protocol):
    """A correction of the coarse model, fitted to the fine evaluations made during tuning."""

    def evaluate_fine(self, position: np.ndarray) -> np.ndarray:
        """Return the fine log density and log likelihood at `position`, and record the solve."""

    def refit(self, position: np.ndarray, transition: Transition, rng: np.random.Generator) -> None:
        """Fit the recorded solves. The chain is at `position`; `transition` can generate more."""

    def update_coarse_model(self) -> None:
        """Pass the latest fit to the coarse model."""

    def end_tuning(self) -> None:
        """Free the data that only tuning needs."""


class ErrorModel(Stateful):
    """The mean and covariance of finer minus coarser predictions, from the latest pairs.

    The coarse likelihood adds `bias` to its predictions. With residuals r in noise sds, its misfit
    is ``|r|² - |low_rank_correction r|²``, which adds the error covariance to the noise covariance.
    """

    state_keys = ["bias", "low_rank_correction", "noise_sd", "errors"]

    def __init__(self, finer: Level, coarser: Level) -> None:
        self._finer, self._coarser, size = finer, coarser, finer.size
        self.bias = np.zeros(size)
        self.low_rank_correction = np.zeros((min(MAX_RANK, size), size))
        self.noise_sd = np.ones(size)
        self.errors = np.empty((0, size))

    def evaluate_fine(self, position: np.ndarray) -> np.ndarray:
        """Evaluate the finer level at a point, and record the coarser level's error there."""
        if not (size := len(self.bias)):
            return evaluate_state(self._finer.posterior.get_target(), position).values
        finer, coarser = np.full((2, 2 * size), np.nan)
        values = evaluate_target(self._finer.get_prediction_target(), position, finer)
        evaluate_target(self._coarser.get_prediction_target(), position, coarser)
        error = finer[:size] - (coarser[:size] - self.bias)
        if np.isfinite(error).all():
            self.errors = np.vstack([self.errors[1 - _MAX_ERROR_COUNT :], error])
            self.noise_sd = coarser[size:]
        return np.array(values)

    def update_coarse_model(self) -> None:
        """Pass the fitted error model to the coarser level."""
        self._coarser.set_error_model(self.bias, self.low_rank_correction, self._finer)

    def end_tuning(self) -> None:
        """Free the recorded errors."""
        self.errors = self.errors[:0].copy()

    def refit(self, position: np.ndarray, transition: Transition, rng: np.random.Generator) -> None:
        """Fit the last two thirds of the recorded errors, and discard the others."""
        self.errors = self.errors[len(self.errors) // 3 :]
        if len(self.errors):
            self.bias = self.errors.mean(axis=0)
            variances, axes = compute_principal_axes((self.errors - self.bias) / self.noise_sd)
            rows = (np.sqrt(variances / (1 + variances))[:, None] * axes)[:MAX_RANK]
            self.low_rank_correction = np.zeros_like(self.low_rank_correction)
            self.low_rank_correction[: len(rows)] = rows


class Level(Protocol):
    """One model of the hierarchy."""

    @property
    def posterior(self) -> Posterior:
        """The level's posterior."""

    @property
    def size(self) -> int:
        """The number of predictions that the error model covers."""

    def get_prediction_target(self) -> Target:
        """Return a target whose output vector is the predictions and then their noise sds."""

    def set_error_model(
        self, bias: np.ndarray, low_rank_correction: np.ndarray, finer: Any
    ) -> None:
        """Set this coarse level's error model, and copy the context from `finer`."""
