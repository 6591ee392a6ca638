"""An interrupted run resumes to exactly the draws of an uninterrupted one."""

import errno
import os
import signal
import subprocess
import sys
import time
import tracemalloc
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
import zarr

import pymc_inverse as pmi
from pymc_inverse.runtime import storage
from pymc_inverse.sampling.checkpoint import serialization
from pymc_inverse.sampling.driver import run, runner
from tests.support import mark_slow_except

OPTIONS = {"chains": 2, "cores": 1, "random_seed": 3, "quiet": True}


class Solver:
    """Counts its calls, and raises KeyboardInterrupt at call `stop_at`."""

    def __init__(self, stop_at=None, gain=1.0, delay=0.0):
        self.calls, self.stop_at, self.gain, self.delay = 0, stop_at, gain, delay

    def __call__(self, u):
        self.calls += 1
        if self.calls == self.stop_at:
            raise KeyboardInterrupt
        if self.delay:
            time.sleep(self.delay)
        return self.gain * np.sinh(u[::10])


def build_model(solver, data=(0.5, 1.0, -1.0, 0.0), prior_sd=1.0, noise=0.5):
    with pm.Model(coords={"x": np.arange(40) / 2}) as model:
        u = pm.Normal("u", 0, prior_sd, dims="x")
        pm.Deterministic("mean of u", u.mean())
        pm.Normal("y", pmi.ForwardModel(solver, 4)(u), noise, observed=data)
    return model


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file: file.read_bytes() for file in files}


def assert_same_run(actual, expected):
    xr.testing.assert_equal(actual.posterior.dataset, expected.posterior.dataset)
    xr.testing.assert_equal(actual.sample_stats.dataset, expected.sample_stats.dataset)


@pytest.fixture(scope="module")
def uninterrupted_run():
    solver = Solver()
    return pmi.sample(100, model=build_model(solver), **OPTIONS), solver.calls


@pytest.fixture
def frequent_saves(monkeypatch):
    counter = iter(range(10**9))
    monkeypatch.setattr(serialization.SaveThrottle, "is_due", lambda self: next(counter) % 30 == 0)
    monkeypatch.setattr(runner, "_MAX_SLICE_BYTES", 2**13)  # about 10 draws of `build_model`


@pytest.mark.parametrize("fraction", mark_slow_except([0.02, 0.55, 0.8, 0.97], quick=[0.8]))
def test_resume_after_keyboard_interrupt(uninterrupted_run, tmp_path, frequent_saves, fraction):
    expected, n_calls = uninterrupted_run
    with pytest.raises(KeyboardInterrupt):
        pmi.sample(
            100, model=build_model(Solver(int(fraction * n_calls))), checkpoint=tmp_path, **OPTIONS
        )
    solver = Solver()
    assert_same_run(
        pmi.sample(100, model=build_model(solver), checkpoint=tmp_path, **OPTIONS), expected
    )
    assert solver.calls < 0.3 * n_calls or fraction < 0.9


def test_more_draws_extend_a_run_on_any_number_of_cores(uninterrupted_run, tmp_path):
    with build_model(Solver()):
        pmi.sample(30, checkpoint=tmp_path, **OPTIONS)
        longer = pmi.sample(100, checkpoint=tmp_path, **OPTIONS | {"cores": 2, "random_seed": None})
        shorter = pmi.sample(10, checkpoint=tmp_path, **OPTIONS)
    assert_same_run(longer, uninterrupted_run[0])
    np.testing.assert_array_equal(shorter.posterior["u"], longer.posterior["u"][:, :10])
    assert longer.observed_data["y"].shape == (4,)


@pytest.mark.parametrize("failing_write", mark_slow_except(["draws", "state"], quick=["draws"]))
def test_resume_after_full_disk(
    uninterrupted_run, tmp_path, frequent_saves, monkeypatch, failing_write
):
    owner, name = (
        (zarr.Array, "__setitem__") if failing_write == "draws" else (storage, "write_npz")
    )
    original, calls = getattr(owner, name), iter(range(10**9))

    def write_until_full(*arguments):
        if next(calls) >= 22:
            raise OSError(errno.ENOSPC, "No space left on device")
        original(*arguments)

    with build_model(Solver()):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(owner, name, write_until_full)
            pmi.sample(100, checkpoint=tmp_path, **OPTIONS)
        assert_same_run(pmi.sample(100, checkpoint=tmp_path, **OPTIONS), uninterrupted_run[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["compound", "nuts"])
def test_pymc_steps_resume(tmp_path, frequent_saves, kind):
    def sample(draws, **options):
        with pm.Model():
            u, s = pm.Normal("u"), pm.HalfNormal("s")
            shift = pm.Bernoulli("k", 0.5) + pm.Poisson("n", 2) if kind == "compound" else 0
            pm.Normal("y", u + shift, s + 1, observed=[1.0, 2.0])
            step = pmi.SCAM([u]) if kind == "compound" else pm.NUTS()
            return pmi.sample(draws, tune=60, step=step, **OPTIONS, **options).posterior.dataset

    sample(7, checkpoint=tmp_path)
    xr.testing.assert_equal(sample(40, checkpoint=tmp_path), sample(40))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: build_model(Solver(), data=(0.5, 1.0, -1.0, 0.1)), {}, r"data in \['y'\] differ"),
        (lambda: build_model(Solver(), prior_sd=1.1), {}, "density differs"),
        (lambda: build_model(Solver(gain=1.01)), {}, "density differs"),
        (pmi.problems.nile, {}, "variables was"),
        (lambda: build_model(Solver()), {"random_seed": 4}, "random_seed was 3"),
        (lambda: build_model(Solver()), {"chains": 3}, "chains was 2"),
    ],
)
def test_mismatched_checkpoint_is_rejected_unmodified(tmp_path, model, options, message):
    with build_model(Solver()):
        pmi.sample(2, tune=0, step=pmi.PCN(reference="prior"), checkpoint=tmp_path, **OPTIONS)
    before = read_files(tmp_path)
    with model(), pytest.raises(ValueError, match=message):
        step = pmi.PCN(reference="prior")
        pmi.sample(2, tune=0, step=step, checkpoint=tmp_path, **OPTIONS | options)
    assert before == read_files(tmp_path)


