"""`EmulatedHMC` is exact whatever its emulator, and saves solves where that is good."""

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_inverse as pmi
from pymc_inverse.mcmc import emulator
from pymc_inverse.runtime.evaluation import evaluate_log_densities
from tests.mcmc import test_invariance as invariance
from tests.support import assert_mean, assert_moments, build_black_box_model, sample_step

slow = pytest.mark.slow
GRID = np.stack(np.meshgrid(*[np.linspace(-5, 5, 801)] * 2), axis=-1).reshape(-1, 2)
DATA, NOISE = np.array([0.4, 0.3]), 0.1


def solve_plateau(u):
    """Either unknown alone can explain the data, so the posterior has two long ridges."""
    return np.stack([np.logaddexp(u[..., 0], u[..., 1]), 0.1 * u[..., 0]], axis=-1)


SOLVERS = {
    "curved": solve_plateau,
    "rough": lambda u: 0.2 * u + 0.1 * np.sin(40 * u),
    "steps": lambda u: np.round(3 * u) / 6,
    "constant": np.zeros_like,
    "fails on half": lambda u: np.where(u[..., :1] < u[..., 1:], solve_plateau(u), np.nan),
}


def build_model(solver):
    with pm.Model() as model:
        forward = pmi.ForwardModel(solver, (2,))
        pm.Normal("y", forward(pm.Normal("u", shape=2)), NOISE, observed=DATA)
    return model


def assert_posterior(draws, solver):
    log_densities = stats.norm.logpdf(solver(GRID), DATA, NOISE).sum(1) + stats.norm.logpdf(
        GRID
    ).sum(1)
    weights = special.softmax(np.nan_to_num(log_densities, nan=-np.inf))
    mean = weights @ GRID
    assert_moments(draws, mean, weights @ (GRID - mean) ** 2)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "curved")) for name in SOLVERS]
)
def test_any_solver_gives_its_posterior(name):
    with build_model(SOLVERS[name]):
        idata = sample_step(pmi.EmulatedHMC())
    assert_posterior(idata.posterior["u"], SOLVERS[name])
    assert bool(idata.sample_stats["n_failed"].any()) == (name == "fails on half")
    if name == "curved":
        assert idata.sample_stats["n_evals"].mean() < 5


@slow
def test_tuned_step_is_invariant():
    with pm.Model():
        u, s = pm.MvNormal("u", invariance.MEAN, invariance.COV), pm.Gamma("s", 3, 2)
        pm.Normal("y", pmi.ForwardModel(invariance.predict_data, 2)(u, s), invariance.NOISE)
        step = pmi.EmulatedHMC(["u", "s"], thin=6)
    assert invariance.compute_min_p_value(step) > invariance.SIGNIFICANCE_LEVEL


@slow
@pytest.mark.parametrize("seed", range(3))
def test_emulator_preserves_tail_mass(seed):
    x = (np.arange(64) + 0.5) / 64
    basis = np.cos(np.pi * np.arange(8) * x[:, None]) / (1 + (np.arange(8) / 2) ** 2)

    def solve_pressure(u, library=np):
        resistance = library.exp(-(basis @ u))
        unweighted, weighted = library.cumsum(resistance), library.cumsum(4 * x * resistance)
        return (((64 + weighted[-1]) / unweighted[-1] * unweighted - weighted) / 64)[3:-1:4]

    rng = np.random.default_rng(1)
    data = solve_pressure(rng.normal(size=8)) + rng.normal(0, 0.02, 15)
    with pm.Model():
        pm.Normal("y", solve_pressure(pm.Normal("u", shape=8), pm.math), 0.02, observed=data)
        truth = (
            sample_step(pmi.HilbertHMC(target_accept=0.95), 3000)
            .posterior["u"]
            .values.reshape(-1, 8)
        )
    with pm.Model():
        pm.Normal(
            "y", pmi.ForwardModel(solve_pressure, 15)(pm.Normal("u", shape=8)), 0.02, observed=data
        )
        step = pmi.EmulatedHMC()
        sample_step(step, 1, chains=1, random_seed=seed)
    chain = step.chain.transition
    excess = evaluate_log_densities(chain.target, truth) - evaluate_log_densities(
        chain.subchain.transition.target, truth
    )
    # Without active learning, the emulator far underestimates the density at 3 to 8% of the draws.
    assert np.mean(excess - np.median(excess) > 3) < 0.005


@slow
def test_chained_solvers_with_extra_input_and_unused_nan():
    first = pmi.ForwardModel(np.exp, ())
    second = pmi.ForwardModel(lambda a, b: np.array([np.log(a + np.exp(b)), np.nan]), 2)
    with pm.Model():
        u = pm.Normal("u", shape=2)
        fit = pm.math.stack([second(first(u[0]), u[1])[0], 0.1 * u[0]])
        pm.Normal("y", fit, NOISE, observed=DATA)
        idata = sample_step(pmi.EmulatedHMC())
    assert_posterior(idata.posterior["u"], solve_plateau)
    assert idata.sample_stats["accepted"].mean() > 0.7


