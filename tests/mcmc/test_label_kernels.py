"""The sweeps and jumps of LabelGibbs, on vectors that are observed nearly up to their sign."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import block_diag
from scipy.special import logsumexp

from pymc_inverse.gaussian.vecchia import Vecchia, nearest_parents
from pymc_inverse.mcmc.label_gibbs.field import SiteLikelihood, smooth_mixtures
from pymc_inverse.mcmc.label_gibbs.patch_jump import jump_patch, propose_patch
from pymc_inverse.mcmc.label_gibbs.region_jump import RegionModes, jump_region
from pymc_inverse.mcmc.label_gibbs.region_search import search_region_modes
from pymc_inverse.mcmc.label_gibbs.site_mixtures import find_ambiguities
from pymc_inverse.mcmc.label_gibbs.sweeps import overrelax_sites, random_walk_sites, resample_labels
from pymc_inverse.mcmc.label_gibbs.transition import LabelGibbsTransition
from tests.support import assert_mean

POINTS = np.array([[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1.3]])
SIZE, NOISE, REPLICATES = len(POINTS), 0.5, 2000
ALL_SITES, PATCH, INNER_PATCH, NO_SITES = (
    np.arange(SIZE),
    np.array([0, 1, 3, 5]),
    np.array([1, 3]),
    np.arange(0),
)


def compute_covariance(sites):
    distance = np.linalg.norm(POINTS[sites][:, None] - POINTS[sites][:, :, None], axis=-1)
    return np.kron(np.exp(-distance / 2), [[1.5, 0.5], [0.5, 1.0]])


VECCHIA = Vecchia.build(0.3 * POINTS - 0.2, nearest_parents(POINTS, 2, 5), compute_covariance)
PRECISION = (VECCHIA.whitener.T @ VECCHIA.whitener).toarray()
PRIOR = stats.multivariate_normal(VECCHIA.mean.ravel(), np.linalg.inv(PRECISION))


def predict_data(x, y):
    return x * x - y * y + 0.3 * x, 2 * x * y


def evaluate_site(data, shared, x, y):
    misfit = (data[0] - x * x + y * y - 0.3 * x) ** 2 + (data[1] - 2 * x * y) ** 2
    return -misfit / shared[0] ** 2 / 2


def compute_log_likelihood(fields, data):
    misfits = np.stack(predict_data(fields[..., 0], fields[..., 1]), axis=-1) - data
    return -(misfits**2).sum(axis=(-2, -1)) / NOISE**2 / 2


def evaluate_components(mixtures, values):
    log_amplitude, x, y, xx, xy, yy = np.moveaxis(mixtures, -1, 0)
    dx, dy = values[:, :1] - x, values[:, 1:] - y
    return log_amplitude - (xx * dx**2 + 2 * xy * dx * dy + yy * dy**2) / 2


def compute_log_weights(mixtures, values):
    terms = evaluate_components(mixtures, values)
    return terms - logsumexp(terms, axis=1, keepdims=True)


def condition_on_labels(components, patch, values):
    """Return the mean and precision of a patch given its labels and the other sites."""
    indices = (2 * patch[:, None] + [0, 1]).ravel()
    departures = (values - VECCHIA.mean).ravel()
    departures[indices] = 0
    site_precision = block_diag(*components[:, [[3, 4], [4, 5]]])
    prior = PRECISION[np.ix_(indices, indices)]
    information = prior @ VECCHIA.mean[patch].ravel() - (PRECISION @ departures)[indices]
    return np.linalg.solve(
        prior + site_precision, information + site_precision @ components[:, 1:3].ravel()
    ), prior + site_precision


@pytest.fixture(scope="module")
def joint():
    """Fields and data from the model, and crude mixtures, which make the corrections matter."""
    rng = np.random.default_rng(0)
    fields = VECCHIA.draw(rng, REPLICATES)
    data = np.stack(predict_data(fields[..., 0], fields[..., 1]), -1) + rng.normal(
        0, NOISE, fields.shape
    )
    likelihood = SiteLikelihood(evaluate_site, data.reshape(-1, 2), np.array([NOISE]), 10.0)
    mixtures = smooth_mixtures(find_ambiguities(likelihood).mixtures, 0.03)
    mixtures[..., 0] += mixtures[..., 1] / 2
    mixtures = mixtures.reshape(REPLICATES, SIZE, -1, 6)
    first = replace(likelihood, data=data[0], mixtures=mixtures[0])
    return fields, data, mixtures, LabelGibbsTransition(VECCHIA, first, jump_rate=3)


def set_data(transition, data, mixtures):
    transition.sites = transition.sites._replace(data=data, mixtures=mixtures)
    transition.workspace = transition.workspace._replace(
        smoothed_mixtures=smooth_mixtures(mixtures, 0.05)
    )


def make_sweep(kernel, temperature=1.0):
    return lambda transition, state, rng: transition.sweep(
        state, ALL_SITES, rng, temperature, (kernel,)
    )


def make_patch_jump(patch, second_patch):
    def move(transition, state, rng):
        angle = rng.choice([np.pi, 2.5, -2.5])
        jump_patch(
            transition.field,
            transition.sites,
            state,
            transition.workspace,
            patch,
            second_patch,
            angle,
            rng,
        )

    return move


def build_modes(transition, region):
    """Two approximate modes, which depend on the data and not on the state."""
    x, y = transition.sites.data[region].T
    root = np.sqrt(x + 1j * y)
    means = np.column_stack([root.real, root.imag])
    return RegionModes(region, np.stack([means, 0.2 - means]))


def make_region_jump(region, n_steps):
    def move(transition, state, rng):
        target = (transition.field, transition.sites, state, np.zeros((SIZE, 2)))
        jump_region(*target, build_modes(transition, region), n_steps, rng)

    return move


def draw_with_regions(transition, state, rng):
    transition.draw(state, DISAGREEMENT, [build_modes(transition, PATCH)], rng)


def jump_without_evidence(transition, state, rng):
    """An injected bug: the labels' marginal likelihoods are ignored."""
    values, log_likelihoods, _ = propose_patch(
        transition.field, transition.sites, state, transition.workspace, PATCH, np.pi, rng
    )
    if np.log(rng.random()) < (log_likelihoods - state.log_likelihoods[PATCH]).sum():
        state.values[PATCH], state.log_likelihoods[PATCH] = values, log_likelihoods
        state.departures[:] = state.values - VECCHIA.mean


