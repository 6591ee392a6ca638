"""The driver gives the draws of `pm.sample`, however it divides them among slices and workers."""

import _thread
import logging
import threading

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_inverse as pmi
from pymc_inverse.graph.dependencies import is_compiled
from pymc_inverse.runtime import threads
from pymc_inverse.runtime.target import FAILURES
from pymc_inverse.sampling.driver import run, runner
from pymc_inverse.sampling.driver.traces import MemoryTrace
from pymc_inverse.sampling.full_problem import build_full_problem
from tests.support import assert_mean, mark_slow_except

OPTIONS = {"chains": 3, "random_seed": 1, "quiet": True}
DATA = np.array([0.5, 1.0, -1.0])


def build_graph_model():
    with pm.Model(coords={"site": list("abc")}) as model:
        u, sd = pm.Normal("u", 1, 2, dims="site"), pm.Gamma("sd", 20, 40)
        pm.Deterministic("is_positive", u > 0, dims="site")
        pm.Normal("y", u + 0.1 * pt.sin(u), sd, observed=DATA, dims="site")
    return model


def build_black_box_model(solver=np.sinh):
    with pm.Model() as model:
        predicted = pmi.ForwardModel(solver, 3)(pm.Normal("u", shape=3))
        pm.Normal("y", pm.Deterministic("predicted", predicted), 0.5, observed=DATA)
    return model


@pytest.fixture(scope="module")
def graph_model():
    return pmi.compile_model(build_graph_model())


def assert_same_run(actual, expected, compare=xr.testing.assert_equal):
    for group in ("posterior", "sample_stats", "observed_data"):
        compare(actual[group].dataset, expected[group].dataset)
        assert dict(actual[group].dataset.dtypes) == dict(expected[group].dataset.dtypes)


CASES = {
    "threads": lambda: (build_graph_model(), None),
    "hyperparameters": lambda: (pmi.problems.hierarchical(size=32), None),
    "blocks in processes": lambda: (build_black_box_model(), pmi.PCN),
    "single draws": lambda: (build_black_box_model(), pmi.SCAM),
}


@pytest.mark.parametrize("case", mark_slow_except(CASES, ["threads"]))
def test_draws_do_not_depend_on_cores_or_slices(case, monkeypatch):
    model, step_class = CASES[case]()
    with pmi.compile_model(model):
        options = OPTIONS | {"draws": 150, "step": step_class and step_class()}
        expected = pmi.sample(cores=1, **options)
        # Only `pm.sample` has this keyword. Its deterministics can differ by rounding.
        from_pymc = pmi.sample(cores=1, blas_cores=1, **options)
        monkeypatch.setattr(runner, "_MAX_SLICE_BYTES", 7 * 8 * 20)
        for cores in (1, 2):
            assert_same_run(pmi.sample(cores=cores, **options), expected)
    assert_same_run(expected, from_pymc, xr.testing.assert_allclose)


def test_batches_in_threads_give_the_same_values_and_counts(monkeypatch):
    with pm.Model() as model:
        pm.Potential("root", pt.sqrt(pm.Normal("u", shape=2)).sum())
    problem, points = build_full_problem(model), np.random.default_rng(0).normal(size=(101, 2))
    evaluator, target = problem.evaluator, problem.get_target(True)
    expected = evaluator.evaluate_gradients(target, points)
    counts, last_failure = target.counts.copy(), target.last_failure.copy()
    assert counts[FAILURES] == (points < 0).any(axis=1).sum()
    monkeypatch.setattr(threads, "_MIN_CHUNK_SECONDS", 1e-12)
    with evaluator.use_threads(3):
        evaluator.evaluate_gradients(target, points)  # measures the cost of a row
        target.counts[:], target.last_failure[:] = 0, 0
        np.testing.assert_equal(evaluator.evaluate_gradients(target, points), expected)
        assert any(x.name.startswith("ThreadPoolExecutor") for x in threading.enumerate())
    np.testing.assert_equal((target.counts, target.last_failure), (counts, last_failure))


def test_only_compiled_graphs_run_in_threads():
    x = pt.dvector("x")
    wrapped = pytensor.wrap_py([pt.dvector], [pt.dvector])(np.sinh)
    scan = lambda function: pytensor.scan(function, outputs_info=x, n_steps=3, return_updates=False)
    assert is_compiled([pt.exp(x).sum(), scan(pt.sin), pt.linalg.cholesky(pt.outer(x, x))])
    for graph in (wrapped(x), scan(wrapped), pmi.ForwardModel(np.sinh, 3)(x)):
        assert not is_compiled([graph])


def test_compiled_chains_run_concurrently(graph_model, monkeypatch):
    barrier, run_task = threading.Barrier(2, timeout=60), runner.ChainRunner.run_task

    def run_after_barrier(self, task):
        if task.draw_count == 0:
            barrier.wait()
        return run_task(self, task)

    monkeypatch.setattr(runner.ChainRunner, "run_task", run_after_barrier)
    result = pmi.sample(10, model=graph_model, cores=2, **OPTIONS | {"chains": 2})
    assert result.posterior.sizes["draw"] == 10


