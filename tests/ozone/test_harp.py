"""The two fixtures hold simulated spectra, and were written by HARP 1.30's `harpconvert`."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import ozone

FILE = Path(__file__).with_name("harp_level_1.nc")
SD = "wavelength_photon_transmittance_uncertainty"
RESULT = Path(__file__).with_name("result_version_1.nc")


def rewrite_product(tmp_path, change):
    change(xr.load_dataset(FILE)).to_netcdf(tmp_path / "changed.nc")
    return tmp_path / "changed.nc"


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
def test_level_1_is_read_as_an_occultation(suffix):
    actual, raw = ozone.read_harp(FILE.with_suffix(suffix)), xr.load_dataset(FILE)
    assert raw.altitude.values.tolist() == [50_000, 40_000, 30_000, 20_000]
    assert actual.altitude.values.tolist() == [20, 30, 40, 50]
    np.testing.assert_equal(actual.transmission.values, raw.wavelength_photon_transmittance[::-1])
    assert actual.transmission.isnull().sum() == 1 and (actual.transmission_sd == 0.01).all()
    assert actual.datetime_start[-1] == np.datetime64("2003-03-03T09:46:40")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.assign(altitude=(x.altitude / 1000).assign_attrs(units="km")),
        lambda x: x.assign(wavelength=x.wavelength.expand_dims(time=4)),
        lambda x: x.isel(time=[2, 0, 3, 1]).transpose(),
    ],
)
def test_other_units_and_orders_read_the_same(tmp_path, change):
    xr.testing.assert_allclose(
        ozone.read_harp(rewrite_product(tmp_path, change)), ozone.read_harp(FILE)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign(altitude=x.altitude.assign_attrs(units="ft")), "is in 'ft'"),
        (lambda x: x.assign(altitude=(x.altitude / 1000).drop_attrs()), "has no `units`"),
        (lambda x: x.assign({SD: x[SD].assign_attrs(units="%")}), "is in '%'"),
        (lambda x: x.drop_vars(SD), "has no `wave"),
        (lambda x: x.drop_vars("wavelength_photon_transmittance"), "has neither"),
        (lambda x: x.assign(wavelength=x.wavelength + x.latitude), "changes from ray to ray"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"changed.nc.*{message}"):
        ozone.read_harp(rewrite_product(tmp_path, change))


@pytest.mark.parametrize("size", [0, 10, 900, -100])
def test_a_truncated_file_is_named(tmp_path, size):
    (tmp_path / "truncated.nc").write_bytes(FILE.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"truncated\.nc cannot be read"):
        ozone.read_harp(tmp_path / "truncated.nc")


def test_level_2_is_written_and_read_back(tmp_path):
    result, file = xr.load_datatree(RESULT), tmp_path / "profiles.nc"
    ozone.write_harp(result, file)
    actual, summary = ozone.read_harp(file), result.summary
    for name in ("O3", "O3_sd", "aerosol", "altitude", "latitude"):
        np.testing.assert_allclose(actual[name], summary[name])
    assert xr.load_dataset(file)["O3_number_density"].attrs["units"] == "molec/cm3"
    with pytest.raises(FileExistsError):
        ozone.write_harp(result, file)


@pytest.mark.skipif(not shutil.which("harpcheck"), reason="HARP is not installed")
def test_harp_accepts_level_2(tmp_path):
    ozone.write_harp(xr.load_datatree(RESULT), tmp_path / "profiles.nc")
    subprocess.run(["harpcheck", tmp_path / "profiles.nc"], check=True)


def test_reference_transmission_in_the_file_is_read(tmp_path):
    product = xr.load_dataset(Path(__file__).with_name("harp_level_1.nc"), decode_cf=False)
    product.assign(reference_transmission=0.8).to_netcdf(tmp_path / "reference.nc")
    assert (ozone.read_harp(tmp_path / "reference.nc")["reference_transmission"] == 0.8).all()
