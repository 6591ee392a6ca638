"""The `scene_type` and the validity flags, in Datasets and in HARP's files."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import ozone
from pymc_inverse.ozone.optics import Options
from tests.ozone.cases import invert, simulate_small

LEVEL_1 = Path(__file__).with_name("harp_level_1.nc")
TRANSMITTANCE = "wavelength_photon_transmittance"


def test_bright_limb_is_refused_by_default_and_can_be_retried(tmp_path):
    xr.load_dataset(LEVEL_1).assign(scene_type=np.int8(1)).to_netcdf(tmp_path / "bright.nc")
    with pytest.raises(ValueError, match=r"`scene_type` is bright.*bright_limb=True"):
        ozone.model(ozone.read_harp(tmp_path / "bright.nc"))
    arguments = [tmp_path / "bright.nc"], tmp_path / "results"
    options = {"ess": 100, "cores": 1, "random_seed": 0, "progressbar": False}
    with pytest.warns(UserWarning, match="1 of 1 occultations failed.*is bright"):
        ozone.retrieve_many(*arguments, **options)
    with pytest.warns(UserWarning, match="1 of 1 occultations have a warning"):
        assert ozone.retrieve_many(*arguments, bright_limb=True, **options)["error"] == ""


@pytest.mark.parametrize("scene_type", ["twilight", "straylight", "twilight_straylight", "bright"])
def test_background_is_fitted_on_illuminated_limb(scene_type):
    dark, illuminated = (
        simulate_small(pixel_count=300, noise=0.002, scene_type=x) for x in ("dark", scene_type)
    )
    assert invert(dark).correction is None
    background = invert(illuminated, bright_limb=True).correction.errors.background
    # The lowest rays are dark in the ultraviolet, where the pixels measure the background alone.
    measured = illuminated["transmission"].values[:4, :20]
    assert np.std(measured - background[:4, :20]) < 1.3 * 0.002 < np.sqrt(np.mean(measured**2))


@pytest.mark.parametrize("scene_type", ["dusk", 5, np.nan, ("altitude", np.arange(8) % 2)])
def test_unknown_scene_type_is_refused(scene_type):
    with pytest.raises(ValueError, match="`scene_type` must be a single one of"):
        ozone.model(simulate_small().assign(scene_type=scene_type))


def test_invalid_pixels_are_masked():
    occultation = simulate_small(invalid_fraction=0.1)
    is_invalid = occultation["transmission_validity"] != 0
    assert 20 < is_invalid.sum() < 80
    masked = Options().read_occultation(occultation)["transmission"].isnull()
    np.testing.assert_array_equal(masked, is_invalid)


def test_level_1_flags_and_sensor_altitude_are_read(tmp_path):
    product = xr.load_dataset(LEVEL_1)
    validity = xr.zeros_like(product[TRANSMITTANCE], dtype=np.int32).drop_attrs()
    validity[0, 3] = 128
    product[f"{TRANSMITTANCE}_validity"], product["scene_type"] = validity.T, np.int8(3)
    product["sensor_altitude"] = ("time", [790e3, 791e3, 792e3, 793e3], {"units": "m"})
    product.to_netcdf(tmp_path / "flagged.nc")
    flagged, original = ozone.read_harp(tmp_path / "flagged.nc"), ozone.read_harp(LEVEL_1)
    original["transmission"][-1, 3] = np.nan
    np.testing.assert_equal(flagged["transmission"].values, original["transmission"].values)
    assert flagged["sensor_altitude"].values.tolist() == [793, 792, 791, 790]
    assert flagged["scene_type"] == 3


def test_level_2_validity_masks_value_and_sd(tmp_path):
    profiles = ozone.standard_atmosphere([20.0, 30.0, 40.0]).assign_coords(scene_type=2)
    ozone.write_harp(profiles.assign(O3_sd=0.1 * profiles["O3"]), tmp_path / "written.nc")
    product, dims = xr.load_dataset(tmp_path / "written.nc"), ("time", "vertical")
    product["O3_number_density_validity"] = (dims, np.int16([[0, 4, 0]]))
    product["number_density_validity"] = (dims, np.int16([[1, 0, 0]]))
    product.to_netcdf(tmp_path / "flagged.nc")
    result = ozone.read_harp(tmp_path / "flagged.nc")
    masked = {name: np.flatnonzero(x.isnull()).tolist() for name, x in result.items()}
    assert masked == {"O3": [1], "O3_sd": [1], "air": [0], "NO2": [], "NO3": [], "aerosol": []}
    assert result["scene_type"] == 2


def test_boolean_validity_masks_pixels():
    occultation = simulate_small(0)
    is_invalid = occultation["transmission"] > occultation["transmission"].median()
    models = [
        ozone.model(occultation.assign(transmission_validity=flags))
        for flags in (is_invalid, is_invalid.astype(int))
    ]
    observed = [model.rvs_to_values[model.observed_RVs[0]].eval() for model in models]
    np.testing.assert_array_equal(*observed)
