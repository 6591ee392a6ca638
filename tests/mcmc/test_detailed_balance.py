"""Each kernel's acceptance probability, against proposal densities that are written out here."""

from contextlib import nullcontext

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp

import pymc_inverse as pmi
from pymc_inverse.gaussian.reference import build_from_factor, build_reference, unwhiten
from pymc_inverse.mcmc.hilbert_hmc import run_hilbert_hmc
from pymc_inverse.mcmc.independence import run_independence
from pymc_inverse.mcmc.mode_jump import ProposalMixture, run_mode_jump, stack_references
from pymc_inverse.mcmc.pcn import TailMoveOptions, run_pcn
from pymc_inverse.mcmc.proposal_noise import TAIL_DEGREES
from pymc_inverse.mcmc.random_walk import compute_stage_acceptance, run_random_walk
from pymc_inverse.mcmc.scam import AxisTerms, run_scam
from pymc_inverse.mcmc.transport.triangular import (
    build_affine_map,
    create_tape,
    invert_map,
    stack_maps,
)
from pymc_inverse.model.block import Block
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.user_jumps import UserMaps
from pymc_inverse.model.user_proposal import UserProposal
from pymc_inverse.runtime.rng import get_stream
from pymc_inverse.runtime.target import CompiledFunction, evaluate_state
from tests.mcmc.curved import TRANSPORT, compute_jacobian, transform_white

MEAN = np.array([0.5, -1.0, 0.2])
ROOT = np.array([[1.0, 0.0, 0.0], [0.4, 0.8, 0.0], [-0.3, 0.2, 1.3]])
COV = ROOT @ ROOT.T
REFERENCE = build_from_factor(MEAN, ROOT)
NO_TAIL_MOVES = TailMoveOptions(0.0, np.empty((0, 3)), np.empty((0, 3)), 0.0)
normal_logpdf = stats.multivariate_normal.logpdf


def compute_log_target(x):
    return -0.5 * x @ x - 0.1 * (x[0] * x[1] - 1) ** 2 + np.sin(x[2])


def compute_gradient(x):
    coupling = -0.2 * (x[0] * x[1] - 1)
    return -x + np.array([coupling * x[1], coupling * x[0], np.cos(x[2])])


@pytest.fixture(scope="module")
def recording_problem():
    """The problem, and a list of the points at which it has been evaluated."""
    points = []
    solver = pmi.ForwardModel(
        lambda x: points.append(x) or compute_log_target(x),
        shape=(),
        vjp=lambda x, c: c * compute_gradient(x),
    )
    with pm.Model() as model:
        pm.Potential("density", solver(pm.Flat("x", shape=3)))
    return Problem(Block(model, model.free_RVs, "none", model.initial_point())), points


def check_balance(recording_problem, step, log_proposal, with_gradient=False):
    """Check ``acceptance = min(1, target(y) q(x | y) / (target(x) q(y | x)))`` at random x."""
    problem, points = recording_problem
    rng, acceptances = np.random.default_rng(0), []
    for x in rng.normal(size=(60, 3)):
        target = problem.get_target(with_gradient)
        state = evaluate_state(target, x)
        points.clear()
        acceptances.append(step(target, state, rng))
        [y] = points
        log_ratio = (
            compute_log_target(y) + log_proposal(y, x) - compute_log_target(x) - log_proposal(x, y)
        )
        np.testing.assert_allclose(
            acceptances[-1], np.exp(min(log_ratio, 0)), rtol=1e-10, atol=1e-14
        )
    assert sum(0.01 < acceptance < 0.99 for acceptance in acceptances) > 5


def build_pcn_log_proposal(beta):
    return lambda x, y: normal_logpdf(y, MEAN + np.sqrt(1 - beta**2) * (x - MEAN), beta**2 * COV)


@pytest.mark.parametrize("beta", [0.3, 1.0])
def test_pcn(recording_problem, beta):
    step = lambda target, state, rng: run_pcn(
        target, REFERENCE, state, beta, NO_TAIL_MOVES, 1, get_stream(rng)
    )[1]
    check_balance(recording_problem, step, build_pcn_log_proposal(beta))


