"""Sums, concatenates and casts the tensors of a model's graph."""

from collections.abc import Iterable

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.xtensor.basic import xtensor_from_tensor
from pytensor.xtensor.type import XTensorType


def sum_scalars(terms: Iterable[Variable]) -> Variable:
    """Return the float64 sum of `terms`, which may be empty."""
    return sum(terms, pt.constant(0.0, dtype="float64"))


def concatenate_flat(parts: Iterable[Variable]) -> Variable:
    """Flatten tensors and concatenate them as float64."""
    return pt.concatenate([as_tensor(part).ravel().astype("float64") for part in parts])


def cast_like(model_variable: Variable, tensor: Variable) -> Variable:
    """Return `tensor` with the dtype, and any dims, of `model_variable`."""
    tensor = tensor.astype(model_variable.type.dtype)
    if isinstance(model_variable.type, XTensorType):
        return xtensor_from_tensor(tensor, model_variable.type.dims)
    return tensor


def as_tensor(variable: Variable) -> Variable:
    """Return a `pymc.dims` variable as a tensor, and any other unchanged."""
    return variable.values if isinstance(variable.type, XTensorType) else variable
