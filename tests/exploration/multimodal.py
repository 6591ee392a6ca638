"""A seeded generator of multimodal posteriors whose weights are known exactly.

The prior is N(0, I). Along `rank` random directions the likelihood is a mixture density divided by
that prior, so the posterior there is the mixture itself. Some other directions are observed
linearly, which does not change the weights.
"""

import math
from typing import NamedTuple

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba import njit
from scipy import special, stats

import pymc_inverse as pmi

SIZES = (2, 3, 5, 10, 20, 33, 100, 500)
GAUSSIAN, SKEWED, STUDENT_T = range(3)
DEGREES_OF_FREEDOM = 5.0
MAX_OBSERVED_DIRECTIONS = 24


class Components(NamedTuple):
    """Each is a standard density of ``unmixing (a - center)``, after a quadratic shear."""

    weights: np.ndarray
    centers: np.ndarray
    unmixing: np.ndarray
    shears: np.ndarray
    families: np.ndarray
    beta_shapes: np.ndarray  # of the beta variables whose logits are a skewed mode's coordinates
    log_constants: np.ndarray


@njit(cache=True)
def evaluate_components(components, a):
    """Return each weighted log density at `a`, and the gradient of the log of their sum."""
    _, centers, unmixing, shears, families, beta_shapes, log_constants = components
    terms, gradients = log_constants.copy(), np.zeros(centers.shape)
    for k in range(len(terms)):
        t = (unmixing[k] * (a - centers[k])).sum(axis=1)
        t[-1] += shears[k] * (t[0] ** 2 - 1)
        if families[k] == GAUSSIAN:
            terms[k] -= (t**2).sum() / 2
            derivative = -t
        elif families[k] == SKEWED:
            first, total = beta_shapes[k, 0], beta_shapes[k, 0] + beta_shapes[k, 1]
            terms[k] += (first * t - total * np.logaddexp(0, t)).sum()
            derivative = first - total * (1 + np.tanh(t / 2)) / 2
        else:
            power = DEGREES_OF_FREEDOM + len(t)
            terms[k] -= power / 2 * math.log1p((t**2).sum() / DEGREES_OF_FREEDOM)
            derivative = -power * t / (DEGREES_OF_FREEDOM + (t**2).sum())
        derivative[0] += derivative[-1] * 2 * shears[k] * t[0]
        gradients[k] = (unmixing[k].T * derivative).sum(axis=1)
    fractions = np.exp(terms - terms.max())
    return terms, (gradients.T * fractions).sum(axis=1) / fractions.sum()


@njit(cache=True)
def evaluate_log_likelihood(components, a):
    terms, gradient = evaluate_components(components, a)
    log_density = terms.max() + math.log(np.exp(terms - terms.max()).sum())
    return log_density + (a**2).sum() / 2, gradient + a


@njit(cache=True)
def compute_responsibilities(components, points):
    result = np.empty((len(points), len(components.weights)))
    for index in range(len(points)):
        terms = evaluate_components(components, points[index])[0]
        result[index] = np.exp(terms - terms.max()) / np.exp(terms - terms.max()).sum()
    return result


@njit(cache=True)
def follow_gradient(components, points):
    """Move each row along the gradient flow, in steps of 0.01 prior sds."""
    for point in points:
        for _ in range(1000):
            gradient = evaluate_components(components, point)[1]
            point += 0.01 * gradient / max(math.sqrt((gradient**2).sum()), 1.0)


def draw_components(rng, rank, has_plateau):
    count = int(rng.integers(2, 5))
    sds = 10 ** rng.uniform(-1.4, -0.8, (count, 1)) * 10 ** rng.uniform(-0.25, 0.25, (count, rank))
    rotations = np.linalg.qr(rng.standard_normal((count, rank, rank)))[0]
    centers, unmixing = rng.standard_normal((count, rank)), rotations / sds[..., None]
    shears = rng.uniform(0.1, 0.4, count) * (rng.random(count) < 0.3) * (rank > 1)
    families = rng.integers(3, size=count)
    if has_plateau:  # a constant likelihood, under which the posterior is the prior
        centers[0], unmixing[0], shears[0], families[0] = 0, np.eye(rank), 0, GAUSSIAN
    beta_shapes = rng.uniform(1.5, 6, (count, 2, rank))
    nu = DEGREES_OF_FREEDOM
    normalizers = [
        np.full(count, rank / 2 * np.log(2 * np.pi)),
        special.betaln(beta_shapes[:, 0], beta_shapes[:, 1]).sum(axis=1),
        np.full(count, -stats.multivariate_t(np.zeros(rank), df=nu).logpdf(np.zeros(rank))),
    ]
    weights = rng.dirichlet(np.full(count, 2.0))
    constants = np.log(weights) + np.linalg.slogdet(unmixing)[1] - np.choose(families, normalizers)
    return Components(weights, centers, unmixing, shears, families, beta_shapes, constants)


