"""`pmi.sample` selects the expected method for each kind of model, and is correct."""

import itertools
import logging
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_inverse as pmi
from pymc_inverse.model.solvers import emulator
from pymc_inverse.sampling import pilot
from tests.real_data.test_nile import SMOOTHER
from tests.steps import test_awkward_models as awkward
from tests.support import assert_mean, assert_moments, sample_step

QUIET = {"cores": 1, "random_seed": 1, "progressbar": False, "compute_convergence_checks": False}


def get_method(idata):
    return idata.posterior.attrs["method"].split(":")[0]


@pytest.mark.parametrize("options", [{}, {"discard_tuned_samples": True}], ids=["direct", "pm"])
def test_linear_gaussian_model_selects_exact_draws(options, caplog):
    with pmi.problems.nile(), caplog.at_level(logging.INFO, logger="pymc.inverse"):
        idata = pmi.sample(**QUIET, **options)
        pm.compute_log_likelihood(idata, progressbar=False)
    assert caplog.messages == ["Sampling by exact draws, because the model is linear and Gaussian."]
    level = idata.posterior["level"]
    assert level.dims == ("chain", "draw", "year")
    assert_moments(level, SMOOTHER["smoothed_mean"], SMOOTHER["smoothed_var"], min_ess=2500)
    assert idata.log_likelihood["volume"].shape == (4, 1000, 100)


@pytest.mark.parametrize(("gradient", "expected"), [(True, "HilbertHMC"), (False, "EmulatedHMC")])
def test_count_data(gradient, expected):
    counts = np.arange(40) % 8
    with pm.Model():
        u = pm.Normal("u", shape=40)
        log_rate = u if gradient else pmi.ForwardModel(lambda u: u, 40)(u)
        pm.Poisson("y", pm.math.exp(log_rate), observed=counts)
        idata = pmi.sample(500, target_accept=0.85, **QUIET)
    grid = np.linspace(-6, 4, 2001)[:, None]
    density = special.softmax(counts * grid - np.exp(grid) - grid**2 / 2, axis=0)
    mean = (grid * density).sum(axis=0)
    assert get_method(idata) == expected
    assert_moments(idata.posterior["u"], mean, ((grid - mean) ** 2 * density).sum(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("expected", ["EmulatedHMC", "ModeJump"])
def test_curved_black_box_selects_emulator_or_transport_map(expected, monkeypatch):
    if expected == "ModeJump":
        monkeypatch.setattr(emulator, "MAX_SIZE", 1)
    with pm.Model():
        black_box = pmi.ForwardModel(lambda u: u[1] - u[0] ** 2, ())
        pm.Normal("y", black_box(pm.Normal("u", shape=2)), 0.02, observed=0.0)
        idata = pmi.sample(500, **QUIET)
    grid = np.linspace(-4, 4, 2001)
    density = special.softmax(-(grid**2) / 2 - grid**4 / 2 / (1 + 0.02**2))
    assert get_method(idata) == expected
    assert_moments(idata.posterior["u"][..., 0], 0, grid**2 @ density)
    assert idata.sample_stats["n_evals"].mean() < (20 if expected == "EmulatedHMC" else 40)


def test_nearly_gaussian_black_box_selects_pcn():
    with pm.Model():
        black_box = pmi.ForwardModel(lambda u: 3 * u, 40)
        pm.Normal("y", black_box(pm.Normal("u", shape=40)), 1, observed=np.full(40, 3.0))
        idata = pmi.sample(500, **QUIET)
    assert get_method(idata) == "PCN"
    assert_moments(idata.posterior["u"], 0.9, 0.1)


def test_two_modes_have_correct_weights():
    idata = pmi.sample(model=pmi.problems.two_modes(), **QUIET)
    assert get_method(idata) == "ModeJump"
    assert_mean(idata.posterior["u"].sum("u_dim_0") < 0, 0.3, min_ess=1000)


@pytest.mark.slow
def test_mirrored_modes_with_an_unknown_noise_level():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(60, 10))
    data = (matrix @ np.ones(10)) ** 2 + rng.normal(size=60)
    with pm.Model():
        pm.Normal(
            "y", (matrix @ pm.Normal("u", shape=10)) ** 2, pm.HalfNormal("s", 2), observed=data
        )
        idata = pmi.sample(**QUIET)
    assert get_method(idata) == "ModeJump"
    assert_mean(idata.posterior["u"][..., 0] < 0, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "data"),
    [(lambda u: u + 0.9 * np.sin(1e3 * u), [1, 0.5, 0.2]), (np.square, [2.0] * 6)],
    ids=["rough", "64 modes"],
)
def test_too_many_modes_select_parallel_tempering(solver, data):
    with pm.Model():
        u = pm.Normal("u", 0.2, shape=len(data))
        pm.Normal("y", pmi.ForwardModel(solver, len(data))(u), 0.3, observed=data)
        idata = pmi.sample(500, **QUIET | {"chains": 2})
    grid = np.linspace(-5, 5, 200_001)[:, None]
    density = special.softmax(-((grid - 0.2) ** 2) / 2 - (solver(grid) - data) ** 2 / 0.18, axis=0)
    mean = (grid * density).sum(axis=0)
    assert get_method(idata) == "ParallelTempering"
    assert_moments(idata.posterior["u"], mean, ((grid - mean) ** 2 * density).sum(axis=0))


