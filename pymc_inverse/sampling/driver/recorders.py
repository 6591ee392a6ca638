"""The two ways to take a step's draws and compute the stored variables from them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.backends.ndarray import NDArray
from pytensor.tensor.random.type import RandomType

from pymc_inverse.graph.cloning import find_shared
from pymc_inverse.model.results import Quantities, select_variables
from pymc_inverse.model.variables import Point
from pymc_inverse.sampling.checkpoint.draws import Column
from pymc_inverse.steps.base import Step


class Draws(NamedTuple):
    """Consecutive draws of a chain."""

    length: int
    columns: list[np.ndarray]  # the stored variables and then the statistics, with a row per draw
    points: list[Point]  # all draws as PyMC points, or only the last
    last_stats: list[dict[str, Any]]


class Recorder:
    """Takes one draw at a time from any PyMC step, and evaluates the variables as PyMC does."""

    def __init__(
        self, model: pm.Model, step: Any, var_names: Sequence[str] | None, example: Point
    ) -> None:
        self.model, self.var_names, self.example = model, var_names, example
        self.stats = [
            (index, name, dtype)
            for index, dtypes in enumerate(step.stats_dtypes)
            for name, dtype in dtypes.items()
            if np.dtype(dtype) != object and name != "tune"
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not name.startswith("_")}

    def list_variables(self, step: Any) -> list[Column]:
        """Compile the stored variables, and return their names, shapes and dtypes."""
        trace = self._trace
        return [(name, trace.var_shapes[name], trace.var_dtypes[name]) for name in trace.varnames]

    def take_tuning_draws(self, step: Any, point: Point, count: int, needs_points: bool) -> Draws:
        """Take up to `count` draws that are not stored, starting from `point`."""
        point, stats = step.step(point)
        return Draws(1, [], [point], stats)

    def take_draws(self, step: Any, point: Point, count: int, needs_points: bool) -> Draws:
        """Take up to `count` draws after tuning, starting from `point`."""
        point, stats = step.step(point)
        values = self._trace.fn(*(point[x.name] for x in self.model.value_vars))
        row = [*values, *(stats[index].get(name, 0) for index, name, _ in self.stats)]
        return Draws(1, [np.array([value]) for value in row], [point], stats)

    @cached_property
    def _trace(self) -> NDArray:
        graphs = self.model.replace_rvs_by_values(select_variables(self.model, self.var_names))
        return NDArray(model=self.model, vars=graphs, test_point=self.example)


class BlockRecorder(Recorder):
    """Takes a block of draws in compiled code, from a step that has all free variables."""

    _quantities: Quantities | None = None

    def list_variables(self, step: Step) -> list[Column]:
        """Compile the stored variables, and return their names, shapes and dtypes."""
        quantities = self.get_quantities(step)
        quantities.compile()
        return [(name, shape, quantities.dtypes[name]) for name, shape in quantities.shapes.items()]

    def take_tuning_draws(self, step: Step, point: Point, count: int, needs_points: bool) -> Draws:
        """Take up to `count` draws that are not stored: a block, if they are only a burn-in."""
        if step.is_adapting:
            return super().take_tuning_draws(step, point, count, needs_points)
        return _describe_block(step, *step.draw_block(point, count), needs_points)

    def take_draws(self, step: Step, point: Point, count: int, needs_points: bool) -> Draws:
        """Take `count` draws after tuning, starting from `point`."""
        positions, point, stats = step.draw_block(point, count)
        quantities = self.get_quantities(step)
        flat, log_determinants = quantities.evaluate_with_log_determinants(positions)
        stats["model_logp"] = stats["model_logp"] - log_determinants
        columns = [
            *quantities.unflatten(flat).values(),
            *(np.broadcast_to(stats.get(name, 0), count) for _, name, _ in self.stats),
        ]
        draws = _describe_block(step, positions, point, stats, needs_points)
        return draws._replace(columns=columns)

    def get_quantities(self, step: Step) -> Quantities:
        """Return the stored variables in the step's coordinates, which new data can change."""
        if self._quantities is None or self._quantities.problem.block is not step.problem.block:
            self._quantities = Quantities(step.problem, self.var_names)
        return self._quantities


def _describe_block(
    step: Step, positions: np.ndarray, last: Point, stats: dict[str, Any], needs_points: bool
) -> Draws:
    problem, others = step.problem, positions[:-1] if needs_points else ()
    points = [problem.layout.unflatten(problem.to_values(z)[0]) for z in others]
    last_stats = {name: x[-1] if np.ndim(x) else x for name, x in stats.items()}
    return Draws(len(positions), [], [*points, last], [last_stats])


def is_complete_step(step: Any, model: pm.Model) -> bool:
    """Return whether `step` is one of the package's steps, for all free variables of `model`."""
    return isinstance(step, Step) and step.model is model and step.rvs == model.free_RVs


def select_recorder(
    model: pm.Model, step: Any, var_names: Sequence[str] | None, example: Point
) -> Recorder:
    """Return a `BlockRecorder` if the step fills blocks, unless a variable is complex or random."""
    variables = select_variables(model, var_names)
    is_real = all(np.dtype(x.type.dtype).kind in "biuf" for x in variables)
    if is_real and is_complete_step(step, model) and step.chain.transition.can_fill_blocks:
        step.refresh_problem(example)
        recorder = BlockRecorder(model, step, var_names, example)
        shared = find_shared([recorder.get_quantities(step).graph])
        if not any(isinstance(x.type, RandomType) for x in shared):
            return recorder
    return Recorder(model, step, var_names, example)
