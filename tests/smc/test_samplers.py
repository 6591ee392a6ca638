import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pymc_inverse as pmi
from tests.steps.test_awkward_models import MODELS, build_potentials_and_a_discrete_variable
from tests.support import assert_mean, assert_moments, compute_linear_posterior, parametrize_steps

SAMPLE_OPTIONS = {"random_seed": 1, "progressbar": False, "cores": 1}
SAMPLERS = {"importance": pmi.sample_importance, "pmc": pmi.sample_pmc, "smc": pmi.sample_smc}


def assert_evidence(idata, expected, max_error=0.5):
    actual = idata.sample_stats["log_marginal_likelihood"]
    error = idata.sample_stats["log_marginal_likelihood_error"]
    assert actual.dims == ("chain",)
    assert (abs(actual - expected) < 4 * error).all(), f"{actual.values} is not {expected}"
    assert (error < max_error).all()


def build_linear_problem(size, n_data, black_box=False):
    rng = np.random.default_rng(size)
    matrix, noise = rng.standard_normal((n_data, size)) / np.sqrt(size), 0.2
    data = matrix @ rng.normal(3, 1, size) + noise * rng.standard_normal(n_data)
    with pm.Model(coords={"x": np.arange(size) / 2}) as model:
        u = pm.Normal("u", 3, 1, dims="x")
        forward = pmi.ForwardModel(matrix.dot, (n_data,))(u) if black_box else matrix @ u
        pm.Normal("y", forward, noise, observed=data)
    mean, covariance = compute_linear_posterior(
        np.full(size, 3.0), np.eye(size), matrix, noise, data
    )
    marginal = matrix @ matrix.T + noise**2 * np.eye(n_data)
    evidence = stats.multivariate_normal.logpdf(data, 3 * matrix.sum(axis=1), marginal)
    return model, mean, np.diag(covariance), evidence


@parametrize_steps(SAMPLERS)
@pytest.mark.parametrize(
    "problem",
    [(2, 2)]
    + [
        pytest.param(problem, marks=pytest.mark.slow)
        for problem in [(10, 30), (100, 100), (1000, 30), (2, 2, True), (100, 10, True)]
    ],
    ids=str,
)
def test_linear_gaussian(make_step, problem):
    model, mean, variance, evidence = build_linear_problem(*problem)
    idata = make_step(model=model, **SAMPLE_OPTIONS)
    assert_evidence(idata, evidence)
    assert_moments(idata.posterior["u"][..., :50], mean[:50], variance[:50], min_ess=300)


@pytest.mark.slow
@parametrize_steps(SAMPLERS)
def test_reported_evidence_error_matches_sd_between_runs(make_step):
    model, _, _, evidence = build_linear_problem(10, 30)
    actual = make_step(500, chains=40, model=model, **SAMPLE_OPTIONS).sample_stats
    scores = (actual["log_marginal_likelihood"] - evidence) / actual[
        "log_marginal_likelihood_error"
    ]
    assert 1e-4 < stats.chi2.sf(float((scores**2).sum()), 40) < 1 - 1e-4


@pytest.mark.slow
def test_smc_evidence_unbiased_over_many_stages():
    model, _, _, evidence = build_linear_problem(100, 100)
    actual = pmi.sample_smc(chains=16, model=model, **SAMPLE_OPTIONS).sample_stats[
        "log_marginal_likelihood"
    ]
    # The evidence is unbiased, so its log is low by half its variance.
    assert abs(actual.mean() + actual.var() / 2 - evidence) < 4 * actual.std(ddof=1) / np.sqrt(16)


@parametrize_steps(SAMPLERS, quick=["importance"])
def test_result_works_with_pymc_and_arviz(make_step):
    model, *_ = build_linear_problem(2, 2)
    idata = make_step(200, chains=3, model=model, **SAMPLE_OPTIONS | {"progressbar": True})
    assert idata.posterior["u"].shape == (3, 200, 2)
    assert list(az.summary(idata).index) == ["u[0.0]", "u[0.5]"]
    pm.sample_posterior_predictive(idata, model, extend_inferencedata=True, progressbar=False)
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    assert idata.posterior_predictive["y"].shape == idata.log_likelihood["y"].shape == (3, 200, 2)


@parametrize_steps(SAMPLERS)
def test_failures_have_weight_zero_and_count_in_the_evidence(make_step):
    with pm.Model():
        u = pm.Normal("u")
        pm.Potential("fit", pmi.ForwardModel(lambda u: 0.0 if u < 1 else np.nan, shape=())(u))
        with pytest.warns(UserWarning, match=r"evaluations failed.* u=\d") as captured:
            idata = make_step(**SAMPLE_OPTIONS)
    assert len(captured) == 1
    assert_mean(idata.posterior["u"], -stats.norm.pdf(1) / stats.norm.cdf(1))
    assert_evidence(idata, stats.norm.logcdf(1), 0.02)
    assert (idata.sample_stats["n_failed"] > 0).all()


@parametrize_steps(SAMPLERS)
def test_always_failing_model_raises(make_step):
    with pm.Model():
        pm.Potential("fit", pmi.ForwardModel(lambda u: np.nan, shape=())(pm.Normal("u")))
        with pytest.raises(pm.exceptions.SamplingError, match=r"\d+ failed"):
            make_step(100, **SAMPLE_OPTIONS)


@pytest.mark.slow
@parametrize_steps(SAMPLERS)
def test_narrow_mode_has_correct_weight(make_step):
    idata = make_step(model=pmi.problems.two_modes(), **SAMPLE_OPTIONS)
    assert_mean(idata.posterior["u"][..., 0] < -0.5, 0.3)
    assert_evidence(idata, -20 * np.log(3 * np.sqrt(2 * np.pi)))


