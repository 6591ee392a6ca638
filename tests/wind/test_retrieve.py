import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.linalg import block_diag
from scipy.special import logsumexp, softmax

import pymc_inverse as pmi
from pymc_inverse import wind
from pymc_inverse.steps import LabelGibbs
from tests.support import assert_mean, sample_step

INPUTS = ["sigma0", "incidence", "azimuth", "kp", "lat", "lon", "u_background", "v_background"]
UNIMODAL_PRIOR = wind.Prior(2.5, 215, 0.22, 0.5, mean=(9.0, 6.0))


def retrieve(swath, **options):
    defaults = {"draws": 50, "tune": 20, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
    return wind.retrieve(swath, progressbar=False, **defaults | options)


@pytest.fixture(scope="module")
def swath():
    """Both half-swaths across the date line near a pole, with land, a gap and missing beams."""
    cells = [18, 19, 20, 21, 22, 23, 24, 25]
    swath = wind.simulate(
        instrument="ascat",
        rows=7,
        cells=cells,
        start=(80, -160),
        prior=UNIMODAL_PRIOR,
        random_seed=0,
    )
    swath["sigma0"][3] = swath["sigma0"][:2, :2] = swath["sigma0"][5, 5, 0] = np.nan
    swath["kp"][6, 6, 1:] = swath["lat"][0, 0] = np.nan
    assert np.nanmax(swath["lon"]) - np.nanmin(swath["lon"]) > 300
    return swath


@pytest.fixture(scope="module")
def result(swath):
    return retrieve(swath[INPUTS])


def test_wind_retrieved_only_in_sea_cells(swath, result):
    sea, retrieval = swath["sigma0"].notnull().any("beam"), result["retrieval"]
    for name in "uv":
        draws = result["posterior"][name]
        assert draws.dims == ("chain", "draw", "row", "cell")
        assert (draws.notnull() == sea).all()
        np.testing.assert_allclose(retrieval[f"{name}_mean"], draws.mean(("chain", "draw")))
        np.testing.assert_allclose(retrieval[f"{name}_sd"], draws.std(("chain", "draw")))
        forecast = (swath[f"{name}_background"] - swath[name]).where(sea)
        assert ((retrieval[f"{name}_mean"] - swath[name]) ** 2).mean() < (forecast**2).mean() / 2
    np.testing.assert_allclose(retrieval["probability"].sum("ambiguity"), sea)
    assert len(az.summary(result, coords={"row": [4], "cell": [20], "site": [0]})) == 4


def test_result_independent_of_input_layout(swath, result):
    shuffled = swath[INPUTS].isel(row=[3, 0, 6, 1, 5, 2, 4], cell=slice(None, None, -1))
    shuffled = shuffled.transpose("beam", "cell", "row").set_coords(["lat", "lon"])
    actual = retrieve(shuffled.expand_dims("time"))["posterior"]["u"]
    xr.testing.assert_equal(actual.sortby(["row", "cell"]), result["posterior"]["u"])


@pytest.mark.parametrize(
    "likelihood",
    ["forward", wind.ForwardLikelihood(wind.CosineSeries.fit()), wind.InverseLikelihood(noise=0.2)],
    ids=["cmod5n", "series", "network"],
)
@pytest.mark.parametrize("has_forecast", [True, False])
def test_sampler_density_matches_model(swath, likelihood, has_forecast):
    swath = swath[INPUTS if has_forecast else INPUTS[:-2]]
    model = wind.model(swath, likelihood=likelihood, prior=replace(wind.ABOUT_FORECAST, tilt=0.7))
    transition, log_density = (
        LabelGibbs(model=model).transition,
        model.compile_logp(mode="FAST_COMPILE"),
    )
    distribution, differences = transition.prior, []
    for values in (
        *distribution.draw(np.random.default_rng(0), 2),
        np.zeros_like(distribution.mean),
    ):
        state = transition.build_state(values)
        prior = (
            stats.norm.logpdf(distribution.whitener @ state.departures.ravel()).sum()
            + distribution.log_determinant
        )
        expected = prior + state.log_likelihoods.sum()
        differences.append(log_density({"wind": values}) - expected)
    # The calibration's Jacobian is a constant.
    assert np.ptp(differences) < 1e-10 * abs(expected)


def test_mode_weights_match_the_enumeration_of_labels():
    """Four cells have 6⁴ sets of labels under the network, each with a Gaussian's integral."""
    swath = wind.simulate(rows=2, cells=[4, 5], prior=UNIMODAL_PRIOR, forecast=False, random_seed=1)
    # These data favor the true wind, so an opposite prior mean balances the mode weights.
    opposite_prior = replace(wind.WITHOUT_FORECAST, mean=(-9.0, -6.0), tilt=0)
    field = wind.model(swath, likelihood="inverse", prior=opposite_prior, errors=None)["wind"]
    mixtures, whitener = field.tag.likelihood.mixtures, field.tag.distribution.whitener.toarray()
    prior, log_weights, probabilities = np.linalg.inv(whitener.T @ whitener), [], []
    mean = field.tag.distribution.mean.ravel()
    for labels in itertools.product(range(mixtures.shape[1]), repeat=4):
        components = mixtures[np.arange(4), labels]
        noise, observed = (
            np.linalg.inv(block_diag(*components[:, [[3, 4], [4, 5]]])),
            components[:, 1:3].ravel(),
        )
        fit = stats.multivariate_normal.logpdf(observed, mean, prior + noise)
        log_weights.append(fit + components[:, 0].sum() + np.linalg.slogdet(noise)[1] / 2)
        gain = prior @ np.linalg.inv(prior + noise)
        probabilities.append(
            stats.norm.cdf((mean + gain @ (observed - mean)) / np.sqrt(np.diag(gain @ noise)))
        )
    exact = softmax(log_weights) @ np.array(probabilities)
    assert (np.abs(exact - 0.5) < 0.47).all()
    result = retrieve(swath, likelihood="inverse", prior=opposite_prior, errors=None, draws=1000)
    draws = result["posterior"]["wind"]
    assert_mean(draws.values.reshape(2, -1, 8) > 0, exact, min_ess=500)


def test_probabilities_match_quadrature_under_the_forward_model():
    swath = wind.simulate(rows=2, cells=[7], prior=UNIMODAL_PRIOR, forecast=False, random_seed=2)
    result, axis = retrieve(swath, errors=None, draws=1000), np.linspace(-20, 20, 400)
    u, v = (a.reshape(-1, 1) for a in np.meshgrid(axis, axis))
    supports = []
    for row in range(2):
        cell = swath.isel(row=row, cell=0)
        phi = np.degrees(np.arctan2(u, v)) - cell["azimuth"].values
        predicted = wind.cmod5n(np.hypot(u, v), phi, cell["incidence"].values)
        scale = np.sqrt((0.02**2 + 0.05**2) * predicted**2 + 1e-8)
        fit = stats.t.logpdf(cell["sigma0"].values, 6, predicted, scale).sum(axis=1)
        fit -= np.log1p(u**2 + v**2)[:, 0]  # the default prior's tilt
        is_in_support = fit > fit.max() - 11
        supports.append((np.hstack([u, v])[is_in_support], fit[is_in_support]))
    (first, first_log_density), (second, second_log_density) = supports
    whitener = wind.model(swath, errors=None)["wind"].tag.distribution.whitener.toarray()
    q = whitener.T @ whitener
    first_log_density = first_log_density - ((first @ q[:2, :2]) * first).sum(axis=1) / 2
    second_log_density = second_log_density - ((second @ q[2:, 2:]) * second).sum(axis=1) / 2
    weights = softmax(
        first_log_density + logsumexp(second_log_density - first @ q[:2, 2:] @ second.T, axis=1)
    )
    retrieval = result["retrieval"].isel(row=0, cell=0).dataset.dropna("ambiguity")
    ambiguities = np.stack([retrieval["u_ambiguity"], retrieval["v_ambiguity"]])
    ambiguities /= np.hypot(*ambiguities)
    exact = weights[(first @ ambiguities).argmax(axis=1) == 0].sum()
    assert 0.5 < exact < 0.97
    best = (result["posterior"]["wind"].values[:, :, 0] @ ambiguities).argmax(axis=-1) == 0
    assert_mean(best, exact, min_ess=500)
    assert retrieval["probability"][0] == pytest.approx(best.mean())


def test_skill_without_forecast():
    swath = wind.simulate(
        instrument="ascat", rows=25, cells=range(22, 43), forecast=False, random_seed=4
    )
    retrieval = retrieve(swath)["retrieval"]
    aligned = retrieval["u_mean"] * swath["u"] + retrieval["v_mean"] * swath["v"] > 0
    assert aligned.where(np.hypot(swath["u"], swath["v"]) > 3).mean() >= 0.95


@pytest.mark.slow
def test_one_cell_with_one_beam():
    swath = wind.simulate(rows=1, cells=[9], forecast=False, random_seed=0).isel(beam=[1])
    retrieval = retrieve(swath, likelihood="inverse")["retrieval"]
    assert retrieval["probability"].sum() == pytest.approx(1)
    assert retrieval["probability"].max() < 0.9


def test_format_1_results_are_plotted(result, tmp_path):
    result.to_netcdf(tmp_path / "saved.nc")
    for path in (tmp_path / "saved.nc", Path(__file__).with_name("retrieval_version_1.nc")):
        saved = xr.load_datatree(path)
        figure = wind.plot_winds(saved).get_viz("figure")
        figure.savefig(tmp_path / "map.png", dpi=30)
        arrows = figure.axes[0].collections[0]
        assert len(arrows.U) == saved["retrieval"]["u_mean"].count()
        assert np.ptp(arrows.X) < 1500  # not split at the date line


def test_arrows_point_downwind():
    swath = wind.simulate(rows=2, cells=[8, 9], start=(0, 0), prior=UNIMODAL_PRIOR, random_seed=0)
    result = retrieve(swath)
    arrows = wind.plot_winds(result, panels="mean").get_viz("figure").axes[0].collections[0]
    expected = np.arctan2(result["retrieval"]["u_mean"], result["retrieval"]["v_mean"])
    np.testing.assert_allclose(np.arctan2(arrows.U, arrows.V), expected.values.ravel(), atol=1e-3)


@pytest.mark.slow
def test_pymc_functions_accept_result(swath, result):
    with wind.model(swath) as model:
        predicted = pm.sample_posterior_predictive(result, random_seed=0, progressbar=False)
        pointwise = pm.compute_log_likelihood(result, extend_inferencedata=False, progressbar=False)
        u = model["u"].eval({model["wind"]: result["posterior"]["wind"].values[0, 0]})
    np.testing.assert_array_equal(u, result["posterior"]["u"][0, 0])
    ratios = predicted["posterior_predictive"]["sigma0"] / result["observed_data"]["sigma0"]
    assert ratios.median() == pytest.approx(1, abs=0.03)
    assert np.isfinite(pointwise["sigma0"]).all()


@pytest.mark.slow
def test_spawned_workers_give_the_same_draws(swath, result):
    spawned = retrieve(swath[INPUTS], cores=2, mp_ctx="spawn")
    xr.testing.assert_allclose(spawned["posterior"]["wind"], result["posterior"]["wind"])


@pytest.mark.slow
def test_hilbert_hmc_on_a_banded_reference_agrees_within_a_mode():
    smooth = replace(UNIMODAL_PRIOR, nugget=0.1)
    swath = wind.simulate(rows=8, cells=range(8, 13), prior=smooth, forecast=False, random_seed=0)
    gibbs = retrieve(swath, prior=smooth, draws=1000, thin=4)["posterior"]["wind"]
    start = {"wind": gibbs.mean(("chain", "draw")).values}
    with wind.model(swath, prior=smooth):
        fit = pmi.laplace(form="banded", initvals=start, random_seed=0)
        for steps in ([], [LabelGibbs()]):
            idata = sample_step([*steps, pmi.HilbertHMC(reference=fit)], initvals=start)
            error = az.mcse(gibbs.values, chain_axis=0, draw_axis=1)
            assert_mean(idata.posterior["wind"], start["wind"], reference_error=error)


@pytest.mark.slow
def test_banded_laplace_near_zero_wind():
    calm = replace(UNIMODAL_PRIOR, mean=(0.0, 0.0))
    swath = wind.simulate(rows=8, cells=range(6, 14), prior=calm, random_seed=0)
    assert np.hypot(swath["u"], swath["v"]).min() < 0.5
    draws = retrieve(swath)["posterior"]["wind"]
    start = {"wind": draws.mean(("chain", "draw")).values}
    fit = pmi.laplace(1, form="banded", initvals=start, model=wind.model(swath), random_seed=0)
    assert (abs(fit["mode"]["wind"] - start["wind"]) < 3 * draws.std(("chain", "draw"))).all()


def test_sample_selects_label_gibbs_for_a_wind_model(swath):
    options = {"tune": 5, "chains": 2, "cores": 1, "quiet": True, "var_names": ["wind"]}
    idata = pmi.sample(5, model=wind.model(swath), compute_convergence_checks=False, **options)
    assert idata.posterior.attrs["method"].startswith("LabelGibbs")
    assert idata.sample_stats["n_jumps"].sum() > 0


@pytest.mark.slow
def test_workers_start_from_script_without_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from pymc_inverse import wind\n"
        "result = wind.retrieve(wind.simulate(rows=2), draws=5, cores=2, progressbar=False)\n"
        "assert result.posterior.sizes['chain'] == 2\n"
    )
    subprocess.run([sys.executable, script], check=True, timeout=600)
