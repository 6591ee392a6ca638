"""Beer-Lambert transmission as an op, and the Normal distribution that is fast on it."""

import math
from functools import cache
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.rewriting.basic import register_canonicalize
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pymc_inverse.ops.operands import as_real
from pymc_inverse.ozone.likelihood.misfit import Misfit, build_transmission_graph
from pymc_inverse.ozone.physics.response import Response


class BeerLambert(OpFromGraph):
    """The transmission, held as one node so that `Spectra` can recognise it."""


class LogDensity(OpFromGraph):
    """Each pixel's log density, held as one node so that its sum can be fused."""


def transmission(
    line_densities: Any,
    cross_sections: Any,
    reference: Any = 1.0,
    response: Response | None = None,
) -> TensorVariable:
    """Return ``reference * exp(-line_densities @ cross_sections)``, by Beer and Lambert's law.

    Parameters
    ----------
    line_densities : tensor of shape (ray, absorber)
        A gas at each temperature of its table counts as an absorber of its own.
    cross_sections : tensor of shape (absorber, wavelength)
    reference : tensor, optional
        A known factor, such as dilution; it broadcasts to (ray, pixel).
    response : Response, optional
        The instrument's response, which averages the transmission over wavelengths for each pixel.

    Examples
    --------
    >>> from pymc_inverse import ozone
    >>> ozone.transmission([[1e20]], [[5e-21, 0.0]]).eval().round(4)
    array([[0.6065, 1.    ]])
    """
    columns = as_real(line_densities, "`line_densities`")
    sections = as_real(cross_sections, "`cross_sections`")
    inner = {*columns.type.shape[-1:], *sections.type.shape[:1]} - {None}
    if (columns.ndim, sections.ndim) != (2, 2) or len(inner) > 1:
        raise ValueError(
            "`line_densities` must be (ray, absorber) and `cross_sections` (absorber, wavelength), "
            f"but their shapes are {columns.type.shape} and {sections.type.shape}."
        )
    tables = []
    if response is not None:
        tables = [pt.cast(response.sources, "int64"), as_real(response.weights, "`response`")]
    pixel_count = tables[0].shape[0] if tables else sections.shape[1]
    gain = _broadcast_matrix(as_real(reference, "`reference`"), (columns.shape[0], pixel_count))
    return _build_ops(bool(tables))[0](gain, columns, sections, *tables)


class SpectraRV(NormalRV):
    """A Normal variable in all but the graph of its log density."""


class Spectra(pm.Normal):
    """`pm.Normal`, with a faster log density where `mu` is a result of `transmission`.

    Depth, exponential, misfit and gradient then take one vectorised pass over the spectra. That
    needs all but the line densities to be fixed; otherwise this is exactly as fast as `pm.Normal`.

    Examples
    --------
    >>> import pymc as pm
    >>> from pymc_inverse import ozone
    >>> with pm.Model():
    ...     column = pm.LogNormal("column", shape=(1, 1))
    ...     mu = ozone.transmission(column, [[0.5, 1.0]])
    ...     y = ozone.Spectra("y", mu, 0.01, observed=[[0.61, 0.37]])
    """

    rv_op = SpectraRV()

    def logp(value: Any, mu: Any, sigma: Any) -> TensorVariable:
        """Return each pixel's log density."""
        shapes = (value.type.broadcastable, mu.type.broadcastable, sigma.type.broadcastable)
        if not (mu.owner and isinstance(mu.owner.op, BeerLambert) and {*map(len, shapes)} == {2}):
            return pm.Normal.logp(value, mu, sigma)
        gain, *other_inputs = mu.owner.inputs
        data, sd = (_broadcast_matrix(x.astype("float64"), gain.shape) for x in (value, sigma))
        # Without its static shape, PyMC would broadcast a single ray's density and hide the op.
        return pt.specify_shape(
            _build_ops(len(other_inputs) > 2)[1](data, sd, gain, *other_inputs), data.type.shape
        )


def _broadcast_matrix(tensor: TensorVariable, shape: Any) -> TensorVariable:
    is_full = tensor.ndim == 2 and not any(tensor.type.broadcastable)
    return tensor if is_full else pt.broadcast_to(tensor, shape)


@cache
def _build_ops(is_blurred: bool) -> tuple[BeerLambert, LogDensity]:
    data, sd, gain, columns, sections = (pt.dmatrix() for _ in range(5))
    inputs = [gain, columns, sections, *((pt.lmatrix(), pt.dmatrix()) if is_blurred else ())]
    mean = gain * build_transmission_graph(*inputs[1:])
    density = pm.Normal.logp(data, mean, sd)
    return BeerLambert(inputs, [mean]), LogDensity([data, sd, *inputs], [density])


@register_canonicalize
@node_rewriter([Sum])
def fuse_log_density(fgraph: Any, node: Apply) -> list[TensorVariable] | None:
    """Compute the summed log density by the fused kernel. PyMC does this before differentiating."""
    summed = node.inputs[0].owner
    while summed and isinstance(summed.op, SpecifyShape | DimShuffle):
        summed = summed.inputs[0].owner
    if not (summed and isinstance(summed.op, LogDensity)) or node.outputs[0].ndim:
        return None
    data, sd, gain, columns, sections, *response = summed.inputs
    fixed = [data, sd, gain, sections, *response]
    shapes = [x for x in ancestors(fixed) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    roots = graph_inputs(fixed, blockers=shapes)
    if not all(isinstance(root, Constant | SharedVariable) for root in roots):
        return None
    misfit = Misfit()(columns, sections, data / sd, gain / sd, *response)[0]
    total = -0.5 * misfit.sum() - pt.log(math.sqrt(2 * math.pi) * sd).sum()
    return [check_parameters(total, sd > 0, msg="sigma > 0").astype(node.outputs[0].dtype)]
