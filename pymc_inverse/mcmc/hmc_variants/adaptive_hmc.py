"""HMC whose tuning replaces static trajectories by NUTS where one Gaussian fits poorly.

The chain starts with the trajectories of `hilbert_hmc`, which cost least on a nearly Gaussian
posterior. If they diverge or need many gradients per independent draw, it changes to `nuts` for the
rest of the run. With few unknowns it then trains a transport map, which replaces the reference.
"""

import numpy as np

from pymc_inverse.gaussian.autocorrelation import estimate_max_autocorrelation
from pymc_inverse.gaussian.estimation import refit_diagonal_from_scores
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.hilbert_hmc import HilbertHMCTransition
from pymc_inverse.mcmc.hmc_variants.nuts import NUTSParameters, fill_nuts_block, run_nuts
from pymc_inverse.mcmc.kernel import DrawBlock
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.transition import TransitionInfo
from pymc_inverse.mcmc.transport import training
from pymc_inverse.mcmc.transport.triangular import NO_MAP, TransportMap, build_affine_map
from pymc_inverse.runtime.rng import get_stream
from pymc_inverse.runtime.target import EVALUATIONS, State

# Divergences before this many refits are due to the first reference and step size.
_MIN_WINDOW_COUNT = 2
# The divergences that select NUTS: with a map, and without one, when it can be 3 times slower.
_MAPPED_DIVERGENCE_COUNT, _UNMAPPED_DIVERGENCE_COUNT = 1, 3
# The gradients per independent draw above which NUTS is used: with a map, and without one.
_MAX_MAPPED_COST, _MAX_STATIC_COST = 30.0, 300.0
_NUTS_TARGET_ACCEPT, _MAX_NUTS_STEP_SIZE, _MAX_ENERGY_RANGE = 0.8, 0.7, 3.0
# An irreversible macro step truncates its trajectory, so it lowers the rate that tuning sees.
_IRREVERSIBLE_PENALTY = 0.5
_COST_SMOOTHING = 0.05


