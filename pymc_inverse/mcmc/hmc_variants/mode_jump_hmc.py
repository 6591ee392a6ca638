"""Mode jumping with HMC trajectories as additional local moves."""

from typing import Any

import numpy as np

from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.hilbert_hmc import HilbertHMCTransition
from pymc_inverse.mcmc.mode_jump import Explorer, Maps, ModeJumpOptions, ModeJumpTransition
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import TransitionInfo
from pymc_inverse.runtime.target import State, evaluate_state

_MOVES_PER_TRAJECTORY = 3


class ModeJumpHMCTransition(ModeJumpTransition):
    """Each step is `_MOVES_PER_TRAJECTORY` mixture moves and one HMC trajectory within the mode.

    A trajectory that ends in another mode, or outside the window, is rejected, since the reverse
    trajectory would use another reference.
    """

    state_keys = ["hmc_transitions"]
    state_defaults = {"_latest_infos": []}
    needs_gradient = True

    def __init__(
        self, posterior: Posterior, explorer: Explorer, maps: Maps | None, options: ModeJumpOptions
    ) -> None:
        super().__init__(posterior, explorer, maps, options)
        self.hmc_transitions: list[HilbertHMCTransition] = []
        self._latest_infos: list[tuple[HilbertHMCTransition, TransitionInfo]] = []

    @property
    def step_cost(self) -> float:
        """An approximate upper bound on the evaluations per step."""
        hmc_cost = max((hmc.step_cost for hmc in self.hmc_transitions), default=1.0)
        return _MOVES_PER_TRAJECTORY * super().step_cost + hmc_cost

    def guess_thin(self, will_tune: bool) -> float:
        """Guess the steps per stored draw."""
        return 2 if will_tune else 10

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict`, with one HMC transition for each of its modes."""
        self._build_hmc_transitions(len(state_dict.get("hmc_transitions", ())))
        super().load_state_dict(state_dict)
        # A mode's transition has no saved reference until the chain has visited that mode.
        for hmc, reference in zip(
            self.hmc_transitions, getattr(self, "references", ()), strict=False
        ):
            hmc.reference = reference

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take steps."""
        if not self.hmc_transitions:
            self._build_hmc_transitions(len(self.references))
        infos, self._latest_infos = [], []
        for _ in range(n_steps):
            jumps = super().advance(state, _MOVES_PER_TRAJECTORY, rng)
            trial = evaluate_state(self.target, state.position)
            state.gradient[:] = trial.gradient
            hmc = self.hmc_transitions[self.mode_index]
            hmc.reference = self.references[self.mode_index]
            info = hmc.advance(trial, 1, rng)
            self._latest_infos.append((hmc, info))
            is_in_mode = self._assign_modes(trial.position[None])[0] == self.mode_index
            is_valid = is_in_mode and self.window.contains(trial.position)
            if is_valid:
                for old, new in zip(state, trial, strict=True):
                    old[:] = new
            n_accepted = jumps.n_accepted + info.n_accepted * is_valid
            totals = jumps._replace(n_proposed=_MOVES_PER_TRAJECTORY + 1, n_accepted=n_accepted)
            infos.append(totals._replace(n_divergences=info.n_divergences))
        return TransitionInfo.merge(infos)

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit each mode to the draws and gradients that fell in it."""
        mode_indices = self._assign_modes(draws.positions)
        for k, hmc in enumerate(self.hmc_transitions):
            hmc.reference = self.references[k]
            if np.any(mask := mode_indices == k):
                hmc.end_adaptation_window(StateBatch(*(part[mask] for part in draws)), rng)
        self._set_references([hmc.reference for hmc in self.hmc_transitions], mode_indices)

    def _tune_step_size(self, info: TransitionInfo) -> None:
        super()._tune_step_size(info)
        for hmc, hmc_info in self._latest_infos:
            hmc._tune_step_size(hmc_info)
        self._latest_infos = []

    def _build_hmc_transitions(self, count: int) -> None:
        self.hmc_transitions = [
            HilbertHMCTransition(self.posterior, "auto", None, None, None) for _ in range(count)
        ]
