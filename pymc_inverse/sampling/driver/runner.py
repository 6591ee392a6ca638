"""Advances a chain for a time slice, from the state in which its last slice ended.

Timings decide only where slices and blocks end, and never affect a draw.
"""

import math
import pickle
import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from pymc_inverse.model.variables import Point
from pymc_inverse.sampling.checkpoint.serialization import deserialize_state, serialize_state
from pymc_inverse.sampling.driver.recorders import Recorder

# The draws of a slice are held in memory until it ends.
_MAX_SLICE_BYTES = 2**25


class Task(NamedTuple):
    """A request for a chain's next slice. Counts include the tuning draws."""

    chain: int
    draw_count: int
    stop_count: int
    seconds: float
    state: dict[str, Any] | None  # None at the start, or if the runner has kept the chain


class Slice(NamedTuple):
    """The result of a `Task`."""

    draw_count: int  # at its end
    columns: list[np.ndarray]  # as in `Draws`; empty during tuning
    points: list[Point]  # of all its draws, if the runner `needs_points`
    last_stats: list[dict[str, Any]]
    warning_stats: list[dict[str, Any]]  # the statistics that hold a warning
    state: dict[str, Any] | None  # in the format of a checkpoint's chain file
    overhead_seconds: float  # for loading and serializing the state


class ChainRunner:
    """Runs any chain of one run on one step object, whose state it replaces between chains."""

    def __init__(
        self,
        step: Any,
        recorder: Recorder,
        starts: Sequence[tuple[np.random.Generator, Point]],
        tune: int,
        needs_points: bool,
    ) -> None:
        self.step, self.recorder, self.starts, self.tune = step, recorder, starts, tune
        self.needs_points = needs_points
        self.needs_state = True  # false only if this runner keeps one chain to its end
        self.variables = recorder.list_variables(step)
        sizes = [math.prod(shape) for _, shape, _ in self.variables] + [1] * len(recorder.stats)
        self.draw_bytes = 8 * sum([*sizes, *map(np.size, recorder.example.values())])
        self._initial_state = step.sampling_state
        self._loaded: tuple[int, ...] = ()  # the first three fields of a task that needs no load

    def __reduce__(self) -> Any:
        # A model, or a solver that is a local function, needs cloudpickle.
        return _restore_runner, (cloudpickle.dumps(vars(self) | {"_loaded": ()}),)

    def copy_for_thread(self) -> ChainRunner:
        """Return a runner whose step can run concurrently with this one's."""
        runner = object.__new__(ChainRunner)
        runner.__dict__ = vars(self) | {"step": self.step.copy_for_thread(), "_loaded": ()}
        return runner

    def load_chain(self, task: Task) -> None:
        """Set up the step as `pm.sample` does, then load the task's state."""
        step, (rng, self.point) = self.step, self.starts[task.chain]
        step.sampling_state = self._initial_state
        step.setup_chain(deepcopy(rng), self.tune, task.stop_count - self.tune)
        step.tune = self.tune > 0
        if hasattr(step, "reset_tuning"):
            step.reset_tuning()
        if task.state is not None:
            step.sampling_state = deserialize_state(task.state["step"], step.sampling_state)
            self.point = task.state["point"]
        self._loaded = task[:3]

    def run_task(self, task: Task) -> Slice:
        """Take at least one draw, and go on until the task's time or count is reached."""
        task_start = time.perf_counter()
        if self._loaded != task[:3]:
            self.load_chain(task)
        self._loaded, start = (), time.perf_counter()
        max_rows = max(1, _MAX_SLICE_BYTES // self.draw_bytes)
        draw_count, stop_count = task.draw_count, min(task.stop_count, task.draw_count + max_rows)
        blocks, points, warning_stats, length = [], [], [], 1
        while length > 0:
            if draw_count == self.tune:
                self.step.stop_tuning()
            take = self.recorder.take_draws
            if draw_count < self.tune:
                take, length = self.recorder.take_tuning_draws, min(length, self.tune - draw_count)
            draws = take(self.step, self.point, length, self.needs_points)
            self.point, stats = draws.points[-1], draws.last_stats
            draw_count += draws.length
            blocks += [draws.columns] if draws.columns else []
            points += deepcopy(draws.points) if self.needs_points else []
            warning_stats += [entry for entry in stats if entry.get("warning") is not None]
            elapsed, taken = time.perf_counter() - start, draw_count - task.draw_count
            length = min(math.ceil(taken * (task.seconds / elapsed - 1)), stop_count - draw_count)
        end, state = time.perf_counter(), None
        if self.needs_state:
            step_state = serialize_state(self.step.sampling_state)
            state = {"draw_count": draw_count, "point": dict(self.point), "step": step_state}
        self._loaded = task.chain, draw_count, task.stop_count
        overhead = (start - task_start) + (time.perf_counter() - end)
        columns = [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
        return Slice(draw_count, columns, points, stats, warning_stats, state, overhead)


def _restore_runner(pickled: bytes) -> ChainRunner:
    runner = object.__new__(ChainRunner)
    vars(runner).update(pickle.loads(pickled))
    return runner
