"""The slow solves of exploration, kept so that an interrupted run does not repeat them.

Exploration depends only on the seed and on the results of its solves, so a resumed run replays the
stored results up to the point of interruption.
"""

import time
from collections import Counter
from hashlib import blake2b
from itertools import count
from typing import Any

import numpy as np

from pymc_inverse.runtime.evaluation import RowEvaluator
from pymc_inverse.sampling.checkpoint.serialization import SaveThrottle
from pymc_inverse.sampling.checkpoint.store import CheckpointStore

# A row is stored if it took longer than this, and than writing it at this rate would.
_MIN_SECONDS, _BYTES_PER_SECOND = 5e-4, 1e7
# One stored row in this many is solved again. If it differs, all stored rows are discarded.
_CHECK_INTERVAL, _TOLERANCE = 50, 1e-3


class SolveJournal:
    """Returns stored results, and stores new ones in numbered files."""

    def __init__(self, store: CheckpointStore) -> None:
        self._store, self._throttle = store, SaveThrottle()
        self._stored: dict[str, np.ndarray] = {}
        self._unsaved: dict[str, np.ndarray] = {}
        self._reused_count = 0
        self._occurrences: Counter[bytes] = Counter()
        for self._file_count in count():
            if (saved := store.load(f"solves {self._file_count}")) is None:
                break
            rows = np.split(saved["values"], saved["ends"][:-1])
            self._stored |= zip(saved["keys"].tolist(), rows, strict=True)

    def __call__(self, key: str, evaluate: RowEvaluator, points: np.ndarray) -> np.ndarray:
        """Return the result for each row, evaluating only those that are not stored."""
        keys = [self._compute_key(key, point) for point in points]
        results = [self._stored.pop(row_key, None) for row_key in keys]
        stored = [index for index, result in enumerate(results) if result is not None]
        checked = stored[-self._reused_count % _CHECK_INTERVAL :: _CHECK_INTERVAL]
        self._reused_count += len(stored)
        if checked and not _are_close(evaluate(points[checked]), [results[k] for k in checked]):
            self._stored, results = {}, [None] * len(keys)
        if missing := [index for index, result in enumerate(results) if result is None]:
            start = time.perf_counter()
            rows = evaluate(points[missing])
            seconds = (time.perf_counter() - start) / len(missing)
            for index, row in zip(missing, rows, strict=True):
                results[index] = row
                if seconds > _MIN_SECONDS + row.nbytes / _BYTES_PER_SECOND:
                    self._unsaved[keys[index]] = row
            if self._throttle.is_due():
                self.save()
        return np.array(results)

    def save(self) -> None:
        """Write the rows that are not on disk yet."""
        if self._unsaved:
            rows = list(self._unsaved.values())
            saved = {"keys": np.array(list(self._unsaved)), "values": np.concatenate(rows)}
            with self._throttle:
                ends = np.cumsum([len(row) for row in rows])
                self._store.save(f"solves {self._file_count}", saved | {"ends": ends})
            self._file_count, self._unsaved = self._file_count + 1, {}

    def delete(self) -> None:
        """Remove the files, last first, once the plan has been saved."""
        for index in reversed(range(self._file_count)):
            self._store.delete(f"solves {index}")

    def _compute_key(self, quantity: str, point: np.ndarray) -> str:
        digest = blake2b(quantity.encode() + point.tobytes(), digest_size=12).digest()
        # A stochastic solver gives another result each time that it is called at one point.
        self._occurrences[digest] += 1
        return f"{digest.hex()}-{self._occurrences[digest]}"


def _are_close(actual: np.ndarray, stored: list[Any]) -> bool:
    scale = np.abs(np.nan_to_num(actual, posinf=0, neginf=0)).max()
    return np.allclose(actual, stored, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)
