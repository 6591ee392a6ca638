"""The rewrites that are added to PyTensor's Numba mode.

Where a graph cannot be fused, exp, log and log1p of large arrays are replaced by SIMD kernels. Each
gets a separate loop, since PyTensor's loops do not vectorize once fused with a sum along an axis.
"""

import math
from typing import Any

from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, graph_rewriter, node_rewriter
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.rewriting.ofg import inline_ofg_node

from pymc_inverse.backends.constants import lift_elementwise_scalars
from pymc_inverse.backends.entry_graph import EntryGraph
from pymc_inverse.backends.fusion.arrays import get_loops, has_supported_type
from pymc_inverse.backends.fusion.lowering import FUSION_POSITION
from pymc_inverse.backends.fusion.regions import fuse_regions
from pymc_inverse.ops.compiled.elementary import exp_array, log1p_array, log_array
from pymc_inverse.ops.kernel_op import KernelOp

_KERNELS = {scalar.Exp: exp_array, scalar.Log: log_array, scalar.Log1p: log1p_array}
_MIN_SIZE = 128  # below this, the extra array and pass cost what the loop saves


class _ElementwiseKernel(KernelOp):
    __props__ = ("function", "output_shape")

    def __init__(self, function: type, shape: Any) -> None:
        self.function, self.output_shape, self.operand_shapes = function, shape, (shape,)

    @property
    def kernel(self) -> Any:
        return _KERNELS[self.function]

    def infer_shape(self, node: Apply, input_shapes: Any) -> Any:
        return input_shapes


@node_rewriter([Elemwise])
def _use_simd_kernel(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    function, x = type(node.op.scalar_op), node.inputs[0]
    if function not in _KERNELS or x.type.dtype != "float64":
        return None
    is_long = math.prod(n or _MIN_SIZE for n in x.type.shape) >= _MIN_SIZE
    return [_ElementwiseKernel(function, x.type.shape)(x)] if is_long else None


@node_rewriter([OpFromGraph])
def _inline_small_graph(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Inline a plain `OpFromGraph` of small arrays, such as the derivative of `pt.diag`."""
    is_small = all(has_supported_type(x) and not get_loops(x.type.shape) for x in node.inputs)
    return inline_ofg_node(node) if is_small and type(node.op) is OpFromGraph else None


@graph_rewriter
def _fuse_entry_graph(graph: FunctionGraph) -> None:
    if isinstance(graph, EntryGraph):  # and not the inner graph of some op
        fuse_regions(graph)
        lift_elementwise_scalars(graph)


# With their positions in PyTensor's sequence. Inlining comes before all simplification, and the
# others after the rewrites that match the original ops and constants.
REWRITES = (
    (dfs_rewriter(_inline_small_graph), 0.01),
    (_fuse_entry_graph, FUSION_POSITION),
    (dfs_rewriter(_use_simd_kernel), 48.5),
)
