"""The op that runs the fused kernels: each ray's misfit, with its gradient from the same pass."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable
from pytensor.tensor.rewriting.basic import register_specialize

from pymc_inverse.ozone.likelihood import kernels
from pymc_inverse.ozone.likelihood.kernels import compute_blurred_misfit, compute_misfit


def build_transmission_graph(
    columns: Any, sections: Any, sources: Any = None, weights: Any = None
) -> Any:
    """Return the transmission as a graph of ordinary ops."""
    transmission = pt.exp(-pt.dot(columns, sections))
    return transmission if sources is None else (transmission[:, sources] * weights).sum(axis=-1)


class Misfit(Op):
    """``((data - gain * transmission)**2).sum(axis=1)``, and its gradient in the columns.

    The inputs are the matrices `columns`, `sections`, `data` and `gain`, and then any `sources`
    and `weights`. No length is part of the op, so the number of rays does not change its code.
    """

    __props__ = ("with_gradient",)

    def __init__(self, with_gradient: bool = True) -> None:
        self.with_gradient = with_gradient

    def make_node(self, *inputs: Any) -> Apply:
        """Make a node; all inputs but the sources become float64."""
        cast = [pt.cast(x, "int64" if i == 4 else "float64") for i, x in enumerate(inputs)]
        return Apply(self, cast, [pt.dvector(), pt.dmatrix()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], output_storage: list) -> None:
        """Evaluate the op outside a compiled graph."""
        kernel = compute_misfit if len(inputs) == 4 else compute_blurred_misfit
        results = kernel(*map(np.ascontiguousarray, inputs), self.with_gradient)
        for storage, result in zip(output_storage, results, strict=True):
            storage[0] = result

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        """Return the vector-Jacobian product for the columns."""
        undefined_gradients = [grad_not_implemented(self, i, x) for i, x in enumerate(inputs) if i]
        misfit, gradient_cotangent = cotangents
        terms = []
        if not isinstance(misfit.type, DisconnectedType):
            terms.append(misfit[:, None] * Misfit()(*inputs)[1])
        if not isinstance(gradient_cotangent.type, DisconnectedType):  # a second derivative
            terms.append(
                pt.grad(
                    (build_unfused_graph(*inputs)[1] * gradient_cotangent).sum(),
                    inputs[0],
                    [gradient_cotangent],
                )
            )
        return [sum(terms[1:], terms[0]), *undefined_gradients]


def build_unfused_graph(
    columns: Any, sections: Any, data: Any, gain: Any, *response: Any
) -> list[Any]:
    """Return the outputs of `Misfit` as graphs of ordinary ops."""
    misfit = pt.sqr(data - gain * build_transmission_graph(columns, sections, *response)).sum(
        axis=1
    )
    return [misfit, pt.grad(misfit.sum(), columns)]


@register_specialize
@node_rewriter([Misfit])
def skip_unused_gradient(fgraph: Any, node: Apply) -> dict[TensorVariable, TensorVariable] | None:
    """Skip the gradient's pass over the spectra if nothing uses it."""
    if not node.op.with_gradient or fgraph.clients[node.outputs[1]]:
        return None
    return {node.outputs[0]: Misfit(with_gradient=False)(*node.inputs)[0]}


@node_rewriter([Misfit])
def _unfuse_misfit(fgraph: Any, node: Apply) -> list[Any]:
    return build_unfused_graph(*node.inputs)


# JAX has a vectorised exp and its own fusion. The position is after canonicalisation, which fuses.
optdb.register("pymc_inverse_unfuse_misfit", in2out(_unfuse_misfit), "jax", position=1.7)


@register_funcify_and_cache_key(Misfit)
def _build_numba_function(op: Misfit, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    with_gradient, contiguous = op.with_gradient, np.ascontiguousarray

    def compute_unblurred(columns: Any, sections: Any, data: Any, gain: Any) -> Any:
        return compute_misfit(
            contiguous(columns),
            contiguous(sections),
            contiguous(data),
            contiguous(gain),
            with_gradient,
        )

    def compute_blurred(
        columns: Any, sections: Any, data: Any, gain: Any, index: Any, taps: Any
    ) -> Any:
        arrays = contiguous(columns), contiguous(sections), contiguous(data), contiguous(gain)
        return compute_blurred_misfit(*arrays, contiguous(index), contiguous(taps), with_gradient)

    function = compute_unblurred if len(node.inputs) == 4 else compute_blurred
    # PyTensor's cache would otherwise outlive a change to the kernels. Cached code imports this
    # module by name, so the key has that too.
    name = f"{__name__}.{function.__name__}{with_gradient}"
    identity = Path(kernels.__file__).read_bytes() + name.encode()
    return numba_njit(function), hashlib.sha256(identity).hexdigest()
