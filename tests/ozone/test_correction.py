"""Dilution, scintillation and background light in the likelihood."""

from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from scipy.special import softmax

import pymc_inverse as pmi
from pymc_inverse import ozone
from pymc_inverse.ozone.fitting.correlated_noise import BACKGROUND
from tests.ozone import gomos_simulator
from tests.ozone.cases import (
    QUIET,
    SPECIES,
    assert_same_posterior,
    compute_scores,
    invert,
    simulate_small,
)

slow = pytest.mark.slow
DILUTED = simulate_small(dilution=True, scintillation=True, pixel_count=150)


def divide_by_dilution(occultation):
    names = ["transmission", "transmission_sd"]
    return occultation.assign(occultation[names] / occultation["true_dilution"])


@cache
def retrieve_diluted():
    return ozone.retrieve(DILUTED, **QUIET)


def test_spectra_match_separately_traced_rays():
    product, truth = gomos_simulator.simulate_level_1(
        1, noise=1e-12, ray_step=4.0, pixel_count=30, scintillation=0.0
    )
    profiles = gomos_simulator.draw_atmosphere(np.random.default_rng([2010, 1]))
    atmosphere = xr.Dataset(
        {name: ("altitude", x) for name, x in profiles.items()},
        {"altitude": gomos_simulator.LEVELS},
    )
    coords = {"altitude": truth["altitude"].values, "wavelength": product["wavelength"].values}
    simulated = ozone.simulate(atmosphere, noise=1e-12, dilution=True, **coords)
    # The two average the roughness of the air over different ranges of altitude.
    loss, expected_loss = 1 - simulated["true_dilution"].values, 1 - truth["dilution"].values
    np.testing.assert_allclose(loss, expected_loss, rtol=0.1, atol=1e-3)
    assert expected_loss[0] > 0.5

    expected = product["wavelength_photon_transmittance"].values[::-1] / (
        1 - expected_loss[:, None]
    )
    achromatic = ozone.simulate(atmosphere, noise=1e-12, refraction="traced", **coords)
    errors, achromatic_errors = (
        np.abs(np.log((x["transmission"].values / expected)[expected > 0.01]))
        for x in (divide_by_dilution(simulated), achromatic)
    )
    # Chromatic refraction is explained, but for the part that depends on that roughness.
    assert achromatic_errors.max() > 0.02 and errors.max() < achromatic_errors.max() / 3


def test_dilution_grows_with_sensor_distance():
    near, far = (
        1
        / invert(
            DILUTED.assign(sensor_altitude=x, air=DILUTED["true_air"]),
            dilution=True,
            priors={"air": ozone.Prior(sd=0.0)},
        ).correction.dilution
        - 1
        for x in (400.0, 800.0)
    )
    tangent = 6371 + DILUTED["altitude"].values
    expected = np.sqrt((7171**2 - tangent**2) / (6771**2 - tangent**2))
    np.testing.assert_allclose(far / near, expected, rtol=0.01)


@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_dilution_is_detected_only_where_present(noise):
    options = {"altitude": np.arange(14, 50, 1.5), "pixel_count": 700, "noise": noise}
    occultation = simulate_small(dilution=True, scintillation=True, **options)
    undiluted = simulate_small(refraction="traced", **options)
    assert invert(occultation).correction.dilution_probability > 0.99
    for data in (divide_by_dilution(occultation), undiluted.drop_vars("reference_transmission")):
        correction = invert(data).correction
        assert correction.dilution_probability < 0.01
        assert (correction.reference == 1).all()


def test_dilution_multiplies_a_reference_that_lacks_it():
    scaled = {name: 0.9 * DILUTED[name] for name in ("transmission", "transmission_sd")}
    occultation = DILUTED.assign(**scaled, reference_transmission=0.9)
    assert (invert(occultation, dilution=False).correction.reference == 0.9).all()
    correction = invert(occultation).correction
    assert correction.dilution_probability > 0.99
    at_500_nm = correction.reference[:, np.searchsorted(DILUTED["wavelength"], 500)]
    np.testing.assert_allclose(at_500_nm, 0.9 * correction.dilution, rtol=0.01)


def test_straight_rays_and_disabled_options_have_no_correction():
    assert invert(simulate_small()).correction is None
    assert invert(DILUTED, dilution=False, scintillation=False).correction is None
    with pytest.raises(ValueError, match="`dilution=True` needs refracted rays"):
        invert(simulate_small(), dilution=True)


