import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.traversal import applys_between
from scipy import stats

from pymc_inverse import ozone
from pymc_inverse.ozone.likelihood.kernels import attenuate
from pymc_inverse.ozone.likelihood.misfit import Misfit, build_unfused_graph
from tests.ozone.cases import simulate_small

PLAIN = pytensor.compile.mode.Mode("py", None)


def make_inputs(n_rays, n_columns, pixel_count, blurred):
    rng = np.random.default_rng(pixel_count)
    response = ()
    if blurred:
        response = (
            rng.integers(pixel_count + 2, size=(pixel_count, 3)),
            rng.random((pixel_count, 3)),
        )
    sections = rng.random((n_columns, pixel_count + 2 * blurred))
    sections[1:3, 250:] = sections[0, 250:]  # equal rows are merged
    spectra = rng.random((2, n_rays, pixel_count))
    return [rng.random((n_rays, n_columns)) / n_columns, sections, *spectra, *response]


def is_fused(model):
    graph = rewrite_pregrad(model.logp())
    return any(isinstance(node.op, Misfit) for node in applys_between([], [graph]))


def test_exponential_is_accurate_and_safe():
    depth = np.concatenate([np.linspace(-3, 200, 100_001), np.geomspace(1e-20, 1, 100)])
    actual = depth.copy()
    attenuate(actual)
    # The rounding of the depth itself grows with it.
    assert np.max(np.abs(actual * np.exp(depth) - 1) / (4 + np.abs(depth))) < 4e-16
    extremes = np.array([1e3, 1e300, np.inf, -1e300, np.nan])
    attenuate(extremes)
    assert np.all((extremes[:3] >= 0) & (extremes[:3] < 1e-90))
    assert extremes[3] > 1e90 and np.isnan(extremes[4])


@pytest.mark.parametrize("blurred", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 6, 256), (5, 9, 601), (2, 13, 7)])
def test_fused_kernel_matches_the_formula(shape, blurred):
    values = make_inputs(*shape, blurred)
    inputs = [pt.as_tensor(x).type() for x in values]
    run = pytensor.function(inputs, [*Misfit()(*inputs), *build_unfused_graph(*inputs)], mode=PLAIN)
    misfit, gradient, *expected = run(*values)
    np.testing.assert_allclose(misfit, expected[0], rtol=1e-12)
    np.testing.assert_allclose(gradient, expected[1], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("output", [0, 1])
def test_first_and_second_derivatives(output):
    columns, *fixed = make_inputs(3, 4, 11, False)
    function = lambda x: Misfit()(x, *fixed)[output]
    pytensor.gradient.verify_grad(function, [columns], rng=np.random.default_rng(0), mode=PLAIN)


def test_shapes_that_disagree_are_refused():
    columns, sections, data, gain = make_inputs(3, 4, 11, False)
    with pytest.raises(ValueError, match="differ in shape"):
        Misfit()(columns, sections, data[:, 1:], gain[:, 1:])[0].eval(mode=PLAIN)
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(3, 11\)"):
        ozone.transmission(columns, sections[1:])


@pytest.mark.parametrize("n_rays", [1, 3])
@pytest.mark.parametrize("unknown_noise", [False, True])
@pytensor.config.change_flags(mode=PLAIN)  # also for the graphs inside ops
def test_spectra_have_the_normal_density_and_gradient(n_rays, unknown_noise):
    columns, sections, data, reference = make_inputs(n_rays, 4, 11, False)
    actual = []
    for family in (ozone.Spectra, pm.Normal):
        with pm.Model() as model:
            x = pm.Flat("x", shape=columns.shape)
            sd = pt.exp(pm.Flat("noise")) if unknown_noise else 0.3
            family("y", ozone.transmission(x, sections, reference), sd, observed=data)
        assert is_fused(model) == (family is ozone.Spectra and not unknown_noise)
        graphs = [model.logp(sum=False)[-1], rewrite_pregrad(model.logp()), model.dlogp()]
        point = {"x": columns} | ({"noise": np.log(0.3)} if unknown_noise else {})
        actual.append(model.compile_fn(graphs, inputs=model.value_vars, mode=PLAIN)(point))
    expected = stats.norm.logpdf(data, reference * np.exp(-columns @ sections), 0.3)
    np.testing.assert_allclose(actual[0][0], expected, rtol=1e-6)
    for actual_value, expected_value in zip(*actual, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-6)


@pytest.mark.slow
def test_the_fused_density_runs_in_jax():
    pytest.importorskip("jax")
    columns, sections, data, reference = make_inputs(3, 4, 11, False)
    with pm.Model() as model:
        mu = ozone.transmission(pm.Flat("x", shape=columns.shape), sections, reference)
        ozone.Spectra("y", mu, 0.3, observed=data)
    actual, expected = (model.compile_dlogp(mode=mode)({"x": columns}) for mode in ("JAX", PLAIN))
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


@pytest.mark.parametrize("options", [{}, {"resolution": 2.0}])
def test_the_model_is_fused_for_any_sampler(options):
    assert is_fused(ozone.model(simulate_small(), **options))
