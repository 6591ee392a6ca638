"""The draws of a checkpoint, in Zarr arrays of shape (chain, draw, ...)."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

type Column = tuple[str, tuple[int, ...], Any]  # name, shape and dtype

_CHUNK_BYTES = 2**21


class DrawStore:
    """Arrays are named by number, as a variable's name need not be a valid file name."""

    def __init__(self, path: Path, columns: Sequence[Column], chains: int, draws: int) -> None:
        import zarr  # slow to import, and only checkpoints need it

        self.path = path
        group = zarr.open_group(path, mode="a")
        self._arrays = []
        for number, (name, shape, dtype) in enumerate(columns):
            chunk_rows = _CHUNK_BYTES // max(1, math.prod(shape) * np.dtype(dtype).itemsize)
            array = group.get(str(number))
            if array is None:
                array = group.create_array(
                    str(number),
                    shape=(chains, draws, *shape),
                    dtype=dtype,
                    chunks=(1, min(max(chunk_rows, 1), 4096), *(max(n, 1) for n in shape)),
                    compressors=None,  # random floats do not compress
                    dimension_names=[
                        "chain",
                        "draw",
                        *(f"{number}_{i}" for i in range(len(shape))),
                    ],
                    attributes={"name": name},
                    overwrite=True,
                )
            self._arrays.append(array)
        for array in self._arrays:
            if array.shape[1] < draws:  # type: ignore[union-attr]
                array.resize((chains, draws, *array.shape[2:]))  # type: ignore[union-attr]

    def write(self, chain: int, stop: int, columns: Sequence[np.ndarray]) -> None:
        """Store the consecutive draws that end before index `stop`; `columns` may be empty."""
        for array, column in zip(self._arrays, columns, strict=bool(columns)):
            array[chain, stop - len(column) : stop] = column  # type: ignore[index]

    def read(self, draws: int) -> Mapping[int, xr.Variable]:
        """Return the first `draws` of each column, to be loaded when they are used."""
        return {number: x[:, :draws] for number, x in read_columns(self.path).items()}


def read_columns(path: Path) -> dict[int, xr.Variable]:
    """Return the arrays of a `DrawStore` by number, without loading or modifying them."""
    stored = xr.open_zarr(path, chunks=None, consolidated=False, mask_and_scale=False)
    return {int(str(number)): x.variable for number, x in stored.data_vars.items()}
