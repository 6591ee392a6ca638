"""Installation from a wheel or a git URL, by pip or uv.

Compilation is slow, so two combinations run the examples. The others check files and imports.
"""

import os
import re
import shlex
import shutil
from contextlib import contextmanager
from functools import cache

import pytest

from tests.install.environments import ROOT, UV, Environment, list_project_files, run_command

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (UV and (ROOT / ".git").exists()), reason="needs uv and a clone"),
]
SOURCE_BY_INSTALLER = {"pip": "wheel", "uv": "git"}
parametrize_installers = pytest.mark.parametrize("installer", SOURCE_BY_INSTALLER)

IMPORTS = """
import importlib, pkgutil, pymc_inverse
for module in pkgutil.walk_packages(pymc_inverse.__path__, "pymc_inverse."):
    if "jax" not in module.name:
        importlib.import_module(module.name)
assert all(getattr(pymc_inverse, name) for name in pymc_inverse.__all__)
print(pymc_inverse.__path__[0])
"""
APPLICATIONS = """
import numpy as np
from pymc_inverse import ozone, wind

options = dict(draws=50, tune=50, chains=2, cores=1, random_seed=0, quiet=True)
occultation = ozone.simulate(
    altitude=range(20, 50, 5), wavelength=np.linspace(250, 690, 60), random_seed=0
)
profile = ozone.retrieve(occultation, **options)
assert (abs(profile.summary["O3"] - occultation["true_O3"]) < 5 * profile.summary["O3_sd"]).all()
ozone.plot_profiles(profile).savefig("ozone.png")

swath = wind.simulate(rows=3, random_seed=0)
for likelihood in ("forward", "inverse"):
    winds = wind.retrieve(swath, likelihood=likelihood, **options)
    assert np.isfinite(winds.posterior["u"]).all()
wind.plot_winds(winds).savefig("wind.png")
"""
EXTRAS = """
import pymc as pm, pymc_inverse as pmi

with pm.Model():
    pm.Normal("y", pm.Normal("u"), observed=1.0)
    for call in (
        lambda: pmi.wind.read_bufr("absent.bufr"),
        lambda: pmi.ForwardModel.from_umbridge("unused", "forward"),
        lambda: pmi.ensemble_inversion(backend="jax", progressbar=False),
    ):
        try:
            call()
        except ImportError as error:
            print(error)
"""
NETCDF = """
import importlib.util, tempfile
import pymc_inverse as pmi, xarray as xr

assert importlib.util.find_spec("netCDF4") and not importlib.util.find_spec("h5py")
model = pmi.problems.nile()
for index, result in enumerate([pmi.sample(20, model=model), pmi.laplace(20, model=model)]):
    result.to_netcdf(path := f"result_{index}.nc")
    xr.testing.assert_equal(xr.load_datatree(path), result)
"""
# The tests that write results or read the version 1 fixtures, and those of the start method.
PORTABILITY_TESTS = (
    "version_1_opens or format_version_1 or format_1 or test_harp or test_start_method"
)
ECCODES = "import eccodes; eccodes.codes_bufr_new_from_samples('BUFR4')"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The URLs of a repository and a wheel, both made from the working tree."""
    clone, wheels = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("wheels")
    for name in list_project_files():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
        run_command("git", *command, cwd=clone)
    run_command(
        UV, "build", "--out-dir", wheels, clone
    )  # the wheel is built from the source archive
    [wheel] = wheels.glob("*.whl")
    shipped = run_command("git", "ls-files", cwd=clone / "pymc_inverse").splitlines()
    return {"git": f"git+{clone.as_uri()}", "wheel": wheel.as_uri(), "files": set(shipped)}


@pytest.fixture(scope="module")
def installed(sources, tmp_path_factory):
    @cache
    def create_environment(installer):
        environment = Environment(tmp_path_factory.mktemp(installer))
        environment.run_pip(
            installer, "install", f"pymc-inverse @ {sources[SOURCE_BY_INSTALLER[installer]]}"
        )
        return environment

    return create_environment


@contextmanager
def make_read_only(package):
    """Yield a launcher under which nothing can be written in the package."""
    # File modes are not modified, because uv links the files to its cache.
    directories = [package, *(path for path in package.rglob("*") if path.is_dir())]
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    if os.name == "nt" or (as_root and not shutil.which("setpriv")):
        pytest.skip("file permissions are not enforced for this user")
    drop_capabilities = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    for directory in directories:
        directory.chmod(0o555)
    try:
        yield drop_capabilities if as_root else []
    finally:
        for directory in directories:
            directory.chmod(0o755)


def run_examples(environment, launcher=()):
    script = shutil.copy(ROOT / "examples" / "quickstart.py", environment.home)
    assert "level[1899]" in environment.run_python(script, launcher=launcher)
    environment.run_python("-c", APPLICATIONS, launcher=launcher)
    for name in ("nile", "ozone", "wind"):
        assert (environment.home / f"{name}.png").stat().st_size > 10_000


@pytest.mark.parametrize("source", ["wheel", "git"])
@parametrize_installers
def test_all_files_installed_and_modules_importable(
    installer, source, sources, installed, tmp_path
):
    environment, package = installed(installer), tmp_path / "pymc_inverse"
    environment.run_pip(installer, "install", "--no-deps", "--target", tmp_path, sources[source])
    files = {path.relative_to(package).as_posix() for path in package.rglob("*") if path.is_file()}
    assert {name for name in files if "__pycache__" not in name} == sources["files"]
    assert {"py.typed", "__init__.pyi", "problems/data/nile.csv", "wind/network.npz"} <= files
    assert environment.run_python("-c", IMPORTS, PYTHONPATH=tmp_path).strip() == str(package)


def test_quickstart_and_applications_run(installed):
    environment = installed("pip")
    run_examples(environment)
    assert list(environment.package.rglob("*.nbi"))


def test_read_only_install_uses_home_cache(installed):
    environment = installed("uv")
    with make_read_only(environment.package) as launcher:
        run_examples(environment, launcher)
    assert not list(environment.package.rglob("*.nbi"))
    assert list(environment.home.rglob("pcn.*.nbi"))


@parametrize_installers
def test_missing_extra_error_has_working_install_command(installer, sources, installed):
    environment, source = installed(installer), SOURCE_BY_INSTALLER[installer]
    messages = environment.run_python("-c", EXTRAS).splitlines()
    # The project is on no index, so installing it by name could fetch an unrelated package.
    assert len(messages) == 3 and not any("pymc-inverse" in line for line in messages), messages
    for line, check in zip(messages, [ECCODES, "import umbridge", "import jax"], strict=True):
        commands = re.findall(r"`(?:uv )?pip install (.*?)`", line)  # any for uv comes last
        environment.run_pip(installer, "install", *shlex.split(commands[-(installer == "uv")]))
        environment.run_python("-c", check)

    environment.run_pip(installer, "uninstall", "eccodes", "eccodeslib", "jax", "jaxlib")
    environment.run_pip(installer, "install", f"pymc-inverse[bufr,dask] @ {sources[source]}")
    environment.run_python("-c", f"import distributed; {ECCODES}")


def test_wheel_runs_on_python_3_15(sources, tmp_path):
    interpreter = run_command(UV, "python", "find", "--no-project", "3.15", cwd=tmp_path).strip()
    environment = Environment(tmp_path, interpreter)
    packages = [f"pymc-inverse @ {sources['wheel']}", "pytest", "hypothesis"]
    environment.run_pip("uv", "install", "--only-binary", ":all:", *packages)
    run_examples(environment)
    environment.run_python("-c", NETCDF)
    for name in ("tests", "examples"):
        shutil.copytree(ROOT / name, environment.home / name, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", environment.home)
    paths = [
        f"tests/{name}" for name in ("filters", "ozone", "sampling", "wind", "test_processes.py")
    ]
    environment.run_python("-m", "pytest", "-m", "", "-k", PORTABILITY_TESTS, *paths)
