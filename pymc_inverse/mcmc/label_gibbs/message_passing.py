"""Optimizes the labels of all sites jointly, to initialize a chain.

Single-site annealing converges to local modes with domain boundaries. Sequential tree-reweighted
message passing (TRW-S, Kolmogorov 2006) compares entire regions in linear time. It needs a pairwise
prior, so it uses the distribution of the differences between neighbours.
"""

import numpy as np
from scipy.special import logsumexp

from pymc_inverse.gaussian.vecchia import Vecchia
from pymc_inverse.mcmc.label_gibbs.field import (
    LOG_AMPLITUDE,
    XX,
    XY,
    YY,
    X,
    Y,
    jit,
    smooth_mixtures,
)

_N_PASSES, _N_LATER_PASSES = 60, 20
# Each site has four links, whose differences are correlated, so each is downweighted.
_LINK_WEIGHT = 0.4
_DEGREES_OF_FREEDOM = 4.0
_JITTER = 0.3


class LabelSearch:
    """Each run starts from the messages of the one before, so later runs need fewer passes."""

    def __init__(self, prior: Vecchia, mixtures: np.ndarray) -> None:
        self.means, linked = mixtures[..., [X, Y]], prior.links >= 0
        self.costs = _compute_site_costs(prior, mixtures)
        later, self.earlier = np.nonzero(linked)[0], prior.links[linked]
        distances = np.zeros((len(later), *self.costs.shape[1:] * 2), np.float32)
        for part in (self.means - prior.mean[:, None]).astype(np.float32).transpose(2, 0, 1):
            distances += (part[self.earlier, :, None] - part[later, None, :]) ** 2
        distances /= _DEGREES_OF_FREEDOM * 2 * prior.increments[linked][:, None, None]
        self.pairs = np.log1p(distances, out=distances)
        self.pairs *= _LINK_WEIGHT * (_DEGREES_OF_FREEDOM / 2 + 1)
        owners = np.concatenate([later, self.earlier])
        self.ends = np.argsort(owners, kind="stable")
        self.starts = np.searchsorted(owners[self.ends], np.arange(len(self.costs) + 1))
        self.messages = np.zeros((len(owners), self.costs.shape[1]))

    def run(self, rng: np.random.Generator, penalty: np.ndarray | None = None) -> np.ndarray:
        """Return the means of the labels found. Random costs make each run different.

        A label also costs the product of its direction with its site's vector in `penalty`, which
        finds the regions that cost least to reverse (Batra et al. 2012).
        """
        costs = self.costs - _JITTER * rng.gumbel(size=self.costs.shape)
        if penalty is not None:
            costs += np.einsum("nka,na->nk", normalize_vectors(self.means), penalty)
        n_passes = _N_PASSES if penalty is None else _N_LATER_PASSES
        graph = (self.pairs, self.starts, self.ends, self.earlier)
        labels = _pass_messages(costs, *graph, self.messages, n_passes)
        return self.means[np.arange(len(labels)), labels]


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return unit vectors, or zero for zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def compile_search() -> None:
    """Load the search's kernel."""
    no_indices, table = np.empty(0, np.int64), np.empty((0, 1))
    pairs = np.empty((0, 1, 1), np.float32)
    _pass_messages(table, pairs, no_indices, no_indices, no_indices, table, 0)


def _compute_site_costs(prior: Vecchia, mixtures: np.ndarray) -> np.ndarray:
    means, linked = mixtures[..., [X, Y]], prior.links >= 0
    roughness = np.median(prior.increments[linked]) if linked.any() else prior.variances.mean()
    # Smoothing gives a mode the same cost whether one component or two represent it.
    smoothed = smooth_mixtures(mixtures, roughness / 2)[:, None]
    dx, dy = (means[:, :, None, axis] - smoothed[..., X + axis] for axis in range(2))
    forms = smoothed[..., XX] * dx**2 + 2 * smoothed[..., XY] * dx * dy + smoothed[..., YY] * dy**2
    costs = -logsumexp(smoothed[..., LOG_AMPLITUDE] - forms / 2, axis=-1)

    departures = means - prior.mean[:, None]
    # The penalty on the departure is divided among the sites within one correlation length.
    weight = min(1.0, roughness / prior.variances.mean() / 2)
    squares = (departures**2).sum(axis=-1) / prior.variances[:, None]
    return costs + weight * (_DEGREES_OF_FREEDOM / 2 + 1) * np.log1p(squares / _DEGREES_OF_FREEDOM)


@jit
def _pass_messages(
    costs: np.ndarray,
    pairs: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    earlier: np.ndarray,
    messages: np.ndarray,
    n_passes: int,
) -> np.ndarray:
    """Minimise the sum of sites' and links' costs.

    Link e has ``pairs[e, earlier label, later label]``. Its later end is numbered e, and its
    earlier end e plus the number of links. Site i owns ``ends[starts[i]:starts[i + 1]]``.
    """
    (size, n_labels), n_links = costs.shape, len(pairs)
    belief, outgoing = np.empty(n_labels), np.empty(n_labels)
    for iteration in range(2 * n_passes):
        forward = iteration % 2 == 0
        for step in range(size):
            site = step if forward else size - 1 - step
            n_incoming, n_ends = 0, starts[site + 1] - starts[site]
            for k in range(n_labels):
                belief[k] = costs[site, k]
            for index in range(starts[site], starts[site + 1]):
                n_incoming += ends[index] < n_links
                for k in range(n_labels):
                    belief[k] += messages[ends[index], k]
            weight = 1 / max(n_incoming, n_ends - n_incoming, 1)
            for index in range(starts[site], starts[site + 1]):
                end = ends[index]
                if (end >= n_links) != forward:
                    continue
                link, other, min_cost = end % n_links, (end + n_links) % (2 * n_links), np.inf
                for k in range(n_labels):
                    outgoing[k] = weight * belief[k] - messages[end, k]
                for j in range(n_labels):
                    message = np.inf
                    for k in range(n_labels):
                        pair = pairs[link, k, j] if forward else pairs[link, j, k]
                        message = min(message, outgoing[k] + pair)
                    messages[other, j], min_cost = message, min(min_cost, message)
                for j in range(n_labels):
                    messages[other, j] -= min_cost
    labels = np.zeros(size, np.int64)
    for site in range(size):
        min_cost = np.inf
        for k in range(n_labels):
            cost = costs[site, k]
            for index in range(starts[site], starts[site + 1]):
                end = ends[index]
                cost += pairs[end, labels[earlier[end]], k] if end < n_links else messages[end, k]
            if cost < min_cost:
                labels[site], min_cost = k, cost
    return labels
