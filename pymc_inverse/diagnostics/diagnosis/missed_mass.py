"""The check of `diagnose` that looks for posterior mass which no chain visited."""

import sys

import numpy as np

from pymc_inverse.diagnostics.approximation.budget import SolveBudget
from pymc_inverse.diagnostics.diagnosis.report import Finding
from pymc_inverse.diagnostics.inputs import get_spaced_indices
from pymc_inverse.exploration.stage import ExplorationOptions
from pymc_inverse.sampling.method_selection import MAX_INTEGER_COUNT
from pymc_inverse.sampling.warmup_monitor import show_warmup

MAX_SIZE = 4096
_MAX_DRAW_COUNT = 4000
# A component counts as missed if the draws give it under this fraction of its estimated mass.
_MISSED_RATIO = 0.05
_CAUTION_MASS, _PROBLEM_MASS = 0.02, 0.1


def check_missed_mass(
    budget: SolveBudget, points: np.ndarray, rng: np.random.Generator, current: Finding, advice: str
) -> Finding:
    """Explore the posterior independently, and compare its mixture with `points`.

    Return `current`, with a sentence on the search, unless mass is missing.
    """
    problem = budget.problem
    if problem.is_gaussian or current.status == "problem":
        return current
    if problem.size > MAX_SIZE or len(problem.domain.integers) > MAX_INTEGER_COUNT:
        limits = f"{MAX_SIZE:,} unknowns, of which {MAX_INTEGER_COUNT} integers"
        return _mark_skipped(current, f"A search for unvisited mass takes at most {limits}.")
    try:
        # In a notebook the bar would leave a widget or a warning above the report.
        with (
            show_warmup(sys.stdout.isatty(), None) as monitor,
            problem.evaluator.attach_monitor(monitor),
        ):
            exploration = budget.run_exploration([points[-1]], rng, ExplorationOptions())
    except Exception as error:  # the run never evaluated that point, so fails_on may not list it
        reason = f"The search for unvisited mass stopped at {type(error).__name__}: {error}"
        return _mark_skipped(current, reason, "If that is a failed solve, list it in fails_on.")
    if exploration is None:
        reason = "The search for unvisited mass could not fit a mode."
        return _mark_skipped(
            current, reason, "Raise max_solves." if problem.get_objective() else ""
        )
    if exploration.is_full:
        return _mark_skipped(current, "There are too many modes to search for unvisited ones.")
    mixture, points = exploration.mixture, points[get_spaced_indices(len(points), _MAX_DRAW_COUNT)]
    responsibilities = mixture.compute_log_responsibilities(exploration.window.wrap(points))
    visited = np.exp(responsibilities).mean(axis=1)
    missed = float(mixture.masses[visited < _MISSED_RATIO * mixture.masses].sum())
    if missed > _CAUTION_MASS:
        text = f"Regions that no chain visited hold about {missed:.0%} of the posterior's mass."
        return Finding("problem" if missed > _PROBLEM_MASS else "caution", text, missed, advice)
    if not exploration.is_complete:
        return _mark_skipped(
            current, "The search for unvisited mass stopped early.", "Raise max_solves."
        )
    return _add_sentence(current, "An independent search found no unvisited mass.")


def _mark_skipped(finding: Finding, reason: str, advice: str = "") -> Finding:
    """Return `finding` with "skipped" in place of "ok": unvisited mass is not ruled out."""
    status = "skipped" if finding.status == "ok" else finding.status
    return _add_sentence(finding, reason)._replace(status=status, advice=finding.advice or advice)


def _add_sentence(finding: Finding, sentence: str) -> Finding:
    return finding._replace(finding=f"{finding.finding} {sentence}")
