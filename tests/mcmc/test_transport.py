"""The transport map against its definition, and its fit to draws whose density is known."""

import numpy as np
import pytest
from scipy import stats

from pymc_inverse.gaussian import reference as gaussian
from pymc_inverse.mcmc.transport import triangular
from pymc_inverse.mcmc.transport.fit import fit_map
from pymc_inverse.mcmc.transport.regression import fit_polynomial
from pymc_inverse.mcmc.transport.training import train_map
from pymc_inverse.mcmc.transport.triangular import build_affine_map, compute_log_density
from tests.mcmc.curved import (
    TRANSPORT,
    compute_jacobian,
    compute_log_banana,
    compute_log_funnel,
    draw_banana,
    draw_funnel,
    transform_white,
)

# The last rows are far enough out for the inputs and the log scales to saturate.
WHITE = np.random.default_rng(0).normal(size=(30, 3)) * np.geomspace(0.3, 6, 30)[:, None]


def test_map_matches_its_definition_and_inverse():
    tape = triangular.create_tape(TRANSPORT)
    for white in WHITE:
        position, recovered = np.empty((2, 3))
        log_jacobian = triangular.apply_map(TRANSPORT, white, position, tape)
        np.testing.assert_allclose(position, transform_white(white), rtol=1e-12)
        assert triangular.invert_map(TRANSPORT, position, recovered, tape) == pytest.approx(
            log_jacobian, abs=1e-10
        )
        np.testing.assert_allclose(recovered, white, atol=1e-10)
        expected = stats.norm.logpdf(white).sum() - np.linalg.slogdet(compute_jacobian(white))[1]
        assert compute_log_density(TRANSPORT, position[None])[0] == pytest.approx(
            expected, abs=1e-10
        )


def test_gradient_matches_central_differences():
    gradient, tape, step = np.array([0.7, -1.1, 0.4]), triangular.create_tape(TRANSPORT), 1e-6

    def compute_log_target(white):
        position = np.empty(3)
        log_jacobian = triangular.apply_map(TRANSPORT, white, position, tape)
        return gradient @ position + log_jacobian

    for white in WHITE:
        differences = [
            compute_log_target(white + offset) - compute_log_target(white - offset)
            for offset in step * np.eye(3)
        ]
        compute_log_target(white)
        triangular.pull_back_gradient(TRANSPORT, gradient, actual := np.empty(3), tape)
        np.testing.assert_allclose(actual, np.array(differences) / (2 * step), rtol=1e-6, atol=1e-6)


def test_affine_map_has_the_density_of_its_reference():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(5, 5)) * np.geomspace(1e-6, 1e3, 5)[:, None]
    reference = gaussian.build_from_factor(np.zeros(5), factor)
    points = gaussian.draw_samples(reference, rng, 20)
    np.testing.assert_allclose(
        compute_log_density(build_affine_map(reference), points),
        gaussian.compute_log_density(reference, points),
        atol=1e-9,
    )


def test_regression_selects_only_the_true_monomials():
    inputs = np.random.default_rng(0).normal(size=(5, 500))
    exact = inputs[0] - 2 * inputs[1] * inputs[2] + inputs[3] ** 2
    values = exact + 0.01 * np.random.default_rng(1).normal(size=500)
    polynomial = fit_polynomial(inputs, values, np.ones(500), 8, 48, True)
    assert sorted(map(sorted, polynomial.operands.tolist())) == [[2, 3], [4, 4]]
    assert np.std(polynomial.fitted - exact) < 3 * 0.01 * np.sqrt(8 / 500)


@pytest.mark.parametrize(
    ("draw", "compute_log_target"),
    [(draw_banana, compute_log_banana), (draw_funnel, compute_log_funnel)],
    ids=["banana", "funnel"],
)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_trained_map_is_close_to_the_target(draw, compute_log_target, is_reversed):
    """The divergence of a Gaussian from either target is above 2."""
    rng, columns = np.random.default_rng(0), np.s_[:: -1 if is_reversed else 1]
    points, test_points = draw(rng, 2000)[:, columns], draw(rng, 5000)
    reference = gaussian.build_reference(points.mean(axis=0), points.std(axis=0))
    update = train_map(build_affine_map(reference), points, np.ones(points.shape[1]))
    assert not update.is_converged
    fitted = compute_log_density(update.transport, test_points[:, columns])
    assert np.mean(compute_log_target(test_points) - fitted) < 0.1
    assert train_map(update.transport, draw(rng, 2000)[:, columns], reference.scale).is_converged


def test_gaussian_draws_keep_their_reference():
    reference = gaussian.build_reference(np.arange(6.0), np.geomspace(0.01, 100, 6))
    points = gaussian.draw_samples(reference, np.random.default_rng(0), 1000)
    assert train_map(build_affine_map(reference), points, np.ones(6)) == (None, True)


@pytest.mark.parametrize("count", [0, 1, 30, 500])
def test_too_few_moves_give_no_map(count):
    points = np.repeat(draw_banana(np.random.default_rng(0), 10), 50, axis=0)[:count]
    assert train_map(TRANSPORT, points, np.ones(2)) == (None, False)


def test_map_is_finite_far_from_its_draws():
    transport = fit_map(draw_funnel(np.random.default_rng(0), 1000), np.arange(5))
    points = 1e6 * np.random.default_rng(1).normal(size=(50, 5))
    assert np.isfinite(compute_log_density(transport, points)).all()
