"""Regression tests for bugs that other libraries have had, each with an exact answer."""

import logging
import signal

import numpy as np
import pymc as pm
import pytest
from pymc.exceptions import SamplingError
from scipy import stats

import pymc_inverse as pmi
from pymc_inverse.gaussian.reference import build_reference
from pymc_inverse.mcmc.mode_jump import ProposalMixture, run_mode_jump, stack_references
from pymc_inverse.model.user_jumps import UserMaps
from pymc_inverse.runtime.rng import get_stream
from pymc_inverse.runtime.target import evaluate_state
from tests.support import (
    GRADIENT_FREE,
    STEPS,
    assert_mean,
    assert_moments,
    mark_slow_except,
    parametrize_steps,
    sample_step,
)


@parametrize_steps(
    STEPS | {f"beta-{b}": lambda b=b: pmi.PCN(beta=b, reference="prior") for b in (0.2, 1.0)},
    quick=["pcn", "pcn-prior", "beta-0.2", "slice", "hmc"],
)
@pytest.mark.parametrize(("prior_mean", "y", "mean"), [(3.0, 1.0, 2.0), (0.0, 2.0, 1.0)])
def test_prior_mean_is_kept_and_prior_counted_once(make_step, prior_mean, y, mean):
    with pm.Model():
        pm.Normal("y", pm.Normal("u", prior_mean, 1), 1, observed=y)
        assert_moments(sample_step(make_step()).posterior["u"], mean, 0.5)


def return_nan_above_one(u):
    return np.nan if u > 1 else 0.0


def raise_above_one(u):
    if u > 1:
        raise ArithmeticError("diverged")
    return 0.0


@parametrize_steps(STEPS, quick=["pcn", "scam", "dram", "hmc", "jump"])
@pytest.mark.parametrize("solver", [return_nan_above_one, raise_above_one])
def test_failures_are_rejected_counted_and_reported(make_step, solver, caplog):
    forward = pmi.ForwardModel(solver, (), vjp=lambda u, c: 0 * c, fails_on=ArithmeticError)
    with pm.Model(), caplog.at_level(logging.WARNING, logger="pymc"):
        pm.Potential("likelihood", forward(pm.Normal("u")))
        idata = sample_step(make_step(), draws=2000, chains=1, discard_tuned_samples=False)
    assert_mean(idata.posterior["u"], -0.2876)
    count = int(idata.sample_stats["n_failed"].sum() + idata.warmup_sample_stats["n_failed"].sum())
    [message] = [record.getMessage() for record in caplog.records]
    assert count > 0
    assert message.startswith(f"{count} of")
    assert float(message.split("u=")[1].rstrip(".")) > 1


@parametrize_steps(STEPS, quick=["pcn", "scam"])
def test_nan_from_a_graph_is_counted(make_step):
    with pm.Model():
        pm.Potential("likelihood", pm.math.switch(pm.Normal("u") > 1, np.nan, 0.0))
        idata = sample_step(make_step())
    assert_mean(idata.posterior["u"], -0.2876)
    assert idata.sample_stats["n_failed"].sum() > 0


def test_failure_hidden_by_a_parameter_check_is_counted():
    with pm.Model():
        rate = pmi.ForwardModel(lambda u: 1 + return_nan_above_one(u), ())(pm.Normal("u"))
        pm.Poisson("y", rate, observed=1)
        assert sample_step(pmi.PCN(), draws=200).sample_stats["n_failed"].sum() > 0


def test_delayed_rejection_preserves_variance():
    with pm.Model():
        pm.Normal("x")
        step = pmi.AdaptiveMetropolis(cov=1.0, scale=1.0, stages=[10, 2, 0.5], thin=5)
        assert_moments(sample_step(step, draws=20_000, tune=0).posterior["x"], 0, 1, min_ess=10_000)


@parametrize_steps(STEPS, quick=["scam"])
def test_no_stale_state_in_a_sweep(make_step):
    with pm.Model():
        pm.MvNormal("x", [0, 0], [[1, 90], [90, 1e4]])
        x = sample_step(make_step(), draws=3000).posterior["x"].values
    assert_mean(x[..., 0] * x[..., 1], 90, min_ess=1000)


