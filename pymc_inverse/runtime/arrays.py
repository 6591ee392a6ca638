"""Converts between lists of arrays and their concatenated values."""

import math
from collections.abc import Iterable, Sequence

import numpy as np


def flatten_arrays(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate arrays into one vector."""
    return np.concatenate([x.ravel() for x in arrays])


def split_vector(vector: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Split the last axis of `vector` into arrays of the given shapes."""
    parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    return [x.reshape((*x.shape[:-1], *shape)) for x, shape in zip(parts, shapes, strict=True)]
