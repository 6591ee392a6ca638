"""`pmi.sample` on one simulated problem, from 256 to 65,536 unknowns."""

import time

import numpy as np
import pymc as pm
from measure import QUIET, Clock, get_peak_gib, summarize_draws

import pymc_inverse as pmi
from pymc_inverse.optimize.objective import evaluate_gradients

print("| Unknowns | ESS per 1,000 gradients | µs each | ns per n log2 n | Seconds | Peak GB |")
for size in [256, 4096, 65_536]:
    with pmi.problems.darcy_1d(size, noise=0.05, seed=1) as model:
        pm.Deterministic("probes", model["u"][np.linspace(0, size - 1, 32).round().astype(int)])
        runs = []
        for seed in range(3):
            options = {"var_names": ["probes"], "chains": 2, "random_seed": seed}
            idata, seconds, _ = Clock.time(lambda o=options: pmi.sample(**o, **QUIET))
            ess = summarize_draws(idata.posterior["probes"].values)["ess"]
            runs.append((1000 * ess / idata.sample_stats["n_evals"].sum().item(), seconds))
        step = pmi.HilbertHMC()
    points = 0.1 * np.random.default_rng(0).standard_normal((100, size))
    start = time.process_time()
    evaluate_gradients(step.problem.get_target(True), points)
    cost = (time.process_time() - start) * 1e4
    rate, seconds = np.median(runs, axis=0)
    unit = 1000 * cost / (size * np.log2(size))
    cells = f"{rate:.0f} | {cost:,.0f} | {unit:.1f} | {seconds:.1f} | {get_peak_gib():.1f}"
    print(f"| {size:,} | {cells} |", flush=True)
