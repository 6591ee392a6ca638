"""The output directory of a batch: its settings, and one netCDF file for each occultation."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pymc_inverse.runtime.files import lock_directory, open_atomic
from pymc_inverse.runtime.storage import check_format_version, list_changes

FORMAT_VERSION = 2
# Format 1 has none of these settings. Its results are those of a model without the correction.
_FORMAT_1_OPTIONS = {"dilution": False, "scintillation": False}
_SETTINGS = "pymc-inverse-ozone.json"


def compute_fingerprint(*arrays: Any) -> str:
    """Return a digest of arrays of numbers."""
    digest = hashlib.sha256()
    for array in (np.asarray(x, dtype="<f8") for x in arrays):
        # NaN has many bit patterns, which a trip through a file need not keep.
        digest.update(
            f"{array.shape}".encode() + np.where(np.isnan(array), np.nan, array).tobytes()
        )
    return digest.hexdigest()[:32]


def lock_results(directory: str | os.PathLike[str] | None) -> AbstractContextManager[None]:
    """Return the lock to hold for as long as a `ResultStore` of `directory` is in use."""
    return lock_directory(directory, _SETTINGS, "a directory of ozone retrievals")


class ResultStore:
    """Opens the directory of a run with these settings, or starts one in a new or empty one."""

    def __init__(self, path: Path, settings: Mapping[str, Any], seed: int | None) -> None:
        self.path = path.expanduser()
        file = self.path / _SETTINGS
        requested = json.loads(json.dumps(settings)) | (
            {} if seed is None else {"random_seed": seed}
        )
        if not file.is_file():
            new = {
                "format_version": FORMAT_VERSION,
                "random_seed": np.random.SeedSequence().entropy,
            }
            with open_atomic(file) as stream:
                stream.write(json.dumps(new | requested, indent=1).encode())
        saved = json.loads(file.read_bytes())
        check_format_version(self.path, saved["format_version"], FORMAT_VERSION)
        # Left to its default, it stays as the run began, so that all results share one value.
        self.refraction = saved["refraction"]
        if requested["refraction"] is None:
            del requested["refraction"]
        # An older directory lacks this setting. It changes no result from spectra without outliers.
        saved.setdefault("mask_outliers", requested["mask_outliers"])
        self.is_uncorrected = saved["format_version"] == 1
        if self.is_uncorrected:
            saved |= {
                key: None if requested[key] is None else x for key, x in _FORMAT_1_OPTIONS.items()
            }
        if mismatches := "; ".join(list_changes(saved, requested)):
            raise ValueError(
                f"{self.path} holds a run with other settings: {mismatches}. It was not modified; "
                "give a new path."
            )
        self.seed: int = saved["random_seed"]

    def get_path(self, name: str) -> Path:
        """Return an occultation's file. The digest separates names that differ only in case."""
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
        return self.path / f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}.nc"

    def load(self, name: str) -> xr.Dataset | None:
        """Return the summary of an occultation that is done."""
        if not (file := self.get_path(name)).exists():
            return None
        try:
            summary = xr.load_dataset(file, group="summary")
        except OSError, ValueError, KeyError:
            summary = xr.Dataset()
        if summary.attrs.get("occultation") != name:
            raise FileExistsError(
                f"{file} is not the result of {name!r}, or is damaged. It was not modified; move "
                "it away to retrieve that occultation again."
            )
        return summary

    def save(self, name: str, result: xr.DataTree) -> None:
        """Store an occultation's result."""
        with open_atomic(self.get_path(name)) as stream:
            stream.write(result.to_netcdf())
