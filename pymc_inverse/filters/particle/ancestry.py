"""The effective number of ancestors, and pruning of the particles' genealogy."""

import numpy as np

from pymc_inverse.filters.base import FilterState
from pymc_inverse.smc.weights import Weights

_PRUNING_INTERVAL = 4


def count_effective_ancestors(ancestors: np.ndarray) -> float:
    """Return the number of equally common ancestors that would give the same variance."""
    return float(len(ancestors) ** 2 / np.sum(np.bincount(ancestors) ** 2.0))


def prune_history(filter_states: list[FilterState], max_count: int, sample_interval: int) -> None:
    """Drop particles without descendants, in place, from populations larger than `max_count`.

    Every `sample_interval`-th filter state also keeps a sample of `max_count` draws, which its
    weights describe. Older filter states are visited at geometrically spaced times, since their
    lineages coalesce slowly.
    """
    count = len(filter_states)
    if count % _PRUNING_INTERVAL:
        return
    for time in range(count - 2, max(count - 2 - 2 * (count & -count), 0), -1):
        state, child = filter_states[time], filter_states[time + 1]
        if len(state["states"]) <= max_count:
            continue
        copies = np.zeros(len(state["states"]))
        if time % sample_interval == 0:
            weights = Weights(state["log_weights"])
            np.add.at(copies, weights.resample(np.random.default_rng(time), max_count), 1)
        is_kept, parents = copies > 0, _get_parents(child)
        is_kept[parents] = True
        with np.errstate(divide="ignore"):
            log_weights = np.log(copies[is_kept])
        filter_states[time] = {
            "states": state["states"][is_kept],
            "parents": _get_parents(state)[is_kept],
            "log_weights": log_weights,
        }
        filter_states[time + 1] = child | {"parents": (np.cumsum(is_kept) - 1)[parents]}


def _get_parents(state: FilterState) -> np.ndarray:
    parents = state["parents"]
    return np.arange(len(state["states"])) if parents is None else np.asarray(parents)
