"""What sampling/checkpoint/draws.py assumes of Zarr."""

import os

import numpy as np
import pytest
import xarray as xr
import zarr


@pytest.fixture
def array(tmp_path):
    group = zarr.open_group(tmp_path, mode="a")
    options = {"dtype": float, "chunks": (4,), "compressors": None, "dimension_names": ["draw"]}
    array = group.create_array("0", shape=(6,), **options)
    array[:2] = 1
    return array


def test_chunk_is_replaced_atomically(array, tmp_path):
    """A run that is killed while it adds to a chunk must keep the draws that were there."""
    os.link(chunk := tmp_path / "0" / "c" / "0", tmp_path / "link")
    before = chunk.read_bytes()
    array[2:4] = 2
    assert (tmp_path / "link").read_bytes() == before != chunk.read_bytes()
    assert array[:4].tolist() == [1, 1, 2, 2]


def test_resized_array_is_readable_with_partial_file_present(array, tmp_path):
    """Chunks that hold only the fill value are not stored, and must not come back as NaN."""
    (tmp_path / "0" / "c" / "0.killed.partial").write_bytes(b"cut")
    zarr.open_group(tmp_path, mode="a").get("0").resize((9,))
    stored = xr.open_zarr(tmp_path, chunks=None, consolidated=False, mask_and_scale=False)
    np.testing.assert_array_equal(stored["0"], [1, 1, *[0] * 7])
