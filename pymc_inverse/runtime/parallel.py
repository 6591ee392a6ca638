"""Distributes the rows of a batch over threads, processes or a user's executor.

Timings decide only where a row is evaluated, and never affect its value.
"""

import math
import os
import threading
import time
import uuid
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np

from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.processes import WorkerPool, select_core_count

type RowResults = tuple[np.ndarray, np.ndarray]

# Short tasks balance the load, and keep Ctrl-C responsive.
_MAX_TASK_SECONDS = 0.25
# The minimum duration of a batch for threads and for processes, and of all batches to start a pool.
_MIN_THREAD_SECONDS, _MIN_PROCESS_SECONDS, _MIN_STARTUP_SECONDS = 0.002, 0.02, 1.0
_MAX_RECEIVED = 16

_created: WeakValueDictionary[str, RowFunction] = WeakValueDictionary()
_received: dict[str, RowFunction] = {}
_lock = threading.Lock()


class RowFunction:
    """Base of functions that return two scalars and a vector for each row."""

    block_size = 1  # the number of rows evaluated together
    holds_gil = True

    def __init__(self) -> None:
        self.key, self.creator_pid = uuid.uuid4().hex, os.getpid()
        self.seconds_per_row = 0.0
        _created[self.key] = self

    @cached_property
    def pickled(self) -> bytes:
        """The pickled function, for a worker that has not inherited it."""
        return bytes(cloudpickle.dumps(self))

    def get_inputs(self) -> Any:
        """Prepare for evaluation, and return the mutable inputs that a worker process needs."""

    def set_inputs(self, inputs: Any) -> None:
        """Set the inputs that `get_inputs` returned in another process."""

    def evaluate_rows(self, points: np.ndarray, power: float, width: int) -> RowResults:
        """Return scalars (2, row) and vectors (row, width); `power` is the inverse temperature."""
        raise NotImplementedError


class BatchExecutor:
    """Evaluates batches. Without `executor`, it starts its own pool if batches are slow enough."""

    def __init__(self, cores: int | None, executor: Executor | None) -> None:
        self.cores = select_core_count(cores)
        self.executor = executor
        self._threads: Executor | None = None
        self._processes: Executor | None = None
        self._inherited: set[str] = set()
        self._python_seconds = 0.0

    def close(self) -> None:
        """Shut down the pools that this object started."""
        for pool in (self._threads, self._processes):
            if pool is not None:
                pool.shutdown(cancel_futures=True)
        self._threads = self._processes = None

    def __call__(
        self, function: RowFunction, points: np.ndarray, power: float, width: int
    ) -> RowResults:
        """Evaluate all rows."""
        inputs, block_size, parts = function.get_inputs(), function.block_size, []
        if not function.seconds_per_row and self.executor is None:
            parts.append(_evaluate_timed(function, points[:block_size], power, width))
            function.seconds_per_row = parts[0][1] / block_size
            points = points[block_size:]
        seconds = function.seconds_per_row * len(points)
        executor = self.executor or self._select_executor(function, seconds)
        if self.executor is not None:  # unknown worker count, high latency
            n_tasks = min(math.ceil(seconds / 0.02), 64) or 16
        else:
            n_tasks = 1 if executor is None else self.cores
        n_tasks = max(n_tasks, math.ceil(seconds / _MAX_TASK_SECONDS))
        chunk_size = block_size * max(1, math.ceil(len(points) / n_tasks / block_size))
        chunks = [points[start : start + chunk_size] for start in range(0, len(points), chunk_size)]
        if executor is None:
            parts += [_evaluate_timed(function, chunk, power, width) for chunk in chunks]
        elif isinstance(executor, WorkerPool):
            with executor.context.report_exits():
                parts += _submit_chunks(executor, function, inputs, chunks, power, width)
        else:
            parts += _submit_chunks(executor, function, inputs, chunks, power, width)
        if not parts:
            return np.empty((2, 0)), np.empty((0, width))
        function.seconds_per_row = parts[-1][1] / max(len(parts[-1][0][1]), block_size)
        if len(parts) == 1:
            return parts[0][0]
        scalars, vectors = zip(*(rows for rows, _ in parts), strict=True)
        return np.hstack(scalars), np.vstack(vectors)

    def _select_executor(self, function: RowFunction, seconds: float) -> Executor | None:
        if self.cores == 1 or seconds < (
            _MIN_PROCESS_SECONDS if function.holds_gil else _MIN_THREAD_SECONDS
        ):
            return None
        if not function.holds_gil:
            self._threads = self._threads or ThreadPoolExecutor(self.cores)
            return self._threads
        self._python_seconds += seconds
        if self._python_seconds < _MIN_STARTUP_SECONDS:
            return None
        # Forked workers inherit the compiled functions, and solvers that would not pickle.
        if self._processes is None or function.key not in self._inherited:
            self.close()
            self._processes, self._inherited = WorkerPool(self.cores), set(_created)
        return self._processes


def _evaluate_timed(
    function: RowFunction, points: np.ndarray, power: float, width: int
) -> tuple[RowResults, float]:
    start = time.perf_counter()
    return function.evaluate_rows(points, power, width), time.perf_counter() - start


def _submit_chunks(
    executor: Executor,
    function: RowFunction,
    inputs: Any,
    chunks: list[np.ndarray],
    *arguments: Any,
) -> list[tuple[RowResults, float]]:
    """Evaluate `chunks`, sending the pickled function only to workers that lack it."""
    results: list[Any] = [None] * len(chunks)
    for send_function in (False, True):
        missing = [i for i, result in enumerate(results) if result is None]
        pickled = function.pickled if send_function and missing else None
        futures = [
            executor.submit(_run_task, function.key, pickled, inputs, chunks[i], *arguments)
            for i in missing
        ]
        try:
            for i, future in zip(missing, futures, strict=True):
                results[i] = future.result()
        except BaseException:
            for future in futures:
                future.cancel()
            raise
    return results


def _run_task(
    key: str, pickled: bytes | None, inputs: Any, points: np.ndarray, power: float, width: int
) -> tuple[RowResults, float] | None:
    with _lock:
        function = _created.get(key) or _received.get(key)
        if function is None:
            if pickled is None:
                return None
            if len(_received) == _MAX_RECEIVED:
                del _received[next(iter(_received))]
            function = _received[key] = cloudpickle.loads(pickled)
        is_original = function.key == key and function.creator_pid == os.getpid()
        if not is_original:
            function.set_inputs(inputs)
    with nullcontext() if is_original else limit_blas_threads():
        return _evaluate_timed(function, points, power, width)