class MultimodalProblem:
    """With hyperparameters, the noise level is unknown and one coordinate is a scalar variable."""

    def __init__(self, seed):
        rng = np.random.default_rng([seed, 13])
        self.size = SIZES[seed % len(SIZES)]
        self.has_gradient = seed // len(SIZES) % 2 == 0
        self.has_hyperparameters = self.size >= 10 and seed // (2 * len(SIZES)) % 2 == 1
        ranks = [1, 2, 2, 3, 4, 6] + [10, 20] * self.has_gradient
        self.rank = min(int(rng.choice(ranks)), self.size - 2 * self.has_hyperparameters)
        self.has_plateau = rng.random() < 0.25
        self.components = draw_components(rng, self.rank, self.has_plateau)
        count = min(self.size - 2 * self.has_hyperparameters, self.rank + MAX_OBSERVED_DIRECTIONS)
        axes = rng.standard_normal((self.size, count))
        if self.has_hyperparameters:  # the scalar is the first coordinate, and no other uses it
            axes[0], axes[:, 0] = 0, np.eye(self.size)[0]
        axes = np.linalg.qr(axes)[0].T
        self.directions = axes[: self.rank].copy()
        observed_count = min(self.size - self.rank, MAX_OBSERVED_DIRECTIONS)
        self.matrix = (
            rng.standard_normal((2 * observed_count, count - self.rank)) @ axes[self.rank :]
        )
        self.data = self.matrix @ rng.standard_normal(self.size)
        self.data += 0.3 * rng.standard_normal(len(self.data))
        self.solve_count = 0

    def __str__(self):
        flags = ("has_gradient", "has_hyperparameters", "has_plateau")
        names = [flag.removeprefix("has_") for flag in flags if getattr(self, flag)]
        return ", ".join([f"{self.size} unknowns", f"rank {self.rank}", *names])

    def build_model(self):
        vjp = self._pull_back if self.has_gradient else None
        solver = pmi.ForwardModel(self._solve, [(), (len(self.data),)], vjp=vjp)
        with pm.Model() as model:
            if self.has_hyperparameters:
                parts = [pm.Normal("scalar")[None], pm.Normal("field", shape=self.size - 1)]
                u, sd = pm.Deterministic("u", pt.concatenate(parts)), pm.HalfNormal("noise")
            else:
                u, sd = pm.Normal("u", shape=self.size), 0.3
            log_likelihood, predictions = solver(u)
            pm.Potential("mixture", log_likelihood)
            if len(self.data):
                pm.Normal("y", predictions, sd, observed=self.data)
        return model

    def compute_responsibilities(self, draws):
        """Return values by (chain, draw, component) whose posterior means are the weights."""
        points = draws.reshape(-1, self.size) @ self.directions.T
        return compute_responsibilities(self.components, points).reshape(*draws.shape[:2], -1)

    def measure_basins(self):
        """Return the fraction of the prior whose gradient flow ends in each component."""
        points = np.random.default_rng(0).standard_normal((500, self.rank))
        follow_gradient(self.components, points)
        labels = compute_responsibilities(self.components, points).argmax(axis=1)
        return np.bincount(labels, minlength=len(self.components.weights)) / len(points)

    def _solve(self, u):
        self.solve_count += 1
        return evaluate_log_likelihood(self.components, self.directions @ u)[0], self.matrix @ u

    def _pull_back(self, u, scalar_cotangent, cotangent):
        gradient = evaluate_log_likelihood(self.components, self.directions @ u)[1]
        return scalar_cotangent * gradient @ self.directions + cotangent @ self.matrix


class Outcome(NamedTuple):
    """One component of one problem, with its estimate from `pmi.sample`."""

    weight: float
    basin: float
    expected: float  # its weight among the components that the chains visited
    estimate: float
    standard_error: float

    @property
    def is_correct(self):
        # An error over 0.05 would let a poorly mixing chain pass.
        tolerance = 4 * min(self.standard_error, 0.05) + 1 / 4000  # the weight of one draw
        return abs(self.estimate - self.expected) < tolerance


def run_problem(problem, seed):
    """Sample with default settings; return the method and each component's outcome."""
    options = {"cores": 1, "quiet": True, "var_names": ["u"]}
    result = pmi.sample(model=problem.build_model(), random_seed=seed, **options)
    fractions = problem.compute_responsibilities(result.posterior["u"].values)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(az.mcse(fractions, chain_axis=0, draw_axis=1))
    weights, estimates = problem.components.weights, fractions.mean(axis=(0, 1))
    # A missed component is wrong itself, and scales all the others by one factor.
    expected = weights / weights[estimates > weights / 20].sum()
    columns = weights, problem.measure_basins(), expected, estimates, errors
    return result.posterior.attrs["method"], [Outcome(*row) for row in zip(*columns, strict=True)]