@pytest.mark.parametrize("n_heavy", [2, 3])
def test_pcn_with_student_tails(recording_problem, n_heavy):
    beta, root = 0.6, unwhiten(REFERENCE, np.eye(3)).T

    def log_proposal(x, y):
        start, end = np.linalg.solve(root, np.transpose([x - MEAN, y - MEAN])).T
        noise, degrees = (end - np.sqrt(1 - beta**2) * start) / beta, TAIL_DEGREES + n_heavy
        shape = np.eye(n_heavy) * (TAIL_DEGREES + start[:n_heavy] @ start[:n_heavy]) / degrees
        heavy = stats.multivariate_t.logpdf(noise[:n_heavy], shape=shape, df=degrees)
        return heavy + stats.norm.logpdf(noise[n_heavy:]).sum()

    axes = np.eye(n_heavy % 3, 3)
    tails = TailMoveOptions(1.0, axes, unwhiten(REFERENCE, axes), 0.0)
    step = lambda target, state, rng: run_pcn(
        target, REFERENCE, state, beta, tails, 1, get_stream(rng)
    )[1]
    check_balance(recording_problem, step, log_proposal)


def test_one_percent_reference_error_is_detected(recording_problem):
    perturbed = build_from_factor(MEAN, 1.01 * ROOT)
    step = lambda target, state, rng: run_pcn(
        target, perturbed, state, 0.3, NO_TAIL_MOVES, 1, get_stream(rng)
    )[1]
    with pytest.raises(AssertionError):
        check_balance(recording_problem, step, build_pcn_log_proposal(0.3))


def test_random_walk(recording_problem):
    step = lambda target, state, rng: run_random_walk(
        target, REFERENCE, state, np.ones(1), 1, get_stream(rng)
    )[1]
    check_balance(recording_problem, step, lambda x, y: normal_logpdf(y, x, COV))


def test_scam(recording_problem):
    terms = AxisTerms(ROOT[1:2].copy(), np.empty((0, 0)))

    def step(target, state, rng):
        return run_scam(
            target, state, np.empty(0), terms, np.ones(1), 1, get_stream(rng)
        ).acceptance_sums[0]

    check_balance(recording_problem, step, lambda x, y: stats.norm.logpdf((y - x)[1] / ROOT[1, 1]))


def test_independence(recording_problem):
    proposal = UserProposal(recording_problem[0], pm.StudentT.dist(4, mu=MEAN, sigma=1.5))

    def step(target, state, rng):
        return run_independence(
            target, state, proposal.draw(rng, 1), proposal.get_log_density(), get_stream(rng)
        )[1]

    check_balance(recording_problem, step, lambda x, y: stats.t.logpdf(y, 4, MEAN, 1.5).sum())


def test_one_leapfrog_step_is_the_langevin_proposal(recording_problem):
    def log_proposal(x, y, angle=0.8):
        drift = COV @ compute_gradient(x) + x - MEAN
        center = MEAN + np.cos(angle) * (x - MEAN) + (1 - np.cos(angle)) * drift
        return normal_logpdf(y, center, np.sin(angle) ** 2 * COV)

    step = lambda target, state, rng: run_hilbert_hmc(
        target, REFERENCE, state, 0.8, (1.0, 1.0), 0.0, 1, get_stream(rng)
    )[1]
    check_balance(recording_problem, step, log_proposal, with_gradient=True)


def test_mode_jump_ratio_uses_the_mixture_density(recording_problem):
    modes = [REFERENCE, build_reference(-MEAN, np.array([0.7, 1.2, 0.9]))]
    roots = [unwhiten(mode, np.eye(3)).T for mode in modes]
    shift = np.array([1.0, 0.5, 0.0])
    images = [lambda x: x, lambda x: x + shift, lambda x: x - shift, lambda x: -x]
    maps = UserMaps(recording_problem[0], [{"x": shift}], [lambda point: {"x": -point["x"]}])
    rng = np.random.default_rng(1)
    weights = rng.dirichlet(np.ones(12), size=2).reshape(2, 6, 2)
    betas = rng.uniform(0.3, 1, size=(2, 6, 2))
    mixture = ProposalMixture(*stack_references(modes), weights, betas, maps.get_function())

    def assign_mode(x):
        return np.argmax(
            [normal_logpdf(x, m.mean, s @ s.T) for m, s in zip(modes, roots, strict=True)]
        )

    def log_proposal(x, y):
        k, parts = assign_mode(x), []
        white = np.linalg.solve(roots[k], x - modes[k].mean)
        for (move, scale), beta in np.ndenumerate(betas[k]):
            if move < 2:
                j = (k + move) % 2
                center = modes[j].mean + np.sqrt(1 - beta**2) * roots[j] @ white
            else:
                center = images[move - 2](x)
                j = assign_mode(center)
            cov = beta**2 * roots[j] @ roots[j].T
            parts.append(np.log(weights[k, move, scale]) + normal_logpdf(y, center, cov))
        return logsumexp(parts)

    step = lambda target, state, rng: run_mode_jump(
        target, mixture, state, 0.0, 1, get_stream(rng)
    )[1]
    check_balance(recording_problem, step, log_proposal)


