"""Checkpoints of formats 1 to 3 restore their complete state, and extend correctly."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pymc.step_methods.compound import flatten_steps

import pymc_inverse as pmi
from pymc_inverse.runtime.storage import read_npz
from pymc_inverse.sampling.checkpoint.journal import SolveJournal
from pymc_inverse.sampling.checkpoint.migration import migrate_file
from pymc_inverse.sampling.checkpoint.serialization import serialize_state
from pymc_inverse.sampling.driver.runner import ChainRunner
from pymc_inverse.steps.base import Step
from tests.sampling import version_1_cases, version_2_cases, version_3_cases
from tests.sampling.test_checkpoint import build_small_model
from tests.sampling.version_1_cases import OPTIONS, SAVED_DRAWS
from tests.support import assert_mean, mark_slow_except

CASES = {1: version_1_cases, 2: version_2_cases, 3: version_3_cases}
RUNS = [f"{version}/{name}" for version, cases in CASES.items() for name in cases.RUNS]
PILOTS = [f"{version}/{name}" for version, cases in CASES.items() for name in cases.PILOTS]
STEPS = {
    "adaptive": pmi.AdaptiveMetropolis,
    "delayed": lambda: pmi.DelayedAcceptance(build_small_model(np.array), kernel=pmi.PCN),
    "emulated": pmi.EmulatedHMC,
    "jump": pmi.ModeJump,
    "scam": pmi.SCAM,
    "tempering": pmi.ParallelTempering,
}


def unpack_run(key, directory):
    """Return the cases of the run "<version>/<name>", its name and its checkpoint directory."""
    version, name = key.split("/")
    shutil.unpack_archive(Path(__file__).with_name(f"runs_version_{version}.tar.xz"), directory)
    return CASES[int(version)], name, directory / name


def list_leaves(value):
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "type"]
    is_nested = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in list_leaves(item)] if is_nested else [value]


def read_migrated(path, name):
    """Return a file's migrated content, after checking that no value was lost or changed."""
    content = read_npz(path / f"{name.replace(' ', '-')}.npz")
    migrated = migrate_file(name, content)
    np.testing.assert_equal(list_leaves(migrated), list_leaves(content))
    return migrated


def assert_contains(actual, expected, path="step"):
    """Check every saved value; `actual` may have keys that were added since."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        np.testing.assert_equal(actual, expected, err_msg=path)


@pytest.fixture
def restored_states(monkeypatch):
    """The state of each chain's step after it has loaded its file, and before its next draw."""
    recorded, load_chain = {}, ChainRunner.load_chain

    def record_state(self, task):
        load_chain(self, task)
        if task.chain in recorded:
            return
        for step in flatten_steps(self.step):
            if isinstance(step, Step):
                step._resume(step.progress)  # until its next draw it only keeps the file's dict
        recorded[task.chain] = serialize_state(self.step.sampling_state)

    monkeypatch.setattr(ChainRunner, "load_chain", record_state)
    return recorded


@pytest.mark.parametrize("key", mark_slow_except(RUNS, ["1/plan-mode-jump", "2/plan-mode-jump"]))
def test_run_restores_its_state_and_extends(tmp_path, restored_states, key):
    cases, name, path = unpack_run(key, tmp_path)
    case = cases.RUNS[name]
    saved_states = [read_migrated(path, f"chain {chain}")["step"] for chain in range(2)]
    model, expected_mean = case.build_model()
    posterior = case.sample(model, 1000, path).posterior

    assert_contains([restored_states[chain] for chain in range(2)], saved_states)
    if "hierarchical" in name:
        assert "transform" in saved_states[0]["progress"]["chain"]["transition"]
    if key in ("2/plan-mode-jump", "2/plan-hmc", "2/plan-periodic"):
        defensive = saved_states[0]["progress"]["chain"]["defensive_proposals"]
        assert defensive["rate"] > 0
        assert len(defensive["window_centers"]) == (name == "plan-periodic")
    expected_draws = np.load(tmp_path / f"{name}.npy")
    np.testing.assert_array_equal(posterior["u"][:, :SAVED_DRAWS], expected_draws[:, :SAVED_DRAWS])
    if (
        cases is not version_1_cases or "mode-jump" not in name
    ):  # format 1 lacks the proposal mixture
        np.testing.assert_allclose(posterior["u"][:, : 2 * SAVED_DRAWS], expected_draws, rtol=1e-6)
    assert posterior.attrs.get("method", ":").split(":")[0] == (case.method or "")
    assert_mean(posterior["u"], expected_mean)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["1/plan-hierarchical", "2/plan-mode-jump", "2/plan-hmc"])
