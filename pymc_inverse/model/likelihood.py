"""Finds the forward model's prediction in each likelihood of a known family."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pymc as pm
import pytensor.tensor as pt
from pymc.math import logit
from pytensor.graph.basic import Variable
from pytensor.xtensor.shape import Transpose

from pymc_inverse.graph.split import apply_detached
from pymc_inverse.graph.tensors import as_tensor
from pymc_inverse.model.block import Block
from pymc_inverse.model.gaussian_prior import lower_to_tensor

GAUSSIAN_FAMILIES = ("normal", "lognormal", "multivariate_normal")


class _Family(NamedTuple):
    """A likelihood family. Its functions take the distribution's parameters."""

    prediction_index: int  # among the parameters
    # The inverse root of the Fisher information about the prediction.
    noise_scale: Callable[..., Any]
    perfect_fit: Callable[..., Any] = lambda data, *_: data
    data_gradient: Callable[..., Any] | None = None


_FAMILIES = {
    "normal": _Family(0, lambda _, sigma: sigma),
    "lognormal": _Family(0, lambda _, sigma: sigma, lambda data, *_: pt.log(data)),
    "multivariate_normal": _Family(0, lambda _, covariance: pt.linalg.cholesky(covariance)),
    "laplace": _Family(0, lambda _, b: b),
    "t": _Family(1, lambda nu, _, sigma: sigma * pt.sqrt((nu + 3) / (nu + 1))),
    "poisson": _Family(0, pt.sqrt, data_gradient=pt.log),
    "bernoulli": _Family(0, lambda p: pt.sqrt(p * (1 - p)), data_gradient=logit),
    "binomial": _Family(
        1, lambda n, p: pt.sqrt(p * (1 - p) / n), lambda y, n, _: y / n, lambda n, p: n * logit(p)
    ),
}


class Observation(NamedTuple):
    """An observed variable, as graphs in z."""

    family: str
    shape: tuple[int, ...]
    data: Variable
    parameters: list[Variable]
    prediction: Variable  # the parameter that the forward model computes, in the data's shape
    placeholder: Variable
    log_likelihood: Variable  # with `placeholder` for the prediction
    perfect_fit: Variable  # the prediction that maximizes the likelihood
    noise_scale: Variable  # each prediction's noise sd; for correlated noise, its Cholesky factor
    # For counts, whose log likelihood is linear in the data: its gradient. Otherwise None, and the
    # last parameter is a noise level.
    data_gradient: Variable | None

    def whiten(self, residuals: Variable, noise_scale: Variable) -> Variable:
        """Return `residuals` in units of `noise_scale`."""
        if self.family == "multivariate_normal":
            return pt.linalg.solve_triangular(noise_scale, residuals, lower=True, b_ndim=1)
        return residuals / noise_scale


def count_data(observations: Iterable[Observation]) -> int:
    """Return the total number of data values."""
    return sum(math.prod(o.shape) for o in observations)


def get_observed_values(model: pm.Model, rv: Variable) -> Variable:
    """Return an observed variable's data as a tensor, with its axes in the variable's order."""
    values = model.rvs_to_values[rv]
    return as_tensor(values.transpose(*rv.type.dims) if hasattr(rv.type, "dims") else values)


def lower_distribution(rv: Variable) -> Variable:
    """Return an observed variable as the output of a tensor op, with its axis order kept."""
    if not isinstance(rv.owner.op, Transpose):
        return lower_to_tensor(rv)
    [inner] = rv.owner.inputs
    node, order = lower_to_tensor(inner).owner, [inner.type.dims.index(dim) for dim in rv.type.dims]
    if getattr(node.op, "ndim_supp", None) != 0 or not hasattr(node.op, "rng_fn"):
        return lower_to_tensor(rv)
    parameters = [
        pt.atleast_Nd(x, n=len(order)).transpose(order) for x in node.op.dist_params(node)
    ]
    return node.op.make_node(node.inputs[0], None, *parameters).outputs[1]


