"""The no-U-turn sampler with a locally adaptive step size (WALNUTS), in whitened coordinates.

Target: the density of w, where x = m + S w for a Gaussian reference, or x = T(w) for a transport
map.
Trajectory: it doubles forward or backward in time until its ends, or those of a subtree, approach
each other. The next state is drawn from it in proportion to exp(-H), with a bias to the newest half
(Betancourt 2017).
Step size: consecutive states are a *macro step* apart. It is divided into the least power of two of
leapfrog steps over which H varies by at most `max_energy_range`. If the reverse macro step would
use fewer, the trajectory stops as at a U-turn, which keeps the kernel reversible. A *divergence* is
a macro step that fails at the finest division.
Integrator: the leapfrog step of `hilbert_hmc`, which is exact for a standard normal target.

Hoffman and Gelman (2014), "The No-U-Turn sampler", Journal of Machine Learning Research 15.
Bou-Rabee, Carpenter, Kleppe and Liu (2025), "The within-orbit adaptive leapfrog no-U-turn sampler",
arXiv:2506.18746.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.gaussian.reference import Reference, pull_back
from pymc_inverse.mcmc.integrators import MAX_ENERGY_ERROR
from pymc_inverse.mcmc.kernel import DrawBlock, is_block_finished, record_draw
from pymc_inverse.mcmc.proposal_noise import from_white, to_white
from pymc_inverse.mcmc.transport.triangular import (
    TransportMap,
    apply_map,
    create_tape,
    invert_map,
    pull_back_gradient,
)
from pymc_inverse.runtime.rng import Stream, to_generator
from pymc_inverse.runtime.target import (
    LOG_DENSITY,
    LOG_LIKELIHOOD,
    State,
    Target,
    evaluate_target,
    set_position,
)
from pymc_inverse.runtime.vectors import axpby, copy_vector, dot

MAX_DEPTH, MAX_HALVINGS = 10, 8
# With fewer halvings, an unstable step may be the cause of a point with zero density.
_SUPPORT_HALVINGS = 3
_JITTER = 0.25  # each trajectory multiplies the step size by a random factor within 1 ± this

# The rows of `PhasePoint.vectors`. The force is the gradient of the log density of w.
WHITE, VELOCITY, FORCE, POSITION, GRADIENT = range(5)
_LOG_JACOBIAN = 2  # follows LOG_DENSITY and LOG_LIKELIHOOD in `PhasePoint.values`
# The outcomes of a macro step. `_UNSTABLE` is that of one division of it.
VALID, IRREVERSIBLE, DIVERGENT, _OUTSIDE_SUPPORT, _UNSTABLE = range(5)


class NUTSParameters(NamedTuple):
    """The parameters of `run_nuts`."""

    reference: Reference
    transport: TransportMap  # replaces `reference`, unless it is `NO_MAP`
    step_size: float  # the mean angle of a macro step
    max_energy_range: float


class NUTSInfo(NamedTuple):
    """Sums over the trajectories of a call of `run_nuts`."""

    n_moved: int
    acceptance_sum: float  # of each trajectory's mean of exp(-|ΔH|) for an undivided macro step
    n_divergences: int
    n_irreversible: int


class PhasePoint(NamedTuple):
    """A point of phase space."""

    vectors: np.ndarray
    values: np.ndarray


class Workspace(NamedTuple):
    """The scratch arrays of a macro step."""

    forward: PhasePoint
    backward: PhasePoint
    tape: np.ndarray


@njit(cache=True, nogil=True)
def run_nuts(
    parameters: NUTSParameters, target: Target, state: State, n_steps: int, stream: Stream
) -> NUTSInfo:
    """Take NUTS steps."""
    rng = to_generator(stream)
    size = len(state.position)
    workspace = create_workspace(parameters, size)
    current = build_phase_point(parameters, state, workspace.tape)
    candidate, first, last = _allocate_point(size), _allocate_point(size), _allocate_point(size)
    subtree_starts = np.empty((MAX_DEPTH, 2, size))  # w and the velocity, for each subtree height
    n_moved, acceptance_sum, n_divergences, n_irreversible = 0, 0.0, 0, 0
    for _ in range(n_steps):
        angle = parameters.step_size * (1.0 + _JITTER * (2.0 * rng.random() - 1.0))
        for i in range(size):
            current.vectors[VELOCITY, i] = rng.standard_normal()
        _copy_point(first, current)
        _copy_point(last, current)
        log_weight, has_moved = -_compute_energy(current), False
        step_count, step_acceptance_sum = 0, 0.0
        for depth in range(MAX_DEPTH):
            sign = 1.0 if rng.random() < 0.5 else -1.0
            end = last if sign > 0 else first
            subtree_log_weight, is_valid = -np.inf, True
            for leaf in range(1 << depth):
                outcome, acceptance = take_macro_step(
                    parameters, target, end, sign * angle, workspace
                )
                step_count += 1
                step_acceptance_sum += acceptance
                n_divergences += outcome == DIVERGENT
                n_irreversible += outcome == IRREVERSIBLE
                is_valid = outcome == VALID and _add_leaf(subtree_starts, end, leaf, depth, sign)
                if not is_valid:
                    break
                leaf_log_weight = -_compute_energy(end)
                subtree_log_weight = np.logaddexp(subtree_log_weight, leaf_log_weight)
                if rng.random() < np.exp(leaf_log_weight - subtree_log_weight):
                    _copy_point(candidate, end)
            if not is_valid:
                break
            if rng.random() < np.exp(subtree_log_weight - log_weight):
                _copy_point(current, candidate)
                has_moved = True
            log_weight = np.logaddexp(log_weight, subtree_log_weight)
            if _is_u_turn(first.vectors, last.vectors, 1.0):
                break
        n_moved += has_moved
        acceptance_sum += step_acceptance_sum / step_count
    values = current.values
    set_position(state, current.vectors[POSITION], values[LOG_DENSITY], values[LOG_LIKELIHOOD])
    copy_vector(state.gradient, current.vectors[GRADIENT])
    return NUTSInfo(n_moved, acceptance_sum, n_divergences, n_irreversible)


@njit(cache=True, nogil=True)
def fill_nuts_block(
    block: DrawBlock,
    parameters: NUTSParameters,
    target: Target,
    state: State,
    n_steps: int,
    stream: Stream,
) -> int:
    """Take `n_steps` NUTS steps for each row of `block`; return the number of filled rows."""
    row = 0
    while not is_block_finished(block, row, stream):
        info = run_nuts(parameters, target, state, n_steps, stream)
        record_draw(block, row, target, state, info.n_moved, info.n_divergences)
        row += 1
    return row


@njit(cache=True)
def _add_leaf(
    subtree_starts: np.ndarray, point: PhasePoint, leaf: int, depth: int, sign: float
) -> bool:
    """Record the subtrees that start at `leaf`; return whether those that end have no U-turn."""
    for height in range(1, depth + 1):
        index = leaf % (1 << height)
        if index == 0:
            copy_vector(subtree_starts[height, WHITE], point.vectors[WHITE])
            copy_vector(subtree_starts[height, VELOCITY], point.vectors[VELOCITY])
        elif index + 1 == 1 << height and _is_u_turn(subtree_starts[height], point.vectors, sign):
            return False
    return True


@njit(cache=True)
def _is_u_turn(start: np.ndarray, end: np.ndarray, sign: float) -> bool:
    """Return whether two points approach each other; `sign` is that of the time between them."""
    at_start = at_end = 0.0
    for i in range(start.shape[1]):
        displacement = sign * (end[WHITE, i] - start[WHITE, i])
        at_start += displacement * start[VELOCITY, i]
        at_end += displacement * end[VELOCITY, i]
    return not (at_start > 0 and at_end > 0)


@njit(cache=True)
def take_macro_step(
    parameters: NUTSParameters,
    target: Target,
    point: PhasePoint,
    angle: float,
    workspace: Workspace,
) -> tuple[int, float]:
    """Advance `point` if the outcome is `VALID`; return that and exp(-|ΔH|) when undivided."""
    forward, backward, tape = workspace
    acceptance = 0.0
    for halvings in range(MAX_HALVINGS + 1):
        _copy_point(forward, point)
        outcome, energy_range = _integrate(parameters, target, forward, angle, halvings, tape)
        if halvings == 0:
            acceptance = np.exp(-energy_range)
        if outcome == _OUTSIDE_SUPPORT:
            return outcome, acceptance
        if outcome == VALID:
            for fewer in range(halvings - 1, -1, -1):
                _copy_point(backward, forward)
                if _integrate(parameters, target, backward, -angle, fewer, tape)[0] != _UNSTABLE:
                    return IRREVERSIBLE, acceptance
            _copy_point(point, forward)
            return outcome, acceptance
    return DIVERGENT, acceptance


@njit(cache=True)
def _integrate(
    parameters: NUTSParameters,
    target: Target,
    point: PhasePoint,
    angle: float,
    halvings: int,
    tape: np.ndarray,
) -> tuple[int, float]:
    """Take ``2**halvings`` leapfrog steps in place; return the outcome and the range of H."""
    vectors, values, transport = point.vectors, point.values, parameters.transport
    white, velocity, force = vectors[WHITE], vectors[VELOCITY], vectors[FORCE]
    position, gradient = vectors[POSITION], vectors[GRADIENT]
    step_count = 1 << halvings
    # With these coefficients the step equals the kicks and the rotation of `hilbert_hmc`.
    drift, kick = np.sin(angle / step_count), np.tan(0.5 * angle / step_count)
    # No division reduces the error at a discontinuity, so the finest has the limit of plain NUTS.
    max_range = parameters.max_energy_range if halvings < MAX_HALVINGS else MAX_ENERGY_ERROR
    min_energy = max_energy = _compute_energy(point)
    for _ in range(step_count):
        axpby(velocity, 1.0, velocity, kick, force)
        axpby(white, 1.0, white, drift, velocity)
        if len(transport.order):
            values[_LOG_JACOBIAN] = apply_map(transport, white, position, tape)
        else:
            copy_vector(position, from_white(parameters.reference, white))
        values[LOG_DENSITY], values[LOG_LIKELIHOOD] = evaluate_target(target, position, gradient)
        if len(transport.order):
            pull_back_gradient(transport, gradient, force, tape)
        else:
            copy_vector(force, pull_back(parameters.reference, gradient))
        axpby(velocity, 1.0, velocity, kick, force)
        energy = _compute_energy(point)
        if not np.isfinite(energy):
            is_outside = values[LOG_DENSITY] == -np.inf and halvings >= _SUPPORT_HALVINGS
            return _OUTSIDE_SUPPORT if is_outside else _UNSTABLE, np.inf
        min_energy, max_energy = min(min_energy, energy), max(max_energy, energy)
        if max_energy - min_energy > max_range:
            return _UNSTABLE, max_energy - min_energy
    return VALID, max_energy - min_energy


@njit(cache=True)
def build_phase_point(parameters: NUTSParameters, state: State, tape: np.ndarray) -> PhasePoint:
    """Return `state` as a point of phase space with zero velocity."""
    point, transport = _allocate_point(len(state.position)), parameters.transport
    vectors, values = point
    if len(transport.order):
        invert_map(transport, state.position, vectors[WHITE], tape)
        values[_LOG_JACOBIAN] = apply_map(transport, vectors[WHITE], vectors[POSITION], tape)
        pull_back_gradient(transport, state.gradient, vectors[FORCE], tape)
    else:
        copy_vector(vectors[WHITE], to_white(parameters.reference, state.position))
        copy_vector(vectors[FORCE], pull_back(parameters.reference, state.gradient))
    copy_vector(vectors[POSITION], state.position)
    copy_vector(vectors[GRADIENT], state.gradient)
    values[LOG_DENSITY] = state.values[LOG_DENSITY]
    values[LOG_LIKELIHOOD] = state.values[LOG_LIKELIHOOD]
    return point


@njit(cache=True)
def create_workspace(parameters: NUTSParameters, size: int) -> Workspace:
    """Return the scratch arrays for `size` unknowns."""
    tape = create_tape(parameters.transport)
    return Workspace(_allocate_point(size), _allocate_point(size), tape)


@njit(cache=True)
def _allocate_point(size: int) -> PhasePoint:
    return PhasePoint(np.zeros((GRADIENT + 1, size)), np.zeros(_LOG_JACOBIAN + 1))


@njit(cache=True)
def _copy_point(out: PhasePoint, point: PhasePoint) -> None:
    for row in range(len(point.vectors)):
        for i in range(point.vectors.shape[1]):
            out.vectors[row, i] = point.vectors[row, i]
    copy_vector(out.values, point.values)


@njit(cache=True)
def _compute_energy(point: PhasePoint) -> float:
    velocity = point.vectors[VELOCITY]
    log_density: float = point.values[LOG_DENSITY] + point.values[_LOG_JACOBIAN]
    return 0.5 * dot(velocity, velocity) - log_density
