"""Matérn kernels on a line as linear recurrences: exact and O(n) at any spacing.

A Matérn field of smoothness p - 1/2 is white noise passed through p equal first-order filters.
With the filters' outputs as the state, the transitions and their noise have closed forms that
lose no digits when the step is far below the length scale.

References
----------
Hartikainen and Särkkä (2010). Kalman filtering and smoothing solutions to temporal Gaussian
process regression models. IEEE Workshop on Machine Learning for Signal Processing, 379-384.
"""

from functools import reduce
from math import factorial, prod

import numpy as np
import pytensor.tensor as pt
import scipy.special
from numba import njit
from pytensor.tensor import TensorVariable

from pymc_inverse.ops.recurrence import Recurrence
from pymc_inverse.priors.covariance import (
    MATERN,
    Kernel,
    evaluate_constant,
    get_length_scales,
    is_fixed,
)
from pymc_inverse.priors.factor import Factor
from pymc_inverse.priors.points import Points

#: A step after which the state is independent of its past, in units of the filters' decay length.
_DECORRELATION_STEP = 100.0


def build_markov_factor(cov: Kernel, points: Points, batch: int, budget: float) -> Factor | None:
    """Use one latent per point if the length scale is fixed, and otherwise one per filter."""
    if type(cov) not in MATERN or points.ndim != 1 or len(points.axes[0].nodes) < 2:
        return None
    axis = points.axes[0]
    smoothness, ls_factor = MATERN[type(cov)]
    order, n = int(smoothness + 0.5), len(axis.nodes)
    gaps = np.array([axis.spacing]) if axis.spacing else np.diff(axis.nodes)
    steps = gaps * np.sqrt(2 * smoothness) / (ls_factor * get_length_scales(cov)[0])
    fixed = is_fixed(steps)
    work = 500 + batch * n * (3.0 + order**2) * (1 if fixed else 3)
    work += 0 if fixed else 100.0 * order * len(gaps)
    if work >= budget:
        return None
    transitions, noise = _build_transitions(steps, order), _build_noise_root(steps, order)
    long_step = pt.as_tensor([_DECORRELATION_STEP], dtype="float64")
    start = evaluate_constant(_build_noise_root(long_step, order))
    if fixed:
        transitions = evaluate_constant(transitions)
        shape = (order, order, n - 1)
        roots = np.concatenate([start, np.broadcast_to(evaluate_constant(noise), shape)], axis=2)
        gains = roots[0] if order == 1 else _compute_gains(transitions, roots)

    def apply(white: TensorVariable) -> TensorVariable:
        rows = prod(white.type.shape[:-1])
        if fixed:
            forcing = gains * white.reshape((rows, 1, n))
        else:
            shocks = white.reshape((rows, 1, order, n))
            mixed = [start * shocks[..., :1], noise * shocks[..., 1:]]
            forcing = pt.concatenate([part.sum(2) for part in mixed], axis=2)
        field = Recurrence(order)(transitions, forcing)[:, 0]
        return axis.reorder_nodes(field.reshape((*white.type.shape[:-1], n)))

    return Factor("markov", n if fixed else order * n, work, apply)


def _build_transitions(steps: TensorVariable, order: int) -> TensorVariable:
    """Return exp(-step) step^k / k! on the k-th superdiagonal."""
    terms = [np.eye(order, k=lag)[..., None] / factorial(lag) for lag in range(order)]
    return pt.exp(-steps) * reduce(lambda total, term: total * steps + term, terms[::-1])


def _build_noise_root(steps: TensorVariable, order: int) -> TensorVariable:
    """Return the Cholesky factor of the noise in each step, for a field of unit variance."""
    depth = np.arange(order)[::-1]
    power = np.add.outer(depth, depth)
    stationary = scipy.special.comb(power, depth) / 2.0**power
    fraction = pt.gammainc(np.arange(1.0, 2 * order)[:, None], 2 * steps)
    schur = (stationary / stationary[0, 0])[..., None] * fraction[power]
    columns = []
    for j, lower in enumerate(np.tri(order).T):
        columns.append(lower[:, None] * schur[:, j] / pt.sqrt(schur[j, j]))
        schur = schur - columns[-1][:, None] * columns[-1]
    return pt.stack(columns, axis=1)


@njit(cache=True)
def _compute_gains(transitions: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Run a square-root Kalman filter that observes the field without noise.

    Its innovations are one standard normal per point, and give the field the same distribution as
    the `order` shocks that they replace.
    """
    order, _, n = roots.shape
    gains = np.empty((order, n))
    # The first columns are a root of the covariance of the state, given the field so far.
    state_root = np.zeros((order, 2 * order))
    for k in range(n):
        step = max(min(k, transitions.shape[2]) - 1, 0)
        for i in range(order):
            for column in range(order):
                total = 0.0
                for j in range(i, order):
                    total += transitions[i, j, step] * state_root[j, column]
                state_root[i, column] = total
                state_root[i, order + column] = roots[i, column, k]
        for i in range(order):
            for column in range(i + 1, 2 * order):
                norm = np.sqrt(state_root[i, i] ** 2 + state_root[i, column] ** 2)
                if norm > 0:
                    cos, sin = state_root[i, i] / norm, state_root[i, column] / norm
                    for j in range(i, order):
                        left, right = state_root[j, i], state_root[j, column]
                        state_root[j, i] = cos * left + sin * right
                        state_root[j, column] = cos * right - sin * left
        for i in range(order):
            gains[i, k] = state_root[i, 0]
            state_root[i, 0] = 0.0
    return gains
