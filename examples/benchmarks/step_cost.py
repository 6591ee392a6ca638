"""The cost of one step through `pm.sample`, against PyMC's own steps. All data are simulated."""

import statistics
import time

import numpy as np
import pymc as pm

import pymc_inverse as pmi

OPTIONS = {"chains": 1, "quiet": True, "compute_convergence_checks": False}


def build_linear_model(size, n_data, black_box=False):
    rng = np.random.default_rng(size)
    matrix = rng.standard_normal((n_data, size)) / np.sqrt(size)
    data = matrix @ rng.standard_normal(size) + 0.3 * rng.standard_normal(n_data)
    with pm.Model() as model:
        u = pm.Normal("u", 0.5, 2.0, shape=size)
        predicted = pmi.ForwardModel(matrix.dot, n_data)(u) if black_box else matrix @ u
        pm.Normal("y", predicted, 0.3, observed=data)
    return model, matrix


def time_proposal(make_step, draws, per_draw=None):
    """Time from the first stored draw to the last; the median of three runs."""
    step, results = make_step(), []
    for seed in range(3):
        timestamps = []
        idata = pm.sample(
            draws,
            tune=200,
            step=step,
            random_seed=seed,
            callback=lambda timestamps=timestamps, **_: timestamps.append(time.process_time()),
            **OPTIONS,
        )
        count = per_draw or float(idata.sample_stats["n_evals"].mean())
        results.append(1e6 * (timestamps[-1] - timestamps[-draws - 1]) / draws / count)
    return statistics.median(results), count


def time_first_draw(build, make_step):
    def interrupt_sampling(**_):
        timestamps.append(time.process_time())
        raise KeyboardInterrupt

    results = []
    for _ in range(6):
        with build():
            timestamps = [time.process_time()]
            pm.sample(
                1,
                tune=500,
                step=make_step(),
                callback=interrupt_sampling,
                discard_tuned_samples=False,
                **OPTIONS,
            )
        results.append(timestamps[1] - timestamps[0])
    return statistics.median(results[1:])  # the first run fills the caches


def compare_steps(title, peer, steps):
    print(f"\n{title}: {peer:.2f} µs")
    for name, make_step in steps.items():
        cost, count = time_proposal(make_step, 1000)
        print(f"  {name}: {cost:.3f} µs, 1/{peer / cost:.0f} of that; {count:.0f} in a draw")


def main():
    with build_linear_model(32, 8)[0]:
        compare_steps(
            "32 unknowns, 8 data; a DEMetropolisZ step",
            time_proposal(pm.DEMetropolisZ, 5000, per_draw=1)[0],
            {
                "PCN(reference='prior')": lambda: pmi.PCN(reference="prior"),
                "PCN(thin=1000)": lambda: pmi.PCN(thin=1000),
                "PCN()": pmi.PCN,
            },
        )
    with build_linear_model(200, 400)[0]:
        compare_steps(
            "200 unknowns, 400 data; a Metropolis coordinate",
            time_proposal(pm.Metropolis, 50, per_draw=200)[0],
            {"SCAM()": pmi.SCAM, "SCAM(rotate=False)": lambda: pmi.SCAM(rotate=False)},
        )

    print("\nOverhead per solve of a NumPy black box, in µs")
    for size, n_data in [(8, 8), (64, 16), (256, 16), (256, 256)]:
        model, matrix = build_linear_model(size, n_data, black_box=True)
        x, start = np.ones(size), time.process_time()
        for _ in range(20_000):
            matrix.dot(x)
        solve = (time.process_time() - start) * 1e6 / 20_000
        with model:
            costs = {
                name: time_proposal(make_step, 200)[0] - solve
                for name, make_step in {
                    "PCN(reference='prior')": lambda: pmi.PCN(reference="prior"),
                    "PCN(thin=100)": lambda: pmi.PCN(thin=100),
                    "PCN()": pmi.PCN,
                }.items()
            }
        print(f"  {size} unknowns, {n_data} data:", {k: round(v, 1) for k, v in costs.items()})

    print("\nSeconds to build a step and reach the first draw, with warm caches")
    for title, build in [
        ("linear, 32", lambda: build_linear_model(32, 8)[0]),
        ("Nile", pmi.problems.nile),
    ]:
        steps = [pm.NUTS, pmi.PCN, pmi.SCAM, pmi.AdaptiveMetropolis, pmi.HilbertHMC]
        print(f"  {title}:", {s.__name__: round(time_first_draw(build, s), 2) for s in steps})


if __name__ == "__main__":
    main()
