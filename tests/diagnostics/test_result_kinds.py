"""`diagnose` on the result of each sampler, fit and application, and the advice for each."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from pymc_inverse import ozone, wind
from tests.diagnostics import cases
from tests.ozone.cases import simulate_small
from tests.support import STEPS, parametrize_steps, sample_step

QUIET = {"random_seed": 0, "progressbar": False}


def build_model():
    x = np.linspace(0, 1, 20)
    data = np.exp(0.3 * x) + 0.2 * np.random.default_rng(0).standard_normal(20)
    with pm.Model() as model:
        u = pm.Normal("u", shape=2)
        pm.Normal("y", u[0] + pm.math.exp(u[1] * x), 0.2, observed=pm.Data("d", data))
    return model


def get_problems(report):
    return set(report["check"].values[report["status"] == "problem"])


def build_separated_chains(attrs, **stats):
    rng = np.random.default_rng(0)
    idata = cases.make_result(u=rng.standard_normal(2000) + np.repeat([0, 0, 9, 9], 500))
    idata["posterior"].attrs |= attrs
    idata["sample_stats"] = xr.Dataset(
        {name: (("chain", "draw"), np.full((4, 500), value)) for name, value in stats.items()}
    )
    return idata


@pytest.mark.parametrize(
    ("attrs", "stats", "expected", "unexpected"),
    [
        ({}, {}, "pmi.sample without `step`", "thin"),
        ({"method": "PCN: it has no gradient"}, {}, "ModeJump(modes=", "pmi.sample"),
        ({}, {"mode": 0, "n_switches": 0}, "ModeJump(modes=", "Use pmi.ModeJump"),
        ({}, {"swap_rate": 0.2}, "ModeJump(modes=", "ParallelTempering"),
        ({}, {"n_jumps": 5, "n_switches": 1}, "`thin`", "pmi."),
        ({"method": "particle filter"}, {}, "Raise `draws`", "model="),
    ],
)
def test_advice_applies_to_the_method(attrs, stats, expected, unexpected):
    report = pmi.diagnose(build_separated_chains(attrs, **stats))
    assert get_problems(report) == {"mixing", "modes"}
    advice = " ".join(report["advice"].values)
    assert expected in advice and unexpected not in advice


@pytest.mark.slow
def test_advice_omits_noise_prior_if_noise_is_unknown():
    with pm.Model():
        pm.Normal("y", 0, pm.Uniform("sd", 0.1, 0.2), observed=np.tile([1.0, 2.0], 2))
        report = pmi.diagnose(
            cases.make_result(sd=np.random.default_rng(0).uniform(0.199, 0.2, 2000))
        )
    assert "fit" in get_problems(report) and "give the noise level a prior" not in repr(report)


def test_ensemble_inversion_names_samplers_for_an_unknown_noise_level():
    with pm.Model(), pytest.raises(ValueError, match=r"of 'y' is unknown\. Use pmi\.sample"):
        pm.Normal("y", pm.Normal("u"), pm.HalfNormal("sd"), observed=1.0)
        pmi.ensemble_inversion(**QUIET)


@pytest.mark.slow
@parametrize_steps(STEPS)
def test_steps(make_step):
    with build_model():
        assert not get_problems(pmi.diagnose(sample_step(make_step(), chains=4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda: pmi.sample_smc(**QUIET), set()),
        (lambda: pmi.sample_pmc(**QUIET), set()),
        (lambda: pmi.sample_importance(**QUIET), set()),
        (lambda: pmi.least_squares(), set()),
        (lambda: pmi.laplace(5, random_seed=0), {"approximation"}),
        (lambda: pmi.ensemble_inversion(10, **QUIET), {"approximation"}),
    ],
    ids=["smc", "pmc", "importance", "least_squares", "laplace", "ensemble_inversion"],
)
def test_particle_samplers_and_fits(run, expected):
    with build_model():
        idata = run()
        assert get_problems(pmi.diagnose(idata)) == expected
    assert get_problems(pmi.diagnose(idata)) == expected


@pytest.mark.slow
def test_point_estimate_with_missing_term():
    x = np.linspace(0, 1, 60)
    with pm.Model():
        pm.Normal("y", pm.Normal("slope") * x, 0.1, observed=x + 0.3 * np.sin(12 * x))
        assert get_problems(pmi.diagnose(pmi.least_squares())) == {"fit", "autocorrelation"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kalman", "ensemble", "particle"])
def test_filters(method):
    with pm.Model():
        pm.Normal("y", pm.Normal("u"), 1, observed=pm.Data("d", 0.0))
        tracker = pmi.Filter(None, method, None, lambda s: pm.Normal.dist(s["u"], 1), **QUIET)
        tracker.update_series({"d": np.arange(10.0)})
        report = pmi.diagnose(tracker.result())
    assert get_problems(report) == ({"approximation"} if method == "ensemble" else set())
    assert "approximation_error" not in repr(report)


@pytest.mark.slow
def test_wind():
    swath = wind.simulate(rows=3, random_seed=1)
    idata = wind.retrieve(swath, cores=1, **QUIET)
    for model in (None, wind.model(swath)):
        report = pmi.diagnose(idata, model=model)
        print(report)
        assert report["status"].sel(check="modes") == "ok" and "pmi.sample" not in repr(report)


@pytest.mark.slow
def test_ozone():
    occultation = simulate_small()
    idata = ozone.retrieve(occultation, cores=1, random_seed=0, quiet=True)
    for model in (None, ozone.model(occultation)):
        report = pmi.diagnose(idata, model=model)
        print(report)
        assert not get_problems(report)
