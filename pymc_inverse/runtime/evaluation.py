"""The one interface through which fits and exploration call a model."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np

from pymc_inverse.runtime.target import CompiledFunction, Target, call_on_rows, evaluate_rows
from pymc_inverse.runtime.threads import ThreadedRows

# A monitored batch is split into chunks of about this duration. Results do not depend on it.
_CHUNK_SECONDS = 0.2

type RowEvaluator = Callable[[np.ndarray], np.ndarray]


def evaluate_log_densities(target: Target, points: np.ndarray) -> np.ndarray:
    """Return the log density of each row."""
    points = np.ascontiguousarray(points)
    return evaluate_rows(target, points, np.empty_like(points))


def evaluate_outputs(function: CompiledFunction, points: np.ndarray, size: int) -> np.ndarray:
    """Return the vector that a compiled function gives for each row."""
    result = np.empty((len(points), size))
    call_on_rows(function, np.ascontiguousarray(points, dtype=float), result, True)
    return result


class SolveLimitError(RuntimeError):
    """A batch would exceed the limit on solves. None of its rows was evaluated."""


class Monitor(Protocol):
    """Runs each chunk of a batch, to report progress or to store the results."""

    def __call__(self, key: str, evaluate: RowEvaluator, points: np.ndarray, /) -> np.ndarray:
        """Return ``evaluate(points)``. `key` names the quantity that is evaluated."""

    def report_progress(self, stage: str, solve_count: int) -> None:
        """Show the stage, and the solves of all stages so far."""


class Evaluator:
    """Evaluates batches of rows, counts them as solves, and enforces a limit on that count."""

    def __init__(self) -> None:
        self.solve_count = 0
        self.max_solve_count: float = np.inf
        self._monitor: Monitor | None = None
        self._stage, self._chunk_size = "", 1
        self._evaluate_rows: Callable[..., np.ndarray] = evaluate_rows

    def evaluate_log_densities(self, target: Target, points: np.ndarray) -> np.ndarray:
        """Return the log density of each row; -inf where the model fails."""

        def evaluate(rows: np.ndarray) -> np.ndarray:
            return self._evaluate_rows(target, rows, np.empty_like(rows))[:, None]

        return self._run_batch(f"density {target.inverse_temperature}", evaluate, points)[:, 0]

    def evaluate_gradients(
        self, target: Target, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and the gradient of each row; NaN where the density is zero."""

        def evaluate(rows: np.ndarray) -> np.ndarray:
            log_densities = self._evaluate_rows(target, rows, gradients := np.empty_like(rows))
            gradients[log_densities == -np.inf] = np.nan
            return np.concatenate([log_densities[:, None], gradients], axis=1)

        result = self._run_batch(f"gradient {target.inverse_temperature}", evaluate, points)
        return result[:, 0], result[:, 1:]

    def evaluate_outputs(
        self, function: CompiledFunction, points: np.ndarray, size: int
    ) -> np.ndarray:
        """Return the vector of `size` values that `function` fills for each row."""
        evaluate = partial(evaluate_outputs, function, size=size)
        return self._run_batch(f"outputs {size}", evaluate, points)

    def report_stage(self, stage: str) -> None:
        """Set the stage name that the monitor reports for the next solves."""
        self._stage = stage
        self.add_solves(0)

    def add_solves(self, count: int) -> None:
        """Add `count` solves, such as those that a compiled kernel made directly."""
        self.solve_count += count
        if self._monitor is not None:
            self._monitor.report_progress(self._stage, self.solve_count)

    @contextmanager
    def limit_solves(self, count: float) -> Iterator[None]:
        """Allow at most `count` further solves. An outer limit still applies."""
        previous = self.max_solve_count
        self.max_solve_count = min(previous, self.solve_count + count)
        try:
            yield
        finally:
            self.max_solve_count = previous

    @contextmanager
    def attach_monitor(self, monitor: Monitor) -> Iterator[None]:
        """Pass every batch through `monitor`, in chunks."""
        previous, self._monitor = self._monitor, monitor
        try:
            yield
        finally:
            self._monitor = previous

    @contextmanager
    def use_threads(self, count: int) -> Iterator[None]:
        """Evaluate densities in `count` threads. They must not call Python code."""
        with ThreadPoolExecutor(count) as pool:
            previous, self._evaluate_rows = self._evaluate_rows, ThreadedRows(pool, count)
            try:
                yield
            finally:
                self._evaluate_rows = previous

    def _run_batch(self, key: str, evaluate: RowEvaluator, points: np.ndarray) -> np.ndarray:
        points = np.ascontiguousarray(points, dtype=float)
        if self.solve_count + len(points) > self.max_solve_count:
            raise SolveLimitError
        if self._monitor is None or not len(points):
            self.solve_count += len(points)
            return evaluate(points)
        results = []
        while len(points):
            chunk, points = points[: self._chunk_size], points[self._chunk_size :]
            start = time.perf_counter()
            results.append(self._monitor(key, evaluate, chunk))
            self.add_solves(len(chunk))
            rate = len(chunk) / (time.perf_counter() - start + 1e-9)
            self._chunk_size = max(1, min(int(rate * _CHUNK_SECONDS), 4 * self._chunk_size, 2**16))
        return results[0] if len(results) == 1 else np.vstack(results)
