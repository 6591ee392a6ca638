import subprocess
import sys

import pytest

import pymc_inverse as pmi

PROGRAM = """
import sys
import pymc as pm, pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
before = set(sys.modules)
import pymc_inverse
assert not any(name.startswith(("numba", "scipy")) for name in set(sys.modules) - before)
with pm.Model():
    black_box = wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])(lambda u: u.copy())
    pm.Normal("y", black_box(pm.Normal("u") + pm.Normal("v")), 1, observed=3.0)
    idata = pm.sample(20, tune=20, chains=1, quiet=True)
assert idata.sample_stats["beta"].ndim == 2
"""


@pytest.mark.slow
def test_import_is_lazy_and_registers_pcn():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_every_public_name_loads():
    assert all(getattr(pmi, name) is not None for name in pmi.__all__)
