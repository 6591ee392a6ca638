"""Steps in worker processes, their saved state, and their integration with PyMC."""

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from pymc.backends.zarr import ZarrTrace
from pymc.sampling.mcmc import assign_step_methods
from pymc.step_methods.state import equal_dataclass_values
from zarr.storage import MemoryStore

import pymc_inverse as pmi
from tests.support import STEPS, assert_moments, parametrize_steps, sample_step


def build_linear_model():
    with pm.Model() as model:
        solver = pmi.ForwardModel(lambda u: 3 * u, (), vjp=lambda u, c: 3 * c)
        pm.Normal("y", solver(pm.Normal("u")), observed=3.0)
    return model


@parametrize_steps(STEPS, quick=["pcn", "hmc", "jump"])
def test_seed_gives_the_same_run_on_any_number_of_cores(make_step):
    with build_linear_model():
        step = make_step()
        one, two = (sample_step(step, draws=30, tune=60, cores=n).posterior["u"] for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    assert not np.isin(one[0], one[1]).any()


@pytest.mark.slow
@parametrize_steps(STEPS)
def test_lambda_runs_in_spawned_workers(make_step):
    with build_linear_model():
        idata = sample_step(make_step(), cores=2, mp_ctx="spawn")
    assert_moments(idata.posterior["u"], 0.9, 0.1)


@parametrize_steps(STEPS, quick=STEPS.keys() - {"tempering"})
@pytest.mark.parametrize("n_before", [45, pytest.param(90, marks=pytest.mark.slow)])
def test_sampling_state_resumes_a_chain_exactly(make_step, n_before):
    def run_draws(step, point, draws):
        values = []
        for draw in draws:
            if draw == 80:
                step.stop_tuning()
            point, _ = step.step(point)
            values.append(point["u"])
        return point, values

    with build_linear_model() as model:
        step, fresh = make_step(), make_step()
    step.setup_chain(np.random.default_rng(0), 80, 40)
    point, _ = run_draws(step, model.initial_point(), range(n_before))
    fresh.sampling_state = step.sampling_state
    assert equal_dataclass_values(fresh.sampling_state, step.sampling_state)
    copy = cloudpickle.loads(cloudpickle.dumps(step))
    _, expected = run_draws(step, point, range(n_before, 120))
    for other in (fresh, copy):
        np.testing.assert_array_equal(run_draws(other, point, range(n_before, 120))[1], expected)


@parametrize_steps(STEPS, quick=["pcn", "jump", "tempering"])
def test_progress_bar_shows_the_steps_columns(make_step, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with build_linear_model():
        sample_step(make_step(), draws=5, tune=5, progressbar=True)
    output = capsys.readouterr().out
    assert "Accepted" in output
    assert "Evals" in output


def test_zarr_trace_takes_the_steps_statistics():
    with build_linear_model():
        idata = sample_step(pmi.PCN(), draws=10, tune=10, trace=ZarrTrace(store=MemoryStore()))
    assert (idata.sample_stats["sampler_0__n_evals"] > 0).all()


def test_pcn_is_assigned_only_gaussian_variables_without_gradient():
    with pm.Model() as model:
        u, v = pm.Normal("u", shape=2), pm.LogNormal("v")
        w, noise = pm.Uniform("w"), pm.HalfNormal("noise")
        offset = pm.Normal("offset")
        solver = pmi.ForwardModel(lambda u, v, w: u * v * w, (2,))
        pm.Normal("y", solver(u, v, w) + offset, noise, observed=[1.0, 2.0])
    _, chosen = assign_step_methods(model)
    assert {step: {x.name for x in xs} for step, xs in chosen.items()} == {
        pmi.PCN: {"u", "v_log__"},
        pm.Slice: {"w_interval__"},
        pm.NUTS: {"noise_log__", "offset"},
    }


def test_pm_sample_uses_pcn_for_a_black_box():
    with pm.Model():
        pm.Normal("y", pmi.ForwardModel(lambda u: 3 * u, ())(pm.Normal("u")), observed=3.0)
        idata = sample_step(None)
    assert "beta" in idata.sample_stats
    assert_moments(idata.posterior["u"], 0.9, 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pmi.PCN(beta=1.5), r"beta must be in \(0, 1\]"),
        (lambda: pmi.PCN(thin=0), "thin must be"),
        (lambda: pmi.PCN(reference="posterior"), "reference must be"),
        (lambda: pmi.PCN(["y"]), "'y' is not a free variable"),
        (lambda: pmi.PCN(["k"]), "'k' is discrete"),
        (lambda: pmi.HilbertHMC(), "needs the model's gradient"),
        (lambda: pmi.AdaptiveMetropolis(stages=0), "stages must be"),
        (lambda: pmi.AdaptiveMetropolis(cov=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: pmi.AdaptiveMetropolis(cov=np.eye(3)), r"shape \(3, 3\).*2 values"),
        (lambda: pmi.ModeJump(modes=[{"w": 1}]), "names 'w'"),
        (lambda: pmi.ModeJump(shifts={"u": [1, 2, 3]}), r"\(3,\).*\(2,\)"),
        (lambda: pmi.Independence(proposal=pm.Normal.dist(shape=3)), r"\(3,\).*\(2,\)"),
        (lambda: pmi.ModeJump(shifts={"u": [np.nan, 0]}), "must be finite"),
        (lambda: pmi.AdaptiveMetropolis(stages=[1, np.inf]), "stages must be"),
        (lambda: pmi.Independence(proposal=pm.Poisson.dist(1)), "must be continuous"),
        (lambda: pmi.Independence(proposal=1.0), "must be like"),
        (lambda: pmi.ParallelTempering(kernel=pm.NUTS), "kernel must be"),
    ],
)
def test_invalid_argument_error_names_the_argument(make, message):
    with pm.Model():
        solver = pmi.ForwardModel(lambda u: u, (2,))
        pm.Normal(
            "y", solver(pm.Normal("u", shape=2)) + pm.Bernoulli("k", 0.5), observed=[1.0, 2.0]
        )
        with pytest.raises((ValueError, TypeError), match=message):
            make()
