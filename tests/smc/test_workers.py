"""A seed gives the same draws wherever the particles are evaluated."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_inverse as pmi
from pymc_inverse.runtime import parallel
from tests.smc.test_samplers import assert_evidence, build_linear_problem

OPTIONS = {"random_seed": 3, "progressbar": False, "chains": 1}


def build_model(solver):
    with pm.Model() as model:
        u = pm.Normal("u", shape=2)
        pm.Normal("y", pmi.ForwardModel(solver, (2,))(u), 1, observed=pm.Data("d", [3.0, 3.0]))
    return model


def assert_results_equal(first, second):
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())


@pytest.fixture
def always_parallel(monkeypatch):
    for name in ("_MIN_THREAD_SECONDS", "_MIN_PROCESS_SECONDS", "_MIN_STARTUP_SECONDS"):
        monkeypatch.setattr(parallel, name, 0.0)


def test_processes_accept_unpicklable_solver(always_parallel, tmp_path):
    lock = threading.Lock()

    def solver(u):
        with lock:
            (tmp_path / str(os.getpid())).touch()
            return 3 * u

    one, two = (pmi.sample_smc(100, model=build_model(solver), cores=n, **OPTIONS) for n in (1, 2))
    assert_results_equal(one, two)
    assert len(list(tmp_path.iterdir())) > 1
    assert not multiprocessing.active_children()


def test_threads_share_a_compiled_graph(always_parallel):
    model = build_linear_problem(2, 2)[0]
    assert_results_equal(*(pmi.sample_smc(3000, model=model, cores=n, **OPTIONS) for n in (1, 3)))


def test_solver_exception_reports_its_input():
    def solver(u):
        raise KeyError("licence")

    with ThreadPoolExecutor(2) as executor, pytest.raises(KeyError, match="called with"):
        pmi.sample_smc(100, model=build_model(solver), executor=executor, **OPTIONS)


def run_filter(model, **options):
    tracker = pmi.Filter(model, "particle", 100, random_seed=0, progressbar=False, **options)
    tracker.update_series({"d": np.arange(6.0).reshape(3, 2)})
    return tracker.result()


@pytest.mark.slow
def test_spawned_workers_accept_local_function():
    model = build_model(lambda u: 3 * u)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        assert_results_equal(
            *(pmi.sample_smc(100, model=model, executor=e, **OPTIONS) for e in (None, executor))
        )
        assert_results_equal(run_filter(model), run_filter(model, executor=executor))
        graph = build_linear_problem(2, 2)[0]
        assert_results_equal(
            *(pmi.sample_smc(600, model=graph, executor=e, **OPTIONS) for e in (None, executor))
        )


@pytest.mark.slow
def test_dask_cluster_recovers_from_worker_exit(tmp_path):
    distributed = pytest.importorskip("distributed")
    parent_pid, crash_flag = os.getpid(), tmp_path / "crash_flag"

    def solver(u):
        if os.getpid() != parent_pid and u[0] > 1 and crash_flag.exists():
            crash_flag.unlink()
            os._exit(1)
        return 3 * u

    crash_flag.touch()
    model = build_model(solver)
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        shared = pmi.sample_smc(100, model=model, executor=client.get_executor(), **OPTIONS)
    assert not crash_flag.exists()
    assert_results_equal(shared, pmi.sample_smc(100, model=model, cores=1, **OPTIONS))


@pytest.mark.slow
def test_jax_evaluates_the_same_batches():
    pytest.importorskip("jax")
    model, _, _, evidence = build_linear_problem(10, 30)
    numba_result, jax_result = (
        pmi.sample_smc(model=model, backend=b, **OPTIONS) for b in ("numba", "jax")
    )
    assert_evidence(jax_result, evidence)
    np.testing.assert_allclose(
        jax_result.stages["power"][0, :2], numba_result.stages["power"][0, :2], rtol=1e-5
    )
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=2), 1, observed=pm.Data("d", [3.0, 3.0]))
    numba_result, jax_result = (
        run_filter(model, backend=b).filtered["u"] for b in ("numba", "jax")
    )
    np.testing.assert_allclose(jax_result, numba_result, rtol=1e-4)
    with pytest.raises(ValueError, match="cannot call a ForwardModel"):
        pmi.sample_smc(model=build_model(abs), backend="jax", **OPTIONS)
