"""A checkpoint directory: the manifest that identifies its run, and that run's saved states.

Every file is replaced atomically, so a killed process leaves either the old file or the new one.
"""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm

from pymc_inverse.model.posterior import Problem
from pymc_inverse.runtime.files import lock_directory
from pymc_inverse.runtime.state import check_keys
from pymc_inverse.runtime.storage import check_format_version, list_changes, read_npz, save_npz
from pymc_inverse.sampling.checkpoint import identity, version_1
from pymc_inverse.sampling.checkpoint.density import CompiledDensity, Density
from pymc_inverse.sampling.checkpoint.migration import migrate_file

FORMAT_VERSION = 4
PROBES = "probes"
_MANIFEST = "pymc-inverse-checkpoint"
_COMMON_KEYS = (
    *("format_version", "random_seed", "tune", "chains", "var_names"),
    *("variables", "data", "shapes", "probe_points", "probe_densities"),
)
_VERSION_1_KEYS, _LATER_KEYS = ("step",), ("options", "relative_noise", "coarse_densities")
# A chain's own log density comes from other compiled code than `Density`, and may be float32.
_CHAIN_DENSITY_TOLERANCE = 1e-5


def lock_checkpoint(directory: str | os.PathLike[str] | None) -> AbstractContextManager[None]:
    """Return the lock to hold for as long as a `CheckpointStore` of `directory` is in use."""
    return lock_directory(directory, f"{_MANIFEST}.npz", "a pymc-inverse checkpoint")


class CheckpointStore:
    """Opens the checkpoint of this run, or creates it, in a directory from `lock_checkpoint`.

    `settings` holds `tune`, `chains` and the further keywords of `pmi.sample`.
    """

    def __init__(
        self,
        path: Path,
        model: pm.Model,
        problem: Problem | None,
        step: Any,
        random_seed: Any,
        settings: Mapping[str, Any],
    ) -> None:
        if not (random_seed is None or isinstance(random_seed, int | np.integer)):
            raise TypeError(
                f"With a checkpoint, random_seed must be an integer or None, not {random_seed!r}."
            )
        self.path = path.expanduser()
        self.draws_path = self.path / "draws.zarr"
        self.density = Density(model) if problem is None else CompiledDensity(model, problem)
        self._steps = identity.list_steps(step)
        self._coarse_densities = [
            Density(coarse, coarse.observed_RVs + coarse.potentials)  # its priors are not used
            for coarse in identity.list_coarse_models(self._steps)
        ]
        names = settings.get("var_names")
        run = identity.describe_model(model) | {
            "tune": settings["tune"],
            "chains": settings["chains"],
            "var_names": None if names is None else sorted(names),
            "shapes": problem and problem.layout.shapes,
            "options": identity.describe_options(self._steps, settings),
        }
        run |= {} if random_seed is None else {"random_seed": int(random_seed)}
        if (manifest := self.load(_MANIFEST)) is None:
            manifest = self._create_manifest(run)
        else:
            self._check_manifest(manifest, run)
        for partial_file in self.path.glob("*.npz.*.partial"):
            partial_file.unlink()
        self.seed: int = manifest["random_seed"]

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}  # a worker only loads its chain's state

    def load(self, name: str) -> Any:
        """Return the content of the file `name`, migrated to the current format, or None."""
        file = self._get_file(name)
        return migrate_file(name, read_npz(file)) if file.exists() else None

    def save(self, name: str, content: Any) -> None:
        """Replace the content of the file `name`."""
        save_npz(self._get_file(name), content)

    def load_chain(self, chain: int) -> dict[str, Any] | None:
        """Return a chain's count of draws, its point and its step's state, if it has been saved."""
        if (saved := self.load(f"chain {chain}")) is not None:
            check_keys(f"chain {chain}", saved, ("draw_count", "point", "step"))
        return saved  # type: ignore[no-any-return]

    def delete(self, name: str) -> None:
        """Remove the file `name`."""
        self._get_file(name).unlink()

    def _get_file(self, name: str) -> Path:
        return self.path / f"{name.replace(' ', '-')}.npz"

    def _create_manifest(self, run: dict[str, Any]) -> dict[str, Any]:
        points = self.density.choose_start_points()
        manifest = {
            "format_version": FORMAT_VERSION,
            "random_seed": np.random.SeedSequence().entropy,
            "probe_points": points,
            "probe_densities": self.density.evaluate(points),
            "coarse_densities": [density.evaluate(points) for density in self._coarse_densities],
            "relative_noise": self.density.get_relative_noise(),
        } | run
        self.save(_MANIFEST, manifest)
        return manifest

    def _check_manifest(self, manifest: dict[str, Any], run: dict[str, Any]) -> None:
        version = manifest.get("format_version", FORMAT_VERSION)
        check_format_version(self.path, version, FORMAT_VERSION)
        version_keys = _VERSION_1_KEYS if version == 1 else _LATER_KEYS
        check_keys(str(self.path), manifest, _COMMON_KEYS + version_keys)
        settings = {key: value for key, value in run.items() if key not in ("data", "options")}
        mismatches = list_changes(manifest, settings)
        if changed := sorted({name for name, _ in run["data"].items() ^ manifest["data"].items()}):
            mismatches.append(f"the data in {changed} differ")
        if version == 1:
            mismatches += version_1.compare_steps(manifest["step"], self._steps)
        else:
            mismatches += identity.compare_options(manifest["options"], run["options"])
        if reason := "; ".join(mismatches) or self._compare_densities(manifest):
            raise ValueError(
                f"{self.path} is the checkpoint of another run: {reason}. It was not modified; "
                "give a new path."
            )

    def _compare_densities(self, manifest: dict[str, Any]) -> str | None:
        """Describe the first change of a density that is found, or return None."""
        points, noise = manifest["probe_points"], manifest.get("relative_noise")
        cause = "(a prior, noise level or solver changed)"
        if change := self.density.find_difference(points, manifest["probe_densities"], noise):
            return f"the model's density differs at the start {cause}: {change}"
        for index, expected in enumerate(manifest.get("coarse_densities", ())):
            if change := self._coarse_densities[index].find_difference(points, expected):
                return f"the likelihood of coarse_models[{index}] differs: {change}"
        if (probes := self.load(PROBES)) is not None:
            check_keys(PROBES, probes, ("points", "densities", "is_sampling"))
            change = self.density.find_difference(probes["points"], probes["densities"], noise)
        elif isinstance(self.density, CompiledDensity) and manifest["format_version"] == 1:
            chains = map(self.load_chain, range(manifest["chains"]))
            points, expected = version_1.read_last_draws(self.draws_path, chains, manifest["tune"])
            change = self.density.find_difference(points, expected, None, _CHAIN_DENSITY_TOLERANCE)
        return change and f"the model's density differs at saved draws {cause}: {change}"