def compute_log_density_errors(inversion, draws):
    """Return the exact log density minus the sampled one, for (draw, variable) white noise.

    The errors are integrated out anew at each draw, by the filter that `test_correlated_noise`
    compares with the dense covariance.
    """
    correction, fit = inversion.correction, inversion.build_fit(list(inversion.free))
    weights, errors = 1 / inversion.data["transmission_sd"].values, []
    measured = inversion.data["transmission"].values * weights
    for white in draws:
        transmission = inversion.optics.compute_transmission(fit.compute_densities(white))
        log_factor = correction.errors.log_factor
        for _ in range(5):
            snr = correction.fixed_reference * transmission * np.exp(log_factor) * weights
            residuals = measured - snr + snr * log_factor
            log_factor = correction.noise.condition(snr, weights, residuals)[:BACKGROUND].sum(0)
        log_likelihood = correction.noise.compute_log_evidence(snr, weights, residuals[..., None])
        errors.append(log_likelihood.sum() - white @ white / 2 + fit.compute_cost(white)[0])
    return np.array(errors)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (0, {"noise": 0.005}),
        (0, {"noise": 0.1}),
        *((seed, {"scene_type": "twilight"}) for seed in range(10)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The `scene_type` is", "ignore:The spectra do not show")
@slow
def test_intervals_hold_85_to_95_percent_of_exact_posterior(seed, options):
    """Importance weights turn the draws into those of the exactly marginalised likelihood."""
    data = simulate_small(seed, dilution=True, scintillation=True, pixel_count=150, **options)
    inversion, result = invert(data), ozone.retrieve(data, **QUIET)
    posterior = result.posterior.dataset.stack(sample=("chain", "draw")).transpose("sample", ...)
    errors = compute_log_density_errors(
        inversion, np.hstack([posterior[name].values for name in inversion.free])
    )
    lower, upper = ([result.summary[f"{x}_{end}"] for x in SPECIES] for end in ("lower", "upper"))
    values = np.stack([posterior[name] for name in SPECIES], axis=1)
    masses = np.average((values > lower) & (values < upper), axis=0, weights=softmax(errors))
    print(f"sd of the error: {errors.std():.2f}; masses {masses.min():.3f} to {masses.max():.3f}")
    assert ((masses > 0.85) & (masses < 0.95)).all()
    if "scene_type" not in options:  # without an additive error, the model is nearly log-linear
        assert errors.std() < 0.3


@pytest.mark.parametrize(
    "occultation",
    [
        simulate_small(1, altitude=[30], dilution=True),
        simulate_small(2, wavelength=[600.0], dilution=True),
        simulate_small(3, altitude=[2, 5, 9, 20, 30], noise=0.2, dilution=True, scintillation=True),
        simulate_small(4, altitude=[20, 20.1, 70, 149.5], dilution=True),
        DILUTED.assign(transmission=DILUTED["transmission"].where(DILUTED["altitude"] != 22)),
    ],
    ids=["one ray", "one pixel", "saturated", "uneven", "masked ray"],
)
@pytest.mark.filterwarnings("ignore:The spectra do not show")
@pytest.mark.parametrize("method", ["joint", "two_step"])
@slow
def test_unusual_geometry_is_retrieved(occultation, method):
    result = ozone.retrieve(occultation, method, dilution=True, **QUIET)
    assert np.abs(compute_scores(result, occultation)).max() < 4


def test_result_holds_truth_and_fitted_errors(tmp_path):
    result = retrieve_diluted()
    for name in SPECIES:
        assert np.abs(compute_scores(result, DILUTED, name)).max() < 4
    summary = result["summary"]
    np.testing.assert_allclose(summary["dilution"], DILUTED["true_dilution"], rtol=0.25)
    assert abs(summary["reduced_chi_square"].mean() - 1) < 5 * np.sqrt(2 / 1200)
    result.to_netcdf(tmp_path / "result.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "result.nc"), result)
    residuals = ozone.plot_spectra(result, 19).get_viz("figure").axes[1].lines[0].get_ydata()
    assert np.std(residuals) < 1 + 5 / np.sqrt(2 * 150)
    plt.close("all")


@slow
def test_ambiguous_dilution_is_reported():
    with pytest.warns(UserWarning, match="do not show whether they hold dilution"):
        ozone.retrieve(
            simulate_small(altitude=[30, 38], wavelength=[600.0], dilution=True), **QUIET
        )


@slow
def test_two_steps_agree_with_joint_posterior():
    two_step, joint = ozone.retrieve(DILUTED, "two_step", **QUIET), retrieve_diluted().summary
    assert two_step.spectral_fit["line_density"][0].isnull().all()  # the lowest ray is dark
    for name in SPECIES:
        assert np.abs((two_step.summary[name] - joint[name]) / joint[f"{name}_sd"]).max() < 0.5
    assert two_step.spectral_fit["covariance"].shape == (8, 5, 5)


@slow
def test_other_sampler_on_public_model_gives_same_posterior():
    options = {
        "levels": [*range(12, 60, 4), 70, 85, 100],
        "priors": dict.fromkeys(["NO2", "NO3"], ozone.Prior(sd=0.0)),
    }
    occultation = simulate_small(atmosphere=None, noise=0.05, dilution=True, scintillation=True)
    expected = ozone.retrieve(occultation, draws=3000, **options, **QUIET)
    with ozone.model(occultation, **options):
        result = pmi.sample(1000, **QUIET)
    for name in ("O3", "aerosol", "air"):
        assert_same_posterior(result, expected, name)


@slow
@pytest.mark.parametrize(
    "options", [{"scene_type": "twilight"}, {"scene_type": "bright", "resolution": 2.0}], ids=str
)
def test_background_and_invalid_pixels_are_allowed_for(options):
    occultation = simulate_small(pixel_count=500, dilution=True, invalid_fraction=0.02, **options)
    resolution = options.get("resolution")
    with pytest.warns(UserWarning, match=f"`scene_type` is {options['scene_type']}"):
        result = ozone.retrieve(occultation, bright_limb=True, resolution=resolution, **QUIET)
    for name in SPECIES:
        assert np.abs(compute_scores(result, occultation, name)).max() < 4
    assert abs(result.summary["reduced_chi_square"].mean() - 1) < 5 * np.sqrt(2 / 4000)


def test_reference_that_includes_the_dilution_is_used_unchanged():
    reference = DILUTED["transmission"] / divide_by_dilution(DILUTED)["transmission"]
    correction = invert(DILUTED.assign(reference_transmission=reference)).correction
    np.testing.assert_allclose(correction.reference, reference)
    assert correction.dilution_probability < 0.01
