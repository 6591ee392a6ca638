import cloudpickle
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_inverse as pmi
from tests.mcmc import test_invariance as invariance
from tests.support import STEPS, assert_moments, mark_slow_except, parametrize_steps, sample_step

DATA, NOISE = np.array([0.8, -0.3]), 0.3
KERNELS = {name: make for name, make in STEPS.items() if name != "tempering"}


def build_model(forward, noise=NOISE):
    solver = pmi.ForwardModel(forward, (2,), finite_differences=True)
    with pm.Model() as model:
        pm.Normal("y", solver(pm.Normal("u", 0.5, 1, shape=2)), noise, observed=DATA)
    return model


def assert_fine_posterior(idata):
    u = np.linspace(-5, 5, 4001)[:, None]
    density = stats.norm.pdf(u, 0.5, 1) * stats.norm.pdf(DATA, np.sinh(u), NOISE)
    density /= density.sum(axis=0)
    mean = (u * density).sum(axis=0)
    assert_moments(idata.posterior["u"], mean, ((u - mean) ** 2 * density).sum(axis=0))


@pytest.mark.slow
@parametrize_steps(KERNELS)
def test_any_kernel_gives_the_fine_posterior(make_step):
    coarse = build_model(lambda u: u)
    with build_model(np.sinh):
        step = pmi.DelayedAcceptance(coarse, kernel=make_step())
        assert_fine_posterior(sample_step(step, draws=700, tune=200))


COARSE_MODELS = {
    "biased": lambda: build_model(lambda u: u + 5),
    "reversed": lambda: build_model(lambda u: -3 * u),
    "overconfident": lambda: build_model(lambda u: u, noise=1e-3),
    "constant": lambda: build_model(np.zeros_like),
    "fails on half": lambda: build_model(lambda u: np.where(u[0] < 0.7, u, np.nan)),
    "always fails": lambda: build_model(lambda u: np.nan),
    "two levels": lambda: [build_model(lambda u: u), build_model(lambda u: u + u**3 / 6)],
}


@pytest.mark.parametrize("error_model", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("coarse", mark_slow_except(COARSE_MODELS, quick=["biased"]))
def test_exact_posterior_with_poor_coarse_model(coarse, error_model):
    coarse = COARSE_MODELS[coarse]
    models = coarse()
    with build_model(np.sinh):
        step = pmi.DelayedAcceptance(models, error_model=error_model)
        assert_fine_posterior(sample_step(step, draws=1000, tune=300))


def test_error_model_removes_a_bias_and_saves_fine_solves():
    calls = []
    coarse = build_model(lambda u: np.sinh(u) + 5)
    with build_model(lambda u: calls.append(1) or np.sinh(u)):
        step = pmi.DelayedAcceptance(coarse, kernel=pmi.RandomWalk, subchain=30, thin=1)
        reset_calls = lambda draw, **_: draw.tuning and calls.clear()
        sample_stats = sample_step(step, chains=1, tune=100, callback=reset_calls).sample_stats
    assert sample_stats["accepted"].mean() > 0.9
    assert len(calls) == sample_stats["n_evals"].sum() < sample_stats["n_coarse_evals"].sum() / 15


@parametrize_steps({name: KERNELS[name] for name in ["pcn", "scam", "dram", "hmc"]}, quick=[])
def test_tuned_step_is_invariant(make_step):
    def build_joint_model(predict):
        with pm.Model() as model:
            u, s = pm.MvNormal("u", invariance.MEAN, invariance.COV), pm.Gamma("s", 3, 2)
            y = pm.Flat("y", shape=2)
            pm.Potential("fit", pm.logp(pm.Normal.dist(predict(u, s), invariance.NOISE), y))
        return model

    coarse = build_joint_model(lambda u, s: 0.6 * invariance.predict_data(u, s, pm.math) + 1)
    with build_joint_model(lambda u, s: invariance.predict_data(u, s, pm.math)):
        step = pmi.DelayedAcceptance(coarse, kernel=make_step(["u", "s"]), subchain=3, thin=8)
    assert invariance.compute_min_p_value(step) > invariance.SIGNIFICANCE_LEVEL


@pytest.mark.slow
def test_pickling_and_forking_preserve_draws():
    coarse = build_model(lambda u: u)
    with build_model(np.sinh) as model:
        step = pmi.DelayedAcceptance(coarse)
        one, two = (sample_step(step, draws=20, tune=60, cores=n).posterior["u"] for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    step.setup_chain(np.random.default_rng(0), 80, 0)
    point = model.initial_point()
    for _ in range(45):
        point, _ = step.step(point)
    copy, other = cloudpickle.loads(cloudpickle.dumps(step)), point
    for _ in range(30):
        (point, _), (other, _) = step.step(point), copy.step(other)
    np.testing.assert_array_equal(point["u"], other["u"])


def test_coarse_model_with_other_shapes_is_rejected():
    with pm.Model() as coarse:
        pm.Normal("u", shape=3)
    with build_model(np.sinh), pytest.raises(ValueError, match=r"'u' has shape \(3,\).*\(2,\)"):
        pmi.DelayedAcceptance(coarse)
