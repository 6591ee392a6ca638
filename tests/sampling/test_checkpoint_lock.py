"""One call at a time may use a checkpoint or a directory of ozone retrievals."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

import pymc_inverse as pmi
from pymc_inverse import ozone
from pymc_inverse.runtime.files import LOCK_FILE_NAME
from tests.sampling.test_checkpoint import OPTIONS, Solver, build_model, read_files


def run_checkpointed(directory, solver, draws=2, data=(0.5, 1.0, -1.0, 0.0), **options):
    with build_model(solver, data):
        step = pmi.PCN(reference="prior")
        return pmi.sample(draws, tune=0, step=step, checkpoint=directory, **OPTIONS | options)


@contextmanager
def start_script(script):
    """Yield a process after its first line of output, and finally kill its process group."""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("exists", [False, True])
def test_second_call_is_rejected_during_the_first_solve(tmp_path, exists):
    directory, is_solving, may_return = tmp_path / "run", threading.Event(), threading.Event()

    def solve_slowly(u):
        is_solving.set()
        assert may_return.wait(timeout=60)
        return np.sinh(u[::10])

    if exists:
        run_checkpointed(directory, Solver())
    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(run_checkpointed, directory, solve_slowly, draws=3)
        assert is_solving.wait(timeout=60)
        files, solver = read_files(directory), Solver()
        try:
            with pytest.raises(BlockingIOError, match="run is locked by another call"):
                run_checkpointed(directory, solver, data=(9.0, 9.0, 9.0, 9.0))
            assert (solver.calls, read_files(directory)) == (0, files)
        finally:
            may_return.set()
    np.testing.assert_array_equal(
        first.result().posterior["u"],
        run_checkpointed(tmp_path / "other", Solver(), draws=3).posterior["u"],
    )


def test_lock_is_released_on_an_exception(tmp_path):
    with pytest.raises(KeyboardInterrupt) as interruption:
        run_checkpointed(tmp_path, Solver(stop_at=1))
    run_checkpointed(tmp_path, Solver())
    with pytest.raises(ValueError, match="chains was 2") as mismatch:
        run_checkpointed(tmp_path, Solver(), chains=3)
    assert interruption.tb and mismatch.tb  # a notebook keeps these frames alive too
    assert run_checkpointed(tmp_path, Solver()).posterior.sizes["draw"] == 2


def test_finished_run_opens_without_write_access(tmp_path, monkeypatch):
    expected = run_checkpointed(tmp_path, Solver())
    (tmp_path / LOCK_FILE_NAME).unlink()
    files = read_files(tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode, **_: path != tmp_path)
    np.testing.assert_array_equal(
        run_checkpointed(tmp_path, Solver()).posterior["u"], expected.posterior["u"]
    )
    assert read_files(tmp_path) == files and not (tmp_path / LOCK_FILE_NAME).exists()


def test_ozone_directory_is_locked_while_an_occultation_loads(tmp_path):
    def load_occultation():
        ozone.retrieve_many({"inner": "missing.nc"}, tmp_path, cores=1, progressbar=False)

    for _ in range(2):  # a new directory, and then an existing one
        with pytest.warns(UserWarning, match="BlockingIOError: .* is locked by another call"):
            ozone.retrieve_many([load_occultation], tmp_path, cores=1, progressbar=False)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.filterwarnings("ignore:2 of 2 occultations failed")
@pytest.mark.parametrize("kind", ["checkpoint", "ozone"])
def test_lock_is_released_on_exit_despite_live_forked_workers(tmp_path, kind):
    script = f"""
import os, time
import numpy as np
from pymc_inverse import ozone
from tests.sampling.test_checkpoint_lock import run_checkpointed
parent_pid, directory = os.getpid(), {str(tmp_path)!r}

def block_worker():
    if os.getpid() != parent_pid:
        print(flush=True)
        time.sleep(600)

if {kind!r} == "ozone":
    ozone.retrieve_many([block_worker] * 2, directory, cores=2, progressbar=False)
else:
    run_checkpointed(directory, lambda u: block_worker() or np.sinh(u[::10]), cores=2)
"""

    def call_again():
        if kind == "checkpoint":
            return run_checkpointed(tmp_path, Solver()).posterior.sizes["draw"]
        sources = {"a": "missing.nc", "b": "missing.nc"}
        return len(ozone.retrieve_many(sources, tmp_path, cores=1, progressbar=False)["error"])

    with start_script(script) as process:
        with pytest.raises(BlockingIOError, match="is locked by another call"):
            call_again()
        workers = psutil.Process(process.pid).children()
        for worker in workers:  # or they would exit with their parent
            worker.suspend()
        process.kill()
        process.wait()
        assert call_again() == 2
        assert workers
        assert all(worker.status() == psutil.STATUS_STOPPED for worker in workers)
        for worker in workers:
            worker.resume()
        assert not psutil.wait_procs(workers, timeout=60)[1]
