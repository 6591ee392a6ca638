import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from tests.filters.cases import QUIET, assert_close, slow
from tests.support import mark_slow_except

MEAN, SD = 100 / 101, 101**-0.5


def build_model(size, observed_count=None, forward=lambda u: u, prior=pm.Normal):
    with pm.Model() as model:
        predicted = forward(prior("u", 0, 1, shape=size)[:observed_count])
        pm.Normal("y", predicted, 0.1, observed=pm.Data("d", np.ones(observed_count or size)))
    return model


def run_inversion(model, **options):
    draws = pmi.ensemble_inversion(model=model, **QUIET | options).posterior["u"].values
    return draws.mean(axis=(0, 1)), draws.std(axis=1, ddof=1).mean(axis=0)


@pytest.mark.parametrize("seed", mark_slow_except(range(10), quick=[0]))
def test_default_inversion_spans_400_informed_unknowns(seed):
    assert_close("exact", run_inversion(build_model(400), random_seed=seed), MEAN, SD)


@slow
def test_default_inversion_grows_and_all_chains_share_the_size():
    assert_close("exact", run_inversion(build_model(600), chains=2), MEAN, SD)


@slow
def test_unobserved_unknowns_keep_their_prior_variance():
    mean, sd = run_inversion(build_model(3000, 10))
    assert_close("particle", (mean[:10], sd[:10]), MEAN, SD, ess=500)
    assert sd[10:].mean() > 0.98 and mean[10:].std() < 0.2


@slow
def test_default_size_with_non_gaussian_prior():
    assert_close("particle", run_inversion(build_model(250, prior=pm.Laplace)), 0.99, 0.1, ess=1000)


@slow
def test_ensemble_keeps_full_rank_after_failed_solves():
    solver = pmi.ForwardModel(lambda u: u if u[-1] > -1 else np.nan, shape=(250,))
    with pytest.warns(UserWarning, match="evaluations failed"):
        result = pmi.ensemble_inversion(model=build_model(250, forward=solver), **QUIET)
    variances = np.linalg.eigvalsh(np.cov(result.posterior["u"][0].T))
    assert 0.8 * SD**2 < variances.min() < variances.max() < 1.2 * SD**2


def test_explicit_size_that_would_collapse_raises():
    with pytest.raises(ValueError, match=r"draws=200 would collapse.*Use draws=402"):
        run_inversion(build_model(400), draws=200)


@slow
@pytest.mark.parametrize(("size", "evolves"), [(1100, False), (520, True)])
def test_default_ensemble_filter_matches_the_kalman_filter(size, evolves):
    transition = (lambda state: pm.Normal.dist(state["u"], 0.1)) if evolves else None
    tracker = pmi.Filter(build_model(size), "ensemble", transition=transition, **QUIET)
    tracker.update_series({"d": np.ones((2, size))})
    variance = 1 / (100 + 1 / (SD**2 + 0.01 * evolves))
    mean = MEAN + 100 * variance * (1 - MEAN)
    assert_close("exact", tracker.result().filtered["u"][:, -1], mean, np.sqrt(variance))


@slow
def test_cumulative_collapse_raises():
    with pm.Model():
        predicted = pm.Normal("u", shape=400)[pm.Data("index", 0).astype("int64")]
        pm.Normal("y", predicted, 0.1, observed=pm.Data("d", 1.0))
        tracker = pmi.Filter(None, "ensemble", 100, **QUIET)
    tracker.update_series({"index": np.arange(5), "d": np.ones(5)})
    with pytest.raises(ValueError, match="draws=100 would collapse"):
        tracker.update_series({"index": np.arange(5, 100), "d": np.ones(95)})
    assert tracker.result().filtered.sizes["time"] == 5


@slow
def test_ten_members_need_localization_on_lorenz_96():
    model, transition, _, observations = pmi.problems.lorenz_96(1)
    with pytest.raises(ValueError, match="give a localisation"):
        pmi.Filter(model, "ensemble", 10, transition, **QUIET).update_series(
            {"measured": observations}
        )
