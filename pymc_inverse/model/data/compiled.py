"""`compile_model`: a model whose compiled code serves any values of its `pm.Data`.

Each `CompiledModel` is a separate copy of the PyMC graph with its own data, and each call of a
sampler builds a new `Problem` from it. So no result that depends on the data is ever reused. The
copies share only a `GraphCache` of rewritten and compiled graphs, in which the data are inputs.
"""

import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import pandas as pd
from pymc import Model, modelcontext
from pymc.model.core import BaseModel, FrozenModel
from pymc.pytensorf import PointFunc
from pymc.util import hashable, makeiter
from pytensor.compile import Mode, SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.random.type import RandomType

from pymc_inverse.graph.cache import NO_CACHE, BoundFunction, GraphCache
from pymc_inverse.graph.cloning import clone_graphs, find_shared, infer_static_shapes, is_dense
from pymc_inverse.model.data.cloning import (
    clone_model,
    get_shared_variables,
    replace_tagged_variables,
    tag_variables,
)
from pymc_inverse.model.data.validation import (
    Coords,
    align_labels,
    cast_array,
    get_dims,
    infer_dim_lengths,
    to_float_array,
)


def compile_model(model: Model | None = None) -> CompiledModel:
    """Return a copy of a model that is compiled once, and then sampled with any data.

    Each function is compiled when a method first needs it. Later calls reuse it, for this object
    and for every result of its `with_data`.

    Parameters
    ----------
    model : Model, optional
        By default, the model in context. Later changes to it do not affect the copy.

    Returns
    -------
    CompiledModel
        An immutable PyMC model, which every sampler, fit, step and diagnostic takes as `model`.

    Examples
    --------
    >>> import pymc as pm, pymc_inverse as pmi
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Normal("u"), 1, observed=pm.Data("measured", 0.0))
    >>> compiled = pmi.compile_model(model)
    >>> fits = [pmi.laplace(model=compiled.with_data(measured=value)) for value in (2.0, 6.0)]
    >>> [round(float(fit["mode"]["u"]), 6) for fit in fits]
    [1.0, 3.0]
    """
    if not isinstance(model := modelcontext(model), BaseModel):
        raise TypeError(f"model must be a PyMC model, not a {type(model).__name__}.")
    if isinstance(model, CompiledModel):
        return model
    tag_variables(model)
    values = {name: x.get_value() for name, x in get_shared_variables(model).items()}
    compiled = _Template(clone_model(model, values)[0]).instantiate(values, model.coords)
    if any(1 in np.shape(value) for value in values.values()):  # such data would broadcast
        compiled._check_shapes()
    return compiled


