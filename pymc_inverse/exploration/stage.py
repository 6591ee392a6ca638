"""The exploration stage: locates a posterior's mass, and returns a mixture that covers it.

Multistart optimization finds narrow modes that tempering misses. A tempered population finds
plateaus and ridges, which have no maximum. The optimizer then starts from the particles that its
modes do not explain, and importance sampling estimates the mass of every component.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pymc_inverse.exploration.mass_search import (
    Region,
    find_unexplained,
    fit_clusters,
    fit_regions,
    replace_log_mass,
    temper_population,
)
from pymc_inverse.gaussian.mixture import Mixture
from pymc_inverse.gaussian.reference import Reference, replace_mean
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.optimize.mode_search import START_COUNT, ModeSearch, PointMap
from pymc_inverse.optimize.mode_set import LOG_MASS_RANGE
from pymc_inverse.optimize.newton import Mode
from pymc_inverse.optimize.nonlinearity import MAX_RANK
from pymc_inverse.optimize.subspace import Subspace
from pymc_inverse.runtime.evaluation import SolveLimitError
from pymc_inverse.runtime.window import NO_WINDOW, Window
from pymc_inverse.smc.tempering import NoParticleError
from pymc_inverse.smc.weights import Weights

# The mass fraction above which a region is a separate component: if its density is far below its
# mode's, if it is wide and moderately below, and if it is only wide.
_MIN_PLATEAU_FRACTION, _MIN_SHOULDER_FRACTION, _MAX_TAIL_FRACTION = 0.005, 0.03, 0.5
_TEMPERING_SOLVES = 4000
_PARTICLE_START_COUNT, _MAX_TAIL_COUNT = 16, 8
_MAX_SIZE_FOR_RIDGES = 64  # of a black box, for which each fit takes several Jacobians
_DRAWS_PER_COMPONENT, _MIN_ESS = 96, 8


class ExplorationOptions(NamedTuple):
    """The limits on the work of exploration."""

    start_count: int = START_COUNT
    use_tempering: bool = True
    max_solves: float = np.inf


def explore_posterior(
    posterior: Posterior,
    starts: Sequence[np.ndarray],
    rng: np.random.Generator,
    options: ExplorationOptions | None = None,
    jump_map: PointMap | None = None,
) -> Exploration | None:
    """Explore from `starts` and from the prior; return None if no mode can be fitted.

    If `options.max_solves` is reached, the result holds what was found until then.
    """
    objective, options = posterior.get_objective(), options or ExplorationOptions()
    if objective is None:
        return _explore_without_derivatives(posterior, rng, options)
    search = ModeSearch(objective, posterior.domain, posterior.has_gradient, rng)
    estimator = _MassEstimator(posterior, search, rng)
    evaluator, is_complete = posterior.evaluator, False
    with evaluator.limit_solves(options.max_solves), suppress(SolveLimitError):
        is_global = options.start_count > 0 and not posterior.is_gaussian
        if is_global:
            evaluator.report_stage("Finding the nonlinear directions")
            search.find_nonlinear_directions(starts[0])
        evaluator.report_stage("Fitting the first mode")
        search.optimize_each(starts, jump_map)
        if search.modes and is_global:
            evaluator.report_stage("Searching for modes")
            fraction = 0.5 if options.use_tempering else 0.8
            sources = posterior.draw_prior, posterior.exchange_values
            search.run_rounds(*sources, options.start_count, fraction * estimator.remaining_solves)
            if jump_map is not None:
                means = [mode.reference.mean for mode in search.significant_modes]
                search.optimize_each(x for mean in means for x in jump_map(mean))
            if options.use_tempering:
                evaluator.report_stage("Tempering from the prior")
                estimator.run_tempering()
        evaluator.report_stage("Measuring the mass of each mode")
        estimator.measure_masses()
        estimator.fit_tails()
        is_complete = True
    return estimator.summarize(is_complete) if search.modes else None


def _explore_without_derivatives(
    posterior: Posterior, rng: np.random.Generator, options: ExplorationOptions
) -> Exploration | None:
    """Explore by tempering alone, which needs only unbiased estimates of the likelihood."""
    evaluator, size = posterior.evaluator, posterior.size
    if size > MAX_RANK or not (options.use_tempering and options.start_count):
        return None
    domain = posterior.domain._replace(hyperparameters=np.empty(0, dtype=int))
    window = Window(domain.periodic, domain.prior.mean[domain.periodic])
    subspace = Subspace(np.eye(size), domain.prior, domain.prior)
    evaluate = partial(evaluator.evaluate_log_densities, posterior.get_target())
    arguments = evaluate, domain, subspace, domain.prior.mean[None], window
    evaluator.report_stage("Tempering from the prior")
    try:
        with evaluator.limit_solves(options.max_solves):
            population = temper_population(*arguments, _TEMPERING_SOLVES, rng)
    except SolveLimitError, NoParticleError:
        return None
    modes = fit_clusters(population)
    mixture = Mixture([mode.reference for mode in modes], softmax([m.log_mass for m in modes]))
    return Exploration(modes, len(modes), mixture, 0.0, [], window, False, False, True)


class _MassEstimator:
    """The stages after the mode search: tempering, mass estimation and tail fits."""

    def __init__(self, posterior: Posterior, search: ModeSearch, rng: np.random.Generator) -> None:
        self.posterior, self.search, self.rng = posterior, search, rng
        self.regions: list[Region] = []
        self.log_masses: list[float] | None = None
        self.defensive = posterior.domain.prior
        self.window = NO_WINDOW
        self.tails: list[list[Reference]] = []

    @property
    def remaining_solves(self) -> float:
        """The number of solves left in the evaluator's budget."""
        return self.posterior.evaluator.max_solve_count - self.posterior.evaluator.solve_count

    def run_tempering(self) -> None:
        """Temper a population, optimize from its unexplained particles, and fit the remainder."""
        search, evaluator = self.search, self.posterior.evaluator
        window, subspace = self._wrap_modes(), search.build_subspace()
        if not subspace.rank:
            return
        self.defensive = subspace.lift_gaussian(np.zeros(subspace.rank), np.eye(subspace.rank))
        solve_count = min(_TEMPERING_SOLVES, 0.5 * self.remaining_solves)
        modes, evaluate = search.significant_modes, search.objective.evaluate_log_densities
        means = np.array([mode.reference.mean for mode in modes])
        arguments = evaluate, search.domain, subspace, means, window, solve_count
        try:
            with evaluator.limit_solves(min(4 * solve_count, 0.85 * self.remaining_solves)):
                population = temper_population(*arguments, self.rng)
        except SolveLimitError, NoParticleError:
            return
        unexplained = population.coordinates[find_unexplained(population, modes)]
        starts = self.rng.permutation(np.unique(unexplained, axis=0))[:_PARTICLE_START_COUNT]
        search.optimize_batch(subspace.lift(starts), 0.5 * self.remaining_solves)
        self._move_modes(window)
        self.regions = fit_regions(population, search.significant_modes)

    def measure_masses(self) -> None:
        """Estimate each component's mass by importance sampling from their mixture."""
        window, fits = self._wrap_modes(), self._get_fits()
        if len(fits) < 2 or self.search.is_full:
            return
        estimates = np.array([fit.log_mass for fit in fits])
        mixture = Mixture([fit.reference for fit in fits], softmax(estimates))
        proposal = mixture._replace(masses=np.full(len(fits), 1 / len(fits)))
        log_weights = []
        for rows in self.search.domain.split_rows(_DRAWS_PER_COMPONENT * len(fits)):
            points = proposal.draw(self.rng, len(rows))
            log_ratios = self.search.objective.evaluate_log_densities(points)
            log_ratios -= proposal.compute_log_densities(points)
            log_ratios[~window.contains(points)] = -np.inf
            log_weights.append(log_ratios + mixture.compute_log_responsibilities(points))
        parts = [Weights(row) for row in np.hstack(log_weights)]
        self.log_masses = [
            part.log_mean if part.ess >= _MIN_ESS else max(part.log_mean, estimate)
            for part, estimate in zip(parts, estimates, strict=True)
        ]

    def fit_tails(self) -> None:
        """Fit Gaussians for the tails of the dominant modes."""
        search, modes = self.search, self.search.significant_modes[:_MAX_TAIL_COUNT]
        # With a single mode, the chain's own reparameterization covers the ridge.
        is_affordable = search.has_gradient or search.domain.size <= _MAX_SIZE_FOR_RIDGES
        follows_ridge = len(modes) > 1 and is_affordable and self.remaining_solves == np.inf
        self.tails = [search.fit_tails(mode, follows_ridge) for mode in modes]

    def summarize(self, is_complete: bool) -> Exploration:
        """Return the components, with those that need mode jumps selected as `modes`."""
        window, fits = self._wrap_modes(), self._get_fits()
        mode_count = len(self.search.significant_modes)
        if self.log_masses is not None:
            fits = list(map(replace_log_mass, fits, self.log_masses, strict=True))
        masses = softmax([fit.log_mass for fit in fits])
        is_separate = masses > masses.max() * np.exp(-LOG_MASS_RANGE)
        is_separate[masses[:mode_count].argmax()] = True
        # A Gaussian at one value of an integer excludes the others, so all regions are needed.
        has_integers = len(self.search.domain.integers) > 0
        must_jump, rank = is_separate[:mode_count].sum() > 1, self.search.rank
        for index, region in enumerate(self.regions, start=mode_count):
            is_below = region.deficit > rank / 2 + 2
            min_fraction = _MIN_SHOULDER_FRACTION if is_below else _MAX_TAIL_FRACTION
            is_wide = region.is_wide and (must_jump or masses[index] > min_fraction)
            # A log-concave density has a deficit this large on a negligible fraction of its mass.
            is_needed = has_integers or is_wide or region.deficit > rank + 2 * np.sqrt(rank) + 2
            is_separate[index] = is_needed and masses[index] > _MIN_PLATEAU_FRACTION
        is_tail = ~is_separate[mode_count:] & np.array([r.is_wide for r in self.regions], bool)
        order = np.argsort(-masses, kind="stable")
        return Exploration(
            modes=[fits[index] for index in order if is_separate[index]],
            maximum_count=int(is_separate[:mode_count].sum()),
            mixture=Mixture([fit.reference for fit in fits], masses, self.defensive),
            wide_fraction=float(masses[mode_count:] @ is_tail),
            tails=self.tails,
            window=window,
            has_minor_maxima=self.search.has_minor_maxima or len(self.search.modes) > 1,
            is_full=self.search.is_full,
            is_complete=is_complete,
        )

    def _get_fits(self) -> list[Mode]:
        return [*self.search.significant_modes, *(region.fit for region in self.regions)]

    def _wrap_modes(self) -> Window:
        """Return a window that keeps the modes away from its edges, and move them into it."""
        modes = self.search.significant_modes
        if not self.regions and modes:  # the regions were fitted within the last window
            means = [m.reference.mean for m in modes if m.log_mass > modes[0].log_mass - 5]
            self.window = Window.enclose(self.search.domain.periodic, np.array(means))
            self._move_modes(self.window)
        return self.window

    def _move_modes(self, window: Window) -> None:
        self.search.modes = [
            mode._replace(reference=replace_mean(mode.reference, window.wrap(mode.reference.mean)))
            for mode in self.search.modes
        ]
