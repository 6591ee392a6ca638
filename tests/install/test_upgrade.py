"""The Numba cache persists through an upgrade, and is invalidated when its sources change."""

import shutil
import sys

import pytest

from tests.install.environments import ROOT, run_command

pytestmark = pytest.mark.slow

CALLER = """
from numba import njit
from pymc_inverse.mcmc.callee import value

@njit(cache=True)
def call():
    return value()
"""
CALLEE = "from numba import njit\nvalue = njit(lambda: {})"
PROGRAM = "from pymc_inverse.mcmc.caller import call; print(call(), len(call.stats.cache_hits))"
ARGUMENT_CLASS = "from collections import namedtuple\nPair = namedtuple('Pair', 'a b')"
TUPLE_CALLER = """
from numba import njit
from pymc_inverse.mcmc.{} import Pair

@njit(cache=True)
def add(pair):
    return pair.a + pair.b
"""
TUPLE_PROGRAM = "from pymc_inverse.mcmc.caller import Pair, add; print(add(Pair(1, 2)))"
EVERY_KERNEL = """
import gc, numba, pymc_inverse.{}
kernels = [x for x in gc.get_objects() if type(x) is numba.core.registry.CPUDispatcher]
for kernel in kernels:
    if kernel.__module__.startswith("pymc_inverse") and hasattr(kernel._cache, "_impl"):
        assert "get_source_stamp" in vars(kernel._cache._impl.locator), kernel
"""


@pytest.fixture
def kernels(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "pymc_inverse", tmp_path / "pymc_inverse", ignore=ignore)
    return package / "mcmc"


def test_cached_kernel_loads_after_its_argument_class_moves(tmp_path, kernels):
    for module in ("before", "after"):
        (kernels / f"{module}.py").write_text(ARGUMENT_CLASS)
        (kernels / "caller.py").write_text(TUPLE_CALLER.format(module))
        assert run_command(sys.executable, "-c", TUPLE_PROGRAM, cwd=tmp_path).strip() == "3"
        (kernels / f"{module}.py").unlink()


def test_kernel_recompiles_when_callee_changes(tmp_path, kernels):
    (kernels / "caller.py").write_text(CALLER)
    for value, expected in [(1, "1 0"), (1, "1 1"), (20, "20 0")]:
        (kernels / "callee.py").write_text(CALLEE.format(value))
        assert run_command(sys.executable, "-c", PROGRAM, cwd=tmp_path).strip() == expected


@pytest.mark.parametrize("first", ["ozone", "wind", "filters", "priors"])
def test_cache_stamp_independent_of_import_order(first):
    run_command(sys.executable, "-c", EVERY_KERNEL.format(first), cwd=ROOT)
