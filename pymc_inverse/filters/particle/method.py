"""Particle filters: resample-move for a state without noise, and the bootstrap filter with it."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.exceptions import SamplingError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from pymc_inverse.filters.angles import concatenate_indices, unwrap_angles
from pymc_inverse.filters.base import (
    FilterMethod,
    FilterState,
    InputHistory,
    MethodConfig,
    WeightedSample,
)
from pymc_inverse.filters.particle import lookback
from pymc_inverse.filters.particle.ancestry import count_effective_ancestors, prune_history
from pymc_inverse.filters.particle.jitter import MAX_MATCHED_SIZE, draw_neighbors
from pymc_inverse.filters.particle.population import PopulationControl, get_max_count
from pymc_inverse.filters.particle.resample_move import ResampleMove
from pymc_inverse.filters.particle.stratification import draw_stratified_noise
from pymc_inverse.gaussian.reference import build_reference
from pymc_inverse.graph.dependencies import build_gradient
from pymc_inverse.runtime.parallel import RowFunction
from pymc_inverse.smc.density import DensityTerms
from pymc_inverse.smc.mutation import MutationKernel
from pymc_inverse.smc.tempering import NoParticleError, run_tempering
from pymc_inverse.smc.weights import Weights

# ESS thresholds, as fractions of the particle count. Below the first, resample; below the second,
# temper the observation, with MCMC moves of the transition's noise.
_RESAMPLE_ESS, _TEMPER_ESS = 0.5, 0.05
_MIN_ANCESTORS = 8
_BACKWARD_MOVE_COUNT = 3
_MATCHING_INTERVAL, _MAX_MATCHED_ANCESTORS = 8, 1000
# An outlying update whose mean has a larger Monte Carlo error, in sds, is repeated with up to this
# many times the particles.
_MAX_MEAN_ERROR, _REPEAT_FACTOR = 0.07, 16


class _StepResult(NamedTuple):
    """A population after one transition and observation."""

    states: np.ndarray
    weights: Weights
    parents: np.ndarray | None  # None unless it was tempered
    log_likelihood: float
    ess: float  # before any tempering

    def get_parents(self) -> np.ndarray:
        """Return the row of each particle's parent."""
        return np.arange(len(self.states)) if self.parents is None else self.parents


