"""The NUTS kernel: its macro step is reversible, and it maps exact draws to exact draws."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_inverse.gaussian.reference import build_from_factor, build_reference
from pymc_inverse.mcmc.hmc_variants import nuts
from pymc_inverse.mcmc.transport.triangular import NO_MAP
from pymc_inverse.model.block import Block
from pymc_inverse.model.posterior import Problem
from pymc_inverse.runtime.rng import get_stream
from pymc_inverse.runtime.target import evaluate_state
from tests.mcmc.curved import TRANSPORT, compute_jacobian, transform_white

REFERENCE = build_from_factor(np.ones(3), np.array([[2.0, 0, 0], [0.4, 0.8, 0], [-0.3, 0.2, 1.3]]))
DRAW_COUNT = 4000
SIGNIFICANCE_LEVEL = 1e-5
# The rough log density falls by `JUMP_SIZE` where x[0] > `JUMP`, and is -inf where x[0] > `BOUND`.
JUMP, BOUND, JUMP_SIZE = 0.5, 3.0, 2.0

parametrize_coordinates = pytest.mark.parametrize(
    "transport", [NO_MAP, TRANSPORT], ids=["reference", "map"]
)


@pytest.fixture(scope="module")
def problem():
    """A funnel with v ~ N(0, 2²). If "is_rough" is 1, its density has a jump and a bound."""
    with pm.Model() as model:
        x, is_rough = pm.Flat("x", shape=3), pm.Flat("is_rough")
        pm.Potential("v", pm.logp(pm.Normal.dist(0, 2), x[0]))
        pm.Potential("rest", pm.logp(pm.Normal.dist(0, pm.math.exp(x[0] / 2)), x[1:]).sum())
        penalty = pm.math.switch(x[0] > BOUND, -np.inf, -JUMP_SIZE * (x[0] > JUMP))
        pm.Potential("penalty", pm.math.switch(is_rough, penalty, 0.0))
    return Problem(Block(model, [x], "none", model.initial_point()))


def get_target(problem, is_rough=False):
    problem.context_values = np.array([float(is_rough)])
    return problem.get_target(True)


def draw_exact(rng, count, is_rough=False):
    v = 2 * rng.normal(size=3 * count)
    if is_rough:
        v = v[(v < BOUND) & (rng.random(len(v)) < np.exp(-JUMP_SIZE * (v > JUMP)))]
    return np.column_stack([v, np.exp(v / 2)[:, None] * rng.normal(size=(len(v), 2))])[:count]


def compute_statistics(x):
    white = x[:, 1:] * np.exp(-x[:, :1] / 2)
    return [x[:, 0], *white.T, (white**2).sum(axis=1)]


def compute_min_p_value(step, is_rough=False):
    rng = np.random.default_rng(0)
    starts = draw_exact(rng, DRAW_COUNT, is_rough)
    ends = np.array([step(x, rng) for x in starts])
    assert np.mean(ends != starts) > 0.9
    expected = compute_statistics(draw_exact(rng, 100_000, is_rough))
    pairs = zip(compute_statistics(ends), expected, strict=True)
    return min(stats.ks_2samp(*pair).pvalue for pair in pairs)


@parametrize_coordinates
def test_macro_step_is_reversible(problem, transport):
    target, rng = get_target(problem), np.random.default_rng(0)
    parameters = nuts.NUTSParameters(REFERENCE, transport, 0.6, 0.5)
    workspace, divided_count, outcomes = nuts.create_workspace(parameters, 3), 0, []
    for x in draw_exact(rng, 300):
        point = nuts.build_phase_point(parameters, evaluate_state(target, x), workspace.tape)
        point.vectors[nuts.VELOCITY] = rng.normal(size=3)
        start, count = point.vectors.copy(), target.counts[0]
        outcomes.append(nuts.take_macro_step(parameters, target, point, 0.6, workspace)[0])
        if outcomes[-1] == nuts.VALID:
            divided_count += target.counts[0] > count + 1
            assert nuts.take_macro_step(parameters, target, point, -0.6, workspace)[0] == nuts.VALID
        np.testing.assert_allclose(point.vectors, start, rtol=1e-9, atol=1e-9)
    assert divided_count > 20
    assert outcomes.count(nuts.IRREVERSIBLE) > 5


def test_undivided_step_is_a_leapfrog_step_in_the_coordinates_of_the_map(problem):
    target, rng, angle = get_target(problem), np.random.default_rng(0), 0.3
    parameters = nuts.NUTSParameters(REFERENCE, TRANSPORT, angle, np.inf)
    workspace = nuts.create_workspace(parameters, 3)

    def compute_log_density(w):
        v, *rest = transform_white(w)
        log_target = stats.norm.logpdf(v, 0, 2) + stats.norm.logpdf(rest, 0, np.exp(v / 2)).sum()
        return log_target + np.linalg.slogdet(compute_jacobian(w))[1]

    for white, velocity in rng.normal(size=(20, 2, 3)):
        state = evaluate_state(target, transform_white(white))
        point = nuts.build_phase_point(parameters, state, workspace.tape)
        point.vectors[nuts.VELOCITY] = velocity
        kicked = velocity + np.tan(angle / 2) * point.vectors[nuts.FORCE]
        _, acceptance = nuts.take_macro_step(parameters, target, point, angle, workspace)
        end, end_velocity = white + np.sin(angle) * kicked, point.vectors[nuts.VELOCITY]
        np.testing.assert_allclose(point.vectors[nuts.POSITION], transform_white(end), rtol=1e-10)
        change = (end_velocity @ end_velocity - velocity @ velocity) / 2
        change -= compute_log_density(end) - compute_log_density(white)
        assert acceptance == pytest.approx(np.exp(-abs(change)), abs=1e-10)


@parametrize_coordinates
@pytest.mark.parametrize("is_rough", [False, True], ids=["smooth", "jump-and-bound"])
def test_kernel_is_invariant(problem, transport, is_rough):
    target = get_target(problem, is_rough)
    parameters = nuts.NUTSParameters(REFERENCE, transport, 0.6, 1.5)

    def step(x, rng):
        state = evaluate_state(target, x)
        nuts.run_nuts(parameters, target, state, 3 if is_rough else 20, get_stream(rng))
        np.testing.assert_array_equal(state.values, evaluate_state(target, state.position).values)
        return state.position

    assert compute_min_p_value(step, is_rough) > SIGNIFICANCE_LEVEL


def test_kernel_crosses_a_discontinuity_above_the_energy_range(problem):
    target, rng = get_target(problem, is_rough=True), np.random.default_rng(0)
    parameters = nuts.NUTSParameters(REFERENCE, NO_MAP, 0.6, JUMP_SIZE / 2)
    state, sides = evaluate_state(target, np.zeros(3)), []
    for _ in range(500):
        assert not nuts.run_nuts(parameters, target, state, 1, get_stream(rng)).n_divergences
        sides.append(state.position[0] > JUMP)
    assert np.count_nonzero(np.diff(sides)) > 10


@pytest.mark.slow
def test_dropped_reversibility_check_is_detected(problem):
    """A macro step is an exact Metropolis proposal only if irreversible ones are rejected."""
    target = get_target(problem)
    parameters = nuts.NUTSParameters(
        build_reference(np.zeros(3), np.full(3, 2.0)), NO_MAP, 1.0, 1.5
    )
    workspace = nuts.create_workspace(parameters, 3)

    def build_step(accepted_outcomes):
        def step(x, rng):
            for _ in range(20):
                state = evaluate_state(target, x)
                point = nuts.build_phase_point(parameters, state, workspace.tape)
                velocity = point.vectors[nuts.VELOCITY] = rng.normal(size=3)
                outcome, _ = nuts.take_macro_step(parameters, target, point, 1.0, workspace)
                vectors, values = workspace.forward
                kinetic_change = (
                    vectors[nuts.VELOCITY] @ vectors[nuts.VELOCITY] - velocity @ velocity
                )
                log_ratio = values[0] - state.log_density - kinetic_change / 2
                if outcome in accepted_outcomes and -rng.standard_exponential() < log_ratio:
                    x = vectors[nuts.POSITION].copy()
            return x

        return step

    assert compute_min_p_value(build_step([nuts.VALID])) > SIGNIFICANCE_LEVEL
    assert compute_min_p_value(build_step([nuts.VALID, nuts.IRREVERSIBLE])) < SIGNIFICANCE_LEVEL
