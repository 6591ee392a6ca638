"""Gaussian random fields from `pm.gp.cov` kernels."""

from typing import Any, Literal

import pymc as pm
from pytensor.tensor import TensorVariable

from pymc_inverse.priors.covariance import check_kernel
from pymc_inverse.priors.dense import MAX_POINTS
from pymc_inverse.priors.points import read_points
from pymc_inverse.priors.registration import Dims, prefix_errors, register_field
from pymc_inverse.priors.selection import choose_factor

_REQUIREMENTS = {
    "cholesky": f"at most {MAX_POINTS} points",
    "kl": f"fixed hyperparameters, and at most {MAX_POINTS} points or a kernel of low rank",
    "kronecker": "a grid of several axes, and a product of kernels on single axes or ExpQuad",
    "fft": "an even grid, and a stationary kernel that is fixed and decays, "
    "or is one of ExpQuad, RatQuad and the Matérn kernels",
    "markov": "points on a line, and Matern12, Matern32, Matern52 or Exponential",
}


def GaussianField(
    name: str,
    points: Any,
    cov: pm.gp.cov.BaseCovariance,
    mean: Any = 0.0,
    *,
    dims: Dims = None,
    method: Literal["auto", "cholesky", "kl", "kronecker", "fft", "markov"] = "auto",
    model: pm.Model | None = None,
) -> TensorVariable:
    """Add a Gaussian random field to the model, in whitened form.

    The model gains a standard normal vector ``f"{name}_white_"`` and the deterministic
    ``mean + S @ white``. Whichever representation of S is used, each entry of S S' is within
    1e-7 of the kernel, relative to the standard deviations at its two points.

    Parameters
    ----------
    name : str
        The name of the field.
    points : array_like or tuple of array_like
        A vector of coordinates, an (n, d) array of scattered points, or a tuple with the axes of
        a grid. They need not be sorted.
    cov : pm.gp.cov.BaseCovariance
        Any kernel. Its hyperparameters may be random variables or `pm.Data`.
    mean : float, array_like, tensor or pm.gp.mean.Mean, default 0
        Broadcast to the field's shape.
    dims : str or sequence of str, optional
        The field's dimensions. Those that the model lacks are added, labeled by the axes.
    method : {"auto", "cholesky", "kl", "kronecker", "fft", "markov"}, default "auto"
        The representation of S. The default takes the one that is cheapest to apply.
    model : pm.Model, optional
        By default, the model in context.

    Returns
    -------
    TensorVariable
        The field, of shape (n,) or that of the grid. Its ``tag.method`` names the representation.

    Raises
    ------
    ValueError
        If the input is invalid, or no representation supports it.

    References
    ----------
    Stuart (2010). Inverse problems: a Bayesian perspective. Acta Numerica 19, 451-559.

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> from pymc_inverse.priors import GaussianField
    >>> x = np.linspace(0, 1, 500)
    >>> with pm.Model():
    ...     u = GaussianField("u", x, cov=pm.gp.cov.Matern32(1, ls=0.2), dims="x")
    >>> u.type.shape, u.tag.method
    ((500,), 'markov')
    """
    with prefix_errors("GaussianField", name):
        model = pm.modelcontext(model)
        if method != "auto" and method not in _REQUIREMENTS:
            raise ValueError(
                f"`method` must be 'auto' or one of {list(_REQUIREMENTS)}, not {method!r}."
            )
        if not isinstance(cov, pm.gp.cov.BaseCovariance):
            raise TypeError(
                f"`cov` must be a pm.gp.cov kernel, not {type(cov).__name__}. "
                f"For a covariance matrix use pm.MvNormal."
            )
        locations = read_points(points)
        check_kernel(cov, locations.ndim)
        factor = choose_factor(cov, locations, method=method)
        if factor is None:
            tried = _REQUIREMENTS if method == "auto" else [method]
            raise ValueError(
                f"cannot represent this kernel on {locations.size:,} points with method={method!r}."
                + "".join(f"\n  {key!r} needs {_REQUIREMENTS[key]}." for key in tried)
                + "\nChange the method or the kernel, or put the field on an even or coarser "
                "grid and interpolate."
            )
        field = register_field(name, locations, factor.size, factor.apply, mean, dims, model)
    field.tag.method = factor.method
    return field