class CompiledModel(FrozenModel):
    """An immutable PyMC model that shares its compiled code with the results of `with_data`.

    Build one with `compile_model`.
    """

    _template: _Template
    _clones: dict[Variable, Variable]  # this model's variables, by those of the template

    def with_data(
        self,
        data: Mapping[Any, Any] | None = None,
        /,
        *,
        coords: Coords | None = None,
        **named: Any,
    ) -> CompiledModel:
        """Return a model with new values of `pm.Data`, which shares this one's compiled code.

        This model is not changed, and the values are copied.

        Parameters
        ----------
        data : dict, optional
            Values by name, for names that are not Python identifiers.
        coords : dict, optional
            New labels by dim. A dim that has labels needs them if its length changes.
        **named
            Values by name. Each must have the original's number of axes, and no NaN. pandas and
            xarray objects are put in the order of the model's dims and labels. An axis with another
            name is matched to a dim by its labels.
        """
        if not isinstance(data, Mapping | None):
            raise TypeError(f"data must be a dict like {{name: value}}, not {type(data).__name__}.")
        coords = {dim: tuple(labels) for dim, labels in (coords or {}).items()}
        if unknown := [dim for dim in coords if dim not in self.coords]:
            raise ValueError(f"coords has {unknown}, but the model has only {list(self.coords)}.")
        labels = self.coords | coords
        given = {self._get_data_name(key): x for key, x in {**(data or {}), **named}.items()}
        updates = {name: self._validate_value(name, x, labels) for name, x in given.items()}
        values = self._get_values()
        is_resized = any(np.shape(x) != np.shape(values[name]) for name, x in updates.items())
        is_resized |= any(len(x) != len(self.coords[dim] or ()) for dim, x in coords.items())
        values |= updates
        if not is_resized:
            return self._template.instantiate(values, labels)
        lengths = self._infer_dim_lengths(values, coords)
        values |= {dim: np.array(lengths[dim]) for dim in lengths if dim in values}
        resized = self._template.instantiate(values, labels)
        resized._check_shapes()
        return resized

    def set_data(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Raise TypeError, since the model is immutable."""
        raise TypeError(
            "A CompiledModel is immutable. Call its with_data for a copy with new data, or change "
            "the original model and compile it again."
        )

    set_dim = register_rv = set_data

    def __reduce__(self) -> Any:
        return _restore_model, (self._template.serialized, self._get_values(), self.coords)

    def logp(self, vars: Any = None, jacobian: bool = True, sum: bool = True) -> Any:
        """Return the log density as `Model.logp` does, from a graph that is derived once."""
        template, originals = self._template.model, {new: x for x, new in self._clones.items()}
        terms = vars if vars is None else tuple(originals.get(x, x) for x in makeiter(vars))
        graphs = self._template.cache.get_or_build(
            ("logp", terms, jacobian, sum),
            lambda: replace_tagged_variables(
                template, makeiter(template.logp(terms, jacobian, sum))
            ),
        )
        clones = clone_graphs(graphs, dict(self._clones))
        return clones[0] if sum else clones

    def replace_rvs_by_values(self, graphs: Sequence[Variable], **keywords: Any) -> list[Variable]:
        """Replace the random variables of this model, or of the original, by value variables."""
        graphs = super().replace_rvs_by_values(replace_tagged_variables(self, graphs), **keywords)
        return replace_tagged_variables(self, graphs)  # a transform can be a closure

    def compile_fn(
        self, outs: Any, *, inputs: Any = None, point_fn: bool = True, **options: Any
    ) -> Any:
        """Compile as `Model.compile_fn` does, once for all data."""
        graphs = [getattr(x, "variable", x) for x in makeiter(outs)]
        is_random = any(isinstance(x.type, RandomType) for x in find_shared(graphs))
        is_hashable = all(isinstance(x, str | bool | Mode | None) for x in options.values())
        if inputs is None or is_random or not is_hashable:
            return super().compile_fn(outs, inputs=inputs, point_fn=point_fn, **options)
        function = self._template.cache.compile_function(
            ("compile_fn", *options.items()),
            lambda x, y: Model.compile_fn(self, y, inputs=x, point_fn=False, **options),
            inputs,
            outs,
        )
        return PointFunc(function) if point_fn else function

    def _make_initial_point(
        self, *, overrides: Any = None, jitter_rvs: Any = None, **options: Any
    ) -> Any:
        """Return PyMC's initial point function, compiled once for all data."""
        overrides = {getattr(key, "name", key): x for key, x in (overrides or {}).items()}
        jitter_names = sorted(rv.name for rv in jitter_rvs or ())

        def build(model: CompiledModel) -> Any:
            jitter = {model[name] for name in jitter_names}
            return BaseModel._make_initial_point(
                model, overrides=overrides, jitter_rvs=jitter, **options
            )

        if any(isinstance(x, Variable) for x in overrides.values()):
            return build(self)
        key = (
            "initial point",
            pickle.dumps((overrides, jitter_names, {"return_transformed": True} | options)),
        )
        return BoundFunction(*self._build_once(key, build))

    def _logp_dlogp_function(self, grad_vars: Any, *, initial_point: Any, **options: Any) -> Any:
        """Return the density and gradient for PyMC's NUTS, compiled once for all data."""
        names = tuple(x.name for x in grad_vars)

        def build(model: CompiledModel) -> Any:
            by_name = {x.name: x for x in model.value_vars}
            variables = [by_name[name] for name in names]
            return BaseModel._logp_dlogp_function(
                model, variables, initial_point=initial_point, **options
            )

        shapes = tuple(np.shape(initial_point[x.name]) for x in self.value_vars)
        function, bindings = self._build_once(("gradient", names, shapes, hashable(options)), build)
        function = copy(function)
        function._pytensor_function = BoundFunction(function._pytensor_function, bindings)
        return function

    def _build_once(self, key: Hashable, build: Callable[[CompiledModel], Any]) -> tuple[Any, Any]:
        """Return `build` of a private copy, and the bindings of its shared variables to these."""

        def build_private() -> tuple[Any, dict[str, SharedVariable]]:
            private = self.with_data()
            return build(private), get_shared_variables(private)

        result, private = self._template.cache.get_or_build(key, build_private)
        return result, [(private[name], x) for name, x in get_shared_variables(self).items()]

    def _get_values(self) -> dict[str, Any]:
        return {name: x.get_value(borrow=True) for name, x in get_shared_variables(self).items()}

    def _get_data_name(self, key: Any) -> str:
        names, name = [x.name for x in self.data_vars], str(getattr(key, "name", key))
        if name not in names and not (name in self and self[name].name in names):
            raise ValueError(f"{name!r} is not a pm.Data of the model, which has {names}.")
        return str(self[name].name)

    def _validate_value(self, name: str, value: Any, coords: Coords) -> Any:
        shared = self[name]
        if not is_dense(shared):
            return shared.type.filter(value).copy()

        def select_order(dim: str, labels: pd.Index) -> pd.Index:
            return pd.Index(coords[dim]).to_flat_index() if coords[dim] else labels

        value = align_labels(name, value, get_dims(self, name), coords, select_order)
        array = to_float_array(name, value)
        if array.ndim != shared.ndim:
            raise ValueError(f"{name!r} must have {shared.ndim} axes; got shape {array.shape}.")
        if any(n not in (None, m) for n, m in zip(shared.type.shape, array.shape, strict=True)):
            raise ValueError(
                f"{name!r} has the fixed shape {shared.type.shape}; got {array.shape}."
            )
        if np.isnan(array).any():
            raise ValueError(
                f"{name!r} has NaN, masked values or absent labels, which a pm.Data cannot hold. "
                "Omit those entries, from the other data along their dim too."
            )
        return cast_array(name, array, shared.dtype)

    def _infer_dim_lengths(self, values: Mapping[str, Any], coords: Coords) -> dict[str, int]:
        """Return the length of each dim that has data or new `coords`."""
        shapes = {x.name: np.shape(values[x.name]) for x in self.data_vars}
        lengths = infer_dim_lengths(self, shapes, {dim: len(x) for dim, x in coords.items()})
        for dim, length in lengths.items():
            variable, labels = self.dim_lengths[dim], self.coords[dim]
            if isinstance(variable, Constant) and variable.data != length:
                raise ValueError(f"{dim!r} has the fixed length {variable.data}, not {length}.")
            if labels is not None and dim not in coords and len(labels) != length:
                raise ValueError(
                    f"The length of {dim!r} changes from {len(labels)} to {length}, so it needs "
                    f"new labels: pass coords={{{dim!r}: labels}}."
                )
        return lengths

    def _check_shapes(self) -> None:
        """Raise ValueError if the data's shapes are incompatible with each other or the coords."""
        variables = self.basic_RVs + self.deterministics
        try:
            graphs = infer_static_shapes(variables + self.logp(sum=False))
            lengths = {dim: len(labels) for dim, labels in self.coords.items() if labels}
            for x, graph in zip(variables, graphs, strict=False):
                for dim, length in zip(get_dims(self, x.name), graph.type.shape, strict=False):
                    if length is not None and lengths.get(dim, length) != length:
                        raise ValueError(f"{x.name!r} has length {length} along {dim!r}.")
        except (ValueError, TypeError, IndexError, AssertionError) as error:
            shapes = {x.name: np.shape(x.get_value(borrow=True)) for x in self.data_vars}
            reason = str(error).partition("\n")[0]
            raise ValueError(f"Data of shapes {shapes} do not fit the model: {reason}") from None

    @cached_property
    def _input_shapes(self) -> dict[SharedVariable, tuple[int | None, ...]]:
        """The static shape of each shared variable that is an input of compiled code.

        A length is static if a free variable may depend on it, or if it is 1 and so broadcasts.
        Such a dim length is a constant instead of an input.
        """
        prior_inputs, shapes = set(find_shared(self.free_RVs)), {}
        for name, x in get_shared_variables(self).items():
            value, is_fixed = x.get_value(borrow=True), x in prior_inputs
            if is_dense(x) and not (name in self.dim_lengths and (is_fixed or value == 1)):
                lengths = zip(np.shape(value), x.type.shape, strict=True)
                shapes[x] = tuple(n if is_fixed or n == 1 else static for n, static in lengths)
        return shapes


def get_cache(model: Model) -> GraphCache:
    """Return the cache for a model's graphs, which stores nothing unless the model is compiled."""
    return model._template.cache if isinstance(model, CompiledModel) else NO_CACHE


def get_input_shape(model: Model, shared: SharedVariable) -> tuple[int | None, ...] | None:
    """Return the static shape of `shared` as an input of compiled code; None if it is constant."""
    return model._input_shapes.get(shared) if isinstance(model, CompiledModel) else None


def adopt_graphs(model: Model, graphs: Sequence[Variable]) -> list[Variable]:
    """Return `graphs` in the variables of `model`, if they are in those of its original."""
    is_compiled = isinstance(model, CompiledModel)
    return replace_tagged_variables(model, graphs) if is_compiled else list(graphs)


class _Template:
    """The private model that all results of `with_data` are copies of, and their cache."""

    def __init__(self, model: Model) -> None:
        self.model, self.cache = model, GraphCache()

    def instantiate(self, values: Mapping[str, Any], coords: Coords) -> CompiledModel:
        """Return a copy with `values` of the shared variables, and `coords`."""
        clone, clones = clone_model(self.model, values)
        clone.__class__ = CompiledModel  # as in PyMC's `freeze_model`
        clone.coords.update(coords)
        clone._template, clone._clones = self, clones
        return clone  # type: ignore[no-any-return]

    @cached_property
    def serialized(self) -> bytes:
        """The model, which the standard pickler cannot serialize."""
        return cloudpickle.dumps(self.model)  # type: ignore[no-any-return]


# A worker that receives many data sets of one model compiles it once.
@lru_cache(maxsize=4)
def _load_template(serialized: bytes) -> _Template:
    return _Template(pickle.loads(serialized))


def _restore_model(serialized: bytes, values: Mapping[str, Any], coords: Coords) -> CompiledModel:
    return _load_template(serialized).instantiate(values, coords)
