"""Runs exploration and the pilot under a progress bar, and saves their results in a checkpoint."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from pymc_inverse.graph.dependencies import is_compiled
from pymc_inverse.model.posterior import Problem
from pymc_inverse.runtime.blas import limit_blas_threads
from pymc_inverse.runtime.processes import select_core_count
from pymc_inverse.sampling.checkpoint.journal import SolveJournal
from pymc_inverse.sampling.checkpoint.store import CheckpointStore
from pymc_inverse.sampling.method_selection import Plan, select_method
from pymc_inverse.sampling.warmup_monitor import show_warmup


def run_warmup(
    problem: Problem,
    tune: int | None,
    cores: int | None,
    rng: np.random.Generator,
    store: CheckpointStore | None,
    keywords: Mapping[str, Any],
) -> Plan:
    """Return the plan that `store` holds, or select one and save it there."""
    if saved := store and store.load("plan"):
        return Plan.deserialize(saved)
    journal = None if store is None else SolveJournal(store)
    is_shown = bool(keywords.get("progressbar", True)) and not keywords.get("quiet")
    with limit_blas_threads(), ExitStack() as stack:
        thread_count = select_core_count(cores)
        if thread_count > 1 and is_compiled(problem.log_prior_and_likelihood):
            stack.enter_context(problem.evaluator.use_threads(thread_count))
        if is_shown or journal is not None:
            monitor = stack.enter_context(show_warmup(is_shown, journal))
            stack.enter_context(problem.evaluator.attach_monitor(monitor))
        try:
            plan = select_method(problem, tune, keywords, rng, store)
        finally:
            if journal is not None:
                journal.save()
    if store is not None and journal is not None:
        store.save("plan", plan.serialize())
        journal.delete()
    return plan
