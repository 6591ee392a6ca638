"""The benchmark command runs in a subprocess, because `measure.py` patches PyMC and Numba."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples" / "benchmarks" / "posteriors.py"


def run_command(results, *arguments):
    command = [sys.executable, SCRIPT, *arguments, "--results", results]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def build_records(problem, sampler, seconds=1.0, mean=0.0, **overrides):
    moments = {"mean": [mean], "sd": [1.0], "mean_error": [0.03], "sd_error": [0.02]}
    record = {"mode": "rate", "problem": problem, "sampler": sampler, "seconds": seconds}
    record |= moments | {"ess": 1000, "rhat": 1.0} | overrides
    return [record | {"seed": seed} for seed in range(3)]


def test_table_gives_rates_only_to_correct_runs(tmp_path):
    records = [
        *build_records("arK", "pmi.sample", seconds=9.0),
        *build_records("arK", "pmi.sample", seconds=0.25, reference_score=2),  # a rerun
        *build_records("arK", "nutpie", seconds=0.5, reference_score=2),
        *build_records("arK", "nutpie-low-rank", seconds=0.1, reference_score=6),
        *build_records("blr", "pmi.sample", seconds=0.125),
        *build_records("blr", "nutpie"),
        *build_records("blr", "nutpie-low-rank", seconds=0.1, rhat=1.2),
        *build_records("dogs", "pmi.sample", mean=1.0),
        *build_records("dogs", "nutpie"),
        *build_records("dogs", "nutpie-low-rank"),
        *build_records("kidiq", "nutpie")[:1],
    ]
    results = tmp_path / "results.jsonl"
    results.write_text("".join(json.dumps(record) + "\n" for record in records))
    output = run_command(results, "posteriordb", "--samplers")
    assert "| arK | 4,000 | 2,000 | not converged | 2.00 |" in output
    assert "| blr | 8,000 | 1,000 | not converged | 8.00 |" in output
    assert "| dogs | not converged | 1,000 | 1,000 |  |" in output
    assert "| kidiq | not run | 1,000†? | not run |  |" in output
    assert "ratios: 4.00 over 2 of 14 problems" in output
    assert "no ratio, on: dogs." in output


@pytest.mark.slow
def test_runs_are_recorded_and_repeated_only_on_request(tmp_path):
    results = tmp_path / "results.jsonl"
    arguments = ["kinetics-5", "--samplers", "pmi.sample", "--seeds", "1"]
    assert "| timeout at 0.01 s |" in run_command(results, *arguments, "--timeout", "0.01")
    assert "| timeout at 0.01 s |" in run_command(results, *arguments)
    run_command(results, *arguments, "--rerun")
    _, record = map(json.loads, results.read_text().splitlines())
    assert record["ess"] > 400
    assert record["seconds"] > 0
