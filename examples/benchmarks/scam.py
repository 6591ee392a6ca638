"""SCAM against four samplers over dimension and correlation, and a Student t example.

All targets are simulated. Run with OPENBLAS_NUM_THREADS=1.
"""

import itertools
import statistics

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from measure import QUIET, Clock, matches_reference, summarize_draws

import pymc_inverse as pmi

STEPS = {
    "textbook SCAM": lambda: pmi.SCAM(rotate=False),
    "rotated SCAM": pmi.SCAM,
    "adaptive Metropolis": pmi.AdaptiveMetropolis,
    "DRAM": lambda: pmi.AdaptiveMetropolis(stages=2),
    "pCN": pmi.PCN,
}


def build_correlated_model(size, correlation):
    """Independent logistic variables, mixed to have the correlations of an AR(1) series."""
    root = np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(range(size), range(size))))
    with pm.Model() as model:
        white = (np.linalg.inv(root) + 1e-300) @ pm.Flat("x", shape=size)
        pm.Potential("density", pt.sum(white - 2 * pt.softplus(white)))
    exact = {"mean": 0, "sd": np.pi / np.sqrt(3), "mean_error": 0, "sd_error": 0}
    return model, exact


def measure_rates(step, exact, seed):
    options = {"chains": 2, "random_seed": seed, "discard_tuned_samples": False}
    idata, seconds, _ = Clock.time(lambda: pm.sample(500, step=step, **options, **QUIET))
    run = summarize_draws(idata.posterior["x"].values, at_most=16)
    proposals = sum(
        idata[g]["n_evals"].sum().item() for g in ("sample_stats", "warmup_sample_stats")
    )
    return np.array([1000 / proposals, 1 / seconds]) * run["ess"] * matches_reference(run, exact)


def compare_steps():
    print("ESS per 1,000 proposals; per second\n| Unknowns | Correlation |", " | ".join(STEPS), "|")
    for size, correlation in itertools.product([4, 16, 48], [0.0, 0.9, 0.99]):
        model, exact = build_correlated_model(size, correlation)
        with model:
            steps = [make() for make in STEPS.values()]
            rates = [
                np.median([measure_rates(s, exact, seed) for seed in range(3)], axis=0)
                for s in steps
            ]
        cells = [f"{a:.2g}; {b:,.0f}" if a else "not converged" for a, b in rates]
        print(f"| {size} | {correlation} |", " | ".join(cells), "|", flush=True)


def compare_student_t_variants():
    """Adapt the variance of a walk on a location, with the proposal variance 5 x the chain's."""
    data = np.random.default_rng(0).standard_t(3, size=10)
    grid = np.linspace(-10, 10, 20_001)
    density = np.prod((3 + (data - grid[:, None]) ** 2) ** -2.0, axis=1)
    density /= density.sum()
    sd = np.sqrt(density @ (grid - density @ grid) ** 2)
    variants = list(itertools.product([True, False], [0.0, 0.1]))
    print("\nESS in 4,000 steps; sd over the exact sd\n| First variance |", end=" ")
    print(" | ".join(f"{'running' if r else 'fixed'} mean, ridge {e}" for r, e in variants), "|")
    with pm.Model():
        pm.StudentT("y", 3, mu=pm.Flat("x", initval=2.0), sigma=1, observed=data)
        for initial_variance in [1e-8, 1e-4, 1.0, 1e4]:
            cells = []
            for running, ridge in variants:
                options = {
                    "cov": initial_variance,
                    "ridge": ridge / initial_variance,
                    "running_mean": running,
                }
                step = pmi.AdaptiveMetropolis(scale=np.sqrt(5), thin=1, **options)
                chains = pm.sample(4000, tune=1000, chains=5, step=step, random_seed=0, **QUIET)
                x = chains.posterior["x"].values
                ess = statistics.median(
                    az.ess(row[None], chain_axis=0, draw_axis=1).item() for row in x
                )
                cells.append(f"{ess:,.0f}; {np.median(x.std(axis=1)) / sd:.2f}")
            print(f"| {initial_variance:g} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    compare_steps()
    compare_student_t_variants()
