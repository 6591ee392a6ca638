"""The priors compile on every backend, and give correct posteriors with PyMC's samplers."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats
from pymc.gp import cov as gp
from pytensor.gradient import pushforward

from pymc_inverse.priors import EdgePreservingPrior, GaussianField, SmoothnessPrior
from tests.priors.covariances import PYTHON, compile_covariance_columns, compile_function

pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode")
X = np.linspace(0, 1, 6)
DATA = np.array([0.5, 0.7, 0.2])

# Each takes a positive hyperparameter.
PRIORS = {
    "markov": lambda s: GaussianField("u", X**2, gp.Matern52(1, s), method="markov"),
    "fft": lambda s: GaussianField("u", (X, X[::-1]), gp.Matern32(2, s), method="fft"),
    "circulant": lambda s: GaussianField("u", (X, X), s * gp.ExpQuad(2, 0.6), method="fft"),
    "kronecker": lambda s: GaussianField("u", (X, X), gp.ExpQuad(2, s), method="kronecker"),
    "smooth line": lambda s: SmoothnessPrior("u", X**2, s, order=2),
    "smooth grid": lambda s: SmoothnessPrior("u", (X**2, np.arange(130)), s, order=2),
    "edges": lambda s: EdgePreservingPrior("u", (X, X**2), s),
}


def build_model(prior):
    with pm.Model() as model:
        field = PRIORS[prior](pm.LogNormal("s", -1, 0.3))
        pm.Normal("y", field.ravel()[:3], 0.5, observed=DATA)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
@pytest.mark.parametrize("prior", PRIORS)
def test_backends_agree_on_the_gradient(prior, mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    model, rng = build_model(prior), np.random.default_rng(0)
    point = {rv.name: rng.normal(size=rv.type.shape) for rv in model.value_vars}
    expected = model.compile_dlogp(mode=PYTHON)(point)
    # Rounding in a mode that has almost no variance is magnified by the square root.
    atol = 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(model.compile_dlogp(mode=mode)(point), expected, atol=atol)


@pytest.mark.parametrize("prior", PRIORS)
def test_forward_derivatives_in_the_latent_match_differences(prior):
    model = build_model(prior)
    field, white = model["u"], model["u_white_"]
    value, direction = np.random.default_rng(0).normal(size=(2, *white.type.shape))
    change = pushforward(field, white, pt.as_tensor(direction))
    function = compile_function(model, [field, change])
    above, below = (function(0.4, value + step * direction)[0] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(function(0.4, value)[1], (above - below) / 2e-6, 1e-5, 1e-5)


def test_prior_predictive_draws_have_the_kernel_and_dims():
    draws = 2000
    with pm.Model():
        GaussianField("u", X, 4 * gp.Matern32(1, 0.5), mean=3.0, dims="x")
        u = pm.sample_prior_predictive(draws, random_seed=0, compile_kwargs={"mode": PYTHON})
    u = u.prior["u"]
    assert u.dims == ("chain", "draw", "x")
    root = np.linalg.cholesky(4 * gp.Matern32(1, 0.5)(X[:, None]).eval(mode=PYTHON))
    white = np.linalg.solve(root, (u.values[0] - 3).T)
    assert np.abs(white @ white.T / draws - np.eye(6)).max() < 5 * np.sqrt(2 / draws)


def assert_mean(draws, expected):
    assert az.ess(draws) > 200
    assert abs(draws.mean() - expected) < 5 * az.mcse(draws)


def compute_exact_means(model):
    """Integrate over the hyperparameter, given which the model is linear and Gaussian."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    values, columns, means = np.exp(-1 + 0.3 * nodes), compile_covariance_columns(model), []
    for i, value in enumerate(values):
        cov = columns(value)
        marginal = cov[:3, :3] + 0.25 * np.eye(3)
        weights[i] *= scipy.stats.multivariate_normal.pdf(DATA, cov=marginal)
        means.append(cov[0, :3] @ np.linalg.solve(marginal, DATA))
    return np.average(values, weights=weights), np.average(means, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "sampler"), [("markov", "pymc"), ("markov", "nutpie"), ("smooth line", "pymc")]
)
def test_nuts_posterior_with_random_hyperparameter(prior, sampler):
    pytest.importorskip(sampler)
    with build_model(prior) as model:
        idata = pm.sample(chains=2, cores=1, nuts_sampler=sampler, random_seed=0, progressbar=False)
        predicted = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
    hyperparameter, first_value = compute_exact_means(model)
    assert_mean(idata.posterior["s"].values, hyperparameter)
    assert_mean(idata.posterior["u"].values[..., 0], first_value)
    assert_mean(predicted.posterior_predictive["y"].values[..., 0], first_value)


@pytest.mark.slow
def test_blackjax_hyperparameter_posterior():
    blackjax, jax = pytest.importorskip("blackjax"), pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_logp

    model = build_model("markov")
    logp, keys = get_jaxified_logp(model), jax.random.split(jax.random.key(0), 2001)
    start = list(model.initial_point().values())
    (state, settings), _ = blackjax.window_adaptation(blackjax.nuts, logp).run(keys[0], start)

    def step(state, key):
        state, _ = blackjax.nuts(logp, **settings).step(key, state)
        return state, state.position[0]

    assert_mean(np.exp(jax.lax.scan(step, state, keys[1:])[1])[None], compute_exact_means(model)[0])


@pytest.mark.slow
def test_nuts_posterior_of_jump():
    with pm.Model():
        field = EdgePreservingPrior("u", X, scale=1.0)
        pm.Normal("y", field[-1] - field[0], 1.0, observed=1.5)
        idata = pm.sample(chains=2, cores=1, target_accept=0.95, random_seed=0, progressbar=False)
    jump = np.linspace(-10, 13, 2001)
    density = scipy.stats.cauchy.pdf(jump) * scipy.stats.norm.pdf(jump, 1.5)
    u = idata.posterior["u"].values
    assert_mean(u[..., -1] - u[..., 0], np.average(jump, weights=density))
