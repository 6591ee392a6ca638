"""Worker processes receive solvers that are not importable: from a notebook or a script."""

import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.install.environments import run_command

pytestmark = pytest.mark.slow

MODEL = """
import os, pathlib, time
import numpy as np, pymc as pm, pymc_inverse as pmi

GAIN = 3.0

def build_model(directory, seconds=0.0):
    pathlib.Path(directory).mkdir()

    def solve(u):
        pathlib.Path(directory, str(os.getpid())).touch()
        time.sleep(seconds)
        return GAIN * u

    with pm.Model() as model:
        pm.Normal("y", pmi.ForwardModel(solve, shape=())(pm.Normal("u")), observed=3.0)
    return model

def check_result(directory, idata):
    import arviz as az

    assert {path.name for path in pathlib.Path(directory).iterdir()} - {str(os.getpid())}
    error = az.mcse(idata)["u"].item()
    assert error < 0.05 and abs(idata.posterior["u"].mean() - 0.9) < 5 * error
"""
CHAINS = """
options = dict(draws=200, tune=200, chains=2, cores=2, random_seed=0, mp_ctx=start)
with build_model("step"):
    check_result("step", pm.sample(step=pmi.PCN(thin=3), **options))
with build_model("saved"):
    check_result("saved", pmi.sample(step=pmi.PCN(thin=3), checkpoint="run", **options))
"""
UNGUARDED = """
with build_model("first"):
    pm.sample(10, step=pmi.PCN(), chains=1)  # this fixes Python's default start method
for name, checkpoint in [("default", None), ("saved", "run")]:
    with build_model(name):
        check_result(name, pmi.sample(chains=2, cores=2, checkpoint=checkpoint, random_seed=0))
pmi.wind.retrieve(pmi.wind.simulate(rows=2, random_seed=0), draws=20, cores=2, random_seed=0)
"""
PARTICLES = """
with build_model("particles", seconds=0.002):
    check_result("particles", pmi.sample_smc(300, chains=1, cores=2, random_seed=0))
"""
BATCH = """
from pymc_inverse import ozone

def simulate_occultation():
    return ozone.simulate(
        altitude=range(20, 50, 5), wavelength=np.linspace(250, 690, 60), random_seed=0
    )

sources = {"a": simulate_occultation, "b": simulate_occultation}
batch = ozone.retrieve_many(sources, "batch", cores=2, draws=50, random_seed=0)
assert (batch["error"] == "").all(), batch["error"].values
"""


@pytest.mark.parametrize("start", [None, "spawn"])
def test_notebook_solver_runs_in_two_processes(start, tmp_path):
    setup = f"import multiprocessing; multiprocessing.set_start_method(start := {start!r}, True)"
    cells = [nbformat.v4.new_code_cell(code) for code in (setup, MODEL, CHAINS, PARTICLES)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    assert all(cell.execution_count for cell in notebook.cells)


def test_retrieve_many_runs_under_spawn(tmp_path):
    body = f"import multiprocessing, numpy as np\nmultiprocessing.set_start_method('spawn'){BATCH}"
    script = tmp_path / "script.py"
    script.write_text('if __name__ == "__main__":\n    ' + body.replace("\n", "\n    "))
    run_command(sys.executable, script, cwd=tmp_path)
    assert len(list((tmp_path / "batch").glob("*.nc"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems spawn their workers")
def test_script_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(MODEL + UNGUARDED + PARTICLES + BATCH)
    run_command(sys.executable, script, cwd=tmp_path)
    assert len(list((tmp_path / "batch").glob("*.nc"))) == 2
