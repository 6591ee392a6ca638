"""Reflects clusters of every size, when each site's likelihood is symmetric up to a linear term.

Given each vector up to its reflection about its site's centre, the signs follow an Ising model.
A multilevel sweep draws each cluster's sign from its conditional distribution, merges strongly
coupled clusters, and repeats until only the connected components remain. Merging depends on the
magnitudes of the couplings, which no later reflection changes, so each level is a Gibbs update.
Couplings are summed before they are compared, so the weakest boundaries are merged last although
the precision has entries of both signs.
"""

from typing import NamedTuple

import numpy as np

from pymc_inverse.mcmc.label_gibbs.field import (
    Field,
    FieldState,
    Sites,
    compute_prior_gradient,
    jit,
    jit_no_allocation,
    set_site,
)

# A cluster joins its strongest neighbour only if that coupling is at least a random fraction, in
# this range, of the neighbour's own strongest.
_MIN_MERGE_RATIO, _MAX_MERGE_RATIO = 0.3, 0.8


class IsingModel(NamedTuple):
    """The log density ``Σ biases s + Σ couplings s s' / 2`` of the clusters' signs s.

    `starts`, `columns` and `couplings` are a symmetric CSR matrix without a diagonal. `sizes`
    counts the sites of each cluster.
    """

    starts: np.ndarray
    columns: np.ndarray
    couplings: np.ndarray
    biases: np.ndarray
    sizes: np.ndarray


@jit
def reflect_clusters(
    field: Field, sites: Sites, state: FieldState, is_greedy: bool, rng: np.random.Generator
) -> tuple[int, int]:
    """Run one multilevel sweep, which evaluates no likelihood.

    With `is_greedy`, each cluster instead takes the sign that agrees with the one that it joins.
    That is no Markov kernel: it finds a start without needless boundaries between opposite signs.

    Returns the number of clusters of two or more sites that were updated, and of those reflected.
    """
    symmetry, site_count = sites.symmetry, len(state.values)
    model = _build_ising_model(field, symmetry, state)
    site_signs, clusters = np.ones(site_count), np.arange(site_count)
    update_count = reflection_count = 0
    while True:
        parents, parent_count, signs = _match_clusters(model, rng)
        if not is_greedy:
            _draw_signs(model, signs, rng)
        for cluster in range(len(signs)):
            update_count += model.sizes[cluster] > 1
            reflection_count += model.sizes[cluster] > 1 and signs[cluster] < 0
        for site in range(site_count):
            site_signs[site] *= signs[clusters[site]]
            clusters[site] = parents[clusters[site]]
        if parent_count == len(signs):
            break
        model = _merge_clusters(model, signs, parents, parent_count)
    for site in range(site_count):
        if site_signs[site] < 0:
            x, y = symmetry[site, 0], symmetry[site, 1]
            dx, dy = state.values[site, 0] - x, state.values[site, 1] - y
            change = -2 * (symmetry[site, 2] * dx + symmetry[site, 3] * dy)
            set_site(field, state, site, x - dx, y - dy, state.log_likelihoods[site] + change)
    return update_count, reflection_count


@jit
def _build_ising_model(field: Field, symmetry: np.ndarray, state: FieldState) -> IsingModel:
    """Return the distribution of the sites' signs, where the current state has all signs 1."""
    site_count = len(symmetry)
    offsets, centre_departures = np.empty((site_count, 2)), np.empty((site_count, 2))
    for site in range(site_count):
        for axis in range(2):
            offsets[site, axis] = state.values[site, axis] - symmetry[site, axis]
            centre_departures[site, axis] = symmetry[site, axis] - field.mean[site, axis]
    starts, columns = np.zeros(site_count + 1, np.int64), np.empty(len(field.columns), np.int64)
    couplings, biases, count = np.empty(len(columns)), np.empty(site_count), 0
    for site in range(site_count):
        x, y = offsets[site, 0], offsets[site, 1]
        gradient_x, gradient_y = compute_prior_gradient(field, centre_departures, site)
        biases[site] = (symmetry[site, 2] + gradient_x) * x + (symmetry[site, 3] + gradient_y) * y
        for entry in range(field.starts[site], field.starts[site + 1]):
            other, blocks = np.int64(field.columns[entry]), field.blocks
            if other != site:
                along_x = x * blocks[entry, 0] + y * blocks[entry, 2]
                along_y = x * blocks[entry, 1] + y * blocks[entry, 3]
                couplings[count] = -along_x * offsets[other, 0] - along_y * offsets[other, 1]
                columns[count], count = other, count + 1
        starts[site + 1] = count
    return IsingModel(starts, columns, couplings, biases, np.ones(site_count))


