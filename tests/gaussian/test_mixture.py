import numpy as np
import pytest
from scipy import special, stats

from pymc_inverse.diagnostics.approximation.gaussians import draw_defensive_sample
from pymc_inverse.gaussian.mixture import GaussianMixture, Mixture
from pymc_inverse.gaussian.reference import build_from_factor, build_reference
from pymc_inverse.smc.weights import Weights


@pytest.mark.parametrize(("component_count", "row_count"), [(1, 5), (3, 1), (3, 150_000)])
def test_densities_and_responsibilities_match_scipy(component_count, row_count):
    rng = np.random.default_rng(0)
    means, factors = rng.normal(size=(component_count, 2)), rng.normal(size=(component_count, 2, 2))
    weights, points = rng.dirichlet(np.ones(component_count)), rng.normal(size=(row_count, 2))
    mixture = GaussianMixture(list(map(build_from_factor, means, factors, strict=True)), weights)
    expected = [
        np.log(weight) + np.atleast_1d(stats.multivariate_normal(mean, x @ x.T).logpdf(points))
        for weight, mean, x in zip(weights, means, factors, strict=True)
    ]
    np.testing.assert_allclose(
        mixture.compute_log_densities(points), special.logsumexp(expected, 0)
    )
    responsibilities = np.exp(mixture.compute_log_responsibilities(points))
    np.testing.assert_allclose(responsibilities, special.softmax(expected, 0), atol=1e-10)
    assert (mixture.compute_log_densities(np.array([[np.nan, 0], [np.inf, 0]])) == -np.inf).all()


def test_defensive_sample_follows_its_mixture():
    fits = [build_reference(np.full(2, mean), np.full(2, 0.5)) for mean in (-1.0, 1.0)]
    prior, rng = build_reference(np.zeros(2), np.ones(2)), np.random.default_rng(0)
    points, mixture = draw_defensive_sample(Mixture(fits, np.array([0.9, 0.1])), prior, 20_000, rng)
    weights = Weights(stats.norm.logpdf(points).sum(axis=1) - mixture.compute_log_densities(points))
    assert len(points) == 20_000
    assert abs(weights.log_mean) < 5 * weights.log_mean_error < 0.05