def test_non_checkpoint_path_is_not_modified(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(FileExistsError, match="not a pymc-inverse checkpoint"):
            pmi.sample(model=build_model(Solver()), checkpoint=path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["years of work"]


def test_format_version_1_opens_and_extends(tmp_path):
    zipfile.ZipFile(Path(__file__).with_name("checkpoint_version_1.zip")).extractall(tmp_path)
    saved = np.load(tmp_path / "expected.npy")
    idata = pmi.sample(15, model=build_model(Solver()), checkpoint=tmp_path / "run", **OPTIONS)
    np.testing.assert_array_equal(idata.posterior["u"][:, :10], saved)
    assert idata.posterior["u"][:, 10:].std() > 0.5


def build_small_model(solver=np.sinh):
    with pm.Model(model=None) as model:
        box = pmi.ForwardModel(solver, 2, finite_differences=solver is not np.sinh)
        pm.Normal("y", box(pm.Normal("u", shape=2)), 0.5, observed=[1.0, -2.0])
    return model


def test_saved_state_is_freed_without_a_garbage_collection(tmp_path):
    array = np.ones(3)
    reference = weakref.ref(array)
    storage.save_npz(tmp_path / "state.npz", {"parts": [array]})
    del array
    assert reference() is None


@pytest.mark.slow
def test_memory_does_not_grow_with_the_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_SLICE_BYTES", 2**20)
    monkeypatch.setattr(run, "MAX_LOADED_BYTES", 2**20)
    with pm.Model():
        pm.Normal("u", shape=5000)
        step = pmi.PCN(reference="prior", beta=1.0, thin=1)
        pmi.sample(2, tune=0, step=step, checkpoint=tmp_path, **OPTIONS)
        tracemalloc.start()
        idata = pmi.sample(1000, tune=0, step=step, checkpoint=tmp_path, **OPTIONS)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < idata.posterior["u"].nbytes / 4
    assert idata.posterior["u"][1, -1].std() == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1, 2])
def test_resume_after_repeated_sigkill(tmp_path, cores):
    options = OPTIONS | {"cores": cores, "draws": 3000}
    script = f"""
import pymc_inverse as pmi
from pymc_inverse.sampling.checkpoint.serialization import SaveThrottle
from pymc_inverse.sampling.driver import runner
from pymc_inverse.sampling.driver.traces import CheckpointTrace
from tests.sampling.test_checkpoint import Solver, build_model
import itertools, os, sys
counter, signaled = itertools.count(), []

def is_due(self):
    # The first three kills interrupt the pilot, and the others the chains.
    if not signaled and (int(sys.argv[1]) < 3 or os.path.exists({str(tmp_path / "plan.npz")!r})):
        signaled.append(print(flush=True))
    return next(counter) % 5 == 4  # so that many kills land inside a write

def record(*arguments, original=CheckpointTrace.record):
    is_due(None)
    original(*arguments)

SaveThrottle.is_due, CheckpointTrace.record, runner._MAX_SLICE_BYTES = is_due, record, 2**12
pmi.sample(model=build_model(Solver(delay=5e-4)), checkpoint={str(tmp_path)!r}, **{options})
"""
    rng, saved = np.random.default_rng(cores), [np.zeros(2)]
    for kill in range(10):
        command = [sys.executable, "-c", script, str(kill)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
            process.stdout.readline()
            time.sleep(rng.uniform(0, 1.5))
            assert process.poll() is None
            os.killpg(process.pid, signal.SIGKILL)
        files = [tmp_path / f"chain-{chain}.npz" for chain in range(2)]
        saved.append(
            [storage.read_npz(file)["draw_count"] if file.exists() else 0 for file in files]
        )
    assert (np.diff(saved, axis=0) >= 0).all()
    assert max(saved[-1]) > 50
    with build_model(Solver()):
        assert_same_run(pmi.sample(checkpoint=tmp_path, **options), pmi.sample(**options))
    assert not list(tmp_path.glob("*.partial"))