@jit_no_allocation
def _draw_signs(model: IsingModel, signs: np.ndarray, rng: np.random.Generator) -> None:
    """Fill `signs` by one Gibbs sweep from the current state."""
    signs.fill(1.0)
    for cluster in range(len(signs)):
        local_bias = model.biases[cluster]
        for entry in range(model.starts[cluster], model.starts[cluster + 1]):
            local_bias += model.couplings[entry] * signs[model.columns[entry]]
        signs[cluster] = 1.0 if rng.random() * (1 + np.exp(-2 * local_bias)) < 1 else -1.0


@jit
def _match_clusters(
    model: IsingModel, rng: np.random.Generator
) -> tuple[np.ndarray, int, np.ndarray]:
    """Return each cluster's index at the next level, their number, and signs that align them."""
    cluster_count = len(model.sizes)
    # Dividing by the fourth roots of both sizes approximates the coupling per unit of boundary.
    scales, strengths = np.empty(cluster_count), np.zeros(cluster_count)
    partner_signs, signs = np.ones(cluster_count), np.ones(cluster_count)
    partners, order = np.arange(cluster_count), np.arange(cluster_count)
    for cluster in range(cluster_count):
        scales[cluster] = 1 / np.sqrt(np.sqrt(model.sizes[cluster]))
        index = int(rng.random() * (cluster + 1))
        order[cluster], order[index] = order[index], cluster
    for cluster in range(cluster_count):
        for entry in range(model.starts[cluster], model.starts[cluster + 1]):
            other = model.columns[entry]
            strength = abs(model.couplings[entry]) * scales[cluster] * scales[other]
            if strength > strengths[cluster]:
                strengths[cluster], partners[cluster] = strength, other
                partner_signs[cluster] = np.sign(model.couplings[entry])
    parents, parent_count = np.full(cluster_count, -1), 0
    for index in range(cluster_count):
        cluster = order[index]
        partner = partners[cluster]
        ratio = _MIN_MERGE_RATIO + (_MAX_MERGE_RATIO - _MIN_MERGE_RATIO) * rng.random()
        if parents[cluster] < 0 and strengths[cluster] >= ratio * strengths[partner]:
            if parents[partner] < 0:
                parents[partner], parent_count = parent_count, parent_count + 1
            parents[cluster] = parents[partner]
            signs[cluster] = partner_signs[cluster] * signs[partner]
    for cluster in range(cluster_count):
        if parents[cluster] < 0:
            parents[cluster], parent_count = parent_count, parent_count + 1
    return parents, parent_count, signs


@jit
def _merge_clusters(
    model: IsingModel, signs: np.ndarray, parents: np.ndarray, parent_count: int
) -> IsingModel:
    """Return the model of the merged clusters, whose members keep their relative `signs`."""
    first_member, next_member = np.full(parent_count, -1), np.empty(len(signs), np.int64)
    for cluster in range(len(signs)):
        next_member[cluster] = first_member[parents[cluster]]
        first_member[parents[cluster]] = cluster
    starts, columns = np.zeros(parent_count + 1, np.int64), np.empty(model.starts[-1], np.int64)
    couplings, entry_of_parent = np.empty(len(columns)), np.full(parent_count, -1)
    biases, sizes, count = np.zeros(parent_count), np.zeros(parent_count), 0
    for parent in range(parent_count):
        cluster = first_member[parent]
        while cluster >= 0:
            biases[parent] += model.biases[cluster] * signs[cluster]
            sizes[parent] += model.sizes[cluster]
            for entry in range(model.starts[cluster], model.starts[cluster + 1]):
                other = model.columns[entry]
                other_parent = parents[other]
                if other_parent == parent:
                    continue
                if entry_of_parent[other_parent] < starts[parent]:
                    entry_of_parent[other_parent] = count
                    columns[count], couplings[count], count = other_parent, 0.0, count + 1
                coupling = model.couplings[entry] * signs[cluster] * signs[other]
                couplings[entry_of_parent[other_parent]] += coupling
            cluster = next_member[cluster]
        starts[parent + 1] = count
    return IsingModel(starts, columns, couplings, biases, sizes)
