"""Converts a filter's flat states to the model's named variables."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import xarray as xr
from numba import njit
from pytensor.compile import Function
from pytensor.graph.basic import Variable

from pymc_inverse.filters.angles import concatenate_indices, unwrap_angles
from pymc_inverse.filters.base import FilterMethod, WeightedSample
from pymc_inverse.graph.tensors import concatenate_flat
from pymc_inverse.model.results import build_dataset, select_variables
from pymc_inverse.model.variables import Layout
from pymc_inverse.runtime.parallel import RowFunction


class FilterOutputs:
    """Evaluates the recorded `variables`, and the moments of those `tracked` in the history."""

    def __init__(self, method: FilterMethod, var_names: Sequence[str] | None) -> None:
        self.method, self.space = method, method.space
        recorded = select_variables(self.space.model, var_names)
        self.variables = [x for x in recorded if x in self.space.output_variables]
        named = [x for x in self.variables if not x.name.endswith("_white_")]
        self.tracked = list(filter(self.space.depends_only_on_state, named))
        # The state itself needs no evaluation, which would dominate the cost of a cheap update.
        evolving = list(self.space.dynamics.next_values) if self.space.dynamics else None
        self.tracks_raw_state = self.tracked == evolving == self.space.state

    def compute_moments(self, sample: WeightedSample) -> np.ndarray:
        """Return the means and the sds of the history's variables, as two rows."""
        states, weights = sample
        if not self.tracks_raw_state:
            function, layout = self._tracked_evaluator
            states = self.method.workers(function, states, 1.0, layout.size)[1]
        states = unwrap_angles(self._angle_indices, states, weights)
        if weights is None:
            return np.array([states.mean(axis=0), states.std(axis=0, ddof=1)])
        return _compute_weighted_moments(states, weights)

    def build_history(self, moments: Sequence[np.ndarray], times: xr.Coordinates) -> xr.Dataset:
        """Return the moments of each update as a dataset on (statistic, time)."""
        layout = self._history_layout
        [dim] = map(str, times.dims)
        stack = np.reshape(moments, (len(moments), 2, layout.size)).swapaxes(0, 1)
        labeled = build_dataset(self.space.model, layout.unflatten(stack), ("statistic", dim))
        return labeled.assign_coords(statistic=["mean", "sd"]).assign_coords(times)

    def evaluate_draws(self, states: np.ndarray) -> dict[str, np.ndarray]:
        """Return each variable as (chain, draw, ...), at the data that the context holds."""
        function, shape_function = self._variable_functions
        layout = self._build_layout(shape_function, self.variables, states[0])
        flat = self.method.workers(function, states, 1.0, layout.size)[1]
        values = layout.unflatten(flat[None])
        return {x.name: values[x.name].astype(x.type.dtype, copy=False) for x in self.variables}

    def evaluate_observed(self) -> dict[str, np.ndarray]:
        """Return the data that the context holds, by observed variable."""
        values = self._observed_function(np.zeros(self.space.size), *self.method.context.values)
        return {x.rv.name: value for x, value in zip(self.space.observed, values, strict=True)}

    def _build_layout(
        self, shape_function: Function, variables: list[Variable], state: np.ndarray
    ) -> Layout:
        shapes = shape_function(state, *self.method.context.values)
        examples = {x.name: np.empty(shape) for x, shape in zip(variables, shapes, strict=True)}
        return Layout(list(examples), examples)

    def _compile_variables(self, variables: list[Variable]) -> tuple[RowFunction, Function]:
        """Return functions of the variables' concatenated values, and of their shapes."""
        space = self.space
        graphs = space.rewrite_in_state(variables) if variables else []
        values = self.method.compile_rows(space.x, vector=concatenate_flat(graphs or [space.x[:0]]))
        return values, space.compile_function([graph.shape for graph in graphs])

    @property
    def _history_layout(self) -> Layout:
        return self.space.layout if self.tracks_raw_state else self._tracked_evaluator[1]

    @cached_property
    def _angle_indices(self) -> np.ndarray:
        return concatenate_indices(self.space.find_periodic(self._history_layout))

    @cached_property
    def _tracked_evaluator(self) -> tuple[RowFunction, Layout]:
        function, shape_function = self._compile_variables(self.tracked)
        return function, self._build_layout(shape_function, self.tracked, np.zeros(self.space.size))

    @cached_property
    def _variable_functions(self) -> tuple[RowFunction, Function]:
        return self._compile_variables(self.variables)

    @cached_property
    def _observed_function(self) -> Function:
        graphs = self.space.rewrite_in_state([x.data for x in self.space.observed])
        return self.space.compile_function(graphs)


@njit(cache=True, fastmath={"contract", "reassoc"})
def _compute_weighted_moments(states: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted means and sds, skipping rows of zero weight, which may hold NaN."""
    moments = np.empty((2, states.shape[1]))
    for j in range(states.shape[1]):
        mean = variance = 0.0
        for i in range(len(weights)):
            mean += weights[i] * states[i, j] if weights[i] > 0 else 0.0
        for i in range(len(weights)):
            variance += weights[i] * (states[i, j] - mean) ** 2 if weights[i] > 0 else 0.0
        moments[0, j], moments[1, j] = mean, np.sqrt(variance)
    return moments