class AdaptiveHMCTransition(HilbertHMCTransition):
    """Runs `run_hilbert_hmc`, or `run_nuts` once tuning has set `uses_nuts`."""

    # With these defaults, a chain that was saved without them keeps its static trajectories.
    state_defaults = {
        "may_use_nuts": False,
        "uses_nuts": False,
        "transport": None,
        "is_training_map": False,
        "window_count": 0,
        "divergence_count": 0,
        "steps_per_record": 1,
        "nuts_cost": 1.0,
    }

    def __init__(
        self,
        posterior: Posterior,
        policy: str | Reference,
        step_size: float | None,
        n_leapfrog_steps: int | None,
        target_accept: float | None,
    ) -> None:
        super().__init__(posterior, policy, step_size, n_leapfrog_steps, target_accept)
        is_default = step_size is None and n_leapfrog_steps is None
        self.may_use_nuts = is_default and self.reference_policy == "auto"
        self.uses_nuts = False
        self.transport: TransportMap | None = None
        self.window_count = self.divergence_count = 0
        self.steps_per_record = 1  # between two tuning states
        self.nuts_cost = 1.0  # a moving average of the gradients per trajectory
        self._last_cost = 1.0  # in the last call of `advance`

    @property
    def step_cost(self) -> float:
        """The mean number of leapfrog steps per trajectory."""
        return self.nuts_cost if self.uses_nuts else super().step_cost

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Start the chain; with NUTS if the posterior has no mode to fit."""
        state = super().start(position, is_tuning, rng)
        if self.may_use_nuts and not self.is_fitted:
            self._switch_to_nuts()
        return state

    def start_new_chain(self, rng: np.random.Generator) -> State:
        """Return the initial state of a new chain that keeps the kernel and the map fixed."""
        self.may_use_nuts = self.is_training_map = False
        state = super().start_new_chain(rng)
        if self.transport is None:
            return state
        return training.draw_typical_state(self.target, self.transport, state, rng)

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take HMC or NUTS steps."""
        if not self.uses_nuts:
            return super().advance(state, n_steps, rng)
        target = self.target
        start_count = target.counts[EVALUATIONS]
        info = run_nuts(self._get_nuts_parameters(), target, state, n_steps, get_stream(rng))
        self._last_cost = (target.counts[EVALUATIONS] - start_count) / n_steps
        acceptance = (info.acceptance_sum - _IRREVERSIBLE_PENALTY * info.n_irreversible) / n_steps
        return TransitionInfo(n_steps, info.n_moved, acceptance, n_divergences=info.n_divergences)

    def fill_block(
        self, block: DrawBlock, state: State, n_steps: int, rng: np.random.Generator
    ) -> int:
        """Take `n_steps` HMC or NUTS steps for each row of `block`."""
        if not self.uses_nuts:
            return super().fill_block(block, state, n_steps, rng)
        parameters = self._get_nuts_parameters()
        return fill_nuts_block(block, parameters, self.target, state, n_steps, get_stream(rng))

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Tune the step size, and change to NUTS after divergences."""
        super().update_adaptation(state, info)
        self.steps_per_record = info.n_proposed
        if self.uses_nuts:
            self.nuts_cost += _COST_SMOOTHING * (self._last_cost - self.nuts_cost)
        elif self.may_use_nuts and self.window_count >= _MIN_WINDOW_COUNT:
            self.divergence_count += info.n_divergences
            limit = _MAPPED_DIVERGENCE_COUNT if self._can_use_map else _UNMAPPED_DIVERGENCE_COUNT
            if self.divergence_count >= limit:
                self._switch_to_nuts()

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit the reference, select the kernel, and train the map."""
        super().end_adaptation_window(draws, rng)
        self.window_count += 1
        if self.may_use_nuts and not self.uses_nuts and self._is_static_slow(draws):
            self._switch_to_nuts()
        if self.is_training_map:
            current = self.transport or build_affine_map(self.reference)
            update = training.train_map(current, draws.positions, self.posterior.prior.scale)
            self.transport = update.transport or self.transport
            self.is_training_map = not update.is_converged

    def end_tuning(self) -> None:
        """Stop training the map."""
        self.is_training_map = False

    @property
    def _can_use_map(self) -> bool:
        return self.posterior.size <= training.MAX_MAP_SIZE

    def _is_static_slow(self, draws: StateBatch) -> bool:
        if self.is_exact or self.window_count < _MIN_WINDOW_COUNT:
            return False
        recent = draws.positions[len(draws.positions) // 2 :]
        correlation = min(estimate_max_autocorrelation(recent), 0.95)
        cost = self.step_cost * self.steps_per_record * (1 + correlation) / (1 - correlation)
        return cost > (_MAX_MAPPED_COST if self._can_use_map else _MAX_STATIC_COST)

    def _switch_to_nuts(self) -> None:
        self.nuts_cost, self.uses_nuts = 2 * self.step_cost, True
        self.is_training_map = self._can_use_map
        self.step_size.max_value = _MAX_NUTS_STEP_SIZE
        self.step_size.multiply(1.0)
        self.step_size.reset_learning_rate()
        if not self.is_target_fixed:
            self.step_size.target_accept, self.is_target_fixed = _NUTS_TARGET_ACCEPT, True

    def _get_nuts_parameters(self) -> NUTSParameters:
        step_size = float(self.step_size.value)
        return NUTSParameters(
            self.reference, self.transport or NO_MAP, step_size, _MAX_ENERGY_RANGE
        )

    def _refit_reference(self, draws: StateBatch) -> Reference:
        if self.uses_nuts and not self.is_fitted:
            # Without a Laplace fit, the scales need more directions than a low-rank update has.
            self.reference = refit_diagonal_from_scores(
                self.reference, draws.positions, draws.gradients
            )
        return super()._refit_reference(draws)
