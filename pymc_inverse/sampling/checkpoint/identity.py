"""The variables, data and options that identify a run, as plain values under readable names."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pymc.model.core import BaseModel
from pymc.step_methods.compound import BlockedStep, flatten_steps
from pymc.step_methods.state import WithSamplingState
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pymc_inverse.model.stored_reference import REFERENCE_GROUP
from pymc_inverse.model.transforms import get_name
from pymc_inverse.steps import DelayedAcceptance
from pymc_inverse.steps.wrapping import WrappingStep

# Constructor arguments that are not options, or that `pmi.sample` replaces.
_IGNORED_ARGUMENTS = {
    *("self", "vars", "model", "problem", "blocked", "rng"),
    *("initial_point", "compile_kwargs", "mode"),
}
_MAX_STORED_ARRAY_SIZE = 8
# Arrays may be computed anew for each call, and a fit is reproduced only roughly.
_ARRAY_TOLERANCE, _FIT_TOLERANCE = 1e-6, 2e-2
_FIT_SUFFIX = " (summary of the fit)"


def describe_model(model: pm.Model) -> dict[str, Any]:
    """Return the names of the variables and a digest of the data."""
    data = find_observations(model) | find_constants(model)
    digests = {
        name: sha256(np.ascontiguousarray(value, dtype=float).tobytes()).hexdigest()
        for name, value in data.items()
    }
    return {
        "variables": sorted(variable.name for variable in model.unobserved_RVs),
        "data": digests,
    }


def list_steps(step: Any) -> list[BlockedStep]:
    """Return the steps in the `step` argument of `pmi.sample`, without compound steps."""
    steps = [] if step is None else step if isinstance(step, list | tuple) else [step]
    return [part for item in steps for part in flatten_steps(item)]


def list_coarse_models(steps: list[BlockedStep]) -> list[pm.Model]:
    """Return the models that the steps evaluate besides the one that they sample."""
    return [x for step in steps if isinstance(step, DelayedAcceptance) for x in step.coarse_models]


def describe_options(steps: list[BlockedStep], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the steps' options and the keywords that change the draws, as a flat dict."""
    options = {name: keywords.get(name) for name in ("initvals", "target_accept")}
    options["initvals"] = options["initvals"] or None
    options["step"] = steps[0] if len(steps) == 1 else steps or None
    return {
        path: leaf for name, value in options.items() for path, leaf in _flatten_option(name, value)
    }


