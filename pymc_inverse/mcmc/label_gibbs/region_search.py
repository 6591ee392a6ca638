"""Finds a chain's initial state, and the bimodal regions that are too large for patch jumps.

The label search is repeated with a penalty on agreement with the current field. Each connected
region that reverses is equilibrated under the true posterior, and compared with the current field
by annealed jumps. A mode of higher mass is accepted, one of much lower mass is discarded, and one
of similar mass is kept for region jumps. The search's prior is approximate, so it only proposes.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_inverse.mcmc.label_gibbs.field import LOG_AMPLITUDE, FieldState, X, Y
from pymc_inverse.mcmc.label_gibbs.message_passing import LabelSearch, normalize_vectors
from pymc_inverse.mcmc.label_gibbs.region_jump import RegionModes
from pymc_inverse.mcmc.label_gibbs.sweeps import resample_labels
from pymc_inverse.mcmc.label_gibbs.transition import LabelGibbsTransition

# What each search gains, in nats, by reversing a site.
_DIVERSITY_PENALTIES = (0.1, 0.3, 0.2, 0.05, 0.1)
# Patch jumps suffice for regions of fewer sites.
_MIN_REGION_SIZE = 12
# Log acceptance ratios: a mode is kept above the first, and not retried below the second.
_MIN_LOG_RATIO, _MIN_RETRY_LOG_RATIO = -8.0, -30.0
_N_ATTEMPTS = 4
# Two regions are duplicates if the Jaccard index of their reversed sites is at least this.
_DUPLICATE_OVERLAP = 0.75
_ORIENTATION_SWEEP_COUNT = 3


def search_region_modes(
    transition: LabelGibbsTransition, rng: np.random.Generator
) -> tuple[FieldState, list[RegionModes]]:
    """Return an initial state and its bimodal regions, in time linear in the number of sites."""
    if transition.reflects_clusters:
        # Message passing cannot choose between equal costs, and cluster sweeps need no regions.
        return transition.anneal(_orient_field(transition, rng), rng), []
    search = LabelSearch(transition.prior, transition.sites.mixtures)
    state, regions = transition.anneal(search.run(rng), rng), []
    if not transition.jump_rate or len(state.values) < _MIN_REGION_SIZE:
        return state, []
    mean = _equilibrate_sites(transition, state, transition.all_sites, 8, rng)
    for penalty in _DIVERSITY_PENALTIES:
        other = search.run(rng, penalty / 2 * normalize_vectors(mean))
        for reversed_sites in _split_regions(transition, _is_reversed(mean, other)):
            values = other[reversed_sites]
            if modes := _estimate_modes(transition, state, reversed_sites, values, rng):
                if _estimate_log_ratio(transition, state, modes, rng) > _MIN_LOG_RATIO:
                    regions.append(modes)
                mode_index = modes.find_nearest_mode(state.values[modes.region])
                mean[modes.region] = modes.means[mode_index]
    # A later change can have outdated an earlier region's modes.
    scores = [_estimate_log_ratio(transition, state, modes, rng) for modes in regions]
    ranked = [regions[k] for k in np.argsort(scores)[::-1] if scores[k] > _MIN_LOG_RATIO]
    return state, _drop_duplicates(ranked)


def _orient_field(transition: LabelGibbsTransition, rng: np.random.Generator) -> np.ndarray:
    """Return each site's dominant component, with consistent signs."""
    mixtures = transition.sites.mixtures
    dominant = mixtures[transition.all_sites, mixtures[..., LOG_AMPLITUDE].argmax(axis=1)]
    state = transition.build_state(dominant[:, [X, Y]])
    for _ in range(_ORIENTATION_SWEEP_COUNT):
        transition.reflect_clusters(state, rng, is_greedy=True)
        transition.sweep(state, transition.all_sites, rng, kernels=(resample_labels,))
    return state.values


def _is_reversed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (normalize_vectors(first) * normalize_vectors(second)).sum(axis=1) < 0.3


def _split_regions(
    transition: LabelGibbsTransition, is_selected: np.ndarray
) -> Iterator[np.ndarray]:
    """Split the chosen sites into connected regions, and yield those that are large enough."""
    sites = np.flatnonzero(is_selected)
    region = connected_components(transition.links[sites][:, sites])[1]
    for index in np.flatnonzero(np.bincount(region) >= _MIN_REGION_SIZE):
        yield sites[region == index]


def _equilibrate_sites(
    transition: LabelGibbsTransition,
    state: FieldState,
    sites: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the mean of `sites` over `count` sweeps."""
    total = np.zeros((len(sites), 2))
    for _ in range(count):
        transition.sweep(state, sites, rng, kernels=(resample_labels,))
        total += state.values[sites]
    return total / count


def _estimate_modes(
    transition: LabelGibbsTransition,
    state: FieldState,
    reversed_sites: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
) -> RegionModes | None:
    """Return the means before and after `reversed_sites` take `values`; None if they revert."""
    sites = reversed_sites
    for _ in range(2):  # a margin in which the boundary can move
        sites = np.unique(transition.links[sites].indices).astype(np.int64)
    current = _equilibrate_sites(transition, state, sites, 30, rng)
    saved_state = [array[sites] for array in state]
    state.values[reversed_sites] = values
    state.departures[reversed_sites] = values - transition.prior.mean[reversed_sites]
    # The log likelihoods are out of date, so the first update of each site must be accepted.
    state.log_likelihoods[reversed_sites] = -np.inf
    _equilibrate_sites(transition, state, sites, 10, rng)
    alternative = _equilibrate_sites(transition, state, sites, 30, rng)
    for array, saved in zip(state, saved_state, strict=True):
        array[sites] = saved
    if _is_reversed(current, alternative).sum() < _MIN_REGION_SIZE:
        return None
    # Sites that move by under a third of their conditional prior's sd can stay as they are.
    precisions = transition.field.diagonal_blocks[sites][:, [0, 3]]
    is_changed = ((current - alternative) ** 2 * precisions).sum(axis=1) > 0.1
    return RegionModes(sites[is_changed], np.stack([current[is_changed], alternative[is_changed]]))


def _estimate_log_ratio(
    transition: LabelGibbsTransition,
    state: FieldState,
    modes: RegionModes,
    rng: np.random.Generator,
) -> float:
    """Propose jumps; return the maximum log ratio from the mode for which that is lower."""
    max_log_ratios: dict[int, float] = {}
    for _ in range(_N_ATTEMPTS):
        mode_index = modes.find_nearest_mode(state.values[modes.region])
        log_ratio = transition.jump_region(state, modes, rng)[1]
        max_log_ratios[mode_index] = max(max_log_ratios.get(mode_index, -np.inf), log_ratio)
        if -np.inf < max_log_ratios[mode_index] < _MIN_RETRY_LOG_RATIO:
            break
    return min(max_log_ratios.values())


def _drop_duplicates(ranked: list[RegionModes]) -> list[RegionModes]:
    """Drop each region that reverses nearly the same sites as an earlier one."""
    unique: list[tuple[RegionModes, set[int]]] = []
    for modes in ranked:
        reversed_sites = set(modes.region[_is_reversed(*modes.means)].tolist())
        if all(
            len(reversed_sites & other) < _DUPLICATE_OVERLAP * len(reversed_sites | other)
            for _, other in unique
        ):
            unique.append((modes, reversed_sites))
    return [modes for modes, _ in unique]
