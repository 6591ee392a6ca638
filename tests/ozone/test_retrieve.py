from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from pymc_inverse import ozone
from pymc_inverse.backends import numba as compiler
from pymc_inverse.optimize.objective import evaluate_gradients
from pymc_inverse.ozone.results import Convergence
from pymc_inverse.ozone.sampler import load_model
from pymc_inverse.sampling.full_problem import build_full_problem
from pymc_inverse.steps.approximation import convert_approximation
from tests.ozone.cases import (
    QUIET,
    SPECIES,
    assert_same_posterior,
    compute_scores,
    invert,
    simulate_small,
)
from tests.support import get_shared_file

slow = pytest.mark.slow
OCCULTATION = simulate_small()
# Few unknowns, for the samplers without gradients and for NUTS.
COARSE = {
    "levels": [*range(12, 60, 4), 70, 85, 100],
    "priors": dict.fromkeys(["NO2", "NO3", "air"], ozone.Prior(sd=0.0)),
}
SMOOTH = simulate_small(atmosphere=None, noise=0.05)


@cache
def retrieve_default():
    return ozone.retrieve(OCCULTATION, **QUIET)


def test_default_run_converges_and_holds_the_truth():
    summary = retrieve_default().summary
    for name in SPECIES:
        assert summary[f"{name}_ess"].min() >= 400 and summary[f"{name}_r_hat"].max() <= 1.04
        assert np.abs(compute_scores(retrieve_default(), OCCULTATION, name)).max() < 4
        np.testing.assert_allclose(
            summary[name], retrieve_default().posterior[name].mean(("chain", "draw"))
        )
    assert (summary["O3_sd"] / summary["O3"])[1:].max() < 0.2  # the prior's is 0.8
    assert abs(summary["reduced_chi_square"].mean() - 1) < 5 * np.sqrt(2 / 480)
    first, second = retrieve_default().posterior["O3"].values
    assert not np.isin(first, second).any()
    assert len(az.summary(retrieve_default(), var_names="O3")) == 8


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("joint", {}),
        pytest.param("two_step", {}, marks=slow),
        pytest.param("joint", {"resolution": 3.0, "refraction": True}, marks=slow),
        pytest.param("joint", {"dilution": True, "refraction": True}, marks=slow),
        pytest.param("two_step", {"dilution": True, "refraction": True}, marks=slow),
    ],
)
def test_fisher_scoring_finds_mode_of_pymc_model(method, options):
    inversion = invert(OCCULTATION, method, **options)
    problem, mode = build_full_problem(load_model(inversion)), inversion.find_mode()
    fit, flat_mode = inversion.build_fit(list(mode)), np.concatenate(list(mode.values()))
    approximation = pmi.GaussianApproximation(mode, 1.0, fit.compute_jacobian(flat_mode))
    guess = convert_approximation(approximation, problem.layout)
    points = np.array([guess.mean, np.random.default_rng(0).normal(size=len(guess.mean))])
    at_mode, elsewhere = evaluate_gradients(problem.get_target(True), points)
    np.testing.assert_allclose(
        -elsewhere, fit.compute_cost(points[1])[1], atol=1e-6 * abs(elsewhere).max()
    )
    assert np.linalg.norm(pmi.gaussian.reference.pull_back(guess, at_mode)) < 1


@pytest.mark.parametrize(
    "occultation",
    [
        simulate_small(1, altitude=[30]),
        simulate_small(2, wavelength=[600.0]),
        simulate_small(3, altitude=[2, 5, 9, 20, 30], noise=0.2),  # saturated and dim
        simulate_small(4, altitude=[20, 20.1, 20.3, 33, 34, 70, 140], reference_transmission=0.4),
    ],
    ids=["one ray", "one pixel", "saturated", "uneven"],
)
@pytest.mark.slow
def test_any_geometry_is_right_and_needs_no_compiling(occultation):
    retrieve_default()
    before = len(compiler._loaded)
    actual = ozone.retrieve(occultation, **QUIET)
    # A dim of length 1 broadcasts, so it compiles its own density and stored variables.
    assert len(compiler._loaded) <= before + 2 * (1 in occultation["transmission"].shape)
    assert np.abs(compute_scores(actual, occultation)).max() < 4


