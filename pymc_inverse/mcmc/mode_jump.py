"""Mode jumping: Metropolis-Hastings with a mixture of local moves and jumps between modes.

Target: a multimodal density π(x), with a Gaussian N(m_k, S_k S_k') fitted at each of K modes. A
point belongs to the mode k whose Gaussian is densest there, and w = S_k⁻¹(x - m_k).
Proposal: one of these moves, at one of several step sizes β, with ξ ~ N(0, I):

- Move c < K: x' = m_j + S_j (sqrt(1 - β²) w + β ξ) with j = (k + c) mod K. Move 0 is a local pCN
  step, and the others jump to the corresponding point of mode j.
- Move K: the random-walk step x' = x + β S_k ξ, which can leave tails in which pCN is rejected.
- Move K + 1 + i: a random-walk step from the image of x under map i. The M maps are the user's
  shifts, their inverses, and the user's symmetries.

Acceptance: min(1, π(x') q(x | x') / (π(x) q(x' | x))), where q is the density of the whole mixture.
This accepts at least as often as the ratio for the chosen move alone (Tierney 1998), and no move
needs a reverse.
Delayed rejection (Green and Mira 2001): if ``retry_scale > 0``, the rejection of any move except 0
is followed by a new draw from the mixture, with β multiplied by `retry_scale`. It is accepted with
min(1, r (1 - a') / (1 - a)), where r is its own ratio as above, and a and a' are the acceptance
probabilities of the first stage from x and, with the same random numbers, from the new point.
Adaptation: each mode's Gaussian, mass (posterior probability) and β, from its tuning draws. If
the Gaussians fit poorly and there are few unknowns, a transport map T_k replaces each m_k + S_k w.

Tjelmeland and Hegstad (2001), Scandinavian Journal of Statistics.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import njit
from scipy.special import softmax

from pymc_inverse.gaussian.estimation import refit_from_draws
from pymc_inverse.gaussian.reference import Reference, compute_log_density, compute_log_determinant
from pymc_inverse.mcmc.adaptation import initialization
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.adaptation.history import StateBatch
from pymc_inverse.mcmc.adaptation.step_size import StepSize
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.mcmc.proposal_noise import draw_normal, from_white, to_white
from pymc_inverse.mcmc.transition import Transition, TransitionInfo
from pymc_inverse.mcmc.transport import training, triangular
from pymc_inverse.mcmc.transport.triangular import TransportMap
from pymc_inverse.optimize.mode_search import PointMap
from pymc_inverse.runtime.evaluation import evaluate_outputs
from pymc_inverse.runtime.rng import Stream, get_stream, to_generator
from pymc_inverse.runtime.target import (
    LOG_DENSITY,
    CompiledFunction,
    State,
    Target,
    call_function,
    compute_acceptance,
    evaluate_state,
    evaluate_target,
    set_position,
)
from pymc_inverse.runtime.vectors import axpby, copy_vector, dot
from pymc_inverse.runtime.window import NO_WINDOW, Window

_TARGET_ACCEPT = 0.3  # of the local pCN step
_OPTIMAL_WALK_SCALE = 2.4
_MAX_MODE_INDICATORS = 4  # whose autocorrelation is monitored to choose the thinning
# Maps are trained if log(posterior / Gaussian) has a larger variance than this within the modes.
_MAX_GAUSSIAN_MISFIT = 0.7
# A mode's map must converge if the mode has this fraction of the most frequent mode's draws.
_MIN_TRAINED_FRACTION = 0.6
_MIN_MAPPED_THIN = 20  # the low autocorrelation in the bulk hides rare, long visits to a tail
_NO_TRANSPORTS = TransportMap(*(part[None][:0].copy() for part in triangular.NO_MAP))


class ProposalMixture(NamedTuple):
    """The proposal, for K modes and M maps. The module docstring numbers the moves."""

    modes: Reference  # each field has a leading axis over the modes
    log_determinants: np.ndarray
    weights: np.ndarray  # [mode, move, scale]; sums to one for each mode
    betas: np.ndarray  # [mode, move, scale]
    maps: CompiledFunction  # fills the M images of a point, concatenated
    window: Window = NO_WINDOW  # a 2π interval per periodic coordinate; bounds the proposals
    transports: TransportMap = _NO_TRANSPORTS  # stacked; if there are any, they replace `modes`


class _Point(NamedTuple):
    """A position, with the terms needed for proposal densities from it and to it."""

    position: np.ndarray
    white: np.ndarray  # [mode, coordinate]
    log_determinants: np.ndarray  # of each mode's map at the position
    mode_index: int
    move_modes: np.ndarray  # the mode whose covariance each move uses; -1 for an undefined map
    centers: np.ndarray  # [move, coordinate], whitened


@njit(cache=True)
def run_mode_jump(
    target: Target,
    mixture: ProposalMixture,
    state: State,
    retry_scale: float,
    n_steps: int,
    stream: Stream,
) -> tuple[int, float, int, int, np.ndarray]:
    """Take steps from `mixture`, with delayed rejection if ``retry_scale > 0``.

    Returns the number accepted, the sum of first-stage acceptance probabilities, the last mode, the
    number of mode switches, and per mode the count and acceptance sum of the local moves.
    """
    rng = to_generator(stream)
    current = _build_point(mixture, state.position.copy())
    size = len(state.position)
    local_stats = np.zeros((len(mixture.weights), 2))
    n_accepted, acceptance_sum, n_switches = 0, 0.0, 0
    for _ in range(n_steps):
        uniform, noise = rng.random(), draw_normal(rng, 1, size)[0]
        move, proposal, values, log_ratio = _propose_move(
            target, mixture, current, state.values[LOG_DENSITY], uniform, noise
        )
        acceptance = compute_acceptance(log_ratio)
        acceptance_sum += acceptance
        if move == 0:
            local_stats[current.mode_index, 0] += 1
            local_stats[current.mode_index, 1] += acceptance
        is_accepted = rng.random() < acceptance
        if not is_accepted and move > 0 and retry_scale > 0:
            retry_mixture = ProposalMixture(
                mixture.modes,
                mixture.log_determinants,
                mixture.weights,
                mixture.betas * retry_scale,
                mixture.maps,
                mixture.window,
                mixture.transports,
            )
            retry_noise = draw_normal(rng, 1, size)[0]
            _, proposal, values, retry_log_ratio = _propose_move(
                target, retry_mixture, current, state.values[LOG_DENSITY], rng.random(), retry_noise
            )
            # The reverse path must reject the jump that the same random numbers give from the new
            # point. That costs an evaluation, so first test an upper bound without it.
            log_threshold = np.log(rng.random()) + np.log1p(-acceptance) - retry_log_ratio
            if log_threshold < 0:
                reverse_move, _, _, reverse_log_ratio = _propose_move(
                    target, mixture, proposal, values[LOG_DENSITY], uniform, noise
                )
                reverse_acceptance = compute_acceptance(reverse_log_ratio)
                is_accepted = reverse_move > 0 and log_threshold < np.log1p(-reverse_acceptance)
        if is_accepted:
            set_position(state, proposal.position, *values)
            n_switches += proposal.mode_index != current.mode_index
            current = proposal
            n_accepted += 1
    return n_accepted, acceptance_sum, current.mode_index, n_switches, local_stats


@njit(cache=True)
def _propose_move(
    target: Target,
    mixture: ProposalMixture,
    current: _Point,
    log_density: float,
    uniform: float,
    noise: np.ndarray,
) -> tuple[int, _Point, tuple[float, float], float]:
    """Return the move that `uniform` selects, the proposal, its `values` and the log MH ratio."""
    n_modes, n_moves, n_scales = mixture.weights.shape
    move, scale_index = 0, 0
    for index in range(n_moves * n_scales):
        move, scale_index = divmod(index, n_scales)
        uniform -= mixture.weights[current.mode_index, move, scale_index]
        if uniform < 0:
            break
    if current.move_modes[move] < 0:
        return move, current, (-np.inf, -np.inf), -np.inf
    beta = mixture.betas[current.mode_index, move, scale_index]
    white = np.empty(len(noise))
    axpby(white, _get_contraction(move, n_modes, beta), current.centers[move], beta, noise)
    position = _unwhiten_in_mode(mixture, current.move_modes[move], white)
    for index, center in zip(mixture.window.indices, mixture.window.centers):  # noqa: B905
        if abs(position[index] - center) > np.pi:
            return move, current, (-np.inf, -np.inf), -np.inf
    values = evaluate_target(target, position, gradient=white)  # `white` is scratch from here on
    if values[LOG_DENSITY] == -np.inf:
        return move, current, values, -np.inf
    proposal = _build_point(mixture, position)
    log_reverse = _compute_log_proposal(mixture, proposal, current)
    hastings = log_reverse - _compute_log_proposal(mixture, current, proposal)
    return move, proposal, values, values[LOG_DENSITY] - log_density + hastings


@njit(cache=True)
def _compute_log_proposal(mixture: ProposalMixture, start: _Point, end: _Point) -> float:
    """Return log q(end | start), up to a constant."""
    n_modes, n_moves, n_scales = mixture.weights.shape
    residual = np.empty(len(start.position))
    total = -np.inf
    for move in range(n_moves):
        mode = start.move_modes[move]
        for scale_index in range(n_scales):
            weight = mixture.weights[start.mode_index, move, scale_index]
            beta = mixture.betas[start.mode_index, move, scale_index]
            if mode >= 0 and weight > 0:
                contraction = _get_contraction(move, n_modes, beta)
                axpby(residual, 1.0, end.white[mode], -contraction, start.centers[move])
                log_volume = len(residual) * np.log(beta) + end.log_determinants[mode]
                log_term = np.log(weight) - log_volume - dot(residual, residual) / beta**2 / 2
                total = np.logaddexp(total, log_term)
    return total


@njit(cache=True)
def _get_contraction(move: int, n_modes: int, beta: float) -> float:
    return np.sqrt(1.0 - beta**2) if move < n_modes else 1.0


@njit(cache=True)
def _build_point(mixture: ProposalMixture, position: np.ndarray) -> _Point:
    n_modes, n_moves, _ = mixture.weights.shape
    white, log_determinants, mode_index = _assign_mode(mixture, position)
    move_modes, centers = np.empty(n_moves, np.int64), np.empty((n_moves, len(position)))
    if n_moves > n_modes + 1:
        # This writes all M images, to the last M rows of `centers`.
        call_function(mixture.maps, position, centers[n_modes + 1], 1.0)
    for move in range(n_moves):
        center = white[mode_index]
        move_modes[move] = (mode_index + move) % n_modes
        if move > n_modes:
            images, _, index = _assign_mode(mixture, centers[move])
            move_modes[move], center = index, images[index]
        copy_vector(centers[move], center)
    return _Point(position, white, log_determinants, max(mode_index, 0), move_modes, centers)


@njit(cache=True)
def _assign_mode(
    mixture: ProposalMixture, position: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return a point's whitened coordinates and log Jacobian in each mode, and the densest mode."""
    log_determinants = mixture.log_determinants.copy()
    white = np.empty((len(log_determinants), len(position)))
    mode_index, max_log_density = -1, -np.inf
    for k in range(len(white)):
        if len(mixture.transports.order):
            transport = triangular.get_stacked_map(mixture.transports, k)
            tape = triangular.create_tape(transport)
            log_determinants[k] += triangular.invert_map(transport, position, white[k], tape)
        else:
            copy_vector(white[k], to_white(_get_mode(mixture.modes, k), position))
        log_density = -0.5 * dot(white[k], white[k]) - log_determinants[k]
        if log_density > max_log_density:
            mode_index, max_log_density = k, log_density
    return white, log_determinants, mode_index


