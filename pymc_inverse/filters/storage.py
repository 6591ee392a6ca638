"""The file format of a saved filter: an npz archive with a JSON index, and no pickles.

The stored keys below are released, so they cannot change. Formats 1 and 2 share them.
"""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pymc_inverse.filters.base import FilterMethod, FilterState
from pymc_inverse.filters.results import FilterRecord
from pymc_inverse.graph.tensors import sum_scalars
from pymc_inverse.model.coordinates import encode_labels
from pymc_inverse.runtime.state import check_keys
from pymc_inverse.runtime.storage import check_format_version, read_npz, save_npz

_KIND, _VERSION = "pymc-inverse filter", 2
_FILE_KEYS = ("kind", "version", "settings", "is_localised", "names", "probe", "rng", "record")
_SETTINGS_KEYS = ("method", "draws", "smooth", "linearise", "inflation", "var_names")
_RECORD_KEYS = ("beliefs", "past", "times", "stats", "moments", "latest")
# The stored keys of a filter state, by method. The first group is required, and each other group
# is either complete or absent.
_STATE_KEY_GROUPS = {
    "kalman": [["mean", "spread"], ["is_coarse"], ["link"]],
    "ensemble": [["members"], ["forecast"], ["variance_fraction"]],
    "particle": [
        ["states", "log_weights", "parents"],
        ["z", "mover"],
        ["persistence", "total_error", "error_at_redraw", "shrinkage"],
        ["snapshots"],
        ["families"],  # only in format 1; nothing reads it
    ],
}
# The keys of a filter state that differ between memory and the file.
_TO_STORED = {"covariance_factor": "spread", "backward_map": "link", "mutation_kernel": "mover"}
_FROM_STORED = {stored: key for key, stored in _TO_STORED.items()}


def write_filter(path: Path, record: FilterRecord, header: dict[str, Any]) -> None:
    """Replace the file atomically. `header` has the other entries of `_FILE_KEYS`."""
    times: np.ndarray | tuple[np.ndarray, ...]
    if isinstance(index := pd.Index(record.times), pd.MultiIndex):
        times = tuple(encode_labels(index.get_level_values(k)) for k in range(index.nlevels))
    else:
        times = encode_labels(record.times)
    stored = {
        "beliefs": [_rename_keys(state, _TO_STORED) for state in record.filter_states],
        "past": record.input_history,
        "times": times,
        "stats": record.stats,
        "moments": np.array(record.moments),
        "latest": record.latest_inputs,
    }
    save_npz(path, {"kind": _KIND, "version": _VERSION, **header, "record": stored})


def read_filter(path: Path) -> tuple[FilterRecord, dict[str, Any]]:
    """Return the record and the header; raise ValueError for an unknown or a missing key."""
    try:
        content = read_npz(path)
    except ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile:
        content = None
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise ValueError(f"{path} is not a saved filter, or is damaged.")
    check_format_version(path, content.get("version", 0), _VERSION)
    owner = f"the filter in {path}"
    check_keys(owner, content, _FILE_KEYS)
    check_keys(owner, content["settings"], _SETTINGS_KEYS)
    check_keys(owner, stored := content.pop("record"), _RECORD_KEYS)
    required, *groups = _STATE_KEY_GROUPS[content["settings"]["method"]]
    for state in stored["beliefs"]:
        optional = [key for group in groups if state.keys() & group for key in group]
        check_keys(owner, state, required + optional)
    states = [_rename_keys(state, _FROM_STORED) for state in stored["beliefs"]]
    times, moments = stored["times"], list(stored["moments"])
    times = list(zip(*times, strict=True) if isinstance(times, tuple) else times)
    record = FilterRecord(states, stored["past"], times, stored["stats"], moments, stored["latest"])
    return record, content


def compute_fingerprint(method: FilterMethod, state: np.ndarray) -> dict[str, np.ndarray]:
    """Return the model's outputs at `state`, to identify its code, which cannot be saved."""
    space, block = method.space, method.space.problem.block
    probe = np.cos(np.arange(max(block.layout.size, space.noise_size)) + 1.0) / 2
    [likelihood] = space.compile_function([space.log_likelihood])(state, *method.context.values)
    graphs = sum_scalars(block.log_terms[0]), block.flatten_values(), space.initial_state
    z = {block.z: probe[: block.layout.size]}
    prior = [y.sum().eval(z, mode="FAST_COMPILE", on_unused_input="ignore") for y in graphs]
    fingerprint = {"likelihood": likelihood, "prior": np.array(prior)}
    if space.dynamics:
        row = np.append(state, probe[: space.noise_size])
        fingerprint["transition"] = method.apply_transition(row[None])[0]
    return fingerprint


def _rename_keys(state: FilterState, key_map: dict[str, str]) -> FilterState:
    return {key_map.get(key, key): value for key, value in state.items()}
