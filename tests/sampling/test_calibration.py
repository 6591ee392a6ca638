"""Simulation-based calibration of `pmi.sample` on randomly built models (Talts and others 2018).

A truth drawn from the prior is one more draw from the posterior of the data that it gives. So its
normal scores among the draws are standard normal, if the sampler is correct.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_inverse as pmi

pytestmark = pytest.mark.slow

N_MODELS, N_REPLICATES, N_DATA = 12, 10, 6
# About 50 statistics are tested, so the false alarm rate of a run is 0.005.
SIGNIFICANCE_LEVEL = 1e-4


def add_centered_hierarchy(name, scale):
    sd = pm.LogNormal(f"{name}_sd", np.log(scale), 0.5)
    return pm.Normal(name, 0, sd, shape=8) / scale


def add_field(name, scale):
    amplitude = pm.Gamma(f"{name}_amplitude", 4, 4)
    kernel = amplitude**2 * pm.gp.cov.Matern32(1, 0.3)
    return pmi.GaussianField(name, np.linspace(0, 1, 40), kernel)[::8]


# Each adds a variable in units of `scale`, and returns it standardized.
PRIORS = [
    lambda name, scale: pm.Normal(name, 3 * scale, scale, shape=3) / scale - 3,
    lambda name, scale: pm.LogNormal(name, np.log(scale), 0.7, shape=2) / scale,
    lambda name, scale: pm.Gamma(name, 2, 1 / scale, shape=1) / scale,
    lambda name, scale: pm.Uniform(name, -scale, 2 * scale, shape=2) / scale,
    lambda name, scale: pm.StudentT(name, 4, mu=0, sigma=scale, shape=2) / scale,
    lambda name, scale: pm.Laplace(name, 0, scale, shape=3) / scale,
    lambda name, scale: pm.HalfNormal(name, scale, shape=2) / scale,
    lambda name, scale: 3 * pm.Dirichlet(name, np.ones(3)),
    add_centered_hierarchy,
    add_field,
]
LINKS = [lambda x, lib: x, lambda x, lib: x + lib.tanh(2 * x), lambda x, lib: x + 0.3 * x**2]


def build_model(seed, data=None):
    """Return the model of a seed. Odd seeds are black boxes, and every other one of those fails."""
    rng = np.random.default_rng(seed)
    kinds = [seed % len(PRIORS), rng.integers(len(PRIORS) - 2)]
    link, family, unit = LINKS[rng.integers(3)], rng.integers(3), 10 ** rng.uniform(-8, 12)
    with pm.Model() as model:
        parts = [PRIORS[k](f"x{i}", 10 ** rng.uniform(-8, 12)) for i, k in enumerate(kinds)]
        x = pt.concatenate(parts)
        size = x.shape.eval(mode="FAST_COMPILE")[0]
        matrix = rng.standard_normal((N_DATA, size)) / np.sqrt(size)

        def solver(x):
            return np.nan if seed % 4 == 3 and x[0] > x[-1] + 0.5 else link(matrix @ x, np)

        fit = pmi.ForwardModel(solver, (N_DATA,))(x) if seed % 2 else link(matrix @ x, pt)
        fit = pm.Deterministic("fit", fit)
        if family == 0:
            pm.Normal("y", unit * fit, unit * 10 ** rng.uniform(-1.5, -0.5), observed=data)
        elif family == 1:
            pm.StudentT("y", 5, mu=unit * fit, sigma=0.2 * unit, observed=data)
        else:
            pm.Normal(
                "y", unit * fit, pm.LogNormal("noise", np.log(0.3 * unit), 0.5), observed=data
            )
    return model


def compute_normal_scores(seed):
    """Return the truth's normal score for each replicate and variable."""
    generator, rng = build_model(seed), np.random.default_rng([seed, 1])
    variables = [x for x in generator.unobserved_RVs if not x.name.endswith("_white_")]
    values = pm.draw(variables, 10 * N_REPLICATES, random_seed=rng, mode="FAST_COMPILE")
    truths = {x.name: value for x, value in zip(variables, values, strict=True)}
    rows = []
    for k in np.flatnonzero(np.isfinite(truths["fit"]).all(axis=1))[:N_REPLICATES]:
        options = {"chains": 2, "cores": 1, "quiet": True, "compute_convergence_checks": False}
        idata = pmi.sample(400, model=build_model(seed, truths["y"][k]), random_seed=rng, **options)
        draws = {
            name: idata.posterior[name].values.reshape(2, 400, -1) for name in truths.keys() - {"y"}
        }
        pairs = [(draws[name][..., 0], truths[name][k].flat[0]) for name in sorted(draws)]
        # The misfit detects errors in the joint distribution that the marginals do not.
        misfit = lambda fit, k=k: np.abs(fit - truths["y"][k] / estimate_unit(truths)).sum(axis=-1)
        pairs.append((misfit(draws["fit"]), misfit(truths["fit"][k])))
        assert max(az.rhat(samples) for samples, _ in pairs) < 1.1, idata.posterior.attrs["method"]
        rows.append(
            [stats.norm.ppf((np.sum(samples < truth) + 0.5) / 801) for samples, truth in pairs]
        )
    return np.array(rows)


def estimate_unit(truths):
    return np.nanmedian(truths["y"] / truths["fit"])


@pytest.mark.parametrize("seed", range(N_MODELS))
def test_calibration(seed):
    scores = compute_normal_scores(seed)
    print(seed, scores.mean(axis=0).round(2), scores.std(axis=0).round(2))
    assert len(scores) == N_REPLICATES
    assert stats.chi2.sf((scores**2).sum(axis=0), N_REPLICATES).min() > SIGNIFICANCE_LEVEL
