"""Saved filters. Releases wrote the files in version_1/ and version_2/; never regenerate them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.runtime.storage import read_npz, save_npz
from tests.filters.cases import (
    NILE,
    QUIET,
    assert_results_equal,
    build_level_model,
    build_nile_filter,
)
from tests.filters.test_fixed_unknowns import build_biased_model
from tests.support import mark_slow_except


def advance_state(state):
    return {"u": pm.Normal.dist(state["u"], 0.5)}


# By name: the method, the model's builder and the transition.
CASES = {
    "kalman": ("kalman", build_level_model, advance_state),
    "ensemble": ("ensemble", build_level_model, advance_state),
    "particle": ("particle", build_level_model, advance_state),
    "fixed": ("particle", build_level_model, None),
    "partly_noisy": ("particle", build_biased_model, advance_state),
}
NAMES = mark_slow_except(CASES, quick=["kalman", "ensemble", "particle", "fixed"])
KEY_BY_STORED_KEY = {
    "spread": "covariance_factor",
    "link": "backward_map",
    "mover": "mutation_kernel",
}
NEXT_TIME = pd.Timestamp("2021-01-01")


def get_fixture_path(version, name):
    return Path(__file__).parent / f"version_{version}" / f"{name}.npz"


def load_filter(path, name):
    _, build_model, transition = CASES[name]
    return pmi.Filter.load(path, build_model(), transition=transition)


@pytest.mark.parametrize("name", NAMES)
def test_load_restores_state_and_resumes_exactly(name, tmp_path):
    method, build_model, transition = CASES[name]
    tracker = pmi.Filter(build_model(), method, 50, transition, smooth=True, **QUIET)
    tracker.update_series({"d": [2.5, np.nan, 3.0]}, time=pd.date_range("2020-01-01", periods=3))
    for _ in range(2):
        tracker.save(tmp_path / "state")
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    loaded = load_filter(tmp_path / "state", name)
    np.testing.assert_equal(loaded._record._replace(times=[]), tracker._record._replace(times=[]))
    assert pd.Index(loaded._record.times).equals(pd.Index(tracker._record.times))
    assert loaded._rng.bit_generator.state == tracker._rng.bit_generator.state
    for instance in (tracker, loaded):
        instance.update({"d": 0.0}, time=NEXT_TIME)
    assert_results_equal(tracker.result(), loaded.result())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("version", [1, 2])
def test_released_file_restores_state(version, name, tmp_path):
    path = get_fixture_path(version, name)
    content, tracker = read_npz(path), load_filter(path, name)
    assert content["version"] == version
    stored, record = content["record"], tracker._record
    expected_states = [
        {KEY_BY_STORED_KEY.get(key, key): value for key, value in state.items()}
        for state in stored["beliefs"]
    ]
    np.testing.assert_equal(record.filter_states, expected_states)
    np.testing.assert_equal(record.input_history, stored["past"])
    np.testing.assert_equal(record.latest_inputs, stored["latest"])
    np.testing.assert_equal(record.stats, stored["stats"])
    np.testing.assert_array_equal(record.times, stored["times"])
    assert tracker._rng.bit_generator.state == content["rng"]
    filtered = np.genfromtxt(path.with_suffix(".txt"))
    np.testing.assert_allclose(tracker.result().filtered["u"], filtered)

    tracker.save(tmp_path / "state")
    saved = read_npz(tmp_path / "state")
    assert saved.keys() == content.keys() and saved["settings"] == content["settings"]
    np.testing.assert_equal(saved["record"], stored)

    tracker.update({"d": 0.0}, time=NEXT_TIME)
    assert tracker.result().smoothed["u"].shape == (2, filtered.shape[1] + 1)


@pytest.mark.parametrize(
    ("name", "location", "key"),
    [
        ("kalman", [], "version"),
        ("kalman", [], "rng"),
        ("kalman", ["settings"], "smooth"),
        ("kalman", ["record"], "past"),
        ("kalman", ["record", "beliefs", 1], "spread"),
        ("ensemble", ["record", "beliefs", -1], "members"),
        ("fixed", ["record", "beliefs", -1], "mover"),
        ("partly_noisy", ["record", "beliefs", -1], "total_error"),
    ],
)
def test_unknown_and_missing_keys_raise(name, location, key, tmp_path):
    entry = content = read_npz(get_fixture_path(2, name))
    for index in location:
        entry = entry[index]
    entry["extra"] = 0
    save_npz(tmp_path / "state", content)
    with pytest.raises(ValueError, match=r"unknown keys \['extra'\]"):
        load_filter(tmp_path / "state", name)
    del entry["extra"], entry[key]
    save_npz(tmp_path / "state", content)
    with pytest.raises(ValueError, match=rf"lacks the keys \['{key}'\]"):
        load_filter(tmp_path / "state", name)


@pytest.mark.slow
def test_file_of_another_model_raises(tmp_path):
    tracker, path = build_nile_filter("kalman"), tmp_path / "nile"
    tracker.update_series({"d": NILE["volume"][:3]})
    tracker.save(path)
    sd, noise = np.sqrt([1e7, 15099])
    walk = lambda sd: lambda state: pm.Normal.dist(state["u"], sd)
    for model, transition, message in [
        (build_level_model(sd, noise), None, "transition"),
        (build_level_model(sd, noise), walk(5), "another transition"),
        (build_level_model(sd, 1), walk(np.sqrt(1469.1)), "another likelihood"),
        (build_level_model(1, noise), walk(np.sqrt(1469.1)), "another prior"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmi.Filter.load(path, model, transition=transition)
    for content in (path.read_bytes()[:300], b"", b"year,volume"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a saved filter"):
            pmi.Filter.load(path, build_level_model())
