import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

from pymc_inverse import ops
from pymc_inverse.ops.solve import Factorise
from tests.ops.cases import CASES, evaluate

NATIVE = [name for name in CASES if name != "linear operator"]
QUICK = {("positive definite solve", ()), ("sparse matrix", (2,))}


def build_value_and_gradients(name, batch=()):
    case = CASES[name]
    shapes = [batch + case.shapes[0], *case.shapes[1:]]
    rng = np.random.default_rng(0)
    inputs = [pt.tensor(shape=shape, dtype="float64") for shape in shapes]
    value = (case.function(*inputs) ** 2).sum()
    return [value, *pt.grad(value, inputs)], inputs, [rng.uniform(0.5, 1.5, s) for s in shapes]


def assert_all_close(results, expected):
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-9, atol=1e-11)


@pytest.mark.filterwarnings("error:Numba will use object mode")
@pytest.mark.parametrize(
    ("name", "batch"),
    [
        pytest.param(name, batch, marks=() if (name, batch) in QUICK else pytest.mark.slow)
        for name in CASES
        for batch in [(), (2,)]
    ],
    ids=str,
)
def test_numba_matches_python_and_is_cacheable(name, batch):
    outputs, inputs, values = build_value_and_gradients(name, batch)
    function = pytensor.function(inputs, outputs, mode="NUMBA")
    assert_all_close(function(*values), evaluate(outputs, inputs, values))
    if name in NATIVE:
        assert numba_funcify_ensure_cache(function.maker.fgraph)[1] is not None


@pytest.mark.parametrize("name", ["general solve", "darcy 2-D", "heat 2-D"])
def test_value_and_gradient_share_one_factorization(name):
    outputs, inputs, _ = build_value_and_gradients(name)
    graph = pytensor.function(inputs, outputs, mode="FAST_COMPILE").maker.fgraph
    assert sum(isinstance(node.op, Factorise) for node in graph.apply_nodes) == 1


def test_constant_matrix_is_factorized_at_compile_time():
    source = pt.tensor(shape=(5, 5), dtype="float64")
    solution = ops.darcy(2.0, (np.arange(5), np.arange(5)), source=source)
    graph = pytensor.function([source], solution, mode="FAST_COMPILE").maker.fgraph
    assert not any(isinstance(node.op, Factorise) for node in graph.apply_nodes)


def test_concurrent_solves_match_serial_solves():
    grid = (np.linspace(0, 1, 30),) * 2
    coefficient = pt.tensor(shape=(30, 30), dtype="float64")
    solution = ops.darcy(coefficient, grid, source=1.0)
    # One function for each task, since a PyTensor function has storage of its own.
    functions = [pytensor.function([coefficient], solution, mode="FAST_COMPILE") for _ in range(4)]
    fields = np.random.default_rng(0).uniform(0.5, 2, (4, 20, 30, 30))

    def run(function, batch):
        return [function(field) for field in batch]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, functions, fields))
    np.testing.assert_array_equal(results, list(map(run, functions, fields, strict=True)))


@pytest.mark.slow
def test_jax_is_not_imported_until_it_is_used():
    code = (
        "import sys; from pymc_inverse import ops; import pytensor.tensor as pt;"
        "u = pt.tensor(shape=(9,)); ops.convolve(u, [1.0, 2.0]).eval({u: [1.0] * 9});"
        "print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("name", NATIVE)
def test_jax_matches_python_for_native_and_pytensor_gradients(name, batch):
    jax = pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_graph

    outputs, inputs, values = build_value_and_gradients(name, batch)
    expected = evaluate(outputs, inputs, values)
    assert_all_close(evaluate(outputs, inputs, values, mode="JAX"), expected)
    function = get_jaxified_graph(inputs, outputs[:1])
    value, gradients = jax.jit(jax.value_and_grad(lambda x: function(*x)[0]))(values)
    assert_all_close([value, *gradients], expected)


def sample_with_nutpie(model):
    pytest.importorskip("nutpie")
    return sample(model, nuts_sampler="nutpie")


def sample_in_spawned_workers(model):
    return sample(model, nuts_sampler="pymc", mp_ctx="spawn")


def sample(model, **options):
    result = pm.sample(
        1000, tune=500, chains=2, cores=2, random_seed=0, progressbar=False, model=model, **options
    )
    return result.posterior["s"].values


def sample_with_blackjax(model):
    # Called directly: PyMC 6.5 passes an argument that BlackJAX 1.7 no longer takes.
    blackjax, jax = pytest.importorskip("blackjax"), pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_logp

    log_density = get_jaxified_logp(model)
    tune_key, draw_key = jax.random.split(jax.random.key(0))
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, parameters), _ = adaptation.run(tune_key, [jax.numpy.zeros(())], num_steps=500)
    kernel = blackjax.nuts(log_density, **parameters).step

    def step(state, key):
        state, _ = kernel(key, state)
        return state, state.position[0]

    return np.asarray(jax.lax.scan(step, state, jax.random.split(draw_key, 2000))[1])[None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler", [sample_with_nutpie, sample_in_spawned_workers, sample_with_blackjax]
)
def test_other_samplers_match_quadrature(sampler):
    grid = (np.linspace(0, 1, 9),) * 2
    rays = ops.parallel_beams(grid, [0.2, 1.0], 3)

    def predict(log_coefficient):
        pressure = ops.darcy(pt.exp(log_coefficient), grid, source=30.0)
        return ops.ray_transform(ops.convolve(pressure, np.full((3, 3), 1 / 9)), grid, *rays)

    unit = evaluate(predict(np.float64(0)))
    data = 0.7 * unit
    with pm.Model() as model:
        pm.Normal("y", predict(pm.Normal("s")), 0.2, observed=data)
    draws = sampler(model)

    s = np.linspace(-5, 5, 4001)
    misfit = ((np.exp(-s)[:, None] * unit.ravel() - data.ravel()) ** 2).sum(axis=1) / 0.2**2
    mean = np.average(s, weights=np.exp(-(s**2 + misfit) / 2))
    assert az.ess(draws) > 200
    assert abs(draws.mean() - mean) < 5 * az.mcse(draws)
