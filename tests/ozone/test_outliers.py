"""Unflagged spikes and hot columns are masked, and real absorption lines are not."""

from functools import cache

import numpy as np
import pytest
import xarray as xr

from pymc_inverse import ozone
from tests.ozone.cases import QUIET, SPECIES, compute_scores, invert, simulate_small
from tests.ozone.gomos_simulator import add_spikes, simulate_level_1, write_product
from tests.support import mark_slow_except

ALTITUDE = np.arange(16, 56, 3.0)
REFRACTED = {"dilution": True, "scintillation": True}
SCENES = {
    "straight": {},
    "refracted": REFRACTED,
    "twilight": REFRACTED | {"scene_type": "twilight"},
    "dim star": REFRACTED | {"noise": 0.1},
}


def draw_spikes(kind, shape, rng):
    """Return the spikes in sds of the noise."""
    is_hit, spikes = rng.random(shape) < 0.02, np.zeros(shape)
    if kind == "hot columns":
        spikes[:, rng.choice(shape[1], 5, replace=False)] = [3, -3, 6, -20, 500]
    elif kind == "clusters":
        for row, start in zip(spikes, rng.integers(shape[1], size=len(spikes)), strict=True):
            row[start : start + rng.integers(2, 9)] = rng.uniform(20, 200)
    elif kind == "any size and sign":
        spikes = is_hit * rng.choice([-1, 1], shape) * 10 ** rng.uniform(0, 8, shape)
    else:
        spikes = is_hit * {"small positive": 4.0, "small negative": -4.0}[kind]
    return spikes


@cache
def simulate_clean(scene):
    occultation = simulate_small(altitude=ALTITUDE, pixel_count=700, **SCENES[scene])
    return occultation, invert(occultation)


def compute_mode_shifts(inversion, expected):
    """Return the change in each log density at the mode, in the posterior sds of `expected`."""
    fit = expected.build_fit(list(expected.free))
    jacobian = fit.compute_jacobian(expected.joint_mode)
    root = np.linalg.inv(np.linalg.cholesky(np.eye(jacobian.shape[1]) + jacobian.T @ jacobian))
    sds = np.linalg.norm([fit.unwhiten(row) for row in root], axis=0)
    return fit.unwhiten(inversion.joint_mode - expected.joint_mode) / sds


@pytest.mark.parametrize(
    "kind", ["any size and sign", "small positive", "small negative", "hot columns", "clusters"]
)
@pytest.mark.parametrize("scene", mark_slow_except(list(SCENES), ["straight"]))
def test_spikes_are_masked_and_do_not_move_the_mode(scene, kind):
    clean, expected = simulate_clean(scene)
    spikes = draw_spikes(kind, clean["transmission"].shape, np.random.default_rng(1))
    spiked = clean["transmission"] + spikes * clean["transmission_sd"]
    actual = invert(clean.assign(transmission=spiked))
    assert not expected.is_outlier.any()
    assert actual.is_outlier[np.abs(spikes) > (0 if kind == "hot columns" else 10)].all()
    assert actual.is_outlier[spikes == 0].mean() < 0.005
    # An independent error of this rms lowers the coverage of a 90% interval to 85%.
    assert np.sqrt(np.mean(compute_mode_shifts(actual, expected) ** 2)) < 0.55


