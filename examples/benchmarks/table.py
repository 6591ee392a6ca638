"""Runs methods on problems, caches each run on disk, and prints the table of their rates."""

import argparse
import pickle
import statistics
from pathlib import Path

import numpy as np
from measure import MAX_RHAT, matches_reference, summarize_draws


def main(description, problems, methods, run, main_method, add_arguments=lambda parser: None):
    """Measure the requested runs that are not cached, and print the table of all runs.

    `run(problem, method, seed, arguments)` returns the draws and a dict with their `seconds`.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--problems", nargs="*", choices=problems, default=problems)
    parser.add_argument("--methods", nargs="*", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output-directory", type=Path, default=Path("build/benchmarks"))
    add_arguments(parser)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for problem in arguments.problems:
        for method, seed in ((m, s) for m in arguments.methods for s in range(arguments.seeds)):
            file = arguments.output_directory / f"{problem}.{method}.{seed}.pickle"
            if not file.exists():
                draws, costs = run(problem, method, seed, arguments)
                result = summarize_draws(draws) | costs
                file.write_bytes(pickle.dumps(result))
                print(
                    f"{file.stem}: ESS {result['ess']:.0f}, R-hat {result['rhat']:.3f}, {costs}",
                    flush=True,
                )
    print_table(arguments.output_directory, problems, methods, main_method)


def pool_moments(runs):
    """Return the moments of several runs together, weighted by their ESS."""
    reference = {}
    weights = np.array([run["ess"] for run in runs])[:, None] / sum(run["ess"] for run in runs)
    for key in ("mean", "sd"):
        reference[key] = (weights * [run[key] for run in runs]).sum(axis=0)
        errors = weights * [run[f"{key}_error"] for run in runs]
        reference[f"{key}_error"] = np.linalg.norm(errors, axis=0)
    return reference


def compute_rate(method_runs, all_runs, cost="seconds"):
    """Return the median ESS per unit of cost; a run that fails the moment check counts as zero."""
    rates = []
    for run in method_runs:
        others = [other for other in all_runs if other is not run and other["rhat"] < MAX_RHAT]
        rates.append(
            run["ess"] / run[cost] * bool(others and matches_reference(run, pool_moments(others)))
        )
    return statistics.median(rates)


def print_table(output_directory, problems, methods, main_method):
    print("\n| Problem |", " | ".join(methods), "| Ratio to the best other |")
    ratios = []
    for problem in problems:
        files = {
            method: sorted(output_directory.glob(f"{problem}.{method}.?.pickle"))
            for method in methods
        }
        runs = {m: [pickle.loads(f.read_bytes()) for f in fs] for m, fs in files.items() if fs}
        all_runs = [run for method_runs in runs.values() for run in method_runs]
        rates = {
            method: compute_rate(method_runs, all_runs) for method, method_runs in runs.items()
        }
        cells = dict.fromkeys(methods, "not run")
        for method, method_runs in runs.items():
            cells[method] = f"{rates[method]:,.1f}" if rates[method] else "not converged"
            if rates[method] and "solves" in method_runs[0]:
                per_solve = compute_rate(method_runs, all_runs, "solves")
                cells[method] += f" ({1000 * per_solve:.1f} per 1,000 solves)"
            cells[method] += f" [{len(method_runs)} seeds]" * (len(method_runs) != 3)
        best = max((value for method, value in rates.items() if method != main_method), default=0)
        if best and main_method in rates:
            ratios.append(rates[main_method] / best)
        print(
            f"| {problem} |",
            " | ".join(cells.values()),
            f"| {ratios[-1]:.1f} |" if best and main_method in rates else "| |",
        )
    if ratios:
        print(f"Geometric mean of {len(ratios)} ratios: {np.prod(ratios) ** (1 / len(ratios)):.1f}")
