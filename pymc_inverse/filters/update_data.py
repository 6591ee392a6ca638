"""A model's `pm.Data` as inputs that change at every update."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc import Model
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_inverse.backends.base import Context
from pymc_inverse.graph.tensors import cast_like
from pymc_inverse.model.data.compiled import get_cache
from pymc_inverse.model.data.validation import (
    align_labels,
    cast_array,
    get_dims,
    infer_dim_lengths,
    to_float_array,
)
from pymc_inverse.model.transforms import get_name

type Inputs = list[np.ndarray]


def find_shared_inputs(graphs: Sequence[Variable], blockers: Iterable[Variable]) -> list[Variable]:
    """Return the shared variables that `graphs` read, stopping the traversal at `blockers`."""
    shared = [x for x in ancestors(graphs, list(blockers)) if isinstance(x, SharedVariable)]
    return [x for x in shared if not isinstance(x.type, RandomType)]


class UpdateData:
    """The data and dim lengths that `graphs` read, and a mask of the active likelihood terms.

    A term is active in the updates that give any of its data, or only in the first if it has none,
    so no observation is used twice. The model is not modified.
    """

    def __init__(self, model: Model, graphs: Sequence[Variable], state: Sequence[Variable]) -> None:
        self.model = model
        self.terms = model.observed_RVs + model.potentials
        sources = [find_shared_inputs([model.rvs_to_values.get(t, t)], state) for t in self.terms]
        used = set(find_shared_inputs([*graphs, *self.terms], state)).union(*sources)
        lengths = {dim: x for dim, x in model.dim_lengths.items() if x in used}
        data = [x for x in model.data_vars if x in used]
        shared = [*data, *lengths.values()]
        self.input_indices = {x.name: index for index, x in enumerate(data)}
        self.length_indices = {dim: len(data) + index for index, dim in enumerate(lengths)}
        self.term_sources = [{x.name for x in xs} & self.input_indices.keys() for xs in sources]
        self.observed_names = set[str]().union(*self.term_sources[: len(model.observed_RVs)])
        self.fixed_dims = {d for x in state for d in get_dims(model, x.name)}

        # Counts are stored as floats, so that NaN can mark a missing one.
        dtypes = ["float64" if x.name in self.observed_names else x.type.dtype for x in shared]
        inputs = [pt.tensor(dtype=dtypes[k], shape=x.type.shape) for k, x in enumerate(shared)]
        self.replacements = {x: cast_like(x, new) for x, new in zip(shared, inputs, strict=True)}
        self.nullable_replacements = {
            x: new if new.dtype != x.type.dtype and x.type.dtype[0] != "f" else self.replacements[x]
            for x, new in zip(shared, inputs, strict=True)
        }
        self.term_mask = pt.tensor(dtype="float64", shape=(len(self.terms),))
        variables = {f"input {index}": x for index, x in enumerate([*inputs, self.term_mask])}
        self.context = Context(variables, get_cache(model))
        values = [np.array(x.get_value(), dtype) for x, dtype in zip(shared, dtypes, strict=True)]
        self.initial_inputs: Inputs = [*values, np.ones(len(self.terms))]
        self.context.set(self.initial_inputs)
        self._term_masks: dict[tuple[bool | str, ...], np.ndarray] = {}

    def read_inputs(self, data: Mapping[Any, Any], previous: Inputs, is_first: bool) -> Inputs:
        """Return the inputs of an update. Data that it does not give keep their values."""
        if not hasattr(data, "items"):
            raise TypeError(f"data must be a dict like {{name: value}}, not {type(data).__name__}.")
        inputs, names, is_resized = previous.copy(), [], False
        orders: dict[str, pd.Index] = {}
        for key, value in data.items():
            names.append(name := get_name(key))
            index = self.get_input_index(name)
            select_order = partial(self._select_label_order, orders, name)
            dims = get_dims(self.model, name)
            value = align_labels(name, value, dims, self.model.coords, select_order)
            inputs[index] = self._validate_array(name, value, previous[index])
            is_resized |= inputs[index].shape != previous[index].shape
        if is_resized:
            self._update_dim_lengths(inputs, names)
        if (key := (is_first, *names)) not in self._term_masks:
            is_active = [not x.isdisjoint(names) if x else is_first for x in self.term_sources]
            self._term_masks[key] = np.array(is_active, dtype=float)
        inputs[-1] = self._term_masks[key]
        return inputs

    def get_input_index(self, name: str) -> int:
        """Return the index of a `pm.Data` among the inputs."""
        if name not in self.input_indices:
            raise ValueError(
                f"{name!r} is not a pm.Data of the likelihood or the transition, which have "
                f"{list(self.input_indices)}. Data that only the prior reads cannot be updated."
            )
        return self.input_indices[name]

    def _validate_array(self, name: str, value: Any, previous: np.ndarray) -> np.ndarray:
        array = to_float_array(name, value)
        if array.ndim != previous.ndim:
            if array.size > 1 or (array.size == 0 and previous.ndim != 1):
                raise ValueError(f"{name!r} must have {previous.ndim} axes; got {array.shape}.")
            # A scalar is a single value, but a scalar NaN marks the entire observation as missing.
            is_missing = array.size and np.isnan(array.item()) and name in self.observed_names
            shape = (array.size,) * previous.ndim
            array = np.full(previous.shape, np.nan) if is_missing else array.reshape(shape)
        if np.isinf(array).any() or (name not in self.observed_names and np.isnan(array).any()):
            raise ValueError(f"{name!r} is not finite. Only observations may be missing, as NaN.")
        return cast_array(name, array, previous.dtype)

    def _select_label_order(
        self, orders: dict[str, pd.Index], name: str, dim: str, labels: pd.Index
    ) -> pd.Index:
        """Return the model's labels for `dim` if the data must match them, otherwise `labels`.

        `orders` records the result, so that all data of an update have the same order.
        """
        if dim in orders or not self.model.coords.get(dim):
            return orders.setdefault(dim, labels)
        model_labels = pd.Index(self.model.coords[dim]).to_flat_index()
        # New numeric or time labels may index repeated measurements; strings identify sites.
        is_named = labels.isin(model_labels).any() or pd.api.types.is_string_dtype(model_labels)
        is_permutation = len(labels) == len(model_labels) and model_labels.isin(labels).all()
        is_site_list = is_named and self._has_fixed_sites(name)
        must_match = dim in self.fixed_dims or is_permutation or is_site_list
        return orders.setdefault(dim, model_labels if must_match else labels)

    def _has_fixed_sites(self, name: str) -> bool:
        """Return whether `name` is observed and no other data (locations) share its dims."""
        others = self.input_indices.keys() - self.observed_names
        other_dims = {dim for other in others for dim in get_dims(self.model, other)}
        return name in self.observed_names and other_dims.isdisjoint(get_dims(self.model, name))

    def _update_dim_lengths(self, inputs: Inputs, names: list[str]) -> None:
        shapes = {name: inputs[self.input_indices[name]].shape for name in names}
        fixed = {
            dim: len(x) for dim, x in self.model.coords.items() if x and dim in self.fixed_dims
        }
        lengths = infer_dim_lengths(self.model, shapes, fixed)
        for dim in lengths.keys() & self.length_indices.keys():
            index = self.length_indices[dim]
            inputs[index] = np.array(lengths[dim], dtype=inputs[index].dtype)
