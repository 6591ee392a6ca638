from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from pymc_inverse import ozone
from pymc_inverse.model.full_model import check_same_data
from pymc_inverse.ozone.optics import Options
from tests.ozone.cases import SPECIES, invert, simulate_small
from tests.support import mark_slow_except

CLEAN = simulate_small()
AIR = ozone.standard_atmosphere(CLEAN.altitude).air
STANDARD = ozone.standard_atmosphere()
O3 = ozone.cross_sections()["O3"]


def build_arrays(occultation, **options):
    return invert(occultation, **options).arrays


def compute_cost(occultation):
    inversion = invert(occultation)
    fit = inversion.build_fit(list(inversion.free))
    return fit.compute_cost(np.zeros(fit.ends[-1]))[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.isel(altitude=slice(None, None, -1)),
        lambda x: x.isel(wavelength=np.random.default_rng(0).permutation(60)),
        lambda x: x.transpose("wavelength", "altitude"),
        lambda x: x.assign(transmission_sd=0.01).drop_vars("reference_transmission"),
        lambda x: x.assign(reference_transmission=xr.ones_like(x.altitude)),
        lambda x: x.assign_coords(altitude=x.altitude.astype(int)),
        lambda x: x.assign(air=np.nan * AIR),
        lambda x: x.set_coords("temperature"),
        lambda x: x.reindex(altitude=[np.nan, *x.altitude.values, 170.0]),
    ],
)
def test_other_layouts_give_the_same_model(change):
    np.testing.assert_equal(build_arrays(change(CLEAN)), build_arrays(CLEAN))


@pytest.mark.parametrize(
    ("name", "value"),
    [("transmission", np.nan), ("transmission_sd", np.nan), ("transmission_sd", np.inf)],
)
def test_a_masked_pixel_equals_a_dropped_pixel(name, value):
    masked = CLEAN.copy(deep=True)
    masked["transmission_sd"][:, 30] = 0.0  # as fill values often are
    masked[name][:, 30] = value
    assert compute_cost(masked) == pytest.approx(
        compute_cost(CLEAN.drop_isel(wavelength=30)), rel=1e-12
    )


