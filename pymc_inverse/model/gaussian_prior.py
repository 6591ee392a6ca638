"""Recognizes Gaussian priors, and writes each as an affine map of white noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor.random.basic import LogNormalRV, MvNormalRV, NormalRV
from pytensor.xtensor.type import XTensorType

from pymc_inverse.graph.dependencies import is_constant_equal

_TINY_SD = 1e-100


class AffinePrior(NamedTuple):
    """A Gaussian value as an affine map of white noise, in the model's random variables."""

    value: Variable
    log_determinant: Variable  # NaN or -inf where the prior's parameters are invalid
    whiten: Callable[[Variable], Variable]
    is_identity: bool = False


def lower_to_tensor(rv: Variable) -> Variable:
    """Return a `pymc.dims` random variable as the output of the equivalent tensor op."""
    if not isinstance(rv.type, XTensorType):
        return rv
    # Placeholders keep the rewrite from cloning the model's variables in the parameters.
    placeholders = {x.type(): x for x in rv.owner.inputs}
    detached = rv.owner.op.make_node(*placeholders).outputs[rv.index]
    tensor_rv = rewrite_graph(detached.values, include=("lower_xtensor",), clone=False)
    return graph_replace(tensor_rv, placeholders, strict=False)


def is_gaussian(rv: Variable) -> bool:
    """Return whether a distribution is Gaussian, or log-normal."""
    node = rv.owner
    op = getattr(node.op, "core_op", node.op)
    if isinstance(op, RandomWalkRV):
        return all(isinstance(part.owner.op, NormalRV | MvNormalRV) for part in node.inputs[:2])
    return isinstance(op, NormalRV | LogNormalRV | MvNormalRV)


def read_gaussian_prior(
    model: Model, rv: Variable, white: Variable, allow_singular: bool = False
) -> AffinePrior | None:
    """Return the prior of a variable's value as a map of `white`, if that prior is Gaussian."""
    if not is_gaussian(rv):
        return None
    tensor_rv, transform = lower_to_tensor(rv), model.rvs_to_transforms[rv]
    if not is_gaussian(tensor_rv):
        return None
    is_log = type(transform).__name__ == "LogTransform"  # pymc.dims has its own
    if not (is_log if isinstance(tensor_rv.owner.op, LogNormalRV) else transform is None):
        return None
    return build_affine_prior(tensor_rv, white, allow_singular)


def build_affine_prior(rv: Variable, white: Variable, allow_singular: bool = False) -> AffinePrior:
    """Return a Gaussian distribution, or the log of a log-normal one, as a map of `white`.

    With `allow_singular`, an sd may be zero and a covariance only positive semidefinite.
    """
    op = rv.owner.op
    if isinstance(op, RandomWalkRV):
        return _build_random_walk(rv, white, allow_singular)
    mean, scale = op.dist_params(rv.owner)
    if isinstance(op, MvNormalRV):
        root = pt.linalg.cholesky(_load_diagonal(scale) if allow_singular else scale)
        log_diagonal = pt.log(pt.diagonal(root, axis1=-2, axis2=-1))
        return AffinePrior(
            mean + pt.matvec(root, white),
            pt.broadcast_to(log_diagonal, white.type.shape).sum(),
            lambda x: pt.linalg.solve_triangular(root, x - mean, lower=True, b_ndim=1),
        )
    if is_constant_equal(mean, 0) and is_constant_equal(scale, 1):
        return AffinePrior(white, pt.zeros(()), lambda x: x, is_identity=True)
    divisor = scale.astype("float64") + _TINY_SD if allow_singular else scale
    log_determinant = pt.broadcast_to(pt.log(divisor.astype("float64")), white.type.shape).sum()
    return AffinePrior(mean + scale * white, log_determinant, lambda x: (x - mean) / divisor)


def _load_diagonal(covariance: Variable) -> Variable:
    """Add jitter at rounding level to the variances, so that a singular matrix has a factor."""
    epsilon = np.finfo("float32" if covariance.dtype == "float32" else "float64").eps
    covariance, size = covariance.astype("float64"), covariance.shape[-1]
    return covariance + pt.eye(size) * (4.0 * size * float(epsilon) * covariance + _TINY_SD**2)


def _build_random_walk(rv: Variable, white: Variable, allow_singular: bool) -> AffinePrior:
    """Compose the priors of the initial value and the increments; time is their first axis."""
    first_rv, steps_rv = rv.owner.inputs[:2]
    axis = -rv.owner.op.ndim_supp
    by_time = pt.moveaxis(white, axis, 0)
    length, *step_shape = by_time.type.shape
    first_white = pt.specify_shape(by_time[:1], (1, *step_shape))
    steps_white = pt.specify_shape(by_time[1:], (length - 1, *step_shape))
    first = build_affine_prior(first_rv, first_white, allow_singular)
    steps = build_affine_prior(steps_rv, steps_white, allow_singular)

    def whiten(x: Variable) -> Variable:
        x = pt.moveaxis(x, axis, 0)
        parts = [first.whiten(x[:1]), steps.whiten(x[1:] - x[:-1])]
        return pt.moveaxis(pt.concatenate(parts), 0, axis)

    path = pt.moveaxis(pt.cumsum(pt.concatenate([first.value, steps.value]), axis=0), 0, axis)
    return AffinePrior(path, first.log_determinant + steps.log_determinant, whiten)
