"""Multistart search for the modes of a posterior.

All starts of a round are optimized in one batch. Those that reach a known mode stop there. The
others are merged unless a low-density barrier separates them, and each distinct point gets a
Laplace fit. Later rounds start away from the known modes.
"""

from collections.abc import Callable, Iterable

import numpy as np

from pymc_inverse.gaussian.mixture import Sampler
from pymc_inverse.optimize.candidates import Candidates
from pymc_inverse.optimize.mode_set import MAX_MODES, NEGLIGIBLE_LOG_MASS, ModeSet
from pymc_inverse.optimize.multistart import HISTORY_LENGTH
from pymc_inverse.optimize.newton import Mode, maximize_log_density
from pymc_inverse.optimize.nonlinearity import MAX_RANK
from pymc_inverse.optimize.search_space import SearchSpace
from pymc_inverse.optimize.starts import (
    draw_repelled_starts,
    list_integer_states,
    mutate_point,
    score_novelty,
    screen_starts,
)
from pymc_inverse.optimize.subspace import Subspace

# A basin with 2% of the prior mass is then missed with probability 0.006.
START_COUNT = 256

type PointMap = Callable[[np.ndarray], np.ndarray]

# The iterations in each stage; starts are pruned between stages. The first stage uses no
# preconditioner, so starts stay in their basins. The others use the dominant mode's covariance.
_STAGE_LENGTHS = (5, 5, 10, 20, 40, 80)
# The solve budget for each start of a round; a gradient counts as one solve. It is multiplied by
# `_MULTIMODAL_FACTOR` once a second mode is known.
_SOLVES_PER_START, _DIFFERENCED_SOLVES_PER_START, _MULTIMODAL_FACTOR = 16, 24, 3
_MIN_CAPACITY, _MINOR_DEFICIT = 3, 10.0
_PERTURBED_COUNT, _EXCHANGE_COUNT = 6, 8
_MAX_ROUND_COUNT, _EARLY_FIT_COUNT, _MAX_FIT_COUNT = 6, 3, 2 * MAX_MODES
# The prior draws screened for each start. The best are added to the first round.
_PRIOR_DRAWS_PER_START = 6


