"""Runs CUQIpy or tinyDA on a solver, in their own environment: METHOD PROBLEM SEED OUTPUT."""

import sys
import time

import numpy as np
from fresh import FRESH_SOLVERS
from scipy import optimize, stats
from solvers import SOLVERS, Darcy2D

STEPS, MLDA_STEPS, SUBCHAIN = 50_000, 1200, 50


class WhitePrior:
    """N(0, I) as tinyDA needs it, without the overhead of SciPy's frozen distribution."""

    def __new__(cls, size):
        prior = stats.multivariate_normal(np.zeros(size), np.eye(size))
        prior.logpdf = lambda u: -0.5 * u @ u
        return prior


def fit_gauss_newton(solver, data):
    """Return the mode and its covariance, to give the peers the best start that SciPy can."""
    fit = optimize.least_squares(
        lambda u: np.concatenate([(solver(u) - data) / solver.noise, u]), np.zeros(solver.size)
    )
    return fit.x, np.linalg.inv(fit.jac.T @ fit.jac)


def sample_cuqipy(solver, data):
    import cuqi

    cuqi.config.PROGRESS_BAR_DYNAMIC_UPDATE = False

    u = cuqi.distribution.Gaussian(np.zeros(solver.size), 1, name="u")
    model = cuqi.model.Model(lambda u: solver(u), len(data), solver.size)
    y = cuqi.distribution.Gaussian(model(u), solver.noise**2, name="y")
    posterior = cuqi.distribution.JointDistribution(u, y)(y=data)
    sampler = cuqi.sampler.PCN(
        posterior, scale=0.1, initial_point=fit_gauss_newton(solver, data)[0]
    )
    sampler.warmup(STEPS // 5, tune_freq=0.01).sample(STEPS - STEPS // 5)
    return sampler.get_samples().samples.T


def sample_tinyda(solver, data, kernel, coarse=None):
    import tinyDA as tda

    noise = solver.noise**2 * np.eye(len(data))
    prior = WhitePrior(solver.size)
    levels = [tda.Posterior(prior, tda.GaussianLogLike(data, noise), solver)]
    mode, cov = fit_gauss_newton(solver, data)
    proposal = {
        "pcn": lambda: tda.CrankNicolson(0.1, adaptive=True),
        "walk": lambda: tda.GaussianRandomWalk(cov, 1 / np.sqrt(solver.size), adaptive=True),
        "adaptive": lambda: tda.AdaptiveMetropolis(
            cov * 2.4**2 / solver.size, t0=2000, adaptive=True
        ),
    }[kernel]()
    if coarse is None:
        # It factorises the proposal's covariance at every step, which is slow with many unknowns.
        steps = STEPS if solver.size <= 64 else 1000
        links = tda.sample(levels, proposal, steps, initial_parameters=mode)["chain_0"]
    else:
        levels.insert(0, tda.Posterior(prior, tda.AdaptiveGaussianLogLike(data, noise), coarse))
        options = {"subchain_length": SUBCHAIN, "adaptive_error_model": "state-independent"}
        links = tda.sample(
            levels,
            proposal,
            MLDA_STEPS,
            initial_parameters=mode,
            store_coarse_chain=False,
            **options,
        )["chain_fine_0"]
    return np.array([link.parameters for link in links])


METHODS = {
    "cuqipy-pcn": sample_cuqipy,
    "tinyda-pcn": lambda *problem: sample_tinyda(*problem, "pcn"),
    "tinyda-adaptive": lambda *problem: sample_tinyda(*problem, "adaptive"),
    "tinyda-mlda": lambda *problem: sample_tinyda(*problem, "walk", Darcy2D(17)),
}

if __name__ == "__main__":
    method, problem, seed, output = sys.argv[1:]
    __import__("cuqi" if method.startswith("cuqi") else "tinyDA")  # importing is not timed
    np.random.seed(int(seed))  # noqa: NPY002  (both libraries use NumPy's global stream)
    solver = (SOLVERS | FRESH_SOLVERS)[problem]()
    start = time.process_time()
    chains = np.array([METHODS[method](solver, solver.simulate_data()) for _ in range(2)])
    seconds, length = time.process_time() - start, chains.shape[1]
    thinned = chains[:, length // 5 :: max(1, length // 5000)]
    np.savez(output, draws=thinned, seconds=seconds, solves=solver.solves)
