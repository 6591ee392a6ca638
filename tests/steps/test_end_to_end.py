"""Every step through `pm.sample`, with tuning, on posteriors that are known."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_inverse as pmi
from tests.support import (
    STEPS,
    assert_mean,
    assert_moments,
    compute_linear_posterior,
    parametrize_steps,
    sample_step,
)

rng = np.random.default_rng(0)
MATRIX, DATA = rng.normal(size=(3, 4)), rng.normal(size=3)
PRIOR_MEAN, PRIOR_COV = np.arange(4.0), 0.6 ** np.abs(np.subtract.outer(range(4), range(4)))


def build_linear_model():
    with pm.Model(coords={"x": list("abcd")}) as model:
        u = pm.MvNormal("u", PRIOR_MEAN, PRIOR_COV, dims="x")
        pm.Normal("y", MATRIX @ u, 0.5, observed=DATA)
    return model


def assert_linear_posterior(idata, **options):
    mean, cov = compute_linear_posterior(PRIOR_MEAN, PRIOR_COV, MATRIX, 0.5, DATA)
    assert_moments(idata.posterior["u"], mean, np.diag(cov), **options)


@parametrize_steps(STEPS, quick=["pcn", "hmc"])
def test_linear_gaussian(make_step):
    with build_linear_model() as model:
        idata = sample_step(make_step())
    assert_linear_posterior(idata, min_ess=400)
    assert list(idata.posterior["x"]) == list("abcd")
    stats = idata.sample_stats
    assert 0 < stats["accepted"].mean() <= 1
    assert (stats["n_evals"] >= stats["thin"]).all()
    assert not stats["n_failed"].any()
    assert (stats["thin"] == stats["thin"][:, 0]).all()
    last = {"u": idata.posterior["u"].values[-1, -1]}
    assert stats["lp"][-1, -1] == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(last))


@parametrize_steps(STEPS, quick=STEPS.keys() - {"scam-textbook"})
def test_skewed_posterior(make_step):
    with pm.Model():
        rate = pm.Gamma("rate", [0.5, 2.0], 1.0)
        pm.Poisson("y", rate, observed=[0, 7])
        idata = sample_step(make_step())
    shape = np.array([0.5, 9.0])
    logs = np.log(idata.posterior["rate"])
    assert_moments(logs, special.digamma(shape) - np.log(2), special.polygamma(1, shape))


@parametrize_steps(STEPS, quick=["jump"])
def test_asymmetric_modes(make_step):
    with pm.Model():
        pm.NormalMixture("x", w=[0.3, 0.7], mu=[-1.5, 2.0], sigma=[0.6, 1.1])
        idata = sample_step(make_step(), draws=2000)
    assert_moments(idata.posterior["x"], 0.95, 0.3 * 2.61 + 0.7 * 5.21 - 0.95**2)


OPTIONS = STEPS | {
    "pcn-beta": lambda: pmi.PCN(beta=0.5, reference="laplace"),
    "pcn-thin": lambda: pmi.PCN(thin=3),
    "adaptive-forgetting": lambda: pmi.AdaptiveMetropolis(forgetting=0.98, reference="prior"),
    "adaptive-cov": lambda: pmi.AdaptiveMetropolis(cov=0.1, ridge=0, running_mean=False),
    "walk-scale": lambda: pmi.RandomWalk(scale=0.4),
    "mala": lambda: pmi.HilbertHMC(n_steps=1, step_size=0.7),
    "slice-prior": lambda: pmi.EllipticalSlice(reference="prior"),
    "jump-retry": lambda: pmi.ModeJump(shifts={"u": 1.0}, delayed_rejection=True),
    "tempered-scam": lambda: pmi.ParallelTempering(kernel=pmi.SCAM(rotate=False), n_replicas=3),
}


@pytest.mark.parametrize("tune", [0, 50, pytest.param(1000, marks=pytest.mark.slow)])
@parametrize_steps(
    OPTIONS, quick=["pcn", "pcn-beta", "scam", "adaptive-forgetting", "mala", "jump-retry"]
)
def test_options_with_any_amount_of_tuning(make_step, tune):
    with build_linear_model():
        assert_linear_posterior(sample_step(make_step(), draws=600, tune=tune), min_ess=50)


@parametrize_steps(STEPS)
def test_adaptation_stops_with_tuning(make_step):
    with build_linear_model() as model:
        step = make_step()
    step.setup_chain(np.random.default_rng(0), 500, 20)
    point = model.initial_point()
    for _ in range(60):
        point, _ = step.step(point)
    step.stop_tuning()

    def extract_tuning(part):
        untuned_keys = (
            "state",
            "is_tuning",
            "tempered_states",
            "mode_index",
            "parity",
            "_local_stats",
            "_latest_cost",
        )
        if isinstance(part, dict):
            return {
                key: extract_tuning(value) for key, value in part.items() if key not in untuned_keys
            }
        return [extract_tuning(value) for value in part] if isinstance(part, list) else part

    before = extract_tuning(step.sampling_state.progress["chain"])
    for _ in range(20):
        point, _ = step.step(point)
    np.testing.assert_equal(extract_tuning(step.sampling_state.progress["chain"]), before)


def test_arviz_and_pymc_read_the_result():
    with build_linear_model():
        idata = sample_step(pmi.PCN(), draws=200)
        pm.compute_log_likelihood(idata, progressbar=False)
        predictive = pm.sample_posterior_predictive(idata, progressbar=False, random_seed=0)
    assert list(az.summary(idata).index) == ["u[a]", "u[b]", "u[c]", "u[d]"]
    assert idata.log_likelihood["y"].shape == (2, 200, 3)
    mean, _ = compute_linear_posterior(PRIOR_MEAN, PRIOR_COV, MATRIX, 0.5, DATA)
    assert_mean(predictive.posterior_predictive["y"], MATRIX @ mean)