class ModeSearch(ModeSet):
    """A set of modes, with the searches that add to it."""

    def optimize_each(self, starts: Iterable[np.ndarray], jump_map: PointMap | None = None) -> None:
        """Optimize the full vector from each start, and from `jump_map` of each new mode."""
        queue = list(starts)
        while queue and self.fit_count < _MAX_FIT_COUNT:
            point = self.domain.round_integers(queue.pop(0))
            if not np.isfinite(point).all():
                continue
            if not len(self.domain.hyperparameters):
                start = self.domain.build_reference(point)
                point, value = maximize_log_density(self.objective, start, 0.05, self.is_known)
                if not np.isfinite(value) or self.is_known(point):
                    continue
            if (mode := self.add_mode(point)) is not None and jump_map is not None:
                queue.extend(jump_map(mode.reference.mean))

    def run_rounds(
        self, draw_prior: Sampler, exchange: PointMap, start_count: int, max_solves: float = np.inf
    ) -> None:
        """Optimize from prior draws, then from starts derived from the modes until none is new.

        `exchange` returns copies of a point with some of its values permuted.
        """
        subspace = self.build_subspace()
        is_sliced = not self.has_gradient and subspace.rank < self.domain.size
        screened = np.empty((0, self.domain.size))
        if subspace.rank:
            count = max(int(min(_PRIOR_DRAWS_PER_START * start_count, max_solves / 8)), 8)
            arguments = self.objective, self.domain, self._build_search_subspace(), self.modes
            screened = screen_starts(*arguments, count, self._rng)
        for rows in self.domain.split_rows(start_count, copy_count=1):
            starts, screened = np.vstack([screened, draw_prior(self._rng, len(rows))]), screened[:0]
            self.optimize_batch(starts, max_solves / 2 * len(rows) / start_count)
        states = list_integer_states(self.domain, self._rng)
        for rows in self.domain.split_rows(len(states), copy_count=1) if states.size else ():
            starts = draw_prior(self._rng, len(rows))
            starts[:, self.domain.integers] = states[rows]
            self.optimize_batch(starts, max_solves / 4 * len(rows) / len(states))
        perturbed: set[int] = set()
        for round_index in range(1, _MAX_ROUND_COUNT):
            known = {*map(id, self.significant_modes)}
            for rows in (blocks := self.domain.split_rows(1 + start_count // 4, copy_count=3)):
                draws = draw_prior(self._rng, len(rows) * (3 if len(self.modes) > 1 else 1))
                head, tail = np.split(draws, [len(rows)])
                head = draw_repelled_starts(self.domain, self.significant_modes, head, self._rng)
                starts = self._rng.permutation(np.vstack([head, tail]))
                self.optimize_batch(starts, max_solves / 2 ** (round_index + 1) / len(blocks))
            best_modes = self.significant_modes[:_PERTURBED_COUNT]
            for mode in [x for x in best_modes if id(x) not in perturbed]:
                perturbed.add(id(mode))
                self._perturb_mode(mode, draw_prior, exchange, start_count, max_solves / 16)
            if {*map(id, self.significant_modes)} <= known:
                break
        if is_sliced and subspace.rank:
            self._optimize_off_slice(draw_prior, min(2 * start_count, max_solves / 8))

    def _optimize_off_slice(self, draw_prior: Sampler, count: float) -> None:
        """Optimize the full vector from starts that steps within the slice cannot reach."""
        prior, hyper = self.domain.prior, self.domain.hyperparameters
        starts = [2 * prior.mean - self.modes[0].reference.mean]  # the field changes sign
        if len(hyper):
            # The field fitted at a minor mode can absorb the signal of the dominant one.
            points = np.tile(prior.mean, (max(int(count), 1), 1))
            points[:, hyper] = draw_prior(self._rng, len(points))[:, hyper]
            points = self.domain.round_integers(points)
            log_densities = self.objective.evaluate_log_densities(points)
            if log_densities.max() > self.modes[0].log_density - NEGLIGIBLE_LOG_MASS:
                starts.insert(0, points[log_densities.argmax()])
        self.optimize_each(starts)

    def _perturb_mode(
        self, mode: Mode, draw_prior: Sampler, exchange: PointMap, count: int, max_solves: float
    ) -> None:
        """Optimize from the best permutations of a mode's values, and from its random mutations.

        A sum of narrow terms has small basins, but one term can be located with the others fixed.
        """
        mean = mode.reference.mean
        starts = exchange(mean)
        starts = starts[np.isfinite(starts).all(axis=1)]
        log_densities = self.objective.evaluate_log_densities(starts)
        is_multimodal = self.has_minor_maxima or len(self.modes) > 1
        best = np.argsort(-log_densities)[:_EXCHANGE_COUNT]
        is_comparable = log_densities[best] > mode.log_density - _MINOR_DEFICIT
        starts = starts[best[is_multimodal | is_comparable]]
        if is_multimodal and mode is self.modes[0] and self.domain.size <= MAX_RANK:
            mutants = mutate_point(mean, draw_prior(self._rng, count // 2), self._rng)
            starts = np.vstack([starts, mutants])
        self.optimize_batch(starts, max_solves)

    def optimize_batch(self, starts: np.ndarray, max_solves: float = np.inf) -> None:
        """Optimize from all `starts` in one batch, within about `max_solves` solves."""
        hyper = scales = self.domain.hyperparameters
        starts = starts[np.isfinite(starts).all(axis=1)]
        if not len(starts):
            return
        if len(hyper):
            scales = self.find_scales(offsets := self.draw_field_offsets())
        if len(scales):
            max_solves /= 2
            self._optimize(starts, scales[:0], offsets, max_solves)
            if self.rank == len(scales) + len(self.domain.integers):
                return
        # Averaging over the offsets smooths out a mode that is narrower than they are.
        starts[:, scales] = self.modes[0].reference.mean[scales]
        self._optimize(starts, scales, None, max_solves)

    def _build_search_subspace(self) -> Subspace:
        # The field's mean is linear in the hyperparameters only near the mode.
        return self.build_subspace().decouple(len(self.domain.hyperparameters))

    def _optimize(
        self, starts: np.ndarray, fixed: np.ndarray, offsets: np.ndarray | None, max_solves: float
    ) -> None:
        subspace = self._build_search_subspace()
        space = self.build_search_space(subspace, fixed, offsets)
        if not (subspace.rank or self.has_gradient):
            return
        if not self.has_gradient:
            starts = subspace.lift(subspace.project(starts))
        starts = self.domain.round_integers(starts)
        solves = _SOLVES_PER_START if self.has_gradient else _DIFFERENCED_SOLVES_PER_START
        solves *= _MULTIMODAL_FACTOR if len(self.modes) > 1 else 1
        per_start = min(solves, max_solves / len(starts)) / space.solves_per_gradient
        means = np.array([mode.reference.mean for mode in self.modes])
        # A maximum with this log density deficit has negligible mass, even with the prior's sds.
        max_deficit = max(subspace.log_shrinkage, 0) + NEGLIGIBLE_LOG_MASS
        candidates = Candidates(means, space.evaluate_log_densities(means), max_deficit)
        for rows in self.domain.split_rows(len(starts), 2 * HISTORY_LENGTH + 8):
            self._run_stages(space, starts[rows], per_start * len(rows), candidates)
        self._fit_candidates(candidates, len(starts))

    def _run_stages(
        self, space: SearchSpace, starts: np.ndarray, gradient_count: float, candidates: Candidates
    ) -> None:
        """Run each stage on as many starts as its fraction of `gradient_count` allows."""
        mean = space.reference.mean[None]
        [bias] = self.objective.evaluate_log_densities(mean) - space.evaluate_log_densities(mean)
        optimizer = space.start_optimizer(starts[: max(int(gradient_count / 10), _EXCHANGE_COUNT)])
        for stage, length in enumerate(_STAGE_LENGTHS):
            if stage == 1:
                optimizer.set_preconditioner(space.precondition)
            capacity = max(int(gradient_count / 2 / length), _MIN_CAPACITY)
            if stage and len(optimizer) > capacity:
                log_densities = optimizer.log_densities + bias
                scores = score_novelty(self.domain, self.modes, optimizer.points, log_densities)
                optimizer.keep_rows(np.argsort(-scores)[:capacity])
            ends = []
            for iteration in range(length):
                if not len(optimizer):
                    break
                optimizer.take_step()
                gradient_count -= len(optimizer)
                is_exhausted = gradient_count <= 0 or stage == len(_STAGE_LENGTHS) - 1
                is_last = is_exhausted and stage > 1 and iteration == length - 1
                is_known = self.find_known(optimizer.points, optimizer.log_densities + bias)
                has_ended = (optimizer.has_converged & (stage > 0) | is_last) & ~is_known
                is_low = optimizer.log_densities + bias < self.modes[0].log_density - _MINOR_DEFICIT
                self.has_minor_maxima |= bool((has_ended & optimizer.has_converged & is_low).any())
                ends.append((optimizer.points[has_ended], optimizer.log_densities[has_ended]))
                if (is_known | has_ended).any():
                    optimizer.keep_rows(~is_known & ~has_ended)
            if ends:
                points, log_densities = map(np.concatenate, zip(*ends, strict=True))
                candidates.add_points(space, points, log_densities)
                # Fit the best candidates now, so that other starts can stop at them.
                self._fit_candidates(candidates, _EARLY_FIT_COUNT)

    def _fit_candidates(self, candidates: Candidates, count: int) -> None:
        """Fit the modes at up to `count` of the best pending candidates."""
        for point, is_highest in candidates.pop_pending(count):
            has_capacity = not self.is_full and self.fit_count < _MAX_FIT_COUNT
            if (has_capacity or is_highest) and not self.is_known(point):
                self.add_mode(point)
