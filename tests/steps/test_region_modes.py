"""A field with a large region of ambiguous sign, whose mode weights are known exactly."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import expit

import pymc_inverse as pmi
from pymc_inverse.mcmc.label_gibbs.region_search import search_region_modes
from pymc_inverse.mcmc.label_gibbs.transition import LabelGibbsTransition
from pymc_inverse.priors import Vecchia, VectorField, nearest_parents
from pymc_inverse.steps import LabelGibbs, SiteLikelihood
from tests.support import assert_mean

ROW, CELL = np.divmod(np.arange(240), 8)
POINTS, SD = np.column_stack([ROW, CELL]).astype(float), 0.3
# A calm in rows 13 and 14 separates 120 sites, whose common sign the data leave ambiguous.
IS_AMBIGUOUS = ROW > 14
OBSERVED = np.column_stack([np.clip(2 * abs(ROW - 13.5) - 1, 0, 5) + 3 * (ROW == 15), 0 * ROW])


def compute_covariance(sites):
    distance = np.linalg.norm(POINTS[sites][:, None] - POINTS[sites][:, :, None], axis=-1)
    return np.kron(9 * np.exp(-distance / 8), np.eye(2))


PRIOR = Vecchia.build(np.zeros((240, 2)), nearest_parents(POINTS, 6, 24), compute_covariance)
OPTIONS = {"tune": 10, "chains": 2, "cores": 1, "random_seed": 0, "quiet": True}
OPTIONS |= {"compute_convergence_checks": False}


def build_likelihood(log_odds):
    """Return mixtures under which the reversed region has these odds. Mixed labels have none."""
    whitener = PRIOR.whitener.toarray()
    marginal = stats.multivariate_normal(
        cov=np.linalg.inv(whitener.T @ whitener) + SD**2 * np.eye(480)
    )
    log_ratio = marginal.logpdf(
        np.where(IS_AMBIGUOUS[:, None], -OBSERVED, OBSERVED).ravel()
    ) - marginal.logpdf(OBSERVED.ravel())
    mixtures = np.zeros((240, 2, 6))
    mixtures[..., 1:3], mixtures[..., [3, 5]] = np.stack([OBSERVED, -OBSERVED], axis=1), SD**-2
    mixtures[:, 1, 0] = np.where(IS_AMBIGUOUS, (log_odds - log_ratio) / IS_AMBIGUOUS.sum(), -30)
    return SiteLikelihood.from_mixtures(mixtures, 10.0)


def build_model_and_step(log_odds):
    likelihood = build_likelihood(log_odds)
    with pm.Model() as model:
        residuals = VectorField("w", PRIOR)[:, None] - likelihood.mixtures[..., 1:3]
        terms = likelihood.mixtures[..., 0] - (residuals**2).sum(axis=-1) / SD**2 / 2
        maximum = terms.max(axis=1, keepdims=True)
        pm.Potential("y", maximum[:, 0] + pt.log(pt.exp(terms - maximum).sum(axis=1)))
        return model, LabelGibbs(likelihood=likelihood)


@pytest.mark.parametrize("log_odds", [-25, 25])
def test_search_ends_in_dominant_mode(log_odds):
    transition = LabelGibbsTransition(PRIOR, build_likelihood(log_odds))
    for seed in range(3):
        state, regions = search_region_modes(transition, np.random.default_rng(seed))
        assert ((state.values[IS_AMBIGUOUS, 0] < 0) == (log_odds > 0)).all()
        assert not regions


@pytest.mark.slow
@pytest.mark.parametrize("log_odds", [-1.5, 0.7])
def test_region_mode_weights_match_exact(log_odds):
    model, step = build_model_and_step(log_odds)
    draws = pmi.sample(600, step=step, model=model, **OPTIONS).posterior["w"].values
    reversed_ = draws[:, :, IS_AMBIGUOUS, 0] < 0
    assert (np.ptp(reversed_.astype(int), axis=-1) == 0).all()
    assert_mean(reversed_[..., 0], expit(log_odds), min_ess=200)


@pytest.mark.slow
def test_resumed_chain_matches_uninterrupted_chain(tmp_path):
    def sample_field(draws, directory):
        model, step = build_model_and_step(0.0)
        options = {"step": step, "model": model, "checkpoint": tmp_path / directory}
        return pmi.sample(draws, **options, **OPTIONS).posterior["w"].values

    sample_field(10, "resumed")
    np.testing.assert_array_equal(sample_field(30, "resumed"), sample_field(30, "uninterrupted"))