@parametrize_steps(STEPS, quick=["pcn"])
@pytest.mark.parametrize(
    "other", mark_slow_except([pmi.PCN, pm.Metropolis, pm.NUTS], quick=[pm.Metropolis])
)
def test_no_stale_cache_between_steps(make_step, other):
    with pm.Model():
        s = pm.Normal("s")
        u = pm.Normal("u", s)
        pm.Normal("y", u, observed=3.0)
        posterior = sample_step([other([s]), make_step([u])], draws=1200, tune=300).posterior
    assert_moments(posterior["s"], 1, 2 / 3)
    assert_moments(posterior["u"], 2, 2 / 3)


def test_unequal_jump_probabilities_keep_their_hastings_term():
    with pm.Model():
        pm.NormalMixture("x", w=[0.2, 0.8], mu=[-6, 6], sigma=[0.5, 1])
        problem = pmi.RandomWalk(scale=1).problem
    maps = UserMaps(problem, [{"x": 12.0}], [])
    weights = np.array([0.0, 0.65, 0.3, 0.05]).reshape(1, 4, 1)
    modes = stack_references([build_reference(np.zeros(1), np.array([10.0]))])
    mixture = ProposalMixture(*modes, weights, np.full((1, 4, 1), 0.07), maps.get_function())
    state, rng, negative = evaluate_state(problem.get_target(), [6.0]), np.random.default_rng(0), []
    for _ in range(4000):
        run_mode_jump(problem.get_target(), mixture, state, 0.0, 20, get_stream(rng))
        negative.append(state.position[0] < 0)
    assert_mean([negative], 0.2, min_ess=1000)


@parametrize_steps(STEPS | {"sd-0.3": lambda: pmi.RandomWalk(scale=0.3)}, quick=["pcn", "sd-0.3"])
def test_no_bias_at_a_bound(make_step):
    with pm.Model():
        pm.Uniform("x", 0, 1, default_transform=None)
        assert_mean(sample_step(make_step(), draws=3000).posterior["x"] < 0.1, 0.1, min_ess=500)


def test_solver_is_not_called_outside_the_prior():
    def solver(x):
        assert 0 <= x <= 1
        return x

    with pm.Model():
        x = pm.Uniform("x", 0, 1, default_transform=None)
        pm.Normal("y", pmi.ForwardModel(solver, ())(x), 1, observed=0.0)
        idata = sample_step(pmi.RandomWalk(scale=1))
    assert_mean(idata.posterior["x"], stats.truncnorm.mean(0, 1))
    assert not idata.sample_stats["n_failed"].any()


def test_broadcast_mismatch_error_names_both_shapes():
    column = lambda u: np.full((3, 1), u)
    with pm.Model(), pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        pm.Normal("y", pmi.ForwardModel(column, (3,))(pm.Normal("u")), observed=np.ones(3))
        sample_step(pmi.PCN())
    with pm.Model(), pytest.raises(ValueError, match=r"\(1, 3\).*\(3, 1\)"):
        row = pm.Data("row", np.ones((1, 3)))
        pm.Normal("y", pmi.ForwardModel(column, (3, 1))(pm.Normal("u")), observed=row)
        sample_step(pmi.PCN())


@parametrize_steps(GRADIENT_FREE, quick=["pcn", "jump"])
def test_always_failing_model_raises_at_initialization(make_step):
    with pm.Model():
        pm.Normal("y", pmi.ForwardModel(lambda u: np.nan, ())(pm.Normal("u")), observed=1.0)
        with pytest.raises(SamplingError, match="of 100 tried, 100 failed"):
            sample_step(make_step())


@pytest.mark.parametrize("cores", [1, 2])
def test_undeclared_exception_stops_the_run_and_reports_its_input(cores):
    with pm.Model():
        pm.Potential("p", pmi.ForwardModel(raise_above_one, ())(pm.Normal("u")))
        with pytest.raises(Exception, match="diverged") as caught:
            sample_step(pmi.PCN(), cores=cores)
    report = str(caught.getrepr(style="native"))
    assert "in raise_above_one" in report
    assert "ForwardModel(raise_above_one) was called with: array(" in report


def test_ctrl_c_interrupts_a_compiled_draw():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", 3.0, 1), 1, observed=1.0)
        step = pmi.PCN(thin=10**11)
    step.setup_chain(np.random.default_rng(0), 0, 1)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    point = model.initial_point()
    try:
        step.synchronize_with_point(point)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            step.step(point)  # would take hours
    finally:
        signal.signal(signal.SIGALRM, previous)
