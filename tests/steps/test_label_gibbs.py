import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_inverse.priors import Vecchia, VectorField, nearest_parents
from pymc_inverse.steps import LabelGibbs, SiteLikelihood
from tests.support import assert_mean, assert_moments, compute_linear_posterior, sample_step

TIMES = np.linspace(0, 1, 5)
OBSERVED = np.column_stack([1 + TIMES, 2 * TIMES - 1])
COVARIANCE = np.kron(np.exp(-abs(TIMES - TIMES[:, None])), np.eye(2))
# An exponential covariance on a line is Markov, so one parent is exact.
PRIOR = Vecchia.build(
    np.full((5, 2), 3.0),
    nearest_parents(TIMES[:, None], 1, 1),
    lambda sites: np.kron(np.exp(-abs(TIMES[sites, None] - TIMES[sites][:, None])), np.eye(2)),
)
PYTHON = {"compile_kwargs": {"mode": "FAST_COMPILE"}}


def evaluate_site(data, shared, x, y):
    return np.nan if x > shared[0] else -((x - data[0]) ** 2 + (y - data[1]) ** 2) / 2


def build_likelihood(observed=OBSERVED, limit=np.inf):
    return SiteLikelihood(evaluate_site, observed, np.array([limit]), radius=20)


def build_linear_model(sd=1.0):
    with pm.Model() as model:
        pm.Normal("y", VectorField("w", PRIOR), sd() if callable(sd) else sd, observed=OBSERVED)
    return model


def test_vector_field_density_and_draws_match_gaussian():
    field, value = build_linear_model()["w"], np.random.default_rng(0).normal(size=(5, 2))
    expected = stats.multivariate_normal(np.full(10, 3), COVARIANCE).logpdf(value.ravel())
    np.testing.assert_allclose(pm.logp(field, value).eval(mode="FAST_COMPILE"), expected)
    draws = pm.draw(field, 500, random_seed=0, mode="FAST_COMPILE").reshape(1, -1, 10)
    assert_moments((draws - 3) @ np.linalg.inv(np.linalg.cholesky(COVARIANCE)).T, 0, 1)


@pytest.mark.parametrize("tune", [0, 50])
def test_linear_posterior_with_nonzero_prior_mean(tune):
    with build_linear_model():
        draws = sample_step(
            LabelGibbs(likelihood=build_likelihood()), tune=tune, **PYTHON
        ).posterior["w"]
    mean, cov = compute_linear_posterior(
        np.full(10, 3.0), COVARIANCE, np.eye(10), 1.0, OBSERVED.ravel()
    )
    assert_moments(draws.values.reshape(2, -1, 10), mean, np.diag(cov), min_ess=400)


def test_nan_is_rejected_and_counted():
    prior = Vecchia.build(
        np.zeros((1, 2)), np.full((1, 1), -1), lambda s: 2.0 * np.eye(2 * s.shape[1])[None]
    )
    with pm.Model():
        w = VectorField("w", prior)
        pm.Potential("y", pt.where(w[0, 0] > 1, np.nan, -(w**2).sum() / 2))
        step = LabelGibbs(likelihood=build_likelihood(np.zeros((1, 2)), limit=1))
        idata = sample_step(step, **PYTHON)
    sd = np.sqrt(2 / 3)
    assert_mean(idata.posterior["w"][..., 0, 0], stats.truncnorm(-np.inf, 1 / sd, scale=sd).mean())
    assert idata.sample_stats["n_failed"].sum() > 0
    assert "was NaN at" in step._build_warning().message


def test_seeded_draws_independent_of_core_count():
    with build_linear_model() as model:
        step = LabelGibbs(likelihood=build_likelihood())
    copies = cloudpickle.loads(cloudpickle.dumps((model, step)))
    runs = [
        sample_step(step, draws=20, tune=10, cores=cores, model=model, **PYTHON)
        .posterior["w"]
        .values
        for model, step, cores in ((model, step, 1), (model, step, 2), (*copies, 1))
    ]
    np.testing.assert_array_equal(runs[0], runs[1])
    np.testing.assert_array_equal(runs[0], runs[2])
    assert not np.array_equal(*runs[0])


def test_unsupported_models_raise():
    with build_linear_model(sd=1.05), pytest.raises(ValueError, match="is not the model's 'y'"):
        LabelGibbs(likelihood=build_likelihood())
    with build_linear_model(lambda: pm.HalfNormal("s")), pytest.raises(ValueError, match="s_log__"):
        LabelGibbs("w", likelihood=build_likelihood())
    with (
        build_linear_model(lambda: pm.Data("s", 1.0)),
        pytest.raises(ValueError, match="depends on"),
    ):
        LabelGibbs(likelihood=build_likelihood())
    with build_linear_model() as model:
        with pytest.raises(ValueError, match="needs a `likelihood`"):
            LabelGibbs()
        pm.Potential("bound", pt.where(model["w"].max() > 50, -np.inf, 0))
        with pytest.raises(ValueError, match="exactly one likelihood"):
            LabelGibbs(likelihood=build_likelihood())
        pm.Normal("other")
        with pytest.raises(ValueError, match="one VectorField"):
            LabelGibbs(likelihood=build_likelihood())
