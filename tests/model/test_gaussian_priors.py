"""Gaussian priors are whitened, and the log density still equals the model's."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest

from pymc_inverse.model.block import Block
from pymc_inverse.model.posterior import Problem
from pymc_inverse.runtime.target import evaluate_state

COV = np.array([[2.0, 0.5, 0.1], [0.5, 1.0, 0.3], [0.1, 0.3, 0.7]])
MEAN = np.array([1.0, -2.0, 3.0])
X = np.linspace(0, 1, 3)[:, None]


def add_latent_gp(**options):
    gp = pm.gp.Latent(mean_func=pm.gp.mean.Constant(2), cov_func=pm.gp.cov.Matern32(1, 0.5))
    return gp.prior("u", X, **options)


def add_xtensor_prior():
    pm.modelcontext(None).add_coord("x", range(3))
    return pmd.Normal("u", 1.0, 2.0, dims=("x",)).values


PRIORS = {
    "normal": lambda: pm.Normal("u", MEAN, tau=[1, 2, 3], shape=(2, 3)),
    "cov": lambda: pm.MvNormal("u", MEAN, cov=COV, shape=(2, 3)),
    "chol": lambda: pm.MvNormal("u", MEAN, chol=np.linalg.cholesky(COV)),
    "tau": lambda: pm.MvNormal("u", MEAN, tau=COV),
    "log-normal": lambda: pm.LogNormal("u", MEAN / 3, 0.5),
    "walk": lambda: pm.GaussianRandomWalk(
        "u", 0.3, 2, init_dist=pm.Normal.dist(1, 3), shape=(2, 4)
    ),
    "vector-walk": lambda: pm.MvGaussianRandomWalk(
        "u", MEAN, cov=COV, init_dist=pm.MvNormal.dist(MEAN, COV), steps=2
    ),
    "gp": add_latent_gp,
    "centered-gp": lambda: add_latent_gp(reparameterize=False),
    "hierarchy": lambda: pm.Normal("u", pm.Normal("m", 2, 3), pm.LogNormal("s"), shape=3),
    "dims": add_xtensor_prior,
}


SLOW_TO_COMPILE = ("walk", "vector-walk", "chol", "centered-gp")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW_TO_COMPILE)) for n in PRIORS]
)
def test_prior_is_whitened(name):
    with pm.Model() as model:
        pm.Potential("tilt", -pm.math.sqr(PRIORS[name]()).sum() / 7)
    problem = Problem(Block(model, model.free_RVs, "all", model.initial_point()))
    z = np.random.default_rng(0).normal(size=problem.size)
    log_density, log_likelihood = evaluate_state(problem.get_target(), z).values
    flat, log_determinant = problem.to_values(z)
    point = problem.layout.unflatten(flat)
    assert log_density - log_likelihood == pytest.approx(-(z @ z + z.size * np.log(2 * np.pi)) / 2)
    assert log_density - log_determinant == pytest.approx(
        model.compile_logp(mode="FAST_COMPILE")(point)
    )
    np.testing.assert_allclose(problem.from_point(point), z, atol=1e-9)


def test_invalid_scale_gives_zero_density():
    with pm.Model() as model:
        pm.Normal("u", 0, pm.Normal("s", initval=1.0))
    problem = Problem(Block(model, model.free_RVs, "all", model.initial_point()))
    assert evaluate_state(problem.get_target(), [-1.0, 0.5]).values[0] == -np.inf
    assert evaluate_state(problem.get_target(), [1.0, 0.5]).values[0] > -np.inf
