"""Integer variables move jointly with the others, and no solver gets one outside its prior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_inverse as pmi
from tests.exploration import cases
from tests.support import assert_mean, sample_step

pytestmark = pytest.mark.slow
QUIET = {"cores": 1, "quiet": True, "random_seed": 0}


def test_index_stays_in_range():
    table = np.array([0.0, 1.0, 1.5, 4.0])
    with pm.Model():
        index = pm.Categorical("index", [0.1, 0.2, 0.3, 0.4])
        pm.Normal("y", pt.as_tensor(table)[index] + pm.Normal("u", 0, 0.5), 0.5, observed=1.0)
        actual = pmi.sample(**QUIET).posterior["index"].values
    expected = special.softmax(np.log([0.1, 0.2, 0.3, 0.4]) - (table - 1) ** 2)
    assert actual.dtype.kind == "i"
    assert_mean(actual[..., None] == np.arange(3), expected[:3])


def test_unbounded_count_with_a_correlated_rate():
    counts = np.array([43, 51, 47, 40, 55])
    with pm.Model():
        total = pm.Poisson("total", 150)
        pm.Binomial("y", total, pm.Uniform("p"), observed=counts)
        actual = pmi.sample(**QUIET).posterior["total"]
    totals, rates = np.meshgrid(np.arange(55, 260), np.linspace(0.001, 0.999, 999))
    log_density = stats.binom.logpmf(counts, totals[..., None], rates[..., None]).sum(axis=-1)
    log_density += stats.poisson.logpmf(totals, 150)
    mean = cases.compute_expectation(log_density, totals)
    assert_mean(actual, mean, min_ess=400)
    assert_mean((actual - mean) ** 2, cases.compute_expectation(log_density, (totals - mean) ** 2))


@pytest.mark.parametrize("size", [2, 9], ids=["joint", "pymc_steps"])
@pytest.mark.parametrize("has_continuous", [False, True])
def test_solver_is_not_called_outside_the_prior(size, has_continuous):
    def solve(n):
        assert ((n >= 1) & (n <= 3)).all()
        return 1.0 * n

    with pm.Model():
        n = pm.DiscreteUniform("n", 1, 3, shape=size)
        pm.Normal("y", pmi.ForwardModel(solve, size)(n), 1, observed=np.ones(size))
        if has_continuous:
            pm.Normal("u")
        actual = pmi.sample(target_accept=0.9, **QUIET).posterior["n"]
    assert_mean(actual == 1, special.softmax(-(np.arange(3) ** 2) / 2)[0])


def test_mode_jump_samples_integers_in_compound_step():
    model, compute_statistic, expected = cases.build_integer_order()
    with model:
        pm.Normal("other")
        result = sample_step(pmi.ModeJump([model["n"], model["k"]]))
    assert_mean(compute_statistic(result.posterior), expected)


def test_draws_independent_of_resumption_and_core_count(tmp_path):
    with cases.build_integer_order()[0]:
        options = {"random_seed": 0, "quiet": True, "chains": 2}
        expected = pmi.sample(40, checkpoint=tmp_path / "uninterrupted", cores=1, **options)
        pmi.sample(20, checkpoint=tmp_path / "resumed", cores=2, **options)
        actual = pmi.sample(40, checkpoint=tmp_path / "resumed", cores=2, **options)
    assert actual.posterior.to_dataset().equals(expected.posterior.to_dataset())
