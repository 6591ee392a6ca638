"""What wind/bufr.py assumes of ecCodes, on simulated messages of the ASCAT template."""

import numpy as np
import pytest

from pymc_inverse import wind

eccodes = pytest.importorskip("eccodes")
DECIBELS = np.array([[-10.0, -11, -12], [-13, eccodes.CODES_MISSING_DOUBLE, -15]])


def encode_message(compressed):
    handle = eccodes.codes_bufr_new_from_samples("BUFR4")
    eccodes.codes_set(handle, "numberOfSubsets", 2)
    eccodes.codes_set(handle, "compressedData", compressed)
    eccodes.codes_set_array(handle, "inputDelayedDescriptorReplicationFactor", [1, 1])
    eccodes.codes_set(handle, "unexpandedDescriptors", 312061)
    eccodes.codes_set_array(handle, "crossTrackCellNumber", [1, 2])
    values = {"backscatter": DECIBELS, "landFraction": np.zeros((2, 3))}
    for key, table in values.items():
        per_subset = eccodes.codes_get_size(handle, key) // 2
        for (cell, beam), value in np.ndenumerate(table):
            if compressed:
                eccodes.codes_set_array(handle, f"#{beam + 1}#{key}", table[:, beam])
            else:
                eccodes.codes_set(handle, f"#{cell * per_subset + beam + 1}#{key}", value)
    eccodes.codes_set(handle, "pack", 1)
    content = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return content


@pytest.mark.parametrize("compressed", [0, 1])
def test_key_ranks_in_compressed_and_uncompressed_messages(compressed, tmp_path):
    """Also: a constant column is returned as one value, and a missing one as a sentinel."""
    (path := tmp_path / "swath.bufr").write_bytes(encode_message(compressed))
    swath = wind.read_bufr(path)
    expected = np.where(DECIBELS > -100, DECIBELS, np.nan)
    np.testing.assert_allclose(10 * np.log10(swath["sigma0"][0]), expected)
    assert swath["lat"].isnull().all() and "u_background" not in swath


def test_text_file_gives_none_and_truncated_file_raises(tmp_path):
    path = tmp_path / "swath.bufr"
    path.write_bytes(b"no message here")
    with path.open("rb") as file:
        assert eccodes.codes_bufr_new_from_file(file) is None
    path.write_bytes(encode_message(1)[:-20])
    with path.open("rb") as file, pytest.raises(eccodes.CodesInternalError):
        eccodes.codes_bufr_new_from_file(file)
