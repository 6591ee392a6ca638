"""One chain: the schedule of adaptation windows, and the thinning (steps per stored draw)."""

import math
from bisect import bisect
from typing import Any

import numpy as np

from pymc_inverse.gaussian.autocorrelation import estimate_max_autocorrelation
from pymc_inverse.mcmc.adaptation.history import History
from pymc_inverse.mcmc.defensive import DefensiveProposals
from pymc_inverse.mcmc.kernel import DrawBlock, allocate_block
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.state import Stateful, check_keys
from pymc_inverse.runtime.target import State

MAX_EVALUATIONS = 1000

# The target lag-one autocorrelation of stored draws. Their ESS is then two thirds of their count,
# and thinning discards under a fifth of the unthinned chain's ESS.
_TARGET_AUTOCORRELATION = 0.2
_WINDOW_ENDS = (0.02, 0.05, 0.1, 0.2, 0.33, 0.5, 0.7)  # as fractions of `tune`
_MIN_WINDOW = 20
# While a map is trained: the states that a tuning draw records, the most steps per unknown between
# them, and the most tuning draws that a pilot repeats, as a multiple of `tune`.
_MAP_RECORD_COUNT, _MAX_MAP_STRIDE, _MAX_REPEATED_FRACTION = 8, 2, 2.0


