"""Shares the workers among the chains, so that all advance at the same rate."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from pymc_inverse.sampling.driver.runner import Slice, Task
from pymc_inverse.sampling.driver.workers import Submit

# A slice lasts at least this many times as long as it takes to load, serialize and save a state.
_OVERHEAD_FACTOR = 20


class Scheduler:
    """Holds each chain's count of draws and its latest state."""

    def __init__(self, states: list[dict[str, Any] | None], min_seconds: float) -> None:
        self.states, self.min_seconds = states, min_seconds
        self.draw_counts = [0 if state is None else int(state["draw_count"]) for state in states]
        self._seconds = min_seconds

    def list_tasks(self, stop_count: int) -> list[Task]:
        """Return the next task of each chain with under `stop_count` draws, shortest first."""
        tasks = [
            Task(chain, draw_count, stop_count, self._seconds, self.states[chain])
            for chain, draw_count in enumerate(self.draw_counts)
            if draw_count < stop_count
        ]
        return sorted(tasks, key=lambda task: task.draw_count)

    def run_until(
        self,
        stop_count: int,
        submit: Submit,
        worker_count: int,
        record: Callable[[int, Slice], None],
    ) -> None:
        """Advance every chain to `stop_count` draws, passing each chain's slices to `record`."""
        running: dict[Future[Slice], int] = {}
        while tasks := self.list_tasks(stop_count):
            waiting = [task for task in tasks if task.chain not in running.values()]
            running |= {submit(task): task.chain for task in waiting[: worker_count - len(running)]}
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                chain, result, start = running.pop(future), future.result(), time.perf_counter()
                record(chain, result)
                self.draw_counts[chain], self.states[chain] = result.draw_count, result.state
                overhead = result.overhead_seconds + time.perf_counter() - start
                self._seconds = max(self.min_seconds, _OVERHEAD_FACTOR * overhead)
