"""A prior that keeps edges sharp: Cauchy differences."""

from functools import partial, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_inverse.priors.factor import apply_kronecker
from pymc_inverse.priors.points import Axis, read_grid
from pymc_inverse.priors.registration import Dims, prefix_errors, read_scale, register_field


def EdgePreservingPrior(
    name: str,
    points: Any,
    scale: Any,
    mean: Any = 0.0,
    *,
    level_sigma: Any = None,
    dims: Dims = None,
    model: pm.Model | None = None,
) -> TensorVariable:
    """Add a field that is nearly flat between a few jumps, on any grid.

    The difference between two points that lie a fraction f of the domain apart along an axis is
    Cauchy with scale ``f * scale``, whatever the grid. (Total variation lacks this property: on
    fine grids it turns into a smoothness prior.) On a line this is a Cauchy random walk. In more
    dimensions it is a Cauchy sheet, which favors edges along the axes.

    Parameters
    ----------
    name : str
        The name of the field. Its standard normal latent is ``f"{name}_white_"``.
    points : array_like or tuple of array_like
        A vector of coordinates or a tuple of axes. They may be uneven and unsorted.
    scale : float or tensor
        The median absolute change from one side of the domain to the other.
    mean : float, array_like, tensor or pm.gp.mean.Mean, default 0
        The prior applies to the difference from this. It is the median of the field.
    level_sigma : float or tensor, optional
        The standard deviation of the normal prior on the average of the ends or corners.
        By default ``10 * scale``.
    dims : str or sequence of str, optional
        The field's dimensions. Those that the model lacks are added, labeled by the axes.
    model : pm.Model, optional
        By default, the model in context.

    Returns
    -------
    TensorVariable
        The field, with the shape of the grid.

    References
    ----------
    Markkanen, Roininen, Huttunen and Lasanen (2019). Cauchy difference priors for edge-preserving
    Bayesian inversion. J. Inverse Ill-Posed Probl. 27, 225-240.

    Examples
    --------
    >>> import numpy as np, pymc as pm
    >>> from pymc_inverse.priors import EdgePreservingPrior
    >>> with pm.Model():
    ...     u = EdgePreservingPrior("u", np.linspace(0, 1, 100), scale=1.0)
    >>> u.type.shape
    (100,)
    """
    with prefix_errors("EdgePreservingPrior", name):
        grid = read_grid(points)
        scale = read_scale(scale, "scale")
        level = 10 * scale if level_sigma is None else read_scale(level_sigma, "level_sigma")
        # Along each axis the constant has weight 1/2, as do the half steps in total. Cauchy scales
        # add, so the scale of a difference along one axis is independent of the other coordinates.
        weights = [np.r_[0.5, np.diff(axis.nodes) / axis.extent] for axis in grid.axes]
        jump_scales = reduce(np.kron, weights)[1:]
        maps = [partial(_accumulate_steps, axis) for axis in grid.axes]

        def apply(white: TensorVariable) -> TensorVariable:
            jumps = scale * jump_scales * _normal_to_cauchy(white[1:])
            coefficients = pt.concatenate([level * white[:1], jumps])
            return apply_kronecker(coefficients, maps, grid.shape, grid.shape)

        return register_field(name, grid, grid.size, apply, mean, dims, model)


def _normal_to_cauchy(white: TensorVariable) -> TensorVariable:
    """Map quantiles to quantiles, keeping full precision in the tails and at zero."""
    z = white.astype("float64") / np.sqrt(2)
    return pt.sin(np.pi / 2 * pt.erf(z)) / pt.sin(np.pi / 2 * pt.erfc(pt.abs(z)))


def _accumulate_steps(axis: Axis, coefficients: TensorVariable) -> TensorVariable:
    """Add a constant, the first coefficient, to steps from -1/2 to 1/2 between the nodes."""
    path = coefficients.cumsum(-1)
    return axis.reorder_nodes(path - (path[..., -1:] - path[..., :1]) / 2)
