"""Progress reporting for exploration and the pilot run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from pymc.progress_bar import CustomProgress, default_progress_theme
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn

from pymc_inverse.runtime.evaluation import RowEvaluator
from pymc_inverse.sampling.checkpoint.journal import SolveJournal


class WarmupMonitor:
    """A `Monitor` that shows its progress as text, and passes each chunk through `journal`."""

    def __init__(
        self, show_text: Callable[[str], None], journal: SolveJournal | None = None
    ) -> None:
        self._show_text, self._journal = show_text, journal

    def __call__(self, key: str, evaluate: RowEvaluator, points: np.ndarray) -> np.ndarray:
        """Evaluate a chunk of rows."""
        return self._journal(key, evaluate, points) if self._journal else evaluate(points)

    def report_progress(self, stage: str, solve_count: int) -> None:
        """Show the stage and the count of solves."""
        self._show_text(f"{stage}: {solve_count:,} solves")


@contextmanager
def show_warmup(is_shown: bool, journal: SolveJournal | None) -> Iterator[WarmupMonitor]:
    """Show a progress bar while the block runs, and remove it afterwards."""
    progress = CustomProgress(
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=Console(theme=default_progress_theme),
        transient=True,
        disable=not is_shown,
    )
    with progress:
        task = progress.add_task("Compiling the model", total=None)
        yield WarmupMonitor(lambda text: progress.update(task, description=text), journal)
