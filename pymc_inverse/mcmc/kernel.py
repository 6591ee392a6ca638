"""Blocks of stored draws, which a compiled kernel fills without returning to Python.

A kernel is a Numba function, compiled with ``nogil=True``, that takes steps from a `State`. A
transition whose stored draws need no Python overrides `fill_block` with a compiled loop that calls
its kernel and then `record_draw` for each row, until `is_block_finished`. The draws must not depend
on how they are divided into blocks. Chains run such loops in concurrent threads, so a kernel writes
only to its arguments and to arrays that it allocates.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_inverse.runtime.rng import Stream, to_generator
from pymc_inverse.runtime.target import EVALUATIONS, FAILURES, LOG_DENSITY, State, Target


class DrawBlock(NamedTuple):
    """Consecutive stored draws, one per row, and the statistics of the steps that led to each."""

    positions: np.ndarray
    log_densities: np.ndarray
    accepted_counts: np.ndarray
    divergence_counts: np.ndarray
    cumulative_counts: np.ndarray  # the target's counts of evaluations and failures, after each row
    stop_probability: float  # of ending before a row, so that the chain can make another move

    def get_rows_from(self, start: int) -> DrawBlock:
        """Return a view of the rows from index `start`."""
        return DrawBlock._make([*(part[start:] for part in self[:-1]), self.stop_probability])


def allocate_block(draw_count: int, size: int, stop_probability: float) -> DrawBlock:
    """Return an uninitialized block."""
    positions, counts = np.empty((draw_count, size)), np.empty((draw_count, 2), dtype=np.int64)
    log_densities, accepted, divergences = np.empty((3, draw_count))
    return DrawBlock(positions, log_densities, accepted, divergences, counts, stop_probability)


@njit(cache=True)
def is_block_finished(block: DrawBlock, row_count: int, stream: Stream) -> bool:
    """Return whether to stop after `row_count` rows: when the block is full, or at random."""
    if row_count == len(block.positions):
        return True
    may_stop = row_count > 0 and block.stop_probability > 0
    return may_stop and to_generator(stream).random() < block.stop_probability


@njit(cache=True)
def record_draw(
    block: DrawBlock, row: int, target: Target, state: State, n_accepted: float, n_divergences: int
) -> None:
    """Store `state` and the statistics of its steps in a row of `block`."""
    for i in range(len(state.position)):
        block.positions[row, i] = state.position[i]
    block.log_densities[row] = state.values[LOG_DENSITY]
    block.accepted_counts[row] = n_accepted
    block.divergence_counts[row] = n_divergences
    block.cumulative_counts[row, EVALUATIONS] = target.counts[EVALUATIONS]
    block.cumulative_counts[row, FAILURES] = target.counts[FAILURES]
