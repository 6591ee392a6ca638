"""The particle filter against the `particles` package, and the speedup from a second worker.

    python examples/benchmarks/filters.py --peer PYTHON [--parts rate workers]

PYTHON belongs to an environment with `particles`, which needs an older NumPy than PyMC does. Both
filters resample systematically at a relative ESS of 0.5. `pmi.Filter` also stores each step's
moments. The volatility data are simulated.
"""

import argparse
import json
import subprocess
import sys
import time

import numpy as np

COUNTS = {1000: 15, 100_000: 3}  # particles, and the runs whose median is taken
LEVEL_SD, NOISE_SD, AR_COEFFICIENT, INNOVATION_SD = 1469.1**0.5, 15099**0.5, 0.95, 0.2


def simulate_volatility():
    rng, level, data = np.random.default_rng(0), 0.0, []
    for _ in range(200):
        level = AR_COEFFICIENT * level + INNOVATION_SD * rng.standard_normal()
        data.append(np.exp(level / 2) * rng.standard_normal())
    return data


def build_peer_filter(name, data, count):
    import particles
    from particles import distributions as dists
    from particles import state_space_models as models

    class Nile(models.StateSpaceModel):
        def PX0(self):
            return dists.Normal(1000, 200)

        def PX(self, t, previous):
            return dists.Normal(previous, LEVEL_SD)

        def PY(self, t, previous, x):
            return dists.Normal(x, NOISE_SD)

    model = (
        Nile() if name == "nile" else models.StochVol(mu=0, rho=AR_COEFFICIENT, sigma=INNOVATION_SD)
    )

    def run_filter():
        smc = particles.SMC(models.Bootstrap(model, np.array(data)), count, collect="off")
        start = time.process_time()
        smc.run()
        return time.process_time() - start, float(smc.logLt)

    return run_filter


def build_filter(name, data, count):
    import pymc as pm

    import pymc_inverse as pmi

    with pm.Model() as model:
        if name == "nile":
            pm.Normal("y", pm.Normal("x", 1000, 200), NOISE_SD, observed=pm.Data("data", 0.0))
        else:
            x = pm.Normal("x", 0, INNOVATION_SD / np.sqrt(1 - AR_COEFFICIENT**2))
            pm.Normal("y", 0, pm.math.exp(x / 2), observed=pm.Data("data", 0.0))
    coefficient, sd = (1.0, LEVEL_SD) if name == "nile" else (AR_COEFFICIENT, INNOVATION_SD)

    def transition(state):
        return pm.Normal.dist(coefficient * state["x"], sd)

    def run_filter():
        from measure import Clock

        tracker = pmi.Filter(model, "particle", count, transition, cores=1, progressbar=False)
        tracker.update_series({"data": [np.nan] * 2})  # compiles
        _, seconds, _ = Clock.time(lambda: tracker.update_series({"data": data}))
        return seconds, tracker.result().sample_stats["log_marginal_likelihood"].item()

    return run_filter


def measure_rates(build, series):
    """Return millions of particle-steps a second, and the mean log likelihood."""
    rates = {}
    for name, data in series.items():
        for count, runs in COUNTS.items():
            run_filter = build(name, data, count)
            seconds, evidence = np.transpose([run_filter() for _ in range(runs + 1)][1:])
            rates[f"{name}, {count}"] = [
                count * len(data) / np.median(seconds) / 1e6,
                evidence.mean(),
            ]
    return rates


def time_second_worker():
    import pymc as pm

    import pymc_inverse as pmi

    def solver(u):
        end = time.process_time() + 0.05
        while time.process_time() < end:
            pass
        return u + 0.1 * u**3

    with pm.Model():
        prediction = pmi.ForwardModel(solver, (2,))(pm.Normal("u", shape=2))
        pm.Normal("y", prediction, 0.5, observed=[1.0, -0.5])
        for cores, draws in [(1, 50), (1, 100), (2, 100)]:  # the first compiles
            start = time.perf_counter()
            pmi.sample_smc(draws, chains=1, cores=cores, random_seed=0, progressbar=False)
            print(f"{draws} particles on {cores} cores: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer")
    parser.add_argument("--parts", nargs="*", default=["rate", "workers"])
    arguments = parser.parse_args()
    if arguments.parts == ["peer"]:
        print(json.dumps(measure_rates(build_peer_filter, json.load(sys.stdin))))
    if "rate" in arguments.parts:
        from pymc_inverse.problems import nile_record

        series = {"nile": nile_record().values.tolist(), "volatility": simulate_volatility()}
        command = [arguments.peer, __file__, "--parts", "peer"]
        peer_rates = json.loads(subprocess.check_output(command, input=json.dumps(series).encode()))
        for case, (rate, evidence) in measure_rates(build_filter, series).items():
            print(
                f"{case}: {rate:.1f} against {peer_rates[case][0]:.1f} million a second; ", end=""
            )
            print(f"log likelihoods {evidence:.2f} and {peer_rates[case][1]:.2f}")
    if "workers" in arguments.parts:
        time_second_worker()
