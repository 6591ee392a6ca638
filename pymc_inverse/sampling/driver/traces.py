"""Where the draws of a run go: into arrays, or into a checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_inverse.model.variables import Point
from pymc_inverse.sampling.checkpoint.draws import Column, DrawStore
from pymc_inverse.sampling.checkpoint.probes import DrawProbes
from pymc_inverse.sampling.checkpoint.store import CheckpointStore
from pymc_inverse.sampling.driver.runner import Slice


class MemoryTrace:
    """An array of shape (chain, draw, ...) for each column."""

    slice_seconds = 0.25

    def __init__(self, columns: Sequence[Column], chains: int, tune: int) -> None:
        self._tune = tune
        self._arrays = [np.empty((chains, 0, *shape), dtype) for _, shape, dtype in columns]

    def resize(self, draws: int) -> None:
        """Make room for `draws` draws of each chain."""
        for index, old in enumerate(self._arrays):
            self._arrays[index] = np.empty((len(old), draws, *old.shape[2:]), old.dtype)
            self._arrays[index][:, : old.shape[1]] = old

    def record(self, chain: int, result: Slice) -> None:
        """Store the draws of a slice."""
        stop = result.draw_count - self._tune
        for array, column in zip(self._arrays, result.columns, strict=bool(result.columns)):
            array[chain, stop - len(column) : stop] = column

    def read(self, draws: int) -> list[Any]:
        """Return the first `draws` draws of each column."""
        return [array[:, :draws] for array in self._arrays]


class CheckpointTrace:
    """Saves the draws of each slice, and then the chain's state."""

    slice_seconds = 1.0

    def __init__(
        self,
        store: CheckpointStore,
        columns: Sequence[Column],
        chains: int,
        tune: int,
        example: Point,
    ) -> None:
        self._store, self._columns, self._chains, self._tune = store, columns, chains, tune
        self._probes = DrawProbes(store, example)

    def resize(self, draws: int) -> None:
        """Make room for `draws` draws of each chain."""
        self._draw_store = DrawStore(self._store.draws_path, self._columns, self._chains, draws)
        self._stop_count = self._tune + draws

    def record(self, chain: int, result: Slice) -> None:
        """Save a slice."""
        first_count = result.draw_count - len(result.points) + 1
        for count, point in enumerate(result.points, start=first_count):
            self._probes.record_draw(point, count <= self._tune, count == self._stop_count)
        # The draws are written first: resuming from an older state rewrites them identically.
        self._draw_store.write(chain, result.draw_count - self._tune, result.columns)
        self._store.save(f"chain {chain}", result.state)

    def read(self, draws: int) -> list[Any]:
        """Return the first `draws` draws of each column, to be loaded when they are used."""
        stored = self._draw_store.read(draws)
        return [stored[number] for number in range(len(self._columns))]
