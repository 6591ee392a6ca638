"""Read the structure of a `pm.gp.cov` kernel, and evaluate it without cancellation."""

import copy
from functools import reduce
from operator import add, mul
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov as gp
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable

#: A `pm.gp.cov` object, or a number or array that is a term or factor of one.
Kernel = Any

#: Exact types, since a subclass may be an arbitrary function.
RADIAL = (gp.ExpQuad, gp.Matern12, gp.Matern32, gp.Matern52, gp.Exponential, gp.RatQuad, gp.Cosine)
_STATIONARY = (*RADIAL, gp.Periodic, gp.WrappedPeriodic, gp.Circular, gp.WhiteNoise)
#: Parameters that a factor reads without evaluating the kernel.
_PARAMETERS = {gp.WhiteNoise: "sigma", gp.Linear: "c", gp.RatQuad: "alpha"}
#: The smoothness of each Matérn kernel, and its length scale in units of `ls`.
MATERN = {
    gp.Matern12: (0.5, 1.0),
    gp.Exponential: (0.5, 2.0),
    gp.Matern32: (1.5, 1.0),
    gp.Matern52: (2.5, 1.0),
}


def is_fixed(*tensors: Any) -> bool:
    """Return whether values depend on no random variable and no `pm.Data`."""
    roots = graph_inputs([pt.as_tensor_variable(tensor) for tensor in tensors])
    return all(isinstance(root, Constant) for root in roots)


def evaluate_constant(tensor: Any) -> np.ndarray:
    """Compute a fixed tensor with NumPy, compiling nothing."""
    return np.asarray(pt.as_tensor_variable(tensor).eval(mode=Mode("py", None)), dtype=float)


def check_positive_parameter(value: Any, label: str) -> None:
    """Raise ValueError if `value` is constant, and not positive and finite."""
    if is_fixed(value) and not np.all(np.isfinite(x := evaluate_constant(value)) & (x > 0)):
        raise ValueError(f"{label} must be positive and finite, not {x}.")


def get_operands(cov: Kernel) -> list[Kernel]:
    """List the operands of a sum, product or power."""
    if isinstance(cov, gp.Add | gp.Prod):
        return cov._factor_list
    return [cov.kernel] if isinstance(cov, gp.Exponentiated) else []


def check_kernel(cov: Kernel, ndim: int) -> None:
    """Raise ValueError if `cov` does not act on `ndim` coordinates or has invalid parameters."""
    if getattr(cov, "input_dim", ndim) != ndim:
        raise ValueError(
            f"the kernel has input_dim={cov.input_dim}, but the points have {ndim} coordinate(s). "
            f"Pass a grid as a tuple of axes and scattered points as an (n, d) array."
        )
    if max(getattr(cov, "active_dims", [0])) >= ndim:
        raise ValueError(f"`active_dims` is {cov.active_dims}, but the points are {ndim}-D.")
    if name := _PARAMETERS.get(type(cov)):
        value = getattr(cov, name)
        if is_fixed(value) and not np.isfinite(evaluate_constant(value)).all():
            raise ValueError(f"`{name}` of the kernel contains NaN or infinity.")
    if isinstance(cov, gp.Stationary):
        check_positive_parameter(cov.ls, "the length scale")
        if cov.ls.ndim > 1 or cov.ls.type.shape not in [(), (1,), (None,), (cov.n_dims,)]:
            raise ValueError(
                f"`ls` has shape {cov.ls.type.shape}, "
                f"but the kernel acts on {cov.n_dims} coordinate(s)."
            )
    for part in get_operands(cov):
        check_kernel(part, ndim)


def as_scalar(cov: Kernel) -> TensorVariable | None:
    """Return the value of a kernel that is the same for every pair of points."""
    value = cov.c if isinstance(cov, gp.Constant) else cov
    if isinstance(value, gp.BaseCovariance):
        return None
    tensor = pt.as_tensor_variable(value)
    return tensor.squeeze().astype("float64") if all(tensor.type.broadcastable) else None


def split_amplitude(cov: Kernel) -> tuple[TensorVariable | None, Kernel]:
    """Separate the scalar factors of a product from the rest."""
    factors = get_operands(cov) if isinstance(cov, gp.Prod) else []
    scalars = [scalar for factor in factors if (scalar := as_scalar(factor)) is not None]
    kernels = [factor for factor in factors if as_scalar(factor) is None]
    if not scalars:
        return None, cov
    return reduce(mul, scalars), kernels[0] if len(kernels) == 1 else gp.Prod(kernels)


def is_stationary(cov: Kernel) -> bool:
    """Return whether a kernel depends only on the absolute difference along each axis."""
    if operands := cov._factor_list if isinstance(cov, gp.Kron) else get_operands(cov):
        return all(map(is_stationary, operands))
    return type(cov) in _STATIONARY or as_scalar(cov) is not None