@pytest.mark.filterwarnings("ignore:The chains have not converged")
@pytest.mark.slow
def test_seeded_draws_are_independent_of_earlier_calls():
    options = QUIET | {"draws": 150, "var_names": ["O3"]}
    first = ozone.retrieve(OCCULTATION, **options).posterior
    ozone.retrieve(simulate_small(5, altitude=[30, 40]), **options)
    reordered = OCCULTATION.isel(altitude=slice(None, None, -1))
    second = ozone.retrieve(reordered, **options | {"cores": 2}).posterior
    assert first["O3"].shape == (2, 150, 8) and list(first.data_vars) == ["O3"]
    xr.testing.assert_equal(first["O3"], second["O3"])


def test_target_ess_adds_draws():
    actual = ozone.retrieve(OCCULTATION, draws=50, ess=300, **QUIET | {"chains": 1})
    assert actual.posterior.sizes["draw"] == actual.sample_stats.sizes["draw"] > 50
    assert az.ess(actual, var_names=SPECIES).dataset.to_dataarray().min() >= 300


def test_a_poor_fit_and_a_short_run_are_reported():
    with pytest.warns(UserWarning) as caught:
        ozone.retrieve(OCCULTATION.assign(transmission_sd=0.002), draws=20, **QUIET)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "does not fit the spectra" in messages and "have not converged" in messages


def test_results_save_with_units(tmp_path):
    retrieve_default().to_netcdf(tmp_path / "result.nc")
    saved = xr.load_datatree(tmp_path / "result.nc")
    xr.testing.assert_equal(saved, retrieve_default())
    units = {name: saved.posterior[name].attrs["units"] for name in ("O3", "aerosol", "altitude")}
    assert units == {"O3": "cm-3", "aerosol": "km-1", "altitude": "km"}
    assert all("units" in x.attrs for x in saved.summary.data_vars.values())


def test_plots_show_a_result_of_format_version_1():
    saved = xr.load_datatree(Path(__file__).with_name("result_version_1.nc"))
    plots = ozone.plot_profiles(saved, "O3", truth=ozone.standard_atmosphere())
    median = plots.get_viz("median", "O3").get_xydata().T
    np.testing.assert_allclose(median[0], saved.posterior["O3"].median(("chain", "draw")))
    np.testing.assert_allclose(median[1], saved.posterior["altitude"])
    axes = ozone.plot_spectra(saved, 31).get_viz("figure").axes
    ray = saved.occultation.sel(altitude=30)
    expected = (ray["transmission"] - ray["predicted"]) / ray["transmission_sd"]
    np.testing.assert_allclose(axes[1].lines[0].get_ydata(), expected)
    plt.close("all")


@slow
def test_pymc_and_the_diagnostics_work_on_a_result():
    masked = OCCULTATION.copy(deep=True)
    masked["transmission"][2, 40] = np.nan
    actual = ozone.retrieve(masked, **QUIET).isel(draw=slice(100), missing_dims="ignore")
    with ozone.model(masked):
        again = pm.sample_posterior_predictive(actual, progressbar=False, random_seed=0)
        terms = pm.compute_log_likelihood(actual, progressbar=False).log_likelihood["transmission"]
        pmi.plots.plot_fit(actual, dim="wavelength", coords={"altitude": [26]})
        assert pmi.diagnostics.chi_square(actual)["n_data"] == 479
        residuals = pmi.diagnostics.residuals(actual, draws=2)["residual"]["transmission"]
    for array in (actual.observed_data["transmission"], residuals[0, 0]):
        assert np.argwhere(array.isnull().values).tolist() == [[2, 40]]
    errors = (again.posterior_predictive["transmission"] - masked["transmission"]) / 0.01
    assert errors.std() == pytest.approx(np.sqrt(2), rel=0.1)
    assert np.abs(terms[..., 2, 40]).max() < 1e-12
    assert terms.mean() == pytest.approx(-np.log(0.01 * np.sqrt(2 * np.pi)) - 0.5, abs=0.16)