def sweep_without_correction(transition, state, rng):
    """An injected bug: the mixture is taken for the likelihood."""
    sites = transition.sites
    transition.sites = SiteLikelihood.from_mixtures(sites.mixtures, 10.0).compile_sites()
    stale = transition.build_state(state.values)
    transition.sweep(stale, ALL_SITES, rng, 1.0, (resample_labels,))
    state.values[:], transition.sites = stale.values, sites


def compute_min_p_value(joint, move, steps=20):
    """Test the updated fields, which start as draws from the posterior of each data set."""
    (fields, data, mixtures, transition), rng = joint, np.random.default_rng(1)
    updated = np.empty_like(fields)
    for i in range(REPLICATES):
        set_data(transition, data[i], mixtures[i])
        state = transition.build_state(fields[i])
        for _ in range(steps):
            move(transition, state, rng)
        updated[i] = state.values
    assert (updated != fields).any(axis=(1, 2)).mean() > 0.2
    flat, sds = updated.reshape(REPLICATES, -1), np.sqrt(np.diag(PRIOR.cov))
    departures = flat - PRIOR.mean
    squares = (
        np.einsum("ni,ij,nj->n", departures, PRECISION, departures),
        -2 * compute_log_likelihood(updated, data),
    )
    p_values = [stats.kstest(column, "norm").pvalue for column in (departures / sds).T]
    p_values += [stats.kstest(square, stats.chi2(2 * SIZE).cdf).pvalue for square in squares]
    return min(p_values) * len(p_values)


DISAGREEMENT = np.linspace(0, 1, SIZE)
SLOW = ("patch", "all sites", "region", "one-step region")
KERNELS = {
    "resample": make_sweep(resample_labels),
    "overrelax": make_sweep(overrelax_sites),
    "random walk": make_sweep(random_walk_sites),
    "patch": make_patch_jump(PATCH, NO_SITES),
    "all sites": make_patch_jump(ALL_SITES, NO_SITES),
    "delayed": make_patch_jump(PATCH, INNER_PATCH),
    "region": make_region_jump(PATCH, 6),
    "one-step region": make_region_jump(ALL_SITES, 1),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in KERNELS],
)
def test_each_kernel_leaves_posterior_invariant(joint, name):
    assert compute_min_p_value(joint, KERNELS[name]) > 1e-3


@pytest.mark.slow
def test_draw_leaves_posterior_invariant(joint):
    assert compute_min_p_value(joint, draw_with_regions, steps=4) > 1e-3


@pytest.mark.parametrize(
    "bug",
    [make_sweep(resample_labels, temperature=0.5), sweep_without_correction, jump_without_evidence],
    ids=["prior twice", "M", "jump"],
)
def test_invariance_check_detects_injected_bugs(joint, bug):
    assert compute_min_p_value(joint, bug, steps=4) < 1e-6


