"""Rao-Blackwellised jumps that rotate a patch of a Markov field. See `field` for the terms.

A jump replaces the patch's labels by labels drawn at its rotated vectors. Given either set and
the other sites, the patch is Gaussian under M. So the sets are compared by their marginal
likelihoods, with the patch integrated out, and the vectors keep their rotated whitened coordinates.
The other factors of the acceptance ratio are L / M and the labels' proposal probabilities.
"""

from typing import NamedTuple

import numpy as np

from pymc_inverse.mcmc.label_gibbs.field import (
    XX,
    XY,
    YY,
    Field,
    FieldState,
    Sites,
    X,
    Y,
    compute_prior_gradient,
    evaluate_component,
    evaluate_mixture,
    evaluate_site,
    jit,
    jit_no_allocation,
    select_index,
    set_site,
)


class Workspace(NamedTuple):
    """The auxiliary arrays of patch jumps."""

    smoothed_mixtures: np.ndarray  # from which a rotated vector's label is drawn
    patch_indices: np.ndarray  # each site's index in the patch; all -1 between jumps


@jit
def jump_patch(
    field: Field,
    sites: Sites,
    state: FieldState,
    workspace: Workspace,
    patch: np.ndarray,
    second_patch: np.ndarray,
    angle: float,
    rng: np.random.Generator,
) -> int:
    """Propose to rotate `patch`, and after a rejection `second_patch`, unless it is empty.

    Patches are sorted, and `angle` must be as likely as its negative. Returns the stage that was
    accepted, or 0. The second stage is delayed rejection (Green and Mira 2001).
    """
    values, log_likelihoods, first_log_ratio = propose_patch(
        field, sites, state, workspace, patch, angle, rng
    )
    if rng.standard_exponential() > -first_log_ratio:
        swap_sites(field, state, patch, values, log_likelihoods)
        return 1
    if not len(second_patch):
        return 0
    values, log_likelihoods, second_log_ratio = propose_patch(
        field, sites, state, workspace, second_patch, angle, rng
    )
    threshold = np.log(-np.expm1(first_log_ratio)) - second_log_ratio - rng.standard_exponential()
    if not threshold < 0:
        return 0
    swap_sites(field, state, second_patch, values, log_likelihoods)
    # The reverse move must be rejected at the first stage too.
    reverse_log_ratio = propose_patch(field, sites, state, workspace, patch, -angle, rng)[2]
    if reverse_log_ratio < 0 and np.log(-np.expm1(reverse_log_ratio)) > threshold:
        return 2
    swap_sites(field, state, second_patch, values, log_likelihoods)
    return 0