@slow
def test_two_steps_agree_with_the_joint_posterior_for_a_bright_star():
    actual = ozone.retrieve(OCCULTATION, "two_step", **QUIET)
    two, joint = actual.summary, retrieve_default().summary
    assert np.abs((two["O3"] - joint["O3"]) / joint["O3_sd"]).max() < 0.5
    np.testing.assert_allclose(two["O3_sd"], joint["O3_sd"], rtol=0.25)
    assert actual.spectral_fit["covariance"].shape == (8, 5, 5)


@slow
@pytest.mark.parametrize(
    ("step", "draws"),
    [
        (pmi.SCAM, 500),
        (partial(pmi.PCN, reference="laplace"), 500),
        (lambda: pm.NUTS(target_accept=0.9), 1000),
    ],
    ids=["scam", "pcn", "nuts"],
)
def test_other_steps_give_the_same_posterior(step, draws):
    reference = ozone.retrieve(SMOOTH, draws=3000, **COARSE, **QUIET)
    assert_same_posterior(
        ozone.retrieve(SMOOTH, step=step, draws=draws, **COARSE, **QUIET), reference
    )


@slow
def test_a_changed_model_is_sampled():
    with ozone.model(SMOOTH, **COARSE) as model:
        reading = 1.05 * float(SMOOTH["true_O3"][4])
        pm.Normal("lidar", model["O3"][4], 1e-3 * reading, observed=reading)
    actual = ozone.retrieve(SMOOTH, model=model, **COARSE, **QUIET)
    assert actual.summary["O3"][4] == pytest.approx(reading, rel=1e-3)
    with pytest.raises(ValueError, match="of another one"):
        ozone.retrieve(simulate_small(altitude=[20, 30]), model=model, **COARSE)


@slow
def test_a_new_gas_is_retrieved_with_refraction_and_resolution():
    wavelength = np.linspace(240, 700, 921)
    bands = 1e-17 * np.exp(-(((wavelength - 370) / 40) ** 2)) * np.sin(wavelength / 2) ** 2
    median = 1e-3 * ozone.standard_atmosphere()["NO2"] * 100
    options = {
        "cross_sections": {"OClO": xr.DataArray(bands, {"wavelength": wavelength})},
        "priors": {"OClO": ozone.Prior(median)},
        "refraction": True,
        "resolution": 2.0,
    }
    occultation = simulate_small(pixel_count=300, **options)
    actual = ozone.retrieve(occultation, **options, **QUIET)
    assert all(
        np.abs(compute_scores(actual, occultation, name)).max() < 4 for name in ("O3", "OClO")
    )
    assert (actual.summary["OClO_sd"] / actual.summary["OClO"]).min() < 0.3


@slow
def test_ozone_is_within_3_percent_of_a_sage_profile_at_full_size():
    table = pd.read_csv(get_shared_file("ozone/sage2_198410_profiles.csv"))
    table = table[table.time == table.time[0]].set_index("Alt_Grid").rename_axis("altitude")
    truth = xr.Dataset({"O3": table.O3, "air": table.NMC_Dens, "temperature": table.NMC_Temp})
    occultation = ozone.simulate(truth, random_seed=0)
    actual = ozone.retrieve(occultation[["transmission", "transmission_sd"]], **QUIET)
    errors = (actual.summary["O3"] / occultation["true_O3"] - 1).sel(altitude=slice(20, 50))
    assert np.sqrt((errors**2).mean()) < 0.03


@pytest.mark.parametrize("chains", [1, 3])
def test_the_summarys_ess_and_r_hat_are_those_of_arviz(chains):
    values = np.exp(np.random.default_rng(0).normal(size=(chains, 50, 4))).repeat(2, axis=1)
    draws = xr.Dataset({"O3": (("chain", "draw", "altitude"), values)}, {"draw": range(100)})
    actual = Convergence(draws, SimpleNamespace(free={"O3": "O3"}))
    halves = values if chains > 1 else values.reshape(2, 50, 4)
    np.testing.assert_allclose(actual.ess["O3"], az.ess(values, chain_axis=0, draw_axis=1))
    np.testing.assert_allclose(actual.r_hat["O3"], az.rhat(halves, chain_axis=0, draw_axis=1))
