"""The distinct modes of a posterior, each with its Laplace fit."""

from typing import Any

import numpy as np

from pymc_inverse.gaussian.reference import Reference, build_reference, compute_variances
from pymc_inverse.gaussian.widths import correct_direction_scales
from pymc_inverse.optimize.domain import Domain
from pymc_inverse.optimize.marginal import (
    build_joint_mode,
    find_marginal_mode,
    fit_along_hyperparameters,
)
from pymc_inverse.optimize.newton import Mode, Objective, find_mode
from pymc_inverse.optimize.nonlinearity import FullCurvature, find_functionals
from pymc_inverse.optimize.search_space import SearchSpace
from pymc_inverse.optimize.subspace import Subspace

MAX_MODES = 32
# A mode is kept for sampling if its log mass is within this of the maximum.
LOG_MASS_RANGE = 9.0
# This is larger, because the Laplace fit underestimates the mass of a skewed or heavy-tailed mode.
NEGLIGIBLE_LOG_MASS = 25.0
# A scale parameter changes the log density of a typical field offset by this, over half a prior sd.
_MIN_SCALE_EFFECT = 0.3
_MAX_REFIT_COUNT = 3


class ModeSet:
    """The modes found so far, by decreasing mass.

    With hyperparameters these are modes of the Laplace marginal, because the joint density has its
    maximum where a scale parameter is zero.
    """

    def __init__(
        self, objective: Objective, domain: Domain, has_gradient: bool, rng: np.random.Generator
    ) -> None:
        self.objective, self.domain, self.has_gradient = objective, domain, has_gradient
        self.modes: list[Mode] = []
        self._rng, self.fit_count = rng, 0
        self.has_minor_maxima = False  # whether a start has converged far below the best mode
        self._functionals = np.empty((0, domain.size))
        self._fit_objective: Any = objective

    @property
    def significant_modes(self) -> list[Mode]:
        """The modes whose log mass is within `NEGLIGIBLE_LOG_MASS` of the maximum."""
        threshold = self.modes[0].log_mass - NEGLIGIBLE_LOG_MASS if self.modes else 0
        return [mode for mode in self.modes[:MAX_MODES] if mode.log_mass > threshold]

    @property
    def is_full(self) -> bool:
        """Whether `MAX_MODES` modes have a log mass within `LOG_MASS_RANGE` of the maximum."""
        masses = [mode.log_mass for mode in self.modes]
        return len(masses) >= MAX_MODES and masses[MAX_MODES - 1] > masses[0] - LOG_MASS_RANGE

    @property
    def rank(self) -> int:
        """The number of hyperparameters, integers and nonlinear directions."""
        return len(self._functionals)

    def fit_tails(self, mode: Mode, follows_ridge: bool) -> list[Reference]:
        """Return the mode's Gaussian, widened along the nonlinear directions.

        If `follows_ridge`, Gaussians at other values of the hyperparameters are added.
        """
        if not self.rank:
            return []
        prior, hyper, mean = self.domain.prior, self.domain.hyperparameters, mode.reference.mean
        subspace = Subspace(self._functionals, prior, mode.reference)
        factor = (1 + 4 / np.sqrt(self.rank)) * subspace.factor
        tails = [subspace.lift_gaussian(subspace.project(mean), factor)]
        if follows_ridge and len(hyper):
            along_hyper = Subspace(self._functionals[: len(hyper)], prior, mode.reference)
            reference = self.domain.build_reference(mean)
            root = prior.scale[hyper, None] * along_hyper.factor
            fits = fit_along_hyperparameters(self._fit_objective, reference, hyper, root, self._rng)
            tails += [fit.reference for fit in fits if np.isfinite(fit.log_density)]
        return tails

    def find_nonlinear_directions(self, point: np.ndarray) -> None:
        """Probe the density from `point`. Call this before optimizing any batch of starts."""
        domain, point = self.domain, self.domain.round_integers(point)
        self._functionals = find_functionals(
            self.objective, domain, point, self.has_gradient, self._rng
        )
        directions = self._functionals[len(domain.hyperparameters) + len(domain.integers) :]
        is_gauss_newton = self.objective.has_cheap_curvature and len(directions)
        if is_gauss_newton and not self.objective.estimate_noise(point):
            self._fit_objective = FullCurvature(self.objective, directions, domain.prior.scale)

    def build_subspace(self) -> Subspace:
        """Return the nonlinear directions, with the slice through the dominant mode."""
        return Subspace(self._functionals, self.domain.prior, self.modes[0].reference)

    def draw_field_offsets(self) -> np.ndarray:
        """Return an antithetic pair of random field offsets from the dominant mode.

        The mean log density over the pair estimates the expectation-maximization lower bound on the
        hyperparameters' marginal, whose maximum has no scale parameter at zero.
        """
        scalar_count = len(self.domain.hyperparameters) + len(self.domain.integers)
        scalars = self._functionals[:scalar_count]
        subspace = Subspace(scalars, self.domain.prior, self.modes[0].reference)
        return np.outer([1, -1], subspace.draw_complement(self._rng)[0])

    def find_scales(self, offsets: np.ndarray) -> np.ndarray:
        """Return the indices of the hyperparameters that change the field's curvature."""
        hyper, mean = self.domain.hyperparameters, self.modes[0].reference.mean
        points = np.tile(mean, (len(hyper) + 1, 1))
        points[np.arange(len(hyper)), hyper] += self.domain.prior.scale[hyper] / 2
        evaluate = self.objective.evaluate_log_densities
        with np.errstate(invalid="ignore"):
            changes = np.mean([evaluate(points + x) for x in offsets], axis=0) - evaluate(points)
            return hyper[~(np.abs(changes[:-1] - changes[-1]) < _MIN_SCALE_EFFECT)]

    def build_search_space(
        self, subspace: Subspace | None, fixed: np.ndarray, offsets: np.ndarray | None = None
    ) -> SearchSpace:
        """Return the search space that holds the integers and the coordinates `fixed` constant."""
        domain, reference = self.domain, self.modes[0].reference
        is_free = np.ones(domain.size, dtype=bool)
        is_free[fixed] = is_free[domain.integers] = False
        subspace = None if self.has_gradient else subspace
        if subspace is not None:
            is_scalar_free = is_free[np.concatenate([domain.hyperparameters, domain.integers])]
            is_free = np.ones(subspace.rank, dtype=bool)
            is_free[: len(is_scalar_free)] = is_scalar_free
        offsets = np.zeros((1, domain.size)) if offsets is None else offsets
        return SearchSpace(self.objective, domain, reference, subspace, is_free, offsets)

    def add_mode(self, point: np.ndarray) -> Mode | None:
        """Fit the mode reached from `point`, and add it unless it duplicates a known one."""
        self.fit_count += 1
        reference, hyper = self.domain.build_reference(point), self.domain.hyperparameters
        if len(hyper):
            marginal = find_marginal_mode(self._fit_objective, reference, hyper, point, self._rng)
            mode = build_joint_mode(marginal)
        else:
            mode = self._refit_if_unresolved(find_mode(self._fit_objective, reference, self._rng))
        if not np.isfinite(mode.log_density):
            return None
        if self.find_known(mode.reference.mean[None], np.array([mode.log_density]))[0]:
            return None
        mode = self._correct_widths(mode)
        if (duplicate := self._find_duplicate(mode)) is not None:
            lower, higher = sorted([mode, duplicate], key=lambda fit: fit.log_density)
            # A wide mode connected to a much higher one is distinct if its mass is comparable.
            is_shoulder = lower.converged and lower.log_density < higher.log_density - 2
            if not (is_shoulder and lower.log_mass > higher.log_mass - 5):
                if lower is mode:
                    return None
                self.modes = [other for other in self.modes if other is not duplicate]
        self.modes = sorted([*self.modes, mode], key=lambda fit: -fit.log_mass)
        return mode

    def _refit_if_unresolved(self, mode: Mode) -> Mode:
        """Repeat the failed fit of a high mode, from the sds of the dominant one.

        Differences on the prior's scale cannot resolve a mode that is ten orders narrower.
        """
        if mode.converged or mode.stalled or not self.modes or not self.has_gradient:
            return mode
        dominant = self.modes[0]
        if (
            dominant.reference.bands.size
            or mode.log_density < dominant.log_density - LOG_MASS_RANGE
        ):
            return mode
        sds = np.sqrt(np.maximum(compute_variances(dominant.reference), 0.0))
        if not sds.all():
            return mode
        for _ in range(_MAX_REFIT_COUNT):  # rounding errors make the outcome random
            refit = find_mode(
                self._fit_objective, build_reference(mode.reference.mean, sds), self._rng
            )
            if refit.converged:
                return refit
            mode = max(mode, refit, key=lambda fit: fit.log_mass)  # rounding errors narrow a fit
        return mode

    def _correct_widths(self, mode: Mode) -> Mode:
        """Correct the sds where the curvature is misleading, as on a plateau or at a boundary."""
        if len(self.domain.hyperparameters):  # the mode is not a maximum of the joint density
            return mode
        reference = mode.reference
        if self.rank:
            subspace = Subspace(self._functionals, self.domain.prior, reference)
            reference = subspace.complete_directions()
        reference = correct_direction_scales(self.objective.evaluate_log_densities, reference)
        return mode._replace(reference=reference)

    def _find_duplicate(self, mode: Mode) -> Mode | None:
        """Return the nearest known mode if no low-density barrier separates it from `mode`."""
        if not self.modes:
            return None
        means = np.array([other.reference.mean for other in self.modes])
        nearest = self.modes[self.domain.compute_squared_distances(mode.reference, means).argmin()]
        lower, higher = sorted([mode, nearest], key=lambda fit: fit.log_density)
        subspace = None if self.has_gradient else self.build_subspace()
        connected = self.build_search_space(subspace, self.domain.hyperparameters).find_connected(
            lower.reference.mean[None], np.array([lower.log_density]), higher.reference.mean[None]
        )
        return nearest if connected[0] else None

    def is_known(self, point: np.ndarray) -> bool:
        """Return `find_known` for one point, at the cost of a solve."""
        rows, evaluate = point[None], self.objective.evaluate_log_densities
        return bool(self.modes and self.find_known(rows, evaluate(rows))[0])

    def find_known(self, points: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
        """Return whether each row is near a known mode, with a density that its fit explains."""
        is_known = np.zeros(len(points), dtype=bool)
        max_distance = 1 + min(self.domain.size, 100) / 4
        for mode in self.modes:
            distances = self.domain.compute_squared_distances(mode.reference, points)
            is_explained = log_densities < mode.log_density + 0.2 - distances / 4
            is_known |= (distances < max_distance) & is_explained
        return is_known
