"""Isolated virtual environments outside the checkout. They need git, uv and a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = os.environ.get("UV") or shutil.which("uv")  # `uv run` sets the first


def run_command(*command, cwd=None, **variables):
    """Return a command's stdout, and assert that its exit code is 0."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "VIRTUAL_ENV", "NUMBA_CACHE_DIR", "PYTENSOR_FLAGS")
    }
    environment = inherited | {name: str(value) for name, value in variables.items()}
    process = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, f"{command}\n{process.stdout}\n{process.stderr}"
    return process.stdout


def list_project_files():
    """Return the tracked and unignored files of the working tree."""
    names = run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [name for name in names.splitlines() if (ROOT / name).exists()]


class Environment:
    """A virtual environment with a separate home directory, so that all caches are empty."""

    def __init__(self, directory, interpreter=sys.executable):
        self.prefix, self.home = directory / "environment", directory / "home"
        self.home.mkdir()
        run_command(interpreter, "-m", "venv", self.prefix)
        self.executable = self.prefix / ("Scripts" if os.name == "nt" else "bin") / "python"

    def run_pip(self, installer, action, *arguments):
        if installer == "uv":
            return run_command(
                UV, "pip", action, "--python", self.executable, *arguments, cwd=self.home
            )
        flag = "--no-compile" if action == "install" else "--yes"
        return run_command(self.executable, "-m", "pip", action, flag, *arguments, cwd=self.home)

    def run_python(self, *arguments, launcher=(), **variables):
        home = {"HOME": self.home, "XDG_CACHE_HOME": self.home / ".cache"}
        return run_command(
            *launcher, self.executable, *arguments, cwd=self.home, **home | variables
        )

    @property
    def package(self):
        [directory] = self.prefix.glob("**/site-packages/pymc_inverse")
        return directory
