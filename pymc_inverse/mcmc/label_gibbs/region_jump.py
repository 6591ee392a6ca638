"""Annealed jumps between two known modes of a region. See `field` for the terms.

The region's boundary varies between draws, so no single step maps a draw of one mode to a draw of
the other. Instead the region is *decoupled*: M gradually replaces L, and the current mode's means
replace each site's neighbours. The sites are then independent, with a known integral. They are
redrawn about the other mode, and *recoupled* along the same path. This is a tempered transition
(Neal 1996) whose two halves have different base distributions.
"""

from typing import NamedTuple

import numpy as np

from pymc_inverse.mcmc.label_gibbs.field import (
    Field,
    FieldState,
    Sites,
    compute_prior_gradient,
    evaluate_mixture,
    evaluate_site,
    jit,
    jit_no_allocation,
)
from pymc_inverse.mcmc.label_gibbs.patch_jump import swap_sites
from pymc_inverse.mcmc.label_gibbs.sweeps import draw_site

# The fraction of the path on which M replaces L. The remainder needs no evaluations.
_EXACT_FRACTION = 0.4


class RegionModes(NamedTuple):
    """A region's m sites, and the (2, m, 2) mean vectors of its two modes."""

    region: np.ndarray
    means: np.ndarray

    def find_nearest_mode(self, values: np.ndarray) -> int:
        """Return the index of the mode that is nearer to the region's vectors."""
        return int(((self.means - values) ** 2).sum(axis=(1, 2)).argmin())


def jump_region(
    field: Field,
    sites: Sites,
    state: FieldState,
    offsets: np.ndarray,
    modes: RegionModes,
    n_steps: int,
    rng: np.random.Generator,
) -> tuple[bool, float]:
    """Propose a region's other mode; return whether it was accepted, and the log ratio.

    `offsets` is (n, 2) scratch space, which is zero between jumps.
    """
    values, log_likelihoods = state.values[modes.region], np.empty(len(modes.region))
    mode_index, decoupling = modes.find_nearest_mode(values), np.linspace(1, 0, n_steps + 1)
    # Boundaries move most slowly at full coupling, so the steps are shortest there.
    path = np.column_stack([1 - decoupling**2, np.maximum(1 - decoupling / _EXACT_FRACTION, 0)])
    target = (field, sites, state, offsets, modes.region)
    log_ratio = -anneal_region(
        *target, modes.means[mode_index], values, log_likelihoods, path, True, rng
    )
    log_ratio += anneal_region(
        *target, modes.means[1 - mode_index], values, log_likelihoods, path, False, rng
    )
    # From the same mode, the reverse move would not follow this path.
    if modes.find_nearest_mode(values) == mode_index or np.isnan(log_ratio):
        return False, -np.inf
    if accepted := rng.standard_exponential() > -log_ratio:
        swap_sites(field, state, modes.region, values, log_likelihoods)
    return accepted, log_ratio


