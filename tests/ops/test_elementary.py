"""The SIMD kernels for exp, log and log1p match NumPy over all floats."""

from unittest import mock

import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_inverse.backends import base, numba, rewrites
from pymc_inverse.backends.fusion.program_op import FusedProgram
from pymc_inverse.runtime.evaluation import evaluate_outputs

rng = np.random.default_rng(0)
RANDOM_FLOATS = rng.integers(-(2**63), 2**63, 100_000).view(float)
OFFSETS = np.geomspace(1e-20, 0.9, 5000)
EDGE_CASES = [
    0,
    1,
    2,
    0.5**0.5,
    2**0.5,
    709.782712893384,
    709.7827128933841,
    745.13,
    745.14,
    2.0**53,
]
EDGE_CASES += [5e-324, 2.0**-1022, np.finfo(float).max, np.inf, np.nan]
X = np.concatenate(
    [RANDOM_FLOATS, OFFSETS, 1 + OFFSETS, 1 - OFFSETS, rng.uniform(0, 760, 100_000), EDGE_CASES]
)
X = np.concatenate([X, -X])


@pytest.mark.parametrize(
    ("name", "argument", "exact"), [("exp", 0, 1), ("log", 1, 0), ("log1p", 0, 0)]
)
@pytest.mark.parametrize("is_fused", [False, True])
def test_compiled_graph_matches_numpy(name, argument, exact, is_fused, monkeypatch):
    if not is_fused:
        monkeypatch.setattr(rewrites, "fuse_regions", lambda graph: None)
    spy = mock.Mock(wraps=numba._compile_to_address)
    monkeypatch.setattr(numba, "_compile_to_address", spy)
    x = pt.vector(shape=X.shape)
    compiled = numba.CompiledGraph(x, base.Context({}), vector=getattr(pt, name)(x))
    [actual] = evaluate_outputs(compiled.get_function(), X[None], len(X))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(X)
    op = spy.call_args_list[0].args[0].outputs[2].owner.op
    assert isinstance(op, FusedProgram) if is_fused else op.kernel.__name__ == f"{name}_array"
    np.testing.assert_allclose(actual, expected, rtol=1.5e-15, atol=1e-323)
    assert set(actual[argument == X]) == {exact}