@pytest.mark.slow
def test_funnel_with_nuts_keyword_selects_pymc_nuts():
    with pm.Model():
        pm.Normal("y", pm.Laplace("u", 0, pm.HalfNormal("b"), shape=3), observed=[1.0, 0.0, 4.0])
        idata = pmi.sample(20, tune=20, nuts_sampler="pymc", **QUIET)
    assert get_method(idata) == "NUTS"
    assert "tree_depth" in idata.sample_stats


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-3, 1.0])
@pytest.mark.parametrize("kernel", ["auto", "black box", "centered"])
def test_unknown_noise_and_amplitude_mix_well(noise, kernel):
    rng = np.random.default_rng(0)
    matrix = np.exp(-0.5 * ((np.arange(50)[:, None] / 2 - np.arange(25)) / 1.5) ** 2)
    data = matrix @ rng.normal(size=25) + noise * rng.normal(size=50)
    with pm.Model():
        amplitude, level = pm.LogNormal("amplitude"), pm.LogNormal("level", -1, 3)
        if kernel == "centered":
            u = pm.Normal("u", 0, amplitude, shape=25)
        else:
            u = amplitude * pm.Normal("white", shape=25)
        predicted = pmi.ForwardModel(matrix.dot, 50)(u) if kernel == "black box" else matrix @ u
        pm.Normal("y", predicted, level, observed=data)
        idata = pmi.sample(500, **QUIET)
    a, s = np.meshgrid(np.linspace(-2, 2, 300), np.log(noise) + np.linspace(-1.5, 1.5, 300))
    gains, axes = np.linalg.eigh(matrix @ matrix.T)
    sds = np.sqrt(np.exp(2 * a)[..., None] * np.maximum(gains, 0) + np.exp(2 * s)[..., None])
    log_density = stats.norm.logpdf(data @ axes, 0, sds).sum(-1) - a**2 / 2 - (s + 1) ** 2 / 18
    weights = special.softmax(log_density)
    assert idata.sample_stats["n_evals"].mean() < 30
    for name, grid in [("amplitude", a), ("level", s)]:
        mean, logs = (weights * grid).sum(), np.log(idata.posterior[name])
        assert_moments(logs, mean, (weights * (grid - mean) ** 2).sum(), min_ess=400)


def test_starts_are_dispersed_and_independent_of_core_count():
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Normal("u", shape=40)), observed=np.arange(40) % 8)
        one, two = (pmi.sample(5, tune=0, **QUIET | {"cores": n}).posterior["u"] for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    assert len(np.unique(one[:, 0, 0])) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("build", awkward.MODELS)
def test_awkward_model(build):
    with pm.Model():
        expected = build()
        awkward.assert_expected_moments(pmi.sample(**QUIET), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "deconvolution",
        "tomography",
        "darcy_1d",
        "darcy_2d",
        "photon_counts",
        "hierarchical",
        "sparse_spikes",
    ],
)
def test_built_in_problem_matches_nuts(name):
    with getattr(pmi.problems, name)(size=9 if name in ("tomography", "darcy_2d") else 24):
        draws = pmi.sample(**QUIET | {"chains": 2}).posterior["u"].values
        nuts = sample_step(pm.NUTS(target_accept=0.9)).posterior["u"].values
    assert_mean(draws - nuts, 0)
    assert_mean((draws - nuts.mean((0, 1))) ** 2 - (nuts - nuts.mean((0, 1))) ** 2, 0)


@pytest.mark.parametrize(
    ("seconds", "requested", "expected"), [(1e-4, None, 1), (0.5, None, None), (1e-4, 2, 2)]
)
def test_fast_chains_run_in_one_process(seconds, requested, expected, monkeypatch):
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr(pilot, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(pm, "sample", lambda draws, cores, **_: cores)
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Normal("u", shape=40)), observed=np.arange(40) % 8)
        assert pmi.sample(cores=requested, random_seed=0) == expected
