"""Proposals for importance sampling, and the weighted samples that they give."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.exploration.stage import ExplorationOptions, explore_posterior
from pymc_inverse.gaussian.mixture import Mixture
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.adaptation.initialization import jitter_position
from pymc_inverse.model.densities import PopulationDensity
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.user_proposal import UserProposal
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.runtime.target import create_target
from pymc_inverse.sampling.full_problem import find_valid_start
from pymc_inverse.sampling.particle_runs import ParticleRun
from pymc_inverse.smc.tempering import NoParticleError
from pymc_inverse.smc.weights import Weights


class WeightedSample(NamedTuple):
    """Independent draws with their weights."""

    points: np.ndarray
    log_prior: np.ndarray
    weights: Weights

    def to_run(self, **stages: list[float]) -> ParticleRun:
        """Return the sample as a run's result."""
        weights = self.weights
        if not weights.ess:
            raise NoParticleError
        return ParticleRun(
            self.points, weights, weights.log_mean, weights.log_mean_error, dict(stages)
        )


def draw_weighted_sample(
    densities: PopulationDensity,
    proposal: Mixture | UserProposal | None,
    rng: np.random.Generator,
    count: int,
) -> WeightedSample:
    """Draw from a proposal, or from the prior if there is none, and weight the draws."""
    points = densities.draw_prior(rng, count) if proposal is None else proposal.draw(rng, count)
    log_prior, log_weights, _ = densities(points)  # under the prior, weight = likelihood
    is_valid = log_weights > -np.inf
    if isinstance(proposal, Mixture):
        log_proposal = proposal.compute_log_densities(points[is_valid], log_prior[is_valid])
        log_weights[is_valid] += log_prior[is_valid] - log_proposal
    elif proposal is not None:
        density = create_target(proposal.get_log_density(), points.shape[1])
        log_proposal = evaluate_log_densities(density, points[is_valid])
        log_weights[is_valid] += log_prior[is_valid] - log_proposal
    return WeightedSample(points, log_prior, Weights(log_weights))


def explore_once(
    densities: PopulationDensity, rng: np.random.Generator, max_solves: float = np.inf
) -> Exploration | None:
    """Return the exploration that all runs share. Its solves count among the first run's."""
    return densities.problem.get_or_build(densities, _run_exploration, densities, rng, max_solves)


def build_mixture(densities: PopulationDensity, rng: np.random.Generator) -> Mixture:
    """Return the exploration's mixture, with the prior itself as its defensive component."""
    exploration = explore_once(densities, rng)
    draw_prior = densities.draw_prior if densities.prior.can_sample else None
    if exploration is None:
        return Mixture([densities.problem.prior], np.ones(1), draw_prior)
    mixture = exploration.build_proposal() if len(exploration.modes) > 1 else exploration.mixture
    return mixture._replace(defensive=draw_prior or mixture.defensive)


def _run_exploration(
    problem: Problem, densities: PopulationDensity, rng: np.random.Generator, max_solves: float
) -> Exploration | None:
    """Explore, and move the window of `densities` so that it encloses the modes."""
    if problem.get_objective() is None:
        return None
    target = problem.get_target(problem.has_gradient)
    initial_count = problem.evaluator.solve_count
    start = jitter_position(problem, target, find_valid_start(problem, rng), rng)
    options = ExplorationOptions(max_solves=max_solves)
    exploration = explore_posterior(problem, [start], rng, options)
    densities.failures.n_evals += problem.evaluator.solve_count - initial_count
    if exploration is not None:
        densities.window = exploration.window
    return exploration