@pytest.mark.parametrize("angle", [np.pi, 1.1])
def test_jump_ratio_matches_dense_computation(joint, angle):
    """Rebuild the ratio from the posterior itself, the label probabilities and the Jacobian."""
    (fields, data, mixtures, transition), rng = joint, np.random.default_rng(2)
    forward_rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    index = np.arange(len(PATCH))
    for old, observed, mixture in zip(fields[:20], data, mixtures, strict=False):
        set_data(transition, observed, mixture)
        uniforms = copy.deepcopy(rng).random((len(PATCH), 2))
        target = (
            transition.field,
            transition.sites,
            transition.build_state(old),
            transition.workspace,
        )
        values, _, log_ratio = propose_patch(*target, PATCH, angle, rng)
        new, smoothed = old.copy(), transition.workspace.smoothed_mixtures[PATCH]
        new[PATCH] = values
        log_weights = (
            compute_log_weights(mixture[PATCH], old[PATCH]),
            compute_log_weights(smoothed, old[PATCH] @ forward_rotation.T),
        )
        before, after = (
            (np.exp(log_weight).cumsum(axis=1) > level[:, None]).argmax(axis=1)
            for log_weight, level in zip(log_weights, uniforms.T, strict=True)
        )
        expected, whitened = 0.0, []
        for sign, field, labels, other, rotation in (
            (-1, old, before, after, forward_rotation.T),
            (1, new, after, before, forward_rotation),
        ):
            mean, precision = condition_on_labels(mixture[PATCH, labels], PATCH, field)
            root = np.linalg.cholesky(precision)
            whitened.append((root.T @ (field[PATCH].ravel() - mean)).reshape(-1, 2))
            total = PRIOR.logpdf(field.ravel()) + compute_log_likelihood(field, observed)
            total += compute_log_weights(mixture[PATCH], field[PATCH])[index, labels].sum()
            total += compute_log_weights(smoothed, field[PATCH] @ rotation)[index, other].sum()
            expected += sign * (total - np.log(np.diag(root)).sum())
        np.testing.assert_allclose(whitened[1], whitened[0] @ forward_rotation.T, atol=1e-10)
        if np.isfinite(log_ratio):
            np.testing.assert_allclose(log_ratio, expected, rtol=1e-10, atol=1e-10)
        else:  # a probability below 1e-15 is rounded to zero
            assert (
                compute_log_weights(smoothed, new[PATCH] @ forward_rotation)[index, before].min()
                < -35
            )


def run_nested_jumps(transition, state, rng):
    """Only jumps change the labels here, and often at the second stage."""
    order = rng.permutation(SIZE)
    for size in (2, 6):
        make_patch_jump(np.sort(order[:size]), np.sort(order[: size // 2]))(transition, state, rng)
    transition.sweep(state, ALL_SITES, rng, 1.0, (overrelax_sites,))


def run_annealed_jump(transition, state, rng):
    """Only region jumps change the labels here."""
    region, means = (
        np.sort(rng.permutation(SIZE)[: rng.integers(1, SIZE + 1)]),
        transition.sites.mixtures,
    )
    modes = RegionModes(region, np.ascontiguousarray(means[region, :, 1:3].swapaxes(0, 1)))
    jump_region(transition.field, transition.sites, state, np.zeros((SIZE, 2)), modes, 4, rng)


def draw_without_regions(transition, state, rng):
    transition.draw(state, DISAGREEMENT, [], rng)


@pytest.mark.parametrize(
    "move",
    [
        run_nested_jumps,
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in (run_annealed_jump, draw_without_regions)
        ),
    ],
)
def test_label_weights_match_enumeration(move):
    """With likelihoods that are mixtures, each of the 2⁶ label sets has a Gaussian's integral."""
    rng, mixtures = np.random.default_rng(3), np.zeros((SIZE, 2, 6))
    mixtures[..., 0] = rng.normal(0, 0.4, (SIZE, 2))
    mixtures[..., 1:3] = rng.normal([[1.3, 0.2], [-1.2, 0.1]], 0.15, (SIZE, 2, 2))
    mixtures[..., 3:] = [[60, 5, 9], [45, -8, 20]]
    sets, log_weights = np.array(list(itertools.product((0, 1), repeat=SIZE))), []
    for labels in sets:
        components = mixtures[ALL_SITES, labels]
        noise = np.linalg.inv(block_diag(*components[:, [[3, 4], [4, 5]]]))
        fit = stats.multivariate_normal(PRIOR.mean, PRIOR.cov + noise).logpdf(
            components[:, 1:3].ravel()
        )
        log_weights.append(fit + components[:, 0].sum() + np.linalg.slogdet(noise)[1] / 2)
    exact = np.exp(log_weights - logsumexp(log_weights))
    transition = LabelGibbsTransition(VECCHIA, SiteLikelihood.from_mixtures(mixtures, 10.0))
    state, indicators = search_region_modes(transition, rng)[0], []
    for _ in range(15_000):
        move(transition, state, rng)
        indicators.append((sets == (state.values[:, 0] < 0)).all(axis=1))
    is_frequent = exact > 0.01
    assert is_frequent.sum() >= 4
    assert_mean(np.array(indicators)[None][..., is_frequent], exact[is_frequent], min_ess=300)


def test_smoothing_matches_numerical_convolution():
    mixture, axis = (
        np.array([[[0.3, 1, -1, 4, 1, 2], [-1, -2, 0, 1, -0.5, 3]]]),
        np.linspace(-9, 9, 301),
    )
    grid, at = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2), np.array([[0.4, -0.3]])
    noise = stats.multivariate_normal(at[0], 0.7 * np.eye(2)).pdf(grid)
    convolved = noise @ np.exp(evaluate_components(mixture, grid)) * (axis[1] - axis[0]) ** 2
    np.testing.assert_allclose(
        np.exp(evaluate_components(smooth_mixtures(mixture, 0.7), at))[0], convolved
    )
