"""The variables of a block, and their slices of the flat vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pymc import Model
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_inverse.model.data.compiled import CompiledModel

type Point = Mapping[str, np.ndarray]


def is_continuous(variable: Variable) -> bool:
    """Return whether a variable takes real values."""
    return str(variable.type.dtype).startswith("float")


def is_improper(rv: Variable) -> bool:
    """Return whether a variable has a flat prior."""
    return isinstance(rv.owner.op, FlatRV | HalfFlatRV)


def select_free_variables(
    model: Model, selection: Any = None, with_integers: bool = False
) -> list[Variable]:
    """Return the continuous free variables that `selection` names, in the model's order.

    It takes variables, their value variables or their names. A deterministic, such as a field,
    selects the free variables that it depends on. `with_integers` allows discrete ones.
    """
    if selection is None:
        selected = {rv for rv in model.free_RVs if is_continuous(rv)}
    else:
        items = selection if isinstance(selection, list | tuple) else [selection]
        selected = {rv for item in items for rv in _resolve_variables(model, item)}
        discrete = [rv.name for rv in selected if not is_continuous(rv)]
        if discrete and not with_integers:
            raise ValueError(
                f"{min(discrete)!r} is discrete; assign it to one of PyMC's own steps or ModeJump."
            )
    if not selected:
        raise ValueError("There is no continuous free variable to sample.")
    return [rv for rv in model.free_RVs if rv in selected]


def _resolve_variables(model: Model, item: Any) -> list[Variable]:
    variable = model.named_vars.get(item) if isinstance(item, str) else item
    if isinstance(model, CompiledModel) and isinstance(item, Variable):  # it may be the original's
        variable = {x.name: x for x in [*model.value_vars, *model.unobserved_RVs]}.get(item.name)
    variable = model.values_to_rvs.get(variable, variable)
    if variable in model.deterministics:
        parents = set(ancestors([variable], blockers=model.free_RVs))
        return [rv for rv in model.free_RVs if rv in parents and is_continuous(rv)]
    if variable not in model.free_RVs:
        names = ", ".join(repr(rv.name) for rv in model.free_RVs)
        raise ValueError(f"{item!r} is not a free variable of the model, which has {names}.")
    return [variable]


class Layout:
    """Converts between PyMC's points and a flat float64 vector."""

    def __init__(self, names: Sequence[str], example_point: Point) -> None:
        self.shapes = {name: np.shape(example_point[name]) for name in names}
        self.dtypes = {name: np.asarray(example_point[name]).dtype for name in names}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)

    def flatten(self, point: Point) -> np.ndarray:
        """Return the block's values as one vector."""
        return np.concatenate([np.ravel(point[name]) for name in self.slices], dtype=float)

    def unflatten(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values by name, keeping any leading axes of `flat`."""
        batch = flat.shape[:-1]
        return {
            name: flat[..., part].reshape(batch + self.shapes[name]).astype(self.dtypes[name])
            for name, part in self.slices.items()
        }