def has_matrix(cov: Kernel) -> bool:
    """Return whether a kernel contains an array that is specific to one list of points."""
    if isinstance(cov, gp.WhiteNoise):
        return as_scalar(cov.sigma) is None
    if isinstance(cov, gp.BaseCovariance):
        return any(map(has_matrix, get_operands(cov)))
    return as_scalar(cov) is None


def get_length_scales(cov: Kernel) -> list[TensorVariable]:
    """List the length scale of each active coordinate."""
    ls = cov.ls.astype("float64")
    return [ls.squeeze() if all(ls.type.broadcastable) else ls[i] for i in range(cov.n_dims)]


def build_covariance(
    cov: Kernel, rows: np.ndarray, columns: np.ndarray | None = None
) -> TensorVariable:
    """Evaluate ``cov(rows, columns)``, taking distances from differences.

    PyMC expands the square and adds 1e-12 under the root, which loses the digits that a fine
    grid or a distant origin needs.
    """
    shape = (len(rows), len(rows if columns is None else columns))
    if isinstance(cov, gp.Add | gp.Prod):
        operands = [build_covariance(part, rows, columns) for part in get_operands(cov)]
        return reduce(add if isinstance(cov, gp.Add) else mul, operands)
    if isinstance(cov, gp.Exponentiated):
        return build_covariance(cov.kernel, rows, columns) ** cov.power
    if type(cov) in RADIAL:
        others = rows if columns is None else columns
        squares = [
            pt.square(pt.sub(rows[:, [dim]], others[:, dim]) / ls)
            for dim, ls in zip(cov.active_dims, get_length_scales(cov), strict=True)
        ]
        # The offset keeps the root's derivative finite at zero distance.
        return cov.full_from_distance(pt.sqrt(pt.add(*squares, 1e-30)))
    if isinstance(cov, gp.BaseCovariance):
        return pt.as_tensor_variable(cov(rows, columns)).astype("float64")
    return pt.broadcast_to(pt.as_tensor_variable(cov).astype("float64"), shape)


def compute_covariance_column(cov: Kernel, coordinates: np.ndarray, index: int) -> np.ndarray:
    """Compute one column of a fixed kernel's matrix, white noise included."""
    point = coordinates[index : index + 1]
    column = evaluate_constant(build_covariance(cov, coordinates, point))[:, 0].copy()
    column[index] = evaluate_constant(build_covariance(cov, point)).item()
    return column


def has_fixed_parameters(cov: Kernel, coordinates: np.ndarray) -> bool:
    """Return whether a kernel's matrix is the same in every draw."""
    return is_fixed(build_covariance(cov, coordinates if has_matrix(cov) else coordinates[:2]))


def separate_by_axis(cov: Kernel) -> list[tuple[int, Kernel]] | None:
    """Write a kernel as a product of 1-D kernels, each with its axis, if it is one."""
    if not isinstance(cov, gp.Covariance) or has_matrix(cov):
        return None
    if isinstance(cov, gp.Prod | gp.Kron):
        factors, offset = [], 0
        for part in cov._factor_list:
            inner = [(0, part)] if as_scalar(part) is not None else separate_by_axis(part)
            if inner is None:
                return None
            factors += [(offset + axis, factor) for axis, factor in inner]
            offset += part.input_dim if isinstance(cov, gp.Kron) else 0
        return factors
    if cov.n_dims == 1:
        # White noise is independent across all axes, not only along the active one.
        if _has_noise(cov) and cov.input_dim > 1:
            return None
        return [(cov.active_dims[0], _restrict_to_1d(cov))]
    if type(cov) is gp.ExpQuad:
        pairs = zip(cov.active_dims, get_length_scales(cov), strict=True)
        return [(axis, gp.ExpQuad(1, ls=ls)) for axis, ls in pairs]
    return None


def _has_noise(cov: Kernel) -> bool:
    inner = [cov.cov_func] if hasattr(cov, "cov_func") else get_operands(cov)
    return isinstance(cov, gp.WhiteNoise) or any(map(_has_noise, inner))


def _restrict_to_1d(cov: Kernel) -> Kernel:
    if isinstance(cov, gp.Add | gp.Prod):
        return type(cov)([_restrict_to_1d(part) for part in get_operands(cov)])
    if isinstance(cov, gp.Exponentiated):
        return _restrict_to_1d(cov.kernel) ** cov.power
    if isinstance(cov, gp.Covariance):
        cov = copy.copy(cov)
        cov.input_dim, cov.active_dims = 1, np.array([0])
    return cov
