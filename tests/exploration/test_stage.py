"""The exploration stage: its components, solve limit, progress display and checkpoint."""

import time

import numpy as np
import pymc as pm
import pytest
from scipy import optimize

import pymc_inverse as pmi
from pymc_inverse.exploration.stage import ExplorationOptions, explore_posterior
from pymc_inverse.gaussian.mixture import Mixture
from pymc_inverse.gaussian.reference import build_reference, draw_samples
from pymc_inverse.mcmc.adaptation.initialization import jitter_position
from pymc_inverse.mcmc.defensive import DefensiveProposals
from pymc_inverse.optimize.multistart import BatchOptimizer
from pymc_inverse.optimize.nonlinearity import find_functionals
from pymc_inverse.runtime.target import evaluate_state
from pymc_inverse.runtime.window import Window
from pymc_inverse.sampling import method_selection
from pymc_inverse.sampling.checkpoint import journal
from pymc_inverse.sampling.full_problem import initialize_problem
from tests.exploration import cases
from tests.support import assert_mean, mark_slow_except

QUIET = {"cores": 1, "quiet": True, "random_seed": 0}


def run_exploration(model, options=None):
    rng = np.random.default_rng(0)
    problem, start = initialize_problem(model, None, rng)
    starts = [jitter_position(problem, problem.get_target(problem.has_gradient), start, rng)]
    return explore_posterior(problem, starts, rng, options), problem


def build_counted_model(solves, fail_at=np.inf, negative_gain=1.0):
    def solve(u):
        solves.append(u.tobytes())
        if len(solves) >= fail_at:
            raise KeyboardInterrupt
        return u**2 * (negative_gain if u < -0.3 else 1)

    with pm.Model() as model:
        pm.Normal("y", pmi.ForwardModel(solve, ())(pm.Normal("u", 0.3, 1)), 0.05, observed=1.0)
    return model


def test_batch_optimizer_solves_rosenbrock_from_every_start():
    def evaluate(points):
        return -optimize.rosen(points.T), -optimize.rosen_der(points.T).T

    optimizer = BatchOptimizer(evaluate, np.copy, np.random.default_rng(0).normal(size=(50, 2)))
    for _ in range(100):
        optimizer.take_step()
    assert optimizer.has_converged.all()
    np.testing.assert_allclose(optimizer.points, 1, atol=1e-3)


def test_window_has_its_edges_in_the_widest_gap():
    window = Window.enclose(np.array([1]), np.array([[9.0, 3.0], [9.0, -3.0 + 4 * np.pi]]))
    np.testing.assert_allclose(np.abs(window.centers), np.pi)
    wrapped = window.wrap(np.array([[9.0, 3.0], [9.0, -3.0]]))
    assert window.contains(wrapped).all()
    np.testing.assert_allclose(np.ptp(wrapped, axis=0), [0, 2 * np.pi - 6])


@pytest.mark.parametrize("is_black_box", mark_slow_except([False, True], quick=[]))
def test_one_nonlinear_direction_is_found_among_many(is_black_box):
    rng = np.random.default_rng(0)
    problem, start = initialize_problem(cases.build_high_dimensional(is_black_box)[0], None, rng)
    actual = find_functionals(problem.get_objective(), problem.domain, start, not is_black_box, rng)
    np.testing.assert_allclose(np.abs(actual), np.eye(1, 33), atol=1e-5)


@pytest.mark.parametrize("is_black_box", mark_slow_except([False, True], quick=[False]))
def test_ring_counts_as_one_mode(is_black_box):
    exploration, _ = run_exploration(cases.build_ring(is_black_box)[0])
    assert exploration.maximum_count == 1
    # The far half of the ring has no maximum. By quadrature over the angle, this is its mass.
    angles = np.linspace(-np.pi, np.pi, 1000, endpoint=False)
    expected = cases.compute_expectation(np.cos(angles), np.cos(angles) < 0)
    rng, (references, masses, _) = np.random.default_rng(0), exploration.mixture
    actual = masses @ [
        np.mean(draw_samples(reference, rng, 500)[:, 0] < -0.5) for reference in references
    ]
    assert expected / 2 < actual < 2 * expected


@pytest.mark.parametrize("max_solves", [5, 100, 1500])
def test_max_solves_is_respected(max_solves):
    solves = []
    exploration, problem = run_exploration(
        build_counted_model(solves), ExplorationOptions(max_solves=max_solves)
    )
    assert problem.evaluator.solve_count <= max_solves
    assert len(solves) <= max_solves + 8  # selecting the start precedes exploration
    assert max_solves < 1000 or (exploration.is_complete and len(exploration.modes) == 2)


def test_defensive_proposals_leave_the_posterior_invariant():
    model = pmi.problems.two_modes(size=2)
    with model:
        transition = pmi.PCN().chain.transition
    exploration, _ = run_exploration(model)
    # The mixture has the wrong masses, means and sds.
    references = [build_reference(np.full(2, center), np.full(2, 0.3)) for center in (-0.5, 0.2)]
    mixture = Mixture(references, np.array([0.95, 0.05]), transition.posterior.prior)
    proposals, rng = DefensiveProposals(), np.random.default_rng(0)
    proposals.configure(exploration._replace(mixture=mixture))
    proposals.rate, sums = 1.0, []
    state = evaluate_state(transition.target, np.zeros(2))
    for _ in range(3000):
        state = proposals.advance(transition, state, rng)
        sums.append(3 * state.position.sum())
    assert_mean(np.array([sums]) < 0, 0.3)
    assert_mean(np.array([sums]), 0.3 * -4 + 0.7 * 2)