@pytest.mark.parametrize("has_jacobian_error", [False, True])
def test_mode_jump_with_transport_maps(recording_problem, has_jacobian_error):
    """Mode 0 has the nonlinear map, and mode 1 has the affine map of a diagonal Gaussian."""
    scale, rng = np.array([0.7, 1.2, 0.9]), np.random.default_rng(1)
    gaussian = build_reference(-MEAN, scale)
    transports, log_determinants = stack_maps([TRANSPORT, build_affine_map(gaussian)])
    weights = rng.dirichlet(np.ones(6), size=2).reshape(2, 3, 2)
    betas = rng.uniform(0.3, 1, size=(2, 3, 2))
    modes, _ = stack_references([gaussian, gaussian])
    log_determinants[0] += 0.01 * has_jacobian_error
    mixture = ProposalMixture(modes, log_determinants, weights, betas, CompiledFunction(0, 0))
    mixture = mixture._replace(transports=transports)

    def whiten(x):
        """Return w and the log Jacobian in each mode."""
        invert_map(TRANSPORT, x, white := np.empty(3), create_tape(TRANSPORT))
        np.testing.assert_allclose(transform_white(white), x, atol=1e-12)
        log_jacobians = np.linalg.slogdet(compute_jacobian(white))[1], np.log(scale).sum()
        return np.array([white, (x + MEAN) / scale]), np.array(log_jacobians)

    def log_proposal(x, y):
        (start, start_log_jacobians), (end, end_log_jacobians), parts = whiten(x), whiten(y), []
        k = np.argmax(stats.norm.logpdf(start).sum(axis=1) - start_log_jacobians)
        for (move, scale_index), beta in np.ndenumerate(betas[k]):
            j, contraction = (k + move) % 2, np.sqrt(1 - beta**2) if move < 2 else 1
            log_density = stats.norm.logpdf(end[j], contraction * start[k], beta).sum()
            parts.append(np.log(weights[k, move, scale_index]) + log_density - end_log_jacobians[j])
        return logsumexp(parts)

    step = lambda target, state, rng: run_mode_jump(
        target, mixture, state, 0.0, 1, get_stream(rng)
    )[1]
    with pytest.raises(AssertionError) if has_jacobian_error else nullcontext():
        check_balance(recording_problem, step, log_proposal)


@pytest.mark.parametrize("n_stages", [2, 3, 5])
def test_delayed_rejection_paths_balance(n_stages):
    scales = np.array([2.0, 1.0, 1.5, 0.5, 0.3])[:n_stages]

    def compute_path_density(path):
        """The density of starting at path[0], rejecting those between and accepting the last."""
        log_densities = np.array([compute_log_target(x) for x in path])
        distances = ((path[:, None] - path) ** 2).sum(axis=-1)
        table, density = np.zeros_like(distances), np.exp(log_densities[0])
        for stage in range(1, len(path)):
            acceptance = compute_stage_acceptance(stage, log_densities, distances, scales, table)
            density *= stats.norm.pdf(path[stage], path[0], scales[stage - 1]).prod()
            density *= acceptance if stage == n_stages else 1 - acceptance
        return density

    paths = np.random.default_rng(2).normal(size=(400, n_stages + 1, 3))
    forward, backward = np.array(
        [(compute_path_density(path), compute_path_density(path[::-1])) for path in paths]
    ).T
    assert np.count_nonzero(forward) > 10
    np.testing.assert_allclose(forward, backward, rtol=1e-10)