def compare_options(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a message for each option that differs. One that either side lacks is not compared."""
    return [
        f"{path} was {_format_value(saved[path])} and is now {_format_value(value)}"
        for path, value in current.items()
        if path in saved and not _is_equal(path, saved[path], value)
    ]


def _flatten_option(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a leaf for `path` itself, and then those of the value's parts."""
    parts: Mapping[str, Any] = {}
    if value is None or isinstance(value, str | int | np.integer | np.bool_):
        yield path, value.item() if isinstance(value, np.generic) else value
    elif isinstance(value, xr.DataTree):
        yield path, "a result of pmi.laplace"
        yield path + _FIT_SUFFIX, _summarize_reference(value[REFERENCE_GROUP])
    elif _is_numeric(value):
        array = np.asarray(value, dtype=float)
        if array.size > _MAX_STORED_ARRAY_SIZE:
            yield path, f"an array of shape {array.shape}"
            path, array = f"{path} (summary)", _summarize_array(array)
        yield path, array
    elif isinstance(value, Mapping):
        items = {get_name(key): part for key, part in value.items()}
        yield path, f"a dict with the keys {sorted(items)}"
        parts = {f"[{key!r}]": part for key, part in items.items()}
    elif isinstance(value, list | tuple):
        yield path, f"a list of length {len(value)}"
        parts = {f"[{index}]": part for index, part in enumerate(value)}
    else:
        label, attributes = _describe_object(value)
        yield path, label
        parts = {f".{name}": part for name, part in attributes.items()}
    for suffix, part in parts.items():
        yield from _flatten_option(path + suffix, part)


def _describe_object(value: Any) -> tuple[str, dict[str, Any]]:
    """Return a label, and the parts that sampling does not change."""
    label = type(value).__name__
    if isinstance(value, BlockedStep):
        return f"{label} on {[x.name for x in value.vars]}", _read_step_arguments(value)
    if isinstance(value, BaseModel):
        return label, describe_model(value)
    if isinstance(value, Variable):
        graph = list(ancestors([value]))
        ops = [str(x.owner.op) for x in graph if x.owner]
        constants = [x.data for x in graph if isinstance(x, Constant) and _is_numeric(x.data)]
        return f"a graph of {ops}", {"constants": constants}
    if isinstance(value, WithSamplingState):  # such as a mass matrix
        fields = dataclasses.fields(value._state_class)
        return label, {x.name: getattr(value, x.name) for x in fields if x.metadata.get("frozen")}
    if isinstance(value, type):
        return value.__name__, {}
    if dataclasses.is_dataclass(value):
        return label, {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    if isinstance(value, partial):
        return label, {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.isfunction(value):
        return label, _describe_function(value)
    return label, {}


def _read_step_arguments(step: BlockedStep) -> dict[str, Any]:
    """Return the constructor's arguments, which PyMC keeps for pickling, with their defaults."""
    arguments: dict[str, Any] = {}
    for cls in reversed(type(step).__mro__):
        parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        arguments |= {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    positional, keywords = step.__getnewargs_ex__()
    arguments |= dict(zip(list(parameters)[1:], positional, strict=False)) | keywords
    if isinstance(step, WrappingStep):
        arguments["kernel"] = step.kernel  # an instance, even if a class was given
    if isinstance(step, DelayedAcceptance):
        arguments["coarse_models"] = step.coarse_models
    return {name: value for name, value in arguments.items() if name not in _IGNORED_ARGUMENTS}


def _describe_function(function: Any) -> dict[str, Any]:
    """Return a digest of the code, and the numbers that it has captured."""
    code = function.__code__
    constants = [x for x in code.co_consts if isinstance(x, str | int | float)]
    constants = [x for x in constants if x != function.__doc__]
    digest = sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:12]
    captured = inspect.getclosurevars(function).nonlocals
    # Bytecode is comparable only within one version of Python.
    parts = {f"code ({sys.implementation.cache_tag})": digest, "defaults": function.__defaults__}
    return parts | {name: x for name, x in captured.items() if isinstance(x, float | np.ndarray)}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float | np.number) for item in value)
    is_array = hasattr(value, "__array__") and not isinstance(value, Mapping)
    return (is_array or isinstance(value, float)) and np.asarray(value).dtype.kind in "biuf"


def _summarize_array(array: np.ndarray) -> np.ndarray:
    """Return the root mean square and two projections; unlike a digest, they tolerate rounding."""
    flat = np.nan_to_num(array.ravel(), nan=1.5, posinf=2.5, neginf=-2.5)
    phases = np.arange(1.0, flat.size + 1) ** 2
    sums = np.array([np.linalg.norm(flat), flat @ np.cos(phases), flat @ np.sin(phases)])
    return sums / flat.size**0.5


def _summarize_reference(group: Any) -> np.ndarray:
    """Summarize the mean and the narrowest width. The signs of the directions are arbitrary."""
    mean = _summarize_array(group["mean"].values / group["scale"].values)
    min_scale = group["stretch"].values.min() if "stretch" in group else 1.0
    return np.array([*mean, np.log(min_scale), 1.0])


def _is_equal(path: str, saved: Any, current: Any) -> bool:
    if not (isinstance(saved, np.ndarray) or isinstance(current, np.ndarray)):
        return bool(saved == current)
    if any(x is None or isinstance(x, str) for x in (saved, current)):
        return False
    tolerance = _FIT_TOLERANCE if path.endswith(_FIT_SUFFIX) else _ARRAY_TOLERANCE
    # The entries of a summary share one magnitude, but those of a small array need not.
    magnitude = np.abs(saved).max() if path.endswith((_FIT_SUFFIX, " (summary)")) else 0.0
    return np.shape(saved) == np.shape(current) and np.allclose(
        saved, current, rtol=tolerance, atol=tolerance * magnitude, equal_nan=True
    )


def _format_value(leaf: Any) -> str:
    return repr(leaf.tolist() if isinstance(leaf, np.ndarray) else leaf)
