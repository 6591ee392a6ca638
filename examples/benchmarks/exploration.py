"""The fraction of known modes that `pmi.sample` finds and weights correctly, by basin size.

OPENBLAS_NUM_THREADS=1 python -m examples.benchmarks.exploration 3008 3071
"""

import argparse
from itertools import pairwise

import numpy as np

from tests.exploration.multimodal import MultimodalProblem, run_problem

BASIN_EDGES = (0.0, 0.002, 0.005, 0.02, 0.05, 1.01)
MIN_WEIGHT = 0.05

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("end_seed", type=int)
    arguments, outcomes = parser.parse_args(), []
    for seed in range(arguments.first_seed, arguments.end_seed):
        problem = MultimodalProblem(seed)
        method, results = run_problem(problem, seed)
        rows = [(*np.round(outcome, 3).tolist(), bool(outcome.is_correct)) for outcome in results]
        print(f"{seed}; {problem}; {method}; {problem.solve_count} solves; {rows}", flush=True)
        outcomes += [outcome for outcome in results if outcome.weight >= MIN_WEIGHT]
    print("| Basin | Modes | Correct |")
    for low, high in pairwise(BASIN_EDGES):
        are_correct = [outcome.is_correct for outcome in outcomes if low <= outcome.basin < high]
        print(f"| {low:.1%} to {min(high, 1):.1%} | {len(are_correct)} | {sum(are_correct)} |")