@slow
def test_solver_that_returns_a_log_density():
    with build_black_box_model(lambda x: np.sum(2 * x - np.exp(x)), 3):
        draws = sample_step(pmi.EmulatedHMC()).posterior["x"]
    assert_moments(draws, special.digamma(2), special.polygamma(1, 2))


@slow
def test_context_variable_as_solver_input():
    with pm.Model():
        s, u = pm.Normal("s"), pm.Normal("u")
        pm.Normal("y", pmi.ForwardModel(np.add, ())(s, u), 1, observed=3.0)
        result = sample_step([pmi.EmulatedHMC([u]), pm.Metropolis([s])], 2000).posterior
    assert_moments(result["u"], 1, 2 / 3)
    assert_mean((result["u"] - 1) * (result["s"] - 1), -1 / 3)


@slow
def test_reparameterized_field_tracks_context_changes():
    """The emulator also gives negative rates here, at which the chain must still move."""
    with pm.Model() as model:
        u, a, k = pm.Normal("u", 0.3, 1, shape=8), pm.Normal("a"), pm.Bernoulli("k", 0.5)
        rates = pmi.ForwardModel(lambda u: u**2 + 0.01, 8)(u) * pm.math.exp(0.3 * a)
        pm.Poisson("y", rates, observed=[1, 0, 2, 1, 0, 1, 3, 1])
        pm.Normal("w", a + 2 * k, 1, observed=1.0)
        step = pmi.EmulatedHMC([u, a], thin=1)
    step.setup_chain(np.random.default_rng(1), 60, 200)
    point, log_density = model.initial_point(0), model.compile_logp()
    for draw in range(260):
        if draw == 60:
            step.stop_tuning()
            step.chain.transition.fine_probability = 0.7
        point, [result] = step.step(point | {"k": np.array(draw % 2)})
        assert result["model_logp"] == pytest.approx(log_density(point))


@slow
def test_pickling_and_forking_preserve_draws():
    with build_model(solve_plateau) as model:
        step = pmi.EmulatedHMC()
        one, two = (sample_step(step, draws=20, tune=60, cores=n).posterior["u"] for n in (1, 2))
    np.testing.assert_array_equal(one, two)
    step.setup_chain(np.random.default_rng(0), 80, 0)
    point = model.initial_point()
    for _ in range(25):
        point, _ = step.step(point)
    copy, other = cloudpickle.loads(cloudpickle.dumps(step)), point
    for _ in range(70):
        (point, _), (other, _) = step.step(point), copy.step(other)
    np.testing.assert_array_equal(point["u"], other["u"])


def evaluate_emulator(fit, x):
    squares = ((fit.project_inputs(x)[:, None] - fit.knots) ** 2).sum(axis=-1)
    linear = np.expm1(fit.rate * (x - fit.center)) / fit.rate @ fit.jacobian.T
    return fit.offset + linear + np.sqrt(emulator.SQUARED_WIDTH + squares) @ fit.weights.T


def fit_solver(solver, x, rng):
    steps = 1e-6 * np.diag(x.std(axis=0))
    jacobians = [emulator.estimate_jacobian(steps, solver(at + steps) - solver(at)) for at in x[:4]]
    return emulator.fit_emulator(x, solver(x), np.ones(len(x)), np.array(jacobians), x[:4], rng)


def test_fit_does_not_depend_on_units():
    rng, units = np.random.default_rng(0), np.array([1e-8, 1e12])
    x, new = rng.normal(size=(2, 300, 2))
    fit = fit_solver(lambda x: solve_plateau(x / units) * units, x * units, rng)
    assert np.abs(evaluate_emulator(fit, new * units) / units - solve_plateau(new)).mean() < 0.01


def test_pointwise_exponential_of_many_inputs_is_matched():
    rng = np.random.default_rng(0)
    matrix, (x, new) = rng.uniform(size=(200, 5)), rng.normal(size=(2, 300, 200))
    fit = fit_solver(lambda x: np.exp(-0.7 * x) @ matrix, x, rng)
    np.testing.assert_allclose(evaluate_emulator(fit, new), np.exp(-0.7 * new) @ matrix, rtol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_parabola_is_fitted_without_spurious_rate(seed):
    rng, solver = np.random.default_rng(seed), lambda x: x[..., 1:] - x[..., :1] ** 2
    x, new = rng.normal(size=(2, 300, 2))
    assert np.abs(evaluate_emulator(fit_solver(solver, x, rng), new) - solver(new)).mean() < 0.01


def test_unsupported_models_are_rejected():
    with pm.Model(), pytest.raises(ValueError, match="no black box"):
        pmi.EmulatedHMC(pm.Normal("u"))
    with pm.Model(), pytest.raises(ValueError, match="at most 4,096 unknowns"):
        pm.Normal("y", pmi.ForwardModel(np.sum, ())(pm.Normal("u", shape=5000)), observed=0.0)
        pmi.EmulatedHMC()
