"""The results file of `posteriors.py`, one JSON object a run, and the tables made from it."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measure import MAX_RHAT, MAX_SCORE, compute_moment_score
from table import pool_moments

type Record = dict[str, Any]
type SamplerRuns = dict[str, list[Record]]

MAIN_SAMPLER = "pmi.sample"


class Run(NamedTuple):
    """The key of a record. `mode` is "rate" or "startup"."""

    mode: str
    problem: str
    sampler: str
    seed: int


def append_record(path: Path, run: Run, measurements: Record) -> None:
    with path.open("a") as file:
        file.write(json.dumps(run._asdict() | measurements, default=np.ndarray.tolist) + "\n")


def read_records(path: Path) -> dict[Run, Record]:
    """Return the latest record of each run."""
    records = {}
    for line in path.read_text().splitlines():
        record = json.loads(line)
        arrays = {key: np.array(x) for key, x in record.items() if isinstance(x, list)}
        records[Run(*(record[key] for key in Run._fields))] = record | arrays
    return records


def group_runs(records: dict[Run, Record], mode: str, problem: str) -> SamplerRuns:
    runs = defaultdict(list)
    for run, record in records.items():
        if (run.mode, run.problem) == (mode, problem):
            runs[run.sampler].append(record)
    return dict(runs)


def has_mixed(record: Record) -> bool:
    return "failure" not in record and record["rhat"] < MAX_RHAT


def compute_score(record: Record, runs: SamplerRuns) -> float | None:
    """Return the largest error of a mean or sd in standard errors, or None without a reference.

    Without published moments, this is the lower median of the scores against each other sampler
    that has mixed, so that one wrong sampler does not invalidate the rest.
    """
    if "reference_score" in record:
        return record["reference_score"]
    scores = [
        compute_moment_score(record, pool_moments(mixed))
        for sampler, others in runs.items()
        if sampler != record["sampler"] and (mixed := list(filter(has_mixed, others)))
    ]
    return statistics.median_low(scores) if scores else None


def has_converged(record: Record, runs: SamplerRuns) -> bool:
    return has_mixed(record) and (compute_score(record, runs) or 0) < MAX_SCORE


def compute_median_rate(sampler: str, runs: SamplerRuns) -> float:
    """Return the median ESS per CPU second, where a run that has not converged counts as zero."""
    return statistics.median(
        x["ess"] / x["seconds"] if has_converged(x, runs) else 0.0 for x in runs[sampler]
    )


def format_rate(sampler: str, runs: SamplerRuns) -> str:
    if sampler not in runs:
        return "not run"
    records = runs[sampler]
    if all("failure" in record for record in records):
        return records[0]["failure"]
    if not (rate := compute_median_rate(sampler, runs)):
        return "not converged"
    is_unchecked = any(compute_score(x, runs) is None for x in filter(has_mixed, records))
    return f"{rate:,.{int(rate < 100)}f}" + "†" * (len(records) < 3) + "?" * is_unchecked


def format_median(values: Iterable[float | None], specification: str) -> str:
    present = [value for value in values if value is not None]
    return format(statistics.median(present), specification) if present else ""


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")


def print_geometric_mean(label: str, ratios: list[float], problem_count: int) -> None:
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\n{label}: {mean:.2f} over {len(ratios)} of {problem_count} problems", end="")
        print(f" (from {min(ratios):.2f} to {max(ratios):.2f}).")


def print_rates(group: str, problems: dict[str, SamplerRuns], samplers: Sequence[str]) -> None:
    """Print each sampler's ESS per CPU second, and the ratio to the best peer."""
    rows, ratios, unconverged = [], [], []
    for problem, runs in problems.items():
        rates = {sampler: compute_median_rate(sampler, runs) for sampler in runs}
        main_rate, ratio = rates.pop(MAIN_SAMPLER, None), ""
        if main_rate == 0:
            unconverged.append(problem)
        elif main_rate and any(rates.values()):
            ratios.append(main_rate / max(rates.values()))
            ratio = f"{ratios[-1]:.2f}"
        rows.append([problem, *(format_rate(sampler, runs) for sampler in samplers), ratio])
    print_markdown([group, *samplers, "Ratio to the best peer"], rows)
    print_geometric_mean("Geometric mean of the ratios", ratios, len(problems))
    if unconverged:
        print(f"\n{MAIN_SAMPLER} has no rate, and so no ratio, on: {', '.join(unconverged)}.")


DETAIL_COLUMNS = {
    "Bulk ESS": ("ess", ",.0f"),
    "Tail ESS": ("tail_ess", ",.0f"),
    "R-hat": ("rhat", ".3f"),
    "Divergent": ("divergent_fraction", ".2%"),
    "CPU seconds": ("seconds", ".3f"),
    "Solves": ("solve_count", ",.0f"),
}


def print_details(group: str, problems: dict[str, SamplerRuns]) -> None:
    """Print the medians over seeds of each measurement."""
    rows = []
    for problem, runs in problems.items():
        for sampler, records in runs.items():
            converged_count = sum(has_converged(record, runs) for record in records)
            cells = [problem, sampler, f"{converged_count} of {len(records)}"]
            for key, specification in DETAIL_COLUMNS.values():
                cells.append(format_median((record.get(key) for record in records), specification))
            scores = (compute_score(record, runs) for record in records if "failure" not in record)
            rows.append([*cells, format_median(scores, ".1f")])
    print_markdown([group, "Sampler", "Converged", *DETAIL_COLUMNS, "Moment score"], rows)


def print_startup(group: str, problems: dict[str, SamplerRuns]) -> None:
    """Print the CPU seconds from a script's start to its result, and nutpie's divided by ours."""
    samplers = (MAIN_SAMPLER, "nutpie")
    for state in ("empty", "cached"):
        rows, ratios = [], []
        for problem, runs in problems.items():
            medians, cells = [], [problem]
            for sampler in samplers:
                records = runs.get(sampler, [])
                if seconds := [x[f"{state}_seconds"] for x in records if "failure" not in x]:
                    medians.append(statistics.median(seconds))
                    cells.append(f"{medians[-1]:.1f}")
                else:
                    cells.append(records[0]["failure"] if records else "not run")
            if is_complete := len(medians) == len(samplers):
                ratios.append(medians[1] / medians[0])
            rows.append([*cells, f"{ratios[-1]:.2f}" if is_complete else ""])
        print_markdown([f"{group}, CPU seconds, {state}", *samplers, "Speed-up"], rows)
        print_geometric_mean("Geometric mean of the speed-ups", ratios, len(problems))
