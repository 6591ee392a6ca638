"""A compiled density that averages another over repeated calls, for a stochastic solver."""

from functools import cache
from typing import Any

import numpy as np
from numba import carray, njit

from pymc_inverse.runtime import numba_cache  # noqa: F401
from pymc_inverse.runtime.intrinsics import SIGNATURE, as_pointer, call_address, get_address
from pymc_inverse.runtime.target import EVALUATIONS, CompiledFunction, Target


class AveragedTarget:
    """Holds `target`, whose density is the mean of `repeat_count` calls of a given one.

    It is an unbiased estimate of the expected density, in which a failed solve counts as zero.
    Every solve is counted in the target's record. `target` is valid while this object lives.
    """

    def __init__(self, target: Target, repeat_count: int) -> None:
        entries = [*target.function, repeat_count, target.counts.ctypes.data]
        self._table = np.array(entries, dtype=np.int64)
        function = CompiledFunction(get_address(_compile_average()), self._table.ctypes.data)
        self.target = target._replace(function=function)


def _evaluate_average(
    x: int, out: int, table_address: int, inverse_temperature: float
) -> tuple[float, float]:
    table = carray(as_pointer(table_address), (4,), np.int64)
    counts = carray(as_pointer(table[3]), (2,), np.int64)
    valid_log_prior, log_sum, is_failure = 0.0, -np.inf, True
    for index in range(table[2]):
        log_prior, log_likelihood = call_address(table[0], x, out, table[1], inverse_temperature)
        counts[EVALUATIONS] += index > 0
        is_failure &= log_prior != -np.inf and not log_prior + log_likelihood < np.inf
        if np.isfinite(log_prior + log_likelihood):
            valid_log_prior = log_prior
            log_sum = np.logaddexp(log_sum, log_prior + log_likelihood)
    if is_failure:
        return np.nan, np.nan
    return valid_log_prior, log_sum - np.log(table[2]) - valid_log_prior


@cache
def _compile_average() -> Any:
    return njit(SIGNATURE, cache=True, no_cfunc_wrapper=True)(_evaluate_average)