@njit(cache=True)
def _assign_rows(mixture: ProposalMixture, positions: np.ndarray) -> np.ndarray:
    mode_indices = np.empty(len(positions), np.int64)
    for row in range(len(positions)):
        mode_indices[row] = _assign_mode(mixture, positions[row])[2]
    return mode_indices


@njit(cache=True)
def _unwhiten_in_mode(mixture: ProposalMixture, k: int, white: np.ndarray) -> np.ndarray:
    if len(mixture.transports.order):
        return triangular.unwhiten_point(triangular.get_stacked_map(mixture.transports, k), white)
    return from_white(_get_mode(mixture.modes, k), white)


@njit(cache=True)
def _get_mode(modes: Reference, k: int) -> Reference:
    return Reference(
        modes.mean[k],
        modes.scale[k],
        modes.bands[k],
        modes.directions[k],
        modes.direction_scales[k],
        modes.dense_factor[k],
    )


def stack_references(references: Sequence[Reference]) -> tuple[Reference, np.ndarray]:
    """Return `modes` and `log_determinants` of a `ProposalMixture`, padded to a common rank."""
    rank = max(len(reference.direction_scales) for reference in references)
    is_dense = all(reference.dense_factor.size for reference in references)
    padded = []
    for mode in references:
        padding = (0, rank - len(mode.direction_scales))
        directions = np.pad(mode.directions, [padding, (0, 0)])
        scales = np.pad(mode.direction_scales, padding, constant_values=1.0)
        factor = mode.dense_factor if is_dense else np.empty((0, 0))
        padded.append((mode.mean, mode.scale, mode.bands, directions, scales, factor))
    modes = Reference(*(np.array(parts) for parts in zip(*padded, strict=True)))
    return modes, np.array([compute_log_determinant(reference) for reference in references])


