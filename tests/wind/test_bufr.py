"""BUFR files that ecCodes writes here from a simulated swath."""

import gzip
import sys

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import wind
from pymc_inverse.wind.flags import ScreeningFlag
from pymc_inverse.wind.swath import read_cells

ASCAT, BACKSCATTER_ALONE = 312061, 312058
TIME_KEYS = ("year", "month", "day", "hour", "minute", "second")


@pytest.fixture(scope="module")
def swath():
    return wind.simulate(instrument="ascat", rows=2, cells=[20, 21, 22], random_seed=0)


@pytest.fixture(scope="module")
def timed_swath():
    """A swath that crosses midnight at the end of a year."""
    swath = wind.simulate(instrument="ascat", rows=40, cells=[19, 20, 21], random_seed=0)
    seconds = (3.75 * np.arange(40)).astype("timedelta64[s]")
    return swath.assign_coords(time=("row", np.datetime64("2016-12-31T23:59:50", "ns") + seconds))


def encode_message(swath, template=ASCAT, compressed=True, **changes):
    """Return one message. A change gives a key's values on (row, cell) or (row, cell, beam)."""
    eccodes = pytest.importorskip("eccodes")
    ones, count = np.ones(swath["sigma0"].shape), swath["lat"].size
    u, v = swath["u_background"], swath["v_background"]
    keys = {
        "crossTrackCellNumber": swath["cell"].broadcast_like(swath["lat"]),
        "latitude": swath["lat"],
        "longitude": swath["lon"],
        "backscatter": 10 * np.log10(swath["sigma0"]),
        "radarIncidenceAngle": swath["incidence"],
        "antennaBeamAzimuth": swath["azimuth"],
        "radiometricResolutionNoiseValue": 100 * swath["kp"],
        "ascatSigma0Usability": 0 * ones,
        "landFraction": 0 * ones,
    }
    if "time" in swath.coords:
        time = swath["time"].broadcast_like(swath["lat"]).dt
        keys |= {key: getattr(time, key) for key in TIME_KEYS}
        keys |= {"satelliteIdentifier": [4] * count, "pixelSizeOnHorizontal1": [25000] * count}
    if template == ASCAT:
        keys["modelWindSpeedAt10M"] = np.hypot(u, v)
        keys["modelWindDirectionAt10M"] = np.degrees(np.arctan2(-u, -v)) % 360
    handle = eccodes.codes_bufr_new_from_samples("BUFR4")
    eccodes.codes_set(handle, "numberOfSubsets", count)
    eccodes.codes_set(handle, "compressedData", int(compressed))
    eccodes.codes_set(handle, "unexpandedDescriptors", template)
    for key, values in (keys | changes).items():
        for rank, column in enumerate(np.array(values, float).reshape(count, -1).T, 1):
            if compressed:
                eccodes.codes_set_array(handle, f"#{rank}#{key}", column.copy())
                continue
            stride = eccodes.codes_get_size(handle, key) // count
            for subset, value in enumerate(column):
                eccodes.codes_set(handle, f"#{subset * stride + rank}#{key}", value)
    eccodes.codes_set(handle, "pack", 1)
    message = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return message


def read_content(content, directory, **options):
    (directory / "swath.bufr").write_bytes(content)
    return wind.read_bufr(directory / "swath.bufr", **options)


def write_granule(path, swath, rows=slice(None), **changes):
    path.write_bytes(encode_message(swath.isel(row=rows), **changes))
    return path


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("template", [ASCAT, BACKSCATTER_ALONE])
def test_round_trip(swath, tmp_path, template, compressed):
    # A row to a message, each in the envelope of a bulletin.
    rows = [encode_message(swath.isel(row=[row]), template, compressed) for row in range(2)]
    actual = read_content(
        b"".join(b"\x01\r\r\nISXX01 EUMP\r\r\n" + row + b"\r\r\n\x03" for row in rows), tmp_path
    )
    assert ("u_background" in actual) == (template == ASCAT)
    np.testing.assert_array_equal(actual["cell"], swath["cell"])
    for name in actual.drop_vars("screening_flag").data_vars:
        np.testing.assert_allclose(actual[name], swath[name], rtol=2e-3, atol=0.02 * ("_" in name))


def test_level_1_flags_mask_single_beams(swath, tmp_path):
    land, usability, kp_quality = np.zeros((2, 3, 3)), np.ones((2, 3, 3)), np.zeros((2, 3, 3))
    land[0, 0], land[0, 1, :2] = 0.5, (0.03, 0.01)
    usability[1, 0, 2] = usability[1, 1] = usability[1, 2, 0] = 2
    kp_quality[0, 2, 1] = kp_quality[1, 2, 1:] = 1
    changes = {"ascatSigma0Usability": usability, "ascatKpEstimateQuality": kp_quality}
    actual = read_content(encode_message(swath, landFraction=land, **changes), tmp_path)
    is_masked = (land > 0.02) | (usability == 2) | (kp_quality == 1)
    np.testing.assert_array_equal(actual["sigma0"].isnull(), is_masked)
    unusable = ScreeningFlag.UNUSABLE_SIGMA0
    expected = [[ScreeningFlag.LAND, 0, 0], [0, unusable, unusable | ScreeningFlag.UNACCEPTABLE_KP]]
    np.testing.assert_array_equal(actual["screening_flag"], expected)
    np.testing.assert_array_equal(read_cells(actual).flags, expected)


