"""The modes, shifts and symmetries that users specify, in the sampler's flat vector z."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_inverse.backends.numba import CompiledGraph
from pymc_inverse.graph.polynomial_degree import compute_degrees
from pymc_inverse.graph.tensors import as_tensor, concatenate_flat
from pymc_inverse.model.posterior import Problem
from pymc_inverse.model.transforms import (
    NamedValues,
    build_constrained_values,
    build_z,
    evaluate_at,
    get_name,
)
from pymc_inverse.ops.black_box.forward_model import ForwardModel
from pymc_inverse.runtime.evaluation import evaluate_outputs
from pymc_inverse.runtime.target import CompiledFunction
from pymc_inverse.runtime.validation import as_float_array

_MAX_FIELD_ENTRIES = 2**24


class _SettableVariables:
    """The block's variables and the deterministics (fields) that are linear in them."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        block = problem.block
        self.constrained = build_constrained_values(block)
        fields = block.model.deterministics
        graphs = block.express_in_z(fields) if fields else []
        graphs = block.simplify([as_tensor(graph) for graph in graphs])
        degree = compute_degrees(graphs, {block.z: 1})
        self.fields = {f.name: g for f, g in zip(fields, graphs, strict=True) if degree.get(g) == 1}
        self.graphs = {rv.name: graph for rv, graph in self.constrained.items()} | self.fields
        self._pseudoinverses: dict[str, np.ndarray] = {}

    def read_values(self, values: NamedValues, kind: str) -> dict[str, np.ndarray]:
        """Validate a user's dict, and broadcast each value to its variable's shape."""
        if not isinstance(values, Mapping):
            raise TypeError(f"A {kind} is a dict from variable names to values, not {values!r}.")
        arrays = {}
        for key, value in values.items():
            if (name := get_name(key)) not in self.graphs:
                raise ValueError(
                    f"A {kind} names {name!r}, but can set only the step's variables and the "
                    f"deterministics that are linear in them: {list(self.graphs)}."
                )
            if np.shape(value) not in (shape := self.infer_shape(name), ()):
                raise ValueError(
                    f"A {kind} gives {name!r} a value of shape {np.shape(value)}, not {shape}."
                )
            if kind == "shift" and not np.isfinite(value).all():
                raise ValueError(f"A shift of {name!r} must be finite, not {value!r}.")
            arrays[name] = np.full(shape, as_float_array(f"A {kind} of {name!r}", value))
        return arrays

    def infer_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a variable or field."""
        return self.problem.block.infer_shape(self.graphs[name])

    def build_z_with(self, updates: Mapping[str, Any]) -> Variable:
        """Return z after `updates`; a field is set by the minimum-norm change of z."""
        values = {rv: pt.as_tensor(updates.get(rv.name, x)) for rv, x in self.constrained.items()}
        z = build_z(self.problem.block, values)
        for name in (name for name in self.fields if name in updates):
            z += self._get_pseudoinverse(name) @ (updates[name] - self.fields[name]).ravel()
        return z

    def _get_pseudoinverse(self, name: str) -> np.ndarray:
        problem, size = self.problem, math.prod(self.infer_shape(name))
        if max(size, problem.size) * problem.size > _MAX_FIELD_ENTRIES:
            raise ValueError(
                f"{name!r} is too large to invert: its matrix exceeds {_MAX_FIELD_ENTRIES:,} "
                "entries. Set the free variables that it depends on."
            )
        if name not in self._pseudoinverses:
            graph = self.fields[name].ravel()
            field = CompiledGraph(problem.block.z, problem.context, vector=graph)
            basis = np.eye(problem.size + 1, problem.size, -1)  # the origin and unit vectors
            values = evaluate_outputs(field.get_function(), basis, size)
            self._pseudoinverses[name] = np.linalg.pinv((values[1:] - values[0]).T, rcond=1e-10)
        return self._pseudoinverses[name]


def read_modes(problem: Problem, points: Sequence[NamedValues]) -> list[np.ndarray]:
    """Return z for each ``{name: value}``; omitted variables keep their initial values."""
    variables = _SettableVariables(problem)
    graphs = [variables.build_z_with(variables.read_values(point, "mode")) for point in points]
    compiled = CompiledGraph(problem.block.z, problem.context, vector=concatenate_flat(graphs))
    default = problem.from_point(problem.block.example_point)
    modes = evaluate_outputs(compiled.get_function(), default[None], len(points) * problem.size)
    for point, z in zip(points, modes.reshape(len(points), -1), strict=True):
        if not np.isfinite(z).all():
            raise ValueError(f"The mode {point} is not inside the variables' domain.")
    return list(modes.reshape(len(points), -1))


class UserMaps:
    """Shifts, their inverses and symmetries, as one compiled function of z."""

    def __init__(
        self, problem: Problem, shifts: Sequence[NamedValues], symmetries: Sequence[Callable]
    ) -> None:
        variables = _SettableVariables(problem)
        offsets = [variables.read_values(shift, "shift") for shift in shifts]
        changes = [
            {name: variables.graphs[name] + sign * x for name, x in offset.items()}
            for offset in offsets
            for sign in (1, -1)
        ]
        changes += [_apply_symmetry(variables, symmetry) for symmetry in symmetries]
        self.count = len(changes)
        flat = concatenate_flat(variables.build_z_with(change) for change in changes)
        self._compiled = CompiledGraph(problem.block.z, problem.context, vector=flat)

    def get_function(self) -> CompiledFunction:
        """Return the function that writes the concatenated results of all maps."""
        return self._compiled.get_function()


def _apply_symmetry(variables: _SettableVariables, function: Callable) -> dict[str, Variable]:
    """Return the values that a user's symmetry sets, as graphs."""
    problem, inputs = variables.problem, list(variables.graphs)
    z = problem.from_point(problem.block.example_point)
    example = zip(inputs, evaluate_at(problem, list(variables.graphs.values()), z), strict=True)
    changed = list(variables.read_values(function(dict(example)), "symmetry's result"))

    def symmetry(*values: np.ndarray) -> np.ndarray | list[np.ndarray]:
        result = function(dict(zip(inputs, values, strict=True)))
        arrays = [np.asarray(result[name]) for name in changed]
        return arrays if len(arrays) > 1 else arrays[0]

    op = ForwardModel(symmetry, [variables.infer_shape(name) for name in changed])
    return dict(zip(changed, op(*variables.graphs.values(), return_list=True), strict=True))
