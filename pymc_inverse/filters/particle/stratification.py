"""Quasi-random noise for particles that are sorted by their state.

Random noise gives neighboring values of a fixed unknown different likelihoods by chance, and those
differences persist. So the particles are kept in the order of their fixed values, each block of
neighbors is sorted by its noisy state, and a randomly shifted Kronecker sequence gives every block
nearly the same joint sample of state and noise. Each particle's noise is still standard normal.
This follows the array-RQMC method of L'Ecuyer, Lécot and Tuffin (2008).
"""

import numpy as np
from scipy import special
from scipy.spatial import KDTree

_BLOCK_SIZE = 256
# Badly approximable and independent over the rationals. Further noise terms are drawn at random.
_KRONECKER_STEPS = np.array([(1 + np.sqrt(5)) / 2, np.sqrt(2), np.sqrt(3)])


def order_within_blocks(keys: np.ndarray) -> np.ndarray:
    """Return the indices that sort each complete block of `keys`."""
    order, end = np.arange(len(keys)), len(keys) - len(keys) % _BLOCK_SIZE
    blocks = np.argsort(keys[:end].reshape(-1, _BLOCK_SIZE), axis=1)
    order[:end] = (blocks + order[:end:_BLOCK_SIZE, None]).ravel()
    return order


def order_into_blocks(values: np.ndarray) -> np.ndarray:
    """Return indices that put rows of standardized `values` next to their nearest neighbors."""
    return np.asarray(KDTree(values, leafsize=_BLOCK_SIZE // 8).indices)


def draw_stratified_noise(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Return standard normal rows, in which any contiguous block has low discrepancy."""
    noise = np.empty((count, size))
    for column, step in enumerate(_KRONECKER_STEPS[:size]):
        levels = np.arange(count) * step + rng.random()
        noise[:, column] = special.ndtri(np.maximum(levels - np.floor(levels), 1e-16))
    step_count = len(_KRONECKER_STEPS)
    noise[:, step_count:] = rng.standard_normal((count, max(size - step_count, 0)))
    return noise
