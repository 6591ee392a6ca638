"""Default sampling of a thin banana, Neal's funnel and a pair of bananas, with known moments."""

import json
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy.special import expit

import pymc_inverse as pmi
from pymc_inverse.mcmc.transport import training
from pymc_inverse.sampling.checkpoint.serialization import SaveThrottle
from pymc_inverse.sampling.pilot import tune_step
from tests.mcmc.curved import BANANA_SD, FUNNEL_SIZE
from tests.support import (
    assert_mean,
    assert_moments,
    get_shared_file,
    mark_slow_except,
    sample_step,
)

parametrize_seeds = pytest.mark.parametrize("seed", mark_slow_except(range(10), quick=[0]))
QUIET = {"quiet": True, "cores": 1}


@pytest.fixture(scope="module")
def banana():
    with pm.Model() as model:
        x = pm.Flat("x", shape=2)
        pm.Potential("density", -(x[0] ** 2) / 2 - ((x[1] - x[0] ** 2) / BANANA_SD) ** 2 / 2)
    return model


def build_funnel(size):
    """Return Neal's funnel as a potential, so that no Gaussian prior is recognised and whitened."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=size)
        conditional = pm.logp(pm.Normal.dist(0, pm.math.exp(x[0] / 2)), x[1:]).sum()
        pm.Potential("density", conditional - x[0] ** 2 / 18)
    return model


def check_banana(x):
    assert_moments(x[..., 0], 0, 1, min_ess=400)
    assert_moments(x[..., 1] - x[..., 0] ** 2, 0, BANANA_SD**2, min_ess=400)
    assert_mean(np.abs(x[..., 0]) > 2.5758, 0.01, min_ess=400)


def check_funnel(x, min_ess):
    assert_moments(x[..., 0], 0, 9, min_ess=min_ess)
    assert_moments(x[..., 1:] * np.exp(-x[..., :1] / 2), 0, 1, min_ess=min_ess)
    assert_mean(x[..., 0] < -3 * 1.6449, 0.05, min_ess=min_ess)


def sample_after_hmc_pilot(model, seed):
    """Sample by `HilbertHMC`, since exploration makes `sample` select `ModeJump` for some seeds."""
    tuning = pmi.run_pilot(pmi.HilbertHMC(model=model), random_seed=seed)
    assert tuning.state["transition"]["uses_nuts"]
    assert "transport" in tuning.state["transition"]
    step = pmi.HilbertHMC(tuning=tuning, model=model)
    idata = pmi.sample(step=step, model=model, random_seed=seed, **QUIET)
    assert idata.sample_stats["diverging"].mean() < 0.005
    return idata


def sample_by_default(model, seed):
    return pmi.sample(model=model, random_seed=seed, **QUIET)


@parametrize_seeds
@pytest.mark.parametrize("sample", [sample_after_hmc_pilot, sample_by_default])
def test_banana(banana, sample, seed):
    idata = sample(banana, seed)
    check_banana(idata.posterior["x"].values)
    assert idata.sample_stats["n_evals"].mean() < 40


@parametrize_seeds
@pytest.mark.parametrize("sample", [sample_after_hmc_pilot, sample_by_default])
def test_funnel(sample, seed):
    check_funnel(sample(build_funnel(FUNNEL_SIZE), seed).posterior["x"].values, min_ess=400)


@pytest.mark.slow
def test_step_learns_the_banana_in_pymc_sample(banana):
    with banana:
        check_banana(sample_step(pmi.HilbertHMC(), 2000).posterior["x"].values)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_unknown_scale_of_many_laplace_values(seed):
    """Without data the posterior is the prior. It has too many unknowns for a map."""
    with pm.Model():
        pm.Laplace("u", 0, pm.LogNormal("b", 0, 0.5), shape=40)
        idata = pmi.sample(random_seed=seed, **QUIET)
    assert idata.posterior.attrs["method"].endswith("adaptive NUTS")
    scale = idata.posterior["b"].values
    assert_moments(np.log(scale), 0, 0.25, min_ess=400)
    assert_moments(idata.posterior["u"].values / scale[..., None], 0, 2, min_ess=400)


@parametrize_seeds
def test_curved_modes_have_correct_weights_and_moments(seed):
    """The modes are bananas that open in opposite directions, with masses 0.3 and 0.7."""
    with pm.Model():
        x = pm.Normal("x", 0, [1, 5])
        residuals = (x[1] - np.array([1, -1]) * (2 + x[0] ** 2 / 2)) / 0.05
        mixture = pm.math.logsumexp(np.log([0.3, 0.7]) - residuals**2 / 2)
        pm.Potential("density", mixture + x[1] ** 2 / 50)
        idata = pmi.sample(random_seed=seed, **QUIET)
    x = idata.posterior["x"].values
    assert idata.posterior.attrs["method"].startswith("ModeJump")
    assert_mean(x[..., 1] > 0, 0.3, min_ess=1000)
    assert_moments(x[..., 0], 0, 1, min_ess=400)
    assert_moments(np.abs(x[..., 1]) - x[..., 0] ** 2 / 2, 2, 0.05**2, min_ess=400)
    assert idata.sample_stats["n_evals"].mean() < 40


@pytest.mark.slow
@pytest.mark.parametrize("step_class", [pmi.HilbertHMC, pmi.ModeJump])
def test_interrupted_training_resumes_exactly(banana, step_class, tmp_path, monkeypatch):
    """The pilot is extended to its limit, and is interrupted within the extension."""
    monkeypatch.setattr(training, "_CONVERGED_ESS", np.inf)
    monkeypatch.setattr(SaveThrottle, "is_due", lambda self: is_saving)
    problem, files, draw_count = step_class(model=banana).problem, {}, 0
    store = SimpleNamespace(load=lambda name: deepcopy(files.get(name)), save=files.__setitem__)

    def run_pilot(interrupt_at=None):
        step = step_class(model=banana, problem=problem)
        step.setup_chain(np.random.default_rng(0), 100, 1)
        take_step = step.step

        def step_or_interrupt(point):
            nonlocal draw_count, is_saving
            draw_count += 1
            is_saving = draw_count + 1 == interrupt_at
            if draw_count == interrupt_at:
                raise KeyboardInterrupt
            return take_step(point)

        step.step = step_or_interrupt
        return tune_step(step, problem.block.example_point, 100, store, "banana")

    is_saving = False
    expected = run_pilot()
    assert draw_count == 100 + expected.state["n_repeated"] == 300
    with pytest.raises(KeyboardInterrupt):
        run_pilot(interrupt_at=draw_count + 150)
    np.testing.assert_equal(run_pilot().state, expected.state)
    assert draw_count == 300 + 150 + 151


@pytest.mark.slow
def test_checkpoint_stores_the_map(banana, tmp_path):
    options = {"model": banana, "random_seed": 0} | QUIET
    expected = pmi.sample(200, checkpoint=tmp_path / "complete", **options)
    pmi.sample(80, checkpoint=tmp_path / "extended", **options)
    actual = pmi.sample(200, checkpoint=tmp_path / "extended", **options)
    assert actual.posterior.attrs["method"].endswith("transport map")
    np.testing.assert_array_equal(actual.posterior["x"], expected.posterior["x"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Lanczos1", "Lanczos2", "Lanczos3"])
def test_sum_of_exponentials_has_both_orders_of_its_terms(name):
    """The prior separates the first term from the others, but hardly those two from each other."""
    path = get_shared_file("benchmarks/nist_strd_nonlinear.json")
    record = json.loads(path.read_text())["problems"][name]
    x, y, start = map(np.array, (record["data"]["x"], record["data"]["y"], record["start2"]))
    with pm.Model():
        b = pm.Normal("b", start, start / 2)
        mean = sum(b[k] * pm.math.exp(-b[k + 1] * x) for k in (0, 2, 4))
        pm.Normal("y", mean, pm.HalfNormal("sigma", y.std()), observed=y)
        b = pmi.sample(random_seed=0, **QUIET).posterior["b"].values
    # The likelihood is symmetric, so given a draw's terms the prior gives the odds of their order.
    is_ordered = b[..., 3] < b[..., 5]
    exchanged = b[..., [0, 1, 4, 5, 2, 3]]
    log_odds = (((exchanged - start) ** 2 - (b - start) ** 2) / (start**2 / 2)).sum(axis=-1)
    assert_mean(is_ordered - expit(np.where(is_ordered, log_odds, -log_odds)), 0, min_ess=400)


def test_nearly_gaussian_posterior_keeps_static_trajectories():
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Normal("u", 3, shape=4)), observed=[30, 40, 50, 60])
        tuning = pmi.run_pilot(pmi.HilbertHMC(), random_seed=0)
    assert not tuning.state["transition"]["uses_nuts"]
    assert tuning.state["n_repeated"] == 0
    assert tuning.stats["n_evals"] < 5


@pytest.mark.parametrize("options", [{"n_steps": 5}, {"step_size": 0.3}, {"reference": "laplace"}])
def test_explicit_options_keep_static_trajectories(banana, options):
    tuning = pmi.run_pilot(pmi.HilbertHMC(model=banana, thin=1, **options), 100, random_seed=0)
    assert not tuning.state["transition"]["uses_nuts"]
