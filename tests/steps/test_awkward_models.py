"""Unusual but valid models. Each builder returns the exact moments of some variables."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import pymc_inverse as pmi
from tests.support import (
    STEPS,
    assert_mean,
    assert_moments,
    mark_slow_except,
    parametrize_steps,
    sample_step,
)


def build_shapes_and_odd_names():
    scalar, single = pm.Normal("a b[0]", 1, 1), pm.Normal("σ²", 1, 1, shape=1)
    matrix = pm.Normal("z", np.arange(6).reshape(2, 3), 1)
    pm.Normal("empty", shape=0)
    for name, x in [("x", scalar), ("power", single), ("out", matrix)]:
        pm.Normal(name, x, 1, observed=np.zeros(x.type.shape))
    return {"a b[0]": (0.5, 0.5), "σ²": (0.5, 0.5), "z": (np.arange(6).reshape(2, 3) / 2, 0.5)}


def build_transforms():
    pm.Multinomial("counts", 6, pm.Dirichlet("p", np.ones(3)), observed=[1, 2, 3])
    pm.Uniform("inner", 0, pm.Uniform("outer", 0, 2))
    pm.Normal("ordered", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    p = np.array([2, 3, 4]) / 9
    extremes = np.array([-1, 1]) / np.sqrt(np.pi)
    return {
        "p": (p, p * (1 - p) / 10),
        "inner": (0.5, 7 / 36),
        "ordered": (extremes, 1 - 1 / np.pi),
    }


def build_missing_observations():
    pm.Normal("y", pm.Normal("u"), 1, observed=np.array([2.0, np.nan]))
    return {"u": (1, 0.5), "y_unobserved": (1, 1.5)}


def build_potentials_and_a_discrete_variable():
    u, k = pm.Normal("u"), pm.Bernoulli("k", 0.5)
    pm.Potential("coupling", -0.5 * (u - k) ** 2)
    p = 1 / (1 + np.exp(0.25))
    return {"u": (p / 2, 0.5 + p * (1 - p) / 4), "k": (p, p * (1 - p))}


def build_named_dims():
    model = pm.modelcontext(None)
    model.add_coords({"x": range(2), "t": range(3)})
    u = pmd.Normal("u", pmd.Data("m", np.array([1.0, 3.0]), dims=("x",)), 1.0, dims=("t", "x"))
    pmd.HalfNormal("h", 1.0, dims=("x",))
    pmd.Normal("y", u, 1.0, observed=pmd.as_xtensor(np.zeros((2, 3)), dims=("x", "t")))
    return {"u": ([0.5, 1.5], 0.5), "h": (np.sqrt(2 / np.pi), 1 - 2 / np.pi)}


def build_extreme_scales():
    scales = np.array([1e-8, 1e12])
    pm.Normal("y", pm.Normal("u", 0, scales), scales, observed=2 * scales)
    pm.Normal("sharp", pm.StudentT("vague", 5, mu=0, sigma=1e6), 1e-3, observed=7.0)
    return {"u": (scales, scales**2 / 2), "vague": (7, 1e-6)}


def build_solver_with_mutated_buffers():
    buffer = np.empty(2)

    def solver(u):
        u *= 3
        buffer[:] = u
        return buffer

    forward = pmi.ForwardModel(solver, (2,), vjp=lambda u, c: 3 * c)
    u, v = pm.Normal("u", shape=2), pm.Normal("v", shape=2)
    pm.Normal("y", pt.stack([forward(u), forward(v)]), observed=[[3.0, 3.0], [-3.0, -3.0]])
    return {"u": (0.9, 0.1), "v": (-0.9, 0.1)}


MODELS = [
    build_shapes_and_odd_names,
    build_transforms,
    build_missing_observations,
    build_potentials_and_a_discrete_variable,
    build_named_dims,
    build_extreme_scales,
    build_solver_with_mutated_buffers,
]


def assert_expected_moments(idata, expected):
    for name, (mean, variance) in expected.items():
        assert_moments(idata.posterior[name], np.asarray(mean), variance, min_ess=60)


@parametrize_steps(STEPS, quick=["pcn"])
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "build", mark_slow_except(MODELS, quick=[build_extreme_scales, build_missing_observations])
)
def test_unusual_model(make_step, build):
    if build is build_extreme_scales and make_step is STEPS["pcn-prior"]:
        pytest.skip(
            "No single beta suits a posterior sd that is 1e-9 of the prior's in one direction"
        )
    with pm.Model():
        expected = build()
        assert_expected_moments(sample_step(make_step()), expected)


@parametrize_steps(STEPS, quick=["pcn"])
def test_float32(make_step):
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        u = pm.Normal("u", 3, 1, shape=2)
        pm.Normal("y", u, 1, observed=[1, 1])
        idata = sample_step(make_step())
    assert idata.posterior["u"].dtype == np.float32
    assert_expected_moments(idata, {"u": (2, 0.5)})


@parametrize_steps(STEPS, quick=["pcn"])
@pytest.mark.slow
def test_data_set_between_runs(make_step):
    with pm.Model():
        data, sd = pm.Data("data", np.full(4, 2.0)), pm.Data("sd", np.ones(4))
        u = pm.Normal("u", 0, sd, shape=sd.shape)
        pm.Normal("y", u, 1, observed=data)
        step = make_step()
        assert_expected_moments(sample_step(step, draws=500), {"u": (1, 0.5)})
        pm.set_data({"data": np.full(4, -5.0), "sd": np.full(4, 2.0)})
        assert_expected_moments(sample_step(step, draws=500), {"u": (-4, 0.8)})
        pm.set_data({"data": np.full(5, 5.0), "sd": np.full(5, 2.0)})
        assert_expected_moments(sample_step(step, draws=500), {"u": (4, 0.8)})


def test_data_set_during_a_run():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=4), 1, observed=pm.Data("data", np.full(4, 2.0)))

        def change_data(trace, draw):
            if draw.draw_idx == 20:
                model.set_data("data", np.full(4, 1.0))

        assert_mean(sample_step(pmi.PCN(), chains=1, callback=change_data).posterior["u"], 0.5)


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
@pytest.mark.slow
def test_wrap_py_black_box():
    @wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def triple(u):
        return 3 * u

    with pm.Model():
        pm.Normal("y", triple(pm.Normal("u", shape=2)), 0.01, observed=[3.0, 3.0])
        idata = sample_step(pmi.PCN())
    assert_expected_moments(idata, {"u": (9 / 9.0001, 1e-4 / 9.0001)})
    assert idata.sample_stats["beta"].min() > 0.5


def test_random_density_is_rejected():
    with pm.Model(), pytest.raises(ValueError, match="'y' draws random numbers"):
        batch = pm.Minibatch(np.arange(10.0), batch_size=2)
        pm.Normal("y", pm.Normal("u"), observed=batch, total_size=10)
        pmi.PCN()
