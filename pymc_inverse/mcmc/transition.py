"""The base of all transitions: a Markov kernel together with its adaptation.

A `Chain` calls `start` once and `advance` for each stored draw. During tuning it also calls
`update_adaptation` after every few steps, `end_adaptation_window` after each window, and then
`end_tuning`. The *reference* is the Gaussian approximation that shapes the proposals. The *context*
is the set of variables that other step methods sample, on which the posterior is conditional.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pymc_inverse.gaussian.estimation import refit_from_draws
from pymc_inverse.gaussian.reference import Reference, unwhiten, whiten
from pymc_inverse.mcmc.adaptation import initialization
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.adaptation.initialization import draw_typical_point, is_outlier
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.kernel import DrawBlock
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.runtime.state import Stateful
from pymc_inverse.runtime.target import State, Target, evaluate_state

_MIN_NOISY_STEP = 0.1  # in sds of a fitted reference


class TransitionInfo(NamedTuple):
    """Statistics of a sequence of steps."""

    n_proposed: int
    n_accepted: Any  # a number, or an array for a block of draws; so is `n_divergences`
    acceptance: Any  # the mean acceptance probability, for tuning
    n_switches: int = 0
    n_divergences: Any = 0

    @classmethod
    def merge(cls, infos: Sequence[TransitionInfo]) -> TransitionInfo:
        """Return the combined statistics of several sequences of equal length."""
        if len(infos) == 1:
            return infos[0]
        n_proposed, n_accepted, acceptance, *counts = map(sum, zip(*infos, strict=True))
        return cls(n_proposed, n_accepted, acceptance / len(infos), *counts)


class Transition(Stateful):
    """Base of all transitions: a kernel, its reference and its step size.

    Parameters
    ----------
    posterior
        The density to sample.
    policy
        ``"auto"`` fits a reference and refits it from the tuning draws. ``"laplace"``, ``"prior"``
        and a given `Reference` are not adapted.
    """

    state_keys = ["reference_policy", "is_fitted"]
    state_defaults = {
        "initial_reference": None,
        "fit_context": None,
        "min_thin": 1,
        "is_tuning": False,
    }
    needs_gradient = False
    can_fill_blocks = False  # whether `fill_block` is implemented
    min_thin = 1
    is_training_map = False  # if so, tuning records more states, and a pilot may be extended
    is_tuning = False  # set by the chain before each draw
    exploration: Exploration | None = None  # if set before `start`, enables `DefensiveProposals`
    step_size: StepSize

    def __init__(self, posterior: Posterior, policy: str | Reference) -> None:
        self.posterior = posterior
        self.reference_policy = policy if isinstance(policy, str) else "given"
        if isinstance(policy, Reference):
            self.reference = policy
        self.is_fitted = False
        self.initial_reference: Reference | None = None  # replaces the first fit

    @property
    def target(self) -> Target:
        """The compiled density, with its gradient if `needs_gradient`."""
        return self.posterior.get_target(self.needs_gradient)

    @property
    def step_cost(self) -> float:
        """The model evaluations per step."""
        return 1.0

    @property
    def is_exact(self) -> bool:
        """Whether the posterior is a fixed Gaussian, which the first fit has matched."""
        has_context = self.posterior.context_values.size > 0
        return self.is_fitted and self.posterior.is_gaussian and not has_context

    def compile(self) -> None:
        """Compile the functions that the transition will use, without evaluating the model."""
        self.posterior.get_target(self.needs_gradient)
        if self.reference_policy in ("auto", "laplace") and not self.posterior.has_funnel:
            self.posterior.get_objective()

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Select the reference and the initial step size, and return the initial state."""
        origin = position
        if is_tuning or self.reference_policy in ("auto", "laplace"):
            origin = initialization.jitter_position(self.posterior, self.target, position, rng)
        self.reference = self._select_reference(origin, rng)
        if self.is_fitted:
            typical = self._draw_typical_state(rng)
            origin = typical.position if typical.log_density > -np.inf else origin
        self._initialize_adaptation(origin)
        self._calibrate_step_size(evaluate_state(self.target, origin), is_tuning, rng)
        use_origin = is_tuning or (self.is_fitted and is_outlier(self.reference, position))
        return evaluate_state(self.target, origin if use_origin else position)

    def copy_fit(self, other: Self) -> None:
        """Use the fitted reference of the started transition `other`, if any, as the first fit."""
        self.initial_reference = other.reference if other.is_fitted else None

    def start_new_chain(self, rng: np.random.Generator) -> State:
        """Return the initial state of a new chain that keeps the tuned reference fixed."""
        self.reference_policy = "given"
        return self._draw_typical_state(rng)

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take `n_steps` steps, updating `state` in place and adapting nothing."""
        raise NotImplementedError

    def fill_block(
        self, block: DrawBlock, state: State, n_steps: int, rng: np.random.Generator
    ) -> int:
        """Fill rows of `block` as calls of `advance` would, in compiled code; return how many."""
        raise NotImplementedError

    def update_adaptation(self, state: State, info: TransitionInfo) -> None:
        """Adapt to the steps of the last call of `advance`."""
        self._tune_step_size(info)

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit the reference to `draws`, the tuning states after burn-in."""
        if self.reference_policy == "auto" and not self.is_exact:
            self.reference = self._refit_reference(draws)
            self.step_size.reset_learning_rate()

    def refit_if_context_changed(self, position: np.ndarray, rng: np.random.Generator) -> bool:
        """Refit the reference if the context has changed since the last fit; return whether it had.

        The first fit is conditional on initial values, such as a noise sd that is far too large.
        """
        if self.reference_policy != "auto" or not self.is_fitted or self.initial_reference:
            return False
        if np.array_equal(self.fit_context, self.posterior.context_values):
            return False
        self.reference = self._select_reference(position, rng)
        self._initialize_adaptation(position)
        self.step_size.reset_learning_rate()
        return True

    def end_tuning(self) -> None:
        """Free the data that only tuning needs."""

    def guess_thin(self, will_tune: bool) -> float:
        """Guess the steps per stored draw: low if tuning will correct it, and otherwise high."""
        return 6.0 if will_tune else min(20.0 + 10 * self.posterior.size, 200.0)

    def draw_dispersed(self, factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one draw per entry of `factors`, from the reference with its sds scaled by it."""
        white = factors[:, None] * rng.standard_normal((len(factors), self.posterior.size))
        return self.reference.mean + unwhiten(self.reference, white)

    def project_informed(self, positions: np.ndarray) -> np.ndarray:
        """Return the points' coordinates along the directions that the data inform."""
        if not len(self.reference.direction_scales):
            return np.empty((len(positions), 0))
        return whiten(self.reference, positions - self.reference.mean) @ self.reference.directions.T

    def build_state(self, position: np.ndarray) -> State:
        """Return the state at `position`, after an external change of the position or density."""
        return evaluate_state(self.target, position)

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return this transition's additional sampler statistics.

        For a block of draws, the fields of `info` are arrays.
        """
        return {}

    def _draw_typical_state(self, rng: np.random.Generator) -> State:
        return evaluate_state(self.target, draw_typical_point(self.target, self.reference, rng))

    def _select_reference(self, origin: np.ndarray, rng: np.random.Generator) -> Reference:
        if self.reference_policy == "given" or self.initial_reference is not None:
            self.is_fitted = True
            return self.initial_reference or self.reference
        self.fit_context = self.posterior.context_values
        fit = None
        if self.reference_policy != "prior":
            fit = initialization.fit_laplace_reference(self.posterior, origin, rng)
            if self.posterior.is_stochastic:
                fit = self.posterior.fit_stochastic_reference(origin)
        self.is_fitted = fit is not None
        if fit is None and self.reference_policy == "laplace":
            raise ValueError(
                "reference='laplace' needs a mode and its curvature, which do not exist or are too "
                "expensive for this model. Use reference='auto', which is fitted to the draws."
            )
        if fit is None:
            return self._build_fallback_reference(origin)
        if self.reference_policy != "auto" or self.posterior.is_gaussian:
            return fit
        return initialization.inflate_to_importance_moments(self.posterior, self.target, fit, rng)

    def _refit_reference(self, draws: StateBatch) -> Reference:
        # Log densities under different contexts are not comparable.
        log_densities = None if self.posterior.context_values.size else draws.log_densities
        return refit_from_draws(self.reference, draws.positions, log_densities)

    def _build_fallback_reference(self, origin: np.ndarray) -> Reference:
        return self.posterior.prior

    def _initialize_adaptation(self, origin: np.ndarray) -> None:
        """Initialize the state that depends on the first reference."""

    def _calibrate_step_size(self, state: State, is_tuning: bool, rng: np.random.Generator) -> None:
        """Shrink the step size until steps are accepted; without tuning, also adapt it briefly."""
        if self.step_size.is_fixed:
            return
        for _ in range(30):
            if np.mean(self.advance(state, 6, rng).acceptance) > self.step_size.target_accept / 3:
                break
            self.step_size.multiply(0.4)
        for _ in range(0 if is_tuning else 30):
            self._tune_step_size(self.advance(state, 6, rng))

    def _tune_step_size(self, info: TransitionInfo) -> None:
        if not self.posterior.is_stochastic:
            self.step_size.update(info.acceptance)
            return
        # Solver noise rejects about half of even the shortest steps, so the rate is doubled.
        self.step_size.update(np.minimum(2 * info.acceptance, 1))
        if self.is_fitted:
            self.step_size.multiply(np.maximum(_MIN_NOISY_STEP / self.step_size.value, 1))
