"""Checks and conversions of the arguments that the ops share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike, NDArray
from pytensor.graph import Constant, Variable
from pytensor.graph.utils import MissingInputError
from pytensor.tensor import TensorVariable

from pymc_inverse.runtime.validation import check_allocation

type Shape = tuple[int, ...]
type Grid = ArrayLike | Sequence[ArrayLike]


def fill_masked(value: Any) -> Any:
    """Replace masked entries by NaN, since NumPy would use their underlying values."""
    return np.where(value.mask, np.nan, value.data) if np.ma.is_masked(value) else value


def as_real(value: Any, name: str) -> TensorVariable:
    """Convert to a float64 tensor."""
    array = value if isinstance(value, Variable | list | tuple) else np.asarray(fill_masked(value))
    try:
        tensor = pt.as_tensor_variable(array, allow_xtensor_conversion=True)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(f"{name} must be numbers or a tensor: {error}") from None
    if tensor.dtype.startswith("complex"):
        raise TypeError(f"{name} is complex, but the ops take real values only.")
    if isinstance(tensor, Constant):
        return pt.constant(tensor.data.astype(np.float64), dtype="float64")
    return tensor.astype("float64")


def as_finite(value: Any, name: str) -> TensorVariable:
    """Convert like `as_real`, and raise ValueError for a constant that is not finite."""
    tensor = as_real(value, name)
    if isinstance(tensor, Constant):
        as_fixed(tensor, name)
    return tensor


def as_operand(value: Any, shape: Shape, name: str) -> TensorVariable:
    """Convert to a float64 tensor whose last dimensions have the given, static, shape."""
    tensor = as_real(value, name)
    batch_ndim = tensor.ndim - len(shape)
    core_shape = tensor.type.shape[batch_ndim:]
    if batch_ndim < 0 or any(a not in (None, b) for a, b in zip(core_shape, shape, strict=True)):
        label = f"{name} ({value.name!r})" if getattr(value, "name", None) else name
        raise ValueError(
            f"{label} has shape {tensor.type.shape}, but needs shape {shape}, "
            "after any leading batch dimensions."
        )
    return tensor if core_shape == shape else pt.specify_shape(tensor, (None,) * batch_ndim + shape)


def as_field(value: Any, shape: Shape, name: str) -> TensorVariable:
    """Convert like `as_operand`, but first repeat a scalar, or dimensions of length one."""
    tensor = as_real(value, name)
    if tensor.ndim == 0:
        tensor = pt.shape_padleft(tensor, len(shape))
    if tensor.ndim >= len(shape):
        core = tensor.type.shape[tensor.ndim - len(shape) :]
        for axis, (actual, expected) in enumerate(zip(core, shape, strict=True), -len(shape)):
            if actual == 1 != expected:
                tensor = tensor * np.ones((expected,) + (1,) * (-axis - 1))
    return as_operand(tensor, shape, name)


def get_static_shape(tensor: TensorVariable, ndim: int, name: str) -> Shape:
    """Return the lengths of the last dimensions, which must be known when the graph is built."""
    if tensor.ndim < ndim:
        raise ValueError(f"{name} needs at least {ndim} dimension(s), but has {tensor.ndim}.")
    shape = tensor.type.shape[tensor.ndim - ndim :]
    if None not in shape:
        return shape
    # A variable declared with `dims` alone takes its shape from the model's coordinates.
    try:
        lengths = tensor.shape[tensor.ndim - ndim :].eval(mode="FAST_COMPILE")
    except MissingInputError:
        raise ValueError(
            f"{name} has shape {tensor.type.shape}, but the lengths of its last {ndim} "
            "dimension(s) must be known. Give them with `pt.specify_shape`."
        ) from None
    return tuple(int(length) for length in lengths)


def reshape_core(tensor: TensorVariable, ndim: int, shape: Shape) -> TensorVariable:
    """Reshape the last `ndim` dimensions, and keep the batch dimensions."""
    static = tensor.type.shape[: tensor.ndim - ndim]
    if tensor.type.shape[len(static) :] == shape:
        return tensor
    batch = [tensor.shape[axis] if n is None else n for axis, n in enumerate(static)]
    return tensor.reshape((*batch, *shape))


def flatten_core(tensor: TensorVariable, shape: Shape) -> TensorVariable:
    """Join the last dimensions, which have the given shape, into one."""
    return reshape_core(tensor, len(shape), (math.prod(shape),))


def as_fixed(value: Any, name: str) -> NDArray:
    """Convert to an array of finite numbers, which must be known when the graph is built."""
    if isinstance(value, Constant):
        value = value.data
    if isinstance(value, Variable):
        raise TypeError(f"{name} must be a fixed array of numbers, not a variable of the model.")
    try:
        if np.asarray(value).dtype.kind in "cmM":  # a cast drops an imaginary part or a unit
            raise TypeError(f"its dtype is {np.asarray(value).dtype}")
        array = np.asarray(fill_masked(value), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return array


def as_axes(grid: Any) -> tuple[NDArray, ...]:
    """Return the coordinates along each axis of a grid given as ``x`` or ``(x, y, ...)``."""
    is_tuple = isinstance(grid, list | tuple) and len(grid) > 0 and np.ndim(grid[0]) > 0
    axes = tuple(as_fixed(axis, "`grid`") for axis in (grid if is_tuple else [grid]))
    for axis in axes:
        if axis.ndim != 1 or len(axis) < 2:
            raise ValueError(
                "`grid` must be a vector of at least two coordinates, or a tuple with one such "
                f"vector for each axis, but it contains an array of shape {axis.shape}."
            )
        if (np.diff(axis) <= 0).any():
            raise ValueError("The coordinates along each axis of `grid` must increase strictly.")
    check_allocation("A field on `grid`", math.prod(map(len, axes)))
    return axes


def as_points(value: ArrayLike, ndim: int, name: str) -> NDArray:
    """Convert to an array whose last dimension holds the coordinates of a point."""
    points = as_fixed(value, name)
    if ndim == 1 and (points.ndim < 2 or points.shape[-1] != 1):
        points = points[..., None]
    if points.shape[-1:] != (ndim,) or points.size == 0:
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but needs one or more rows of {ndim} "
            "coordinate(s), one for each axis of the grid."
        )
    return points
