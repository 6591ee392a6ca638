"""Snapshots that let a particle filter repeat its latest updates with more particles.

An outlying observation selects the few particles in the forecast's tail. More noise at that update
cannot replace them, because a state reaches the tail over several updates.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pymc_inverse.filters.update_data import Inputs

_SNAPSHOT_INTERVAL = 4  # updates between snapshots; a repeat starts from the second latest
# An update is an outlier if its ESS is under both fractions: of `draws`, and of any recent ESS.
_MAX_ESS_FRACTION, _MAX_ESS_RATIO = 0.1, 0.5


class Snapshot(NamedTuple):
    """A weighted population, and the inputs of later updates. It is saved in field order."""

    states: np.ndarray
    log_weights: np.ndarray
    inputs: list[Inputs]
    min_ess: float


def extend_snapshots(
    snapshots: list[Snapshot], states: np.ndarray, log_weights: np.ndarray, inputs: Inputs
) -> list[Snapshot]:
    """Add an update that starts from `states` and has `inputs`. The oldest snapshot is first."""
    if not snapshots or len(snapshots[-1].inputs) == _SNAPSHOT_INTERVAL:
        snapshots = [*snapshots[-1:], Snapshot(states, log_weights, [], np.inf)]
    return [Snapshot(x.states, x.log_weights, [*x.inputs, inputs], x.min_ess) for x in snapshots]


def record_ess(snapshots: list[Snapshot], ess: float) -> list[Snapshot]:
    """Return the snapshots with the latest update's `ess` included in `min_ess`."""
    return [Snapshot(*x[:3], min(x.min_ess, ess)) for x in snapshots]


def is_ess_outlier(snapshot: Snapshot, ess: float, draws: int) -> bool:
    """Return whether `ess` is low, and the updates since `snapshot` had no such ESS."""
    max_ess, min_ess = _MAX_ESS_FRACTION * draws, snapshot.min_ess
    return bool(ess < max_ess < min_ess < np.inf and ess < _MAX_ESS_RATIO * min_ess)


def estimate_mean_error(states: np.ndarray, weights: np.ndarray, parents: np.ndarray) -> float:
    """Return the largest Monte Carlo error of a mean, in sds, clustered by parent."""
    is_used = weights > 0
    states, weights, parents = states[is_used], weights[is_used], parents[is_used]
    offsets = states - weights @ states
    sums = np.zeros((parents.max() + 1, states.shape[1]))
    np.add.at(sums, parents, weights[:, None] * offsets)
    return float(np.sqrt(np.max((sums**2).sum(axis=0) / (weights @ offsets**2 + 1e-300))))


def find_nearest_states(states: np.ndarray, weights: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the state of positive weight that is nearest to each query, in sds."""
    rows = np.flatnonzero(weights > 0)
    sds = states[rows].std(axis=0)
    sds[sds == 0] = 1.0
    return np.asarray(rows[KDTree(states[rows] / sds).query(queries / sds)[1]])
