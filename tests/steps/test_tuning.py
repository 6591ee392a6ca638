import numpy as np
import pymc as pm
import pytest

import pymc_inverse as pmi
from pymc_inverse.gaussian.reference import unwhiten
from pymc_inverse.model.variables import Layout
from pymc_inverse.steps.approximation import convert_approximation
from tests.support import assert_moments, mark_slow_except

QUIET = {"quiet": True, "cores": 1, "chains": 2, "random_seed": 1}
LAYOUT = Layout(["a", "b"], {"a": np.zeros(()), "b": np.zeros(2)})
MEAN = {"b": [1.0, 2.0], "a": 3.0}
JACOBIAN = np.array([[1.0, 2.0, 0.0], [0.0, 3.0, -4.0]])


@pytest.fixture(scope="module")
def model():
    """Its posterior is N((3 + 4 measured) / 5, 1 / 5) in each entry."""
    with pm.Model() as model:
        u = pm.Normal("u", 3, 1, shape=2)
        pm.Normal("y", u, 0.5, observed=pm.Data("measured", [0.5, 0.5]))
    return pmi.compile_model(model)


@pytest.fixture(scope="module")
def tuning(model):
    return pmi.run_pilot(pmi.PCN(model=model), 100, random_seed=0)


@pytest.mark.parametrize(
    "precision", [2.0, np.array([1.0, 2.0, 5.0]), np.eye(3) + 0.5], ids=np.ndim
)
@pytest.mark.parametrize("jacobian", [None, JACOBIAN, np.tile(JACOBIAN, (3, 1))])
def test_approximation_has_the_given_moments_in_the_models_order(precision, jacobian):
    reference = convert_approximation(pmi.GaussianApproximation(MEAN, precision, jacobian), LAYOUT)
    expected = precision if np.ndim(precision) == 2 else precision * np.eye(3)
    expected = expected if jacobian is None else expected + jacobian.T @ jacobian
    factor, order = unwhiten(reference, np.eye(3)), np.ix_([2, 0, 1], [2, 0, 1])
    np.testing.assert_allclose(np.linalg.inv(factor.T @ factor), expected[order], atol=1e-9)
    assert reference.mean.tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"a": 0.0}, 1.0), "mean must be a dict with the shapes"),
        ((np.zeros(3), 1.0), "mean must be a dict"),
        ((MEAN | {"a": np.nan}, 1.0), "mean has NaN"),
        ((MEAN, [1.0, 1.0]), r"precision must have a shape in .*, not \(2,\)"),
        ((MEAN, 0.0), "precision must be positive"),
        ((MEAN, -np.eye(3)), "positive definite"),
        ((MEAN, np.tri(3)), "symmetric"),
        ((MEAN, 1.0, np.ones((2, 2))), "jacobian must have a shape"),
    ],
)
def test_invalid_approximation_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        convert_approximation(pmi.GaussianApproximation(*arguments), LAYOUT)


@pytest.mark.parametrize(
    "step_class", mark_slow_except([pmi.PCN, pmi.HilbertHMC, pmi.AdaptiveMetropolis], [pmi.PCN])
)
def test_inaccurate_approximation_is_the_first_reference(model, step_class):
    step = step_class(reference=pmi.GaussianApproximation({"u": [1.3, 0.7]}, 3.0), model=model)
    assert step.chain.transition.initial_reference.mean.tolist() == [1.3, 0.7]
    result = pmi.sample(1000, step=step, model=model, **QUIET)
    assert_moments(result.posterior["u"], 1.0, 0.2)


def test_pilot_records_its_last_draws(model, tuning):
    log_density = model.compile_logp(mode="FAST_COMPILE")
    assert tuning.points["u"].shape == (30, 2)
    expected = [log_density({"u": u}) for u in tuning.points["u"]]
    np.testing.assert_allclose(tuning.log_densities, expected)


def test_tuning_from_other_data_gives_the_right_posterior(model, tuning):
    other = model.with_data(measured=[0.75, 0.75])
    step = pmi.PCN(tuning=tuning, model=other)
    result = pmi.sample(2000, step=step, model=other, **QUIET)
    assert result.posterior.attrs["tuning_steps"] == 50
    np.testing.assert_array_equal(
        step.chain.transition.reference.mean, tuning.state["transition"]["reference"]["mean"]
    )
    assert_moments(result.posterior["u"], 1.2, 0.2)


@pytest.mark.parametrize("level_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_delayed_acceptance_uses_the_kernels_tuning(model, tuning, level_count):
    fine = model.with_data(measured=[0.75, 0.75])
    kernel = pmi.PCN(tuning=tuning, model=fine)
    step = pmi.DelayedAcceptance(
        [model] * level_count, kernel=kernel, subchain=1, fine_probability=0.01, model=fine
    )
    result = pmi.sample(2000, step=step, model=fine, **QUIET)
    assert_moments(result.posterior["u"], 1.2, 0.2)
    assert {"beta", "n_coarse_evals"} <= set(result.sample_stats)
    assert step.chain.transition.fine_probability == 0.01


def test_tuned_step_resumes_from_a_checkpoint(model, tuning, tmp_path):
    def run(draws, **options):
        step = pmi.PCN(tuning=tuning, model=model)
        return pmi.sample(draws, step=step, model=model, **QUIET, **options).posterior["u"]

    run(10, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(run(20, checkpoint=tmp_path / "run"), run(20))


def test_misuse_is_rejected(model, tuning):
    with pytest.raises(ValueError, match=r"tuning is for PCN on .* but this step is RandomWalk"):
        pmi.RandomWalk(tuning=tuning, model=model)
    with pytest.raises(TypeError, match=r"tuning must be a result of pmi.run_pilot"):
        pmi.PCN(tuning=tuning.state, model=model)
    with pytest.raises(ValueError, match="each temperature needs its own"):
        pmi.ParallelTempering(kernel=pmi.PCN(tuning=tuning, model=model), model=model)
    with pytest.raises(TypeError, match="step must be an instance"):
        pmi.run_pilot(pmi.PCN)
    with pytest.raises(ValueError, match="tune must be"):
        pmi.run_pilot(pmi.PCN(model=model), 5)
