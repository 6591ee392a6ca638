"""Cluster reflections, against the enumeration of all signs of a small field."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from pymc_inverse.mcmc.label_gibbs.transition import LabelGibbsTransition
from pymc_inverse.priors import Vecchia, nearest_parents
from pymc_inverse.steps import SiteLikelihood, find_ambiguities


def compute_site_log_likelihood(data, shared, x, y):
    return -((x - data[0]) ** 2) - 3 * (y - data[1]) ** 2


def build_transition(row_count, column_count, sd, rng):
    """Return a transition whose precision has entries of both signs, and the centres."""
    size = row_count * column_count
    points = np.column_stack(np.divmod(np.arange(size), column_count)).astype(float)

    def compute_covariance(sites):
        distance = np.linalg.norm(points[sites][:, None] - points[sites][:, :, None], axis=-1) / 2
        return np.kron(sd**2 * (1 + distance) * np.exp(-distance), [[1.5, 0.5], [0.5, 1.0]])

    parents = nearest_parents(points, 6, 3 * column_count)
    prior = Vecchia.build(rng.normal(0, 0.1, (size, 2)), parents, compute_covariance)
    symmetry, data = rng.normal(0, 0.1, (size, 4)), rng.normal(size=(size, 2))
    likelihood = SiteLikelihood(
        compute_site_log_likelihood, data, np.empty(0), 10.0, tilt=0.5, symmetry=symmetry
    )
    likelihood = replace(likelihood, mixtures=find_ambiguities(likelihood).mixtures)
    return LabelGibbsTransition(prior, likelihood), symmetry[:, :2]


def compute_invariance_p_value(seed, is_greedy=False):
    rng = np.random.default_rng(seed)
    transition, centres = build_transition(4, 2, 4.0, rng)
    offsets = rng.normal([1.0, 0.3], 0.4, (8, 2))
    signs = np.array(list(itertools.product([1, -1], repeat=8)))
    fields = centres + signs[..., None] * offsets
    prior = transition.prior
    probabilities = softmax(
        [
            transition.build_state(field).log_likelihoods.sum()
            - ((prior.whitener @ (field - prior.mean).ravel()) ** 2).sum() / 2
            for field in fields
        ]
    )
    counts, move_count, replicate_count = np.zeros(len(signs)), 0, 10_000
    for start in rng.choice(len(signs), replicate_count, p=probabilities):
        state = transition.build_state(fields[start])
        transition.reflect_clusters(state, rng, is_greedy)
        end = np.abs(fields - state.values).sum(axis=(1, 2)).argmin()
        counts[end], move_count = counts[end] + 1, move_count + (end != start)
    assert move_count > replicate_count / 3
    is_common = probabilities * replicate_count > 10
    assert is_common.sum() > 20
    observed, expected = (
        np.append(values[is_common], values[~is_common].sum())
        for values in (counts, probabilities * replicate_count)
    )
    return stats.chisquare(observed, expected).pvalue


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_sweep_preserves_sign_distribution(seed):
    assert compute_invariance_p_value(seed) > 1e-3


def test_invariance_check_rejects_greedy_sweep():
    assert compute_invariance_p_value(0, is_greedy=True) < 1e-6


def test_sweep_updates_cached_log_likelihoods():
    rng = np.random.default_rng(0)
    transition, _ = build_transition(5, 4, 4.0, rng)
    start = rng.normal(size=(20, 2))
    state = transition.build_state(start)
    transition.reflect_clusters(state, rng)
    assert not np.allclose(state.values, start)
    for actual, expected in zip(state, transition.build_state(state.values), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_greedy_sweep_removes_sign_boundaries():
    rng = np.random.default_rng(0)
    transition, centres = build_transition(60, 10, 3.0, rng)
    signs = np.repeat(rng.choice([1, -1], 12), 50)
    state = transition.build_state(centres + signs[:, None] * [8.0, 3.0])
    for _ in range(3):
        transition.reflect_clusters(state, rng, is_greedy=True)
    assert np.ptp(np.sign(state.values[:, 0])) == 0
