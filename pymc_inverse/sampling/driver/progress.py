"""PyMC's progress bars, advanced by many draws at a time."""

from typing import Any

from pymc.progress_bar import MCMCProgressBarManager


class SliceProgress(MCMCProgressBarManager):
    """Shows each chain's count of draws, including those from before a run was resumed."""

    def __init__(self, step: Any, chains: int, tune: int, **options: Any) -> None:
        super().__init__(step, chains, 0, tune, **options)
        self._tune, self._counts = tune, [0] * chains

    def show(self, chain: int, draw_count: int, stop_count: int, stats: Any = None) -> None:
        """Show that `chain` has `draw_count` of `stop_count` draws; both include tuning."""
        advance, self._counts[chain] = draw_count - self._counts[chain], draw_count
        counts = self._counts if self.combined_progress else [draw_count]
        is_failing, fields = (False, {}) if stats is None else self._extract_stats(stats)
        shown_count = sum(max(count - self._tune, 0) for count in counts) or sum(counts)
        self._backend.update(
            task_id=0 if self.combined_progress else chain,
            advance=advance,
            failing=is_failing,
            stats={**fields, "draw": shown_count},
            is_last=False,
            total=stop_count * len(counts),
        )
