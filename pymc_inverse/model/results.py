"""Converts flat vectors to the model's named variables, and those to a DataTree."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.tensors import as_tensor, concatenate_flat
from pymc_inverse.model.coordinates import assign_model_coords, encode_model_coords
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.variables import Point
from pymc_inverse.runtime.arrays import split_vector
from pymc_inverse.runtime.evaluation import evaluate_outputs
from pymc_inverse.runtime.target import call_on_rows
from pymc_inverse.runtime.validation import check_allocation


def select_variables(model: pm.Model, var_names: Sequence[str] | None) -> list[Variable]:
    """Return the free variables and deterministics to keep."""
    variables = {variable.name: variable for variable in model.unobserved_RVs}
    if isinstance(var_names, str) or (var_names is not None and not len(var_names)):
        raise ValueError(f"var_names must be a list of at least one name, not {var_names!r}.")
    if missing := [name for name in var_names or () if name not in variables]:
        raise ValueError(f"var_names has {missing}, but the model has only {list(variables)}.")
    return [x for name, x in variables.items() if var_names is None or name in var_names]


def check_memory(
    model: pm.Model, point: Point, var_names: Sequence[str] | None, count: int
) -> None:
    """Raise ValueError if `count` draws exceed the memory limit; unknown lengths count as 1."""
    shapes = [
        np.shape(point[model.rvs_to_values[x].name]) if x in model.free_RVs else x.type.shape
        for x in select_variables(model, var_names)
    ]
    size = sum(math.prod(n or 1 for n in shape) for shape in shapes)
    check_allocation("The draws", count * size, "Reduce draws, or store less with var_names.")


class Quantities:
    """The free variables and deterministics of a model, as one compiled function of z."""

    def __init__(self, problem: Problem, var_names: Sequence[str] | None = None) -> None:
        block = problem.block
        variables = select_variables(block.model, var_names)
        graphs = block.simplify([as_tensor(graph) for graph in block.express_in_z(variables)])
        self.shapes = {x.name: block.infer_shape(g) for x, g in zip(variables, graphs, strict=True)}
        self.dtypes = {x.name: x.type.dtype for x in variables}
        self.size = sum(map(math.prod, self.shapes.values()))
        self.problem, self.graph = problem, concatenate_flat(graphs)

    @cached_property
    def _compiled(self) -> CompiledGraph:
        block = self.problem.block
        scalars = block.log_determinant, 0.0
        return CompiledGraph(block.z, self.problem.context, scalars, self.graph)

    def compile(self) -> None:
        """Compile the function now."""
        self._compiled.get_function()

    def evaluate_flat(self, points: np.ndarray) -> np.ndarray:
        """Return the concatenated values of all variables, for each row of z."""
        return evaluate_outputs(self._compiled.get_function(), points, self.size)

    def evaluate_with_log_determinants(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `evaluate_flat`, and the log Jacobian of the whitening, without using the GIL."""
        flat = np.empty((len(points), self.size))
        return flat, call_on_rows(self._compiled.get_function(), points, flat, False)

    def unflatten(self, flat: np.ndarray, cast: bool = True) -> dict[str, np.ndarray]:
        """Split the last axis into the variables, cast to their own dtypes."""
        parts = zip(self.dtypes.items(), split_vector(flat, [*self.shapes.values()]), strict=True)
        return {name: x.astype(dtype if cast else float, copy=False) for (name, dtype), x in parts}


def build_dataset(
    model: pm.Model, values: Mapping[str, Any], sample_dims: Sequence[str] = ()
) -> xr.Dataset:
    """Label arrays with the model's dims and coords."""
    from arviz_base import dict_to_dataset  # slow to import, as it loads JAX if that is installed

    coords, dims = coords_and_dims_for_inferencedata(model)
    coords |= encode_model_coords(model)
    for name, value in values.items():  # a filter's data can be longer than the coords
        for dim, length in zip(
            dims.get(name, ()), np.shape(value)[len(sample_dims) :], strict=False
        ):
            if dim in coords and len(coords[dim]) != length:
                del coords[dim]
    labeled = dict_to_dataset(
        values,
        # Passing the library itself would search the file system for its version.
        attrs={"inference_library": "pymc", "inference_library_version": pm.__version__},
        coords=coords,
        dims=dims,
        sample_dims=list(sample_dims),
        check_conventions=False,
    )
    return assign_model_coords(labeled, model)


def build_chain_dataset(values: dict[str, Any], *dims: str) -> xr.Dataset:
    """Label values that have one entry for each run, along any further `dims`."""
    data = xr.Dataset({name: (("chain", *dims), np.array(x)) for name, x in values.items()})
    return data.assign_coords({dim: np.arange(size) for dim, size in data.sizes.items()})


def build_data_tree(
    model: pm.Model,
    posterior: Mapping[str, np.ndarray],
    stats: Mapping[str, np.ndarray],
    **groups: xr.Dataset,
) -> xr.DataTree:
    """Return a result in the form that `pm.sample` gives."""
    groups = {
        "posterior": build_dataset(model, posterior, ("chain", "draw")),
        "sample_stats": build_dataset(pm.Model(model=None), stats, ("chain", "draw")),
        "observed_data": build_dataset(model, find_observations(model)),
        "constant_data": build_dataset(model, find_constants(model)),
    } | groups
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if len(group)})