def test_product_flags_mask_cells(timed_swath, tmp_path):
    meanings = {14: "ice", 16: "variational_qc", 17: "knmi_qc", 18: "monitoring"}
    quality = np.append(2 ** np.arange(23), 2**24 - 1)  # all bits set encodes a missing value
    content = encode_message(timed_swath.isel(row=slice(8)), windVectorCellQuality=quality)
    actual = read_content(content, tmp_path)
    flags = actual["screening_flag"]
    names = dict(zip(flags.flag_masks, flags.flag_meanings.split(), strict=True))
    assert {bit: names[flag] for bit, flag in enumerate(flags.values.flat) if flag} == {
        bit: f"product_{meaning}" for bit, meaning in meanings.items()
    }
    assert (actual["sigma0"].isnull() == (flags != 0)).all()
    assert read_content(content, tmp_path, product_flags=False)["sigma0"].notnull().all()


@pytest.mark.parametrize("compressed", [True, False])
def test_time_is_returned(timed_swath, tmp_path, compressed):
    expected = timed_swath.isel(row=slice(5))
    actual = read_content(encode_message(expected, compressed=compressed), tmp_path)
    np.testing.assert_array_equal(actual["time"], expected["time"])


def test_granules_are_joined_in_time_order_without_duplicates(timed_swath, tmp_path):
    expected = read_content(encode_message(timed_swath), tmp_path)
    (directory := tmp_path / "granules [2016]").mkdir()
    parts = {"c.bufr": slice(15), "a.BUF": slice(10, 30), "b.l2_bufr": slice(30, 40), "d.bin": [12]}
    paths = [write_granule(directory / name, timed_swath, rows) for name, rows in parts.items()]
    pattern = tmp_path / "granules*" / "[a-d].*"
    (directory / "README.txt").write_text("BUFR granules")
    (directory / "._c.bufr").write_text("resource fork")
    for path in (paths, paths[::-1] + paths, map(str, paths), directory, pattern, [str(pattern)]):
        xr.testing.assert_identical(wind.read_bufr(path), expected)


def test_rounded_times_identify_the_same_row(timed_swath, tmp_path):
    shifted = timed_swath.assign_coords(time=timed_swath["time"] + np.timedelta64(1, "s"))
    paths = [write_granule(tmp_path / "a", timed_swath), write_granule(tmp_path / "b", shifted)]
    xr.testing.assert_identical(wind.read_bufr(paths), wind.read_bufr(paths[0]))


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_wind_product_has_priority_among_duplicates(timed_swath, tmp_path, names):
    write_granule(tmp_path / names[0], timed_swath, template=BACKSCATTER_ALONE)
    write_granule(tmp_path / names[1], timed_swath, windVectorCellQuality=[2**17] + [0] * 119)
    actual = wind.read_bufr(tmp_path / "*")
    assert actual["screening_flag"][0, 0] == ScreeningFlag.PRODUCT_KNMI_QC
    assert actual["u_background"].notnull().all()


@pytest.mark.parametrize(
    ("first_row", "delay_minutes", "segment_count"), [(3, 0, 1), (6, 0, 1), (30, 0, 2), (3, 101, 2)]
)
def test_rows_across_a_gap_are_independent(
    timed_swath, tmp_path, first_row, delay_minutes, segment_count
):
    delay = np.timedelta64(delay_minutes, "m")
    delayed = timed_swath.assign_coords(time=timed_swath["time"] + delay)
    write_granule(tmp_path / "a.bufr", timed_swath, slice(3))
    write_granule(tmp_path / "b.bufr", delayed, slice(first_row, first_row + 3))
    layout = read_cells(wind.read_bufr(tmp_path)).layout
    assert len(np.unique(layout.segment)) == segment_count
    whitener = wind.WITHOUT_FORECAST.on(layout, None).whitener.toarray()
    is_before_gap = np.repeat(layout.row < 3, 2)
    assert whitener[np.ix_(~is_before_gap, is_before_gap)].any() == (segment_count == 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"satelliteIdentifier": [3] * 120}, r"satellites: Metop-B in .*b\.bufr, Metop-A in"),
        ({"pixelSizeOnHorizontal1": [12500] * 120}, "grid spacings: 12.5 km in .*, 25 km in"),
        ({"latitude": [0] * 120}, r"two positions \d+ km apart"),
        ({"month": [13] * 120}, r"b\.bufr have no valid time"),
    ],
)
def test_incompatible_granules_raise(timed_swath, tmp_path, changes, message):
    write_granule(tmp_path / "a.bufr", timed_swath)
    write_granule(tmp_path / "b.bufr", timed_swath, **changes)
    with pytest.raises(ValueError, match=message):
        wind.read_bufr(tmp_path)


def test_paths_without_granules_raise(tmp_path):
    pytest.importorskip("eccodes")
    for path, message in (
        (tmp_path / "absent.bufr", "No file matches .*absent"),
        (tmp_path / "*.bufr", "No file matches"),
        (tmp_path, "has no file whose name ends in bufr"),
        ([], "`path` is empty"),
    ):
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            wind.read_bufr(path)


def test_invalid_files_raise(swath, tmp_path):
    eccodes, valid_message = pytest.importorskip("eccodes"), encode_message(swath)
    station = eccodes.codes_get_message(eccodes.codes_bufr_new_from_samples("BUFR4"))
    for content, message in (
        (b"", "no BUFR message"),
        (gzip.compress(20 * valid_message), "unpack it"),
        (valid_message + valid_message[:-40], "Message 2 .* damaged"),
        (station, "not ASCAT"),
    ):
        with pytest.raises(ValueError, match=message):
            read_content(content, tmp_path)


def test_missing_eccodes_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "eccodes", None)
    with pytest.raises(ImportError, match=r"`bufr` extra.*pip install eccodes"):
        wind.read_bufr("ascat.bufr")
