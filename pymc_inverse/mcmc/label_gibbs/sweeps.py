"""Sweeps over the sites of a Markov field, one site at a time. See `field` for the terms.

`temperature` divides the prior's log density. Each sweep returns the number of accepted updates.
"""

import numpy as np

from pymc_inverse.mcmc.label_gibbs.field import (
    LOG_AMPLITUDE,
    MIN_LOG_WEIGHT,
    XX,
    XY,
    YY,
    Field,
    FieldState,
    Sites,
    X,
    Y,
    compute_prior_gradient,
    draw_normal,
    evaluate_mixture,
    evaluate_site,
    jit_no_allocation,
    select_index,
    set_site,
)

# The over-relaxation coefficient about a site's conditional mean (Adler 1981).
_OVERRELAXATION = 0.85


@jit_no_allocation
def resample_labels(
    field: Field,
    sites: Sites,
    state: FieldState,
    indices: np.ndarray,
    temperature: float,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> int:
    """Draw each site's label with its vector integrated out, and then the vector given the label.

    This is Gibbs sampling in the missing-data form, with a correction for L / M.
    """
    accepted = 0
    for site in indices:
        mixture, x, y = sites.mixtures[site], state.values[site, 0], state.values[site, 1]
        prior = _compute_conditional_prior(field, state, site, temperature)
        current_log_mixture = evaluate_mixture(mixture, x, y, weights)
        dx, dy, _, _ = draw_site(mixture, x, y, prior, weights, rng)
        accepted += _accept_or_reject(
            field, sites, state, site, dx, dy, current_log_mixture, weights, rng
        )
    return accepted


@jit_no_allocation
def overrelax_sites(
    field: Field,
    sites: Sites,
    state: FieldState,
    indices: np.ndarray,
    temperature: float,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> int:
    """Draw each site's label given its vector, and over-relax the vector given the label.

    Smooth patterns that the data constrain weakly then mix faster than by a random walk.
    """
    accepted, noise = 0, np.sqrt(1 - _OVERRELAXATION**2)
    for site in indices:
        mixture, x, y = sites.mixtures[site], state.values[site, 0], state.values[site, 1]
        prior = _compute_conditional_prior(field, state, site, temperature)
        current_log_mixture = evaluate_mixture(mixture, x, y, weights)
        label = select_index(weights, rng.random())
        _, dx, dy = _condition_on_label(mixture, label, x, y, prior)
        xx, xy, yy = _add_precisions(mixture, label, prior)
        ex, ey = draw_normal(xx, xy, yy, rng)
        dx, dy = (1 + _OVERRELAXATION) * dx + noise * ex, (1 + _OVERRELAXATION) * dy + noise * ey
        accepted += _accept_or_reject(
            field, sites, state, site, dx, dy, current_log_mixture, weights, rng
        )
    return accepted


@jit_no_allocation
def random_walk_sites(
    field: Field,
    sites: Sites,
    state: FieldState,
    indices: np.ndarray,
    temperature: float,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> int:
    """Take a random-walk step at each site, with the covariance of a random component.

    This moves sites at which M is far below L, where the other sweeps reject.
    """
    accepted = 0
    for site in indices:
        mixture = sites.mixtures[site]
        prior = _compute_conditional_prior(field, state, site, temperature)
        xx, xy, yy = _add_precisions(mixture, int(rng.random() * len(mixture)), prior)
        dx, dy = draw_normal(xx / 2, xy / 2, yy / 2, rng)
        x, y = state.values[site, 0] + dx, state.values[site, 1] + dy
        log_likelihood = evaluate_site(sites, site, x, y)
        log_ratio = log_likelihood - state.log_likelihoods[site] + prior[3] * dx + prior[4] * dy
        log_ratio -= (prior[0] * dx * dx + 2 * prior[1] * dx * dy + prior[2] * dy * dy) / 2
        if rng.standard_exponential() > -log_ratio:
            set_site(field, state, site, x, y, log_likelihood)
            accepted += 1
    return accepted


@jit_no_allocation
def draw_site(
    mixture: np.ndarray,
    x: float,
    y: float,
    prior: tuple,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, float, float, float]:
    """Draw from M times a Gaussian of value 1 at (x, y), with precision and log gradient `prior`.

    Returns the step to the draw, and a and b such that the product's integral is 2 pi b exp(a).
    """
    maximum, total = -np.inf, 0.0
    for k in range(len(mixture)):
        weights[k] = _condition_on_label(mixture, k, x, y, prior)[0]
        maximum = max(maximum, weights[k])
    for k in range(len(mixture)):
        if weights[k] < maximum + MIN_LOG_WEIGHT:
            weights[k] = 0.0
            continue
        xx, xy, yy = _add_precisions(mixture, k, prior)
        weights[k] = np.exp(weights[k] - maximum) / np.sqrt(xx * yy - xy * xy)
        total += weights[k]
    label = select_index(weights, total * rng.random())
    _, dx, dy = _condition_on_label(mixture, label, x, y, prior)
    xx, xy, yy = _add_precisions(mixture, label, prior)
    ex, ey = draw_normal(xx, xy, yy, rng)
    return dx + ex, dy + ey, maximum, total


@jit_no_allocation
def _compute_conditional_prior(
    field: Field, state: FieldState, site: int, temperature: float
) -> tuple[float, float, float, float, float]:
    """Return the precision and current log gradient of a site's prior, given the other sites."""
    block = field.diagonal_blocks[site]
    xx, xy, yy = block[0] / temperature, block[1] / temperature, block[3] / temperature
    gradient_x, gradient_y = compute_prior_gradient(field, state.departures, site)
    return xx, xy, yy, gradient_x / temperature, gradient_y / temperature


@jit_no_allocation
def _add_precisions(mixture: np.ndarray, k: int, prior: tuple) -> tuple[float, float, float]:
    return prior[0] + mixture[k, XX], prior[1] + mixture[k, XY], prior[2] + mixture[k, YY]


@jit_no_allocation
def _condition_on_label(
    mixture: np.ndarray, k: int, x: float, y: float, prior: tuple
) -> tuple[float, float, float]:
    """Return the log amplitude of prior times component, and the step from (x, y) to its mode."""
    dx, dy = mixture[k, X] - x, mixture[k, Y] - y
    gradient_x = mixture[k, XX] * dx + mixture[k, XY] * dy
    gradient_y = mixture[k, XY] * dx + mixture[k, YY] * dy
    log_amplitude = mixture[k, LOG_AMPLITUDE] - 0.5 * (dx * gradient_x + dy * gradient_y)
    gradient_x, gradient_y = gradient_x + prior[3], gradient_y + prior[4]
    xx, xy, yy = _add_precisions(mixture, k, prior)
    inverse = 1 / (xx * yy - xy * xy)
    dx = (yy * gradient_x - xy * gradient_y) * inverse
    dy = (xx * gradient_y - xy * gradient_x) * inverse
    return log_amplitude + 0.5 * (dx * gradient_x + dy * gradient_y), dx, dy


@jit_no_allocation
def _accept_or_reject(
    field: Field,
    sites: Sites,
    state: FieldState,
    site: int,
    dx: float,
    dy: float,
    current_log_mixture: float,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Accept or reject a step that is reversible for M, so that it is reversible for L."""
    x, y = state.values[site, 0] + dx, state.values[site, 1] + dy
    log_likelihood = evaluate_site(sites, site, x, y)
    log_ratio = log_likelihood - evaluate_mixture(sites.mixtures[site], x, y, weights)
    log_ratio -= state.log_likelihoods[site] - current_log_mixture
    accepted = rng.standard_exponential() > -log_ratio
    if accepted:
        set_site(field, state, site, x, y, log_likelihood)
    return accepted
