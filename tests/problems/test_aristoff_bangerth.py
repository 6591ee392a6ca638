import json
from pathlib import Path

import numpy as np
import pytensor
import pytest
from pytensor.gradient import verify_grad
from pytensor.graph import clone_replace

from pymc_inverse.problems.aristoff_bangerth import aristoff_bangerth

DATA = Path(__file__).parents[3] / "shared" / "data" / "benchmarks"


def compile_in_theta(model, outputs):
    return pytensor.function([model["theta"]], outputs, mode="FAST_COMPILE")


@pytest.fixture(scope="module")
def published():
    if not DATA.is_dir():
        pytest.skip("The benchmark's files (LGPL) do not ship, and ../shared/data is absent.")
    table = np.genfromtxt(DATA / "aristoff_bangerth_measurements.csv", delimiter=",", names=True)
    vectors = json.loads((DATA / "aristoff_bangerth_test_vectors.json").read_text())
    assert len(vectors) == 10
    return aristoff_bangerth(table["z_hat"]), vectors


def test_predictions_match_the_published_vectors(published):
    model, vectors = published
    predict = compile_in_theta(model, model["predicted"])
    for vector in vectors:
        np.testing.assert_allclose(predict(vector["theta"]), vector["z"], rtol=0, atol=1e-9)


def test_unnormalized_densities_match_published_values(published):
    model, vectors = published
    terms = model.logp([model["theta"], model["measured"]], jacobian=False, sum=False)
    densities = pytensor.function(model.value_vars, terms, mode="FAST_COMPILE")
    for vector in vectors:
        prior, likelihood = (term.sum() for term in densities(np.log(vector["theta"])))
        prior += 64 * (2 + np.log(2 * np.sqrt(2 * np.pi)))
        likelihood += 169 * np.log(0.05 * np.sqrt(2 * np.pi))
        np.testing.assert_allclose(prior, vector["logprior"], rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(likelihood, vector["loglikelihood"], rtol=1e-9)


def test_a_uniform_coefficient_matches_the_sine_series():
    model = aristoff_bangerth(np.zeros(169))
    predicted = compile_in_theta(model, model["predicted"])(np.full(64, 2.0))
    k = np.pi * np.arange(1, 400, 2)
    modes = np.sin(np.outer(np.arange(1, 14) / 14, k)) / k
    exact = 16 * 5 * modes @ (1 / (k[:, None] ** 2 + k**2)) @ modes.T
    # Bilinear interpolation alone errs by up to h^2 / 8 times the Laplacian, and the nodal values
    # err by less, in the other direction.
    np.testing.assert_allclose(predicted, exact.ravel(), rtol=0, atol=5 / 32**2 / 8)


def test_gradient_of_the_log_density():
    model = aristoff_bangerth(np.full(169, 0.3))
    rng = np.random.default_rng(0)

    def log_density(log_theta):
        return clone_replace(model.logp(), {model.value_vars[0]: log_theta})

    verify_grad(
        log_density,
        [rng.normal(size=64)],
        n_tests=1,
        rng=rng,
        mode="FAST_COMPILE",
        no_debug_ref=False,
    )


def test_data_of_wrong_shape_raise():
    with pytest.raises(ValueError, match=r"169 values.*\(13, 13\)"):
        aristoff_bangerth(np.zeros((13, 13)))
