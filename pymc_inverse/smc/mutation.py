"""The SMC mutation step: Hilbert HMC, pCN and cluster jumps for all particles.

All particles step together, so each evaluation is one batch for worker processes or JAX, and all
random numbers come from one stream.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.gaussian.mixture import GaussianMixture
from pymc_inverse.gaussian.reference import Reference
from pymc_inverse.mcmc.integrators import MAX_ENERGY_ERROR, kick_and_rotate
from pymc_inverse.smc.clusters import ClusterAssignment
from pymc_inverse.smc.density import DensityTerms, TemperedDensity
from pymc_inverse.smc.mixing import MixingMonitor
from pymc_inverse.smc.population_fit import FitContext, fit_population

_HALF_PI = np.pi / 2
_MAX_LEAPFROG_STEPS = 48
_MAX_TRAJECTORIES, _MAX_STEPS = 32, 512
_SHORT_FRACTION = 0.1
# The target correlation of particles with their initial values, in intermediate and final stages.
# At 0.5 the particles lag the tempering, and the evidence for 100 informed unknowns is biased low.
_TARGET_CORRELATION, _FINAL_CORRELATION = 0.3, 0.2


class Population(NamedTuple):
    """Particles at one inverse temperature. Moves update them in place."""

    density: TemperedDensity
    inverse_temperature: float
    points: np.ndarray
    ancestor_indices: np.ndarray
    values: DensityTerms


class MutationInfo(NamedTuple):
    """The statistics of one stage's moves. The field names are variables of the result."""

    n_moves: int
    accepted: float
    correlation: float  # the largest remaining correlation with the particles' initial values


class MutationKernel:
    """Moves a population with Gaussian references fitted to it, and adapts the step size.

    A Gaussian fitted to the particles that it moves would contract them and bias the evidence. So
    each half uses the other half's fit; resampling keeps a particle's copies in the same half.
    """

    def __init__(
        self, prior: Reference, context: FitContext | None = None, move_count: int | None = None
    ) -> None:
        self.half_clusters = [GaussianMixture([prior], np.ones(1))] * 2
        self.context, self.move_count, self.step_size = context, move_count, _HALF_PI

    def __call__(self, population: Population, rng: np.random.Generator) -> MutationInfo:
        """Refit the references, then move the particles until they have mixed."""
        _, inverse_temperature, points, _, values = population
        halves = fit_population(
            self.half_clusters, points, values.gradient, self.context, inverse_temperature, rng
        )
        self.half_clusters, has_gradient = halves, bool(values.gradient.size)
        max_moves = _MAX_TRAJECTORIES if has_gradient else _MAX_STEPS
        target = _FINAL_CORRELATION if inverse_temperature == 1 else _TARGET_CORRELATION
        reference = halves[0].references[0]
        monitor = MixingMonitor(reference, points, values.log_ratio, target, max_moves)
        rates: list[float] = []
        while len(rates) < (self.move_count or max_moves):
            if any(len(h.weights) > 1 for h in halves) and (has_gradient or len(rates) % 4 == 0):
                source = ClusterAssignment(halves, points, rng)
                destination = ClusterAssignment(halves, points, rng, use_weights=True)
                move_particles(population, source, destination, np.zeros(len(points)), 0, rng)
            rates.append(self._move_locally(population, has_gradient, rng))
            if monitor.has_mixed(points, values.log_ratio, len(rates)) and not self.move_count:
                break
        return MutationInfo(len(rates), float(np.mean(rates)), monitor.correlation)

    def _move_locally(
        self, population: Population, has_gradient: bool, rng: np.random.Generator
    ) -> float:
        # A rotation well beyond π/2 returns the log likelihood toward its initial value.
        leapfrog_count = 0
        if has_gradient:
            leapfrog_count = min(math.ceil(_HALF_PI / self.step_size - 0.1), _MAX_LEAPFROG_STEPS)
        step_size = min(self.step_size, 1.1 * _HALF_PI / max(leapfrog_count, 1))
        step_sizes = step_size * rng.uniform(0.85, 1.15, len(population.points))
        # Occasional short steps let a particle leave a tail or a narrow region.
        is_short = rng.random(len(step_sizes)) < _SHORT_FRACTION
        step_sizes[is_short] *= 10 ** rng.uniform(-1.5, -0.3, is_short.sum())
        source = ClusterAssignment(self.half_clusters, population.points, rng)
        probabilities = move_particles(population, source, source, step_sizes, leapfrog_count, rng)
        rate = float(probabilities.mean())
        error = rate - (0.75 if has_gradient else 0.35)
        self.step_size = min(self.step_size * math.exp(1.5 * error), _HALF_PI)
        return rate


def move_particles(
    population: Population,
    source: ClusterAssignment,
    destination: ClusterAssignment,
    step_sizes: np.ndarray,
    leapfrog_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Take one step of each particle, and return the acceptance probabilities.

    It is Hilbert HMC, or pCN if `leapfrog_count` is 0. A pCN step whose `destination` differs from
    its `source` is a jump between clusters.
    """
    density, inverse_temperature, start, ancestors, old = population
    white, velocity = source.whiten_points(start), rng.standard_normal(start.shape)
    kicks, is_hmc = np.tan(step_sizes / 2), leapfrog_count > 0
    with np.errstate(all="ignore"):
        force = source.compute_forces(white, old.gradient) if is_hmc else np.zeros(white.shape)
        kinetic = 0.5 * np.vecdot(velocity, velocity)
        energy = kinetic - old.log_base - inverse_temperature * old.log_ratio
        for index in range(max(leapfrog_count, 1)):
            # Consecutive half kicks are merged into one kick of twice the size.
            _leapfrog_rows(white, velocity, force, kicks * (2 if index else 1), step_sizes)
            points = destination.unwhiten_points(white)
            new = density(points, ancestors, inverse_temperature)
            log_densities = new.log_base + inverse_temperature * new.log_ratio
            if is_hmc:
                force = destination.compute_forces(white, new.gradient)
                # A divergent particle is rejected; reset it to the mean, where the solver works.
                is_divergent = ~(energy + log_densities > -MAX_ENERGY_ERROR)
                is_divergent |= ~np.isfinite(np.vecdot(force, force))
                energy[is_divergent] = -np.inf
                white[is_divergent] = velocity[is_divergent] = force[is_divergent] = 0
        if is_hmc:
            _leapfrog_rows(white, velocity, force, kicks, 0 * step_sizes)
        log_ratio = energy - 0.5 * np.vecdot(velocity, velocity) + log_densities
        forward_correction = source.compute_log_correction(start)
        log_ratio += destination.compute_log_correction(points) - forward_correction
        probabilities = np.nan_to_num(np.exp(np.minimum(log_ratio, 0)))
    accepted = rng.random(len(probabilities)) < probabilities
    for current, proposed in zip((start, *old), (points, *new), strict=True):
        current[accepted] = proposed[accepted]
    return np.asarray(probabilities)


@njit(cache=True)
def _leapfrog_rows(
    white: np.ndarray,
    velocity: np.ndarray,
    force: np.ndarray,
    kicks: np.ndarray,
    step_sizes: np.ndarray,
) -> None:
    for i in range(len(white)):
        cos, sin = np.cos(step_sizes[i]), np.sin(step_sizes[i])
        kick_and_rotate(white[i], velocity[i], force[i], kicks[i], cos, sin)