def test_wavelengths_beyond_the_tables_are_dropped_with_a_warning():
    wide = CLEAN.reindex(wavelength=[*CLEAN.wavelength.values, 760.0], method="nearest")
    with pytest.warns(UserWarning, match="1 wavelengths lie outside the 248 to 690 nm"):
        np.testing.assert_equal(build_arrays(wide), build_arrays(CLEAN))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign_coords(altitude=1000 * x.altitude), "metres.*kilometres"),
        (lambda x: x.assign_coords(wavelength=x.wavelength / 1000), "nanometres"),
        (lambda x: x.assign(transmission_sd=0.0), "`transmission_sd` must be positive"),
        (lambda x: x.assign(transmission_sd=-x.transmission_sd), "positive.*14 km and 250 nm"),
        (lambda x: x.assign(reference_transmission=-1.0), "cannot be negative"),
        (lambda x: x.assign(transmission=100 * x.transmission), "not a percentage"),
        (lambda x: x.assign(transmission=np.nan * x.transmission), "Every pixel is masked"),
        (lambda x: x.assign(air=1e6 * AIR), "'air'.*must be in cm-3"),
        (lambda x: x.assign(temperature=x.temperature - 273), "'temperature' is negative"),
        (lambda x: x.rename(temperature="Temperature"), "Rename it"),
        (lambda x: x.drop_vars("transmission_sd"), "no `transmission_sd`"),
        (lambda x: x.drop_vars("altitude"), "no `altitude`"),
        (lambda x: x.isel(altitude=[0, 1, 1]), "19 km more than once"),
        (lambda x: x.assign_coords(altitude=x.altitude - 15), "-1 km passes below"),
        (lambda x: x.assign(air=AIR.where(AIR.altitude != 22, 0)), "at 22 km.*fill value"),
        (lambda x: x.assign(temperature=x.temperature.where(x.altitude < 50, 9999)), "fill value"),
        (lambda x: x.assign(transmission=x.transmission.astype(str)), "must hold real numbers"),
        (lambda x: x.isel(altitude=[]), "No ray"),
        (lambda x: x.isel(wavelength=[]), "No `wavelength`"),
        (lambda x: x.assign_attrs(refraction="yes"), "`refraction` must be"),
        (lambda x: x.expand_dims("time"), r"`transmission` is on \('time'"),
    ],
)
def test_bad_data_get_a_clear_error(change, message):
    with pytest.raises(ValueError, match=message):
        ozone.retrieve(change(CLEAN))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "twostep"}, "'joint' or 'two_step'"),
        ({"cross_sections": {"O3": 1e-4 * O3}}, "unit seems wrong"),
        ({"cross_sections": {"o3": O3}}, "'o3' has a cross-section but no prior"),
        ({"cross_sections": {"O3": O3.values}}, "must be a DataArray"),
        ({"priors": {"ozone": ozone.Prior(sd=1.0)}}, "`priors` has 'ozone'"),
        ({"priors": dict.fromkeys(SPECIES, ozone.Prior(sd=0.0))}, "nothing to retrieve"),
        ({"levels": np.arange(0, 1e5, 1e3)}, "metres"),
        ({"levels": np.linspace(0, 100, 10**4)}, "the maximum is"),
        ({"resolution": 0.1}, "cannot be finer than the 0.8 nm"),
        ({"refraction": "yes"}, "`refraction` must be"),
        ({"earth_radius": 6.371e6}, "must be in km"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 10**12}, "The draws would take"),
        ({"ess": 1e15}, "The draws would take"),
        ({"chains": 0}, "chains must be"),
        ({"target_accept": 90}, "target_accept must be"),
        ({"refracton": True}, "'refracton' is neither"),
        ({"priors": [ozone.Prior()]}, "dict by species"),
        ({"priors": {"O3": ozone.Prior(1e6 * STANDARD.O3)}}, "must be in cm-3"),
        ({"priors": {"O3": ozone.Prior(1e6 * STANDARD.O3 / STANDARD.air)}}, "must be in cm-3"),
        ({"priors": {"aerosol": ozone.Prior(STANDARD.aerosol.assign_attrs(units="1/m"))}}, "km-1"),
        ({"cross_sections": {"O3": O3.where(O3.wavelength < 680, -999)}}, "fill values"),
        ({"cross_sections": {"O3": O3.where(O3.wavelength < 680, np.inf)}}, "fill values"),
        ({"cross_sections": {"O3": np.nan * O3}}, "two or more wavelengths"),
        ({"cross_sections": {"O3": O3.assign_coords(wavelength=10 * O3.wavelength)}}, "nanometres"),
        ({"cross_sections": {"O3": O3.assign_coords(wavelength=3 * O3.wavelength)}}, "share no"),
        ({"cross_sections": {"O3": O3.assign_coords(temperature=[*"abcd"])}}, "numeric coordinate"),
    ],
)
def test_bad_options_get_a_clear_error(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ozone.retrieve(CLEAN, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ozone.simulate(altitude=[]), "one or more numbers"),
        (lambda: ozone.simulate(altitude=[[20, 30]]), "in a 1-D array"),
        (lambda: ozone.simulate(wavelength=[np.nan]), "contains NaN"),
        (lambda: ozone.simulate(noise=[0.1, 0.2]), r"`noise` has shape \(2,\)"),
        (lambda: ozone.simulate(STANDARD[[]]), "has no variables"),
        (lambda: ozone.simulate(noise=0), "must be positive"),
        (lambda: ozone.simulate(altitude=np.ones(10**6), wavelength=np.ones(10**6)), "would take"),
        (lambda: ozone.standard_atmosphere([20_000]), "metres"),
        (lambda: ozone.path_weights([20_000], [10, 30]), "metres"),
        (lambda: ozone.path_weights([20], [10, 30], air=[1e18]), "one for each"),
        (lambda: ozone.path_weights([20], [10, 30], air=[1e18, -1]), "one for each"),
        (lambda: ozone.gaussian_response([300], [290, 310], 0), "`width` must be"),
        (lambda: ozone.gaussian_response([300], [310, 290], 1), "increase strictly"),
        (lambda: ozone.gaussian_response([900], [290, 310], 1), "beyond"),
        (lambda: ozone.write_harp(CLEAN, "unwritten.nc"), "`profiles` needs"),
        (lambda: ozone.retrieve_many([CLEAN], ess=-1), "ess must be"),
    ],
)
def test_the_parts_refuse_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_refraction_is_the_occultations_own_unless_it_is_given():
    uncorrected = {"dilution": False, "scintillation": False}
    refraction = simulate_small(refraction=True)
    paths = build_arrays(refraction, **uncorrected)["paths"]
    assert not np.allclose(paths, build_arrays(CLEAN)["paths"])
    np.testing.assert_equal(paths, build_arrays(CLEAN, refraction=True, **uncorrected)["paths"])
    np.testing.assert_equal(
        build_arrays(refraction, refraction=False)["paths"], build_arrays(CLEAN)["paths"]
    )
    np.testing.assert_equal(build_arrays(CLEAN.drop_attrs()), build_arrays(CLEAN, refraction=False))
    harp = ozone.read_harp(Path(__file__).with_name("harp_level_1.nc"))
    expected = build_arrays(harp.assign_attrs(refraction=False))
    np.testing.assert_equal(expected, build_arrays(harp, refraction=False))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.drop_attrs(),
        lambda x: xr.merge([x["transmission"], x["transmission_sd"]], compat="equals"),
        lambda x: xr.Dataset({name: x[name] for name in ("transmission", "transmission_sd")}),
        lambda x: x.drop_attrs().reset_coords("refraction"),
        lambda x: xr.load_dataset(x.drop_attrs().to_netcdf()),
        lambda x: x.drop_vars("refraction"),
    ],
    ids=["drop_attrs", "merge", "rebuilt", "variable", "file", "attribute only"],
)
@pytest.mark.parametrize("refraction", [True, "traced"])
def test_refraction_survives_xarray_operations(refraction, change):
    harp = ozone.read_harp(Path(__file__).with_name("harp_level_1.nc"))
    occultation = harp if refraction == "traced" else simulate_small(refraction=True)
    assert Options().read_occultation(change(occultation)).attrs["refraction"] == refraction


