"""Records the density at a few draws, so that a change in the posterior's region is found."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from pymc_inverse.model.variables import Point
from pymc_inverse.sampling.checkpoint.store import PROBES, CheckpointStore

_MAX_PROBE_COUNT, _MAX_BYTES = 16, 2**25
# The probes are saved whenever the number of draws has grown by this factor.
_GROWTH_FACTOR = 4


@dataclass(eq=False)
class _Probe:
    point: Point
    densities: np.ndarray | None = None


class DrawProbes:
    """Keeps the draws at which some coordinates are extreme, and those at recent saves.

    A cap, a clamp or a new branch in a solver usually acts in a tail. The schedule does not depend
    on the clock, and the number of solves grows as the logarithm of the number of draws.
    """

    def __init__(self, store: CheckpointStore, example: Point) -> None:
        self._store = store
        sizes = {name: np.size(value) for name, value in example.items() if np.size(value)}
        probe_count = min(max(_MAX_BYTES // (8 * sum(sizes.values())), 2), _MAX_PROBE_COUNT)
        coordinate_count = 3 * probe_count // 8
        per_variable = math.ceil(coordinate_count / len(sizes))
        self._coordinates = [
            (name, index)
            for name, size in sizes.items()
            for index in np.linspace(0, size - 1, min(per_variable, size), dtype=int).tolist()
        ][:coordinate_count]
        self._maxima = np.full(2 * len(self._coordinates), -np.inf)  # of x, and then of -x
        self._extreme: dict[int, _Probe] = {}
        self._recent: deque[_Probe] = deque(maxlen=probe_count - len(self._maxima))
        self._is_sampling, self._draw_count, self._next_save = False, 0, 1
        if saved := store.load(PROBES):
            for probe in map(_Probe, saved["points"], saved["densities"], strict=True):
                self._recent.append(probe)
                if saved["is_sampling"]:
                    self._update_extremes(probe)
            self._is_sampling = saved["is_sampling"]

    def record_draw(self, point: Point, is_tuning: bool, is_last: bool) -> None:
        """Record a draw as a candidate probe; `is_last` marks the last draw of its chain."""
        if is_tuning and self._is_sampling:
            return
        if not (is_tuning or self._is_sampling):  # tuning draws may be far from the posterior
            self._recent.clear()
            self._is_sampling, self._draw_count, self._next_save = True, 0, 1
        probe = _Probe({name: np.array(value) for name, value in point.items()})
        if not is_tuning:
            self._update_extremes(probe)
        self._draw_count += 1
        if is_last or self._draw_count >= self._next_save:
            self._next_save = _GROWTH_FACTOR * self._draw_count
            self._recent.append(probe)
            self._save()

    def _update_extremes(self, probe: _Probe) -> None:
        values = [float(probe.point[name].flat[index]) for name, index in self._coordinates]
        for index, value in enumerate([*values, *(-x for x in values)]):
            if value > self._maxima[index]:
                self._maxima[index], self._extreme[index] = value, probe

    def _save(self) -> None:
        probes = list(dict.fromkeys([*self._extreme.values(), *self._recent]))
        for probe in probes:
            if probe.densities is None:
                [probe.densities] = self._store.density.evaluate([probe.point])
        saved = {
            "points": [probe.point for probe in probes],
            "densities": np.array([probe.densities for probe in probes]),
            "is_sampling": self._is_sampling,
        }
        self._store.save(PROBES, saved)