class ParticleMethod(FilterMethod):
    """A particle filter. It delegates to `ResampleMove` until the transition has added noise."""

    name = "particle"

    def __init__(self, config: MethodConfig) -> None:
        super().__init__(config)
        self.resample_move = ResampleMove(self)
        self._cached_weights = _get_equal_weights(self.draws)

    @property
    def needs_input_history(self) -> bool:
        """Whether the MCMC moves evaluate all earlier updates."""
        return not self.space.noise_size

    def initialize(self, rng: np.random.Generator) -> FilterState:
        """Return draws from the prior."""
        return self.resample_move.initialize(rng)

    def update(
        self, state: FilterState, history: InputHistory, n_observed: int, rng: np.random.Generator
    ) -> tuple[FilterState, dict[str, float]]:
        """Resample if the ESS is low, apply the transition, and reweight."""
        if not history or not self.space.noise_size:
            return self.resample_move.update(state, history, rng)
        states, weights, parents = state["states"], self._get_weights(state), None
        states = unwrap_angles(self._fixed_angle_indices, states, weights.normalized)
        snapshots = [lookback.Snapshot(*x) for x in state.get("snapshots", [])]
        snapshots = lookback.extend_snapshots(snapshots, states, weights.log, self.context.values)
        control = PopulationControl(self, state)
        if weights.ess < _RESAMPLE_ESS * len(states) or control.needs_resampling(len(states)):
            states, parents = control.resample(states, weights, rng)
            weights = _get_equal_weights(len(states))
        count = len(states)
        if control.has_fixed_directions:
            order = control.order_by_noisy_state(states)
            states, weights = states.take(order, axis=0), Weights(weights.log[order])
            parents = order if parents is None else parents[order]
            noise = draw_stratified_noise(rng, count, self.space.noise_size)
            snapshots = []  # the noise of a few updates does not rejuvenate such a population
        else:
            noise = rng.standard_normal((count, self.space.noise_size))
        step = self._take_step(states, weights, noise, _TEMPER_ESS * self.draws, rng)
        if snapshots and self._needs_repeat(snapshots[0], step):
            step = self._repeat_updates(snapshots[0], states, weights, step.ess, rng)
        if step.parents is not None:
            parents = step.parents if parents is None else parents[step.parents]
            control.add_resampling(states, np.bincount(step.parents, minlength=count) / count)
        self._cached_weights = step.weights
        state = {"states": step.states, "log_weights": step.weights.log, "parents": parents}
        state |= control.get_state() | {"snapshots": lookback.record_ess(snapshots, step.ess)}
        return state, {"log_likelihood": step.log_likelihood, "ess": step.ess}

    def compact_history(self, filter_states: list[FilterState]) -> None:
        """Drop the particles of a grown population that the smoother cannot reach."""
        filter_states[-2] = {k: x for k, x in filter_states[-2].items() if k != "snapshots"}
        control = PopulationControl(self, filter_states[-1])
        interval = _MATCHING_INTERVAL if control.has_fixed_directions else 1
        prune_history(filter_states, control.min_count, interval)

    def get_weighted_sample(self, state: FilterState) -> WeightedSample:
        """Return the particles and their weights."""
        return state["states"], self._get_weights(state).normalized

    def draw_posterior(self, state: FilterState, rng: np.random.Generator) -> np.ndarray:
        """Return resampled particles."""
        return np.asarray(state["states"][self._get_weights(state).resample(rng, self.draws)])

    def smooth(
        self, filter_states: Sequence[FilterState], history: InputHistory, rng: np.random.Generator
    ) -> Iterator[WeightedSample]:
        """Trace the ancestors backward, with Metropolis moves under the transition's density.

        The moves keep early states from depending on a few ancestors (Bunch and Godsill 2013).
        Along a fixed direction that density rules out every other parent. There each path keeps its
        own fixed values, and continues from a nearby particle.
        """
        if not self.space.noise_size:
            trajectory = self.resample_move.compute_trajectory(filter_states[-1]["z"], history)
            for states in reversed(trajectory):
                yield states, self.get_weighted_sample(filter_states[-1])[1]
            return
        control = PopulationControl(self, filter_states[-1])
        rows = self._get_weights(filter_states[-1]).resample(rng, control.min_count)
        min_count, degenerate_count = min(64, self.draws / 10), 0
        persistence = control.persistence if control.has_fixed_directions else None
        offsets = np.zeros((len(rows), self.space.size))  # of each path from its particle
        for time in range(len(filter_states) - 1, -1, -1):
            state, ancestor_count = filter_states[time], count_effective_ancestors(rows)
            if persistence:  # a value that all particles share is known, and takes no offset
                offsets = offsets * (np.ptp(state["states"], axis=0) > 1e-12 * persistence.scale)
            states, parents = state["states"][rows] + offsets, state["parents"]
            is_degenerate = time < len(filter_states) - 1 and len(np.unique(rows)) < min_count
            degenerate_count += is_degenerate
            yield states * np.nan if is_degenerate else states, None
            is_small = self.space.size <= MAX_MATCHED_SIZE
            needs_match = is_small and ancestor_count < _MAX_MATCHED_ANCESTORS
            if persistence and needs_match and (weights := self._get_weights(state)).ess:
                donors = weights.resample(rng, len(rows))
                rows = donors[draw_neighbors(state["states"][donors], states, persistence, rng)]
                mismatch = persistence.project(states - state["states"][rows], persistence.fixed)
                offsets = mismatch @ (persistence.fixed * persistence.scale)
            rows = rows if parents is None else parents[rows]
            if time and persistence is None and self._transition_density is not None:
                self.context.set(history[time])
                rows = self._redraw_parents(filter_states[time - 1], rows, states, rng)
        if degenerate_count:
            warnings.warn(
                f"{degenerate_count} of {len(filter_states)} smoothed states are NaN, because "
                f"they would depend on fewer than {min_count:.0f} particles. Raise `draws`.",
                stacklevel=5,
            )

    def _get_weights(self, state: FilterState) -> Weights:
        cached = self._cached_weights
        return cached if cached.log is state["log_weights"] else Weights(state["log_weights"])

    def _take_step(
        self,
        states: np.ndarray,
        weights: Weights,
        noise: np.ndarray,
        min_ess: float,
        rng: np.random.Generator,
    ) -> _StepResult:
        """Apply the transition and reweight; under `min_ess`, temper in the noise instead."""
        points = np.hstack([states, noise])
        scalars, next_states = self.workers(self._step_function, points, 1.0, self.space.size)
        terms = DensityTerms(scalars[0], scalars[1], next_states)
        ratio = self.failures.mask_failures(points, terms).log_ratio
        updated = Weights(weights.log + ratio)
        if not updated.ess:
            raise NoParticleError
        if updated.ess >= min_ess:
            log_likelihood = updated.log_mean - weights.log_mean
            return _StepResult(next_states, updated, None, log_likelihood, updated.ess)
        rows, next_states, log_likelihood = self._temper_noise(points, weights, rng)
        weights = _get_equal_weights(len(rows))
        return _StepResult(next_states, weights, rows, log_likelihood, updated.ess)

    def _count_repeat_particles(self, count: int) -> int:
        return min(_REPEAT_FACTOR * count, get_max_count(self.space))

    def _needs_repeat(self, snapshot: lookback.Snapshot, step: _StepResult) -> bool:
        can_grow = self._count_repeat_particles(len(step.states)) > 2 * len(step.states)
        if not (can_grow and lookback.is_ess_outlier(snapshot, step.ess, self.draws)):
            return False
        weights, parents = step.weights.normalized, step.get_parents()
        return lookback.estimate_mean_error(step.states, weights, parents) > _MAX_MEAN_ERROR

    def _repeat_updates(
        self,
        snapshot: lookback.Snapshot,
        previous_states: np.ndarray,
        previous_weights: Weights,
        ess: float,
        rng: np.random.Generator,
    ) -> _StepResult:
        """Filter from `snapshot` to the current update with more particles, and resample.

        The smoother gets the nearest of `previous_states` in place of each particle's parent.
        """
        count = self._count_repeat_particles(len(previous_states))
        rows = np.repeat(np.arange(len(snapshot.states)), max(count // len(snapshot.states), 1))
        weights = Weights(snapshot.log_weights[rows])
        step = _StepResult(snapshot.states[rows], weights, None, 0.0, ess)
        for index, inputs in enumerate(snapshot.inputs, 1):
            self.context.set(inputs)
            states, weights = step.states, step.weights
            # Resampling is delayed, because the particles of low weight are those in the tails.
            if weights.ess < 2 * _TEMPER_ESS * len(states):
                states, weights = states[weights.resample(rng)], _get_equal_weights(len(states))
            noise = rng.standard_normal((len(states), self.space.noise_size))
            min_ess = _TEMPER_ESS * (len(states) if index == len(snapshot.inputs) else self.draws)
            step = self._take_step(states, weights, noise, min_ess, rng)
        rows = step.weights.resample(rng, len(previous_states))
        parents = lookback.find_nearest_states(
            previous_states, previous_weights.normalized, states[step.get_parents()[rows]]
        )
        weights = _get_equal_weights(len(rows))
        return _StepResult(step.states[rows], weights, parents, step.log_likelihood, ess)

    def _temper_noise(
        self, points: np.ndarray, weights: Weights, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the parents, the new states and the log likelihood, by tempering in the noise."""
        states, noise = np.hsplit(points, [self.space.size])
        function, width = self._gradient_function or self._step_function, self.space.noise_size
        output_size = width if self._gradient_function else self.space.size

        def evaluate_density(noise: np.ndarray, parents: np.ndarray, beta: float) -> DensityTerms:
            rows = np.hstack([states[parents], noise])
            scalars, gradients = self.workers(function, rows, 1.0, output_size)
            gradients = beta * gradients - noise if self._gradient_function else gradients[:, :0]
            base = -0.5 * np.vecdot(noise, noise)
            return self.failures.mask_failures(rows, DensityTerms(base, scalars[1], gradients))

        kernel = MutationKernel(build_reference(np.zeros(width), np.ones(width)))
        terms = evaluate_density(noise, np.arange(len(noise)), 0.0)
        result = run_tempering(evaluate_density, noise, weights, terms, kernel, rng)
        parents = result.ancestor_indices
        if (count := count_effective_ancestors(parents)) < min(_MIN_ANCESTORS, self.draws / 10):
            raise SamplingError(
                f"An observation is so far from the forecast that only about {count:.0f} particles "
                "can be moved to it. Raise `draws`, allow for outliers with a likelihood such as "
                "StudentT, or use method='ensemble' for a large state."
            )
        next_states = self.apply_transition(np.hstack([states[parents], result.points]))
        return parents, next_states, result.log_evidence

    def _redraw_parents(
        self, state: FilterState, rows: np.ndarray, children: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        def evaluate_log_density(rows: np.ndarray) -> np.ndarray:
            pairs = np.hstack([state["states"][rows], children])
            return self.workers(self._transition_density, pairs, 1.0, 0)[0][0]  # type: ignore[arg-type]

        weights, current = self._get_weights(state), evaluate_log_density(rows)
        if not weights.ess:  # pruning kept only the ancestors
            return rows
        for _ in range(_BACKWARD_MOVE_COUNT):
            proposals = rng.permutation(weights.resample(rng, self.draws))
            proposed = evaluate_log_density(proposals)
            is_accepted = current - rng.standard_exponential(self.draws) < proposed
            rows = np.where(is_accepted, proposals, rows)
            current = np.where(is_accepted, proposed, current)
        return rows

    @cached_property
    def _fixed_angle_indices(self) -> np.ndarray:
        """The angles that the transition omits, whose period cannot affect the model."""
        assert self.space.dynamics is not None
        evolving = {x.name for x in self.space.dynamics.next_values}
        periodic = self.space.periodic
        return concatenate_indices({name: periodic[name] for name in periodic.keys() - evolving})

    @cached_property
    def _next_log_likelihood(self) -> Variable:
        replacement = {self.space.x: self.space.transition.graphs[0]}
        return graph_replace(self.space.log_likelihood, replacement, strict=False)

    @cached_property
    def _step_function(self) -> RowFunction:
        step = self.space.transition
        # A state whose transition failed gets zero weight, even if nothing is observed.
        failure_flag = pt.switch(abs(step.graphs[0].sum()) < np.inf, 0.0, np.nan)
        return self.compile_rows(step.x, (failure_flag, self._next_log_likelihood), step.graphs[0])

    @cached_property
    def _gradient_function(self) -> RowFunction | None:
        x, likelihood = self.space.transition.x, self._next_log_likelihood
        if (gradient := build_gradient(likelihood, x)) is None:
            return None
        return self.compile_rows(x, (0.0, likelihood), gradient[self.space.size :])

    @cached_property
    def _transition_density(self) -> RowFunction | None:
        split = self.space.transition_density
        return None if split is None else self.compile_rows(split.x, (split.graphs[0], 0.0))


@lru_cache(maxsize=1)
def _get_equal_weights(count: int) -> Weights:
    return Weights(np.zeros(count))