@jit
def anneal_region(
    field: Field,
    sites: Sites,
    state: FieldState,
    offsets: np.ndarray,
    region: np.ndarray,
    means: np.ndarray,
    values: np.ndarray,
    log_likelihoods: np.ndarray,
    path: np.ndarray,
    is_decoupling: bool,
    rng: np.random.Generator,
) -> float:
    """Decouple a region's `values` about `means`, or draw and recouple new ones, in place.

    A row of `path` holds the strength of the coupling and the exponent of L / M, from (0, 0) to
    (1, 1). Returns the log importance weight of recoupling along the visited states.
    """
    size, weights = len(region), np.empty(sites.mixtures.shape[1])
    gradients, corrections = np.empty((size, 2)), np.zeros(size)
    log_weight = _compute_prior_change(field, state, offsets, region, means, gradients)
    for i, site in enumerate(region):
        block, x, y = field.diagonal_blocks[site], means[i, 0], means[i, 1]
        prior = block[0], block[1], block[3], gradients[i, 0], gradients[i, 1]
        dx, dy, maximum, total = draw_site(sites.mixtures[site], x, y, prior, weights, rng)
        log_weight += maximum + np.log(total)
        if not is_decoupling:
            values[i, 0], values[i, 1] = x + dx, y + dy
        offsets[site, 0], offsets[site, 1] = values[i, 0] - x, values[i, 1] - y
    coupling, is_evaluated = 0.0, False
    for site in region:
        x, y = _compute_coupling(field, offsets, site)
        coupling += (x * offsets[site, 0] + y * offsets[site, 1]) / 2

    for step in range(1, len(path)):
        level = len(path) - step if is_decoupling else step
        log_weight += (path[level, 0] - path[level - 1, 0]) * coupling
        for i, site in enumerate(region if path[level, 1] else region[:0]):
            if not is_evaluated:
                log_likelihoods[i], corrections[i] = _evaluate_correction(
                    sites, site, values[i, 0], values[i, 1], weights
                )
            log_weight += (path[level, 1] - path[level - 1, 1]) * corrections[i]
        is_evaluated = path[level, 1] > 0
        strength, exponent = path[level - is_decoupling, 0], path[level - is_decoupling, 1]
        for visit in range(size if step < len(path) - 1 else 0):
            i = size - 1 - visit if is_decoupling else visit
            site, x, y = region[i], means[i, 0], means[i, 1]
            block = field.diagonal_blocks[site]
            force_x, force_y = _compute_coupling(field, offsets, site)
            gradient_x = gradients[i, 0] + strength * force_x
            gradient_y = gradients[i, 1] + strength * force_y
            prior = block[0], block[1], block[3], gradient_x, gradient_y
            dx, dy, _, _ = draw_site(sites.mixtures[site], x, y, prior, weights, rng)
            if exponent:
                log_likelihood, correction = _evaluate_correction(
                    sites, site, x + dx, y + dy, weights
                )
                if not rng.standard_exponential() > exponent * (corrections[i] - correction):
                    continue
                log_likelihoods[i], corrections[i] = log_likelihood, correction
            coupling += (dx - offsets[site, 0]) * force_x + (dy - offsets[site, 1]) * force_y
            offsets[site, 0], offsets[site, 1], values[i, 0], values[i, 1] = dx, dy, x + dx, y + dy
    for site in region:
        offsets[site, 0] = offsets[site, 1] = 0.0
    return log_weight


@jit_no_allocation
def _compute_prior_change(
    field: Field,
    state: FieldState,
    offsets: np.ndarray,
    region: np.ndarray,
    means: np.ndarray,
    gradients: np.ndarray,
) -> float:
    """Return the log prior's change on moving the region to `means`; fill `gradients` there."""
    for i, site in enumerate(region):
        for axis in range(2):
            offsets[site, axis] = means[i, axis] - state.values[site, axis]
    log_ratio = 0.0
    for i, site in enumerate(region):
        gradient = compute_prior_gradient(field, state.departures, site)
        change = compute_prior_gradient(field, offsets, site)
        for axis in range(2):
            gradients[i, axis] = gradient[axis] + change[axis]
            log_ratio += offsets[site, axis] * (gradient[axis] + change[axis] / 2)
    return log_ratio


@jit_no_allocation
def _compute_coupling(field: Field, offsets: np.ndarray, site: int) -> tuple[float, float]:
    """Return what the other sites' offsets add to the log prior's gradient at a site."""
    x, y = compute_prior_gradient(field, offsets, site)
    block, dx, dy = field.diagonal_blocks[site], offsets[site, 0], offsets[site, 1]
    return x + block[0] * dx + block[1] * dy, y + block[2] * dx + block[3] * dy


@jit_no_allocation
def _evaluate_correction(
    sites: Sites, site: int, x: float, y: float, weights: np.ndarray
) -> tuple[float, float]:
    """Return log L and log L / M."""
    log_likelihood = evaluate_site(sites, site, x, y)
    return log_likelihood, log_likelihood - evaluate_mixture(sites.mixtures[site], x, y, weights)