class Chain(Stateful):
    """Runs a transition, tuning it for the first `tune` draws.

    With automatic thinning, a tuning draw records two states, each after a third of `thin` steps.
    At that lag the autocorrelation is measurable whether `thin` is too high or too low.
    """

    state_keys = [
        *("transition", "is_thin_auto", "thin", "tune", "n_tuned", "window_start"),
        *("n_windows", "is_reference_frozen", "history", "is_started", "state"),
    ]
    state_defaults = {"defensive_proposals": DefensiveProposals(), "n_repeated": 0}

    def __init__(self, transition: Transition, thin: int | None, tune: int) -> None:
        self.transition = transition
        self.is_thin_auto = thin is None
        self.thin = thin or 1
        self.tune = tune
        self.n_tuned = self.window_start = self.n_windows = self.n_repeated = 0
        self.is_reference_frozen = False  # if so, only the step size is tuned
        self.history = History(transition.posterior.size, transition.needs_gradient)
        self.defensive_proposals = DefensiveProposals()
        self.is_started = False

    def start_from_pilot(self, pilot: dict[str, Any], rng: np.random.Generator) -> None:
        """Start at a new position with the tuning of `pilot`, the state dict of another chain."""
        check_keys(
            "a pilot", pilot, ("transition", "thin"), [*self.state_keys, *self.state_defaults]
        )
        self.transition.load_state_dict(pilot["transition"])
        self.transition.check_started()
        if "defensive_proposals" in pilot:
            self.defensive_proposals.load_state_dict(pilot["defensive_proposals"])
        self.state: State = self.transition.start_new_chain(rng)
        self.thin, self.is_reference_frozen, self.is_started = pilot["thin"], True, True

    def check_started(self) -> None:
        """Check the state of a chain that has started. A subchain may never start."""
        if self.is_started:
            super().check_started()

    def start(self, position: np.ndarray, rng: np.random.Generator) -> None:
        """Start the transition at `position`, which must have positive density."""
        with limit_blas_threads():
            self.state = self.transition.start(position, self.tune > 0, rng)
        if self.transition.exploration is not None:
            self.defensive_proposals.configure(self.transition.exploration)
        if self.is_thin_auto:
            self.thin = self._clip_thin(self.transition.guess_thin(self.tune >= 2 * _MIN_WINDOW))
        self.is_started = True

    def draw(self, rng: np.random.Generator, is_tuning: bool) -> TransitionInfo:
        """Advance by one stored draw."""
        self.transition.is_tuning = is_tuning and self.n_tuned < self.tune
        self.state = self.defensive_proposals.advance(self.transition, self.state, rng)
        if not self.transition.is_tuning:
            return self.transition.advance(self.state, self.thin, rng)
        n_records = 2 if self.is_thin_auto and self.thin > 1 else 1
        if self.is_thin_auto and self.transition.is_training_map:
            n_records = _MAP_RECORD_COUNT
        infos = [self._advance_and_record(rng) for _ in range(n_records)]
        self.n_tuned += 1
        self._end_window_if_due(rng)
        return TransitionInfo.merge(infos)

    def draw_block(self, count: int, rng: np.random.Generator) -> DrawBlock:
        """Return the draws of `count` calls of `draw` after tuning, from compiled code."""
        transition, defensive = self.transition, self.defensive_proposals
        transition.is_tuning = False
        block = allocate_block(count, len(self.state.position), defensive.rate)
        self.state = defensive.advance(transition, self.state, rng)
        filled = transition.fill_block(block, self.state, self.thin, rng)
        while filled < count:
            self.state = defensive.propose_batch(transition, self.state, rng)
            filled += transition.fill_block(block.get_rows_from(filled), self.state, self.thin, rng)
        return block

    def extend_tuning(self) -> int:
        """Repeat the last window that has a refit, if it has left a map unconverged.

        Return the number of tuning draws that this adds; `n_repeated` is their total.
        """
        is_due = self.n_windows == len(_WINDOW_ENDS) and self.transition.is_training_map
        if not is_due or self.n_repeated >= _MAX_REPEATED_FRACTION * self.tune:
            return 0
        count = self.n_tuned - math.ceil(_WINDOW_ENDS[-2] * self.tune)
        self.n_tuned -= count
        self.n_repeated += count
        self.n_windows -= 1
        return count

    @property
    def _stride(self) -> int:
        if not self.is_thin_auto:
            return self.thin
        stride = math.ceil(self.thin / 3)
        max_stride = _MAX_MAP_STRIDE * self.transition.posterior.size
        return min(stride, max_stride) if self.transition.is_training_map else stride

    def _advance_and_record(self, rng: np.random.Generator) -> TransitionInfo:
        info = self.transition.advance(self.state, self._stride, rng)
        self.transition.update_adaptation(self.state, info)
        self.history.append(self.state)
        return info

    def _end_window_if_due(self, rng: np.random.Generator) -> None:
        is_last, count = self.n_tuned == self.tune, self.history.count
        n_due = bisect(_WINDOW_ENDS, self.n_tuned / self.tune)
        is_due = (is_last or n_due > self.n_windows) and not self.is_reference_frozen
        if is_due and count - self.window_start >= _MIN_WINDOW:
            with limit_blas_threads():
                if self.is_thin_auto:
                    self._choose_thin(is_last)
                # The step size needs the last tuning draws to converge for the final reference.
                is_late = self.tune - self.n_tuned < max(_MIN_WINDOW / 2, 0.1 * self.tune)
                is_early = self.n_tuned < 0.3 * self.tune
                if not is_late and not (
                    is_early and self.transition.refit_if_context_changed(self.state.position, rng)
                ):
                    self.transition.end_adaptation_window(self.history.get_after_burn_in(), rng)
            self.window_start, self.n_windows = count, n_due
        if is_last:
            self.history.clear()
            self.transition.end_tuning()

    def _choose_thin(self, is_last: bool) -> None:
        positions, _, _, log_likelihoods = self.history.get_since(self.window_start)
        informed = self.transition.project_informed(positions)
        correlation = max(
            estimate_max_autocorrelation(series)
            for series in (positions, informed, log_likelihoods[:, None])
            if series.size and (series is positions or np.ptp(series) > 0)
        )
        correlation = min(max(correlation, 0.05), 0.95)
        steps = self._stride * math.log(_TARGET_AUTOCORRELATION) / math.log(correlation)
        # While the proposal is adapting, one slow window is a poor forecast of the next.
        self.thin = self._clip_thin(steps if is_last else min(steps, 4 * self.thin))

    def _clip_thin(self, steps: float) -> int:
        max_thin = int(MAX_EVALUATIONS / self.transition.step_cost)
        return max(1, min(max(round(steps), self.transition.min_thin), max_thin))
