import pickle
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import pushforward, verify_grad
from pytensor.graph.replace import vectorize_graph

from pymc_inverse.ops.fourier import Hartley, hartley

pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode")


def transform_densely(x, n_axes):
    shape = x.shape[-n_axes:]
    index = np.indices(shape).reshape(n_axes, -1).T
    angle = 2 * np.pi * (index / shape) @ index.T
    matrix = (np.cos(angle) - np.sin(angle)) / np.sqrt(len(index))
    return (x.reshape(-1, len(index)) @ matrix).reshape(x.shape)


@pytest.mark.parametrize(
    "mode", ["FAST_COMPILE", "NUMBA", pytest.param("JAX", marks=pytest.mark.slow)]
)
def test_every_backend_matches_the_definition(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    x = pt.tensor3()
    value = np.random.default_rng(0).normal(size=(7, 4, 3)).T
    results = pytensor.function([x], [hartley(x, n) for n in (1, 2, 3)], mode=mode)(value)
    for n_axes, result in enumerate(results, 1):
        np.testing.assert_allclose(result, transform_densely(value, n_axes), atol=1e-12)


def test_derivatives_and_batching():
    rng = np.random.default_rng(1)
    value = rng.normal(size=(3, 4))
    verify_grad(lambda x: hartley(x, 2), [value], rng=rng, mode="FAST_COMPILE")
    x = pt.vector()
    tangent = pushforward(hartley(x), x, pt.as_tensor(value[0]))
    batched = vectorize_graph(hartley(x), {x: pt.as_tensor(value)})
    assert isinstance(batched.owner.op, Hartley)
    np.testing.assert_allclose(batched.eval(mode="FAST_COMPILE"), transform_densely(value, 1))
    np.testing.assert_allclose(tangent.eval(mode="FAST_COMPILE"), transform_densely(value[0], 1))


def test_types_and_bad_input():
    assert hartley(pt.fvector()).dtype == "float32"
    assert hartley(pt.lvector()).dtype == "float64"
    with pytest.raises(ValueError, match="2 axes of an array that has 1"):
        hartley(pt.vector(), 2)
    with pytest.raises(TypeError, match="real input"):
        hartley(pt.zvector())


@pytest.mark.slow
def test_pickled_function_runs_in_new_process_without_jax():
    x = pt.vector()
    function = pytensor.function([x], hartley(x), mode="NUMBA")
    function(np.ones(4))
    script = (
        "import pickle, sys, warnings\n"
        "warnings.filterwarnings('error', 'Numba will use object mode')\n"
        "function = pickle.load(sys.stdin.buffer)\n"
        "assert function([1., 1., 1., 1.])[0] == 2\n"
        "assert function.vm.jit_fn.stats.cache_hits\n"
        "assert 'jax' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(function), check=True)