@pytest.mark.parametrize("seed", mark_slow_except(list(range(10)), [0]))
@pytest.mark.parametrize("method", mark_slow_except(["joint", "two_step"], ["joint"]))
def test_default_retrieval_holds_truth_and_reports_outliers(method, seed, tmp_path):
    flagged = ozone.simulate(
        altitude=ALTITUDE, invalid_fraction=0.02, random_seed=seed, **REFRACTED
    )
    result = ozone.retrieve(flagged.drop_vars("transmission_validity"), method, **QUIET)
    assert ("binned" in result.posterior.attrs["method"]) == (method == "joint")
    for name in SPECIES:
        assert np.abs(compute_scores(result, flagged, name)).max() < 4
    spectra, is_spike = result["occultation"], flagged["transmission_validity"].values != 0
    is_outlier = spectra["outlier"].values
    # 95% of the spikes exceed 5 sds.
    assert is_outlier[is_spike].mean() > 0.9 and is_outlier[~is_spike].mean() < 0.001
    np.testing.assert_array_equal(spectra["transmission"].isnull(), is_outlier)
    np.testing.assert_array_equal(result.summary["outliers"], is_outlier.sum(axis=1))
    result.to_netcdf(tmp_path / "result.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "result.nc"), result)


@pytest.mark.slow
def test_batch_masks_spikes_in_a_file_and_resumes(tmp_path):
    product, truth = simulate_level_1(0, noise=0.01, ray_step=4.0, pixel_count=200)
    spikes = add_spikes(product, 0.02, seed=0)[::-1]
    arguments = [write_product(product, tmp_path / "star.nc")], tmp_path / "results"
    options = {"cores": 1, "random_seed": 0, "progressbar": False}
    batch = ozone.retrieve_many(*arguments, **options)
    summary = batch.isel(occultation=0)
    errors = (summary["O3"].values - truth["O3"].values) / summary["O3_sd"].values
    assert summary["warning"] == "" and np.abs(errors[truth["altitude"] < 35]).max() < 4
    [file] = arguments[1].glob("*.nc")
    is_outlier = xr.load_datatree(file)["occultation"]["outlier"].values
    assert is_outlier[np.abs(spikes) > 10].all() and is_outlier.sum() == summary["outliers"].sum()
    xr.testing.assert_equal(ozone.retrieve_many(*arguments, **options), batch)
    with pytest.raises(ValueError, match="mask_outliers was True and is now False"):
        ozone.retrieve_many(*arguments, mask_outliers=False, **options)


@pytest.mark.parametrize("ratio", [1, 100])
@pytest.mark.parametrize("lines", [[350], [250, 350, 351, 550]], ids=len)
@pytest.mark.parametrize("scene", mark_slow_except(["straight", "refracted"], ["straight"]))
def test_absorption_lines_of_one_pixel_are_kept(scene, lines, ratio):
    """The gas has `ratio` times the amount that its prior expects."""
    wavelength, section = np.linspace(250, 690, 700), np.zeros(700)
    section[lines] = 2e-17 * np.arange(1, len(lines) + 1)
    median = 0.1 * ozone.standard_atmosphere()["NO2"]
    options = {
        "cross_sections": {"X": xr.DataArray(section, {"wavelength": wavelength})},
        "priors": {"X": ozone.Prior(median)},
    }
    atmosphere = xr.Dataset({"X": ratio * median})
    occultation = simulate_small(atmosphere=atmosphere, pixel_count=700, **options, **SCENES[scene])
    assert not invert(occultation, **options).is_outlier.any()
    occultation["transmission"][4, 400] -= 0.2
    assert np.argwhere(invert(occultation, **options).is_outlier).tolist() == [[4, 400]]


@pytest.mark.parametrize(
    "options",
    [{"altitude": [30]}, {"wavelength": [600.0]}, {"pixel_count": 12}, {"noise": 1e-5}],
    ids=lambda options: next(iter(options)),
)
def test_extreme_values_are_masked_in_any_geometry(options):
    occultation = simulate_small(**options)
    occultation["transmission"][0, 0], occultation["transmission"][-1, -1] = -7.0, 1e30
    is_outlier = invert(occultation).is_outlier
    assert np.flatnonzero(is_outlier).tolist() == [0, is_outlier.size - 1]


def test_misfit_is_not_hidden_by_masking():
    clean = simulate_clean("straight")[0]
    understated = clean.assign(transmission_sd=clean["transmission_sd"] / 5)
    blurred = simulate_small(pixel_count=1416, noise=0.001, resolution=4.0)
    assert not invert(understated).is_outlier.any() and not invert(blurred).is_outlier.any()


def test_flagged_pixels_are_not_outliers_and_masking_can_be_disabled():
    flagged = simulate_small(pixel_count=200, invalid_fraction=0.02)
    assert not invert(flagged).is_outlier.any()
    inversion = invert(flagged.drop_vars("transmission_validity"), mask_outliers=False)
    np.testing.assert_array_equal(inversion.arrays["measured"], flagged["transmission"])


def test_large_fraction_of_outliers_is_reported():
    flagged = simulate_small(pixel_count=200, invalid_fraction=0.15)
    with pytest.warns(UserWarning, match=r"1\d% of the pixels were masked as outliers"):
        ozone.retrieve(flagged.drop_vars("transmission_validity"), **QUIET)


@pytest.mark.slow
def test_unmasked_spikes_that_ruin_the_fit_give_a_clear_error():
    options = {"dilution": True, "scintillation": True, "random_seed": 7}
    spectra = ozone.simulate(altitude=np.arange(16, 52, 3), **options)
    rng, shape = np.random.default_rng(1), spectra["transmission"].shape
    spikes = (rng.random(shape) < 0.02) * np.exp(rng.uniform(np.log(3), np.log(300), shape))
    spikes[:, 1100] += 8
    spectra["transmission"] += 0.01 * spikes
    with pytest.raises(ValueError, match=r"does not fit the spectra.*mask_outliers=True"):
        ozone.retrieve(spectra, mask_outliers=False, random_seed=0, progressbar=False)
