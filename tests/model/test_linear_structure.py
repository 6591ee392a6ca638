import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_inverse as pmi
from pymc_inverse.graph.polynomial_degree import compute_degrees
from tests.support import assert_mean, assert_moments, compute_linear_posterior, sample_step

rng = np.random.default_rng(0)
MATRIX, DATA = rng.normal(size=(6, 4)), rng.normal(size=6)


@pytest.mark.parametrize(
    ("build", "degree"),
    [
        (lambda x: pt.cumsum(MATRIX @ x)[::2] / 3 - 1, 1),
        (lambda x: pt.concatenate([x, -x]).reshape((2, 4)).T, 1),
        (lambda x: pt.linalg.solve(MATRIX[:4], x), 1),
        (lambda x: pt.zeros(6)[:4].set(x), 1),
        (lambda x: pmi.ForwardModel(abs, (4,), linear=True)(x), 1),
        (lambda x: (x**2).sum() + x @ x, 2),
        (lambda x: pt.cumprod(x), np.inf),
        (lambda x: 1 / x, np.inf),
        (lambda x: x.astype("int64"), np.inf),
        (lambda x: pt.switch(x > 0, x, 0), np.inf),
        (lambda x: x.max(), np.inf),
        (lambda x: x[x.argmax()], np.inf),
        (lambda x: pt.linalg.solve(pt.outer(x, x), x), np.inf),
    ],
)
def test_degree(build, degree):
    x = pt.vector(shape=(4,))
    y = build(x)
    assert compute_degrees([y], {x: 1})[y] == degree


def make_counting_op(calls):
    return pmi.ForwardModel(lambda u: calls.append(1) or MATRIX @ u, (6,), linear=True)


@pytest.mark.parametrize("rotate", [True, False])
def test_scam_updates_linear_terms_without_solves(rotate):
    calls = []
    with pm.Model():
        u = pm.Normal("u", 1, 2, shape=4)
        pm.Normal("y", make_counting_op(calls)(u), 0.5, observed=DATA)
        idata = sample_step(pmi.SCAM(rotate=rotate, thin=50), chains=1, tune=200)
    mean, cov = compute_linear_posterior(np.ones(4), 4 * np.eye(4), MATRIX, 0.5, DATA)
    assert_moments(idata.posterior["u"], mean, np.diag(cov))
    assert (idata.sample_stats["n_evals"] == 200).all()
    assert len(calls) < 3 * 1200


@pytest.mark.slow
def test_scam_linear_form_with_non_gaussian_likelihood_and_changing_context():
    with pm.Model():
        noise, offset = pm.HalfNormal("noise"), pm.Normal("offset")
        u = pm.Laplace("u", 0, 1, shape=4)
        pm.StudentT("y", 4, mu=MATRIX @ u + offset, sigma=noise + 0.5, observed=DATA)
        step = pmi.SCAM([u])
        assert step.problem.get_linear_form().is_cheap
        actual = sample_step([step, pmi.PCN([noise, offset])]).posterior["u"]
        expected = sample_step(pmi.PCN()).posterior["u"]
    assert_mean(actual - expected, 0)
    assert_mean(actual**2 - expected**2, 0)
