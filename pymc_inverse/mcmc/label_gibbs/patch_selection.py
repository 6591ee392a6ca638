"""Selects the patches that jumps rotate. The selection never depends on the chain's state."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.mcmc.label_gibbs.field import Field, FieldState, Sites, jit
from pymc_inverse.mcmc.label_gibbs.patch_jump import Workspace, jump_patch
from pymc_inverse.runtime.intrinsics import check_signals

# The probability that a jump rotates a patch by pi. Otherwise the angle is uniform.
_REVERSAL_PROBABILITY = 0.6


class Graph(NamedTuple):
    """Site i's neighbours are ``neighbours[starts[i]:starts[i + 1]]``."""

    starts: np.ndarray
    neighbours: np.ndarray


@jit
def jump_patches(
    field: Field,
    sites: Sites,
    state: FieldState,
    workspace: Workspace,
    graph: Graph,
    selection_weights: np.ndarray,
    centres: np.ndarray,
    sizes: np.ndarray,
    delayed_rejection: bool,
    rng: np.random.Generator,
) -> int:
    """Propose a jump for each of `centres` and `sizes`; return the number accepted.

    With `delayed_rejection`, a rejection is followed by a proposal for the patch's inner half.
    """
    accepted = 0
    for index in range(len(centres)):
        patch = grow_patch(
            graph, selection_weights, centres[index], sizes[index], workspace.patch_indices, rng
        )
        inner = _sort_sites(patch[: len(patch) // 2 * delayed_rejection])
        angle = np.pi if rng.random() < _REVERSAL_PROBABILITY else np.pi * (2 * rng.random() - 1)
        stage = jump_patch(field, sites, state, workspace, _sort_sites(patch), inner, angle, rng)
        accepted += stage > 0
        check_signals()
    return accepted


@jit
def grow_patch(
    graph: Graph,
    selection_weights: np.ndarray,
    centre: int,
    size: int,
    patch_indices: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Grow a patch from its centre, adding neighbours at the rates `selection_weights`."""
    queue = [(0.0, centre)]
    patch, count = np.empty(size, np.int64), 0
    patch_indices[centre] = 0
    while queue and count < size:
        first = 0
        for index in range(len(queue)):
            if queue[index][0] < queue[first][0]:
                first = index
        time, site = queue[first]
        queue[first] = queue[-1]
        queue.pop()
        patch[count], count = site, count + 1
        for other in graph.neighbours[graph.starts[site] : graph.starts[site + 1]]:
            if patch_indices[other] < 0:
                patch_indices[other] = 0
                queue.append((time + rng.standard_exponential() / selection_weights[other], other))
    for site in patch[:count]:
        patch_indices[site] = -1
    for _, site in queue:
        patch_indices[site] = -1
    return patch[:count]


@jit
def _sort_sites(sites: np.ndarray) -> np.ndarray:
    """Sort a short list by insertion: NumPy's sort takes seconds to compile."""
    result = sites.copy()
    for i in range(1, len(result)):
        while i and result[i - 1] > result[i]:
            result[i - 1], result[i] = result[i], result[i - 1]
            i -= 1
    return result
