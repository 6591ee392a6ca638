"""With default settings, every sampler covers the full posterior mass."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_inverse as pmi
from tests.exploration import cases
from tests.exploration.multimodal import MultimodalProblem, run_problem
from tests.support import assert_mean, mark_slow_except, sample_step

QUIET = {"cores": 1, "quiet": True}
QUICK = {
    (cases.build_frequency, False),
    (cases.build_gain_times_field, False),
    (cases.build_plateau, False),
    (cases.build_integer_order, True),
}


def list_cases():
    for case in cases.CASES + cases.VARIANTS:
        for is_black_box in (True,) if case in cases.ALWAYS_BLACK_BOXES else (False, True):
            for seed in range(10 if case in cases.CASES else 2):
                is_quick = (case, is_black_box) in QUICK and not seed
                name = f"{case.__name__}-{'black box' if is_black_box else 'graph'}-{seed}"
                marks = [] if is_quick else [pytest.mark.slow]
                yield pytest.param(case, is_black_box, seed, id=name, marks=marks)


@pytest.mark.parametrize(("case", "is_black_box", "seed"), list(list_cases()))
def test_sample_matches_quadrature(case, is_black_box, seed):
    model, compute_statistic, expected = case(is_black_box)
    posterior = pmi.sample(model=model, random_seed=seed, **QUIET).posterior
    assert_mean(compute_statistic(posterior), expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_black_box", [False, True])
@pytest.mark.parametrize(
    ("case", "options"),
    [(cases.build_high_dimensional, {"size": 300}), (cases.build_frequency, {"term_count": 40})],
)
def test_second_mode_found_in_high_dimension(case, options, is_black_box):
    model, compute_statistic, expected = case(is_black_box, **options)
    posterior = pmi.sample(model=model, random_seed=0, **QUIET).posterior
    assert_mean(compute_statistic(posterior), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ModeJump", "sample_importance", "sample_pmc", "sample_smc"])
@pytest.mark.parametrize(
    "case",
    [
        cases.build_scalar_and_vector,
        cases.build_frequency,
        cases.build_gain_times_field,
        cases.build_high_dimensional,
        cases.build_plateau,
        cases.build_rounded_output,
        cases.build_ambiguous_phase,
    ],
)
def test_other_samplers_match_quadrature(case, method):
    model, compute_statistic, expected = case()
    with model:
        if method == "ModeJump":
            result = sample_step(pmi.ModeJump())
        else:
            result = getattr(pmi, method)(random_seed=0, progressbar=False, cores=1)
    assert_mean(compute_statistic(result.posterior), expected, min_ess=50)


@pytest.mark.slow
def test_generated_problems():
    outcomes = [
        x for seed in range(3008, 3071) for x in run_problem(MultimodalProblem(seed), seed)[1]
    ]
    eligible = [outcome for outcome in outcomes if outcome.weight >= 0.05 and outcome.basin >= 0.02]
    assert len(eligible) > 100
    # A one-sided binomial test of the hypothesis that 99% are correct.
    failure_count = sum(not outcome.is_correct for outcome in eligible)
    assert stats.binomtest(failure_count, len(eligible), 0.01, "greater").pvalue > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sample_importance", "sample_pmc", "sample_smc"])
def test_evidence_includes_narrow_mode_on_plateau(method):
    model, _, plateau_mass = cases.build_plateau()
    sample_stats = getattr(pmi, method)(
        model=model, random_seed=0, progressbar=False, cores=1
    ).sample_stats
    expected = stats.norm.logpdf(1, 0, 0.19) + stats.chi.logsf(0.2, 4) - np.log(plateau_mass)
    errors = np.abs(sample_stats["log_marginal_likelihood"] - expected)
    assert (errors < 5 * sample_stats["log_marginal_likelihood_error"]).all()
    assert (sample_stats["log_marginal_likelihood_error"] < 0.05).all()


def build_angle_model(observed):
    with pm.Model() as model:
        pm.VonMises("y", pm.VonMises("a", 0, 0.5), 50, observed=observed)
    grid = np.linspace(-np.pi, np.pi, 20_000, endpoint=False)
    log_joint = stats.vonmises.logpdf(grid, 0.5) + stats.vonmises.logpdf(grid, 50, observed)
    log_evidence = special.logsumexp(log_joint) + np.log(2 * np.pi / len(grid))
    return model, log_evidence, cases.compute_expectation(log_joint, np.cos(grid - observed))


@pytest.mark.parametrize("seed", mark_slow_except(range(10), quick=[0]))
@pytest.mark.parametrize("observed", mark_slow_except([0.0, 3.1], quick=[3.1]))
@pytest.mark.parametrize("method", ["sample_importance", "sample_pmc", "sample_smc"])
def test_periodic_evidence_integrates_one_period(method, observed, seed):
    model, log_evidence, mean_cosine = build_angle_model(observed)
    result = getattr(pmi, method)(model=model, random_seed=seed, progressbar=False, cores=1)
    sample_stats = result.sample_stats
    errors = np.abs(sample_stats["log_marginal_likelihood"] - log_evidence)
    assert (errors < 5 * sample_stats["log_marginal_likelihood_error"]).all()
    assert_mean(np.cos(result.posterior["a"] - observed), mean_cosine)


@pytest.mark.slow
@pytest.mark.parametrize("observed", [0.0, 3.1])
def test_periodic_parameter_in_chains_and_diagnostics(observed):
    model, _, mean_cosine = build_angle_model(observed)
    with model:
        result = pmi.sample(random_seed=0, **QUIET)
        assert_mean(np.cos(result.posterior["a"] - observed), mean_cosine)
        assert pmi.diagnose(result)["status"].sel(check="modes") == "ok"
        for approximation in (result, pmi.laplace(random_seed=0)):
            error = pmi.approximation_error(approximation)
            assert error["reliable"] and error["hellinger"] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [0.01, 1.0])
def test_diffuse_angle_matches_quadrature(concentration):
    with pm.Model():
        pm.VonMises("y", pm.VonMises("a", 0, 0.01), concentration, observed=3.0)
        angles = pmi.sample(random_seed=0, **QUIET).posterior["a"]
    grid = np.linspace(-np.pi, np.pi, 20_000, endpoint=False)
    log_density = 0.01 * np.cos(grid) + concentration * np.cos(grid - 3)
    for function in (np.cos, np.sin):
        assert_mean(
            function(angles), cases.compute_expectation(log_density, function(grid)), min_ess=1000
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "method"), [({}, "HilbertHMC"), ({"nuts_sampler": "pymc"}, "NUTS")]
)
def test_nuts_starts_at_explored_mode(keywords, method):
    model, compute_statistic, expected = cases.build_frequency()
    with model:
        pm.Laplace("funnel", 0, pm.HalfNormal("scale"), shape=3)
        posterior = pmi.sample(300, random_seed=0, **QUIET, **keywords).posterior
    assert posterior.attrs["method"].startswith(method)
    assert_mean(compute_statistic(posterior), expected)
