"""The transition of `LabelGibbs`: its sweeps and jumps, and how often each site gets them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_inverse.gaussian.vecchia import Vecchia
from pymc_inverse.mcmc.label_gibbs.cluster_jump import reflect_clusters
from pymc_inverse.mcmc.label_gibbs.field import (
    FieldState,
    SiteLikelihood,
    X,
    Y,
    build_field,
    evaluate_sites,
    smooth_mixtures,
)
from pymc_inverse.mcmc.label_gibbs.message_passing import compile_search
from pymc_inverse.mcmc.label_gibbs.patch_jump import Workspace, jump_patch
from pymc_inverse.mcmc.label_gibbs.patch_selection import Graph, jump_patches
from pymc_inverse.mcmc.label_gibbs.region_jump import RegionModes, jump_region
from pymc_inverse.mcmc.label_gibbs.sweeps import overrelax_sites, random_walk_sites, resample_labels

_ANNEALING_TEMPERATURES = np.append(np.geomspace(3, 1, 15), np.ones(5))
_NO_SITES = np.empty(0, np.int64)
_MAX_PATCH_SIZE = 64
_MAX_COMPONENT_SIZE = 4000
_SMOOTHING_ANGLE = 0.25
# Sites whose direction disagreement exceeds this get extra sweeps.
_HIGH_DISAGREEMENT = 0.1
_MIN_SELECTION_WEIGHT = 0.002
# The maximum cost of a round's region jumps, in updates: per site, and a constant.
_REGION_BUDGET = 10, 10_000


class TransitionInfo(NamedTuple):
    """The numbers of site updates and of jumps in one draw, proposed and accepted."""

    proposed_updates: int
    accepted_updates: int
    proposed_jumps: int
    accepted_jumps: int


class LabelGibbsTransition:
    """The kernels, and the data that all chains share.

    A chain is a `FieldState` and each site's direction *disagreement*: the mean, over tuning, of
    one minus the cosine of the largest angle to a neighbour. It is high at fronts and where the
    direction is uncertain, which is where the posterior is multimodal.
    """

    def __init__(
        self,
        prior: Vecchia,
        likelihood: SiteLikelihood,
        jump_rate: float = 1.0,
        delayed_rejection: bool = True,
    ) -> None:
        self.prior, self.jump_rate, self.delayed_rejection = prior, jump_rate, delayed_rejection
        self.field, self.sites = build_field(prior), likelihood.compile_sites()
        size, linked = len(prior.mean), prior.links >= 0
        pairs = (np.nonzero(linked)[0], prior.links[linked])
        links = sparse.csr_array((np.ones(linked.sum()), pairs), shape=(size, size))
        self.links = links = links + links.T + sparse.eye_array(size)
        self.graph = Graph(links.indptr.astype(np.int64), links.indices.astype(np.int64))
        n_components, component_indices = connected_components(links)
        components = (np.flatnonzero(component_indices == index) for index in range(n_components))
        self.components = [sites for sites in components if len(sites) <= _MAX_COMPONENT_SIZE]
        self.reflects_clusters = likelihood.symmetry is not None and bool(jump_rate)
        if self.reflects_clusters:  # which also reverse the connected components
            self.components = []
        # Ambiguities are rarely exactly opposite, so rotated vectors use smoothed mixtures.
        variance = _SMOOTHING_ANGLE**2 * (self.sites.mixtures[..., [X, Y]] ** 2).sum(axis=-1)
        smoothed_mixtures = smooth_mixtures(self.sites.mixtures, variance)
        self.workspace = Workspace(smoothed_mixtures, np.full(size, -1))
        self._offsets = np.zeros((size, 2))
        self.all_sites, self._weights = np.arange(size), np.empty(self.sites.mixtures.shape[1])

    def compile_kernels(self, search: bool) -> None:
        """Load every kernel, by calling it on a minimal input."""
        rng, state = np.random.default_rng(0), self.build_state(self.prior.mean)
        self.sweep(state, _NO_SITES, rng)
        self._jump_patches(state, np.full(1, 1e-300), rng)
        self._reverse_patch(state, np.arange(1), rng)
        if self.reflects_clusters:
            self.reflect_clusters(state, rng)
        elif search:
            compile_search()
            self.jump_region(state, RegionModes(_NO_SITES, np.empty((2, 0, 2))), rng)

    def build_state(self, values: np.ndarray) -> FieldState:
        """Return the state at a field."""
        values = np.array(values, dtype=float, order="C")
        return FieldState(values, values - self.field.mean, evaluate_sites(self.sites, values))

    def anneal(self, values: np.ndarray, rng: np.random.Generator) -> FieldState:
        """Return the state after a short annealing from a field."""
        state, kernels = self.build_state(values), (resample_labels, random_walk_sites)
        for temperature in _ANNEALING_TEMPERATURES:
            self.sweep(state, self.all_sites, rng, temperature, kernels)
            if self.reflects_clusters:
                self.reflect_clusters(state, rng)
        # The search's simpler prior may have chosen the wrong sign for a connected component.
        for component in self.components * bool(self.jump_rate):
            self._reverse_patch(state, component, rng)
        return state

    def compute_disagreement(self, state: FieldState) -> np.ndarray:
        """Return each site's direction disagreement in one state."""
        angles, (starts, neighbours) = np.arctan2(*state.values.T), self.graph
        differences = np.repeat(angles, np.diff(starts)) - angles[neighbours]
        return 1 - np.minimum.reduceat(np.cos(differences), starts[:-1])

    def sweep(
        self,
        state: FieldState,
        indices: np.ndarray,
        rng: np.random.Generator,
        temperature: float = 1.0,
        kernels: tuple = (resample_labels, random_walk_sites, overrelax_sites),
    ) -> np.ndarray:
        """Run each kernel over `indices`; return the numbers of updates, proposed and accepted."""
        arguments = (self.field, self.sites, state, indices, float(temperature), self._weights, rng)
        return np.array([len(kernels) * len(indices), sum(run(*arguments) for run in kernels)])

    def reflect_clusters(
        self, state: FieldState, rng: np.random.Generator, is_greedy: bool = False
    ) -> np.ndarray:
        """Run one multilevel sweep; return the numbers of clusters updated and reflected."""
        return np.array(reflect_clusters(self.field, self.sites, state, is_greedy, rng))

    def jump_region(
        self, state: FieldState, modes: RegionModes, rng: np.random.Generator
    ) -> tuple[bool, float]:
        """Propose a region's other mode; return whether it was accepted, and the log ratio."""
        target = (self.field, self.sites, state, self._offsets)
        return jump_region(*target, modes, _compute_path_length(modes), rng)

    def draw(
        self,
        state: FieldState,
        disagreement: np.ndarray,
        regions: Sequence[RegionModes],
        rng: np.random.Generator,
        round_count: int = 1,
    ) -> TransitionInfo:
        """Advance by one stored draw."""
        extra_sites = np.tile(np.flatnonzero(disagreement > _HIGH_DISAGREEMENT), 5)
        weights = disagreement + _MIN_SELECTION_WEIGHT
        sweeps, jumps = np.zeros(2, int), np.zeros(2, int)
        for _ in range(round_count):
            if self.jump_rate:
                jumps += self._jump_patches(state, weights, rng) + self._jump_components(state, rng)
                jumps += self._jump_regions(state, regions, rng)
            if self.reflects_clusters:
                jumps += self.reflect_clusters(state, rng)
            sweeps += self.sweep(state, extra_sites, rng, kernels=(resample_labels,))
            sweeps += self.sweep(state, self.all_sites, rng)
        return TransitionInfo(*sweeps.tolist(), *jumps.tolist())

    def _jump_patches(
        self, state: FieldState, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        # A small disagreement is only the variation within one mode.
        rates = np.cumsum(_MIN_SELECTION_WEIGHT + weights**2 / (weights + _HIGH_DISAGREEMENT))
        count = rng.poisson(self.jump_rate * 0.5 * rates[-1])
        centres = np.searchsorted(rates, rng.uniform(0, rates[-1], count))
        # A size's probability falls as its square, so each octave of sizes has about equal cost.
        sizes = (1 / rng.uniform(1 / _MAX_PATCH_SIZE, 1 / 2, count)).astype(np.int64)
        target = (self.field, self.sites, state, self.workspace, self.graph)
        accepted = jump_patches(*target, weights, centres, sizes, self.delayed_rejection, rng)
        return np.array([count, accepted])

    def _reverse_patch(self, state: FieldState, patch: np.ndarray, rng: np.random.Generator) -> int:
        target = (self.field, self.sites, state, self.workspace)
        return jump_patch(*target, patch, _NO_SITES, np.pi, rng)

    def _jump_components(self, state: FieldState, rng: np.random.Generator) -> np.ndarray:
        """Propose to reverse connected components; large ones rarely, as region jumps do that."""
        counts = np.zeros(2, int)
        for component in self.components:
            for _ in range(rng.poisson(self.jump_rate * min(2, (50 / len(component)) ** 3))):
                counts += [1, self._reverse_patch(state, component, rng)]
        return counts

    def _jump_regions(
        self, state: FieldState, regions: Sequence[RegionModes], rng: np.random.Generator
    ) -> np.ndarray:
        """Propose each region about once, or less often if that exceeds `_REGION_BUDGET`."""
        cost = sum(2 * _compute_path_length(modes) * len(modes.region) for modes in regions)
        budget = _REGION_BUDGET[0] * len(state.values) + _REGION_BUDGET[1]
        counts = rng.poisson(self.jump_rate * budget / max(budget, cost), len(regions))
        proposed = np.repeat(np.arange(len(regions)), counts).tolist()
        accepted = sum(self.jump_region(state, regions[k], rng)[0] for k in proposed)
        return np.array([len(proposed), accepted])


def _compute_path_length(modes: RegionModes) -> int:
    """Return a path's length. The log ratio's variance grows as the region's size over this."""
    return int(np.clip(len(modes.region) // 2, 20, 80))
