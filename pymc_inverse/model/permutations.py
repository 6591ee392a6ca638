"""Exchanges of values among a model's small variables, which reveal label switching."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from pymc_inverse.model.variables import Layout

_MAX_AXIS_LENGTH, _MAX_VARIABLE_SIZE, _MAX_SCALAR_COUNT = 8, 32, 16
_GROUP_LENGTHS = (2, 3)


def list_exchanges(layout: Layout) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs of index arrays into the flat vector whose values may be exchangeable.

    First come two indices along the axes of equal length in all small variables at once, as for
    the components of a mixture; then groups of entries in one vector; then any two scalar entries.
    """
    index_arrays = [
        np.arange(part.start, part.stop).reshape(layout.shapes[name])
        for name, part in layout.slices.items()
        if 0 < part.stop - part.start <= _MAX_VARIABLE_SIZE
    ]
    for length in range(2, _MAX_AXIS_LENGTH + 1):
        tables = [
            np.moveaxis(x, x.shape.index(length), 0).reshape(length, -1)
            for x in index_arrays
            if length in x.shape
        ]
        if tables:
            yield from combinations(np.hstack(tables), 2)
    for vector in (x for x in index_arrays if x.ndim == 1):
        yield from _list_group_exchanges(vector)
    scalars = [index for x in sorted(index_arrays, key=np.size) for index in x.reshape(-1, 1)]
    yield from combinations(scalars[:_MAX_SCALAR_COUNT], 2)


def _list_group_exchanges(vector: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs of adjacent groups, such as the amplitudes and rates of two terms of a sum."""
    for length in _GROUP_LENGTHS:
        for start in range(len(vector) - 2 * length + 1):
            yield vector[start : start + length], vector[start + length : start + 2 * length]
