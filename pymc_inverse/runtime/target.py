"""The compiled log density that kernels evaluate, and the state of a chain."""

from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.runtime import numba_cache  # noqa: F401
from pymc_inverse.runtime.intrinsics import call_address, check_signals
from pymc_inverse.runtime.state import register_tuple

EVALUATIONS, FAILURES, THREAD_STATUS = 0, 1, 2
# Only the main thread receives Ctrl-C. It stops a worker thread by setting its status to CANCELLED.
MAIN_THREAD, WORKER_THREAD, CANCELLED = 0, 1, 2
LOG_DENSITY, LOG_LIKELIHOOD = 0, 1


class CompiledFunction(NamedTuple):
    """A compiled function of a flat vector, which returns two scalars and may fill a vector."""

    address: int
    table: int  # the address of its table of constants


class Target(NamedTuple):
    """The density prior x likelihood^inverse_temperature, with counts of its evaluations."""

    function: CompiledFunction  # returns log prior and log likelihood; may fill the gradient
    inverse_temperature: float
    counts: np.ndarray  # indexed by EVALUATIONS, FAILURES and THREAD_STATUS
    last_failure: np.ndarray  # the last point at which the evaluation failed


@register_tuple
class State(NamedTuple):
    """The current point of a chain. Kernels update it in place."""

    position: np.ndarray
    gradient: np.ndarray  # of the log density; kept up to date only by kernels that use it
    values: np.ndarray  # indexed by LOG_DENSITY and LOG_LIKELIHOOD

    @property
    def log_density(self) -> float:
        """The log density at `position`. Numba code cannot use a property, and indexes `values`."""
        return self.values[LOG_DENSITY]  # type: ignore[no-any-return]


@njit(cache=True)
def call_function(
    function: CompiledFunction, x: np.ndarray, out: np.ndarray, inverse_temperature: float
) -> tuple[float, float]:
    """Call a compiled function on contiguous arrays of the sizes that it was compiled for."""
    return call_address(
        function.address, x.ctypes.data, out.ctypes.data, function.table, inverse_temperature
    )


@njit(cache=True)
def evaluate_target(target: Target, x: np.ndarray, gradient: np.ndarray) -> tuple[float, float]:
    """Return the log density and log likelihood. A failure is counted, and has density zero."""
    if target.counts[THREAD_STATUS] == MAIN_THREAD:
        check_signals()
    elif target.counts[THREAD_STATUS] == CANCELLED:
        raise CancelledError("The chain was cancelled.")
    log_prior, log_likelihood = call_function(
        target.function, x, gradient, target.inverse_temperature
    )
    target.counts[EVALUATIONS] += 1
    if log_prior == -np.inf or (log_likelihood == -np.inf and log_prior < np.inf):
        return -np.inf, -np.inf
    if not log_prior + log_likelihood < np.inf:
        target.counts[FAILURES] += 1
        for i in range(len(x)):
            target.last_failure[i] = x[i]
        return -np.inf, -np.inf
    return log_prior + target.inverse_temperature * log_likelihood, log_likelihood


@njit(cache=True, nogil=True)
def evaluate_rows(target: Target, points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the log density of each row, filling `gradients` if the target gives them."""
    log_densities = np.empty(len(points))
    for i in range(len(points)):
        log_densities[i] = evaluate_target(target, points[i], gradients[i])[0]
    return log_densities


@njit(cache=True, nogil=True)
def call_on_rows(
    function: CompiledFunction, points: np.ndarray, out: np.ndarray, is_interruptible: bool
) -> np.ndarray:
    """Fill each row of `out` from the same row of `points`, and return the first scalars."""
    scalars = np.empty(len(points))
    for i in range(len(points)):
        if is_interruptible:
            check_signals()
        scalars[i] = call_function(function, points[i], out[i], 1.0)[0]
    return scalars


@njit(cache=True)
def compute_acceptance(log_ratio: float) -> float:
    """Return the Metropolis-Hastings acceptance probability min(1, ratio); zero for NaN."""
    if log_ratio >= 0:
        return 1.0
    return np.exp(log_ratio) if log_ratio < 0 else 0.0


@njit(cache=True)
def set_position(
    state: State, position: np.ndarray, log_density: float, log_likelihood: float
) -> None:
    """Move `state` to `position`, which has the given log density and log likelihood."""
    for i in range(len(position)):
        state.position[i] = position[i]
    state.values[LOG_DENSITY] = log_density
    state.values[LOG_LIKELIHOOD] = log_likelihood


def evaluate_state(target: Target, position: np.ndarray) -> State:
    """Evaluate the target and return a new state."""
    position = np.array(position, dtype=float)
    gradient = np.zeros_like(position)
    return State(position, gradient, np.array(evaluate_target(target, position, gradient)))


def create_target(function: CompiledFunction, size: int) -> Target:
    """Return an untempered target whose counts are zero."""
    return Target(function, 1.0, np.zeros(3, dtype=np.int64), np.zeros(size))