@pytest.mark.slow
@parametrize_steps({"pmc": pmi.sample_pmc, "smc": pmi.sample_smc})
def test_curved_modes_of_a_black_box_match_quadrature(make_step):
    forward = lambda u: np.array([u[0] ** 2 - u[1], u[0] * u[1] * 0.2])
    data, grid = np.array([3.0, 0.1]), np.stack(np.meshgrid(*[np.linspace(-6, 6, 1201)] * 2))
    density = stats.norm.pdf(grid - 0.3).prod(axis=0)
    density *= stats.norm.pdf(data[:, None, None], forward(grid), 0.15).prod(axis=0)
    mean = (grid * density).sum(axis=(1, 2)) / density.sum()
    variance = (grid**2 * density).sum(axis=(1, 2)) / density.sum() - mean**2
    with pm.Model():
        u = pm.Normal("u", 0.3, 1, shape=2)
        pm.Normal("y", pmi.ForwardModel(forward, (2,))(u), 0.15, observed=data)
        idata = make_step(**SAMPLE_OPTIONS)
    assert_moments(idata.posterior["u"], mean, variance)
    assert_evidence(idata, np.log(density.sum() * 1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [True, False])
def test_smc_moments_match_mcmc_on_darcy_problem(gradient):
    model = pmi.problems.darcy_1d(256)
    chain = pmi.sample(4000, model=model, quiet=True, cores=1, random_seed=0).posterior["u"]
    chain = chain.values[..., ::16]
    if not gradient:
        solve_darcy = pytensor.function([model["u"]], model["data"].owner.inputs[2])
        data, x = model.rvs_to_values[model["data"]].data, np.linspace(0, 1, 256)
        with pm.Model() as model:
            u = pmi.GaussianField("u", x, pm.gp.cov.Matern32(1, 0.2))
            pm.Normal("data", pmi.ForwardModel(solve_darcy, data.shape)(u), 0.05, observed=data)
    draws = pmi.sample_smc(model=model, **SAMPLE_OPTIONS).posterior["u"].values[..., ::16]
    mean = chain.mean((0, 1))
    for smc_values, mcmc_values in [
        (draws, chain),
        ((draws - mean) ** 2, (chain - mean) ** 2),
    ]:
        error = az.mcse(mcmc_values, chain_axis=0, draw_axis=1)
        assert_mean(smc_values, mcmc_values.mean(axis=(0, 1)), reference_error=error, min_ess=300)


@pytest.mark.slow
@parametrize_steps({"pmc": pmi.sample_pmc, "smc": pmi.sample_smc})
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "build", [m for m in MODELS if m is not build_potentials_and_a_discrete_variable]
)
def test_awkward_model(make_step, build):
    with pm.Model():
        expected = build()
        idata = make_step(**SAMPLE_OPTIONS)
    for name, (mean, variance) in expected.items():
        assert_moments(idata.posterior[name], np.asarray(mean), variance)


@pytest.mark.slow
@parametrize_steps(SAMPLERS)
def test_float32_model_returns_float32_draws(make_step):
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pm.Normal("y", pm.Normal("u", 3, 1, shape=2), 1, observed=[1, 1])
        idata = make_step(**SAMPLE_OPTIONS)
    assert idata.posterior["u"].dtype == np.float32
    assert_moments(idata.posterior["u"], 2, 0.5)


@pytest.mark.parametrize(
    "proposal",
    ["prior", "laplace", pytest.param(pm.StudentT.dist(4, mu=3, sigma=1), marks=pytest.mark.slow)],
    ids=str,
)
def test_proposals_and_expectations(proposal):
    model, mean, variance, evidence = build_linear_problem(2, 2)
    idata = pmi.sample_importance(20_000, proposal=proposal, model=model, **SAMPLE_OPTIONS)
    assert_evidence(idata, evidence)
    for quantity, expected in [("u", mean), (lambda p: (p["u"] - mean) ** 2, variance)]:
        actual = pmi.expectation(idata, quantity)
        assert (abs(actual["mean"] - expected) < 4 * actual["standard_error"]).all()
        assert (actual["standard_error"] < 0.05).all()


def test_collapsed_weights_raise_without_posterior():
    model, *_ = build_linear_problem(2, 2)
    with pytest.raises(pmi.CollapsedWeightsError, match="collapsed") as captured:
        pmi.sample_importance(50, proposal="prior", model=model, **SAMPLE_OPTIONS)
    assert "posterior" not in captured.value.result
    assert captured.value.result["particles"]["u"].shape == (2, 50, 2)


@pytest.mark.slow
def test_narrow_proposal_raises():
    with pm.Model():
        pm.Normal("y", pm.Normal("u"), 10, observed=0.0)
        with pytest.raises(pmi.CollapsedWeightsError):
            pmi.sample_importance(proposal=pm.Normal.dist(0, 0.15), **SAMPLE_OPTIONS)


@pytest.mark.slow
def test_improper_prior_requires_proposal():
    with pm.Model():
        pm.Normal("y", pm.Flat("u"), 2, observed=1.0)
        with pytest.raises(ValueError, match=r"\['u'\] cannot be sampled"):
            pmi.sample_smc(**SAMPLE_OPTIONS)
        assert_evidence(pmi.sample_pmc(**SAMPLE_OPTIONS), 0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 3}, "draws must"),
        ({"draws": 10**9}, "limit"),
        ({"threshold": 1}, "threshold"),
        ({"backend": "torch"}, "backend"),
        ({"cores": 0}, "cores"),
        ({"var_names": ["v"]}, "var_names"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        pmi.sample_smc(model=build_linear_problem(2, 2)[0], **options)
