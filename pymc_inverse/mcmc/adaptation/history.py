"""The latest states of a chain during tuning."""

from typing import NamedTuple

import numpy as np

from pymc_inverse.runtime.state import Stateful
from pymc_inverse.runtime.target import State

_MAX_ENTRIES = 2**23


class StateBatch(NamedTuple):
    """States, one per row."""

    positions: np.ndarray
    gradients: np.ndarray
    log_densities: np.ndarray
    log_likelihoods: np.ndarray


class History(Stateful):
    """A ring buffer of states, of bounded size."""

    state_keys = ["size", "capacity", "count", "rows"]

    def __init__(self, size: int, with_gradients: bool) -> None:
        self.size = size
        self.capacity = max(100, _MAX_ENTRIES // size)
        self.count = 0
        self.rows = np.empty((0, size * (1 + with_gradients) + 2))

    def append(self, state: State) -> None:
        """Add `state`, overwriting the oldest if the buffer is full."""
        if self.count == len(self.rows) < self.capacity:
            n_new_rows = min(max(self.count, 64), self.capacity - self.count)
            self.rows = np.vstack([self.rows, np.zeros((n_new_rows, self.rows.shape[1]))])
        row = self.rows[self.count % self.capacity]
        gradient = state.gradient[: len(row) - self.size - 2]
        np.concatenate([state.position, gradient, state.values], out=row)
        self.count += 1

    def get_since(self, first: int) -> StateBatch:
        """Return the states with index `first` or later."""
        rows = np.arange(max(first, self.count - self.capacity), self.count) % self.capacity
        columns = (slice(self.size), slice(self.size, -2), -2, -1)
        return StateBatch(*(self.rows[rows, part] for part in columns))

    def get_after_burn_in(self) -> StateBatch:
        """Return the states without the first third, which is burn-in."""
        return self.get_since(self.count // 3)

    def clear(self) -> None:
        """Free the memory."""
        self.count, self.rows = 0, self.rows[:0].copy()