def test_unstarted_chain_takes_the_tuning_of_the_saved_plan(tmp_path, key):
    cases, name, path = unpack_run(key, tmp_path)
    pilot = read_migrated(path, "plan")[2]
    for file in path.glob("chain-*.npz"):
        file.unlink()
    model, expected_mean = cases.RUNS[name].build_model()
    result = cases.RUNS[name].sample(model, 1000, path)
    assert (result.sample_stats["thin"] == pilot["thin"]).all()
    transition = read_npz(path / "chain-0.npz")["step"]["progress"]["chain"]["transition"]
    fit_keys = {"reference", "references", "masses", "transform"} & pilot["transition"].keys()
    fit_keys -= {"reference"} if "references" in fit_keys else set()  # depends on the start
    assert fit_keys
    assert_contains(transition, {key: pilot["transition"][key] for key in fit_keys})
    assert_mean(result.posterior["u"], expected_mean)


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_each_step_restores_its_state_and_extends(tmp_path, restored_states, name):
    shutil.unpack_archive(Path(__file__).with_name("steps_version_1.zip"), tmp_path)
    path = tmp_path / name
    saved_states = [read_migrated(path, f"chain {chain}")["step"] for chain in range(2)]
    with build_small_model():
        result = pmi.sample(800, tune=100, step=STEPS[name](), checkpoint=path, **OPTIONS)
    assert_contains([restored_states[chain] for chain in range(2)], saved_states)
    draws, grid = result.posterior["u"], np.linspace(-4, 4, 2001)[:, None]
    np.testing.assert_array_equal(draws[:, :SAVED_DRAWS], np.load(tmp_path / f"{name}.npy"))
    density = np.exp(-(grid**2) / 2 - 2 * (np.sinh(grid) - [1, -2]) ** 2)
    assert_mean(draws, (grid * density).sum(axis=0) / density.sum(axis=0))
    current = read_npz(path / "chain-0.npz")
    np.testing.assert_equal(migrate_file("chain 0", current), current)


@pytest.mark.parametrize("key", mark_slow_except(PILOTS, quick=["1/pilot-mode-jump"]))
def test_interrupted_pilot_restores_its_state_and_finishes(tmp_path, monkeypatch, key):
    cases, name, path = unpack_run(key, tmp_path)
    case, restored, resume = cases.PILOTS[name], [], Step._resume
    saved = read_migrated(path, f"pilot {case.method}")
    assert saved["draw_count"] > 0
    assert not (path / "plan.npz").exists()

    def record_state(self, progress):
        has_changed = resume(self, progress)
        restored.append(self.progress)
        return has_changed

    monkeypatch.setattr(Step, "_resume", record_state)
    model, expected_mean = case.build_model()
    assert_mean(case.sample(model, 1000, path).posterior["u"], expected_mean)
    assert_contains(restored[0], saved["step"]["progress"])


@pytest.mark.slow
def test_interrupted_exploration_reuses_its_journal(tmp_path, monkeypatch):
    _, _, path = unpack_run("2/journal", tmp_path)
    saved_keys = {key for file in path.glob("solves-*.npz") for key in read_npz(file)["keys"]}
    requested, compute_key = [], SolveJournal._compute_key

    def record_key(self, *arguments):
        requested.append(compute_key(self, *arguments))
        return requested[-1]

    monkeypatch.setattr(SolveJournal, "_compute_key", record_key)
    model, expected_mean = version_2_cases.JOURNAL.build_model()
    assert_mean(version_2_cases.JOURNAL.sample(model, 1000, path).posterior["u"], expected_mean)
    assert saved_keys & set(requested)  # rounding on another platform changes the later points


def test_variable_names_are_not_migrated():
    point = {"centre": np.zeros(1), "done": np.ones(1)}
    plan = ["NUTS", "reason", {"start": point}, None]
    assert migrate_file("plan", plan) == plan
    chain = {"done": 3, "point": point, "step": {"scaling": 1.0, "steps": 2}}
    assert migrate_file("chain 0", chain) == {
        "draw_count": 3,
        "point": point,
        "step": chain["step"],
    }
