"""Adds a prior to the model: one standard normal latent, and the field as a deterministic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_inverse.ops.operands import fill_masked
from pymc_inverse.priors.covariance import check_positive_parameter, evaluate_constant, is_fixed
from pymc_inverse.priors.points import Points

Dims = str | Sequence[str | None] | None


@contextmanager
def prefix_errors(prior: str, name: str) -> Iterator[None]:
    """Prefix the message of any input error with `prior` and `name`."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (f"{prior} {name!r}: {error.args[0]}", *error.args[1:])
        raise


def read_scale(value: Any, label: str) -> TensorVariable:
    """Check a positive scalar parameter, which may be random."""
    scale = pt.as_tensor_variable(value)
    if not all(scale.type.broadcastable):
        raise ValueError(f"`{label}` must be a scalar, but has shape {scale.type.shape}.")
    check_positive_parameter(scale, f"`{label}`")
    return scale.squeeze()


def register_field(
    name: str,
    points: Points,
    size: int,
    apply: Callable[[TensorVariable], TensorVariable],
    mean: Any,
    dims: Dims,
    model: pm.Model | None,
) -> TensorVariable:
    """Add ``name_white_ ~ Normal(0, 1)`` and ``name = mean + apply(name_white_)``."""
    model = pm.modelcontext(model)
    dims = (dims,) if isinstance(dims, str) else dims and tuple(dims)
    if isinstance(mean, xr.DataArray):
        mean = _align_mean(mean, points, dims)
    mean = _read_mean(mean, points)
    dims = _read_dims(dims, points, model)
    with model:
        white = pm.Normal(f"{name}_white_", 0.0, 1.0, shape=(size,))
        field = mean + apply(white).reshape(points.shape)
        return pm.Deterministic(name, field.astype(pytensor.config.floatX), dims=dims)


def _align_mean(mean: xr.DataArray, points: Points, dims: Dims) -> np.ndarray:
    """Transpose and reindex a labeled `mean` to match `dims` and the axes' values."""
    if not dims or not set(mean.dims) <= set(dims):
        return mean.values
    for dim, axis in zip(dims, points.axes, strict=False):
        if dim in mean.indexes and mean.indexes[dim].is_unique:
            rows = mean.indexes[dim].get_indexer(axis.values)
            mean = mean.isel({dim: rows}) if rows.min() >= 0 else mean
    labels = [dim or f"axis {position}" for position, dim in enumerate(dims)]
    return mean.expand_dims([x for x in labels if x not in mean.dims]).transpose(*labels).values


def _read_mean(mean: Any, points: Points) -> TensorVariable:
    if isinstance(mean, pm.gp.mean.Mean):
        mean = pt.reshape(mean(points.coordinates), points.shape)
    elif callable(mean):
        raise TypeError("`mean` must be a number, an array, a tensor or a pm.gp.mean function.")
    mean = pt.as_tensor_variable(fill_masked(mean))
    pairs = zip(mean.type.shape[::-1], points.shape[::-1], strict=False)
    if mean.ndim > len(points.shape) or any(given not in (None, 1, n) for given, n in pairs):
        raise ValueError(
            f"`mean` has shape {mean.type.shape}, which does not broadcast to the field's "
            f"shape {points.shape}."
        )
    if is_fixed(mean) and not np.isfinite(evaluate_constant(mean)).all():
        raise ValueError("`mean` contains NaN or infinity.")
    return mean


def _read_dims(dims: Dims, points: Points, model: pm.Model) -> tuple[str | None, ...] | None:
    """Check the dims against the field's shape, and add those that the model lacks."""
    if dims is None:
        return None
    dims = tuple(dims)
    if len(dims) != len(points.shape):
        raise ValueError(f"dims {dims} do not match the field's shape {points.shape}.")
    for dim, length in zip(dims, points.shape, strict=True):
        existing = model.dim_lengths[dim] if dim in model.dim_lengths else length
        if (existing := int(evaluate_constant(existing))) != length:
            raise ValueError(
                f"dimension {dim!r} has length {existing}, but there are {length} points."
            )
    for position, dim in enumerate(dims):
        if dim is not None and dim not in model.dim_lengths:
            labels = points.axes[position].values if points.axes else np.arange(points.size)
            model.add_coord(dim, labels)
    return dims
