"""Pools an approximation's draws with a second sample that covers the true posterior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats

from pymc_inverse.diagnostics import inputs
from pymc_inverse.diagnostics.approximation import bridge
from pymc_inverse.diagnostics.approximation.approximate_posterior import Approximation
from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.diagnostics.approximation.gaussians import draw_defensive_sample
from pymc_inverse.exploration.stage import ExplorationOptions
from pymc_inverse.gaussian.mixture import Mixture
from pymc_inverse.mcmc.adaptation.exploration import Exploration
from pymc_inverse.mcmc.chain import Chain
from pymc_inverse.mcmc.mode_jump import ModeJumpOptions, ModeJumpTransition
from pymc_inverse.mcmc.pcn import PCNTransition
from pymc_inverse.mcmc.transition import Transition
from pymc_inverse.model.full_model import FullModel
from pymc_inverse.sampling.sample import sample
from pymc_inverse.smc.weights import MAX_PARETO_K, Weights

MIN_ESS = 100
# If no normalized weight exceeds this, the weights are accepted whatever their Pareto k.
_MAX_SAFE_WEIGHT = 0.004
_BATCH_COUNT = 10
_STARTUP_SOLVES = 300
_EXPLORATION_FRACTION = 0.4  # of the solves; the remainder is for an MCMC chain
_POSTERIOR, _ADVICE = "the posterior", "Pass posterior=pmi.sample()."


@dataclass
class PooledSample:
    """Draws of the approximation and then of another `source`, weighted for both posteriors."""

    points: np.ndarray
    true_weights: Weights
    approximate_weights: Weights
    unpooled_weights: Weights  # of the approximation's draws, for the true posterior
    source: str
    unreliable_reason: str = ""  # empty if the weights are reliable

    @property
    def distance(self) -> float:
        """The Hellinger distance."""
        return _compute_distance(self.true_weights, self.approximate_weights)

    @cached_property
    def mcse(self) -> float:
        """The distance's jackknife standard error, over contiguous batches of each sample."""
        counts = len(self.unpooled_weights.log), len(self.points) - len(self.unpooled_weights.log)
        batch = np.concatenate([np.arange(n) * _BATCH_COUNT // max(n, 1) for n in counts])
        logs = self.true_weights.log, self.approximate_weights.log
        estimates = [
            _compute_distance(*(Weights(x[batch != k]) for x in logs)) for k in range(_BATCH_COUNT)
        ]
        return float(np.sqrt((_BATCH_COUNT - 1) * np.var(estimates)))

    @property
    def lower_bound(self) -> float:
        """A lower bound on the distance, which unvisited mass can only increase."""
        return max(self.distance - 3 * self.mcse, 0.0)


def pool_with_new_draws(
    approximation: Approximation, budget: SolveBudget, may_sample: bool, rng: np.random.Generator
) -> PooledSample:
    """Pool with a defensive mixture or, if that is unreliable, with a run of the true posterior."""
    problem, count = budget.problem, len(approximation.points)
    mixture_pool, exploration = _pool_with_mixture(approximation, budget, rng)
    if not (mixture_pool.unreliable_reason and may_sample):
        return mixture_pool
    min_solves = 3 * count + _STARTUP_SOLVES
    if not problem.calls_python:
        options: dict[str, Any] = {"cores": 1, "quiet": True, "compute_convergence_checks": False}
        options |= {"var_names": list(problem.shapes), "model": problem.model}
        result = sample(max(count // 2, 500), random_seed=rng, **options)
        budget.add_solves(inputs.count_evaluations(inputs.get_sample_stats(result)))
        chain_pool = pool_with_result(approximation, problem, result)
    elif exploration and exploration.is_complete and budget.remaining >= min_solves:
        chains = _run_chain(budget, exploration, count, rng)
        chain_pool = _pool_with_chains(approximation, problem, chains)
    else:
        return mixture_pool
    # A chain that stays near the approximation gives a distance below the known lower bound.
    is_stuck = chain_pool.distance + 3 * chain_pool.mcse < mixture_pool.lower_bound - 0.05
    return mixture_pool if chain_pool.unreliable_reason or is_stuck else chain_pool


def pool_with_result(
    approximation: Approximation, problem: FullModel, result: xr.DataTree
) -> PooledSample:
    """Pool with draws of the true posterior."""
    draws = inputs.thin_draws(inputs.get_posterior(result), len(approximation.points))
    chains = problem.read_points(draws).reshape(draws.sizes["chain"], -1, problem.size)
    return _pool_with_chains(approximation, problem, chains)


def _pool_with_mixture(
    approximation: Approximation, budget: SolveBudget, rng: np.random.Generator
) -> tuple[PooledSample, Exploration | None]:
    problem, draws, fit = budget.problem, approximation.points, approximation.gaussian
    if not (problem.continuous_prior.scale > 0).all():
        log_true = problem.evaluate_log_density(draws)
        weights = Weights(log_true - approximation.evaluate_log_density(draws))
        reason = f"No mixture of Gaussians covers discrete variables. {_ADVICE}"
        uniform = Weights(np.zeros(len(draws)))
        return PooledSample(draws, weights, uniform, weights, "nothing", reason), None
    exploration, reasons = None, []
    if not (fit and fit.bands.size):  # exploration has no banded Gaussians
        start = fit.mean if fit else np.nan_to_num(draws[np.isfinite(draws.sum(axis=1)).argmax()])
        options = ExplorationOptions(max_solves=_EXPLORATION_FRACTION * budget.remaining)
        exploration = budget.run_exploration([start], rng, options)
        if exploration is None or not exploration.is_complete:
            reasons.append("The search for other modes could not finish within max_solves.")
    fits = Mixture([fit or problem.prior], np.ones(1))
    if exploration is not None:
        fits, problem.window = exploration.mixture, exploration.window
        draws = approximation.points = problem.window.wrap(draws)
    prior = None if problem.is_gaussian else problem.prior
    defensive_points, defensive = draw_defensive_sample(fits, prior, len(draws), rng)
    points = np.vstack([draws, defensive_points])
    densities = problem.evaluate_log_density(points), defensive.compute_log_densities(points)
    pool = _weight_points(approximation, points, *densities, "a defensive mixture")
    weights = pool.true_weights
    is_heavy = weights.pareto_k > MAX_PARETO_K and weights.normalized.max() > _MAX_SAFE_WEIGHT
    if weights.ess < max(MIN_ESS, len(draws) / 8) or is_heavy:
        statistics = f"ESS {weights.ess:.0f}, Pareto k {weights.pareto_k:.2f}"
        reasons.append(f"The weights are degenerate ({statistics}).")
    pool.unreliable_reason = " ".join([*reasons, _ADVICE]) if reasons else ""
    return pool, exploration


def _run_chain(
    budget: SolveBudget, exploration: Exploration, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Use the remaining solves for one chain, of pCN steps or of jumps between modes."""
    tune, modes = count // 3, exploration.modes
    thin = min((budget.remaining - _STARTUP_SOLVES) // (count + tune) - 2, 50)
    transition: Transition
    if len(modes) > 1:
        transition = ModeJumpTransition(
            budget.problem, lambda *_: exploration, None, ModeJumpOptions()
        )
    else:  # an initial reference skips the mode search, and is still refitted from the draws
        transition = PCNTransition(budget.problem, "auto", None)
        transition.initial_reference = modes[0].reference
    transition.exploration = exploration
    chain = Chain(transition, max(thin, 1), tune)
    chain.start(modes[0].reference.mean, rng)
    points = np.empty((1, count, budget.problem.size))
    for index in range(-tune, count):
        chain.draw(rng, is_tuning=index < 0)
        points[0, max(index, 0)] = chain.state.position
    return points


def _pool_with_chains(
    approximation: Approximation, problem: FullModel, chains: np.ndarray
) -> PooledSample:
    count = len(approximation.points)
    points = np.vstack([approximation.points, *chains])
    log_true = problem.evaluate_log_density(points)
    if not np.isfinite(log_true[count:]).all():
        raise ValueError("model has zero density at some draws of posterior.")
    pool = _weight_points(approximation, points, log_true, log_true, _POSTERIOR)
    # The distance depends on the true log density and on the log ratio of the two densities.
    ratios = pool.approximate_weights.log[count:] - pool.true_weights.log[count:]
    ratios = np.maximum(ratios, -1e300)
    series = [log_true[count:]] + ([ratios] if np.ptp(ratios) > 1e-3 else [])
    ess = min(float(array_stats.ess(x.reshape(len(chains), -1), 0, 1)) for x in series)
    reason = f"The true posterior's ESS is only {ess:.0f}. Pass a longer run as posterior."
    return pool if ess >= MIN_ESS else replace(pool, unreliable_reason=reason)


def _weight_points(
    approximation: Approximation,
    points: np.ndarray,
    log_true: np.ndarray,
    log_other: np.ndarray,
    source: str,
) -> PooledSample:
    count, log_fit = len(approximation.points), approximation.evaluate_log_density(points)
    if source == _POSTERIOR or not approximation.is_normalized:  # an unknown normalizing constant
        log_fit = log_fit - bridge.estimate_log_mass_ratio(log_fit, log_other, count)
    log_pooled = bridge.compute_pooled_log_density(log_fit, log_other, count)
    unpooled = Weights(log_true[:count] - log_fit[:count])
    true, approximate = Weights(log_true - log_pooled), Weights(log_fit - log_pooled)
    return PooledSample(points, true, approximate, unpooled, source)


def _compute_distance(true: Weights, approximate: Weights) -> float:
    return bridge.compute_hellinger(true.normalized, approximate.normalized) if true.ess else 1.0