def test_ctrl_c_returns_the_draws_so_far(graph_model, monkeypatch):
    expected, record = pmi.sample(200, model=graph_model, **OPTIONS), MemoryTrace.record

    def interrupt_after_record(self, chain, result):
        record(self, chain, result)
        if result.draw_count > 150:
            _thread.interrupt_main()

    monkeypatch.setattr(runner, "_MAX_SLICE_BYTES", 2**12)
    monkeypatch.setattr(MemoryTrace, "record", interrupt_after_record)
    thread_count = threading.active_count()
    result = pmi.sample(10**6, model=graph_model, cores=1, **OPTIONS)
    assert threading.active_count() == thread_count
    length = result.posterior.sizes["draw"]
    assert 50 < length < 200
    assert_same_run(result, expected.isel(draw=slice(length)))


def test_ctrl_c_during_tuning_is_raised():
    calls = iter(range(10**9))

    def solve(u):
        if next(calls) == 300:
            raise KeyboardInterrupt
        return np.sinh(u)

    with build_black_box_model(solve), pytest.raises(KeyboardInterrupt):
        pmi.sample(step=pmi.PCN(reference="prior"), cores=1, **OPTIONS)


@pytest.mark.parametrize(
    ("lengths", "chains", "length"),
    [([90, 100, 80], [0, 1, 2], 80), ([-5, 100, 80], [1, 2], 80), ([10, 100], [1], 100)],
)
def test_interrupted_run_keeps_the_most_draws(lengths, chains, length):
    selected, selected_length = run._select_longest_chains(np.array(lengths))
    assert (selected.tolist(), selected_length) == (chains, length)


def test_ess_is_reached_without_many_extra_draws(graph_model):
    with graph_model:
        step = pmi.PCN(thin=1, beta=0.7)
        result = pmi.sample(ess=600, step=step, cores=1, **OPTIONS)
        length = result.posterior.sizes["draw"]
        assert_same_run(pmi.sample(length, step=step, cores=1, **OPTIONS), result)
    ess = az.ess(result, var_names=["u", "sd"])
    assert 600 <= min(x.min() for x in ess.values()) < 2 * 600
    assert length > 600


@pytest.mark.slow
def test_ess_gives_the_same_draws_in_threads_and_with_a_checkpoint(graph_model, tmp_path):
    options = OPTIONS | {"model": graph_model, "ess": 3000}
    expected = pmi.sample(cores=1, **options)
    assert expected.posterior.sizes["draw"] > 1000
    assert_same_run(pmi.sample(cores=2, **options), expected)
    pmi.sample(checkpoint=tmp_path, **options | {"ess": 500})
    assert_same_run(pmi.sample(checkpoint=tmp_path, **options), expected)


@pytest.mark.slow
def test_ess_with_pymc_steps():
    with pm.Model():
        shift = pm.Bernoulli("k", 0.3, shape=8).sum()
        pm.Normal("u", 0.1 * shift)
        result = pmi.sample(ess=500, cores=2, **OPTIONS)
    assert min(x.min() for x in az.ess(result).values()) >= 500
    assert_mean(result.posterior["u"], 0.24)


def test_low_target_ess_gives_no_warning(graph_model, caplog):
    with caplog.at_level(logging.WARNING, "pymc"):
        options = OPTIONS | {"quiet": False, "progressbar": False}
        step = pmi.PCN(thin=1, beta=0.7, model=graph_model)
        pmi.sample(ess=100, step=step, model=graph_model, cores=1, **options)
    assert "too few effective draws" not in caplog.text


def test_draws_limit_a_run_with_ess(graph_model, caplog):
    with caplog.at_level(logging.WARNING, "pymc"):
        result = pmi.sample(120, ess=10_000, model=graph_model, **OPTIONS)
    assert result.posterior.sizes["draw"] == 120
    assert "limit of 120 draws" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ess": 0}, ValueError, "ess must be a positive number"),
        ({"ess": 400, "callback": print}, TypeError, r"With ess, .* \['callback'\]"),
        ({"ess": 1e12}, ValueError, "The draws"),
    ],
)
def test_invalid_options_are_rejected(graph_model, options, error, message):
    with pytest.raises(error, match=message):
        pmi.sample(model=graph_model, **options)


@pytest.mark.slow
def test_random_deterministic_is_drawn_anew():
    with build_graph_model():
        pm.Deterministic("noise", pm.Normal.dist())
        result = pmi.sample(300, **OPTIONS, cores=1)
    assert result.posterior["noise"].std() == pytest.approx(1, abs=5 / np.sqrt(2 * 900))


@pytest.mark.slow
def test_reused_step_samples_the_new_data():
    with pm.Model():
        pm.Normal("y", pm.Normal("u", 0, 1), 1, observed=pm.Data("measured", 2.0))
        step = pmi.PCN(tuning=pmi.run_pilot(pmi.PCN(), random_seed=0))
        assert_mean(pmi.sample(step=step, **OPTIONS).posterior["u"], 1)
        pm.set_data({"measured": 3.0})
        assert_mean(pmi.sample(step=step, **OPTIONS).posterior["u"], 1.5)