@pytest.mark.slow
def test_defensive_proposals_reach_a_mode_that_exploration_underweights(monkeypatch):
    def explore_with_wrong_masses(*arguments):
        actual = explore_posterior(*arguments)
        masses = np.where(actual.mixture.masses == actual.mixture.masses.max(), 1 - 1e-6, 1e-6)
        mixture = actual.mixture._replace(masses=masses)
        return actual._replace(modes=actual.modes[:1], maximum_count=1, mixture=mixture)

    monkeypatch.setattr(method_selection, "explore_posterior", explore_with_wrong_masses)
    result = pmi.sample(5000, model=pmi.problems.two_modes(size=3), **QUIET)
    assert not result.posterior.attrs["method"].startswith("ModeJump")
    assert_mean(result.posterior["u"].sum("u_dim_0") < 0, 0.3, min_ess=30)


@pytest.mark.parametrize(
    "case",
    mark_slow_except(
        [
            cases.build_plateau,
            cases.build_scalar_and_vector,
            cases.build_gain_times_field,
            cases.build_high_dimensional,
            cases.build_integer_order,
        ],
        quick=[cases.build_plateau],
    ),
)
def test_diagnose_detects_unvisited_mass(case):
    model, compute_statistic, _ = case()
    result = pmi.sample(model=model, **QUIET)
    assert pmi.diagnose(result, model=model)["status"].sel(check="modes") == "ok"
    # Keeping the draws on one side leaves chains that agree, and that mix well.
    is_kept = np.asarray(compute_statistic(result.posterior)).reshape(4, 1000, -1)[..., 0] == 0
    draws = result.posterior.to_dataset().stack(sample=("chain", "draw"))
    draws = draws.isel(sample=np.flatnonzero(is_kept)[:400]).transpose("sample", ...)
    partial = result.posterior.to_dataset().isel(draw=slice(100))
    for name, values in draws.items():
        partial[name] = partial[name].copy(data=values.values.reshape(partial[name].shape))
    result["posterior"] = partial
    report = pmi.diagnose(result.drop_nodes("sample_stats"), model=model)
    assert report["status"].sel(check="modes") == "problem"
    assert "no chain visited" in report["finding"].sel(check="modes").item()


def test_progress_shows_each_stage_and_the_solves(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    solves = []

    def solve(u):
        solves.append(u)
        if len(solves) == 200:
            raise KeyboardInterrupt
        time.sleep(0.005)
        return u**2

    with pm.Model(), pytest.raises(KeyboardInterrupt):
        pm.Normal("y", pmi.ForwardModel(solve, ())(pm.Normal("u", 0.3, 1)), 0.05, observed=1.0)
        pmi.sample()
    lines = [line for line in capsys.readouterr().out.split("\r") if " solves" in line]
    assert "Searching for modes: " in lines[-1]
    assert len({line.rsplit(": ", 1)[1] for line in lines}) >= 3


def test_checkpoint_reuses_solves_of_interrupted_exploration(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MIN_SECONDS", 0.0)  # as if the solver were slow
    options, uninterrupted, first, second = QUIET | {"draws": 20, "chains": 2}, [], [], []
    expected = pmi.sample(
        model=build_counted_model(uninterrupted), checkpoint=tmp_path / "a", **options
    )
    with pytest.raises(KeyboardInterrupt):
        pmi.sample(model=build_counted_model(first, 4000), checkpoint=tmp_path / "b", **options)
    actual = pmi.sample(model=build_counted_model(second), checkpoint=tmp_path / "b", **options)
    np.testing.assert_array_equal(actual.posterior["u"], expected.posterior["u"])
    # Only the chunk that was interrupted is solved again.
    assert len(uninterrupted) - len(second) > 3000
    assert not list((tmp_path / "b").glob("solves-*"))


@pytest.mark.slow
def test_stored_solves_of_another_solver_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MIN_SECONDS", 0.0)
    with pytest.raises(KeyboardInterrupt):
        pmi.sample(model=build_counted_model([], 4000), checkpoint=tmp_path, **QUIET)
    model = build_counted_model([], negative_gain=4.0)  # as before at the start
    draws = pmi.sample(model=model, checkpoint=tmp_path, **QUIET).posterior["u"]
    grid = np.linspace(-3, 3, 60_000)
    residuals = grid**2 * np.where(grid < -0.3, 4, 1) - 1
    log_density = -((residuals / 0.05) ** 2) / 2 - (grid - 0.3) ** 2 / 2
    assert_mean(draws < 0, cases.compute_expectation(log_density, grid < 0))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_solve": 10}, "unexpected keyword argument 'max_solve'"),
        ({"randomseed": 1}, "Did you mean 'random_seed'"),
        ({"checkpoint": "unused", "callback": print}, r"does not take \['callback'\]"),
    ],
)
def test_unknown_keyword_raises_before_any_solve(keywords, message):
    solves = []
    with pytest.raises(TypeError, match=message):
        pmi.sample(model=build_counted_model(solves), **keywords)
    assert not solves