@jit
def propose_patch(
    field: Field,
    sites: Sites,
    state: FieldState,
    workspace: Workspace,
    patch: np.ndarray,
    angle: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return new vectors for a patch, their log likelihoods and the log acceptance ratio."""
    size, cos, sin = len(patch), np.cos(angle), np.sin(angle)
    labels, weights = np.empty((2, size), np.int64), np.empty(sites.mixtures.shape[1])
    smoothed_mixtures, log_ratio = workspace.smoothed_mixtures, 0.0
    for i, site in enumerate(patch):
        x, y = state.values[site, 0], state.values[site, 1]
        log_mixture = evaluate_mixture(sites.mixtures[site], x, y, weights)
        log_ratio += log_mixture - state.log_likelihoods[site]
        labels[0, i] = select_index(weights, rng.random())
        evaluate_mixture(smoothed_mixtures[site], cos * x - sin * y, sin * x + cos * y, weights)
        labels[1, i] = select_index(weights, rng.random())
        log_ratio -= np.log(weights[labels[1, i]])

    bands, gradient = _compute_patch_prior(field, state, workspace.patch_indices, patch)
    old_step, old_evidence = _integrate_patch(
        sites, state, patch, labels[0], bands.copy(), gradient
    )
    whitened, new_evidence = _integrate_patch(sites, state, patch, labels[1], bands, gradient)
    log_ratio += new_evidence - old_evidence
    # Minus `old_step` is the current patch, whitened. It is rotated with the vectors.
    for j in range(0, 2 * size, 2):
        whitened[j] -= cos * old_step[j] - sin * old_step[j + 1]
        whitened[j + 1] -= sin * old_step[j] + cos * old_step[j + 1]
    _unwhiten(bands, whitened)

    values, log_likelihoods = np.empty((size, 2)), np.empty(size)
    for i, site in enumerate(patch):
        x, y = state.values[site, 0] + whitened[2 * i], state.values[site, 1] + whitened[2 * i + 1]
        values[i, 0], values[i, 1], log_likelihoods[i] = x, y, evaluate_site(sites, site, x, y)
        log_ratio += log_likelihoods[i] - evaluate_mixture(sites.mixtures[site], x, y, weights)
        evaluate_mixture(smoothed_mixtures[site], cos * x + sin * y, cos * y - sin * x, weights)
        log_ratio += np.log(weights[labels[0, i]])
    return values, log_likelihoods, log_ratio if log_ratio == log_ratio else -np.inf


@jit
def _compute_patch_prior(
    field: Field, state: FieldState, patch_indices: np.ndarray, patch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the patch's prior precision A, as ``bands[j, k] = A[j + k, j]``, and log gradient."""
    width = 0
    for i, site in enumerate(patch):
        patch_indices[site] = i
    for i, site in enumerate(patch):
        for other in field.columns[field.starts[site] : field.starts[site + 1]]:
            width = max(width, patch_indices[other] - i)
    bands, gradient = np.zeros((2 * len(patch), 2 * width + 2)), np.empty(2 * len(patch))
    for i, site in enumerate(patch):
        gradient[2 * i], gradient[2 * i + 1] = compute_prior_gradient(field, state.departures, site)
        for entry in range(field.starts[site], field.starts[site + 1]):
            offset, block = 2 * (patch_indices[field.columns[entry]] - i), field.blocks[entry]
            if offset >= 0:
                bands[2 * i, offset], bands[2 * i, offset + 1] = block[0], block[1]
                bands[2 * i + 1, offset] = block[3]
            if offset > 0:
                bands[2 * i + 1, offset - 1] = block[2]
    for site in patch:
        patch_indices[site] = -1
    return bands, gradient


@jit
def _integrate_patch(
    sites: Sites,
    state: FieldState,
    patch: np.ndarray,
    labels: np.ndarray,
    bands: np.ndarray,
    gradient: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Multiply the prior by the labels' components, and factorize the product in `bands`.

    Returns the whitened step to the product's mode, and the log of its integral.
    """
    step, log_evidence = gradient.copy(), 0.0
    for i, site in enumerate(patch):
        x, y = state.values[site, 0], state.values[site, 1]
        log_evidence += evaluate_component(sites.mixtures[site], labels[i], x, y)
        component = sites.mixtures[site, labels[i]]
        dx, dy = component[X] - x, component[Y] - y
        step[2 * i] += component[XX] * dx + component[XY] * dy
        step[2 * i + 1] += component[XY] * dx + component[YY] * dy
        bands[2 * i, 0] += component[XX]
        bands[2 * i, 1] += component[XY]
        bands[2 * i + 1, 0] += component[YY]
    log_evidence -= _factorize_banded(bands, step)
    for entry in step:
        log_evidence += entry * entry / 2
    return step, log_evidence


@jit_no_allocation
def _factorize_banded(bands: np.ndarray, vector: np.ndarray) -> float:
    """Replace `bands` by their Cholesky factor C and `vector` by C⁻¹ `vector`; return log det C."""
    log_determinant = 0.0
    for j in range(len(bands)):
        column = bands[j, : min(bands.shape[1], len(bands) - j)]
        root = np.sqrt(column[0])
        log_determinant += np.log(root)
        vector[j] /= root
        for k in range(len(column)):
            column[k] /= root
        for k in range(1, len(column)):
            scale, source, target = column[k], column[k:], bands[j + k]
            vector[j + k] -= scale * vector[j]
            for entry in range(len(source)):
                target[entry] -= scale * source[entry]
    return log_determinant


@jit_no_allocation
def _unwhiten(factor: np.ndarray, whitened: np.ndarray) -> None:
    """Solve with the factor's transpose, in place."""
    for j in range(len(whitened) - 1, -1, -1):
        total = whitened[j]
        for k in range(1, min(factor.shape[1], len(whitened) - j)):
            total -= factor[j, k] * whitened[j + k]
        whitened[j] = total / factor[j, 0]


@jit_no_allocation
def swap_sites(
    field: Field,
    state: FieldState,
    patch: np.ndarray,
    values: np.ndarray,
    log_likelihoods: np.ndarray,
) -> None:
    """Exchange the patch's vectors and log likelihoods with those given."""
    for i, site in enumerate(patch):
        previous = state.values[site, 0], state.values[site, 1], state.log_likelihoods[site]
        set_site(field, state, site, values[i, 0], values[i, 1], log_likelihoods[i])
        values[i, 0], values[i, 1], log_likelihoods[i] = previous
