"""Selects a transport map by its density at held-out tuning draws, and draws from it."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.mcmc.transport.fit import fit_map, order_by_normality, order_by_variance
from pymc_inverse.mcmc.transport.triangular import (
    TransportMap,
    compute_log_density,
    is_affine,
    unwhiten_point,
)
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from pymc_inverse.runtime.target import State, Target, evaluate_state

MAX_MAP_SIZE = 32

_MIN_MOVES, _MIN_MOVES_PER_UNKNOWN, _MAX_DRAWS = 40, 8, 2400
_BLOCK_COUNT, _HOLD_OUT_PERIOD = 20, 5  # one in 5 of 20 consecutive blocks is held out
# Gains are in mean log density, which estimates the decrease in Kullback-Leibler divergence.
_MIN_FIRST_GAIN, _CONVERGED_GAIN = 0.03, 0.15
_MAX_DEFICIT = 30.0  # limits the influence of one draw, as a log density below the median
# A short chain in a curved ridge has not left the part that a Gaussian fits, so shows no gain.
_CONVERGED_COUNT, _CONVERGED_ESS = 1000, 100.0
_START_CANDIDATE_COUNT = 5


class MapUpdate(NamedTuple):
    """The result of `train_map`."""

    transport: TransportMap | None  # None if the current map is better
    is_converged: bool  # whether more draws are unlikely to improve the map


def train_map(current: TransportMap, positions: np.ndarray, prior_scale: np.ndarray) -> MapUpdate:
    """Fit maps to consecutive draws in two orders, and compare them with `current`."""
    positions = positions[:: 1 + len(positions) // _MAX_DRAWS]
    count, size = positions.shape
    is_held_out = np.arange(count) * _BLOCK_COUNT // max(count, 1) % _HOLD_OUT_PERIOD == 2
    training, validation = positions[~is_held_out], positions[is_held_out]
    move_counts = np.count_nonzero(np.diff(training, axis=0), axis=0)
    if move_counts.min() < max(_MIN_MOVES, _MIN_MOVES_PER_UNKNOWN * size):
        return MapUpdate(None, False)
    orders = [order_by_normality(training), order_by_variance(training, prior_scale)]
    maps = [fit_map(training, order) for order in np.unique(orders, axis=0)]
    log_densities = np.array([compute_log_density(x, validation) for x in [current, *maps]])
    floor = np.nanmax(np.median(log_densities, axis=1)) - _MAX_DEFICIT
    scores = np.fmax(log_densities, floor).mean(axis=1)
    best, gain = maps[np.argmax(scores[1:])], scores[1:].max() - scores[0]
    has_mixed = count >= _CONVERGED_COUNT and _estimate_min_ess(positions) > _CONVERGED_ESS
    # A fitted map has seen some of the held-out draws, so its score is optimistic.
    min_gain = _MIN_FIRST_GAIN if is_affine(current) else -_CONVERGED_GAIN
    return MapUpdate(best if gain > min_gain else None, bool(has_mixed and gain < _CONVERGED_GAIN))


def _estimate_min_ess(positions: np.ndarray) -> float:
    """Return the least ESS from batch means, in which a fast component cannot mask a slow one."""
    means = np.array([block.mean(axis=0) for block in np.array_split(positions, _BLOCK_COUNT)])
    return float(_BLOCK_COUNT * np.min(positions.var(axis=0) / means.var(axis=0, ddof=1)))


def draw_typical_state(
    target: Target, transport: TransportMap, default: State, rng: np.random.Generator
) -> State:
    """Return the state at a draw from the map, or `default` if a few draws all have zero density.

    The draw of median importance weight is selected, which excludes errors of extrapolation.
    """
    white = rng.standard_normal((_START_CANDIDATE_COUNT, len(transport.order)))
    points = np.array([unwhiten_point(transport, row) for row in white])
    log_weights = evaluate_log_densities(target, points) - compute_log_density(transport, points)
    if not (finite_count := np.isfinite(log_weights).sum()):
        return default
    return evaluate_state(target, points[np.argsort(-log_weights)[finite_count // 2]])
