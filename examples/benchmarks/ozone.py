"""The joint ozone retrieval beside nutpie on the same model, in least bulk ESS per CPU second.

    python examples/benchmarks/ozone.py [--problems bright dim] [--seeds 3] [--peer-draws 1000]

The occultations have 70 rays by 1,416 wavelengths, and are simulated. The ESS is that of the
profiles. Run with OPENBLAS_NUM_THREADS=1.
"""

from functools import cache, partial

import table
from measure import Clock, concatenate_unknowns
from pymc.model.transform.optimization import freeze_dims_and_data

from pymc_inverse import ozone

NOISE = {"bright": 0.01, "dim": 0.1}
PROFILES = ["O3", "NO2", "NO3", "aerosol", "air"]


@cache
def simulate_occultation(problem):
    return ozone.simulate("prior", noise=NOISE[problem], random_seed=2024)


@cache
def compile_for_nutpie(problem):
    import nutpie

    model = freeze_dims_and_data(ozone.model(simulate_occultation(problem)))
    return nutpie.compile_pymc_model(model, var_names=PROFILES)


def run_retrieve(problem, seed, arguments):
    return ozone.retrieve(simulate_occultation(problem), cores=1, quiet=True, random_seed=seed)


def run_nutpie(adaptation, problem, seed, arguments):
    import nutpie

    with Clock.compilation():
        model = compile_for_nutpie(problem)
    options = {"cores": 1, "progress_bar": False, "save_warmup": False}
    options |= {"chains": arguments.peer_chains, "tune": arguments.peer_tune}
    return nutpie.sample(
        model, draws=arguments.peer_draws, seed=seed, adaptation=adaptation, **options
    )


METHODS = {
    "retrieve": run_retrieve,
    "nutpie-low-rank": partial(run_nutpie, "low_rank"),
    "nutpie": partial(run_nutpie, "diag"),
}


def run(problem, method, seed, arguments):
    simulate_occultation(problem)
    result, seconds, compiling = Clock.time(partial(METHODS[method], problem, seed, arguments))
    draws = concatenate_unknowns(result.posterior.to_dataset()[PROFILES])
    return draws, {"seconds": seconds, "compiling": compiling}


def add_arguments(parser):
    parser.add_argument("--peer-draws", type=int, default=1000)
    parser.add_argument("--peer-chains", type=int, default=2)
    parser.add_argument("--peer-tune", type=int)


if __name__ == "__main__":
    table.main(__doc__, list(NOISE), list(METHODS), run, "retrieve", add_arguments)
