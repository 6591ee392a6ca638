import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pymc_inverse.filters import taper
from pymc_inverse.gaussian.mixture import GaussianMixture, Mixture
from pymc_inverse.gaussian.reference import build_from_factor, build_reference
from pymc_inverse.smc.clusters import ClusterAssignment
from pymc_inverse.smc.density import DensityTerms
from pymc_inverse.smc.kalman_analysis import compute_analysis, compute_local_analysis
from pymc_inverse.smc.mutation import Population, move_particles
from pymc_inverse.smc.tempering import find_increment
from pymc_inverse.smc.weights import Weights

LOG_WEIGHTS = st.lists(st.floats(-800, 800) | st.just(-np.inf), min_size=1, max_size=40)


@given(LOG_WEIGHTS, st.integers(1, 100), st.integers(0, 100))
def test_resampling_counts_within_one_of_expected(logs, count, seed):
    weights = Weights(np.array([*logs, 0.0, -np.inf]))
    copies = np.bincount(
        weights.resample(np.random.default_rng(seed), count), minlength=len(logs) + 2
    )
    assert copies.sum() == count
    assert np.all(np.abs(copies - count * weights.normalized) < 1 + 1e-9)
    assert not copies[weights.normalized == 0].any()


def test_zero_weights_count_in_the_mean():
    weights = Weights(np.array([1000.0, 1000.0, -np.inf, -np.inf]))
    assert weights.log_mean == pytest.approx(1000 + np.log(0.5))
    assert weights.ess == pytest.approx(2)


def test_pareto_k_matches_tail_shape():
    rng = np.random.default_rng(0)
    # The fit's standard error is (1 + k) / sqrt(3 sqrt(n)), here 0.06.
    assert Weights(0.8 * rng.standard_exponential(100_000)).pareto_k == pytest.approx(0.8, abs=0.3)
    assert Weights(np.zeros(100)).pareto_k == -np.inf


def test_tempering_increment():
    step = find_increment(np.zeros(4), np.array([0, 0, 0, -10.0]), 3.6, 1.0)
    assert step == pytest.approx(0.1037, abs=1e-4)


def evaluate_bimodal(points, ancestors=None, inverse_temperature=1.0):
    """0.3 and 0.7 of log-gamma modes in the first coordinate, and a normal in the second."""
    x, y = points.T
    parts = [np.log(0.3) + 2 * (x + 2) - np.exp(x + 2), np.log(0.7) + (x - 2) - np.exp(x - 2)]
    total = np.logaddexp(*parts)
    derivatives = [2 - np.exp(x + 2), 1 - np.exp(x - 2)]
    derivative = sum(
        np.exp(part - total) * term for part, term in zip(parts, derivatives, strict=True)
    )
    return DensityTerms(-(y**2) / 2, total, np.column_stack([derivative, -y]))


def draw_exact(rng, count):
    left = rng.random(count) < 0.3
    x = np.log(rng.gamma(np.where(left, 2, 1))) + np.where(left, -2, 2)
    return np.column_stack([x, rng.standard_normal(count)])


def compute_min_p_value(leapfrog_count, jumps):
    rng, count = np.random.default_rng(0), 20_000
    fits = [build_from_factor(np.array([-1.5, 0.3]), np.array([[0.6, 0], [0.2, 1.0]]))]
    fits += [build_reference(np.array([1.0, 0.0]), np.array([2.0, 0.8]))]
    half_clusters = [
        GaussianMixture(fits, np.array([0.6, 0.4])),
        GaussianMixture(fits[1:], np.ones(1)),
    ]
    points = draw_exact(rng, count)
    start = points.copy()
    population = Population(evaluate_bimodal, 1.0, points, None, evaluate_bimodal(points))
    for _ in range(10):
        source = ClusterAssignment(half_clusters, points, rng)
        destination = (
            ClusterAssignment(half_clusters, points, rng, use_weights=True) if jumps else source
        )
        move_particles(
            population, source, destination, rng.uniform(0.2, 0.8, count), leapfrog_count, rng
        )
    assert np.mean(points != start) > 0.9
    np.testing.assert_allclose(population.values.log_ratio, evaluate_bimodal(points).log_ratio)
    return stats.ks_2samp(points, draw_exact(rng, 5 * count)).pvalue.min()


@pytest.mark.parametrize(
    ("leapfrog_count", "jumps"), [(0, False), (1, False), (3, False), (0, True)]
)
def test_moves_are_invariant(leapfrog_count, jumps):
    assert compute_min_p_value(leapfrog_count, jumps) > 1e-4


def test_invariance_test_detects_missing_cluster_correction(monkeypatch):
    monkeypatch.setattr(ClusterAssignment, "compute_log_correction", lambda self, points: 0.0)
    assert compute_min_p_value(0, True) < 1e-4


@pytest.mark.parametrize("size", [2, 20])
def test_mixture_density_matches_its_draws(size):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((size, 2)))[0].T
    fits = [
        build_reference(np.full(size, m), np.ones(size), None, axes, [0.5, 1.5]) for m in (0, 0.2)
    ]
    mixture = Mixture(fits, np.array([0.9, 0.1]), lambda rng, n: rng.standard_normal((n, size)))
    points = mixture.draw(rng, 40_000)
    log_prior = stats.norm.logpdf(points).sum(axis=1)
    weights = Weights(log_prior - mixture.compute_log_densities(points, log_prior))
    assert abs(weights.log_mean) < 5 * weights.log_mean_error < 0.03


@given(st.integers(1, 6), st.integers(0, 6), st.integers(1, 6), st.floats(1, 1.5))
def test_analysis_matches_dense_kalman_update(size, n_observed, rank, inflation):
    rng = np.random.default_rng(size)
    factor, matrix = rng.standard_normal((rank, size)), rng.standard_normal((n_observed, size))
    innovation, covariance = rng.standard_normal(n_observed), inflation**2 * factor.T @ factor
    analysis = compute_analysis(factor @ matrix.T, innovation, inflation)
    change, new = analysis.apply(factor)
    total = matrix @ covariance @ matrix.T + np.eye(n_observed)
    gain = covariance @ matrix.T @ np.linalg.inv(total)
    np.testing.assert_allclose(change, gain @ innovation, atol=1e-10)
    np.testing.assert_allclose(new.T @ new, covariance - gain @ matrix @ covariance, atol=1e-10)
    misfit = innovation @ np.linalg.solve(total, innovation) + np.linalg.slogdet(total)[1]
    assert analysis.log_likelihood == pytest.approx(-misfit / 2)


def test_local_analysis_weights_observations_by_taper():
    rng = np.random.default_rng(0)
    factor, observed, innovation = (rng.standard_normal(shape) for shape in [(5, 4), (5, 3), 3])
    weights = taper([0, 1, 2, 50], [0.5, 2, 99], radius=3, period=100)
    assert weights[0, 2] == weights[1, 1] > 0 == weights[3].sum()
    change, new, _ = compute_local_analysis(factor, observed, innovation, weights, 1.0)
    for j, root in enumerate(np.sqrt(weights.toarray())):
        expected = compute_analysis(observed * root, innovation * root).apply(factor)
        np.testing.assert_allclose([change[j], *new[:, j]], np.vstack(expected)[:, j], atol=1e-12)
