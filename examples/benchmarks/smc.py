"""`sample_smc` against `pm.sample_smc` and BlackJAX, in CPU seconds to a given error.

    python examples/benchmarks/smc.py [--problems NAME ...] [--methods NAME ...] [--runs 8]

The target is an rms error of 0.05 posterior sds in the means and of 0.1 in the log evidence. Each
method's time is scaled by its mean squared error over that target, as if more particles were used.
The reference comes from a long Markov chain and from `sample_pmc`. All data are simulated.
"""

import argparse
import pickle
from functools import cache, partial
from pathlib import Path

import numpy as np
import pymc as pm
from measure import QUIET, Clock, concatenate_unknowns

import pymc_inverse as pmi
from pymc_inverse import problems

TARGET_MEAN_ERROR, TARGET_EVIDENCE_ERROR = 0.05, 0.1
PROBLEMS = {
    "darcy-16": partial(problems.darcy_1d, 16, seed=2),
    "darcy-256": partial(problems.darcy_1d, 256, seed=2),
    "counts-64": partial(problems.photon_counts, 64, seed=2),
}


def sample_pmi(model, seed):
    idata = pmi.sample_smc(model=model, chains=1, cores=1, random_seed=seed, progressbar=False)
    return concatenate_unknowns(idata.posterior)[0], idata.sample_stats[
        "log_marginal_likelihood"
    ].item()


def sample_pymc(model, seed, kernel):
    options = {"progressbar": False, "compute_convergence_checks": False}
    idata = pm.sample_smc(kernel=kernel, model=model, chains=1, random_seed=seed, **options)
    evidence = np.array(idata.sample_stats["log_marginal_likelihood"].values.tolist(), float)
    return concatenate_unknowns(idata.posterior)[0], evidence[np.isfinite(evidence)][-1]


@cache
def compile_blackjax_stage(model, n_moves, leapfrog_count):
    """HMC with the particles' variances as its inverse mass, on the whitened prior."""
    import blackjax
    import jax
    from blackjax.smc import adaptive_tempered, extend_params, resampling
    from pymc.sampling.jax import get_jaxified_graph

    likelihood = get_jaxified_graph(model.value_vars, [model.datalogp])
    kernel = adaptive_tempered.build_kernel(
        lambda z: -0.5 * z @ z,
        lambda z: likelihood(z)[0],
        partial(blackjax.hmc.build_kernel(), num_integration_steps=leapfrog_count),
        blackjax.hmc.init,
        resampling.systematic,
        target_ess=0.5,
    )

    def stage(key, state, step_size):
        parameters = {"step_size": step_size, "inverse_mass_matrix": state.particles.var(axis=0)}
        state, info = kernel(key, state, n_moves, extend_params(parameters))
        return state, info.log_likelihood_increment, info.update_info.acceptance_rate.mean()

    field = get_jaxified_graph(model.value_vars, model.replace_rvs_by_values([model["u"]]))
    start = adaptive_tempered.init(np.zeros((1000, model.initial_point()["u_white_"].size)))
    start = start._replace(tempering_param=np.float64(0))
    with Clock.compilation():
        compiled = jax.jit(stage).lower(jax.random.key(0), start, np.float64(1)).compile()
        to_field = jax.jit(jax.vmap(field)).lower(start.particles).compile()
    return compiled, to_field, start


def sample_blackjax(model, seed, n_moves, leapfrog_count):
    import jax

    with Clock.compilation():
        stage, to_field, start = compile_blackjax_stage(model, n_moves, leapfrog_count)
        keys = list(jax.random.split(jax.random.key(seed), 200))
    state = start._replace(particles=np.random.default_rng(seed).normal(size=start.particles.shape))
    evidence, step_size, beta = 0.0, np.float64(0.3), 0.0
    while beta < 1 - 1e-12:
        state, increment, accepted = stage(keys.pop(), state, step_size)
        # The stiffest direction narrows with the square root of the inverse temperature.
        shrink = np.sqrt(max(beta, 1e-3 * state.tempering_param) / state.tempering_param)
        step_size = np.float64(step_size * np.exp(1.5 * (accepted - 0.75)) * max(shrink, 0.6))
        step_size, beta = (
            min(step_size, np.float64(2 / leapfrog_count)),
            float(state.tempering_param),
        )
        evidence += float(increment)
    draws = np.asarray(to_field(state.particles)[0])
    return (np.asarray(state.weights) @ draws)[None], evidence


METHODS = {
    "pmi.sample_smc": sample_pmi,
    "pymc-imh": partial(sample_pymc, kernel=pm.smc.IMH),
    "pymc-mh": partial(sample_pymc, kernel=pm.smc.MH),
    "blackjax-1x10": partial(sample_blackjax, n_moves=1, leapfrog_count=10),
    "blackjax-3x10": partial(sample_blackjax, n_moves=3, leapfrog_count=10),
    "blackjax-2x30": partial(sample_blackjax, n_moves=2, leapfrog_count=30),
}


def compute_reference(model):
    draws = concatenate_unknowns(pmi.sample(10_000, model=model, random_seed=0, **QUIET).posterior)
    weighted = pmi.sample_pmc(20_000, model=model, random_seed=0, progressbar=False)
    evidence = weighted.sample_stats["log_marginal_likelihood"].mean().item()
    return draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)), evidence


def measure_runs(method, model, runs):
    rows = []
    for seed in range(runs):
        (draws, evidence), seconds, _ = Clock.time(partial(method, model, seed))
        rows.append((draws.mean(axis=0), evidence, seconds))
    return tuple(map(np.array, zip(*rows, strict=True)))


def load_or_compute(file, compute):
    if not file.exists():
        file.write_bytes(pickle.dumps(compute()))
    return pickle.loads(file.read_bytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="*", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--output-directory", type=Path, default=Path("build/benchmarks/smc"))
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    print("| Problem | Method | Runs | s a run | Error of means | Of evidence | s to target |")
    for problem in arguments.problems:
        model = PROBLEMS[problem]()
        mean, sd, evidence = load_or_compute(
            arguments.output_directory / f"{problem}.pickle", partial(compute_reference, model)
        )
        for name in arguments.methods:
            run = partial(measure_runs, METHODS[name], model, arguments.runs)
            means, evidences, seconds = load_or_compute(
                arguments.output_directory / f"{problem}.{name}.pickle", run
            )
            errors = np.sqrt(
                [np.mean(((means - mean) / sd) ** 2), np.mean((evidences - evidence) ** 2)]
            )
            total = (
                np.median(seconds)
                * np.max(errors / [TARGET_MEAN_ERROR, TARGET_EVIDENCE_ERROR]) ** 2
            )
            cells = [len(seconds), np.median(seconds), *errors, total]
            print(f"| {problem} | {name} |", " | ".join(f"{x:.3g}" for x in cells), "|", flush=True)
