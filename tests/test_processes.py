"""Start methods, and workers that crash or exit."""

import ctypes
import faulthandler
import os
import re
import subprocess
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse import ozone
from pymc_inverse.ops.black_box.solver import FatalSolverError
from pymc_inverse.runtime import parallel
from pymc_inverse.runtime.processes import WorkerExitError, WorkerPool
from tests.ozone.cases import simulate_small
from tests.support import mark_slow_except

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on fork and on signals")


def cause_segfault():
    faulthandler.disable()
    ctypes.string_at(0)


EXITS = {
    "segfault": (cause_segfault, "signal 11"),
    "exit_0": (lambda: os._exit(0), "code 0"),
    "sys_exit": (lambda: sys.exit(3), r"(sys.exit\(3\)|SystemExit: 3)"),
}


def build_model(exit_worker, delay=0.0):
    parent_pid = os.getpid()

    def solve(u):
        if os.getpid() != parent_pid and u[0] > 1:
            exit_worker()
        time.sleep(delay)
        return 3 * u

    with pm.Model() as model:
        predicted = pmi.ForwardModel(solve, 2)(pm.Normal("u", shape=2))
        pm.Normal("y", predicted, observed=pm.Data("data", np.full(2, 3.0)))
    return model


def assert_names_input(error):
    assert "ForwardModel(solve)" in str(error)
    assert float(re.search(r"array\(\[(.*?),", str(error))[1]) > 1


@pytest.mark.parametrize("checkpoint", mark_slow_except([None, "run"], quick=[None]))
@pytest.mark.parametrize("kind", mark_slow_except(EXITS, quick=["segfault"]))
def test_chain_exit_names_chain_and_input(kind, checkpoint, tmp_path):
    exit_worker, message = EXITS[kind]
    options = {"chains": 2, "cores": 2, "random_seed": 0, "quiet": True}
    with build_model(exit_worker), pytest.raises(Exception, match=message) as error:
        pmi.sample(step=pmi.PCN(), checkpoint=checkpoint and tmp_path / checkpoint, **options)
    assert re.search(r"[Cc]hain [01]", "".join(traceback.format_exception_only(error.value)))
    assert_names_input(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_chain_exit_is_reported_without_fork(method):
    with build_model(lambda: os._exit(5)), pytest.raises(WorkerExitError, match="code 5") as error:
        pmi.sample(step=pmi.PCN(), chains=2, cores=2, mp_ctx=method, random_seed=0, quiet=True)
    assert_names_input(error.value)


PARTICLE_METHODS = {
    "smc": lambda model: pmi.sample_smc(200, model=model, cores=2, random_seed=0),
    "filter": lambda model: pmi.Filter(model, draws=200, cores=2, random_seed=0).update(
        {"data": [3.0, 3.0]}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXITS)
@pytest.mark.parametrize("method", PARTICLE_METHODS)
def test_pool_exit_names_input(method, kind, monkeypatch):
    monkeypatch.setattr(parallel, "_MIN_STARTUP_SECONDS", 0.0)
    exit_worker, message = EXITS[kind]
    with pytest.raises((WorkerExitError, FatalSolverError), match=message) as error:
        PARTICLE_METHODS[method](build_model(exit_worker, delay=0.001))
    assert_names_input(error.value)


def crash_on_large_input():
    black_box = pmi.ForwardModel(lambda u, n: os._exit(1), 1)
    black_box.solver.compute_flat_value([np.arange(1e6).reshape(1000, 1000), np.array(7)])


def test_large_input_is_abbreviated():
    expected = r"shape \(1000, 1000\) that starts with \[0. 1. .*array\(7\)"
    with (
        WorkerPool(2) as pool,
        pytest.raises(WorkerExitError, match=expected),
        pool.context.report_exits(),
    ):
        pool.submit(crash_on_large_input).result()


def test_unrelated_connection_error_passes_through():
    with WorkerPool(1) as pool, pytest.raises(ConnectionResetError), pool.context.report_exits():
        pool.submit(int).result()
        raise ConnectionResetError


BATCH_OPTIONS = {"ess": 20, "draws": 50, "random_seed": 0, "progressbar": False}


@pytest.mark.slow
def test_other_occultations_finish_after_worker_exits(tmp_path):
    sources = {"first": simulate_small(1, altitude=[25, 35])}
    sources |= {kind: exit_worker for kind, (exit_worker, _) in EXITS.items()}
    sources["last"] = simulate_small(2, altitude=[25, 35])
    for _ in range(2):  # the second call resumes
        with pytest.warns(UserWarning, match="3 of 5 occultations failed.*'segfault'"):
            batch = ozone.retrieve_many(sources, tmp_path / "batch", cores=2, **BATCH_OPTIONS)
        for kind, (_, message) in EXITS.items():
            assert re.search(message, batch["error"].sel(occultation=kind).item())
        assert np.isfinite(batch["O3"].sel(occultation=["first", "last"])).all()


def test_single_occultation_cannot_crash_the_caller():
    with pytest.warns(UserWarning, match="'only'.*signal 11"):
        ozone.retrieve_many({"only": cause_segfault}, cores=2, **BATCH_OPTIONS)


def test_broken_executor_fails_its_occultations():
    with (
        ProcessPoolExecutor(1, get_context("fork")) as executor,
        pytest.warns(UserWarning, match="70 of 70 .*BrokenProcessPool"),
    ):
        ozone.retrieve_many([cause_segfault] * 70, executor=executor, **BATCH_OPTIONS)


IMPORT = "from pymc_inverse.runtime.processes import WorkerPool"
READ_DEFAULT = "multiprocessing.get_start_method()"
SET_METHOD = "multiprocessing.set_start_method('forkserver', force=True)"
# The statements of a script, whether they are under a guard, and the expected start method.
SCRIPTS = {
    "nothing": ([IMPORT], False, "fork"),
    "default_fixed": ([IMPORT, READ_DEFAULT], False, "fork"),
    "default_fixed_guarded": ([IMPORT, READ_DEFAULT], True, "fork"),
    "default_fixed_before_import": ([READ_DEFAULT, IMPORT], False, "fork"),
    "chosen": ([IMPORT, SET_METHOD], True, "forkserver"),
    "chosen_before_import": ([SET_METHOD, IMPORT], True, "forkserver"),
    "chosen_after_default": ([IMPORT, READ_DEFAULT, SET_METHOD], True, "forkserver"),
}


@pytest.mark.parametrize("name", mark_slow_except(SCRIPTS, quick=["chosen"]))
def test_start_method(name, tmp_path):
    statements, is_guarded, expected = SCRIPTS[name]
    report = (
        "pool = WorkerPool(1); print(pool.submit(int).result(), pool.context.get_start_method())"
    )
    body = "; ".join(["import multiprocessing", *statements, report])
    (script := tmp_path / "script.py").write_text('if __name__ == "__main__": ' * is_guarded + body)
    output = subprocess.check_output([sys.executable, script], text=True, timeout=300)
    assert output.split() == ["0", expected]