def read_observation(
    block: Block, rv: Variable, model: pm.Model | None = None
) -> Observation | None:
    """Return the parts of an observed variable, or None if its family is not known."""
    model = model or block.model
    node = lower_distribution(rv).owner
    name = getattr(node.op, "name", None)
    if name not in _FAMILIES or not hasattr(node.op, "dist_params"):
        return None
    index, build_noise_scale, fit_exactly, build_data_gradient = _FAMILIES[name]
    graphs = model.replace_rvs_by_values([as_tensor(x) for x in node.op.dist_params(node)])
    data, *parameters = block.substitute([get_observed_values(model, rv), *graphs], model=model)
    shape = block.infer_shape(data)
    placeholder = pt.tensor(dtype="float64", shape=shape)
    arguments = [placeholder if i == index else x for i, x in enumerate(parameters)]
    dist = node.op.make_node(node.inputs[0], None, *arguments).outputs[1]
    noise = build_noise_scale(*parameters)
    return Observation(
        name,
        shape,
        data,
        parameters,
        pt.broadcast_to(parameters[index], shape).astype("float64"),
        placeholder,
        pm.logp(dist, data, warn_rvs=False).sum().astype("float64"),
        pt.broadcast_to(fit_exactly(data, *parameters), shape).astype("float64"),
        noise if name == "multivariate_normal" else pt.broadcast_to(noise, shape),
        build_data_gradient(*parameters) if build_data_gradient else None,
    )


class GaussianResiduals(NamedTuple):
    """A Gaussian likelihood as ``constant - |white|² / 2``."""

    white: Variable
    constant: Variable
    noise: Variable  # the sd or the covariance


class MaskedObservation(NamedTuple):
    """An observed variable, with graphs for its data and for whether its term is included."""

    rv: Variable
    data: Variable
    is_counted: Variable

    @property
    def family(self) -> str:
        """PyTensor's name for the distribution."""
        op = lower_distribution(self.rv).owner.op
        return str(getattr(op, "name", op))

    @property
    def is_present(self) -> Variable:
        """A mask of the values that enter the likelihood."""
        return ~pt.isnan(self.data) & (self.is_counted > 0)

    def build_log_likelihood(self) -> Variable:
        """Return the log density of the values that are present."""
        if self.family == "multivariate_normal":
            white, constant, _ = self.build_residuals()
            return constant - 0.5 * pt.sqr(white).sum()
        rv, present = lower_distribution(self.rv), self.is_present
        fill_value = 0.5 if rv.dtype.startswith("float") else 0
        value = pt.switch(present, self.data, fill_value).astype(rv.dtype)
        parameters = [x for x in rv.owner.inputs if x.owner]
        terms = apply_detached(lambda x: pm.logp(x, value, warn_rvs=False), rv, parameters)
        axes = tuple(range(terms.ndim, present.ndim))
        if axes:  # a partly missing multivariate observation gives NaN
            terms = pt.switch(present.all(axes), terms, math.nan)
        return pt.switch(present.any(axes) if axes else present, terms, 0.0).sum().astype("float64")

    def build_residuals(self) -> GaussianResiduals:
        """Return the whitened residuals of a Gaussian family, with zeros for missing data."""
        node, present = lower_distribution(self.rv).owner, self.is_present
        mean, noise = (x.astype("float64") for x in node.op.dist_params(node))
        data = pt.log(self.data) if self.family == "lognormal" else self.data
        offsets = pt.switch(present, data - mean, 0.0)
        if self.family == "multivariate_normal":
            is_pair_present = present[..., :, None] & present[..., None, :]
            root = pt.linalg.cholesky(pt.switch(is_pair_present, noise, pt.eye(noise.shape[-1])))
            white = pt.linalg.solve_triangular(root, offsets, lower=True, b_ndim=1)
            sds = pt.diagonal(root, axis1=-2, axis2=-1)
        else:
            white, sds = offsets / noise, noise
        log_normalizers = (
            pt.log(sds) + 0.5 * math.log(2 * math.pi) + (data if self.family == "lognormal" else 0)
        )
        return GaussianResiduals(white, -pt.switch(present, log_normalizers, 0.0).sum(), noise)