def test_diluted_spectra_without_refraction_are_refused():
    diluted = simulate_small(pixel_count=300, dilution=True, scintillation=True)
    with pytest.raises(ValueError, match=r"no `refraction`.*hold refractive dilution"):
        invert(diluted.drop_vars("refraction").drop_attrs())


def test_own_cross_sections_may_be_in_any_order():
    reordered = O3.T.isel(wavelength=slice(None, None, -1), temperature=[2, 0, 3, 1])
    np.testing.assert_equal(
        build_arrays(CLEAN, cross_sections={"O3": reordered}), build_arrays(CLEAN)
    )


def test_given_air_narrows_its_prior_and_extends_above_the_top_ray():
    optics = invert(CLEAN.assign(air=1.1 * AIR)).optics
    assert optics.priors["air"].sd == 0.02
    np.testing.assert_allclose(
        optics.medians[-1], 1.1 * ozone.standard_atmosphere(optics.levels).air
    )


@pytest.mark.parametrize(
    "sampler", mark_slow_except(["pm.sample", "pmi.sample", "laplace"], ["pm.sample"])
)
def test_masked_pixel_is_nan_in_observed_data(sampler):
    occultation = simulate_small(altitude=[25, 35], pixel_count=20)
    occultation["transmission"][1, 7] = np.nan
    options = {"tune": 0, "chains": 1, "random_seed": 0, "quiet": True}
    with ozone.model(occultation) as model:
        if sampler == "laplace":
            result = pmi.laplace(5, random_seed=0)
        else:
            run = pm.sample if sampler == "pm.sample" else pmi.sample
            result = run(5, step=pmi.PCN(reference="prior"), **options)
    np.testing.assert_equal(
        result.observed_data["transmission"].values, occultation["transmission"].values
    )
    check_same_data(model, result)
    assert np.isfinite(result.posterior["O3"]).all()