# Finds the modes from a start position, and from each mode's images under the maps.
type Explorer = Callable[[np.ndarray, PointMap | None], Exploration]


class Maps(Protocol):
    """The user's shifts and symmetries."""

    @property
    def count(self) -> int:
        """The number of maps."""

    def get_function(self) -> CompiledFunction:
        """Return the compiled function that fills all images of a point, concatenated."""


class ModeJumpOptions(NamedTuple):
    """The mixture's options, which are not tuned."""

    jump_probability: float = 0.5
    scales: Sequence[float] = (1.0, 0.2)
    retry_scale: float = 0.0


class ModeJumpTransition(Transition):
    """Runs `run_mode_jump`, and tunes each mode's Gaussian and step size on that mode's draws.

    `explorer` finds the modes, unless `exploration` has been set before the start.
    """

    state_keys = ["reference", "step_size", "mode_index", "references", "masses"]
    state_defaults = {
        "_local_stats": None,
        "window_indices": NO_WINDOW.indices,
        "window_centers": NO_WINDOW.centers,
        "may_train_maps": False,
        "is_training_map": False,
        "transports": [],
    }

    def __init__(
        self, posterior: Posterior, explorer: Explorer, maps: Maps | None, options: ModeJumpOptions
    ) -> None:
        super().__init__(posterior, "auto")
        self._explorer = explorer
        self.window_indices, self.window_centers = NO_WINDOW
        self.maps = maps
        self.options = options
        self.step_size = StepSize(1.0, _TARGET_ACCEPT, max_value=1.0)
        self.mode_index = 0
        self.may_train_maps = posterior.size <= training.MAX_MAP_SIZE
        self.transports: list[TransportMap] = []  # one for each mode, or none
        self._external_switches = 0  # made by other transitions since the last `advance`
        self._cached: tuple[list[Reference], np.ndarray, ProposalMixture] | None = None

    @property
    def step_cost(self) -> float:
        """An approximate upper bound on the evaluations per step."""
        return 2.0 if self.options.retry_scale else 1.0

    def start(self, position: np.ndarray, is_tuning: bool, rng: np.random.Generator) -> State:
        """Find the modes, and start in one of them, chosen at random."""
        if self.exploration is None:
            self.exploration = self._explorer(position, self._apply_maps if self.maps else None)
        modes = self.exploration.modes
        self.window_indices, self.window_centers = self.exploration.window
        position = self.window.wrap(position)
        self.references = [mode.reference for mode in modes]
        self.masses = softmax([mode.log_mass for mode in modes])
        self.step_size.value = np.ones(len(modes))
        origin = self.start_new_chain(rng).position
        self._calibrate_step_size(evaluate_state(self.target, origin), is_tuning, rng)
        keep_position = not is_tuning and not all(
            initialization.is_outlier(r, position) for r in self.references
        )
        return evaluate_state(self.target, position if keep_position else origin)

    def start_new_chain(self, rng: np.random.Generator) -> State:
        """Start a chain in a mode that is chosen at random."""
        index = rng.choice(len(self.masses), p=_blend_with_uniform(self.masses))
        self.reference = self.references[index]
        state = super().start_new_chain(rng)
        if self.transports:
            self.is_training_map = False
            state = training.draw_typical_state(self.target, self.transports[index], state, rng)
        state = self.build_state(state.position)
        self._external_switches = 0
        return state

    @property
    def window(self) -> Window:
        """The period of each periodic coordinate that the chain stays in."""
        return Window(self.window_indices, self.window_centers)

    def build_state(self, position: np.ndarray) -> State:
        """Return the state at the equivalent point inside the window, and count any switch."""
        state = super().build_state(self.window.wrap(position))
        previous = self.mode_index
        self.mode_index = max(int(self._assign_modes(state.position[None])[0]), 0)
        self._external_switches += self.mode_index != previous
        return state

    def advance(self, state: State, n_steps: int, rng: np.random.Generator) -> TransitionInfo:
        """Take steps from the mixture."""
        target = self.posterior.get_target()
        n_accepted, acceptance_sum, self.mode_index, n_switches, self._local_stats = run_mode_jump(
            target, self._get_mixture(), state, self.options.retry_scale, n_steps, get_stream(rng)
        )
        n_switches += self._external_switches
        self._external_switches = 0
        return TransitionInfo(n_steps, n_accepted, acceptance_sum / n_steps, n_switches)

    def _tune_step_size(self, info: TransitionInfo) -> None:
        """Tune the local step of each mode that was visited."""
        counts, sums = self._local_stats.T
        self.step_size.update(sums / np.maximum(counts, 1), mask=np.minimum(counts, 1))

    def end_adaptation_window(self, draws: StateBatch, rng: np.random.Generator) -> None:
        """Refit each mode to the draws that fell in it."""
        mode_indices = self._assign_modes(draws.positions)
        references = []
        for k, reference in enumerate(self.references):
            positions, _, log_densities, _ = (part[mode_indices == k] for part in draws)
            # Log densities at different values of other steps' variables are not comparable.
            comparable = None if self.posterior.context_values.size else log_densities
            references.append(refit_from_draws(reference, positions, comparable))
        if self.may_train_maps and not self.is_training_map:
            self.is_training_map = self._has_poor_fit(references, draws, mode_indices)
        if self.is_training_map:
            self._train_maps(references, draws.positions, mode_indices)
        self._set_references(references, mode_indices)

    def end_tuning(self) -> None:
        """Stop training the maps."""
        self.is_training_map = False

    def _has_poor_fit(
        self, references: list[Reference], draws: StateBatch, mode_indices: np.ndarray
    ) -> bool:
        """Return whether maps may improve on the Gaussians; False if the draws cannot show that."""
        posterior, squared_error = self.posterior, 0.0
        if (
            posterior.context_values.size
            or posterior.is_stochastic
            or len(posterior.domain.integers)
        ):
            return False
        for k in np.unique(mode_indices):
            mask = mode_indices == k
            fitted = compute_log_density(references[k], draws.positions[mask])
            squared_error += mask.sum() * np.var(draws.log_densities[mask] - fitted)
        return bool(squared_error > _MAX_GAUSSIAN_MISFIT * len(mode_indices))

    def _train_maps(
        self, references: list[Reference], positions: np.ndarray, mode_indices: np.ndarray
    ) -> None:
        """Refit each mode's map, which is that of its Gaussian until a fitted one is better."""
        transports, is_converged = [], True
        min_count = _MIN_TRAINED_FRACTION * np.bincount(mode_indices).max()
        for k, reference in enumerate(references):
            has_map = self.transports and not triangular.is_affine(self.transports[k])
            current = self.transports[k] if has_map else triangular.build_affine_map(reference)
            mask = mode_indices == k
            update = training.train_map(current, positions[mask], self.posterior.prior.scale)
            transports.append(update.transport or current)
            is_converged &= update.is_converged or bool(mask.sum() < min_count)
        self.transports = [] if all(map(triangular.is_affine, transports)) else transports
        self.min_thin = _MIN_MAPPED_THIN if self.transports else 1
        self.may_train_maps = self.is_training_map = not is_converged

    def _set_references(self, references: list[Reference], mode_indices: np.ndarray) -> None:
        """Set the modes' Gaussians, and update their masses from the draws' `mode_indices`."""
        self.references = references
        counts = np.bincount(mode_indices, minlength=len(self.masses))
        self.masses = (counts + self.masses) / (len(mode_indices) + 1)
        self.step_size.reset_learning_rate()

    def project_informed(self, positions: np.ndarray) -> np.ndarray:
        """Return each position's offset from its mode, and indicators of the frequent modes."""
        mode_indices = self._assign_modes(positions)
        centers = np.array([reference.mean for reference in self.references])
        fractions = np.bincount(mode_indices) / len(mode_indices)
        frequent_modes = np.flatnonzero(np.abs(fractions - 0.5) < 0.45)  # 5% to 95% of the draws
        indicators = [mode_indices == k for k in frequent_modes[:_MAX_MODE_INDICATORS]]
        return np.column_stack([positions - centers[mode_indices], *indicators])

    def get_stats(self, info: TransitionInfo) -> dict[str, Any]:
        """Return the current mode, and the number of mode switches since the last draw."""
        return {"mode": self.mode_index, "n_switches": info.n_switches}

    def _apply_maps(self, point: np.ndarray) -> np.ndarray:
        assert self.maps is not None
        flat = evaluate_outputs(self.maps.get_function(), point[None], self.maps.count * len(point))
        return flat.reshape(self.maps.count, -1)

    def _assign_modes(self, positions: np.ndarray) -> np.ndarray:
        return _assign_rows(self._get_mixture(), np.ascontiguousarray(positions))

    def _get_mixture(self) -> ProposalMixture:
        function = self.maps.get_function() if self.maps else CompiledFunction(0, 0)
        references, step_sizes, mixture = self._cached or (None, None, None)
        if mixture is None or references is not self.references:
            modes, log_dets = stack_references(self.references)
            weights, betas = self._compute_weights(), self._compute_betas()
            mixture = ProposalMixture(modes, log_dets, weights, betas, function, self.window)
            if self.transports:
                stacked, log_dets = triangular.stack_maps(self.transports)
                mixture = mixture._replace(transports=stacked, log_determinants=log_dets)
        elif step_sizes is not self.step_size.value:
            mixture = mixture._replace(betas=self._compute_betas())
        self._cached = (self.references, self.step_size.value, mixture)
        return mixture

    def _compute_weights(self) -> np.ndarray:
        """Return P(move, scale | mode).

        Moves 0 and K each get half of ``1 - jump_probability``, and the other modes and the maps
        divide the remainder. Scale i has a weight proportional to 1 / (i + 1)².
        """
        n_modes, n_maps = len(self.masses), self.maps.count if self.maps else 0
        weights = np.ones((n_modes, n_modes + 1 + n_maps))
        weights[:, [0, n_modes]] = 0
        for k in range(n_modes if n_modes > 1 else 0):
            other_masses = np.roll(self.masses, -k)[1:]
            weights[k, 1:n_modes] = _blend_with_uniform(other_masses) * max(n_maps, 1)
        jump_probability = self.options.jump_probability if weights.any() else 0.0
        weights *= jump_probability / (weights[0].sum() or 1)
        weights[:, [0, n_modes]] = (1 - jump_probability) / 2
        per_scale = 1 / np.arange(1, len(self.options.scales) + 1) ** 2
        return weights[..., None] * per_scale / per_scale.sum()

    def _compute_betas(self) -> np.ndarray:
        local_betas, n_maps = self.step_size.value, self.maps.count if self.maps else 0
        scales = np.array(self.options.scales, dtype=float)
        at_destination = np.array([np.roll(local_betas, -k) for k in range(len(local_betas))])
        # Random-walk steps scale as 1 / sqrt(size); those from a map's image are kept smaller.
        factors = np.array([_OPTIMAL_WALK_SCALE] + [1.0] * n_maps)
        walk_betas = np.minimum(local_betas, 1 / np.sqrt(self.posterior.size))[:, None] * factors
        pcn_betas = np.minimum(at_destination[..., None] * scales, 1)
        return np.hstack([pcn_betas, walk_betas[..., None] * scales])


def _blend_with_uniform(masses: np.ndarray) -> np.ndarray:
    """Return the mean of the normalized `masses` and the uniform distribution."""
    return np.asarray(0.5 * masses / masses.sum() + 0.5 / len(masses))
