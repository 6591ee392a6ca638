"""The initial position and the initial reference of a chain."""

from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.gaussian.reference import Reference, compute_max_rank
from pymc_inverse.mcmc.posterior import Posterior
from pymc_inverse.optimize.exact import fit_quadratic
from pymc_inverse.optimize.mode_search import ModeSearch
from pymc_inverse.optimize.newton import Mode, Objective
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.runtime.target import Target

N_ATTEMPTS = 100

# With more unknowns, importance sampling from the prior rarely reaches the posterior.
_MAX_SIZE_FOR_PRIOR_DRAWS = 12
# In a small nonlinear model the nearest mode often has no mass, and a short search is cheap.
_MAX_SIZE_FOR_SEARCH, _STEP_START_COUNT, _FIT_START_COUNT = 16, 24, 64


def find_feasible_point(
    posterior: Posterior, target: Target, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return `start`, or else a nearby point or prior draw, with positive density; or None."""
    prior = posterior.prior
    point = start
    for attempt in range(N_ATTEMPTS):
        if evaluate_log_densities(target, point[None])[0] > -np.inf:
            return point
        point = gaussian.draw_samples(prior, rng, 1)[0]
        if attempt < 4:
            point = start + 10.0 ** (attempt - 4) * (point - prior.mean)
    return None


def jitter_position(
    posterior: Posterior, target: Target, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Perturb `start` at random, by as much as keeps the log density comparable.

    PyMC starts every chain of a custom step at the same point. R-hat then cannot detect separate
    modes, and the point is often a saddle between symmetric modes.
    """
    offset = gaussian.draw_samples(posterior.prior, rng, 1)[0] - posterior.prior.mean
    point, log_density = start, evaluate_log_densities(target, start[None])[0]
    for factor in (1e-6, 1e-4, 1e-3, 1e-2, 0.1, 0.5):
        change = evaluate_log_densities(target, start[None] + factor * offset)[0] - log_density
        if not abs(change) < 10 + len(start) + 0.1 * abs(log_density):
            break
        point = start + factor * offset
    return point


def search_modes(
    posterior: Posterior,
    objective: Objective,
    start: np.ndarray,
    rng: np.random.Generator,
    start_count: int = _FIT_START_COUNT,
) -> list[Mode]:
    """Return the maxima of `objective` from `start` and from prior draws, by descending mass."""
    reference = gaussian.replace_mean(posterior.prior, start)
    if posterior.is_gaussian:
        fit, _ = fit_quadratic(objective, reference, rng, 0.1, compute_max_rank(posterior.size))
        return [Mode(fit, float(objective.evaluate_log_densities(fit.mean[None])[0]), True)]
    domain = posterior.domain._replace(hyperparameters=np.empty(0, dtype=int))
    search = ModeSearch(objective, domain, posterior.has_gradient, rng)
    if start_count:
        search.find_nonlinear_directions(start)
    search.optimize_each([start])
    if search.modes and start_count:
        search.run_rounds(posterior.draw_prior, posterior.exchange_values, start_count)
    return search.significant_modes or [Mode(reference, -np.inf, False)]


def fit_laplace_reference(
    posterior: Posterior, start: np.ndarray, rng: np.random.Generator
) -> Reference | None:
    """Return the Laplace approximation at a mode, or None if no mode is found.

    If several modes have mass one is drawn, so that R-hat can show that the chains differ.
    """
    objective = None if posterior.has_funnel else posterior.get_objective()
    start_count = _STEP_START_COUNT if posterior.size <= _MAX_SIZE_FOR_SEARCH else 0
    modes = search_modes(posterior, objective, start, rng, start_count) if objective else []
    heavy_modes = [mode for mode in modes if mode.log_mass > modes[0].log_mass - 6]
    return heavy_modes[rng.integers(len(heavy_modes))].reference if heavy_modes else None


def inflate_to_importance_moments(
    posterior: Posterior, target: Target, fit: Reference, rng: np.random.Generator
) -> Reference:
    """Inflate `fit` if importance sampling with draws from the prior finds mass outside it."""
    size, n_draws = posterior.size, 200
    if size > _MAX_SIZE_FOR_PRIOR_DRAWS:
        return fit
    sources = (fit, posterior.prior)
    points = np.vstack([gaussian.draw_samples(source, rng, n_draws) for source in sources])
    log_weights = evaluate_log_densities(target, points)
    log_weights -= np.logaddexp(
        *(gaussian.compute_log_density(source, points) for source in sources)
    )
    if not np.isfinite(log_weights).any():
        return fit
    weights = np.exp(log_weights - logsumexp(log_weights))
    white = gaussian.whiten(fit, points - fit.mean)
    if weights[(white**2).sum(axis=1) > size + 5 * np.sqrt(2 * size) + 5].sum() < 0.01:
        return fit
    # Half of the weight stays on `fit`, since a few draws may dominate the importance weights.
    shift = weights @ white / 2
    covariance = (white.T * weights) @ white / 2 + np.eye(size) / 2 - np.outer(shift, shift)
    variances, axes = np.linalg.eigh(covariance)
    inflated = gaussian.rescale_directions(fit, axes.T, np.sqrt(np.maximum(variances, 0.5)))
    return gaussian.replace_mean(inflated, fit.mean + gaussian.unwhiten(fit, shift))


def draw_typical_point(
    target: Target, reference: Reference, rng: np.random.Generator
) -> np.ndarray:
    """Return a draw from `reference`, shrunk toward its mean while the density is far too low."""
    density = partial(evaluate_log_densities, target)
    white = rng.standard_normal(len(reference.mean))
    log_density = density(reference.mean[None])[0]
    for _ in range(10):
        point = reference.mean + gaussian.unwhiten(reference, white)
        if density(point[None])[0] > log_density - white @ white / 2 - 10:
            return point
        white = white / 2 if np.isfinite(log_density) else rng.standard_normal(len(white))
    return reference.mean


def is_outlier(reference: Reference, point: np.ndarray) -> bool:
    """Return whether `point` is so far in the tail of `reference` that a chain may stay there."""
    white = gaussian.whiten(reference, point - reference.mean)
    informed = reference.directions @ white
    return any(x @ x > 2 * len(x) + 50 for x in (white, informed))
