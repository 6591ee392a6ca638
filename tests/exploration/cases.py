"""Small models whose posterior mass a local search misses, with exact answers by quadrature.

Each builder returns the model, a function from the posterior to a statistic, and its mean.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pymc_inverse as pmi


def wrap_solver(function, shape, is_black_box):
    """Return `function`, which must accept arrays and tensors, or a black box that calls it."""
    return pmi.ForwardModel(function, shape) if is_black_box else function


def compute_expectation(log_density, values):
    return np.tensordot(special.softmax(log_density), values, log_density.ndim)


def build_scalar_and_vector(is_black_box=False):
    with pm.Model() as model:
        a = pm.Normal("a", 0, 2)
        pm.Normal("y", wrap_solver(lambda a: a**2, (), is_black_box)(a), 0.2, observed=4.0)
        pm.Normal("z", pm.Normal("b", shape=8), 0.5, observed=np.linspace(-1, 1, 8))
    return model, lambda posterior: posterior["a"] > 0, 0.5


def build_frequency(is_black_box=False, term_count=8):
    times = np.linspace(0, 10, 60)
    basis = np.polynomial.chebyshev.chebvander(times / 5 - 1, term_count - 1)
    data = np.sin(4.3 * times) + 0.3 * np.random.default_rng(0).standard_normal(60)
    sine = np.sin if is_black_box else pt.sin
    with pm.Model() as model:
        f, b = pm.Uniform("f", 0.5, 5), pm.Normal("b", 0, 0.1, shape=term_count)
        predict = wrap_solver(lambda f, b: sine(f * times) + basis @ b, 60, is_black_box)
        pm.Normal("y", predict(f, b), 0.3, observed=data)
    grid = np.linspace(0.5, 5, 20_001)
    marginal = stats.multivariate_normal(cov=0.01 * basis @ basis.T + 0.09 * np.eye(60))
    expected = compute_expectation(marginal.logpdf(data - np.sin(grid[:, None] * times)), grid)
    return model, lambda posterior: posterior["f"], expected


def build_gain_times_field(is_black_box=False):
    data = np.linspace(-1, 1.2, 12)
    with pm.Model() as model:
        g, u = pm.Normal("g"), pm.Normal("u", 0.3, 1, shape=12)
        pm.Normal("y", wrap_solver(lambda g, u: g * u, 12, is_black_box)(g, u), 0.1, observed=data)
    grid = np.linspace(-5, 5, 20_000)[:, None]
    log_density = stats.norm.logpdf(data, 0.3 * grid, np.hypot(grid, 0.1)).sum(axis=1)
    expected = compute_expectation(log_density - grid[:, 0] ** 2 / 2, grid[:, 0] > 0)
    return model, lambda posterior: posterior["g"] > 0, expected


def build_high_dimensional(is_black_box=False, size=33):
    concatenate = np.concatenate if is_black_box else pt.concatenate
    data, sds = np.r_[0.64, np.ones(size - 1)], np.r_[0.05, np.full(size - 1, 0.1)]
    with pm.Model() as model:
        predict = wrap_solver(
            lambda u: concatenate([(u[:1] - 0.7) ** 2, u[1:]]), size, is_black_box
        )
        pm.Normal("y", predict(pm.Normal("u", shape=size)), sds, observed=data)
    grid = np.linspace(-5, 5, 20_000)
    log_density = stats.norm.logpdf(0.64, (grid - 0.7) ** 2, 0.05) - grid**2 / 2
    return (
        model,
        lambda posterior: posterior["u"][..., 0] > 0.7,
        compute_expectation(log_density, grid > 0.7),
    )


def build_plateau(is_black_box=False):
    exp = np.exp if is_black_box else pt.exp
    with pm.Model() as model:
        predict = wrap_solver(lambda u: exp(-(u**2).sum() / 0.005), (), is_black_box)
        pm.Normal("y", predict(pm.Normal("u", shape=4)), 0.19, observed=1.0)
    radii = np.linspace(1e-5, 7, 200_000)
    log_density = stats.chi.logpdf(radii, 4) + stats.norm.logpdf(
        1, np.exp(-(radii**2) / 0.005), 0.19
    )
    expected = compute_expectation(log_density, radii > 0.2)
    return model, lambda posterior: (posterior["u"] ** 2).sum("u_dim_0") > 0.04, expected


def build_student_t_mixture(is_black_box=False, seed=0):
    size = 10 if is_black_box else 20
    weights, scales, nu = np.array([0.15, 0.25, 0.6]), np.array([0.2, 0.4, 0.6]), 5.0
    centers = 3 * np.random.default_rng(seed).standard_normal((3, size))
    math = np if is_black_box else pt

    def compute_terms(x, math):
        squares = ((x[..., None, :] - centers) ** 2).sum(axis=-1) / scales**2
        return np.log(weights / scales**size) - (nu + size) / 2 * math.log1p(squares / nu)

    def compute_log_likelihood(x):
        return math.log(math.exp(compute_terms(x, math)).sum()) + (x**2).sum() / 32

    with pm.Model() as model:
        x = pm.Normal("x", 0, 4, shape=size)
        pm.Potential("mixture", wrap_solver(compute_log_likelihood, (), is_black_box)(x))
    return model, lambda p: special.softmax(compute_terms(p["x"].values, np), axis=-1), weights


def build_rounded_output(is_black_box=True):
    def solve(u):
        return np.round(u**2, 3)

    with pm.Model() as model:
        pm.Normal("y", pmi.ForwardModel(solve, ())(pm.Normal("u", 0.3, 1)), 0.05, observed=1.0)
    grid = np.linspace(-3, 3, 200_000)
    log_density = stats.norm.logpdf(1, solve(grid), 0.05) - (grid - 0.3) ** 2 / 2
    return model, lambda posterior: posterior["u"] > 0, compute_expectation(log_density, grid > 0)


def build_integer_order(is_black_box=True):
    times = np.linspace(0.5, 6, 10)

    def compute_response(n, k, exp=np.exp, gammaln=special.gammaln):
        return k * exp(-k * times - gammaln(n)) * (k * times) ** (n - 1)

    def solve(n, k):
        assert 1 <= n <= 6, "the solver was called outside the prior"
        return compute_response(n, k)

    data = compute_response(3, 1.2) + 0.05 * np.random.default_rng(3).standard_normal(10)
    with pm.Model() as model:
        n, k = pm.DiscreteUniform("n", 1, 6), pm.LogNormal("k")
        black_box = pmi.ForwardModel(solve, 10)
        predicted = black_box(n, k) if is_black_box else compute_response(n, k, pt.exp, pt.gammaln)
        pm.Normal("y", predicted, 0.05, observed=data)
    orders, log_rates = np.meshgrid(np.arange(1, 7), np.linspace(-4, 4, 4001))
    predictions = compute_response(orders[..., None], np.exp(log_rates)[..., None])
    log_density = stats.norm.logpdf(data, predictions, 0.05).sum(axis=-1) - log_rates**2 / 2
    checked_values = np.array([2, 3, 4])
    expected = compute_expectation(log_density, orders[..., None] == checked_values)
    return model, lambda posterior: posterior["n"].values[..., None] == checked_values, expected


def build_change_point(is_black_box=False):
    indices = np.arange(300)
    data = 0.6 * (indices >= 170) + np.random.default_rng(1).standard_normal(300)
    with pm.Model() as model:
        change, step = pm.DiscreteUniform("change", 0, 299), pm.Normal("step")
        predict = wrap_solver(lambda change, step: step * (change <= indices), 300, is_black_box)
        pm.Normal("y", predict(change, step), 1, observed=data)
    precisions, sums = 1 + 300 - indices, np.cumsum(data[::-1])[::-1]
    expected = compute_expectation((sums**2 / precisions - np.log(precisions)) / 2, indices)
    return model, lambda posterior: posterior["change"], expected


def build_ambiguous_phase(is_black_box=False):
    cosine = np.cos if is_black_box else pt.cos
    with pm.Model() as model:
        a = pm.VonMises("a", 0.3, 0.5)
        pm.Normal("y", wrap_solver(lambda a: cosine(2 * a), (), is_black_box)(a), 0.1, observed=1.0)
    grid = np.linspace(-np.pi, np.pi, 20_000, endpoint=False)
    log_density = 0.5 * np.cos(grid - 0.3) + stats.norm.logpdf(1, np.cos(2 * grid), 0.1)
    expected = compute_expectation(log_density, np.cos(grid) > 0)
    return model, lambda posterior: np.cos(posterior["a"]) > 0, expected


def build_ring(is_black_box=False):
    with pm.Model() as model:
        u = pm.Normal("u", [0.5, 0], 1)
        pm.Normal("y", wrap_solver(lambda u: (u**2).sum(), (), is_black_box)(u), 0.2, observed=4.0)
    x, y = np.meshgrid(*[np.linspace(-3, 3, 1201)] * 2)
    log_density = stats.norm.logpdf(4, x**2 + y**2, 0.2) - ((x - 0.5) ** 2 + y**2) / 2
    return model, lambda posterior: posterior["u"][..., 0], compute_expectation(log_density, x)


def build_label_switching(is_black_box=False):
    """Two narrow spectral lines, whose two orders each have a basin of under 1% of the prior."""
    x, exp = np.linspace(0, 100, 400), np.exp if is_black_box else pt.exp

    def predict(centers, amplitudes, exp=exp):
        return amplitudes @ exp(-0.5 * ((x - centers[:, None]) / 0.6) ** 2)

    data = predict(np.array([22.0, 71.0]), np.array([1, 0.8]), np.exp)
    with pm.Model() as model:
        centers, amplitudes = pm.Normal("centers", [45, 55], 25), pm.Normal("amplitudes", shape=2)
        pm.Normal(
            "y", wrap_solver(predict, 400, is_black_box)(centers, amplitudes), 0.05, observed=data
        )
    # The likelihood is symmetric, and far narrower than the prior.
    log_priors = stats.norm.logpdf([[22, 71], [71, 22]], [45, 55], 25).sum(axis=1)
    expected = special.softmax(log_priors)[0]
    return model, lambda posterior: np.diff(posterior["centers"])[..., 0] > 0, expected


def build_coupled_integers(is_black_box=False):
    """A distance from its phases at two wavelengths, where few pairs of cycle counts agree."""
    data, wavelengths = np.array([0.31, 0.52]), np.array([1.0, 1.3])
    with pm.Model() as model:
        counts, distance = (
            pm.DiscreteUniform("counts", 0, 40, shape=2),
            pm.Normal("distance", 20, 8),
        )
        predict = wrap_solver(
            lambda distance, counts: distance - counts * wavelengths, 2, is_black_box
        )
        pm.Normal("y", predict(distance, counts), 0.05, observed=data)
    states = np.moveaxis(np.indices((41, 41)), 0, -1)
    marginal = stats.multivariate_normal([20, 20], 64 + 0.05**2 * np.eye(2))
    checked_values = np.array([21, 8, 34])
    expected = compute_expectation(
        marginal.logpdf(data + states * wavelengths), states[..., :1] == checked_values
    )
    return model, lambda posterior: posterior["counts"].values[..., :1] == checked_values, expected


def build_stochastic(is_black_box=True):
    rng, data = np.random.default_rng(0), np.array([1.0, -0.5, 0.3, 1.5])
    solver = pmi.ForwardModel(lambda u: u + 0.1 * rng.standard_normal(4), 4)
    with pm.Model() as model:
        pm.Normal("y", solver(pm.Normal("u", shape=4)), 0.2, observed=data)
    mean, variance = data / 1.05, 0.05 / 1.05

    def compute_moments(posterior):
        errors = posterior["u"].values - mean
        return np.concatenate([errors, errors**2], axis=-1)

    return model, compute_moments, np.repeat([0, variance], 4)


def build_stochastic_bimodal(is_black_box=True):
    rng = np.random.default_rng(0)
    solver = pmi.ForwardModel(lambda u: u**2 + 0.1 * rng.standard_normal(), ())
    with pm.Model() as model:
        pm.Normal("y", solver(pm.Normal("u", 0.3, 1)), 0.1, observed=3.0)
    grid = np.linspace(-3, 3, 20_000)
    log_density = stats.norm.logpdf(3, grid**2, 0.02**0.5) - (grid - 0.3) ** 2 / 2
    return model, lambda posterior: posterior["u"] > 0, compute_expectation(log_density, grid > 0)


CASES = [
    build_scalar_and_vector,
    build_frequency,
    build_gain_times_field,
    build_high_dimensional,
    build_plateau,
    build_student_t_mixture,
    build_rounded_output,
    build_integer_order,
    build_stochastic,
]
VARIANTS = [
    build_change_point,
    build_ambiguous_phase,
    build_ring,
    build_label_switching,
    build_coupled_integers,
    build_stochastic_bimodal,
]
ALWAYS_BLACK_BOXES = [build_rounded_output, build_stochastic, build_stochastic_bimodal]
