"""Divides the rows of a batch among threads, for a density that needs no GIL.

Timings decide only where a row is evaluated, and never affect its value.
"""

import time
from concurrent.futures import Executor

import numpy as np

from pymc_inverse.runtime.target import (
    CANCELLED,
    EVALUATIONS,
    FAILURES,
    THREAD_STATUS,
    WORKER_THREAD,
    Target,
    evaluate_rows,
)

# Waking a thread and waiting for it take about a tenth of this.
_MIN_CHUNK_SECONDS = 5e-4


class ThreadedRows:
    """Works as `evaluate_rows`, in the caller and in up to ``count - 1`` threads of `pool`."""

    def __init__(self, pool: Executor, count: int) -> None:
        self._pool, self._count, self._seconds_per_row = pool, count, 0.0

    def __call__(self, target: Target, points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Return the log density of each row, filling `gradients` if the target gives them."""
        affordable = int(self._seconds_per_row * len(points) / _MIN_CHUNK_SECONDS)
        if (count := min(affordable, self._count, len(points))) < 2:
            return self._evaluate_timed(target, points, gradients)
        first, *chunks = zip(*(np.array_split(x, count) for x in (points, gradients)), strict=True)
        copies = [_copy_for_worker(target) for _ in chunks]
        try:
            pairs = zip(copies, chunks, strict=True)
            futures = [self._pool.submit(evaluate_rows, copy, *chunk) for copy, chunk in pairs]
            parts = [self._evaluate_timed(target, *first), *(x.result() for x in futures)]
        finally:
            for copy in copies:
                copy.counts[THREAD_STATUS] = CANCELLED
        for copy in copies:
            target.counts[[EVALUATIONS, FAILURES]] += copy.counts[[EVALUATIONS, FAILURES]]
            if copy.counts[FAILURES]:
                target.last_failure[:] = copy.last_failure
        return np.concatenate(parts)

    def _evaluate_timed(
        self, target: Target, points: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        start = time.perf_counter()
        log_densities = evaluate_rows(target, points, gradients)
        self._seconds_per_row = (time.perf_counter() - start) / max(len(points), 1)
        return log_densities


def _copy_for_worker(target: Target) -> Target:
    counts = np.zeros_like(target.counts)
    counts[THREAD_STATUS] = WORKER_THREAD
    return target._replace(counts=counts, last_failure=np.empty_like(target.last_failure))
